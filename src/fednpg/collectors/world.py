"""Batches from one world. The first agent to ask runs it for all, each player by its own policy."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.acting import actor, compile_actor
from fednpg.collectors.base import Batch, Behaviour, Collector, Ends, Streams, endless, tallied
from fednpg.collectors.gymnasium_env import MAX_REPLAY_STEPS, NOT_REPLAYED
from fednpg.config import MAX_EPISODE_STEPS, Learning
from fednpg.envs.interface import SEEDS, GlobalState, measures, seed_globals, spaces_of
from fednpg.envs.naming import Env
from fednpg.envs.world import World
from fednpg.errors import AgentError
from fednpg.policy.history import History

_FEWEST = 2  # steps in a batch

# From the agent that asks: its iteration, and a function that gives each agent's policy in that.
Policies = Callable[[int], tuple[int, Callable[[int], Behaviour]]]


class _Step(NamedTuple):
    observation: Array
    choice: Array
    reward: float
    legal: Array
    following: Array
    terminated: bool
    over: bool  # whether the player has left, or its episode has ended


class _Result(NamedTuple):
    """Of a player's part in one episode of the world. It may have left and come back in that."""

    total: float
    measures: dict[str, float]


class Rollouts:
    """An episode carries on from one batch to the next."""

    def __init__(self, env: Env, learning: Learning, policies: Policies) -> None:
        self._env, self._world, self.spaces = env, cast(World, env.unwrapped), spaces_of(env)
        self._learning, self._policies = learning, policies
        self._history = History.of(self.spaces, learning.history)
        self._iteration, self._streams = 0, Streams.of(learning.seed, 0, 0)
        self._waiting: list[deque[Batch]] = []  # for each agent, of this iteration's policy
        self._before: Saved = {}  # as it stood before this iteration
        self._seed, self._choices = 0, list[Array]()  # the episode's, for a replay
        self._rows: dict[int, Array] = {}  # each live player's observation, with its history
        self._totals, self._globals = np.zeros(learning.agents), GlobalState.now()
        self._measures: dict[int, dict[str, float]] = {}  # of each player that has left

    def take(self, agent: int) -> Batch:
        """The agent's next batch, or under `--episodes` its next episode."""
        iteration, policy_of = self._policies(agent)
        agents = range(self._learning.agents)
        if iteration != self._iteration:
            self._before, self._iteration = self.save(iteration), iteration
            self._streams = Streams.of(self._learning.seed, 0, iteration)
            self._waiting = [deque() for _ in agents]
        if not self._waiting[agent]:
            self._globals.restore()
            self._run([policy_of(it) for it in agents], agent)
            self._globals = GlobalState.now()
        return self._waiting[agent].popleft()

    def _run(self, policies: Sequence[Behaviour], asker: int) -> None:
        """For `steps` of the world's clock, and on until every player has had a few of them."""
        spaces, network, whole = self.spaces, policies[0].network, self._learning.episodes
        observations, noise, choices, actions = compile_actor(policies[0], spaces, len(policies))
        acts = [
            actor(it, spaces.action_map, observations, noise, choices, actions) for it in policies
        ]
        taken: list[list[_Step]] = [[] for _ in policies]
        results: list[list[_Result]] = [[] for _ in policies]
        usual, packed = 0 if whole else max(self._learning.steps), network.features.packed
        for clock in count(1):
            if not self._rows:
                self._reset(int(self._streams.episodes.integers(SEEDS)))
            for at, view in self._world.live.items():
                observations[at] = packed(self._rows[at])[0]
                noise[at] = network.noise(policies[at].parameters, 1, self._streams.actions)[0]
                if view.legal is not None:
                    network.forbid(noise[at], view.legal)
                acts[at](at, at + 1)
            for at, step in self._advance(choices.copy()).items():
                seen, following = observations[at].copy(), packed(step.following[None])[0]
                taken[at].append(step._replace(observation=seen, following=following))
            if not self._rows:
                for at, found in self._measures.items():
                    results[at].append(_Result(self._totals[at], found))
            short = [at for at, it in enumerate(taken) if len(it) < _FEWEST]
            if (not self._rows and taken[asker]) if whole else (clock >= usual and not short):
                break
            if clock > usual + MAX_EPISODE_STEPS:
                if whole and taken[asker]:
                    raise endless(MAX_EPISODE_STEPS)
                name = self._world.names[asker if whole else short[0]]
                raise AgentError(f"the player {name!r} has had no part in {clock:,} steps")
        for at, steps in enumerate(taken):
            if steps:
                most = len(steps) if whole else self._learning.steps_of(at)
                self._waiting[at].append(self._batch(steps, results[at], most))

    def _batch(self, steps: Sequence[_Step], results: Sequence[_Result], most: int) -> Batch:
        """Of too many steps it keeps a random stretch, so that no part of an episode is shunned."""
        first = self._streams.actions.integers(len(steps)) if len(steps) > most else 0
        kept = np.sort((first + np.arange(min(most, len(steps)))) % len(steps))
        *columns, over = zip(*(steps[it] for it in kept), strict=True)
        observations, choices, rewards, legal, following, terminated = map(np.array, columns)
        ends = np.flatnonzero((np.diff(kept, append=-1) != 1) | np.array(over))
        last = Ends(ends, terminated[ends], following[ends])
        ended = results[-most:]
        returns = np.array([it.total for it in ended], float)
        tally = tallied((it.measures for it in ended), self._learning.measured)
        return Batch.of(observations, choices, rewards, legal, last, returns, tally)

    def _reset(self, seed: int) -> None:
        seed_globals(seed)
        self._env.reset(seed=seed)
        self._seed, self._choices, self._totals = seed, [], np.zeros_like(self._totals)
        self._measures = {}
        self._rows = {at: self._history.rows(it.flat) for at, it in self._world.live.items()}

    def _advance(self, choices: Array) -> dict[int, _Step]:
        """`choices` has a row for each player, live or not."""
        spaces, history, world, steps = self.spaces, self._history, self._world, {}
        live, rows, actions, after = world.live, self._rows, spaces.action_map(choices), {}
        for at, it in world.advance({at: spaces.as_action(actions[at]) for at in live}).items():
            after[at] = history.rows(it.flat, history.state(rows[at], choices[at, None]))
            self._totals[at] += it.reward
            legal = np.empty(0, bool) if (mask := live[at].legal) is None else mask
            if it.over:
                self._measures[at] = measures(it.info, self._learning.measured)
            ending = it.terminated, it.over
            steps[at] = _Step(rows[at][0], choices[at], it.reward, legal, after[at][0], *ending)
        self._rows = {at: after.get(at, history.rows(it.flat)) for at, it in world.live.items()}
        if len(self._choices) < MAX_REPLAY_STEPS:
            self._choices.append(choices)
        return steps

    def save(self, iteration: int) -> Saved:
        """The episode in progress before this iteration, as its seed and choices."""
        if iteration == self._iteration:
            return self._before
        if not self._rows:
            return {}
        return {"seed": self._seed, "choices": np.array(self._choices), "outcome": self._outcome()}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Replay it. It pauses after each step, and says if it fails."""
        if not saved:
            return
        self._reset(int(saved["seed"]))
        for choices in saved["choices"]:
            if self._rows:
                self._advance(choices)
                yield None
        self._globals = GlobalState.now()
        if not np.array_equal(self._outcome(), saved["outcome"]):
            self._rows = {}
            yield NOT_REPLAYED

    def _outcome(self) -> Array:
        return np.concatenate([self._totals, *(it[0] for it in self._rows.values())])


class PlayerCollector(Collector):
    def __init__(self, rollouts: Rollouts, agent: int) -> None:
        self._rollouts, self._agent = rollouts, agent

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        return self._rollouts.take(self._agent)

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        while True:
            yield self._rollouts.take(self._agent)

    def warm_up(self, behaviour: Behaviour) -> None:
        compile_actor(behaviour, self._rollouts.spaces, 1)

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """The first agent's state holds the world's."""
        return self._rollouts.restore(saved)
