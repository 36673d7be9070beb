"""What `--robust` promises, and which settings go together."""

import re
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import liars
import numpy as np
import pytest
from checks import outcome
from deployments import Deployment, says
from federations import Federation
from in_process import InProcess
from toys import Target, error_on_target

import fednpg
from fednpg import InputError, trees
from fednpg.aggregation.base import Exchange, Incoming
from fednpg.aggregation.layout import Layout, Slot, joined
from fednpg.aggregation.robust import (
    REASONS,
    Reputation,
    RobustSum,
    mixed,
    robust_mean,
    trimmed_mean,
)
from fednpg.combinations import byzantine, quorum
from fednpg.federation.cohort import TooFewAgents
from fednpg.federation.returns import means
from fednpg.federation.statistics import AgentCounts, Report, Units
from fednpg.learning.moments import Increments
from fednpg.policy.features import Normaliser
from fednpg.presets import resolve
from fednpg.storage import version_2

WIDE = {"hidden": (24,), "critic_hidden": (24,), "gamma": 0, "robust": True}
SPREAD = pytest.approx(0.58, abs=0.06)  # of Target's first feature


class Inflated(Target):
    def observe(self):
        return 1e6 * super().observe()


def distrusted(run):
    return sorted(dict(run.metrics[-1].distrusted))


@pytest.mark.parametrize("lie", liars.LIES, ids=lambda lie: lie.__name__)
@pytest.mark.slow
def test_it_learns_beside_two_liars_of_seven_and_names_them(train, lie):
    with liars.told(lie, (5, 6)):
        run = train(agents=7, steps=128, iterations=15, **WIDE)
    assert error_on_target(run.policy) < 0.1
    # Noise that is three times a gradient's length lies at the edge of what counts as far.
    assert distrusted(run) in ([[5], [6], [5, 6]] if lie is liars.noise else [[5, 6]])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["fednpg-lean", "fednpg-cg", "fedppo", "momentum:Momentum"])
def test_every_algorithm_survives_liars_and_names_them(train, algo):
    def lie(*arguments):
        return liars.huge_weight(liars.flipped_sign(*arguments), *arguments[1:])

    with liars.told(lie, (5, 6)):
        run = train(algo=algo, agents=7, iterations=25, delta=0.01, **WIDE)
    assert error_on_target(run.policy) < 0.16
    assert distrusted(run) == [5, 6]


def test_a_site_with_a_flipped_reward_is_named(train):
    run = train([Target] * 3 + [partial(Target, scale=-1)], agents=4, iterations=20, **WIDE)
    assert distrusted(run) == [3]
    assert error_on_target(run.policy) < 0.1


@pytest.mark.parametrize(
    "envs",
    [
        [partial(Target, slope=it) for it in (0.2, 0.4, 0.5, 0.6, 0.8)],
        [partial(Target, scale=it) for it in (1, 1, 1, 100, 0.01)],
        [partial(gym.make, "Pendulum-v1", g=it) for it in (2, 6, 10, 14, 18)],
    ],
)
@pytest.mark.slow
def test_agents_that_merely_differ_stay_trusted(train, envs):
    run = train(envs, agents=5, steps=200, iterations=30, **WIDE | {"gamma": 0.9})
    assert not any(it.distrusted for it in run.metrics)


def attacks(honest, count, random):
    """Rows for so many liars, who know the honest ones."""
    mean, deviation, shape = honest.mean(axis=0), honest.std(axis=0), (count, honest.shape[1])
    for size in (0.1, 0.5, 1, 2, 3, 5, 10, 1e3, 1e30, 1e290):
        yield np.broadcast_to(mean + size * deviation, shape)
        yield np.broadcast_to(-size * mean, shape)
        yield mean + size * deviation * random.normal(size=shape)
        yield np.vstack([mean + deviation, mean + size * random.normal(size=shape)[1:]])


def robust_totals(terms, slots, steps, distrusted=()):
    learning = resolve({"robust": True, "agents": len(terms), "steps": steps}).learning
    reputation = Reputation.none(len(terms))
    reputation.distrusted[0, list(distrusted)] = True
    incoming = Incoming(Exchange(1, 0), slots, {}, None, None, dict(enumerate(terms)))
    return RobustSum(learning, reputation).receive(incoming).total


def per_step(rows, slot, distrusted=()):
    """Of agents whose batches differ in length."""
    steps = [2 ** (3 + at) for at in range(len(rows))]
    terms = [[row * count] for row, count in zip(rows, steps, strict=True)]
    return robust_totals(terms, [slot], steps, distrusted)[0] / sum(steps)


@pytest.mark.parametrize(("n", "f"), [(3, 1), (4, 1), (7, 3), (10, 3), (16, 2)])
def test_a_vector_is_within_the_proved_bounds_whoever_is_trusted(n, f):
    random, ratio = np.random.default_rng(n), f / (n - 2 * f)
    kappa = 8 * f / (n - f) * (6 * ratio * (1 + ratio) + 1)
    lying = np.arange(n) >= n - f
    for length, offset in product((1, 3, 100), (0, 1e9)):
        honest = offset + random.standard_t(3, (n - f, length))
        mean, deviation = honest.mean(axis=0), np.sqrt(honest.var(axis=0).sum())
        for lies in attacks(honest, f, random):
            order = random.permutation(n)
            rows = np.vstack([honest, lies.clip(-1e100, 1e100)])[order]
            centre = trimmed_mean(mixed(rows, f), f)
            assert np.linalg.norm(centre - mean) <= np.sqrt(kappa) * deviation
            for trusted in (lying, ~lying, lying | True, lying & False):
                step = robust_mean(rows, Slot(length), f, trusted[order]) - centre
                radius = 4 * np.hypot(deviation, np.linalg.norm(centre - mean))
                assert np.linalg.norm(step) <= 1.001 * radius


@pytest.mark.parametrize("slot", [Slot(20), Slot(20, 64), Slot(20, 32, unlike=True)])
@pytest.mark.parametrize(
    ("distrusted", "deviations"), [((), 1.6), ((0, 1, 2, 3), 2.6), ((6, 7, 8, 9), 0.7)]
)
def test_no_lie_moves_a_total_by_more_than_a_few_honest_deviations(slot, distrusted, deviations):
    random = np.random.default_rng(0)
    units = np.geomspace(1e-9, 1e9, 20) if slot.exact else 1
    honest = units * random.normal(size=(7, 20))
    for lies in attacks(honest / units, 3, random):
        mean = per_step(np.vstack([honest, units * lies.clip(-1e290, 1e290)]), slot, distrusted)
        assert np.linalg.norm((mean - honest.mean(axis=0)) / units) < deviations * np.sqrt(20)
        if slot.unlike:
            assert ((honest.min(axis=0) <= mean) & (mean <= honest.max(axis=0))).all()


@pytest.mark.parametrize("lying", [(), (7, 8, 9)])
def test_a_vector_is_the_plain_mean_of_the_honest_once_any_liars_are_distrusted(lying):
    rows = np.random.default_rng(0).normal(size=(10, 200))
    rows[0] *= 3  # it has seen something rare
    rows[list(lying)] *= -30
    assert per_step(rows, Slot(200), lying) == pytest.approx(rows[: 10 - len(lying)].mean(axis=0))


@pytest.mark.parametrize("agents", [10, 13])
def test_three_far_liars_give_a_near_one_no_more_than_an_honest_agents_weight(agents):
    """Four of ten are beyond the promise."""
    rows = np.random.default_rng(0).normal(size=(agents, 2000))
    rows[-4] *= 0.8
    rows[-3:] *= 1e6
    mean = per_step(rows, Slot(2000))
    assert np.linalg.lstsq(rows.T, mean, rcond=None)[0][-4] < 1.1 / (agents - 4)
    assert np.linalg.norm(mean) < np.linalg.norm(rows[0])


def test_lies_leave_the_variance_of_features_in_raw_units_and_the_logged_means():
    random, units = np.random.default_rng(0), np.array([1e-6, 1, 1e6])
    tally_layout = Layout(lambda it: it.reshape(-1, 2), (Slot(6, 32, unlike=True, paired=True),))
    layout = joined(lambda *it: it, tally_layout, Increments.layout(1, Normaliser.initial(3, True)))
    terms = []
    for agent, steps in enumerate(random.integers(200, 2000, 7)):
        seen, ended = units * random.normal(1e5, 1, (steps, 3)), agent + 1.0
        tally = np.array([ended, 9 * ended, 0, 0, ended, ended / 2])
        sums = Increments(steps, 0, seen.sum(axis=0), (seen**2).sum(axis=0), np.zeros(3))
        if agent < 2:  # within the honest spread of the squares, but not of the variance
            sums = sums._replace(second=sums.second * (1 + 1e-7))
            tally = np.array([150, 1e9, 0, 0, 150, -1e9])
        terms.append(trees.leaves((tally, sums)))
    tally, (samples, _, first, second, *_) = layout.tree(robust_totals(terms, layout.slots, 512))
    assert np.sqrt(second / samples - (first / samples) ** 2) == pytest.approx(units, rel=0.1)
    assert tally[0, 0] == 7
    assert means(tally, "ab") == (pytest.approx(9), pytest.approx({"b": 0.5}))


def false_counts(reply, others, random):
    """It asks for every comparison, and has huge rewards and features."""
    if isinstance(asked := reply.asked, AgentCounts):
        return reply._replace(asked=AgentCounts(1, 1, 1, 1, asked.with_new_episodes))
    if isinstance(asked, Units):
        return reply._replace(asked=Units(np.array([1, 60.0]), asked.magnitudes + 1e6))
    return reply


@pytest.mark.parametrize("rewarded", [1, 2, 5])
def test_false_counts_set_no_unit_and_cost_no_agent_its_place(rewarded):
    envs = [Target] * rewarded + [partial(Target, scale=0)] * (7 - rewarded)
    federation = Federation(envs, agents=7, **WIDE)
    with liars.told(false_counts, (5, 6)):
        outcomes = federation.iterate(11)  # the normaliser is not due to move in the last
    assert not any(it.left_out for it in outcomes)
    assert [it.state.unit.size for it in federation.agents[:5]] == [1] * 5
    assert federation.server.shared.normaliser.scale[0] == SPREAD


def test_false_counts_do_not_keep_an_agent_from_converting_its_unit():
    federation = Federation([Target] * 6 + [partial(Target, scale=80)], agents=7, **WIDE)
    with liars.told(false_counts, (0, 1)):
        federation.iterate(4)
    assert federation.agents[6].state.unit.size == pytest.approx(80, rel=0.4)


def test_a_liars_return_counts_for_nothing_before_most_honest_episodes_end():
    def boast(reply, *_):
        if not isinstance(reply.asked, Report):
            return reply
        progress = reply.asked.progress._replace(agents=1, episodes=20)
        tally = np.array([[1, 1e6], [1, 1e6]])
        return reply._replace(asked=reply.asked._replace(tally=tally, progress=progress))

    federation = Federation(partial(Target, length=300), agents=7, **WIDE | {"steps": 64})
    with liars.told(boast, (6,)):
        outcomes = federation.iterate(5)
    assert not any(it.left_out or it.info for it in outcomes)
    assert [it.mean_return for it in outcomes[:4]] == [None] * 4
    assert outcomes[4].mean_return < 0


def test_a_false_weight_changes_no_step():
    def parameters(lie):
        federation = Federation(agents=4, **WIDE)
        with liars.told(lie, (3,)):
            federation.iterate(2)
        return federation.parameters

    true = parameters(lambda reply, *_: reply)
    assert parameters(lambda reply, *_: reply._replace(weight=1)) == pytest.approx(true)


@pytest.fixture
def false_moments(train, monkeypatch):
    """A run whose last two agents send them, while some honest ones miss the first iteration."""

    def run(agents, absent, iterations):
        present = set(range(absent, agents))
        monkeypatch.setattr(InProcess, "available", lambda _: sorted(present))
        with liars.told(liars.false_moments, (agents - 2, agents - 1)):
            back = {"callback": lambda _: present.update(range(absent))}
            ended = train(agents=agents, iterations=iterations, **back, **WIDE)
        assert len(ended.metrics[0].agents) == agents - absent
        return ended

    return run


def test_false_moments_stay_out_at_the_default_quorum(false_moments):
    assert false_moments(agents=7, absent=2, iterations=1).policy.normaliser.scale[0] == SPREAD


def test_false_moments_from_two_of_five_stay_out_while_an_honest_agent_is_absent(false_moments):
    run = false_moments(agents=5, absent=1, iterations=15)
    assert run.policy.normaliser.scale[0] == SPREAD
    assert error_on_target(run.policy) < 0.1
    assert distrusted(run) == [3, 4]


def test_false_moments_that_got_in_fade_once_their_agents_are_distrusted(false_moments):
    assert false_moments(agents=5, absent=2, iterations=2).policy.normaliser.scale[0] > 10
    assert false_moments(agents=5, absent=2, iterations=26).policy.normaliser.scale[0] == SPREAD


@pytest.mark.parametrize(("honest", "lying"), [(7, 3), (2, 1)])
def test_it_protects_at_a_low_participation(train, caplog, honest, lying):
    envs = [Target] * honest + [Inflated] * lying
    run = train(envs, agents=len(envs), participation=0.3, iterations=15, **WIDE)
    assert {len(it.agents) for it in run.metrics} == {len(envs)}
    assert "--robust draws every agent" in caplog.text
    assert run.policy.normaliser.scale[0] == SPREAD
    assert error_on_target(run.policy) < 0.12
    assert distrusted(run) == list(range(honest, len(envs)))


def test_an_iteration_that_loses_its_honest_majority_does_not_count():
    federation = Federation(agents=3, **WIDE)
    federation.tamper = lambda replies: {agent: replies[agent] for agent in (0, 1)}
    with pytest.raises(TooFewAgents):
        federation.iterate(1)


def test_the_quorum_keeps_an_honest_majority_and_by_default_outlasts_the_liars():
    for agents in range(3, 40):
        usual, low = (
            resolve({"robust": True, "agents": agents, "min_agents": it}) for it in (None, 1)
        )
        f = byzantine(usual)
        assert f + 1 >= agents / 3
        assert quorum(usual, 1) >= quorum(low, 1) > 2 * f
        assert quorum(usual, 1) == (agents - f if agents > 3 else 3)


def test_whoever_format_2_distrusted_stays_so():
    scores, distrusted = np.ones((6, 7)), np.zeros((6, 7), bool)
    distrusted[[0, 3, 5], [1, 2, 4]] = True
    history = {"scores": scores, "squares": scores, "distrusted": distrusted}
    reputation = trees.restored(Reputation.none(7), version_2._reputation(history))
    assert reputation.named() == {1: REASONS[0], 2: REASONS[1], 4: REASONS[4]}


def test_it_resumes_exactly(train):
    whole, half = (train(robust=True, agents=3, iterations=it) for it in (8, 4))
    fednpg.resume(half.path, iterations=8, progress=False)
    assert outcome(half.path) == outcome(whole.path)


@pytest.mark.slow
def test_a_site_must_consent_to_be_read_and_a_liar_is_named(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn, "abcd")
    server = deployment.serve(
        "--robust", "--agents=4", "--min-agents=4", "--iterations=20", "--gamma=0", "--steps=256"
    )
    sites = [deployment.join(name, "--min-sites=1", "--seed=0") for name in "abc"]
    says(refusing := deployment.join("d"), "--robust, and would read .* --min-sites 1")
    assert refusing.wait(60) == 2
    sites.append(deployment.join("d", "--min-sites=1", "--seed=0", "--env-arg=scale=-1"))
    assert [it.wait(120) for it in (server, *sites)] == [0] * 5
    assert "agent 3 (site 'd'): it is distrusted" in server.log.read_text()


def test_the_manuals_table_says_what_goes_together():
    page = (Path(__file__).parents[2] / "docs/privacy.md").read_text()
    table = page.partition("## What goes together")[2].strip().split("\n\n")[0]
    (_, *columns), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())

    def settings(cell):
        flags = re.findall(r"`--(\w+) ?([^`]*)`", cell)
        return [{name: value or True} for name, value in flags]

    for (row, *cells), at in product(rows, range(len(columns))):
        for one, other in product(settings(row), settings(columns[at])):
            if cells[at] == "yes":
                assert resolve(one | other)
            elif cells[at] != "—":
                with pytest.raises(InputError, match="the nearest that works is"):
                    resolve(one | other)
    assert len(rows) >= 7
