"""How a message's numbers become bytes, and back.

A slot's bits choose its encoding. Over 16 bits, and for a single number, it is plain floats. Up to
8 bits it is `quantiser.py`'s, unless the slot is `even`. Otherwise it is integers and one scale.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Encoded, Incoming, Outgoing, Stage
from fednpg.aggregation.layout import Layout, Slot
from fednpg.aggregation.quantiser import SCALE_BYTES, dequantise, quantise
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.streams import Stream

T = TypeVar("T")
Key = tuple[int, ...]  # A key picks the rotations, so no two messages may share one.

MAX_MAGNITUDE = 1e12  # The limit on an entry of a vector.
MAX_NUMBER = 1e150  # The limit on any other number, which keeps sums and squares finite.
_FLOATS = {16: struct.Struct("<e"), 32: struct.Struct("<f"), 64: struct.Struct("<d")}


@dataclass(frozen=True)
class Codec:
    """The encoder and decoder of a run's messages.

    Decoding raises an `InputError` for a payload of the wrong size, and for a number that is too
    large or not finite.

    Attributes:
        bits: The bits for each entry of a slot that sets none of its own.
        seed: The run's seed, from which both sides draw the same rotations.
    """

    bits: int
    seed: int

    def encode(self, message: T, layout: Layout[T], key: Key) -> bytes:
        """Turn a message into bytes, which only the same layout and key can decode."""
        return self.pack(trees.leaves(message), layout.slots, key)

    def decode(self, payload: bytes, layout: Layout[T], key: Key) -> T:
        """Turn the bytes that `encode` gave back into a message."""
        return layout.tree(self.unpack(payload, layout.slots, key))

    def size(self, slots: Sequence[Slot]) -> int:
        """Count the bytes of an encoded message with these slots."""
        return sum(self._slot_size(slot) for slot in slots)

    def pack(self, arrays: Sequence[Array], slots: Sequence[Slot], key: Key) -> bytes:
        """Encode a message that is given as one array for each slot."""
        parts = []
        for index, (slot, array) in enumerate(zip(slots, arrays, strict=True)):
            parts.append(self._pack_slot(array, slot, (*key, index)))
        return b"".join(parts)

    def unpack(self, payload: bytes, slots: Sequence[Slot], key: Key) -> list[Array]:
        """Decode a payload into one array for each slot."""
        expected = self.size(slots)
        if len(payload) != expected:
            raise InputError(f"a payload has {len(payload):,} bytes instead of {expected:,}")
        arrays = []
        rest = memoryview(payload)
        for index, slot in enumerate(slots):
            size = self._slot_size(slot)
            arrays.append(self._unpack_slot(rest[:size], slot, (*key, index)))
            rest = rest[size:]
        return arrays

    def _slot_size(self, slot: Slot) -> int:
        bits = slot.bits or self.bits
        if slot.length is None:
            return bits // 8
        size = (slot.length * bits + 7) // 8
        has_scale = slot.length > 0 and bits <= 16
        return SCALE_BYTES + size if has_scale else size

    def _pack_slot(self, array: Array, slot: Slot, key: Key) -> bytes:
        bits = slot.bits or self.bits
        if slot.rotated(bits):
            return quantise(np.ravel(array), bits, Stream.CODEC.generator(self.seed, *key))
        if bits <= 16 and slot.length:
            return _scaled_integers(np.ravel(array), bits)
        with np.errstate(over="ignore"):  # The receiver checks for overflow.
            return np.asarray(array, f"<f{bits // 8}").tobytes()

    def _unpack_slot(self, part: memoryview, slot: Slot, key: Key) -> Array:
        bits = slot.bits or self.bits
        limit = _limit(slot)
        if slot.length is None:
            (number,) = _FLOATS[bits].unpack(part)
            _check_magnitude(number, limit)
            return np.array(number)

        if bits <= 16 and slot.length and not slot.rotated(bits):
            (scale,) = _FLOATS[32].unpack_from(part)
            _check_magnitude(scale, limit / 2 ** (bits - 1))
            integers = np.frombuffer(part[SCALE_BYTES:], f"<i{bits // 8}")
            return np.asarray(integers * np.float32(scale))

        if bits <= 8:
            values = dequantise(part, slot.length, bits, Stream.CODEC.generator(self.seed, *key))
        else:
            values = np.frombuffer(part, "<f8" if bits == 64 else "<f4")
        _check_magnitude(float(np.abs(values).max(initial=0)), limit)
        return values


@dataclass(frozen=True)
class Quantise(Stage):
    """An agent encodes its term. The server decodes each, and leaves out those that are bad."""

    codec: Codec

    def send(self, term: Outgoing) -> Outgoing:
        key = (term.at.iteration, term.at.number, term.agent)
        payload = self.codec.pack(term.arrays, term.slots, key)

        def rounded() -> list[Array]:
            return self.codec.unpack(payload, term.slots, key)

        return replace(term, encoded=Encoded(payload, rounded))

    def receive(self, terms: Incoming) -> Incoming:
        decoded = {}
        refused = {}
        for agent, payload in terms.payloads.items():
            key = (terms.at.iteration, terms.at.number, agent)
            try:
                arrays = self.codec.unpack(payload, terms.slots, key)
                terms.check([agent], arrays)
            except InputError as error:
                refused[agent] = str(error)
            else:
                decoded[agent] = arrays
        return replace(terms, terms=decoded, refused=refused)

    def size(self, slots: Sequence[Slot]) -> int:
        return self.codec.size(slots)


def _scaled_integers(vector: Array, bits: int) -> bytes:
    """Encode a vector as a scale, and the nearest multiple of that to each entry."""
    with np.errstate(all="ignore"):  # The receiver checks for what is not finite.
        largest = max(np.abs(vector).max(), 1e-30)
        scale = np.float32(largest / (2 ** (bits - 1) - 1))
        integers = np.rint(vector / scale).astype(f"<i{bits // 8}")
    return scale.tobytes() + integers.tobytes()


def _limit(slot: Slot) -> float:
    """Give the largest magnitude that a decoded entry of this slot may have."""
    if slot.exact:
        return MAX_NUMBER
    if slot.bits:  # The critic's factors set their own bits, and they are squares.
        return MAX_MAGNITUDE**2
    return MAX_MAGNITUDE


def _check_magnitude(number: float, limit: float) -> None:
    if not abs(number) <= limit:  # NaN fails this comparison too.
        raise InputError("a payload holds NaN, infinity or a number that is too large")
