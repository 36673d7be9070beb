"""Encodings of numbers as integers modulo a power of two, so that masks cancel in their sum.

Each carries a check that adds up as the numbers do. So a total shows whether the masks cancelled,
and whether every part arrived unchanged.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fednpg.aggregation.base import CorruptSum
from fednpg.arrays import Array
from fednpg.errors import AgentError

_CHECK_BYTES = 4
_PRIME = 2**31 - 1
_WORD_BITS = 32
_SPARE_BITS = 3  # A grid has these for the sum's rounding error, and for its headroom.
_BITS_PER_DOUBLING = 5.5  # A grid spends one in so many of its bits on headroom.


@dataclass(frozen=True)
class FixedPoint:
    """Numbers side by side in one long integer, each with half its bits after the point.

    The integer is a multiple of a prime, and so is any sum of them. Rubbish is not.

    Attributes:
        sizes: The bytes of each number.
    """

    sizes: Sequence[int]

    @property
    def size(self) -> int:
        """The bytes of a payload."""
        return sum(self.sizes) + _CHECK_BYTES

    def encode(self, numbers: Iterable[float], agents: int, mask: int) -> bytes:
        """Encode numbers under a mask. Raise `AgentError` if a sum of `agents` could overflow."""
        fields = []
        for number, size in zip(numbers, self.sizes, strict=True):
            point = 4 * size
            limit = 2.0 ** (point - 2) / agents
            if not abs(number) < limit:
                raise AgentError(
                    f"a number for secure aggregation is not finite, or is beyond {limit:.0e}; "
                    "scale the rewards down"
                )
            integer = round(math.ldexp(number, point))
            fields.append((integer + _offset(size)).to_bytes(size))
        whole = int.from_bytes(b"".join(fields)) - self._offsets
        return ((whole * _PRIME + mask) % self._modulus).to_bytes(self.size)

    def total(self, payloads: Iterable[bytes]) -> Array:
        """Add the payloads and decode their sum. Raise `CorruptSum` if that fails its check."""
        summed = sum(map(int.from_bytes, payloads)) + self._offsets * _PRIME
        whole, remainder = divmod(summed % self._modulus, _PRIME)
        length = sum(self.sizes)
        if remainder or whole.bit_length() > 8 * length:
            raise CorruptSum
        fields = whole.to_bytes(length)
        numbers = []
        start = 0
        for size in self.sizes:
            integer = int.from_bytes(fields[start : start + size]) - _offset(size)
            numbers.append(math.ldexp(integer, -4 * size))
            start += size
        return np.array(numbers)

    @property
    def _modulus(self) -> int:
        return 1 << (8 * self.size)

    @property
    def _offsets(self) -> int:
        """The long integer that has each field's offset in that field."""
        return int.from_bytes(b"".join(_offset(size).to_bytes(size) for size in self.sizes))


def _offset(size: int) -> int:
    """Give the middle of the range of `size` bytes, which makes a signed field unsigned."""
    return 1 << (8 * size - 1)


@dataclass(frozen=True)
class Grid:
    """A vector in whole steps, modulo 2 ** width, and a checksum that adds up as it does.

    Attributes:
        length: The entries of the vector.
        width: The bits of each entry.
        agents: How many vectors are in the sum.
    """

    length: int
    width: int
    agents: int

    @classmethod
    def of(cls, length: int, bits: int, agents: int) -> "Grid":
        """Make the grid for terms of `bits` bits. A sum of N takes log₂N bits more than a term."""
        width = max(bits, 2) + _SPARE_BITS + (agents - 1).bit_length()
        return cls(length, min(_WORD_BITS, width), agents)

    @property
    def headroom(self) -> float:
        """The factor by which the bound on a total may differ from the last one, either way."""
        return float(2 ** (self.width / _BITS_PER_DOUBLING))

    @property
    def size(self) -> int:
        """The bytes of a payload."""
        return _CHECK_BYTES + (self.length * self.width + 7) // 8

    def step(self, bound: float) -> float:
        """Give the finest float32 step that holds a total whose entries lie within `bound`."""
        most_steps = 2 ** (self.width - 1) - self.agents - 1
        # The margin keeps the step from being rounded down to one that is too fine.
        return float(np.float32(bound / most_steps * (1 + 1e-6)))

    def codes(self, steps: Array) -> Array:
        """Round a vector that is given in steps to integers.

        They wrap round. A clipped term would show in the gap to the total that follows it.
        """
        return np.asarray(np.fmod(np.rint(steps), 2.0**_WORD_BITS).astype(np.int64))

    def encode(self, codes: Array, masks: Array) -> bytes:
        """Mask the codes and pack them. `masks` has one word more, for the checksum."""
        unmasked = np.append(self._checksum(codes), codes).astype(np.uint32)
        words = (unmasked + masks).astype("<u4")
        if self.width == _WORD_BITS:
            return words.tobytes()
        octets = words[1:].view(np.uint8).reshape(-1, 4)
        planes = np.unpackbits(octets, axis=1, count=self.width, bitorder="little")
        return words[:1].tobytes() + np.packbits(planes).tobytes()

    def total(self, payloads: Iterable[bytes]) -> Array:
        """Give the sum of the payloads' codes. Raise `CorruptSum` if it fails its checksum."""
        words = np.zeros(self.length + 1, np.uint32)
        for payload in payloads:
            words += self._words(payload)
        # Shifting up and back down drops the carries, and extends the sign.
        unused = _WORD_BITS - self.width
        codes = (words[1:] << unused).view(np.int32) >> unused
        if self._checksum(codes) != words[0]:
            raise CorruptSum
        return np.asarray(codes)

    def _words(self, payload: bytes) -> Array:
        """Unpack a payload into a word for the checksum, and one for each entry."""
        if self.width == _WORD_BITS:
            return np.frombuffer(payload, "<u4")
        octets = np.frombuffer(payload, np.uint8)
        bits = np.unpackbits(octets[_CHECK_BYTES:], count=self.length * self.width)
        planes = np.zeros((self.length, _WORD_BITS), np.uint8)
        planes[:, : self.width] = bits.reshape(-1, self.width)
        entries = np.packbits(planes, bitorder="little")
        return np.append(octets[:_CHECK_BYTES], entries).view("<u4")

    def _checksum(self, codes: Array) -> int:
        odd_weights = np.arange(1, 2 * self.length, 2, dtype=np.uint32)
        return int((codes.astype(np.uint32) * odd_weights).sum(dtype=np.uint32))
