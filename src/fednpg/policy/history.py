"""`--history K`: the row that a policy sees, from an observation and the K steps before it.

    row     o(t),  o(t) − o(t−1), a(t−1),  …,  o(t−K+1) − o(t−K), a(t−K)
    state   the next row's past, with o(t) where its first difference will be

Differences say all that the observations do, and the normaliser gives each its own scale. So a
velocity is a feature, and not a small gap between two. What lies before an episode's start is
zero, in any units. An action is clipped as the environment got it, and a discrete one is one-hot.

Every function is pure, works along the last axis, and takes NumPy or JAX's as `xp`.
"""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.policy.spaces import MAX_FEATURES, Spaces


@dataclass(frozen=True)
class History:
    """The layout of a history of `length` steps, and the functions that advance it.

    With no length, a row is the flattened observation, and the state is None.
    """

    length: int = 0
    features: int = 0  # of one observation
    groups: tuple[int, ...] = ()  # the sizes of the categorical groups
    low: tuple[float, ...] = ()  # the bounds of the Gaussian draws
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, spaces: Spaces, length: int) -> "History":
        """Lay out a history for these spaces. Raise `InputError` if its rows are too wide."""
        actions = spaces.action_map
        low, high = map(tuple, actions.draw_bounds.tolist())
        history = cls(
            length=length, features=spaces.features, groups=actions.groups, low=low, high=high
        )
        if history.width > MAX_FEATURES:
            raise InputError(
                f"--history {length} gives the policy {history.width:,} numbers; the limit is "
                f"{MAX_FEATURES:,}"
            )
        return history

    @cached_property
    def size(self) -> int:
        """How many numbers the state has."""
        return self.length * (self.features + len(self.low) + sum(self.groups))

    @property
    def width(self) -> int:
        """How many numbers a row has."""
        return self.features + self.size

    @property
    def kept(self) -> tuple[int, int]:
        """Where the steps that the next state keeps start and stop in a row: all but the oldest."""
        return self.features, self.width - self.size // self.length

    @cached_property
    def options(self) -> tuple[Array, Array]:
        """For each entry of the one-hot actions: its column among the choices, and its value."""
        columns: list[int] = []
        values: list[int] = []
        for column, count in enumerate(self.groups, len(self.low)):
            columns += [column] * count
            values += range(count)
        return np.array(columns, int), np.array(values, int)

    def rows(
        self, flat: Array, state: Array | None = None, start: ArrayLike = False, xp: ModuleType = np
    ) -> Array:
        """Return the rows for flattened observations, given the state from the step before.

        With no state, or where `start` holds, an episode begins.
        """
        if not self.length:
            return flat
        if state is None:
            state = xp.zeros((*flat.shape[:-1], self.size), flat.dtype)
            start = True
        difference = flat - state[..., : self.features]
        past = xp.concatenate([difference, state[..., self.features :]], -1)
        past = xp.where(xp.asarray(start)[..., None], 0, past)
        rows: Array = xp.concatenate([flat, past], -1)
        return rows

    def state(self, rows: Array, choices: Array, xp: ModuleType = np) -> Array | None:
        """Return the state for the next step, once these choices are made on these rows."""
        if not self.length:
            return None
        observation = rows[..., : self.features]
        older = rows[..., slice(*self.kept)]
        state: Array = xp.concatenate([observation, self.actions(choices, xp), older], -1)
        return state

    def with_choices(self, state: Array, choices: Array) -> Array:
        """Return a state in which these choices stand in place of the latest."""
        actions = self.actions(choices)
        state = state.copy()
        state[..., self.features : self.features + actions.shape[-1]] = actions
        return state

    def actions(self, choices: Array, xp: ModuleType = np, bounds: Array | None = None) -> Array:
        """Return choices as a network's inputs: the draws clipped, and the picks one-hot.

        `bounds` has the lowest and the highest draws, if those are in other units than usual.
        """
        low, high = np.array([self.low, self.high]) if bounds is None else bounds
        clipped = xp.minimum(xp.maximum(choices[..., : len(self.low)], low), high)
        columns, values = self.options
        one_hot = choices[..., columns] == values
        actions: Array = xp.concatenate([clipped, one_hot], -1)
        return actions
