"""Sites and a server as real processes, and what happens when one of them fails."""

import json
import select
import signal
import socket
import socketserver
import threading

import pytest
from checks import logged, outcome, wait_until
from deployments import Deployment, free_port, says
from toys import Target, error_on_target

import fednpg
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder

pytestmark = pytest.mark.slow
ENDLESS = ["--iterations=1000000", "--gamma=0"]
GREETINGS = ("Hello", "SignedKey", "Noted")
SLOWLY = "--env-arg=pause=0.0003"


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean", "fednpg", "fednpg-cg", "fedppo"])
def test_sites_give_the_local_engines_run_and_list_what_they_sent(train, tmp_path, algo):
    deployment = Deployment(tmp_path)
    secure, share = (False, 0.5) if algo == "fednpg-cg" else (True, 1)
    settings = {"algo": algo, "iterations": 6, "participation": share, "secure": secure}
    # A site with a seed keeps lockstep at own pace too, but it then reports its count of new steps.
    own_pace = algo == "fedppo"
    ignored = {"bytes_up": 0, "bytes_down": 0} if own_pace else {}
    server = deployment.serving(own_pace=own_pace, **settings)
    ours = {"seed": 0, "min_sites": 1 + secure}
    sites = [deployment.joining(it, log=tmp_path / f"{it}.jsonl", **ours) for it in "ba"]
    assert all(it.result(120) for it in (*sites, server))
    local = train(**settings)
    assert outcome(deployment.run, **ignored) == outcome(local.path, **ignored)

    lines = [
        line for name in "ab" for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()
    ]
    sent = sum(it["bytes"] for it in map(json.loads, lines) if it["kind"] not in GREETINGS)
    assert sent == logged(deployment.run)[-1].bytes_up
    assert sites[0].result().messages["Report"]


def test_sites_may_join_late_freeze_die_and_return(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    flags = ["--agents=3", "--min-agents=2", "--timeout=3", "--checkpoint-every=1000"]
    server = deployment.serve(*flags, *ENDLESS)
    _, second = (deployment.join(name, SLOWLY) for name in "ab")

    def goes_on_with(*agents):
        return deployment.next_iteration(lambda it: it.agents == agents and not it.skipped)

    goes_on_with(0, 1)
    third = deployment.join("c", SLOWLY)
    wait_until(lambda: sum(len(it.agents) == 3 for it in logged(deployment.run)) > 3)

    third.send_signal(signal.SIGSTOP)
    goes_on_with(0, 1)
    third.send_signal(signal.SIGCONT)
    goes_on_with(0, 1, 2)

    second.kill()
    goes_on_with(0, 2)
    third.send_signal(signal.SIGINT)
    says(server, "waiting: 1 sites are ready, and the minimum is 2")
    assert Checkpoint.read(RunFolder(deployment.run)).done == len(logged(deployment.run))

    deployment.join("b", SLOWLY)
    back = goes_on_with(0, 1).iteration
    deployment.next_iteration(lambda it: it.iteration > max(back + 10, 150))
    server.terminate()
    assert server.wait(30) == 130
    assert error_on_target(fednpg.load(deployment.run)) < 0.1


def test_in_lockstep_a_site_that_is_always_late_ends_the_run_with_advice_and_loses_no_iteration(
    spawn, tmp_path
):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--timeout=0.3", "--iterations=5", "--no-own-pace")
    sites = [deployment.joining("a"), deployment.joining("b", env_args={"pause": 0.01})]
    assert server.wait(120) == 1
    assert "raise --timeout from 0.3 s" in server.log.read_text().splitlines()[-1]
    server = spawn("resume", deployment.run, "--timeout=20")
    assert (server.wait(120), all(it.result(60) for it in sites)) == (0, True)
    assert [(it.agents, it.left_out) for it in logged(deployment.run)] == [((0, 1), ())] * 5


def test_a_site_closes_its_environment_however_it_ends(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    deployment.serve(*ENDLESS)
    quitter, stuck = (
        deployment.join(name, f"--env-arg=diary={name}.txt", *flags, env="toys:Faulty-v0")
        for name, flags in {"a": ["--env-arg=fault=quit"], "b": ["--env-arg=fault=stick"]}.items()
    )
    assert (quitter.wait(120), "called sys.exit(0)" in quitter.log.read_text()) == (1, True)
    stuck.send_signal(signal.SIGINT)
    assert stuck.wait(30) == 130
    assert {(tmp_path / f"{name}.txt").read_text() for name in "ab"} == {"made\nclosed\n"}


def test_a_killed_server_resumes_and_the_sites_find_it_again(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--checkpoint-every=5", *ENDLESS)
    sites = [deployment.joining(name, env_args={"pause": 0.0003}) for name in "ab"]
    deployment.next_iteration(lambda it: it.iteration > 12)
    server.kill()
    server.wait()
    total = len(logged(deployment.run)) + 80
    server = spawn("resume", deployment.run, f"--iterations={total}")
    assert (server.wait(120), all(it.result(60) for it in sites)) == (0, True)
    history = logged(deployment.run)
    assert [it.iteration for it in history] == list(range(1, total + 1))
    assert all(it.agents == (0, 1) for it in history)
    assert error_on_target(fednpg.load(deployment.run)) < 0.1
    finished = spawn("resume", deployment.run)  # it has no need of sites
    assert (finished.wait(30), logged(deployment.run)) == (0, history)


def test_a_checkpoint_precedes_the_wait_for_a_site_that_is_said_to_have_left(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--checkpoint-every=1000", *ENDLESS)
    deployment.joining("a", patience=1)
    deployment.join("b", odd="die:Probe:4")
    says(server, "waiting: 1 sites are ready")
    assert Checkpoint.read(RunFolder(deployment.run)).done == len(logged(deployment.run)) == 3
    assert fednpg.load(deployment.run).iterations == 3
    assert "(agent 1: site 'b' left)" in server.log.read_text()
    assert "--timeout" not in server.log.read_text()


@pytest.mark.parametrize("stated", [False, True], ids=["found", "stated"])
def test_a_first_site_with_the_wrong_spaces_does_not_end_the_others(tmp_path, stated, caplog):
    caplog.set_level("INFO", "fednpg")
    deployment, spaces = Deployment(tmp_path), (Target.observation_space, Target.action_space)
    server = deployment.serving(iterations=2, spaces=spaces if stated else None)
    wrong = deployment.joining("c", env="toys:Match-v0")
    wait_until(lambda: "site 'c' " + ("is refused" if stated else "joined") in caplog.text)
    assert all(it.result(120) for it in (*map(deployment.joining, "ab"), server))
    assert "but the federation has" in str(wrong.exception(60))


def test_a_list_of_steps_follows_the_sorted_names_of_the_sites(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.serving(iterations=1, steps=(64, 128), own_pace=False)
    second, first = map(deployment.joining, "ba")
    assert [it.result(120).metrics[0].env_steps for it in (first, second)] == [64, 128]


def test_a_site_whose_only_way_out_is_a_proxy_connects(tmp_path, monkeypatch):
    deployment = Deployment(tmp_path)
    server = deployment.serving(agents=1, iterations=2)
    port, deployment.address = int(deployment.address.split(":")[1]), f"127.0.0.1:{free_port()}"

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            assert self.rfile.readline().startswith(f"CONNECT {deployment.address}".encode())
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", port)) as far:
                ends = {far: self.request, self.request: far}
                while data := (ready := select.select(list(ends), [], [])[0][0]).recv(1 << 16):
                    ends[ready].sendall(data)

    with socketserver.TCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        assert len(deployment.joining("a", min_sites=1).result(60).metrics) == 2
        assert server.result(60)
