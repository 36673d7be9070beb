"""Sites and a server as real processes, and what happens when one of them fails."""

import json
import signal

import pytest
from checks import logged, outcome, wait_until
from deployments import Deployment, says
from toys import error_on_target

import fednpg
from fednpg.runs.checkpoint import Checkpoint
from fednpg.runs.folder import RunFolder

pytestmark = pytest.mark.slow
both = pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
ENDLESS = ["--iterations=1000000", "--gamma=0"]
SLOWLY = "--env-arg=pause=0.0003"


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean", "fednpg", "fednpg-cg", "fedppo"])
def test_sites_give_the_local_engines_run_and_list_what_they_sent(spawn, train, tmp_path, algo):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve(f"--algo={algo}", "--iterations=6", "--participation=0.5")
    sites = [deployment.join(name, f"--log={name}.jsonl", "--seed=0") for name in "ba"]
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    assert outcome(deployment.run) == outcome(
        train(algo=algo, iterations=6, participation=0.5).path
    )

    lines = [
        line for name in "ab" for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()
    ]
    sent = sum(it["bytes"] for it in map(json.loads, lines) if it["kind"] != "Hello")
    assert sent == logged(deployment.run)[-1].bytes_up
    assert "Report" in sites[0].log.read_text()


@both
def test_sites_may_join_late_freeze_die_and_return(spawn, tmp_path, algo):
    deployment = Deployment(tmp_path, spawn)
    flags = ["--agents=3", "--min-agents=2", "--timeout=3", "--checkpoint-every=1000"]
    server = deployment.serve(f"--algo={algo}", *flags, *ENDLESS)
    _, second = (deployment.join(name, SLOWLY) for name in "ab")

    def goes_on_with(*agents):
        return deployment.next_iteration(lambda it: it.agents == agents and not it.skipped)

    goes_on_with(0, 1)
    third = deployment.join("c", SLOWLY)
    wait_until(lambda: sum(len(it.agents) == 3 for it in logged(deployment.run)) > 3)

    third.send_signal(signal.SIGSTOP)
    goes_on_with(0, 1)
    says(server, r"site 'c' \(agent 2\) missed the deadline")
    third.send_signal(signal.SIGCONT)
    goes_on_with(0, 1, 2)

    second.kill()
    goes_on_with(0, 2)
    third.kill()
    says(server, "waiting: 1 sites are ready, and the minimum is 2")
    assert Checkpoint.read(RunFolder(deployment.run)).done == len(logged(deployment.run))

    deployment.join("b", SLOWLY)
    back = goes_on_with(0, 1).iteration
    deployment.next_iteration(lambda it: it.iteration > max(back + 10, 150))
    server.terminate()
    assert server.wait(30) == 130
    assert error_on_target(fednpg.load(deployment.run)) < 0.1


def test_a_site_that_is_always_late_ends_the_run_with_advice_and_loses_no_iteration(
    spawn, tmp_path
):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--timeout=0.3", "--iterations=5")
    sites = [deployment.join("a"), deployment.join("b", "--env-arg=pause=0.01")]
    assert server.wait(120) == 1
    assert "raise --timeout from 0.3 s" in server.log.read_text().splitlines()[-1]
    server = spawn("resume", deployment.run, "--timeout=20")
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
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


@both
def test_a_killed_server_resumes_and_the_sites_find_it_again(spawn, tmp_path, algo):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve(f"--algo={algo}", "--checkpoint-every=5", *ENDLESS)
    sites = [deployment.join(name, SLOWLY) for name in "ab"]
    deployment.next_iteration(lambda it: it.iteration > 12)
    server.kill()
    server.wait()
    total = len(logged(deployment.run)) + 80
    server = spawn("resume", deployment.run, f"--iterations={total}")
    assert [process.wait(120) for process in (server, *sites)] == [0, 0, 0]
    history = logged(deployment.run)
    assert [it.iteration for it in history] == list(range(1, total + 1))
    assert all(it.agents == (0, 1) for it in history)
    assert error_on_target(fednpg.load(deployment.run)) < 0.1
