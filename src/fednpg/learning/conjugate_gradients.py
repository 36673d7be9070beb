"""Conjugate gradients, over any product: an agent's own, a dense matrix, or a whole federation."""

from collections.abc import Callable

import numpy as np

from fednpg.arrays import Array

Product = Callable[[Array], Array]

_TOLERANCE = 1e-7  # products are float32, so a smaller relative residual is rounding


def solve(product: Product, target: Array, shift: float, steps: int) -> Array:
    """Approach (H + shift · I)⁻¹ target from zero, where `product` gives Hv.

    It stops early on a direction with no curvature, so a singular H gives a finite result.
    """
    residual = target.astype(float)
    solution, search = np.zeros_like(residual), residual.copy()
    norm = initial = residual @ residual
    for _ in range(steps):
        if norm <= _TOLERANCE**2 * initial:
            break
        image = product(search) + shift * search
        curvature = search @ image
        if not curvature > 1e-12 * (search @ search):
            break
        solution += norm / curvature * search
        residual -= norm / curvature * image
        norm, previous = residual @ residual, norm
        search *= norm / previous
        search += residual
    return solution
