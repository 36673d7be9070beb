"""A PettingZoo parallel environment: one world, whose players are the agents and share a clock."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.envs.interface import as_reward, count_answers
from fednpg.envs.naming import Env, Info
from fednpg.envs.padding import Padding, widest
from fednpg.errors import AgentError, InputError
from fednpg.policy.spaces import MASK, Sample, Spaces

_ALL = "__all__"  # RLlib's key, by which a world ends for every player
_AEC = (
    "a PettingZoo AECEnv cannot be trained; give its parallel_env, or for a game in turns convert "
    "it with pettingzoo.utils.turn_based_aec_to_parallel"
)


class View(NamedTuple):
    observation: Sample
    flat: Array  # the same, as one row
    legal: Array | None


class Transition(NamedTuple):
    flat: Array  # the observation that the step led to
    reward: float
    terminated: bool
    over: bool
    info: object


class World(Env):
    """Players go by their places in `possible_agents`, and all is in their common spaces.

    To the environment check it is its first live player. `advance` takes the place of `step`.
    """

    def __init__(self, parallel: Any) -> None:
        if hasattr(parallel, "agent_iter"):
            raise InputError(_AEC)
        self._parallel, self.names = parallel, list(parallel.possible_agents)
        if not self.names:
            raise InputError("the world's possible_agents is empty")
        count_answers(parallel)
        self.metadata = getattr(parallel, "metadata", {})
        self._own = [
            Spaces(parallel.observation_space(name), parallel.action_space(name))
            for name in self.names
        ]
        self._pad_to(widest(self._own))
        self._places = {name: place for place, name in enumerate(self.names)}
        self._masked: bool | None = None  # the first reset decides
        self.live: dict[int, View] = {}  # the players that act next; none between episodes
        self._left: set[int] = set()  # those whose part has ended, but that are still listed
        self._closed = False

    def suit(self, stored: Spaces | None) -> None:
        """Before a reset, take a stored policy's spaces if they pad each observation as a whole.

        Formats 1 to 3 always did.
        """
        if stored is not None and stored == (whole := widest(self._own, by_part=False)):
            self._pad_to(whole)

    def _pad_to(self, common: Spaces) -> None:
        self.observation_space, self.action_space = common.observation, common.action
        self._flatten = common.flatten
        self._paddings = [Padding(own, common) for own in self._own]

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Sample, Info]:
        observations, infos = self._parallel.reset(seed=seed)
        if not (isinstance(observations, Mapping) and isinstance(infos, Mapping)):
            raise InputError(f"reset() must give two dicts, by player: {_AEC}")
        if self._masked is None:
            given = (_mask(observations.get(it), infos.get(it)) for it in self._parallel.agents)
            self._masked = any(it is not None for it in given)
            self._masked |= any(it.lacks_options for it in self._paddings)
            if self._masked:
                self.action_masks = lambda: self.live[min(self.live)].legal
        self._left = set()
        self._look(observations, infos)
        if not self.live:
            raise InputError("the world has no agents after reset()")
        return self.live[min(self.live)].observation, {}

    def advance(self, actions: Mapping[int, Sample]) -> dict[int, Transition]:
        """One step, with an action for each live player."""
        own = {self.names[at]: self._paddings[at].action(it) for at, it in actions.items()}
        observations, rewards, terminations, truncations, infos = self._parallel.step(own)
        before, present = self.live, {self._places.get(name) for name in self._parallel.agents}
        all_terminated = bool(terminations.get(_ALL))
        ended = {
            at
            for at, name in zip(before, own, strict=True)
            if terminations.get(name) or truncations.get(name) or at not in present
        }
        if all_terminated or truncations.get(_ALL):
            ended = set(range(len(self.names)))
        # A player that has been off the list may come back.
        self._left = (self._left | ended) & present
        self._look(observations, infos)
        steps = {}
        for at, name in zip(before, own, strict=True):
            view = self.live.get(at, before[at])
            if at in ended and observations.get(name) is not None:
                view = self._view(at, observations[name], None)
            reward = as_reward(rewards.get(name, 0.0), f"step() gave {name!r}")
            if not math.isfinite(reward):
                raise AgentError(f"the world gave {name!r} a reward with NaN or infinity")
            terminated = bool(
                terminations.get(name) or (all_terminated and not truncations.get(name))
            )
            steps[at] = Transition(view.flat, reward, terminated, at in ended, infos.get(name))
        return steps

    def render(self) -> Any:
        return self._parallel.render() if hasattr(self._parallel, "render") else None

    def close(self) -> None:
        """Each of its agents asks."""
        if not self._closed:
            self._closed = True
            self._parallel.close()

    def _look(self, observations: Mapping[object, Sample], infos: Mapping[object, Info]) -> None:
        live = {}
        for name in self._parallel.agents:
            if (at := self._places.get(name)) is None:
                raise InputError(f"the world's agent {name!r} is not in its possible_agents")
            if at not in self._left:
                if name not in observations:
                    raise InputError(f"the world gave its live agent {name!r} no observation")
                live[at] = self._view(at, observations[name], infos.get(name))
        self.live = dict(sorted(live.items()))

    def _view(self, at: int, seen: Sample, info: object) -> View:
        name, padding, mask = self.names[at], self._paddings[at], _mask(seen, info)
        try:
            observation = padding.observation(seen)
            (flat,) = np.array(self._flatten(observation))  # a world may reuse its arrays
        except (ValueError, TypeError, LookupError) as error:
            raise padding.own.misfit(f"the world gave {name!r}", seen, error) from None
        if not np.isfinite(flat).all():
            raise AgentError(f"the world gave {name!r} an observation with NaN or infinity")
        if mask is not None and not self._masked:
            raise InputError(f"{name!r} has an {MASK} now, so give some player one at reset() too")
        return View(observation, flat[None], padding.legal(mask) if self._masked else None)


def players_of(env: Env) -> int:
    """0 for any other kind of environment."""
    return len(env.unwrapped.names) if isinstance(env.unwrapped, World) else 0


def _mask(*places: object) -> Sample:
    return next((it[MASK] for it in places if isinstance(it, Mapping) and MASK in it), None)
