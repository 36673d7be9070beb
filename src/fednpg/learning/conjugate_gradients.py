"""Conjugate gradients, over any product: an agent's own, a dense matrix, or a whole federation."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from pydantic import Field

from fednpg.arrays import Array
from fednpg.config import Options

Product = Callable[[Array], Array]

_TOLERANCE = 1e-7  # products are float32, so a smaller relative residual is rounding


class Solving(Options):
    damping: float = Field(0.2, ge=0)
    """What is added to the diagonal of each Fisher matrix."""
    cg_steps: int = Field(10, ge=1, le=200)
    """Conjugate-gradient steps per solve."""


def solve(product: Product, target: Array, shift: float, steps: int) -> Array:
    """Approach (H + shift · I)⁻¹ target from zero, where `product` gives Hv.

    It stops early on a direction with no curvature, so a singular H gives a finite result.
    """
    return iterated(product, target.astype(float), shift, steps, np, _loop)


def iterated(
    product: Product,
    target: Array,
    shift: float,
    steps: int,
    xp: ModuleType,
    loop: Callable[..., Any],
) -> Array:
    """The same in NumPy or in JAX. `loop` is as `jax.lax.while_loop`."""
    initial = target @ target

    def goes_on(state: Any) -> Any:
        left, norm, *_ = state
        return (left > 0) & (norm > _TOLERANCE**2 * initial)

    def step(state: Any) -> Any:
        left, norm, solution, residual, search = state
        image = product(search) + shift * search
        curvature = search @ image
        curved = curvature > 1e-12 * (search @ search)
        length = xp.where(curved, norm / xp.where(curved, curvature, 1), 0)
        residual = residual - length * image
        after = residual @ residual
        left = xp.where(curved, left - 1, 0)
        return left, after, solution + length * search, residual, residual + after / norm * search

    solution: Array = loop(goes_on, step, (steps, initial, xp.zeros_like(target), target, target))[
        2
    ]
    return solution


def _loop(goes_on: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    while goes_on(state):
        state = step(state)
    return state
