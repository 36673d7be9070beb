"""Secure aggregation: the server can add the terms, but can read none of them.

A term travels in two parts. The first has its single numbers in fixed point, and the largest
magnitude in each of its vectors. From the sums of those, the server chooses grids on which the
vectors' totals cannot overflow. The second part has the vectors on those grids.

Vectors of few bits are first rotated, all alike, and dithered, so that rounding is unbiased.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic

import numpy as np

from fednpg import trees
from fednpg.aggregation import roll
from fednpg.aggregation.base import (
    Aggregation,
    Check,
    FollowUp,
    Garbled,
    Identity,
    Round,
    Sealed,
    Sealer,
    T,
    Total,
)
from fednpg.aggregation.codec import rotate
from fednpg.aggregation.integers import FixedPoint, Grid
from fednpg.aggregation.layout import Layout
from fednpg.aggregation.masks import Key, Masks
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.streams import Stream

_REACH_BYTES = 16
_RESOLUTION = 2.0**-64  # of a largest magnitude, which is rounded up


@dataclass(frozen=True)
class Masked(Aggregation):
    bits: int
    seed: int
    agents: int

    hides = True

    def sealer(self, agent: int, identity: Identity) -> Sealer:
        return _Masker(self, agent, identity)

    def size(self, layout: Layout[object]) -> int:
        form = _Form(self, layout, Round(0, 0), self.agents)
        return max(form.fixed.size, form.rest_size)

    def total(
        self,
        sealed: Mapping[int, bytes],
        layout: Layout[T],
        at: Round,
        check: Check[T],
        follow_up: FollowUp,
    ) -> Total[T]:
        form, members = _Form(self, layout, at, len(sealed)), sorted(sealed)
        if refused := _misshapen(sealed, form.fixed.size):
            return Total(form.built({}), refused, {})
        *exact, reaches = np.split(form.fixed.total(sealed.values()), form.ends)
        sums = dict(zip(form.exact, exact, strict=True))
        if form.grids:
            if (reaches < 0).any():
                raise Garbled
            steps = [grid.step(it) for grid, it in zip(form.grids.values(), reaches, strict=True)]
            rest = follow_up(np.array(steps, "<f4").tobytes())
            if refused := _misshapen(rest, form.rest_size):
                return Total(form.built({}), refused, {})
            spans = pairwise(np.cumsum([0, *(grid.size for grid in form.grids.values())]))
            for (slot, grid), step, (start, end) in zip(
                form.grids.items(), steps, spans, strict=True
            ):
                codes = grid.total(it[start:end] for it in rest.values())
                sums[slot] = form.vector(slot, codes, step, members)
        try:
            check(members, total := form.built(sums))
        except InputError:
            raise Garbled from None
        return Total(total, {}, {})


def _misshapen(payloads: Mapping[int, bytes], size: int) -> dict[int, str]:
    sizes = {agent: len(it) for agent, it in payloads.items() if len(it) != size}
    return {agent: f"a payload has {it:,} bytes instead of {size:,}" for agent, it in sizes.items()}


class _Form(Generic[T]):
    """How one exchange's terms travel, which both sides work out."""

    def __init__(self, masked: Masked, layout: Layout[T], at: Round, agents: int) -> None:
        self._masked, self._layout, self._at, self.agents = masked, layout, at, agents
        slots = dict(enumerate(layout.slots))
        self.exact = {index: slot for index, slot in slots.items() if slot.exact}
        self.grids = {
            index: Grid.of(slot.numbers, slot.bits or masked.bits, agents)
            for index, slot in slots.items()
            if slot.numbers and not slot.exact
        }
        # Four times the bits of a float, so that there is no scale to agree on.
        sizes = [(it.bits or 32) // 2 for it in self.exact.values() for _ in range(it.numbers)]
        self.fixed = FixedPoint(sizes + [_REACH_BYTES] * len(self.grids))
        self.ends = np.cumsum([slot.numbers for slot in self.exact.values()], dtype=int)
        self.rest_size = sum(grid.size for grid in self.grids.values())

    def built(self, arrays: Mapping[int, Array]) -> T:
        leaves = []
        for index, slot in enumerate(self._layout.slots):
            array = arrays[index] if index in arrays else np.zeros(slot.numbers)
            leaves.append(array[0] if slot.length is None else array)
        return self._layout.build(*leaves)

    def rotated(self, slot: int, vector: Array, inverse: bool = False) -> Array:
        if self.grids[slot].width == 32:
            return vector
        return rotate(vector, Stream.CODEC.generator(self._masked.seed, *self._at, slot), inverse)

    def dither(self, slot: int, agent: int) -> Array | float:
        """It is public, and so is taken off again."""
        if self.grids[slot].width == 32:
            return 0.0
        random = Stream.DITHER.generator(self._masked.seed, *self._at, slot, agent)
        return random.uniform(-0.5, 0.5, self.grids[slot].length)

    def vector(self, slot: int, codes: Array, step: float, agents: Sequence[int]) -> Array:
        dither = sum(self.dither(slot, agent) for agent in agents)
        return self.rotated(slot, step * (codes - dither), inverse=True)


class _InTwoParts(Sealed[T]):
    def __init__(self, form: _Form[T], term: T, masks: Masks, agent: int) -> None:
        self._form, self._masks, self._agent = form, masks, agent
        leaves = [np.ravel(leaf).astype(float) for leaf in trees.leaves(term)]
        self._exact = {slot: leaves[slot] for slot in form.exact}
        self._unsent = {slot: form.rotated(slot, leaves[slot]) for slot in form.grids}
        self._sent: dict[int, tuple[Array, float]] = {}
        reaches = [np.abs(it).max() for it in self._unsent.values()]
        numbers = np.concatenate(
            [*self._exact.values(), [it + _RESOLUTION * (it > 0) for it in reaches]]
        )
        self.payload = form.fixed.encode(
            numbers.tolist(), form.agents, masks.number(form.fixed.size)
        )

    def rest(self, request: bytes) -> bytes:
        form, unsent, parts = self._form, self._unsent, []
        if not unsent or len(request) != 4 * len(unsent):
            return super().rest(request)
        self._unsent = {}
        for slot, step in zip(unsent, np.frombuffer(request, "<f4").tolist(), strict=True):
            grid = form.grids[slot]
            codes = grid.codes(unsent[slot] / (step or 1) + form.dither(slot, self._agent))
            parts.append(grid.encode(codes, self._masks.words(grid.length + 1)))
            self._sent[slot] = codes, step
        return b"".join(parts)

    def counted(self) -> T:
        vectors = {
            slot: self._form.vector(slot, codes, step, [self._agent]).astype(np.float32)
            for slot, (codes, step) in self._sent.items()
        }
        return self._form.built(self._exact | vectors)


class _Masker(Sealer):
    def __init__(self, masked: Masked, agent: int, identity: Identity) -> None:
        self._masked, self._agent, self._identity = masked, agent, identity
        self._key: Key | None = None
        self._name = ""
        self._peers: dict[int, tuple[str, tuple[bool, bytes]]] = {}  # each one's name and pair
        self._cohort: tuple[Masks, int] | None = None  # and how many it has

    @property
    def summed(self) -> int:
        return self._cohort[1] if self._cohort else 1

    def introduce(self) -> bytes:
        self._key, self._peers, self._cohort = Key(), {}, None
        card = self._identity.card(self._key.public)
        self._name, _ = self._identity.read(card)
        return card

    def meet(self, cards: Sequence[tuple[int, bytes]]) -> bool:
        if self._key is None:
            return False
        for agent, card in cards:
            if agent != self._agent:
                name, key = self._identity.read(card)
                self._peers[agent] = name, self._key.pair(key)
        return True

    def begin(self, called: bytes) -> bool:
        self._cohort, (attempt, members) = None, roll.unpack(called)
        others = set(members) - {self._agent}
        if self._key is None or len(others) == len(members) or not others <= self._peers.keys():
            return False
        names = {self._name, *(self._peers[agent][0] for agent in others)}
        if len(names) < len(members):
            raise InputError("the server counts one site twice in a sum")
        if len(names) < (least := self._identity.min_sites):
            raise InputError(
                f"the server asks for a sum over {len(names)} sites, under this site's "
                f"--min-sites of {least}"
            )
        masks = self._key.masks([self._peers[agent][1] for agent in others], attempt)
        self._cohort = (masks, len(members)) if masks else None
        return masks is not None

    def seal(self, term: T, layout: Layout[T], at: Round) -> Sealed[T]:
        if self._cohort is None:
            raise InputError("a request for a term came before any cohort")
        masks, agents = self._cohort
        return _InTwoParts(_Form(self._masked, layout, at, agents), term, masks, self._agent)
