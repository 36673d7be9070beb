"""Whom a real server refuses, and which messages."""

import json
import math
import shutil
import stat
import struct
import subprocess
from dataclasses import replace

import pytest
from checks import logged, wait_until
from deployments import Deployment, in_thread, says
from toys import Target

import fednpg
from fednpg import InputError
from fednpg.collectors.choice import single_collector
from fednpg.engines.grpc import wire
from fednpg.engines.grpc.dial import dial
from fednpg.federation import messages
from fednpg.federation.client import Client
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces
from fednpg.sites import authority

SPACES = Spaces(Target.observation_space, Target.action_space)
HELLO = wire.Hello(
    spaces=SPACES.describe(),
    discount=0.99,
    min_steps=2,
    min_sites=1,
    process="the test",
    seeded=True,
).pack()
FLAGS = ["--min-agents=1", "--iterations=1000000", "--timeout=20", "--no-secure"]


def refusal(site):
    error = site.exception(40)
    assert isinstance(error, InputError)
    return str(error)


def take_place(stream):
    stream.send(HELLO)
    welcome = wire.Welcome.unpack(stream.receive())
    collector = single_collector(Target(), 0, welcome.agent)
    return Client(welcome.agent, Spec(welcome.learning, SPACES), collector, seed=0)


@pytest.mark.slow
def test_a_site_that_may_not_join_exits_with_the_reason(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr("fednpg.sites.site.TAKEN_SECONDS", 1)
    deployment = Deployment(tmp_path, spawn, ["good", "revoked", "other", "late", "spare"])
    certs = deployment.certs
    authority.revoke(certs, ["revoked"])
    authority.Authority(certs / "authority").issue(certs / "expired", "expired", days=-0.01)
    authority.issue(tmp_path / "elsewhere", ["127.0.0.1"], ["foreign"], days=1)
    for name in ("foreign", "distrustful"):
        shutil.copytree(tmp_path / "elsewhere" / "foreign", certs / name)
    shutil.copy(certs / "good" / "ca.pem", certs / "foreign")
    server = deployment.serve(*FLAGS)
    deployment.joining("good", min_sites=1, env_args={"pause": 0.005}, patience=1)
    says(server, "site 'good' joined")

    for name, reason in {
        "revoked": "its certificate was revoked",
        "expired": "expired on",
        "foreign": "from another authority",
        "distrustful": "the server's certificate is not trusted",
        "good": "already connected",
    }.items():
        assert reason in refusal(deployment.joining(name))
    deployment.next_iteration(lambda _: True)
    assert "but the federation has" in refusal(deployment.joining("other", env="toys:Match-v0"))

    def greet(credentials, hello):
        with dial(deployment.address, credentials) as stream:
            stream.send(hello)
            stream.receive()

    older = json.dumps(json.loads(HELLO) | {"version": 1}).encode()
    with pytest.raises(InputError, match="protocol versions differ"):
        greet(deployment.credentials("other"), older)
    # join checks its own certificate's dates, so go round it to see that the server does too.
    chain, key = ((certs / "expired" / name).read_bytes() for name in ("cert.pem", "key.pem"))
    with pytest.raises(ConnectionError):
        greet(replace(deployment.credentials("other"), chain=chain, key=key), HELLO)

    late = deployment.joining("late", min_sites=1)
    deployment.next_iteration(lambda it: it.agents == (0, 1))
    with pytest.raises(InputError, match="all 2 places in the federation are taken"):
        greet(deployment.credentials("spare"), HELLO)
    authority.revoke(certs, ["late"])
    assert "was revoked" in refusal(late)
    assert deployment.next_iteration(lambda it: it.agents == (0,) and not it.skipped)


def changed(reply, **fields):
    report = messages.unpack(reply)
    vars(report).update({name: change(getattr(report, name)) for name, change in fields.items()})
    return messages.pack(reply[: messages.STAMP_BYTES], report)


BAD_REPORTS = {
    "bytes instead of": lambda it: changed(it, payload=lambda old: old[:-1]),
    "NaN": lambda it: changed(it, payload=lambda old: b"\xff" * len(old)),
    "valid bytes": lambda it: changed(it, payload=len),
    "more agents than there are": lambda it: changed(
        it, payload=lambda old: struct.pack("<ee", 65, 0) + old[4:]
    ),
    "another iteration": lambda it: b"\xff\xff\xff" + it[3:],
    "cannot be read": lambda it: it[:-5],
}


@pytest.mark.slow
def test_a_bad_message_is_named_and_left_out(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve(*FLAGS)
    deployment.joining("a", min_sites=1, env_args={"pause": 0.001}, patience=1)
    says(server, "site 'a' joined")

    def behave(stream, agent, reports, last=lambda reply: reply, copies=1):
        while reports:
            reply = agent.handle(stream.receive())
            reports -= messages.kind(reply) is messages.Counts
            for _ in range(copies):
                stream.send(reply if reports else last(reply))

    with dial(deployment.address, deployment.credentials("b")) as stream:
        agent = take_place(stream)
        behave(stream, agent, 4, copies=2)
        assert not any(it.left_out for it in logged(deployment.run))  # a repeat is just dropped
        for reason, spoil in BAD_REPORTS.items():
            behave(stream, agent, 3, spoil)
            says(server, f"site 'b' .* is left out of this iteration: .*{reason}")
        behave(stream, agent, 3)
    spoilt = [it for it in logged(deployment.run) if it.left_out][: len(BAD_REPORTS)]
    assert [it.agents for it in spoilt] == [(0,)] * len(BAD_REPORTS)

    def misbehave(act):
        with dial(deployment.address, deployment.credentials("b")) as stream:
            take_place(stream)
            while request := stream.receive():
                act(stream, request)

    for reason, act in {
        "larger than the limit": lambda stream, _: stream.send(bytes(3 << 20)),
        "frame is malformed": lambda stream, _: stream.send_frame(b"\1 short"),
        "nobody asked for": lambda stream, request: [stream.send(request[:4]) for _ in range(40)],
        "larger than max": lambda stream, _: stream.send_frame(bytes(2 << 20)),  # gRPC's own limit
        "keeps sending bad messages": lambda stream, request: stream.send(request[:3] + b"?"),
    }.items():
        with pytest.raises(InputError, match=reason):
            misbehave(act)
    assert math.isfinite(deployment.next_iteration(lambda it: not it.skipped).kl)


@pytest.mark.slow
def test_certificates_from_the_users_own_authority_work(tmp_path):
    deployment = Deployment(tmp_path, sites="a")

    def certify(subject, key, certificate, *options):
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
        files = ["-subj", f"/O=Example/CN={subject}", "-keyout", key, "-out", certificate]
        subprocess.run([*request, *files, *options], check=True, capture_output=True, cwd=tmp_path)

    certify("Example authority", "root.key", "root.pem")
    signed = ["-CA", "root.pem", "-CAkey", "root.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, extra in {"server": ["-addext", "subjectAltName=IP:127.0.0.1"], "a": []}.items():
        folder = deployment.certs / name
        certify(f"plant {name}", folder / "key.pem", folder / "cert.pem", *signed, *extra)
        shutil.copy(tmp_path / "root.pem", folder / "ca.pem")
    server = deployment.serving(agents=1, iterations=2)
    assert all(it.result(60) for it in (deployment.joining("a", min_sites=1), server))
    assert json.loads((deployment.run / "sites.json").read_text()) == ["plant a"]


def test_keys_are_readable_by_their_owner_alone_and_never_overwritten(command, tmp_path):
    assert command("certs", "--out=certs", "--host=localhost", "a", "b")[0] == 0
    keys = {path: path.read_bytes() for path in tmp_path.glob("certs/*/key.pem")}
    assert {path.parent.name for path in keys} == {"authority", "server", "a", "b"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}
    for name in ("a", "server", "../c"):
        assert command("certs", "--out=certs", name)[0] == 2
    assert command("certs", "--out=certs", "c")[0] == 0
    assert keys == {path: path.read_bytes() for path in keys}


@pytest.mark.slow
def test_a_federation_of_two_says_at_once_how_each_site_consents(tmp_path, caplog):
    deployment = Deployment(tmp_path)
    server = deployment.serving(iterations=1)
    wait_until(lambda: "each site must join with --min-sites 2" in caplog.text)
    alone = in_thread(fednpg.join, deployment.address, Target, certs=deployment.certs / "a")
    assert "each site must join with --min-sites 2" in str(alone.exception(60))
    assert all(it.result(120) for it in (*map(deployment.joining, "ab"), server))


@pytest.mark.slow
def test_a_site_whose_earlier_process_still_seems_connected_gets_in_once_that_is_gone(
    spawn, tmp_path
):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--iterations=1")
    earlier = deployment.join("a")
    says(server, "'a' joined")
    again = deployment.join("a")
    says(again, "already connected; in case that is its earlier process")
    earlier.kill()
    assert [it.wait(120) for it in (deployment.join("b"), again, server)] == [0, 0, 0]
