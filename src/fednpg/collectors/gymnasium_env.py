"""Running the policy in one environment. An episode carries on from one batch to the next."""

import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.acting import actor
from fednpg.collectors.answers import SEEDS, as_reward, counted_answers, measures
from fednpg.collectors.base import Batch, Behaviour, Collector, tallied
from fednpg.collectors.environments import time_limit
from fednpg.collectors.episodes import MAX_EPISODE_STEPS
from fednpg.collectors.naming import Env
from fednpg.collectors.randomness import GlobalState, seed_globals
from fednpg.config import MAX_STEPS, SUCCESS
from fednpg.errors import AgentError, InputError
from fednpg.policy.spaces import Spaces
from fednpg.streams import Stream

MAX_REPLAY_STEPS = 100_000

NOT_REPLAYED = (
    "a new episode starts, so the resume is not exact: the environment does not repeat from a "
    f"seed and actions, or the episode has over {MAX_REPLAY_STEPS:,} steps"
)


class GymnasiumCollector(Collector):
    def __init__(
        self, env: Env, seed: int | None, agent: int, measured: Sequence[str | None] = (SUCCESS,)
    ) -> None:
        """`measured` is the entries of `info` to report. None stands for one that is withheld."""
        self.spaces = Spaces(env.observation_space, env.action_space)
        self._measured, self._limit = measured, min(time_limit(env) or MAX_EPISODE_STEPS, MAX_STEPS)
        if "mujoco" in sys.modules and not any(measured[1:]):
            from fednpg.collectors.mujoco_stepper import accelerated

            env = accelerated(env)
        self._env, self._seed, self._agent = env, seed, agent
        self._observation: Array | None = None  # None between episodes
        self._episode_seed, self._return, self._length = 0, 0.0, 0
        self._history: tuple[Array, ...] = ()  # the episode's actions, for a replay
        self._globals = GlobalState.now()

    def collect(self, behaviour: Behaviour, steps: int, iteration: int) -> Batch:
        return self._run(behaviour, steps, *self._streams(iteration), whole=False)

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        streams = self._streams(iteration)
        while len((batch := self._run(behaviour, self._limit, *streams, whole=True)).returns):
            yield batch
        raise InputError(
            f"an episode has not ended after {self._limit:,} steps; with --episodes, give the "
            "environment a time limit, as with --env-arg max_episode_steps=N"
        )

    def _streams(self, iteration: int) -> list[np.random.Generator]:
        purposes = Stream.EPISODES, Stream.ACTIONS
        return [it.generator(self._seed, self._agent, iteration) for it in purposes]

    @counted_answers()
    def _run(
        self,
        behaviour: Behaviour,
        steps: int,
        episodes: np.random.Generator,
        randomness: np.random.Generator,
        *,
        whole: bool,
    ) -> Batch:
        """With `whole`, it stops early where an episode ends."""
        mapping = self.spaces.action_map
        observations = np.empty((steps + 1, self.spaces.features))
        actions = np.empty((steps, len(mapping.centre)))
        choices = np.empty(actions.shape, np.float32)
        noise = behaviour.network.noise(behaviour.parameters, steps, randomness)
        act = actor(behaviour, mapping, observations, noise, choices, actions)
        rewards, ends = np.empty(steps), np.zeros(steps, bool)
        cuts: dict[int, Array] = {}
        returns, infos, began = [], [], 0
        env_step, flatten, as_action = self._env.step, self.spaces.flatten, self.spaces.as_action

        running = self._observation is not None
        observations[0] = self._observation
        self._globals.restore()
        for step in range(steps):
            if not running:
                observations[step] = self._reset(int(episodes.integers(SEEDS)))
                running, began = True, step
            if not act(step):
                raise _not_finite("an observation", step)
            observation, reward, terminated, truncated, info = env_step(as_action(actions[step]))
            observations[step + 1] = flatten(observation)
            rewards[step] = reward = reward if type(reward) is float else as_reward(reward)
            if not math.isfinite(reward):
                raise _not_finite("a reward", step + 1)
            self._return += reward
            if terminated or truncated or step == steps - 1:
                if not np.isfinite(observations[step + 1]).all():
                    raise _not_finite("an observation", step + 1)
                ends[step] = True
                if not terminated:
                    cuts[step] = observations[step + 1].copy()
                if terminated or truncated:
                    returns.append(self._return)
                    infos.append(measures(info, self._measured))
                    running = False
                    if whole:
                        steps = step + 1
                        break

        self._observation = observations[steps].copy() if running else None
        self._length += steps - began
        replayable = self._length <= MAX_REPLAY_STEPS
        self._history = (*self._history, actions[began:steps]) if replayable else ()
        self._globals = GlobalState.now()
        after = np.reshape(list(cuts.values()), (-1, self.spaces.features))
        rows = [
            it[:steps].copy() if whole else it[:steps]
            for it in (observations, choices, rewards, ends)
        ]
        of_episodes = np.array(returns), tallied(infos, self._measured)
        return Batch._make([*rows, np.array(list(cuts), int), after, *of_episodes])

    def save(self) -> Saved:
        """The episode in progress, as its seed and actions: no environment is ever pickled."""
        if self._observation is None:
            return {}
        return {
            "seed": self._episode_seed,
            "actions": np.concatenate(self._history) if self._history else np.empty(0),
            "observation": self._observation,
            "return": self._return,
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Replay the episode in progress. It pauses after each step, and says if it fails."""
        if not saved:
            return
        observation, steps = self._reset(int(saved["seed"])), saved["actions"]
        for numbers in steps:
            seen, reward, terminated, truncated, _ = self._env.step(self.spaces.as_action(numbers))
            if terminated or truncated:
                break
            observation = self.spaces.flatten(seen).copy()
            self._return, self._length = self._return + as_reward(reward), self._length + 1
            yield None
        same = np.array_equal(observation[0], saved["observation"])
        if same and 0 < self._length == len(steps) and self._return == saved["return"]:
            self._observation, self._history = saved["observation"], (steps,)
            self._globals = GlobalState.now()
        else:
            yield NOT_REPLAYED

    def _reset(self, seed: int) -> Array:
        self._episode_seed, self._return, self._length, self._history = seed, 0.0, 0, ()
        seed_globals(seed)
        return self.spaces.flatten(self._env.reset(seed=seed)[0])


def _not_finite(what: str, step: int) -> AgentError:
    return AgentError(f"the environment gave {what} with NaN or infinity at step {step} of a batch")
