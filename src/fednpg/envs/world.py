"""A PettingZoo parallel environment, which we call a world. Its players are a run's agents.

All players step together. Each may have spaces of its own, and may leave an episode and come back.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.envs.interface import as_reward, check_answers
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
    """What one player has to act on."""

    observation: Sample
    flat: Array  # the same, as one row
    legal: Array | None  # its action mask, if the world has masks


class Transition(NamedTuple):
    """What one step did to one player."""

    flat: Array  # the observation that the step led to
    reward: float
    terminated: bool
    over: bool  # whether the player's trajectory ends here, by termination or truncation
    info: object


class World(Env):
    """A parallel environment, with every observation and action in the players' common spaces.

    A player is known by its index in `possible_agents`. `advance` takes the place of `step`. For
    the environment check, `reset` and `action_masks` answer as the first live player's would.
    """

    def __init__(self, parallel: Any) -> None:
        if hasattr(parallel, "agent_iter"):
            raise InputError(_AEC)
        self.names = list(parallel.possible_agents)
        if not self.names:
            raise InputError("the world's possible_agents is empty")
        check_answers(parallel)
        self._parallel = parallel
        self.metadata = getattr(parallel, "metadata", {})
        self._players = {name: player for player, name in enumerate(self.names)}
        self._own_spaces = [
            Spaces(parallel.observation_space(name), parallel.action_space(name))
            for name in self.names
        ]
        self._pad_to(widest(self._own_spaces))
        self._masked: bool | None = None  # The first reset decides this.
        self.live: dict[int, View] = {}  # the players that act next; none between episodes
        self._ended: set[int] = set()  # the players that have ended, but are still in `agents`
        self._closed = False

    def suit(self, stored: Spaces | None) -> None:
        """Before a reset, take a stored policy's spaces if they pad each observation as a whole.

        The policies of formats 1 to 3 always do.
        """
        if stored is None:
            return
        padded_whole = widest(self._own_spaces, by_part=False)
        if stored == padded_whole:
            self._pad_to(padded_whole)

    def _pad_to(self, common: Spaces) -> None:
        self.observation_space = common.observation
        self.action_space = common.action
        self._flatten = common.flatten
        self._paddings = [Padding(own, common) for own in self._own_spaces]

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Sample, Info]:
        """Begin an episode, fill `live`, and return the first live player's observation."""
        observations, infos = self._parallel.reset(seed=seed)
        if not (isinstance(observations, Mapping) and isinstance(infos, Mapping)):
            raise InputError(f"reset() must give two dicts, by player: {_AEC}")
        if self._masked is None:
            self._masked = self._needs_masks(observations, infos)
            if self._masked:
                self.action_masks = lambda: self._first_view().legal
        self._ended = set()
        self._update_live(observations, infos)
        if not self.live:
            raise InputError("the world has no agents after reset()")
        return self._first_view().observation, {}

    def advance(self, actions: Mapping[int, Sample]) -> dict[int, Transition]:
        """Take one step with an action for each live player, and return what it did to each."""
        own_actions = {
            self.names[player]: self._paddings[player].action(action)
            for player, action in actions.items()
        }
        observations, rewards, terminations, truncations, infos = self._parallel.step(own_actions)

        acted = self.live
        listed = {self._players.get(name) for name in self._parallel.agents}
        all_terminated = bool(terminations.get(_ALL))
        if all_terminated or truncations.get(_ALL):
            ending = set(range(len(self.names)))
        else:
            ending = {
                player
                for player, name in zip(acted, own_actions, strict=True)
                if terminations.get(name) or truncations.get(name) or player not in listed
            }
        # A player that has been off the list may come back, so it no longer counts as ended.
        self._ended = (self._ended | ending) & listed
        self._update_live(observations, infos)

        transitions = {}
        for player, name in zip(acted, own_actions, strict=True):
            over = player in ending
            if over and observations.get(name) is not None:
                view = self._view(player, observations[name], None)
            else:  # A player that has left with no last observation keeps the one before.
                view = self.live.get(player, acted[player])
            terminated = terminations.get(name) or (all_terminated and not truncations.get(name))
            transitions[player] = Transition(
                flat=view.flat,
                reward=_finite_reward(rewards.get(name, 0.0), name),
                terminated=bool(terminated),
                over=over,
                info=infos.get(name),
            )
        return transitions

    def render(self) -> Any:
        """Return the world's picture, if it has one."""
        return self._parallel.render() if hasattr(self._parallel, "render") else None

    def close(self) -> None:
        """Close the world once, though each of its agents asks."""
        if not self._closed:
            self._closed = True
            self._parallel.close()

    def _needs_masks(
        self, observations: Mapping[object, Sample], infos: Mapping[object, Info]
    ) -> bool:
        """Tell whether any player has an action mask, or lacks some of the common options."""
        masks = (_mask(observations.get(name), infos.get(name)) for name in self._parallel.agents)
        if any(mask is not None for mask in masks):
            return True
        return any(padding.lacks_options for padding in self._paddings)

    def _first_view(self) -> View:
        return self.live[min(self.live)]

    def _update_live(
        self, observations: Mapping[object, Sample], infos: Mapping[object, Info]
    ) -> None:
        live = {}
        for name in self._parallel.agents:
            player = self._players.get(name)
            if player is None:
                raise InputError(f"the world's agent {name!r} is not in its possible_agents")
            if player in self._ended:
                continue
            if name not in observations:
                raise InputError(f"the world gave its live agent {name!r} no observation")
            live[player] = self._view(player, observations[name], infos.get(name))
        self.live = dict(sorted(live.items()))

    def _view(self, player: int, own_observation: Sample, info: object) -> View:
        """Check a player's own observation and mask, and pad them to the common spaces."""
        name = self.names[player]
        padding = self._paddings[player]
        mask = _mask(own_observation, info)
        try:
            observation = padding.observation(own_observation)
            (flat,) = np.array(self._flatten(observation))  # A world may reuse its arrays.
        except (ValueError, TypeError, LookupError) as error:
            raise padding.own.misfit(f"the world gave {name!r}", own_observation, error) from None
        if not np.isfinite(flat).all():
            raise AgentError(f"the world gave {name!r} an observation with NaN or infinity")
        if mask is not None and not self._masked:
            raise InputError(f"{name!r} has an {MASK} now, so give some player one at reset() too")
        legal = padding.legal(mask) if self._masked else None
        return View(observation, flat[None], legal)


def players_of(env: Env) -> int:
    """Return how many players a world has, or 0 for any other kind of environment."""
    return len(env.unwrapped.names) if isinstance(env.unwrapped, World) else 0


def _mask(observation: object, info: object) -> Sample:
    """Return the action mask in a player's observation, or else in its `info`, or else None."""
    for place in (observation, info):
        if isinstance(place, Mapping) and MASK in place:
            return place[MASK]
    return None


def _finite_reward(given: object, name: object) -> float:
    reward = as_reward(given, f"step() gave {name!r}")
    if not math.isfinite(reward):
        raise AgentError(f"the world gave {name!r} a reward with NaN or infinity")
    return reward
