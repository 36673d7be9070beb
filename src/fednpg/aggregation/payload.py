"""A message's numbers as bytes, checked as they are read."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation import codec
from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.streams import Stream

T = TypeVar("T")
Key = tuple[int, ...]  # it picks the codec's rotations, so no two messages share one

MAX_MAGNITUDE = 1e12  # of an entry of a vector; the critic's factors are squares
MAX_NUMBER = 1e150  # of any other number, so that sums and squares stay finite


@dataclass(frozen=True)
class Payloads:
    bits: int
    seed: int

    def size(self, layout: Layout[object]) -> int:
        return sum(map(self._size, layout.slots))

    def encode(self, message: T, layout: Layout[T], key: Key) -> bytes:
        parts = []
        for at, (slot, leaf) in enumerate(zip(layout.slots, trees.leaves(message), strict=True)):
            if (bits := slot.bits or self.bits) < 32:
                parts.append(codec.encode(np.ravel(leaf), bits, self._random(key, at)))
            else:
                with np.errstate(over="ignore"):  # the receiver checks
                    parts.append(np.asarray(leaf, f"<f{bits // 8}").tobytes())
        return b"".join(parts)

    def decode(self, payload: bytes, layout: Layout[T], key: Key) -> T:
        return layout.build(*self.arrays(payload, layout, key))

    def arrays(self, payload: bytes, layout: Layout[object], key: Key) -> list[Array]:
        if len(payload) != (size := self.size(layout)):
            raise InputError(f"a payload has {len(payload):,} bytes instead of {size:,}")
        arrays, rest = [], memoryview(payload)
        for at, slot in enumerate(layout.slots):
            size, bits = self._size(slot), slot.bits or self.bits
            if bits < 32:
                values = codec.decode(rest[:size], slot.length or 0, bits, self._random(key, at))
            else:
                values = np.frombuffer(rest[:size], f"<f{bits // 8}")
            limit = MAX_NUMBER if slot.exact else MAX_MAGNITUDE ** (2 if slot.bits else 1)
            if not float(np.abs(values).max(initial=0)) <= limit:
                raise InputError(f"a payload holds NaN, infinity or a number above {limit:.0e}")
            arrays.append(np.float64(values[0]) if slot.length is None else values)
            rest = rest[size:]
        return arrays  # type: ignore[return-value]

    def _size(self, slot: Slot) -> int:
        length, bits = slot.numbers, slot.bits or self.bits
        return codec.payload_size(length, bits) if bits < 32 else length * bits // 8

    def _random(self, key: Key, slot: int) -> np.random.Generator:
        return Stream.CODEC.generator(self.seed, *key, slot)
