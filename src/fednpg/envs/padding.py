"""One pair of spaces for players whose own differ, and the way between the two."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from fednpg.arrays import Array
from fednpg.policy.features import Features
from fednpg.policy.spaces import Sample, Space, Spaces, assembled, leaves, raveled


def widest(players: Sequence[Spaces], by_part: bool = True) -> Spaces:
    """The common spaces. Of observations and of actions, one that all players have stays as it is.

    With `by_part`, observations that are nested alike keep their parts, each padded by itself.
    """
    observation, action = players[0].observation, players[0].action
    if any(it.outline["observation"] != players[0].outline["observation"] for it in players):
        paths = [[path for path, _ in leaves(player.observation)] for player in players]
        if by_part and all(own == paths[0] for own in paths):
            widths = map(max, zip(*map(_sizes, players), strict=True))
            observation = _nested_like(observation, widths)
        else:
            observation = _flat(max(player.features for player in players))
    if any(it.outline["action"] != players[0].outline["action"] for it in players):
        groups = [*map(max, zip_longest(*(it.action_map.groups for it in players), fillvalue=1))]
        draws = max(map(_draws, players))
        parts: list[Space] = [Box(-np.inf, np.inf, (draws,))] if draws else []
        if groups:
            parts.append(MultiDiscrete(groups) if groups[1:] else Discrete(groups[0]))
        action = Tuple(parts) if parts[1:] else parts[0]
    return Spaces(observation, action)


class Padding:
    """A player's draws, groups and options are the first of the common ones.

    So are its features, within each part of an observation, where all players have the same parts.
    """

    def __init__(self, own: Spaces, common: Spaces) -> None:
        self.own, self._common = own, common
        self._widths = _sizes(common)
        self._sizes = _sizes(own) if len(self._widths) > 1 else [own.features]
        self._same = {key: it == common.outline[key] for key, it in own.outline.items()}
        groups, wide = own.action_map.groups, common.action_map.groups
        self._choices = np.r_[: _draws(own), _draws(common) + np.arange(len(groups))]
        self._starts = np.cumsum((0, *wide))[:-1]
        pairs = zip_longest(groups, wide, fillvalue=0)
        self._options = np.array([it < n for n, most in pairs for it in range(most)], bool)
        self.lacks_options = groups != wide

    def observation(self, own: Sample) -> Sample:
        if self._same["observation"]:
            return own
        parts = np.split(self.own.flatten(own)[0], np.cumsum(self._sizes)[:-1])
        padded = (
            np.concatenate([part, np.zeros(width - len(part))])
            for part, width in zip(parts, self._widths, strict=True)
        )
        return assembled(self._common.observation, padded)

    def action(self, common: Sample) -> Sample:
        if self._same["action"]:
            return common
        return self.own.as_action(self.own.action_map(raveled(common)[self._choices]))

    def legal(self, mask: Sample) -> Array:
        """A group with no legal option takes its first, as in Gymnasium's `sample(mask)`.

        That is how a player waits for its turn, and such a step adds nothing to a gradient.
        """
        legal = self._options.copy()
        if mask is not None:
            legal[self._options] = self.own.options(mask)[0]
        legal[self._starts] |= ~np.logical_or.reduceat(legal, self._starts)
        return legal


def _sizes(spaces: Spaces) -> list[int]:
    """How many features each part of an observation has."""
    return [part.size for part in Features.of(spaces.observation, pictures=False).parts]


def _flat(width: int) -> Space:
    return Box(-np.inf, np.inf, (width,), np.float64)


def _nested_like(space: Space, widths: Iterator[int]) -> Space:
    """The space with a flat part of the next width in place of each of its own."""
    if isinstance(space, Dict):
        return Dict([(key, _nested_like(part, widths)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple([_nested_like(part, widths) for part in space])
    return _flat(next(widths))


def _draws(spaces: Spaces) -> int:
    return len(spaces.action_map.centre) - len(spaces.action_map.groups)
