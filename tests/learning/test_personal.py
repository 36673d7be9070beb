"""The personal part, on a task whose best action has an offset that the policy does not see."""

import shutil
from functools import partial

import numpy as np
import onnxruntime
import pytest
from checks import outcome, weights
from deployments import Deployment
from federations import Federation
from toys import CALM, Aimed

import fednpg
from fednpg.algorithms.catalogue import ALGORITHMS
from fednpg.learning import personal

AIMS = (-0.4, 0.4)
TASK = "toys:Aimed"
APART = {"agent_env_args": [{"aim": aim} for aim in AIMS], "personal": True, **CALM}


def aim_of(policy):
    return policy.predict(np.array([0.0, 7.0]))[0][0]


def federation(aims, **settings):
    return Federation([partial(Aimed, aim) for aim in aims], agents=len(aims), **CALM | settings)


def test_a_code_takes_the_natural_gradient_of_what_the_common_step_leaves_in_its_own_weights():
    one = federation(AIMS, steps=1024, hidden=(3,), personal=True, thinning=1)
    one.iterate(3)
    problem = one.agents[0].problem
    network = one.spec.network
    fisher = problem.fisher_matrix().astype(float)
    gradient = problem.gradient_at(
        problem.parameters, problem.advantages - problem.advantages.mean()
    )
    common = np.random.default_rng(0).normal(0, 0.1, len(gradient))
    common *= np.sign(common @ gradient)
    left = gradient - fisher @ common * (gradient @ common) / (common @ fisher @ common)
    dampings = np.full(network.size, personal.DAMPING)
    first, last = network.unflatten(dampings).weights
    first.weights[:] = np.inf
    last.weights[:] = personal.LAST_LAYER_DAMPING
    own = np.isfinite(dampings)
    expected = np.zeros(network.size)
    expected[own] = np.linalg.solve(fisher[own][:, own] + np.diag(dampings[own]), left[own])

    code, direction = personal.Code.zero(network.size).directed(problem, common, 0.01)
    assert not direction.any()  # evidence takes two batches
    _, direction = code.directed(problem, common, 0.01)
    assert direction == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())
    _, bounded = code.directed(problem, common, 1e6)
    assert 1e12 * bounded @ fisher @ bounded / 2 <= personal.LARGEST_KL


def test_a_code_moves_by_the_size_of_the_common_step_whose_kl_is_that_of_both():
    one = federation(AIMS, steps=256, personal=True, thinning=1)
    one.iterate(4)
    before = [agent.code.policy for agent in one.agents]
    (outcome,) = one.iterate(1)
    moves = [agent.code.policy - code for agent, code in zip(one.agents, before, strict=True)]
    kls = [
        agent.problem.measure(one.parameters + move)[1]
        for agent, move in zip(one.agents, moves, strict=True)
    ]
    assert all(move.any() for move in moves)
    assert np.mean(kls) == pytest.approx(outcome.step.kl, rel=0.05)


class Signed(Aimed):
    """It pays its feature, times a sign. Two opposite ones have a mean value of zero."""

    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def step(self, action):
        reward = self.sign * self.x
        observation, _, *rest = super().step(action)
        return observation, reward, *rest


def test_the_critics_code_learns_values_that_the_shared_critic_cannot_tell_apart():
    def error(**settings):
        one = Federation([partial(Signed, 1), partial(Signed, -1)], steps=256, gamma=0, **settings)
        one.iterate(8)
        agent = one.agents[0]
        shared = one.server.shared
        return agent.estimate(shared, agent.batch, agent.targets(shared, agent.batch)).advantages

    assert error(personal=True).std() < 0.2 * error().std()


@pytest.mark.parametrize(
    "settings",
    [{"algo": algo} for algo in ALGORITHMS] + [{"secure": True}, {"critic": "own"}],
    ids=str,
)
@pytest.mark.slow
def test_each_agent_finds_its_own_aim(train, settings):
    run = train(TASK, iterations=30, steps=128, **APART | settings)
    found = [aim_of(fednpg.load(run.path, agent=agent)) for agent in range(2)]
    assert found == pytest.approx(AIMS, abs=0.2)  # one policy would be 0.4 from each


@pytest.mark.slow
def test_codes_part_under_an_algorithm_of_the_users_too(train):
    run = train(TASK, iterations=30, steps=128, algo="momentum:Momentum", **APART)
    low, high = (aim_of(fednpg.load(run.path, agent=agent)) for agent in range(2))
    assert high - low > 0.3  # its long directions leave a code less of each step than ours do


def test_the_evidence_for_a_step_of_the_code_is_slight_where_agents_are_alike():
    def agreement(aims):
        one = federation(aims, personal=True, steps=256, hidden=())
        one.iterate(8)
        return np.mean([agent.code.agreement / agent.code.batches for agent in one.agents])

    assert agreement((0, 0, 0)) < personal.FULL_AGREEMENT < agreement((-0.8, 0.8))


def test_all_that_it_adds_to_the_traffic_is_the_size_of_each_step():
    def sizes(**settings):
        one = federation(AIMS, algo="fednpg", line_search=False, true_curvature=False, **settings)
        (outcome,) = one.iterate(1)
        return outcome.traffic.up + outcome.traffic.down

    assert 0 < sizes(personal=True, critic="own") - sizes(critic="own") < 2 * 50


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.parametrize(("aims", "named"), [((0, 0, 0.6), {0, 1, 2}), ((0.6, 0.6, 0.6), set())])
@pytest.mark.slow
def test_without_the_flag_an_agent_that_pulls_away_says_so_once(caplog, algo, aims, named):
    federation(aims, algo=algo, steps=128).iterate(40 if named and algo == "fednpg-admm" else 70)
    said = [text.split(":")[0] for text in caplog.messages if "--personal" in text]
    assert sorted(said) == [f"agent {agent}" for agent in sorted(named)]


def test_a_resume_repeats_each_agents_policy(train):
    whole, half = (train(TASK, iterations=count, **APART) for count in (8, 4))
    fednpg.resume(half.path, iterations=8, progress=False)
    own = [[weights(fednpg.load(run.path, agent=k)) for k in (None, 0, 1)] for run in (whole, half)]
    assert own[0] == own[1]
    assert len(set(own[0])) == 3
    assert outcome(whole.path) == outcome(half.path)


def test_each_agent_is_evaluated_and_exported_with_its_own_policy(train, command):
    run = train(TASK, iterations=20, eval_every=20, **APART)
    own = fednpg.evaluate(run.path)
    assert own.return_mean == run.metrics[-1].eval_return
    best, last = (fednpg.load(run.path / name, agent=1) for name in ("best.safetensors", ""))
    assert weights(best) == weights(last)
    second = fednpg.evaluate(last, env=partial(Aimed, AIMS[1])).returns
    assert fednpg.evaluate(run.path, agent=1).returns == second
    assert fednpg.evaluate(run.path / "private/policy-1.safetensors").returns == second
    assert own.returns[1::2] == second[1::2]

    assert command("export", run.path, "--agent=1", "--onnx=own.onnx")[0] == 0
    session = onnxruntime.InferenceSession("own.onnx")
    (action,) = session.run(None, {"observation": np.array([[0.0, 7.0]])})
    assert action[0, 0] == pytest.approx(aim_of(last), abs=1e-5)

    with pytest.raises(fednpg.InputError, match="0 to 1, and none of agent 2"):
        fednpg.load(run.path, agent=2)
    shutil.rmtree(run.path / "private")
    with pytest.raises(fednpg.InputError, match="no policy of agent 1"):
        fednpg.load(run.path, agent=1)
    assert fednpg.evaluate(run.path).return_mean < 2 * own.return_mean
    assert "the common one" in command("evaluate", run.path)[2]


@pytest.mark.slow
def test_a_site_keeps_its_own_policy_and_gets_its_part_back_after_a_restart(tmp_path):
    deployment = Deployment(tmp_path)
    homes = [tmp_path / name for name in "ab"]

    def take_part(server):
        sites = [
            deployment.joining(home.name, partial(Aimed, aim), out=home)
            for home, aim in zip(homes, AIMS, strict=True)
        ]
        assert all(thread.result(240) for thread in (*sites, server))
        assert [aim_of(fednpg.load(home)) for home in homes] == pytest.approx(AIMS, abs=0.2)

    take_part(deployment.serving(iterations=30, steps=128, personal=True, **CALM))
    assert not (deployment.run / "private").exists()
    resumed = deployment.resuming(iterations=31)
    take_part(resumed)
