"""The shape of a message, which both sides know, so that only its numbers travel."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.arrays import Array

FEWEST_QUANTISED = 64  # the codec's errors even out only over many entries

T = TypeVar("T", covariant=True)
Tree = TypeVar("Tree")


class Nothing(NamedTuple):
    """The message, or the state, of a side that has none."""


@dataclass(frozen=True)
class Slot:
    """One field of a message: a single number or a flat array, and how to send and to sum it.

    Attributes:
        length: How many entries the array has, or None for a single number.
        bits: The bits for each entry, or None for the run's `bits`. A single number, or an entry
            of over 16 bits, travels as a float.
        name: What a later slot's `counted_by` calls this one.
        unlike: The entries differ in scale, so that no one grid suits them all.
        even: The entries are alike enough to be rounded to 8 bits with no rotation.

    The rest is what a robust total must know:
        counted_by: The `name` of the earlier slot that counts what this one sums. With None, this
            one sums over the steps.
        squares: This slot sums the squares of what the slot before it sums.
        paired: The entries alternate between a count of agents and the sum of their values.
        plain: The check of each term leaves no room for harm, so the plain sum is safe.
        watched: What the slot holds, if an agent's reputation depends on it.
    """

    length: int | None
    bits: int | None = None
    _: KW_ONLY
    name: str | None = None
    unlike: bool = False
    even: bool = False
    counted_by: str | None = None
    squares: bool = False
    paired: bool = False
    plain: bool = False
    watched: Literal["gradient", "effect", "moments"] | None = None

    @property
    def exact(self) -> bool:
        return self.length is None or self.bits == 64 or self.unlike

    def rotated(self, bits: int) -> bool:
        """Before it is quantised to so many."""
        return bits <= 8 and not self.even

    @property
    def numbers(self) -> int:
        return 1 if self.length is None else self.length

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.length is None else (self.length,)


@dataclass(frozen=True)
class Layout(Generic[T]):
    build: Callable[..., T]  # a tree, from its leaves in order
    slots: tuple[Slot, ...]

    def tree(self, arrays: Iterable[Array]) -> T:
        """From an array for each slot. A single number comes as a number."""
        return self.build(*[array[()] for array in arrays])


def like(example: Tree) -> Layout[Tree]:
    """For messages with the structure and the shapes of a tree of arrays and numbers."""
    leaves, structure = trees.flattened(example)
    shapes = [np.shape(it) for it in leaves]

    def build(*arrays: Array) -> Tree:
        pairs = zip(arrays, shapes, strict=True)
        tree: Tree = structure.unflatten([np.reshape(it, shape) for it, shape in pairs])
        return tree

    def slot(size: int, shape: tuple[int, ...]) -> Slot:
        if not shape:
            return Slot(None, 64)
        if size < FEWEST_QUANTISED:
            return Slot(size, 32, unlike=True)
        return Slot(size, watched="gradient")

    return Layout(build, tuple(slot(math.prod(it), it) for it in shapes))


def vectors(build: Callable[..., Tree], *lengths: int) -> Layout[Tree]:
    return Layout(build, tuple(Slot(it, watched="gradient") for it in lengths))


def joined(build: Callable[..., Tree], *parts: Layout[object]) -> Layout[Tree]:
    """A message whose fields are messages."""
    ends = accumulate((len(part.slots) for part in parts), initial=0)
    spans = list(zip(parts, pairwise(ends), strict=True))

    def nested(*arrays: Array) -> Tree:
        return build(*[part.build(*arrays[start:end]) for part, (start, end) in spans])

    return Layout(nested, tuple(slot for part in parts for slot in part.slots))


NOTHING = Layout(Nothing, ())
NUMBER = Layout(float, (Slot(None, 32),))
