"""The shape of a message, which both sides know, so that only its numbers travel."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, pairwise
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.arrays import Array

FEWEST_QUANTISED = 64  # The quantiser's errors even out only over many entries.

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
        """Whether its entries must each keep their own precision, and so share no grid."""
        return self.length is None or self.bits == 64 or self.unlike

    def rotated(self, bits: int) -> bool:
        """Say whether it is rotated before it is quantised to `bits` bits."""
        return bits <= 8 and not self.even

    @property
    def numbers(self) -> int:
        """How many numbers it holds."""
        return 1 if self.length is None else self.length

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its array."""
        return () if self.length is None else (self.length,)


@dataclass(frozen=True)
class Layout(Generic[T]):
    """The shape of one kind of message.

    Attributes:
        build: A function that takes the message's leaves in order, and gives the message.
        slots: One for each of those leaves.
    """

    build: Callable[..., T]
    slots: tuple[Slot, ...]

    def tree(self, arrays: Iterable[Array]) -> T:
        """Build a message from an array for each slot. An array of shape () becomes a number."""
        return self.build(*[array[()] for array in arrays])


def like(example: Tree) -> Layout[Tree]:
    """Give the layout of messages that have the structure and the shapes of `example`.

    The example is any tree of arrays and numbers. Only its arrays of 64 numbers or more are
    quantised.
    """
    leaves, structure = trees.flattened(example)
    shapes = [np.shape(leaf) for leaf in leaves]

    def build(*arrays: Array) -> Tree:
        pairs = zip(arrays, shapes, strict=True)
        tree: Tree = structure.unflatten([np.reshape(array, shape) for array, shape in pairs])
        return tree

    return Layout(build, tuple(_slot_for(shape) for shape in shapes))


def _slot_for(shape: tuple[int, ...]) -> Slot:
    if not shape:
        return Slot(None, 64)
    size = math.prod(shape)
    if size < FEWEST_QUANTISED:
        return Slot(size, 32, unlike=True)
    return Slot(size, watched="gradient")


def vectors(build: Callable[..., Tree], *lengths: int) -> Layout[Tree]:
    """Give the layout of a message that `build` makes from flat vectors of these lengths."""
    return Layout(build, tuple(Slot(length, watched="gradient") for length in lengths))


def joined(build: Callable[..., Tree], *parts: Layout[object]) -> Layout[Tree]:
    """Give the layout of a message that `build` makes from messages with these layouts."""
    ends = accumulate((len(part.slots) for part in parts), initial=0)
    spans = list(zip(parts, pairwise(ends), strict=True))

    def build_nested(*arrays: Array) -> Tree:
        fields = [part.build(*arrays[start:end]) for part, (start, end) in spans]
        return build(*fields)

    return Layout(build_nested, tuple(slot for part in parts for slot in part.slots))


NOTHING = Layout(Nothing, ())
NUMBER = Layout(float, (Slot(None, 32),))
