"""What `--epsilon` promises. The noise follows no seed, so each bound leaves room for chance."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from brought import Mixed
from deployments import Deployment, says
from federations import Federation
from scipy.stats import beta
from toys import Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.aggregation import noise
from fednpg.collectors.base import Batch, Collector
from fednpg.federation import messages
from fednpg.learning import scores

UNIT = noise.SENSITIVITY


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
    return Batch(numbers(steps, 2), choices, numbers(steps), ends, cuts, numbers(len(cuts), 2), [0])


def sent(federation, episodes):
    """Every number that agent 0 sends in the next iteration, which is then undone."""
    agent, server = federation.agents[0], federation.server
    before = agent.replica, agent.state, server.save()
    agent._collector, federation.traffic = Replayed(episodes), []
    federation.iterate(1)
    payloads = [messages.unpack(replies[0]).sealed for _, replies in federation.traffic]
    agent.replica, agent.state = before[:2]
    server._catch_up._log.clear()
    server.restore(before[2])
    return np.frombuffer(b"".join(payloads))


@pytest.fixture
def noiseless(monkeypatch):
    noise.multiplier(1.0)
    monkeypatch.setattr(noise, "_gaussian", lambda scale: lambda numbers: numbers)


def test_the_noise_is_what_the_accounting_of_a_gaussian_needs():
    assert noise.multiplier(1.0) == pytest.approx(4.045, abs=1e-3)
    assert noise.multiplier(2.0) == pytest.approx(2.149, abs=1e-3)
    assert noise.multiplier(0.01) > noise.multiplier(50.0) > 0


@pytest.mark.usefixtures("noiseless")
@pytest.mark.parametrize("iteration", [1, 6])
def test_one_episode_moves_all_that_its_agent_sends_by_at_most_the_sensitivity(iteration):
    federation, random, moves = (
        Federation(epsilon=1, agents=1, episodes=4),
        np.random.default_rng(0),
        [],
    )
    federation.iterate(iteration - 1)
    for size in (0, 1e-300, 1e-3, 1, 1e3, 1e30, 1e150, 1e300) * 3:
        others = [episode(random) for _ in range(3)]
        odd, place = episode(random, size, int(random.choice([1, 7, 900]))), random.integers(4)
        with_it = sent(federation, [*others[:place], odd, *others[place:]])
        moves.append(np.linalg.norm(with_it - sent(federation, others)))
    assert 0.8 * UNIT < max(moves) <= UNIT


@pytest.mark.usefixtures("noiseless")
def test_an_episode_leaves_no_trace_in_a_later_batch():
    def later(size):
        federation, random = Federation(epsilon=1, agents=1, episodes=1), np.random.default_rng(0)
        agent, rules = federation.agents[0], federation.rules
        for iteration, one in ((5, episode(random, size)), (6, episode(random))):
            agent._collector = Replayed([one])
            request = messages.Resync(replace(rules.initial, iteration=iteration).snapshot(), None)
            reply = agent.handle(messages.pack(messages.stamp(iteration, 0), request))
        return reply

    assert later(1e9) == later(1)


def test_a_server_gets_nothing_more_by_asking():
    federation = Federation(epsilon=1, episodes=2)
    federation.iterate(1)
    for request in (messages.Contribute(b"", 0.0, 1.0, 0.0, 1.0), messages.Probe(b"", 1.0, None)):
        reply = federation.agents[0].handle(messages.pack(messages.stamp(1, 5), request))
        assert isinstance(messages.unpack(reply), messages.OutOfSync)


def added_noise(federation, monkeypatch, iterations):
    """In the totals that the server reads."""
    totals = []
    monkeypatch.setattr(noise, "rounded", lambda term: np.zeros(len(term), np.int64))
    read = type(federation.rules.algorithm).read

    def recorded(self, shared, mean, deviation):
        totals.append(mean / deviation)
        return read(self, shared, mean, deviation)

    monkeypatch.setattr(type(federation.rules.algorithm), "read", recorded)
    outcomes = federation.iterate(iterations)
    sizes = [noise.deviation(federation.rules.learning, len(it.participants)) for it in outcomes]
    return np.concatenate([it * size for it, size in zip(totals, sizes, strict=True)]), outcomes


@pytest.mark.parametrize(
    ("settings", "shares"),
    [({}, 5), ({"secure": True}, 5 / 4), ({"secure": True, "honest": 2}, 5 / 2)],
)
def test_the_noise_has_the_stated_variance(monkeypatch, settings, shares):
    federation = Federation(epsilon=1, agents=5, episodes=1, **settings)
    drawn, _ = added_noise(federation, monkeypatch, 80)
    assert np.mean(drawn**2) / noise.multiplier(1.0) ** 2 == pytest.approx(shares, rel=0.18)


def test_a_lost_site_does_not_reduce_it(monkeypatch):
    federation = Federation(epsilon=1, agents=4, episodes=1, secure=True, honest=4)
    federation.minimum, lost = 2, []

    def lose(replies):
        if 3 in replies and messages.kind(replies[3]) is messages.Report:
            lost.extend([2, 3])
        return {agent: it for agent, it in replies.items() if agent not in lost}

    federation.tamper = lose
    federation.available = lambda: [it for it in range(4) if it not in lost]
    drawn, outcomes = added_noise(federation, monkeypatch, 80)
    assert {tuple(it.participants) for it in outcomes} == {(0, 1)}
    assert np.mean(drawn**2) / noise.multiplier(1.0) ** 2 == pytest.approx(1, rel=0.18)


def test_it_does_not_follow_the_seed(monkeypatch):
    one, other = (added_noise(Federation(epsilon=1, episodes=1), monkeypatch, 20)[0] for _ in "ab")
    assert abs(np.corrcoef(one[: len(other)], other)[0, 1]) < 0.25


def test_a_resume_releases_no_episode_twice(train, tmp_path):
    diary, arguments = tmp_path / "diary", {"g": 10, "max_episode_steps": 3}
    run = train(
        "toys:Watched-v0", env_args=arguments | {"diary": str(diary)}, epsilon=1, episodes=2
    )
    for copy in ("a", "b"):  # as after a crash, which repeats the iterations since a checkpoint
        fednpg.resume(shutil.copytree(run.path, tmp_path / copy), iterations=6, progress=False)
    states = diary.read_text().splitlines()
    assert len(set(states)) == len(states) == 8 * 2 * 2 * 3


def audited(trials):
    """A lower bound on ε at 99.9% confidence, from guessing whether a planted episode was there."""
    federation, random = Federation(epsilon=1, agents=1, episodes=2), np.random.default_rng(0)
    federation.iterate(4)
    other, planted = episode(random), episode(random, 1e6)
    trace = federation.rules.algorithm.term(federation.server.shared, planted)
    base = noise.rounded(federation.rules.algorithm.term(federation.server.shared, other))
    hits = [
        sum(
            (sent(federation, batch) - base) @ trace > UNIT * (trace @ trace) / 2
            for _ in range(trials)
        )
        for batch in ([other, planted], [other])
    ]
    found, false = (
        beta.ppf(5e-4, hits[0], trials - hits[0] + 1),
        beta.isf(5e-4, hits[1] + 1, trials - hits[1]),
    )
    return np.log((found - noise.DELTA) / false)


def test_an_audit_stays_below_epsilon():
    assert audited(150) < 1


@pytest.mark.usefixtures("noiseless")
def test_the_audit_finds_the_episode_when_the_noise_is_off():
    assert audited(150) > 2.5


def test_an_episodes_gradient_is_the_surrogates():
    federation = Federation(Mixed, squash=True, critic="own", std_rate=1)
    federation.iterate(3)
    work, network = federation.agents[0].work, federation.rules.network
    problem, batch = work.problem, work.valuation.batch
    found = scores.gradient(network, problem.parameters, batch, problem.advantages) / 64
    np.testing.assert_allclose(found, problem.gradient, atol=1e-5)


def test_it_learns_and_states_its_guarantee(train):
    run = train(
        lambda: Target(length=1), epsilon=8, episodes=100, secure=True, iterations=25, gamma=0
    )
    statement = json.loads((run.path / "privacy.json").read_text())
    assert (statement["epsilon"], statement["delta"], run.settings.algo) == (8, 1e-5, "fednpg-lean")
    assert "episode" in statement["unit"]
    assert "all but one agent" in statement["assumptions"][1]
    assert error_on_target(run.policy) < 0.22
    assert {it.agent_returns for it in run.metrics} == {(None, None)}
    with pytest.raises(InputError, match="changes secure"):
        fednpg.resume(run.path, env=Target, secure=False, iterations=26)


def test_a_policy_that_it_starts_from_keeps_its_normaliser(train):
    first = train()
    run = train(epsilon=1, episodes=2, init_policy=first.path)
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
