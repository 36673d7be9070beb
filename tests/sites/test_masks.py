"""Secure aggregation among real sites."""

import shutil

import numpy as np
import pytest
from checks import logged, wait_until
from deployments import Deployment, says
from federations import Federation
from toys import Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.aggregation.masks import Key, Masks
from fednpg.engines.grpc.credentials import Revocations
from fednpg.engines.grpc.engine import SitesEngine
from fednpg.engines.grpc.signed_keys import CertifiedIdentity
from fednpg.federation import messages
from fednpg.federation.server import Server
from fednpg.sites import authority

ENDLESS = ["--iterations=1000000", "--gamma=0", "--agents=3", "--min-agents=2"]
SLOWLY = "--env-arg=pause=0.0003"


def terms(replies):
    """Without the greetings, and without the framing that every message has."""
    sent = [messages.unpack(it) for it in replies]
    parts = [it.payload for it in sent if not isinstance(it, messages.SignedKey | messages.Noted)]
    return np.frombuffer(b"".join(parts), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [True, False])
def test_what_a_site_sends_is_unrelated_to_its_terms_only_under_masks(
    spawn, tmp_path, monkeypatch, secure
):
    """The twin has the sites' seed and no masks, so its replies are their true terms.

    The sites' rewards and observations lie twenty decades apart.
    """
    monkeypatch.setattr(Masks, "_next", lambda *_: ())
    ours = [{"scale": 1e-10, "offset": 0.0}, {"scale": 1e10, "offset": 1e9}]
    envs = [lambda it=it: Target(**it) for it in ours]
    twin, plain = Federation(envs, secure=secure), Federation(envs)
    expected, deployment, received = twin.iterate(8), Deployment(tmp_path, spawn), []

    class Recording(SitesEngine):
        def exchange(self, requests):
            received.append((replies := super().exchange(requests))[0])
            return replies

    place = deployment.address, deployment.certs / "server", tmp_path / "sites.json"
    with Recording(twin.settings, *place) as engine:
        for name, arguments in zip("ab", ours, strict=True):
            flags = [f"--env-arg={key}={it}" for key, it in arguments.items()]
            deployment.join(name, "--seed=0", "--min-sites=1", *flags)
        engine.open(None)
        engine.start(twin.spec, {})
        server = Server(twin.settings, twin.spec, engine)
        results = [server.iterate() for _ in expected]
    assert server.shared == twin.server.shared
    (first,) = plain.iterate(1)
    assert results[0].mean_return == pytest.approx(first.mean_return, rel=1e-6)
    assert results[0].step.gain == pytest.approx(first.step.gain, rel=0.01)

    seen, true = terms(received), terms(replies[0] for _, replies in twin.traffic)
    bits = np.corrcoef(np.unpackbits(seen), np.unpackbits(true))[0, 1]
    assert (abs(bits) < 5 / np.sqrt(8 * len(seen))) == secure


@pytest.mark.slow
def test_in_lockstep_no_mask_and_no_batch_serves_twice(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--checkpoint-every=1000", "--critic=own", "--no-own-pace", *ENDLESS)
    deployment.join("a", SLOWLY, odd="watch:seen.txt")
    deployment.joining("b", env_args={"pause": 0.0003}, patience=20)
    third = deployment.join("c", SLOWLY)

    def goes_on_with(count):
        return deployment.next_iteration(lambda it: len(it.agents) == count)

    goes_on_with(3)
    third.kill()
    goes_on_with(2)
    deployment.join("c", SLOWLY)
    done = goes_on_with(3).iteration
    server.kill()  # the resume repeats every iteration's number
    server.wait()
    spawn("resume", deployment.run)
    wait_until(lambda: len(logged(deployment.run)) < done)
    wait_until(lambda: len(logged(deployment.run)) > 10)

    lines = [line.split() for line in (tmp_path / "seen.txt").read_text().splitlines()[:-1]]
    pieces = [piece for kind, *rest in lines if kind == "mask" for piece in rest]
    batches, cohorts = zip(*(rest for kind, *rest in lines if kind == "batch"), strict=True)
    assert 1000 < len(pieces) == len(set(pieces))
    assert (len(batches), len(set(cohorts)) > 1) == (len(set(batches)), True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("odd", "why", "attempts"),
    [
        ("late:4", "missed the deadline", 4),
        ("rubbish", "are rubbish", 4),
        ("die:Grids:3", "left", 1),
    ],
)
def test_a_bad_site_costs_the_others_a_few_attempts(spawn, tmp_path, odd, why, attempts):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--timeout=3", *ENDLESS)
    deployment.join("c", odd=odd)
    says(server, "site 'c' joined")
    for name in "ab":
        deployment.joining(name, patience=1)
    says(server, f"site 'c' .*{why}")
    last = deployment.next_iteration(lambda it: it.iteration > 60)
    server.terminate()
    assert (server.wait(30), last.agents) == (130, (0, 1))
    assert 0 < server.log.read_text().count("a secure sum failed") <= attempts
    assert error_on_target(fednpg.load(deployment.run)) < 0.1


@pytest.mark.slow
def test_a_site_may_hang_up_at_every_exchange_in_turn(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn)
    server = deployment.serve("--critic=own", *ENDLESS)
    site = deployment.join("c", SLOWLY, odd="drop")
    for name in "ab":
        deployment.joining(name, env_args={"pause": 0.0003}, patience=1)
    kinds = "Counts", "Report", "Contribution", "Answer", "Measure"
    for kind in kinds:
        says(site, f"dropped at {kind}")
    deployment.next_iteration(lambda it: len(it.agents) == 3 and not it.skipped)
    failures = server.log.read_text().count("a secure sum failed")
    assert 0 < failures <= site.log.read_text().count("dropped at") + 1


def signer(deployment, name, told=b"these settings"):
    credentials = deployment.credentials(name)
    return CertifiedIdentity(credentials, Revocations(credentials), told)


def test_a_key_holds_only_if_a_site_of_the_same_authority_and_settings_signed_it(tmp_path):
    ours, foreign = (Deployment(tmp_path / name) for name in ("ours", "foreign"))
    reader, key = signer(ours, "a"), Key().public
    signed, misled = signer(ours, "b").sign(key), signer(ours, "b", b"other settings").sign(key)
    assert reader.verify(signed) == ("b", key)
    for bad, why in {
        signed.replace(key, Key().public): "not signed",
        b"rubbish": "not signed",
        signer(foreign, "b").sign(key): "does not vouch for 'b'",
        signer(ours, "server").sign(key): "does not vouch for 'server'",
        misled: "'b' was told other settings",
        misled.replace(b"other settings", b"these settings"): "not signed",
    }.items():
        with pytest.raises(InputError, match=why):
            reader.verify(bad)
    with pytest.raises(InputError, match="another site's"):
        reader.check(signed, "c")
    with pytest.raises(InputError, match="not a usable"):
        reader.check(signer(ours, "b").sign(bytes(32)), "b")


def test_a_site_with_a_revocation_list_refuses_the_key_of_a_revoked_peer(tmp_path):
    ours = Deployment(tmp_path)
    reader, key = signer(ours, "a"), Key().public
    shutil.copy(authority.revoke(ours.certs, ["b"]), ours.certs / "a")
    assert reader.verify(signer(ours, "c").sign(key)) == ("c", key)
    with pytest.raises(InputError, match="'b' may not be in a sum: its certificate was revoked"):
        reader.verify(signer(ours, "b").sign(key))


def test_a_site_can_keep_its_key_from_the_authority(command, tmp_path):
    ours = Deployment(tmp_path, None)
    assert command("certs", "--out=home", "--request", "east")[:2] == (0, "home/east/request.pem\n")
    sign = "certs", "--out=certs", "--sign=home/east/request.pem"
    assert "asks for the name 'east', not 'west'" in command(*sign, "west")[2]
    assert command(*sign, "east")[0] == 0
    assert sorted(it.name for it in (ours.certs / "east").iterdir()) == ["ca.pem", "cert.pem"]
    shutil.copytree(ours.certs / "east", tmp_path / "home/east", dirs_exist_ok=True)
    signed = signer(ours, tmp_path / "home/east").sign(Key().public)
    assert signer(ours, "a").verify(signed)[0] == "east"
    assert command("certs", "--out=certs", "--revoke", "east")[0] == 0
