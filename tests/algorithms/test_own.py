"""An algorithm from outside the package."""

import json
import sys
import tomllib
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
import pytest
from brought import Rich
from checks import outcome
from deployments import Deployment
from federations import Federation
from momentum import Momentum
from toys import SMALL, SMALL_FLAGS, Counter

import fednpg
from fednpg import InputError, testing
from fednpg.algorithms.admm import ADMM
from fednpg.algorithms.contract import Broken, Checked
from fednpg.config import Learning
from fednpg.engines.grpc.conditions import Conditions
from fednpg.federation.dry_run import try_out

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("algo", [Momentum, "fedsvrpg:FedSVRPGM", Rich])
def test_it_passes_every_check(algo):
    assert len(fednpg.check_algorithm(algo)) == 10


@pytest.mark.slow
def test_the_check_names_what_fails():
    class Backwards(Momentum):
        def contribute(self, state, shared, problem, agent):
            return state, -problem.gradient * np.random.default_rng().uniform(1, 2)

        def combine(self, state, shared, terms, ask):
            return state, fednpg.Proposal(1e-3 * terms.mean)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fednpg.testing.ITERATIONS", 5)
        with pytest.raises(InputError, match=r"continuous optimum.*resumed run") as refusal:
            fednpg.check_algorithm(Backwards)
    assert "finite" not in str(refusal.value)


@pytest.mark.parametrize("name", ["momentum.py", "fedavg.py", "fedsvrpg.py"])
def test_an_example_is_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 80


def test_any_state_resumes_exactly_and_metrics_are_logged(train):
    settings = {"algo": Rich, "agents": 4, "participation": 0.5, "bits": 4, "secure": True}
    whole, half = (train(iterations=it, rates="0.02,1", **settings) for it in (6, 3))
    fednpg.resume(half.path, iterations=6, progress=False)
    assert outcome(half.path) == outcome(whole.path)
    assert (whole.settings.rates, whole.settings.eta) == ((0.02, 1.0), 0.9)
    assert whole.metrics[-1].algorithm.keys() == {"paid", "bend"}
    assert (
        fednpg.curves(whole.path)[-1]["algorithm/paid"] == whole.metrics[-1].algorithm["paid"] < 0
    )


def test_its_agent_half_sees_rewards_and_ends():
    federation = Federation(lambda: Counter(reward=2.0, length=30), algo=Momentum)
    federation.iterate(1)
    problem = federation.agents[0].problem
    assert problem.rewards.tolist() == [2.0] * 64
    assert np.flatnonzero(problem.ends).tolist() == [29, 59, 63]
    assert np.flatnonzero(problem.terminated).tolist() == [29, 59]


def test_a_subclass_of_ours_takes_the_same_steps():
    class Same(ADMM):
        pass

    ours, own = Federation(rho=0.2), Federation(algo=Same, rho=0.2)
    ours.iterate(3)
    own.iterate(3)
    assert ours.parameters.tobytes() == own.parameters.tobytes()


@pytest.mark.usefixtures("train")
def test_its_settings_are_flags_and_keys(command, tmp_path):
    (tmp_path / "own.toml").write_text('algo = "momentum:Momentum"\nbeta = 0.25')
    flags = ["train", "toys:Target-v0", *SMALL_FLAGS, "--iterations=1"]
    for out, more, beta in (
        ("a", ["--beta", "0.75", "--algo", "momentum:Momentum"], 0.75),
        ("b", ["--config=own.toml"], 0.25),
        ("c", ["--config=a/config.toml"], 0.75),
    ):
        assert command(*flags, "--nesterov", *more, "--out", out)[0] == 0
        stored = tomllib.loads((tmp_path / out / "config.toml").read_text())
        assert (stored["beta"], stored["nesterov"], "rho" in stored) == (beta, True, False)
    assert "last direction is kept" in command("train", "--algo=momentum:Momentum", "--help")[1]
    assert "beta = 'x'" in command(*flags, "--algo=momentum:Momentum", "--beta=x")[2]
    assert "--beta" in command(*flags, "--beta=1")[2]


def test_a_local_class_runs_on_workers_and_must_be_given_again(train_on_workers):
    class Local(Momentum):
        class Options(Momentum.Options):
            extra: int = 1

    run = train_on_workers(algo=Local, extra=2, iterations=2)
    with pytest.raises(InputError, match="give it again"):
        fednpg.resume(run.path, iterations=3)
    with pytest.raises(InputError, match="changes algo"):
        fednpg.resume(run.path, iterations=3, algo=type("Other", (Local,), {}))


def test_a_stored_run_brings_no_algorithm(train, command, tmp_path, monkeypatch):
    run = train(algo=Momentum, out=tmp_path / "got")
    (run.path / "evil.py").write_text("raise SystemExit('it ran')")
    config = run.path / "config.toml"
    config.write_text(config.read_text().replace("momentum:", "got.evil:"))
    for arguments in (["resume", "got"], ["train", "--config=got/config.toml"]):
        assert "is in the run's folder" in command(*arguments)[2]
    assert command("evaluate", "got", "--episodes=1")[0] == 0


def broken(**members):
    return type("Broken", (Momentum,), members)


def remembering(self, state, shared, problem, agent):
    self.last = problem.gradient
    return state, problem.gradient


class Unfinished(fednpg.Algorithm):
    contribute = remembering


class Clashing(Momentum):
    class Options(fednpg.Options):
        gamma: float = 0.5


class Misspelt(Momentum):
    defaults: ClassVar = {"detla": 1}


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (Unfinished, r"lacks a method; give it combine\(self"),
        (dict, "subclass of fednpg.Algorithm"),
        ("momentum:Absent", "names no class"),
        ("momentum.py:Momentum", "with no .py"),
        (Clashing, "declares the setting gamma"),
        (Misspelt, "nearest is 'delta'"),
        (broken(__init__=lambda *_: None), "must call super"),
        (broken(agent_state={"file": sys.stdin}), "at 'file', which cannot be saved"),
        (broken(agent_state=jax.random.key(0)), "cannot be saved"),
        (broken(contribute=remembering), "changes self.last"),
        (broken(contribute=lambda _, s, __, p, a: p.gradient), "must give a pair"),
        (broken(contribute=lambda _, s, __, p, a: (s, p.rewards)), r"is array\(64,\), and must"),
        (broken(contribute=lambda _, s, __, p, a: ([1.0], p.gradient)), "self.agent_state must"),
        (broken(contribute=lambda _, s, __, p: None), "missing|positional"),
        (broken(combine=lambda _, s, __, t, ask: (s, t.mean)), "fednpg.Proposal"),
        (broken(combine=lambda _, s, __, t, ask: ask(t.mean)), "give the class a method answer"),
        (broken(direction=lambda _, s, b: (b[1:], s.carried)), "direction's first result"),
        (broken(uplink=lambda _, i: 3), "fednpg.like"),
    ],
)
def test_a_faulty_class_is_refused_in_one_line_before_training(train, tmp_path, algo, message):
    with pytest.raises(InputError, match=message) as refusal:
        train(algo=algo, out=tmp_path / "out")
    assert "\n" not in str(refusal.value)
    assert not (tmp_path / "out").exists()


def failing_late(result):
    """It keeps the contract for longer than the trial lasts."""

    def contribute(self, state, shared, problem, agent):
        return result(state, problem) if shared.iteration > 3 else (state, problem.gradient)

    return broken(contribute=contribute)


def test_after_its_trial_a_class_is_checked_no_more(monkeypatch):
    federation = Federation(algo=Momentum)
    try_out(federation.spec)
    monkeypatch.delattr(Checked, "contribute")
    monkeypatch.delattr(Checked, "combine")
    assert not any(outcome.step.skipped for outcome in federation.iterate(2))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda state, problem: 1 / 0, "ZeroDivisionError"),
        (lambda state, problem: None, "TypeError"),
        (lambda state, problem: ((), problem.gradient), "ValueError.*structure"),
    ],
)
def test_an_error_during_the_run_names_the_class_and_the_method(result, message):
    federation = Federation(algo=failing_late(result))
    with pytest.raises(Broken, match=f"Broken.contribute failed with {message}"):
        federation.iterate(4)


@pytest.mark.parametrize(
    "target",
    [
        lambda shared, problem: shared.normaliser.mean,
        lambda shared, problem: shared.critic.parameters,
        lambda shared, problem: problem.parameters,
    ],
)
def test_it_cannot_change_what_other_agents_hold(target):
    def contribute(self, state, shared, problem, agent):
        target(shared, problem)[0] += 1
        return state, problem.gradient

    federation = Federation(algo=broken(contribute=contribute), critic="shared")
    with pytest.raises(Broken, match=r"Broken\.contribute failed with .*read-only"):
        federation.iterate(1)


def test_the_public_checks_hold_a_class_to_the_contract_in_every_iteration():
    make = testing.maker(failing_late(lambda state, problem: (state, problem.rewards)))
    with pytest.raises(Broken, match="declare it in uplink"):
        testing.the_order_of_replies_changes_nothing(make)


@pytest.mark.slow
def test_a_sweep_trains_anew_when_the_source_changes(tmp_path, monkeypatch, caplog):
    source = (EXAMPLES / "momentum.py").read_text()
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    grid = {"algo": ["edited:Momentum", "fednpg-admm"], "beta": [0.1, 0.9]}
    study = SMALL | {"env": "toys:Target-v0", "iterations": 2, "grid": grid}

    def finished():
        tally = fednpg.sweep(study, tmp_path / "out")
        assert not tally.failed
        return tally.finished

    assert finished() == 3
    (tmp_path / "edited.py").write_text(f"# a comment\n{source}")
    assert finished() == 0
    (tmp_path / "edited.py").write_text(source.replace("problem.gradient", "problem.gradient ** 3"))
    assert (finished(), finished()) == (2, 0)
    assert "2 runs are trained anew" in caplog.text
    assert len({row["label"] for row in fednpg.curves(tmp_path / "out")}) == 5


def test_the_digest_of_a_class_in_a_script_follows_its_code():
    from fednpg.presets import resolve
    from fednpg.runs.fingerprint import source_digest

    def digest(source):
        scope = {"__name__": "__main__"}
        exec(source, scope)
        return source_digest(resolve({"algo": scope["Momentum"]}))

    source = (EXAMPLES / "momentum.py").read_text().replace("terms.mean,", "RATE * terms.mean,")
    first = digest(f"{source}\nRATE = 1")
    assert first == digest(f"\n\n{source}\nRATE = 1\nOTHER = 2") != digest(f"{source}\nRATE = 2")
    assert first != digest(source.replace("direction @ direction", "1.0") + "RATE = 1")
    assert first != digest(source.replace("= 0.5", "= 0.6") + "RATE = 1")
    heir = f"{source}\nclass Momentum(Momentum): pass\nRATE = "
    assert digest(f"{heir}1") != digest(f"{heir}2")


@pytest.mark.parametrize(
    ("asked", "held", "message"),
    [
        ({"algo": "absent:Momentum"}, {}, "no server makes a site import"),
        ({"network": "absent:Linear"}, {}, "name it with --network"),
        ({"algo": "absent:Other"}, {"algo": Momentum}, "but this site's is momentum:Momentum"),
        ({}, {"algo": Momentum}, "the server's algo is 'fednpg-admm'"),
    ],
)
def test_a_site_runs_only_the_classes_that_it_named(asked, held, message):
    with pytest.raises(InputError, match=message):
        Conditions.of(held.get("algo"), None).with_own_code(Learning(**asked))


@pytest.mark.slow
def test_sites_name_the_code_themselves_and_train_as_one_machine(train, spawn, tmp_path):
    own = ["--algo=brought:Rich", "--network=brought:Linear"]
    deployment = Deployment(tmp_path, spawn, "ab")
    server = deployment.serve(*own, "--iterations=3", "--rates=0.03")
    sites = [
        deployment.join("a", *own, "--seed=0", "--out=home"),
        deployment.join("b", *own, "--seed=0"),
    ]
    assert [it.wait(120) for it in (server, *sites)] == [0, 0, 0]
    local = train(algo=Rich, network="brought:Linear", iterations=3, rates=0.03, secure=True)
    for folder in (deployment.run, tmp_path / "home"):
        served = fednpg.load(folder, network="brought:Linear")
        assert served.parameters.tobytes() == local.policy.parameters.tobytes()
    assert json.loads((deployment.run / "run.json").read_text())["source"]


class Watching(fednpg.Algorithm):
    """It takes plain gradient steps, and logs how far θ lies from where it left it."""

    def __init__(self, learning, network):
        super().__init__(learning, network)
        self.server_state = np.zeros(self.size, np.float32)

    def contribute(self, state, shared, problem, agent):
        return state, problem.gradient

    def combine(self, state, shared, terms, ask):
        step = np.float32(0.01) * terms.mean
        moved = np.abs(shared.parameters - state).max()
        return shared.parameters + step, fednpg.Proposal(step, metrics={"moved": moved})


def test_theta_changes_only_by_an_algorithms_own_steps_along_the_true_gradient(train):
    run = train(algo=Watching, log_std=-2, iterations=6)
    assert max(it.algorithm["moved"] for it in run.metrics[1:]) < 1e-6
    assert run.settings.std_rate == 1


def test_a_radius_that_sizes_no_step_is_named(train, caplog):
    train(algo=Watching, delta=0.1, iterations=1)
    assert "delta has no effect with" in caplog.text
