"""States and messages are trees: named tuples, tuples, lists and dicts, with arrays as leaves.

A server has no need to load JAX, and optree walks such trees as JAX does. Only JAX knows the
classes that are registered with it, and whoever has one of those has loaded it.
"""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar, cast
from urllib.parse import quote

import numpy as np
import optree

from fednpg.arrays import Array, Saved
from fednpg.errors import InputError

T = TypeVar("T")


def flattened(tree: object) -> tuple[list[Array], Any]:
    """Return a tree's leaves and its structure."""
    library = sys.modules.get("jax.tree_util", optree)
    return cast(tuple[list[Array], Any], library.tree_flatten(tree))


def leaves(tree: object) -> list[Array]:
    """Return a tree's arrays, in a fixed order."""
    return flattened(tree)[0]


def rebuilt(like: T, arrays: Iterable[Array]) -> T:
    """Put the arrays in a tree with the structure of `like`, whose plain numbers stay plain."""
    old_leaves, structure = flattened(like)
    new_leaves = [
        new.item() if isinstance(old, int | float) and not new.ndim else new
        for old, new in zip(old_leaves, arrays, strict=True)
    ]
    return cast(T, structure.unflatten(new_leaves))


def scaled(tree: T, factor: float) -> T:
    """Multiply each leaf of a tree by `factor`."""
    arrays, structure = flattened(tree)
    return cast(T, structure.unflatten([leaf * factor for leaf in arrays]))


def saved(tree: object) -> Saved:
    """Return a tree as nested dicts, with each leaf under the names that lead to it."""
    named: Saved = {}
    for (*parents, last), leaf in zip(paths(tree), leaves(tree), strict=True):
        branch = named
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = np.asarray(leaf)
    return named


def restored(like: T, named: Saved) -> T:
    """Return the tree that `saved` was given, which must have had the structure of `like`."""
    arrays = []
    for path in paths(like):
        branch: Any = named
        for name in path:
            if not (isinstance(branch, dict) and name in branch):
                raise InputError(
                    f"the checkpoint has no {'/'.join(path)}; "
                    "it was made with an algorithm whose states had another structure"
                )
            branch = branch[name]
        arrays.append(branch)
    return rebuilt(like, arrays)


def paths(tree: object) -> list[list[str]]:
    """Return, for each leaf, the names of the fields, keys and indices that lead to it.

    The names are quoted, because in a file a slash parts one name from the next.
    """
    jax_trees = sys.modules.get("jax.tree_util")
    if jax_trees:
        with_paths, _ = jax_trees.tree_flatten_with_path(tree)
        found = [[_key(step) for step in path] for path, _ in with_paths]
    else:
        accessors = optree.tree_accessors(cast(Any, tree))
        found = [[getattr(step, "field", step.entry) for step in path] for path in accessors]
    return [[quote(str(step), safe="") for step in path] for path in found]


def _key(step: Any) -> object:
    """Return the field, key or index that one step of a JAX path stands for."""
    return next(getattr(step, name) for name in ("name", "key", "idx") if hasattr(step, name))
