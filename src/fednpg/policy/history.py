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
    """With no length, a row is the flattened observation, and the state is None."""

    length: int = 0
    features: int = 0  # of one observation
    groups: tuple[int, ...] = ()
    low: tuple[float, ...] = ()  # the bounds of the Gaussian draws
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, spaces: Spaces, length: int) -> "History":
        actions = spaces.action_map
        low, high = map(tuple, actions.draw_bounds.tolist())
        history = cls(length, spaces.features, actions.groups, low, high)
        if history.width > MAX_FEATURES:
            raise InputError(
                f"--history {length} gives the policy {history.width:,} numbers; the limit is "
                f"{MAX_FEATURES:,}"
            )
        return history

    @cached_property
    def size(self) -> int:
        """Of the state."""
        return self.length * (self.features + len(self.low) + sum(self.groups))

    @property
    def width(self) -> int:
        """Of a row."""
        return self.features + self.size

    @cached_property
    def options(self) -> tuple[Array, Array]:
        """For each entry of the one-hot actions: its column among the choices, and its value."""
        pairs = [(at, it) for at, n in enumerate(self.groups, len(self.low)) for it in range(n)]
        columns, values = np.array(pairs, int).reshape(-1, 2).T
        return columns, values

    def rows(
        self, flat: Array, state: Array | None = None, start: ArrayLike = False, xp: ModuleType = np
    ) -> Array:
        """From flattened observations. With no state, or where `start` holds, an episode begins."""
        if not self.length:
            return flat
        if state is None:
            state, start = xp.zeros((*flat.shape[:-1], self.size), flat.dtype), True
        past = xp.concatenate([flat - state[..., : self.features], state[..., self.features :]], -1)
        rows: Array = xp.concatenate([flat, xp.where(xp.asarray(start)[..., None], 0, past)], -1)
        return rows

    def state(self, rows: Array, choices: Array, xp: ModuleType = np) -> Array | None:
        """What is left for the next step, once these choices are made on these rows."""
        if not self.length:
            return None
        (columns, values), draws = self.options, choices[..., : len(self.low)]
        clipped = xp.minimum(xp.maximum(draws, np.array(self.low)), np.array(self.high))
        older = rows[..., self.features : self.width - self.size // self.length]
        parts = rows[..., : self.features], clipped, choices[..., columns] == values, older
        state: Array = xp.concatenate(parts, -1)
        return state
