"""Common spaces for a world's players whose own spaces differ, so that they can share a policy.

`widest` finds the common spaces, and each player's `Padding` converts between those and its own.
As in `ActionMap`, an action consists of Gaussian draws, and of one option from each of its
categorical groups.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from fednpg.arrays import Array
from fednpg.policy.features import Features
from fednpg.policy.spaces import Sample, Space, Spaces, assembled, leaves, raveled


def widest(players: Sequence[Spaces], by_part: bool = True) -> Spaces:
    """Return spaces that hold every player's. A space that all players have stays as it is.

    With `by_part`, observations that are nested alike keep their parts, each padded by itself.
    Otherwise they are flattened, and padded as a whole.
    """
    first = players[0]
    observation = first.observation
    action = first.action
    if not all(_are_alike(player, first, "observation") for player in players):
        observation = _widest_observation(players, by_part)
    if not all(_are_alike(player, first, "action") for player in players):
        action = _widest_action(players)
    return Spaces(observation, action)


def _widest_observation(players: Sequence[Spaces], by_part: bool) -> Space:
    paths = [[path for path, _ in leaves(player.observation)] for player in players]
    if by_part and all(own == paths[0] for own in paths):
        sizes_by_part = zip(*map(_part_sizes, players), strict=True)
        return _nested_like(players[0].observation, map(max, sizes_by_part))
    return _flat(max(player.features for player in players))


def _widest_action(players: Sequence[Spaces]) -> Space:
    maps = [player.action_map for player in players]
    draws = max(own.draws for own in maps)
    sizes_by_group = zip_longest(*(own.groups for own in maps), fillvalue=1)
    groups = [max(sizes) for sizes in sizes_by_group]
    parts: list[Space] = []
    if draws:
        parts.append(Box(-np.inf, np.inf, (draws,)))
    if len(groups) == 1:
        parts.append(Discrete(groups[0]))
    elif groups:
        parts.append(MultiDiscrete(groups))
    return parts[0] if len(parts) == 1 else Tuple(parts)


class Padding:
    """The conversions between one player's own spaces and the common ones.

    The player's draws, groups and options are the first of the common ones. So are its features:
    within each part of an observation if all players have the same parts, and otherwise in the
    whole. The other features are zero, and the other options are masked out.
    """

    def __init__(self, own: Spaces, common: Spaces) -> None:
        self.own = own
        self._common = common
        self._has_common_observation = _are_alike(own, common, "observation")
        self._has_common_action = _are_alike(own, common, "action")

        self._common_sizes = _part_sizes(common)
        self._own_sizes = _part_sizes(own) if len(self._common_sizes) > 1 else [own.features]

        own_map = own.action_map
        common_map = common.action_map
        self.lacks_options = own_map.groups != common_map.groups
        # These are the places of the player's own draws and groups among the common choices.
        own_groups = common_map.draws + np.arange(len(own_map.groups))
        self._own_choices = np.r_[: own_map.draws, own_groups]
        self._group_starts = np.cumsum((0, *common_map.groups))[:-1]
        sizes = zip_longest(own_map.groups, common_map.groups, fillvalue=0)
        self._has_option = np.array(
            [option < own_size for own_size, size in sizes for option in range(size)], bool
        )

    def observation(self, own: Sample) -> Sample:
        """Pad one of the player's observations to the common space."""
        if self._has_common_observation:
            return own
        features = self.own.flatten(own)[0]
        parts = np.split(features, np.cumsum(self._own_sizes)[:-1])
        padded = (
            np.concatenate([part, np.zeros(size - len(part))])
            for part, size in zip(parts, self._common_sizes, strict=True)
        )
        return assembled(self._common.observation, padded)

    def action(self, common: Sample) -> Sample:
        """Take the player's own action out of one in the common space."""
        if self._has_common_action:
            return common
        choices = raveled(common)[self._own_choices]
        return self.own.as_action(self.own.action_map(choices))

    def legal(self, mask: Sample) -> Array:
        """Turn the player's action mask, or None, into one over the common options.

        A group with no legal option takes its first, as in Gymnasium's `sample(mask)`. That is how
        a player waits for its turn, and such a step adds nothing to a gradient.
        """
        legal = self._has_option.copy()
        if mask is not None:
            legal[self._has_option] = self.own.options(mask)[0]
        has_a_choice = np.logical_or.reduceat(legal, self._group_starts)
        legal[self._group_starts] |= ~has_a_choice
        return legal


def _are_alike(one: Spaces, other: Spaces, role: str) -> bool:
    """Tell whether the two have the same space for the "observation", or for the "action"."""
    return one.outline[role] == other.outline[role]


def _part_sizes(spaces: Spaces) -> list[int]:
    """Return how many features each part of an observation has."""
    return [part.size for part in Features.of(spaces.observation, pictures=False).parts]


def _flat(size: int) -> Space:
    return Box(-np.inf, np.inf, (size,), np.float64)


def _nested_like(space: Space, sizes: Iterator[int]) -> Space:
    """Return the space with a flat part of the next size in place of each of its own parts."""
    if isinstance(space, Dict):
        return Dict([(key, _nested_like(part, sizes)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_nested_like(part, sizes) for part in space])
    return _flat(next(sizes))
