"""Secure aggregation: the server can add the terms, but can read none of them.

A term has its single numbers in fixed point, the largest magnitude in each of its vectors, and the
vectors on grids that the server has guessed. The magnitudes' sum is a vector's *reach*, which no
entry of its total can pass. Where that shows a guess to be too fine or too coarse, or there was
none, the server asks for that vector on the right grid.

Vectors of few bits are first rotated, all alike, and dithered, so that rounding is unbiased.
"""

import math
import struct
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fednpg.aggregation.base import CorruptSum, Encoded, Exchange, Incoming, Outgoing, Stage
from fednpg.aggregation.codec import rotate
from fednpg.aggregation.layout import Slot
from fednpg.aggregation.masks import KeyRing, Masks
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import AgentError, InputError
from fednpg.streams import Stream

_CHECK_BYTES = 4
_PRIME = 2**31 - 1


@dataclass(frozen=True)
class FixedPoint:
    """Numbers side by side in one long integer, each with half its bits after the point.

    The integer is a multiple of a prime, and so is any sum of them. Rubbish is not.
    """

    sizes: Sequence[int]  # each number's bytes

    @property
    def size(self) -> int:
        return sum(self.sizes) + _CHECK_BYTES

    def encode(self, numbers: Iterable[float], agents: int, mask: int) -> bytes:
        fields = []
        for number, size in zip(numbers, self.sizes, strict=True):
            if not abs(number) < (limit := 2.0 ** (4 * size - 2) / agents):
                raise AgentError(
                    f"a number for secure aggregation is not finite, or is beyond {limit:.0e}; "
                    "scale the rewards down"
                )
            fields.append((round(math.ldexp(number, 4 * size)) + _middle(size)).to_bytes(size))
        whole = int.from_bytes(b"".join(fields)) - self._middles
        return ((whole * _PRIME + mask) % (1 << 8 * self.size)).to_bytes(self.size)

    def total(self, payloads: Iterable[bytes]) -> Array:
        whole = sum(map(int.from_bytes, payloads)) + self._middles * _PRIME
        whole, remainder = divmod(whole % (1 << 8 * self.size), _PRIME)
        if remainder or whole >> 8 * sum(self.sizes):
            raise CorruptSum
        fields, numbers, start = whole.to_bytes(sum(self.sizes)), [], 0
        for size in self.sizes:
            field = int.from_bytes(fields[start : (start := start + size)])
            numbers.append(math.ldexp(field - _middle(size), -4 * size))
        return np.array(numbers)

    @property
    def _middles(self) -> int:
        return int.from_bytes(b"".join(_middle(size).to_bytes(size) for size in self.sizes))


def _middle(size: int) -> int:
    return 1 << 8 * size - 1


@dataclass(frozen=True)
class Grid:
    """A vector in whole steps, modulo 2 ** width, and a checksum that adds up as it does."""

    length: int
    width: int
    agents: int

    @classmethod
    def of(cls, length: int, bits: int, agents: int) -> "Grid":
        """A sum takes log₂N bits more than a term, and three more for its error and headroom."""
        return cls(length, min(32, max(bits, 2) + 3 + (agents - 1).bit_length()), agents)

    @property
    def headroom(self) -> float:
        """The factor by which a reach may differ from the last one, either way."""
        return float(2 ** (self.width / 5.5))

    @property
    def size(self) -> int:
        return _CHECK_BYTES + (self.length * self.width + 7) // 8

    def step(self, reach: float) -> float:
        return float(np.float32(reach / (2 ** (self.width - 1) - self.agents - 1) * (1 + 1e-6)))

    def codes(self, steps: Array) -> Array:
        """They wrap round. A clipped term would show in the gap to the total that follows it."""
        return np.asarray(np.fmod(np.rint(steps), 2.0**32).astype(np.int64))

    def encode(self, codes: Array, masks: Array) -> bytes:
        """`masks` has one word more, for the checksum."""
        words = (np.append(self._checksum(codes), codes).astype(np.uint32) + masks).astype("<u4")
        if self.width == 32:
            return words.tobytes()
        octets = words[1:].view(np.uint8).reshape(-1, 4)
        planes = np.unpackbits(octets, axis=1, count=self.width, bitorder="little")
        return words[:1].tobytes() + np.packbits(planes).tobytes()

    def total(self, payloads: Iterable[bytes]) -> Array:
        words = np.zeros(self.length + 1, np.uint32)
        for payload in payloads:
            words += self._words(payload)
        spare = 32 - self.width
        codes = (words[1:] << spare).view(np.int32) >> spare
        if self._checksum(codes) != words[0]:
            raise CorruptSum
        return np.asarray(codes)

    def _words(self, payload: bytes) -> Array:
        if self.width == 32:
            return np.frombuffer(payload, "<u4")
        octets, planes = np.frombuffer(payload, np.uint8), np.zeros((self.length, 32), np.uint8)
        bits = np.unpackbits(octets[_CHECK_BYTES:], count=self.length * self.width)
        planes[:, : self.width] = bits.reshape(-1, self.width)
        return np.append(octets[:_CHECK_BYTES], np.packbits(planes, bitorder="little")).view("<u4")

    def _checksum(self, codes: Array) -> int:
        weights = np.arange(1, 2 * self.length, 2, dtype=np.uint32)
        return int((codes.astype(np.uint32) * weights).sum(dtype=np.uint32))


_REACH_BYTES = 16
_RESOLUTION = 2.0**-64  # of a largest magnitude, which is rounded up


_GUESS = np.dtype([("name", "<u4"), ("reach", "<f4")])


class Guesses:
    """For one attempt: the reach that each vector's grid is to hold, from its last total's.

    A vector is known by its shape, and by how many of that shape came before it.
    """

    def __init__(self, packed: bytes) -> None:
        if len(packed) % _GUESS.itemsize:
            raise InputError("the server's guesses of the vectors' sizes cannot be read")
        self.reaches: dict[int, float] = dict(np.frombuffer(packed, _GUESS).tolist())
        self._seen: Counter[tuple[int, int]] = Counter()

    def pack(self) -> bytes:
        return np.array(list(self.reaches.items()), _GUESS).tobytes()

    def next(self, length: int, bits: int) -> tuple[int, float]:
        """A vector's name, and its reach, which is zero if there is no guess."""
        self._seen[length, bits] += 1
        name = zlib.crc32(struct.pack("<3Q", length, bits, self._seen[length, bits]))
        return name, reach if 0 < (reach := self.reaches.get(name, 0.0)) < math.inf else 0.0


class SecureSum(Stage):
    """It encodes and totals, since only whole numbers on a common grid can be masked."""

    def __init__(self, learning: Learning, keys: KeyRing | None, guesses: bytes) -> None:
        """`keys` is None at the server. An agent gets its guesses with each attempt's masks."""
        self.learning, self.keys, self._guesses = learning, keys, Guesses(guesses)
        self._masks: Masks | None = None

    def send(self, term: Outgoing) -> Outgoing:
        assert self.keys is not None
        if (masks := self.keys.masks) is None:
            raise InputError("a request for a term came before any list of participants")
        if masks is not self._masks:
            self._masks, self._guesses = masks, Guesses(self.keys.participants.guesses)
        form, agent = _Form(self.learning, term.slots, term.at, term.summed), term.agent
        exact = {slot: np.ravel(term.arrays[slot]).astype(float) for slot in form.exact}
        vectors = {
            slot: form.rotated(slot, np.ravel(term.arrays[slot]).astype(float))
            for slot in form.grids
        }
        sent: dict[int, tuple[Array, float]] = {}

        def on_grids(steps: Iterable[float]) -> bytes:
            parts = []
            for (slot, grid), step in zip(form.grids.items(), steps, strict=True):
                if step:
                    codes = grid.codes(vectors[slot] / step + form.dither(slot, agent))
                    parts.append(grid.encode(codes, masks.words(grid.length + 1)))
                    sent[slot] = codes, step
            return b"".join(parts)

        def rest(packed: bytes) -> bytes:
            if not vectors or len(packed) != 4 * len(vectors):
                raise InputError("a request is for a part that the term does not have")
            steps = np.frombuffer(packed, "<f4").tolist()
            for grid, step, reach in zip(form.grids.values(), steps, reaches, strict=True):
                if step and not reach < step * 2 ** (grid.width - 1):
                    raise InputError("the server's grid is too fine to hold this agent's term")
            again = on_grids(steps)
            vectors.clear()
            return again

        def rounded() -> list[Array]:
            decoded = {
                slot: form.vector(slot, *it, [agent]).astype("f") for slot, it in sent.items()
            }
            return form.arrays(exact | decoded)

        reaches = [np.abs(vector).max() for vector in vectors.values()]
        numbers = np.concatenate([*exact.values(), [it + _RESOLUTION * (it > 0) for it in reaches]])
        payload = form.fixed.encode(numbers.tolist(), term.summed, masks.number(form.fixed.size))
        guessed = zip(form.grids.values(), form.guessed(self._guesses), strict=True)
        payload += on_grids([grid.step(reach) for grid, (_, reach) in guessed])
        return replace(term, encoded=Encoded(payload, rounded, rest))

    def receive(self, terms: Incoming) -> Incoming:
        agents = list(terms.payloads)
        form = _Form(self.learning, terms.slots, terms.at, len(agents))
        guessed, start = form.guessed(self._guesses), form.fixed.size
        steps = [grid.step(it) for grid, (_, it) in zip(form.grids.values(), guessed, strict=True)]
        if refused := _misshapen(terms.payloads, start + form.size(steps)):
            return replace(terms, refused=refused, total=form.arrays({}))
        numbers = form.fixed.total(it[:start] for it in terms.payloads.values())
        *exact, reaches = np.split(numbers, form.ends)
        if (reaches < 0).any():
            raise CorruptSum
        held, again = set(), []
        for (slot, grid), (name, guess), reach in zip(
            form.grids.items(), guessed, reaches.tolist(), strict=True
        ):
            if fits := guess / grid.headroom**2 <= reach <= guess:
                held.add(slot)
            again.append(0.0 if fits else grid.step(reach))
            if reach:
                self._guesses.reaches[name] = reach * grid.headroom
        sums = dict(zip(form.exact, exact, strict=True))
        sums |= form.totals([it[start:] for it in terms.payloads.values()], steps, held, agents)
        if any(again):
            rest = terms.follow_up(np.array(again, "<f4").tobytes())
            if refused := _misshapen(rest, form.size(again)):
                return replace(terms, refused=refused, total=form.arrays({}))
            sums |= form.totals(list(rest.values()), again, form.grids.keys(), agents)
        try:
            terms.check(agents, total := form.arrays(sums))
        except InputError:
            raise CorruptSum from None
        return replace(terms, total=total)

    def guesses(self) -> bytes:
        return self._guesses.pack()

    def size(self, slots: Sequence[Slot]) -> int:
        form = _Form(self.learning, slots, Exchange(0, 0), self.learning.agents)
        return form.fixed.size + form.size([1.0] * len(form.grids))


def _misshapen(payloads: Mapping[int, bytes], size: int) -> dict[int, str]:
    sizes = {agent: len(it) for agent, it in payloads.items() if len(it) != size}
    return {agent: f"a payload has {it:,} bytes instead of {size:,}" for agent, it in sizes.items()}


class _Form:
    """How one exchange's terms travel, which both sides work out."""

    def __init__(
        self, learning: Learning, slots: Sequence[Slot], at: Exchange, agents: int
    ) -> None:
        self._seed, self._slots, self._at = learning.seed, slots, at
        self._bits = [slot.bits or learning.bits or 32 for slot in slots]
        self.exact = {index: slot for index, slot in enumerate(slots) if slot.exact}
        self.grids = {
            index: Grid.of(slot.numbers, self._bits[index], agents)
            for index, slot in enumerate(slots)
            if slot.numbers and not slot.exact
        }
        # Four times the bits of a float, so that there is no scale to agree on.
        sizes = [(it.bits or 32) // 2 for it in self.exact.values() for _ in range(it.numbers)]
        self.fixed = FixedPoint(sizes + [_REACH_BYTES] * len(self.grids))
        self.ends = np.cumsum([slot.numbers for slot in self.exact.values()], dtype=int)

    def guessed(self, guesses: Guesses) -> list[tuple[int, float]]:
        return [guesses.next(grid.length, self._bits[slot]) for slot, grid in self.grids.items()]

    def size(self, steps: Sequence[float]) -> int:
        """Of the vectors on these grids. One whose step is zero does not travel."""
        return sum(grid.size for grid, step in zip(self.grids.values(), steps, strict=True) if step)

    def totals(
        self, parts: list[bytes], steps: Sequence[float], wanted: Container[int], agents: list[int]
    ) -> dict[int, Array]:
        sums, end = {}, 0
        for (slot, grid), step in zip(self.grids.items(), steps, strict=True):
            start, end = end, end + grid.size * bool(step)
            if step and slot in wanted:
                codes = grid.total(it[start:end] for it in parts)
                sums[slot] = self.vector(slot, codes, step, agents)
        return sums

    def arrays(self, known: Mapping[int, Array]) -> list[Array]:
        """One for each slot, with zeros where none is known."""
        return [
            known[index].reshape(slot.shape) if index in known else np.zeros(slot.shape)
            for index, slot in enumerate(self._slots)
        ]

    def rotated(self, slot: int, vector: Array, inverse: bool = False) -> Array:
        if not self._slots[slot].rotated(self._bits[slot]):
            return vector
        return rotate(vector, Stream.CODEC.generator(self._seed, *self._at, slot), inverse)

    def dither(self, slot: int, agent: int) -> Array | float:
        """It is public, and so is taken off again."""
        if not self._slots[slot].rotated(self._bits[slot]):
            return 0.0
        random = Stream.DITHER.generator(self._seed, *self._at, slot, agent)
        return random.uniform(-0.5, 0.5, self.grids[slot].length)

    def vector(self, slot: int, codes: Array, step: float, agents: Sequence[int]) -> Array:
        dither = sum(self.dither(slot, agent) for agent in agents)
        return self.rotated(slot, step * (codes - dither), inverse=True)
