"""Every mode keeps every promise. docs/promises.md has the table, and says how a feature joins."""

import re
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations, count
from pathlib import Path

import numpy as np
import pytest
from checks import logged, weights
from promises import harness
from promises.modes import AXES, COMMON, MODES, PAIRS, QUICK_ROWS, REFUSED, ROWS, UNSEEDED
from promises.tasks import GLITCH, TAG, Dials, Doubled

import fednpg

# The stake is too small to show in a return, and yet the policy moves.
PAID, RETURN = {"pay": 1.5, "limit": 7, "stake": 1e-4}, 1.5 * 7

LEARNED = 0.14  # an error that only a policy which follows all three dials can have


class Row:
    """The public calls, with the settings of some modes."""

    def __init__(self, modes, train, monkeypatch):
        self.modes, self._train, self.settings, self.task = set(modes), train, dict(COMMON), {}
        for name in modes:
            mode = dict(MODES[name])
            self.task |= mode.pop("task", {})
            mode.pop("patch", lambda _: None)(monkeypatch)
            self.settings |= mode
        self.env, self.private = self.settings.pop("env"), "private" in modes
        self.network = {"network": self.settings["network"]} if "own_network" in modes else {}

    def train(self, task=None, odd=None, env=None, **settings):
        """`task` has every agent's arguments, and `odd` those of some agents, by number."""
        own = [(odd or {}).get(agent, {}) for agent in range(self.settings["agents"])]
        arguments = {"env_args": self.task | (task or {}), "agent_env_args": own if odd else ()}
        if odd and "world" in self.modes:
            arguments = {"env_args": arguments["env_args"] | {"own": own}}
        return self._train(env or self.env, **self.settings | arguments | settings)

    def long_enough(self):
        """A fallback's controller takes most of the first episodes, which shortens the steps."""
        return updates(28 if "fallback" in self.modes else 14)

    def envs(self, **arguments):
        """A factory for each agent. That of agent 1 adds these arguments."""
        if "world" in self.modes:
            return partial(self.env, own=[{}, arguments])
        return [
            self.env,
            partial(self.env, **arguments),
            *[self.env] * (self.settings["agents"] - 2),
        ]

    def resume(self, run, env=None, **settings):
        again = {"env": env or self.env, "progress": False} | self.network
        return fednpg.resume(run.path, **again | settings)

    def evaluate(self, run):
        return fednpg.evaluate(run.path, env=self.env, episodes=1, **self.network)

    def error(self, run, **task):
        agents = range(self.settings["agents"]) if "personal" in self.modes else ()
        policies = [fednpg.load(run.path, agent=it, **self.network) for it in agents]
        return np.median([Dials(**self.task | task).error(it) for it in policies or [run.policy]])


def _marked(rows):
    return [pytest.param(it, marks=() if it in QUICK_ROWS else pytest.mark.slow) for it in rows]


@pytest.fixture(params=_marked(ROWS), ids="-".join)
def row(request, train, monkeypatch):
    return Row(request.param, train, monkeypatch)


def rows_with(mode, *without):
    """For a promise that only one mode makes, and that it does not make with the rest."""
    rows = [it for it in ROWS if mode in it and not {*without} & {*it}]
    return pytest.mark.parametrize("row", _marked(rows), ids="-".join, indirect=True)


def until(times, happened):
    """A private run's first iterations only find the units, and their number varies."""
    seen = count(1)
    return {"iterations": 100, "callback": lambda it: not happened(it) or next(seen) < times}


def updates(times):
    return until(times, lambda it: not it.skipped)


def returns(times):
    return until(times, lambda it: it.return_mean is not None)


def with_every_agent_heard(run):
    """The metrics that must have a return. Only a secure run logs one before all were drawn."""
    heard = accumulate((set(it.agents) for it in run.metrics), set.union)
    waits = 0 if run.settings.secure else sum(len(it) < run.settings.agents for it in heard)
    assert all(it.return_mean is None for it in run.metrics[:waits])
    assert run.metrics[waits:]
    return run.metrics[waits:]


def assert_logs(true, run):
    found = [it.return_mean for it in run.metrics]
    if run.settings.epsilon:  # they are estimates
        assert np.median([it for it in found if it is not None]) == pytest.approx(true, rel=0.15)
    else:
        found = [it.return_mean for it in with_every_agent_heard(run)]
        assert found == pytest.approx([true] * len(found), rel=1e-3)


def named(caplog):
    """The agents that a warning of absurd readings is about. That of a secure sum names none."""
    notices = (re.match(r"agents? ([\d, ]+): an observation", it) for it in caplog.messages)
    exact = (it[1] for it in notices if it and "one of these" not in it.string)
    return {int(agent) for it in exact for agent in it.split(",")}


# The table itself.


def test_every_pair_of_modes_is_in_a_row_or_is_refused():
    covered = {pair for modes in ROWS for pair in combinations(modes, 2)}
    assert covered == set(PAIRS) - REFUSED.keys()
    assert REFUSED.keys() <= set(PAIRS)


@pytest.mark.parametrize("pair", REFUSED, ids="-".join)
def test_a_pair_that_cannot_work_is_refused_before_training(pair, train, monkeypatch, tmp_path):
    with pytest.raises(fednpg.InputError, match=REFUSED[pair]):
        Row(pair, train, monkeypatch).train()
    assert not list(tmp_path.rglob("*.*"))


def test_the_manual_has_the_same_modes_and_refusals():
    page = (Path(__file__).parents[2] / "docs/promises.md").read_text()

    def first_column(heading):
        table = page.partition(f"## {heading}\n")[2].partition("\n## ")[0]
        return [tuple(re.findall(r"`(\w+)`", it)) for it in re.findall(r"^\| `.*?\|", table, re.M)]

    assert first_column("Modes") == list(map(tuple, AXES.values()))
    assert first_column("Refusals") == list(REFUSED)


# Units change nothing. A deaf agent's reward is noise, so nothing is learned if it drowns the rest.


def test_raw_units_of_features_and_one_agents_unit_of_reward_change_nothing(row):
    raw = {"units": (100, 1e-5, 1), "offsets": (101_325, 0, 300)}
    run = row.train(raw, odd={0: {"stake": 1e6, "deaf": True}}, **row.long_enough())
    assert row.error(run, **raw) < LEARNED


def test_an_agent_with_absurd_readings_is_named_and_the_others_learn(row, caplog):
    run = row.train(odd={2: {"gain": 1e9}}, **row.long_enough())
    assert row.error(run) < 0.2  # it still counts, so the policy is a compromise
    # Under ε, nothing that the server gets may tell so much of one agent.
    assert named(caplog) == (set() if row.private else {2})


# Faults cost little.


def test_glitches_in_a_reward_cost_little_beside_an_agent_with_another_unit(row, monkeypatch):
    """The first comes before any scale of values is known."""
    batches, glitched = count(), []

    def glitch(agent, batch):
        if agent != 1 or next(batches) not in (0, 4 * row.settings.get("episodes", 1)):
            return batch
        glitched.append(batch)
        return replace(batch, rewards=np.r_[batch.rewards[:3], GLITCH, batch.rewards[4:]])

    harness.on_batches(monkeypatch, glitch)
    run = row.train(odd={0: {"stake": 1e3, "deaf": True}}, **row.long_enough())
    assert len(glitched) == 2
    assert row.error(run) < LEARNED


def test_glitches_in_readings_a_late_feature_and_a_lost_reply_cost_little(row, monkeypatch, caplog):
    # A compiled task has no clock beyond its episode, so the task changes at a resume.
    early = row.train(env=partial(row.env, turning=(1, 1, 0)), **updates(3))
    harness.Wire(monkeypatch).lose_next_reply(3)
    run = row.resume(early, row.envs(glitches=0.005), **updates(16))
    assert [agent for it in run.metrics for agent, _ in it.left_out] == [3]
    assert any(3 in it.agents for it in run.metrics[-5:])
    assert row.error(run) < LEARNED
    assert named(caplog) == (set() if row.private else {1})


@rows_with("plain", "cnn")
def test_a_late_feature_gets_its_true_scale_at_once(row):
    raw = {"offsets": (0, 0, 300)}
    early = row.train(raw, env=partial(row.env, turning=(1, 1, 0)), iterations=5)
    scale = row.resume(early, iterations=6).policy.normaliser.scale
    assert scale[2] == pytest.approx(1 / np.sqrt(3), rel=0.15)


@rows_with("single")
@pytest.mark.parametrize("at", [30, 300])
def test_a_feature_that_is_always_zero_may_read_the_largest_integer_once(row, at):
    assert row.error(row.train(env=row.envs(spike=at), **row.long_enough())) < LEARNED


# What is logged is true, and a run can go on.


def test_the_return_is_the_true_one_under_a_wrapper_in_training_and_evaluation(row):
    wrapper, true = ([], RETURN) if "world" in row.modes else ([Doubled], 2 * RETURN)
    run = row.train(PAID, wrapper=wrapper, **returns(3 if row.private else 1))
    assert_logs(true, run)
    assert row.evaluate(run).return_mean == pytest.approx(true, rel=1e-3)


def test_a_resume_goes_on_from_where_the_run_stopped_and_logs_the_true_return(row):
    stopped, seeded = row.train(PAID, **returns(2)), not row.modes & UNSEEDED
    half = len(stopped.metrics)
    if not seeded:
        assert weights(row.resume(stopped, iterations=half).policy) == weights(stopped.policy)
    run = row.resume(stopped, iterations=half + 2)
    assert (run.metrics[:half], len(run.metrics)) == (stopped.metrics, half + 2)
    assert logged(run.path) == list(run.metrics)
    assert weights(fednpg.load(run.path, **row.network)) == weights(run.policy)
    assert_logs(RETURN, run)
    if seeded:
        alone = row.train(PAID, iterations=half + 2)
        assert weights(run.policy) == weights(alone.policy) != weights(stopped.policy)
        timeless = [[replace(it, seconds=0) for it in one.metrics] for one in (run, alone)]
        assert timeless[0] == timeless[1]


@pytest.mark.slow
def test_a_run_of_the_default_length_stays_sound(row):
    run = row.train(iterations=250)
    assert row.error(run) < LEARNED
    # An episode has at most eight steps, and no action is further than 2 from the best.
    assert all(-32 < it.return_mean < 5 for it in run.metrics if it.return_mean is not None)
    assert all(np.isfinite([it.kl, it.gain, it.step_size]).all() for it in run.metrics)


# Nothing is one agent's own.


def out_of_phase(row, agents):
    """In most iterations only these agents end an episode, which earns 29. Only they have a cost.

    It gives the run, and the return of the others' episodes.
    """
    limit = 5 if row.private else 150 // row.settings.get("envs", 1)
    odd = dict.fromkeys(agents, {"pay": 7.25, "limit": 4, "reports": True})  # noqa: RUF024
    settings = {"info": () if row.private else ["cost"], "normalise": False, "iterations": 8}
    settings["steps"] = COMMON["steps"]
    if "fallback" in row.modes:  # The controller takes each agent's first five episodes.
        settings["iterations"] = 40
    return row.train({"stake": 0, "pay": 1.0, "limit": limit}, odd, **settings), limit


def shows_the_odd_agents(run):
    """Their return, and their cost."""
    figures = [it for one in run.metrics for it in (one.return_mean, *one.agent_returns)]
    return pytest.approx(29) in figures, any("cost" in it.info for it in run.metrics)


def test_no_reading_is_sent_or_shared_and_no_figure_that_is_hidden(row, monkeypatch):
    wire = harness.Wire(monkeypatch)
    run, _ = out_of_phase(row, [0])
    shared = b"".join(it.read_bytes() for it in run.path.iterdir() if it.is_file())
    for reading in (TAG, np.float64(TAG)):
        assert reading.tobytes() not in wire.sent + shared
    hidden = row.private or "secure" in row.modes  # elsewhere the server may read each agent
    outvoted = "robust" in row.modes  # one agent's entry of `info` could be a lie
    assert shows_the_odd_agents(run) == (not hidden, not (hidden or outvoted))


@rows_with("secure", "private", "fallback")  # whose controller would take the few long episodes
def test_a_figure_is_held_over_until_min_sites_agents_add_to_it(row, monkeypatch):
    assert shows_the_odd_agents(out_of_phase(row, [0, 1])[0]) == (False, True)
    harness.set_min_sites(monkeypatch, 3)
    run, _ = out_of_phase(row, [0, 1])
    assert shows_the_odd_agents(run) == (False, False)
    if "world" in row.modes:  # its odd players wait for the others, and so have few episodes
        return
    first = next(it for it in run.metrics if it.episodes)
    assert first.episodes > 2 * 64 / 4  # more than their two batches of that iteration hold


def test_the_return_is_the_mean_over_the_agents(row):
    """Agent 0 earns 29 in short episodes, and the others 7 in longer ones."""
    if row.private:
        pytest.skip("under ε every agent has as many episodes, and the return is noised")
    odd = {0: {"pay": 14.5, "limit": 2}}
    run = row.train({"stake": 0, "pay": 1.0, "limit": 7}, odd, **returns(3))
    for metrics in with_every_agent_heard(run):
        counted = metrics.agents if "secure" in row.modes else range(run.settings.agents)
        share = (0 in counted and "robust" not in row.modes) / len(counted)
        assert metrics.return_mean == pytest.approx(7 + share * 22)  # robust: the median


@rows_with("secure", "own_pace")  # which has no seed, and no whole episodes
def test_a_retry_never_repeats_a_batch(row, monkeypatch):
    """With whole episodes, each batch starts at a reset, which a seed would repeat."""
    seen, wire = [], harness.Wire(monkeypatch)

    def watch(agent, batch):
        if not seen:  # so everyone has sampled when the sum fails
            wire.lose_next_reply(agent)
        seen.append((agent, batch.observations.tobytes()))
        return batch

    harness.on_batches(monkeypatch, watch)
    (metrics,) = row.train(episodes=4, iterations=1).metrics
    assert len(metrics.left_out) == 1
    assert len(set(seen)) == len(seen) >= 2 * 4 * len(metrics.agents)


@rows_with("secure", "private")  # under ε all have the same number of episodes
def test_no_agent_has_more_than_half_the_weight_of_a_sum(row):
    """Agent 0 has most of the steps, and its share of the normaliser's mean shows its weight."""
    run = row.train(odd={0: {"offsets": (5, 0, 0)}}, steps=(640, 64, 64, 64, 64), iterations=1)
    assert 0 in run.metrics[0].agents
    assert run.policy.normaliser.mean[0] / 5 == pytest.approx(0.5, abs=0.02)
