"""Secure aggregation: the server can add the terms, but can read none of them.

A term has its single numbers in fixed point, the largest magnitude in each of its vectors, and the
vectors on grids that the server has guessed. The magnitudes' sum is a vector's *bound*, which no
entry of its total can pass. Where that shows a guess to be too fine or too coarse, or there was
none, the server asks for that vector on the right grid.

Vectors of few bits are first rotated, all alike, and dithered, so that rounding is unbiased.
"""

import math
import struct
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.base import CorruptSum, Encoded, Exchange, Incoming, Outgoing, Stage
from fednpg.aggregation.layout import Slot
from fednpg.aggregation.masks import KeyRing, Masks
from fednpg.aggregation.modular import FixedPoint, Grid
from fednpg.aggregation.quantiser import rotate
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.streams import Stream

_MAGNITUDE_BYTES = 16
_MAGNITUDE_RESOLUTION = 2.0**-64  # A largest magnitude is rounded up to a multiple of this.
_STEP = np.dtype("<f4")  # A grid's step, as the server sends it in a follow-up.
_GUESS = np.dtype([("name", "<u4"), ("bound", "<f4")])


class Guess(NamedTuple):
    """The bound that a vector's grid is to hold, which is zero if there is no guess."""

    name: int
    bound: float


class Guesses:
    """The server's guesses for one attempt, each from the last total of the same vector.

    A vector is known by its shape, and by how many of that shape came before it.
    """

    def __init__(self, packed: bytes) -> None:
        if len(packed) % _GUESS.itemsize:
            raise InputError("the server's guesses of the vectors' sizes cannot be read")
        self.bounds: dict[int, float] = dict(np.frombuffer(packed, _GUESS).tolist())
        self._seen: Counter[tuple[int, int]] = Counter()

    def pack(self) -> bytes:
        """Give the bytes from which the constructor makes the same guesses."""
        return np.array(list(self.bounds.items()), _GUESS).tobytes()

    def next(self, length: int, bits: int) -> Guess:
        """Give the guess for the attempt's next vector of this length and these bits."""
        self._seen[length, bits] += 1
        name = zlib.crc32(struct.pack("<3Q", length, bits, self._seen[length, bits]))
        bound = self.bounds.get(name, 0.0)
        return Guess(name, bound if 0 < bound < math.inf else 0.0)


class SecureSum(Stage):
    """The stage that both encodes and totals, since only integers on one grid can be masked."""

    def __init__(self, learning: Learning, keys: KeyRing | None, guesses: bytes) -> None:
        """`keys` is None at the server. An agent gets its guesses with each attempt's masks."""
        self.learning = learning
        self.keys = keys
        self._guesses = Guesses(guesses)
        self._masks: Masks | None = None

    def send(self, term: Outgoing) -> Outgoing:
        assert self.keys is not None
        masks = self.keys.masks
        if masks is None:
            raise InputError("a request for a term came before any list of participants")
        if masks is not self._masks:  # A new attempt has begun.
            self._masks = masks
            self._guesses = Guesses(self.keys.participants.guesses)

        encoding = _Encoding(self.learning, term.slots, term.at, term.summed)
        masked = _MaskedTerm(term, encoding, masks)
        payload = masked.first_part(self._guesses)
        return replace(term, encoded=Encoded(payload, masked.rounded, masked.second_part))

    def receive(self, terms: Incoming) -> Incoming:
        agents = list(terms.payloads)
        encoding = _Encoding(self.learning, terms.slots, terms.at, len(agents))
        guesses = encoding.next_guesses(self._guesses)
        steps = encoding.steps(guesses)
        head = encoding.fixed.size
        refused = _wrong_sizes(terms.payloads, head + encoding.vectors_size(steps))
        if refused:
            return replace(terms, refused=refused, total=encoding.arrays({}))

        payloads = terms.payloads.values()
        sums, bounds = encoding.fixed_totals(payload[:head] for payload in payloads)
        fitting, new_steps = self._review_guesses(encoding, guesses, bounds)
        vectors = [payload[head:] for payload in payloads]
        sums |= encoding.vector_totals(vectors, steps, fitting, agents)

        if any(new_steps):
            second_parts = terms.follow_up(np.array(new_steps, _STEP).tobytes())
            refused = _wrong_sizes(second_parts, encoding.vectors_size(new_steps))
            if refused:
                return replace(terms, refused=refused, total=encoding.arrays({}))
            vectors = list(second_parts.values())
            sums |= encoding.vector_totals(vectors, new_steps, encoding.grids.keys(), agents)

        total = encoding.arrays(sums)
        try:
            terms.check(agents, total)
        except InputError:
            raise CorruptSum from None
        return replace(terms, total=total)

    def guesses(self) -> bytes:
        return self._guesses.pack()

    def size(self, slots: Sequence[Slot]) -> int:
        encoding = _Encoding(self.learning, slots, Exchange(0, 0), self.learning.agents)
        return encoding.fixed.size + sum(grid.size for grid in encoding.grids.values())

    def _review_guesses(
        self, encoding: "_Encoding", guesses: Sequence[Guess], bounds: Sequence[float]
    ) -> tuple[set[int], list[float]]:
        """Compare each guess with its vector's true bound, and keep a new guess for next time.

        Returns:
            The slots whose guess fits, and for each vector the step of the grid on which it must
            be sent again. That step is zero if there is no need.
        """
        fitting = set()
        new_steps = []
        for (index, grid), guess, bound in zip(
            encoding.grids.items(), guesses, bounds, strict=True
        ):
            if guess.bound / grid.headroom**2 <= bound <= guess.bound:
                fitting.add(index)
                new_steps.append(0.0)
            else:
                new_steps.append(grid.step(bound))
            if bound:
                self._guesses.bounds[guess.name] = bound * grid.headroom
        return fitting, new_steps


def _wrong_sizes(payloads: Mapping[int, bytes], size: int) -> dict[int, str]:
    """Give a reason for refusing each agent whose payload does not have `size` bytes."""
    return {
        agent: f"a payload has {len(payload):,} bytes instead of {size:,}"
        for agent, payload in payloads.items()
        if len(payload) != size
    }


class _Encoding:
    """How one exchange's terms travel, which both sides work out.

    Mappings are by a slot's index. A list of steps has one for each grid, and a vector whose step
    is zero does not travel.

    Attributes:
        exact: The slots that travel in fixed point.
        grids: The grid of each other slot that has any entries.
        fixed: The encoding of the exact slots, followed by each vector's largest magnitude.
    """

    def __init__(
        self, learning: Learning, slots: Sequence[Slot], at: Exchange, agents: int
    ) -> None:
        self._seed = learning.seed
        self._slots = slots
        self._at = at
        self._bits = [slot.bits or learning.bits or 32 for slot in slots]
        self.exact = {index: slot for index, slot in enumerate(slots) if slot.exact}
        self.grids = {
            index: Grid.of(slot.numbers, self._bits[index], agents)
            for index, slot in enumerate(slots)
            if slot.numbers and not slot.exact
        }
        sizes = []
        for slot in self.exact.values():
            # A number takes four times the bytes of its float, so there is no scale to agree on.
            float_bytes = (slot.bits or 32) // 8
            sizes += [4 * float_bytes] * slot.numbers
        self.fixed = FixedPoint(sizes + [_MAGNITUDE_BYTES] * len(self.grids))

    def next_guesses(self, guesses: Guesses) -> list[Guess]:
        """Take the guess for each grid. Each side must do so just once for an exchange."""
        return [guesses.next(grid.length, self._bits[index]) for index, grid in self.grids.items()]

    def steps(self, guesses: Sequence[Guess]) -> list[float]:
        """Give the step at which each grid holds its guessed bound."""
        pairs = zip(self.grids.values(), guesses, strict=True)
        return [grid.step(guess.bound) for grid, guess in pairs]

    def vectors_size(self, steps: Sequence[float]) -> int:
        """Count the bytes of the vectors that travel with these steps."""
        return sum(grid.size for grid, step in zip(self.grids.values(), steps, strict=True) if step)

    def fixed_totals(self, parts: Iterable[bytes]) -> tuple[dict[int, Array], list[float]]:
        """Add the agents' fixed-point parts. Give the exact slots' totals, and vectors' bounds."""
        ends = np.cumsum([slot.numbers for slot in self.exact.values()], dtype=int)
        *totals, bounds = np.split(self.fixed.total(parts), ends)
        if (bounds < 0).any():
            raise CorruptSum
        return dict(zip(self.exact, totals, strict=True)), bounds.tolist()

    def vector_totals(
        self, parts: list[bytes], steps: Sequence[float], wanted: Container[int], agents: list[int]
    ) -> dict[int, Array]:
        """Add the agents' vectors, for those of the `wanted` slots that have travelled."""
        totals = {}
        start = 0
        for (index, grid), step in zip(self.grids.items(), steps, strict=True):
            if not step:
                continue
            end = start + grid.size
            if index in wanted:
                codes = grid.total(part[start:end] for part in parts)
                totals[index] = self.decoded(index, codes, step, agents)
            start = end
        return totals

    def arrays(self, known: Mapping[int, Array]) -> list[Array]:
        """Give an array in the shape of each slot, with zeros where none is known."""
        return [
            known[index].reshape(slot.shape) if index in known else np.zeros(slot.shape)
            for index, slot in enumerate(self._slots)
        ]

    def rotated(self, index: int, vector: Array, inverse: bool = False) -> Array:
        """Rotate a slot's vector, or rotate it back, if that slot has few enough bits."""
        if not self._is_rotated(index):
            return vector
        return rotate(vector, Stream.CODEC.generator(self._seed, *self._at, index), inverse)

    def dither(self, index: int, agent: int) -> Array | float:
        """Draw what an agent adds before rounding. It is public, and so is taken off again."""
        if not self._is_rotated(index):
            return 0.0
        random = Stream.DITHER.generator(self._seed, *self._at, index, agent)
        return random.uniform(-0.5, 0.5, self.grids[index].length)

    def decoded(self, index: int, codes: Array, step: float, agents: Sequence[int]) -> Array:
        """Turn the sum of these agents' codes for a slot into the sum of their vectors."""
        dither = sum(self.dither(index, agent) for agent in agents)
        return self.rotated(index, step * (codes - dither), inverse=True)

    def _is_rotated(self, index: int) -> bool:
        return self._slots[index].rotated(self._bits[index])


class _MaskedTerm:
    """An agent's term in one exchange, which it sends in one part or two."""

    def __init__(self, term: Outgoing, encoding: _Encoding, masks: Masks) -> None:
        self._agent = term.agent
        self._summed = term.summed
        self._encoding = encoding
        self._masks = masks

        def flat(index: int) -> Array:
            return np.ravel(term.arrays[index]).astype(float)

        self._exact = {index: flat(index) for index in encoding.exact}
        self._vectors = {index: encoding.rotated(index, flat(index)) for index in encoding.grids}
        self._magnitudes = [np.abs(vector).max() for vector in self._vectors.values()]
        self._sent: dict[int, tuple[Array, float]] = {}  # Each vector's latest codes and step.

    def first_part(self, guesses: Guesses) -> bytes:
        """Encode the exact slots, the vectors' magnitudes, and the vectors that have a guess."""
        encoding = self._encoding
        rounded_up = [
            magnitude + _MAGNITUDE_RESOLUTION if magnitude > 0 else magnitude
            for magnitude in self._magnitudes
        ]
        numbers = np.concatenate([*self._exact.values(), rounded_up])
        mask = self._masks.number(encoding.fixed.size)
        fixed = encoding.fixed.encode(numbers.tolist(), self._summed, mask)
        return fixed + self._on_grids(encoding.steps(encoding.next_guesses(guesses)))

    def second_part(self, packed_steps: bytes) -> bytes:
        """Encode vectors again, with the steps that the server asks for. It may ask only once."""
        if not self._vectors or len(packed_steps) != _STEP.itemsize * len(self._vectors):
            raise InputError("a request is for a part that the term does not have")
        steps = np.frombuffer(packed_steps, _STEP).tolist()
        grids = self._encoding.grids.values()
        for grid, step, magnitude in zip(grids, steps, self._magnitudes, strict=True):
            if step and not magnitude < step * 2 ** (grid.width - 1):
                raise InputError("the server's grid is too fine to hold this agent's term")
        payload = self._on_grids(steps)
        self._vectors.clear()
        return payload

    def rounded(self) -> list[Array]:
        """Give the term as it enters the total, with one array for each slot."""
        vectors = {
            index: self._encoding.decoded(index, codes, step, [self._agent]).astype(np.float32)
            for index, (codes, step) in self._sent.items()
        }
        return self._encoding.arrays(self._exact | vectors)

    def _on_grids(self, steps: Iterable[float]) -> bytes:
        parts = []
        for (index, grid), step in zip(self._encoding.grids.items(), steps, strict=True):
            if not step:
                continue
            dither = self._encoding.dither(index, self._agent)
            codes = grid.codes(self._vectors[index] / step + dither)
            parts.append(grid.encode(codes, self._masks.words(grid.length + 1)))
            self._sent[index] = (codes, step)
        return b"".join(parts)
