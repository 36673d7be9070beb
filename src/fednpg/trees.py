"""States and messages are trees: named tuples, tuples, lists and dicts, with arrays as leaves.

JAX and optax see the same trees, but a server has no need to load them.
"""

from collections.abc import Iterable
from typing import Any, TypeVar, cast

import numpy as np
import optree

from fednpg.arrays import Array, Saved

T = TypeVar("T")


def leaves(tree: object) -> list[Array]:
    return optree.tree_leaves(cast(Any, tree))


def rebuilt(like: T, arrays: Iterable[Array]) -> T:
    """A tree with the structure of `like`. Where that has a plain number, so has this."""
    olds, structure = optree.tree_flatten(cast(Any, like))
    pairs = zip(olds, arrays, strict=True)
    return cast(
        T,
        structure.unflatten(
            new.item() if isinstance(old, int | float) else new for old, new in pairs
        ),
    )


def scaled(tree: T, factor: float) -> T:
    return cast(T, optree.tree_map(lambda leaf: leaf * factor, cast(Any, tree)))


def saved(tree: object) -> Saved:
    """Each leaf under the names of the fields that lead to it."""
    named: Saved = {}
    for (*parents, last), leaf in zip(_paths(tree), leaves(tree), strict=True):
        branch = named
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = np.asarray(leaf)
    return named


def restored(like: T, named: Saved) -> T:
    """What `saved` was given, which must have had the structure of `like`."""
    arrays = []
    for path in _paths(like):
        branch: Any = named
        for name in path:
            branch = branch[name]
        arrays.append(branch)
    return rebuilt(like, arrays)


def _paths(tree: object) -> list[list[str]]:
    accessors = optree.tree_accessors(cast(Any, tree))
    return [[str(getattr(step, "field", step.entry)) for step in path] for path in accessors]
