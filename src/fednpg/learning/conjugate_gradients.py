"""Conjugate gradients, which solve (H + shift · I) x = b from products Hv alone.

The products may be an agent's own, those of a dense matrix, or those of a whole federation.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from fednpg.arrays import Array
from fednpg.config import Options

Product = Callable[[Array], Array]  # It takes v and gives Hv.

_TOLERANCE = 1e-7  # Products are float32, so a smaller relative residual is only rounding.
_LEAST_CURVATURE = 1e-12  # A direction with less curvature than this counts as flat.


class Solving(Options):
    """The options of an algorithm that solves for its direction by conjugate gradients."""

    damping: float = Field(0.2, ge=0)
    """What is added to the diagonal of each Fisher matrix."""
    cg_steps: int = Field(10, ge=1, le=200)
    """Conjugate-gradient steps per solve."""


class _State(NamedTuple):
    """What one step hands to the next. The arrays are NumPy's or JAX's."""

    steps_left: Any
    residual_square: Any
    solution: Any
    residual: Any
    direction: Any


def solve(product: Product, target: Array, shift: float, steps: int) -> Array:
    """Approach (H + shift · I)⁻¹ target from zero, in at most `steps` steps of float64 NumPy.

    `product` takes v and gives Hv. The search stops early on a direction with no curvature, so a
    singular H gives a finite result.
    """
    return solve_with(product, target.astype(float), shift, steps, np, _while_loop)


def solve_with(
    product: Product,
    target: Array,
    shift: float,
    steps: int,
    xp: ModuleType,
    while_loop: Callable[..., Any],
) -> Array:
    """Do what `solve` does, with the array library `xp` and a loop like `jax.lax.while_loop`."""
    target_square = target @ target

    def goes_on(state: _State) -> Any:
        return (state.steps_left > 0) & (state.residual_square > _TOLERANCE**2 * target_square)

    def step(state: _State) -> _State:
        direction = state.direction
        image = product(direction) + shift * direction
        curvature = direction @ image
        # JAX cannot trace an `if`, so a flat direction gets a step of length zero and no more.
        curved = curvature > _LEAST_CURVATURE * (direction @ direction)
        divisor = xp.where(curved, curvature, 1)
        length = xp.where(curved, state.residual_square / divisor, 0)
        residual = state.residual - length * image
        residual_square = residual @ residual
        return _State(
            steps_left=xp.where(curved, state.steps_left - 1, 0),
            residual_square=residual_square,
            solution=state.solution + length * direction,
            residual=residual,
            direction=residual + residual_square / state.residual_square * direction,
        )

    start = _State(
        steps_left=steps,
        residual_square=target_square,
        solution=xp.zeros_like(target),
        residual=target,
        direction=target,
    )
    solution: Array = while_loop(goes_on, step, start).solution
    return solution


def _while_loop(
    goes_on: Callable[[_State], Any], step: Callable[[_State], _State], state: _State
) -> _State:
    while goes_on(state):
        state = step(state)
    return state
