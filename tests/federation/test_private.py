"""What `--epsilon` promises. The noise follows no seed, so each bound leaves room for chance."""

import itertools
import json
import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from brought import Mixed
from deployments import Deployment, says
from federations import Federation
from scipy.stats import norm
from toys import Counter, Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.aggregation import noise
from fednpg.algorithms.private_lean import RETURN_NOISE, PrivateLean
from fednpg.collectors.base import Collector
from fednpg.collectors.steps import Batch
from fednpg.federation import messages
from fednpg.learning import derivatives

UNIT = noise.SENSITIVITY
PRIVATE = {"episodes": 32, "gamma": 0}


class Replayed(Collector):
    def __init__(self, episodes):
        self.given = episodes

    def episodes(self, behaviour, iteration):
        return iter(self.given)

    def collect(self, behaviour, steps, iteration):
        raise NotImplementedError


def episode(random, size=1.0, steps=5):
    def numbers(*shape):
        return size * random.standard_cauchy(shape)

    cuts, ends = np.array([steps - 1] * int(random.integers(2)), int), np.arange(steps) == steps - 1
    choices = numbers(steps, 1).clip(-1e38, 1e38).astype("f")
    return Batch(
        observations=numbers(steps, 2),
        choices=choices,
        rewards=numbers(steps),
        ends=ends,
        truncations=cuts,
        final_observations=numbers(len(cuts), 2),
        returns=np.zeros(1),
    )


class Wide(Counter):
    """Its features make an agent's vector over 1,000 numbers long."""

    observation_space = gym.spaces.Box(-1, 1, (500,), np.float64)

    def observe(self):
        return np.zeros(500)


class Raw(Target):
    """Its feature has a unit and an offset."""

    def __init__(self, unit=1.0, offset=0.0, scale=1.0):
        super().__init__(scale=scale, length=1)
        self.unit, self.zero = unit, offset

    def observe(self):
        return self.shown(super().observe())

    def shown(self, observation):
        return observation * [self.unit, 1] + [self.zero, 0]


def sent(federation, episodes):
    """Every number that agent 0 sends in the next iteration, which is then undone."""
    client, agent, server = federation.clients[0], federation.agents[0], federation.server
    before = client.replica, agent.state, server.save()
    agent.collector, federation.traffic = Replayed(episodes), []
    federation.iterate(1)
    payloads = [messages.unpack(replies[0]).payload for _, replies in federation.traffic]
    client.replica, agent.state = before[:2]
    server._catch_up._log.clear()
    server.restore(before[2])
    return np.frombuffer(b"".join(payloads))


def one_agent(searching):
    """In the search for units, or just after it."""
    federation = Federation(epsilon=50, agents=1, episodes=16)
    while not searching and federation.server.shared.carried.estimates.search.sought.any():
        federation.iterate(1)
    return federation


@pytest.fixture
def noiseless(monkeypatch):
    noise.multiplier(50.0)
    monkeypatch.setattr(noise, "_gaussian", lambda scale: lambda numbers: numbers)


def test_the_noise_is_what_the_accounting_of_a_gaussian_needs():
    assert noise.multiplier(1.0) == pytest.approx(4.045, abs=1e-3)
    assert noise.multiplier(2.0) == pytest.approx(2.149, abs=1e-3)
    assert noise.multiplier(0.01) > noise.multiplier(50.0) > 0


@pytest.mark.usefixtures("noiseless")
@pytest.mark.parametrize("searching", [True, False])
def test_one_episode_moves_all_that_its_agent_sends_by_at_most_the_sensitivity(searching):
    federation, random, moves = one_agent(searching), np.random.default_rng(0), []
    for size in (0, 1e-300, 1e-3, 1, 1e3, 1e30, 1e150, 1e300) * 3:
        others = [episode(random) for _ in range(3)]
        odd, place = episode(random, size, int(random.choice([1, 7, 900]))), random.integers(4)
        with_it = sent(federation, [*others[:place], odd, *others[place:]])
        moves.append(np.linalg.norm(with_it - sent(federation, others)))
    assert 0.7 * UNIT < max(moves) <= UNIT


@pytest.mark.usefixtures("noiseless")
def test_an_episode_leaves_no_trace_in_a_later_batch():
    def later(size):
        federation, random = Federation(epsilon=50, agents=1, episodes=1), np.random.default_rng(0)
        for iteration, one in ((100, episode(random, size)), (101, episode(random))):
            federation.agents[0].collector = Replayed([one])
            request = messages.Resync(replace(shared, iteration=iteration).snapshot(), None)
            reply = federation.clients[0].handle(
                messages.pack(messages.stamp(iteration, 0), request)
            )
        assert isinstance(messages.unpack(reply), messages.Counts)
        return reply

    shared = one_agent(searching=False).server.shared
    assert later(1e9) == later(1)


def test_a_server_gets_nothing_more_by_asking():
    federation = Federation(epsilon=1, episodes=2)
    federation.iterate(1)
    for request in (messages.Contribute(b"", 0.0, 1.0), messages.Probe(b"", 1.0, b"")):
        reply = federation.clients[0].handle(messages.pack(messages.stamp(1, 5), request))
        assert isinstance(messages.unpack(reply), messages.OutOfSync)


@pytest.fixture
def totals(monkeypatch):
    """It replaces each agent's rows with those given, and lists the means that the server reads."""
    read, means = PrivateLean.read, []

    def recorded(self, shared, mean, deviation):
        means.append((mean, deviation))
        return read(self, shared, 0 * mean, 1e6)

    def plant(rows=lambda length: np.zeros((1, length))):
        monkeypatch.setattr(PrivateLean, "terms", lambda self, *_: rows(self._length))
        means.clear()
        return means

    monkeypatch.setattr(PrivateLean, "read", recorded)
    return plant


def assert_variance(means, episodes, shares):
    """That of the totals, in units of what ε = 1 needs, and that the server is told of it."""
    drawn = np.concatenate([mean for mean, _ in means])
    assert np.mean(drawn**2) * (episodes / 4.045) ** 2 == pytest.approx(shares, rel=0.12)
    assert means[0][1] == pytest.approx(drawn.std(), rel=0.06)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [({}, 3), ({"secure": True}, 3 / 2), ({"secure": True, "honest": 3}, 1)],
)
def test_the_noise_has_the_stated_variance(train, totals, settings, shares):
    means = totals()
    train(Wide, epsilon=1, agents=3, episodes=1, **settings)
    assert_variance(means, 3, shares)


def test_a_lost_site_does_not_reduce_it(totals):
    federation = Federation(Wide, epsilon=1, agents=4, episodes=1, secure=True, honest=4)
    federation.minimum, lost, means = 2, [], totals()

    def lose(replies):
        if 3 in replies and messages.kind(replies[3]) is messages.Counts:
            lost.extend([2, 3])
        return {agent: it for agent, it in replies.items() if agent not in lost}

    federation.tamper = lose
    federation.available = lambda: [it for it in range(4) if it not in lost]
    assert {tuple(it.participants) for it in federation.iterate(4)} == {(0, 1)}
    assert_variance(means, 2, 1)


def test_it_does_not_follow_the_seed(train, totals):
    means = totals()
    for _ in range(2):
        train(Wide, epsilon=1, episodes=1, iterations=1)
    assert abs(np.corrcoef(means[0][0], means[1][0])[0, 1]) < 0.17


def test_a_resume_releases_no_episode_twice(train, tmp_path):
    diary, arguments = tmp_path / "diary", {"g": 10, "max_episode_steps": 3}
    run = train(
        "toys:Watched-v0", env_args=arguments | {"diary": str(diary)}, epsilon=1, episodes=2
    )
    for copy in ("a", "b"):  # as after a crash, which repeats the iterations since a checkpoint
        fednpg.resume(shutil.copytree(run.path, tmp_path / copy), iterations=6, progress=False)
    states = diary.read_text().splitlines()
    assert len(set(states)) == len(states) == 8 * 2 * 2 * 3


@pytest.mark.parametrize("settings", [{"agents": 1}, {"agents": 2, "secure": True, "honest": 2}])
@pytest.mark.parametrize(("share", "passes"), [(1, True), (0.5, False)])
def test_an_audit_passes_and_fails_with_half_the_noise(
    train, totals, monkeypatch, settings, share, passes
):
    """Canaries on 500 coordinates at once, as in Steinke, Nasr and Jagielski (2023).

    A lower bound on how far they stand out gives one on δ at ε = 1 (Balle and Wang, 2018).
    """
    noise.multiplier(1.0)
    gaussian, turns, agents = noise._gaussian, itertools.count(), settings["agents"]
    monkeypatch.setattr(noise, "_gaussian", lambda scale: gaussian(share * scale))
    means = totals(lambda length: np.eye(500, length) * 100 * (next(turns) % agents == 0))
    train(Wide, epsilon=1, episodes=500, iterations=8, **settings)
    planted, bare = np.hsplit(np.array([mean[:1000] for mean, _ in means]), 2)
    shift = (planted.mean() - bare.mean()) / bare.std() - 4 * np.sqrt(2 / bare.size)
    shift = max(shift, 1e-3)
    delta = norm.cdf(shift / 2 - 1 / shift) - np.e * norm.cdf(-shift / 2 - 1 / shift)
    assert (delta <= 1e-5) == passes


def test_an_episodes_gradient_is_the_surrogates():
    federation = Federation(Mixed, squash=True, critic="own", std_rate=1)
    federation.iterate(3)
    agent, network = federation.agents[0], federation.spec.network
    problem, batch = agent.problem, agent.batch
    found = derivatives.gradient(network, problem.parameters, batch, problem.advantages) / 64
    np.testing.assert_allclose(found, problem.gradient, atol=1e-5)


def test_it_learns_and_states_its_guarantee(train):
    run = train(
        lambda: Target(length=1), epsilon=8, episodes=64, secure=True, iterations=25, gamma=0
    )
    statement = json.loads((run.path / "privacy.json").read_text())
    assert (statement["epsilon"], statement["delta"], run.settings.algo) == (8, 1e-5, "fednpg-lean")
    assert "episode" in statement["unit"]
    assert "all but one agent" in statement["assumptions"][1]
    assert error_on_target(run.policy) < 0.22
    assert {it.agent_returns for it in run.metrics} == {(None, None)}
    with pytest.raises(InputError, match="changes secure"):
        fednpg.resume(run.path, env=Target, secure=False, iterations=26)


@pytest.mark.parametrize(
    "units",
    [
        {"offset": 300},
        {"offset": 101_325, "unit": 100, "scale": 1e6},
        {"unit": 1e-5, "scale": 1e-8},
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_learns_in_raw_units(train, units):
    run, env = train(lambda: Raw(**units), epsilon=50, iterations=30, **PRIVATE), Raw(**units)
    x = np.linspace(-1, 1, 41)
    actions, _ = run.policy.predict(env.shown(np.column_stack([x, np.full_like(x, 7.0)])))
    assert np.sqrt(np.mean((actions[:, 0] - 0.5 * x) ** 2)) < 0.2  # 0.29 before training
    returns = [it.return_mean / env.scale for it in run.metrics if it.return_mean is not None]
    assert -1 < min(returns) < max(returns) < 0.1


def test_a_constant_feature_loses_its_random_weights_in_case_it_starts_to_vary(train):
    """The run ends after its first step, which is kept short, since its noise follows no seed."""
    settings = {"epsilon": 50, "delta": 1e-3, "iterations": 30, **PRIVATE}
    run = train(Raw, callback=lambda it: bool(it.skipped), **settings)
    weights = run.policy.network.unflatten(run.policy.parameters).weights[0].weights
    varying, constant = np.linalg.norm(weights, axis=1)
    assert constant < 0.3 * varying


def test_where_noise_swamps_the_signal_it_stays_put_and_says_what_it_lacks(train, caplog):
    run = train(epsilon=0.3, episodes=2, iterations=30, target_return=-10)
    assert run.stopped_by == "iterations"
    assert {(it.step_size, it.return_mean) for it in run.metrics} == {(0, None)}
    assert run.metrics[-1].env_steps == 30 * 2 * 2
    [advice] = [it for it in caplog.messages if "stayed put" in it]
    assert "times less noise, use --episodes" in advice


def test_noise_alone_seldom_moves_the_policy(train, monkeypatch):
    monkeypatch.setattr(derivatives, "gradient", lambda network, *_: np.zeros(network.size))
    run = train(lambda: Counter(length=1, blind=True), epsilon=50, episodes=8, iterations=60)
    assert any(it.return_mean is not None for it in run.metrics[:45])
    assert sum(not it.skipped for it in run.metrics) <= 2


def test_a_gradient_that_is_slow_to_show_earns_a_shorter_step_and_no_momentum():
    federation = one_agent(searching=False)
    algorithm, shared = federation.spec.method, federation.server.shared
    stale = shared.carried._replace(direction=np.ones_like(shared.parameters))
    faint = np.eye(algorithm._length)[0] * 0.1  # χ² grows by 1 in each iteration
    shared, waited = replace(shared, carried=stale), 1
    while (reading := algorithm.read(shared, faint, 0.1)).skipped:
        direction, carried = algorithm.direction(shared, reading.broadcast)
        assert not direction.any()
        shared, waited = replace(shared, carried=carried), waited + 1
    assert waited > 2 * 16
    assert reading.signal == pytest.approx((1 - algorithm.basis.kept / waited) / waited**0.5)
    assert shared.carried.direction.max() < 1e-9


@pytest.mark.parametrize(("target", "stopped_by"), [(3.02, "iterations"), (2.5, "target_return")])
def test_a_target_is_met_only_beyond_the_noise(train, target, stopped_by):
    run = train(
        lambda: Counter(blind=True), epsilon=50, episodes=8, iterations=40, target_return=target
    )
    assert run.stopped_by == stopped_by
    errors = [
        (it.return_mean - 3) / it.algorithm[RETURN_NOISE] for it in run.metrics if it.episodes
    ]
    assert 0 < max(np.abs(errors)) < 5


def test_a_policy_that_it_starts_from_keeps_its_normaliser(train):
    first = train()
    run = train(epsilon=50, episodes=16, iterations=8, init_policy=first.path)
    assert not all(it.skipped for it in run.metrics)
    assert all(map(np.array_equal, run.policy.normaliser, first.policy.normaliser))


@pytest.mark.slow
def test_a_site_enforces_its_own_limit_and_keeps_the_statement(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn, "ab")
    server = deployment.serve("--epsilon=2", "--episodes=4", "--iterations=5")
    sites = [
        deployment.join("a", "--max-epsilon=2", "--out=home"),
        deployment.join("b", "--max-epsilon=1"),
    ]
    says(sites[1], "has --epsilon 2, and this site's --max-epsilon is 1")
    assert sites.pop().wait(60) == 2
    sites.append(deployment.join("b"))
    assert [it.wait(120) for it in (server, *sites)] == [0, 0, 0]
    statements = {(it / "privacy.json").read_text() for it in (deployment.run, tmp_path / "home")}
    assert [json.loads(it)["epsilon"] for it in statements] == [2]
    assert fednpg.evaluate(tmp_path / "home", episodes=1).returns
