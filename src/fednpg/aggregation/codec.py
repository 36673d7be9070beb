"""A message's numbers as bytes: floats, whole numbers and a scale, or rotated and quantised.

The quantiser follows DRIVE and EDEN (Vargaftik et al., 2021 and 2022). A rotation makes any
vector look Gaussian, each entry takes the nearest Lloyd-Max level of a Gaussian, and one scale is
chosen so that the estimate's component along the vector is exact. The rest of the error is then
as likely in any direction as in its opposite, so the estimate is unbiased.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Encoded, Incoming, Outgoing, Stage
from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.streams import Stream

T = TypeVar("T")
Key = tuple[int, ...]  # it picks the rotations, so no two messages share one

MAX_MAGNITUDE = 1e12  # of an entry of a vector; the critic's factors are squares
MAX_NUMBER = 1e150  # of any other number, so that sums and squares stay finite
_SHORT = 32  # up to this length, signs and transforms mix too little, and a dense rotation is cheap
_ROUNDS = 3
_NUMBERS = {16: struct.Struct("<e"), 32: struct.Struct("<f"), 64: struct.Struct("<d")}


@dataclass(frozen=True)
class Codec:
    """What it decodes is checked for its size, and for numbers that are too large or not finite."""

    bits: int
    seed: int

    def encode(self, message: T, layout: Layout[T], key: Key) -> bytes:
        return self.pack(trees.leaves(message), layout.slots, key)

    def decode(self, payload: bytes, layout: Layout[T], key: Key) -> T:
        return layout.tree(self.unpack(payload, layout.slots, key))

    def size(self, slots: Sequence[Slot]) -> int:
        return sum(payload_size(slot.length, slot.bits or self.bits) for slot in slots)

    def pack(self, arrays: Sequence[Array], slots: Sequence[Slot], key: Key) -> bytes:
        parts = []
        for at, (slot, array) in enumerate(zip(slots, arrays, strict=True)):
            if slot.rotated(bits := slot.bits or self.bits):
                parts.append(quantise(np.ravel(array), bits, self._random(key, at)))
            elif bits <= 16 and slot.length:
                parts.append(_rounded(np.ravel(array), bits))
            else:
                with np.errstate(over="ignore"):  # the receiver checks
                    parts.append(np.asarray(array, f"<f{bits // 8}").tobytes())
        return b"".join(parts)

    def unpack(self, payload: bytes, slots: Sequence[Slot], key: Key) -> list[Array]:
        if len(payload) != (size := self.size(slots)):
            raise InputError(f"a payload has {len(payload):,} bytes instead of {size:,}")
        arrays, rest = [], memoryview(payload)
        for at, slot in enumerate(slots):
            size = payload_size(slot.length, bits := slot.bits or self.bits)
            limit = MAX_NUMBER if slot.exact else MAX_MAGNITUDE ** (2 if slot.bits else 1)
            if slot.length is None:
                values = np.array(_within(_NUMBERS[bits].unpack_from(rest)[0], limit))
            elif bits <= 16 and size and not slot.rotated(bits):
                scale = _within(_NUMBERS[32].unpack_from(rest)[0], limit / 2 ** (bits - 1))
                values = np.frombuffer(rest[4:size], f"<i{bits // 8}") * np.float32(scale)
            else:
                values = (
                    dequantise(rest[:size], slot.length, bits, self._random(key, at))
                    if bits <= 8
                    else np.frombuffer(rest[:size], f"<f{max(bits // 8, 4)}")
                )
                _within(float(np.abs(values).max(initial=0)), limit)
            arrays.append(values)
            rest = rest[size:]
        return arrays

    def _random(self, key: Key, slot: int) -> np.random.Generator:
        return Stream.CODEC.generator(self.seed, *key, slot)


@dataclass(frozen=True)
class Quantise(Stage):
    """An agent encodes its term. The server decodes each, and leaves out those that are bad."""

    codec: Codec

    def send(self, term: Outgoing) -> Outgoing:
        slots, key = term.slots, (*term.at, term.agent)
        payload = self.codec.pack(term.arrays, slots, key)
        return replace(
            term, encoded=Encoded(payload, lambda: self.codec.unpack(payload, slots, key))
        )

    def receive(self, terms: Incoming) -> Incoming:
        read, refused = {}, {}
        for agent, payload in terms.payloads.items():
            try:
                arrays = self.codec.unpack(payload, terms.slots, (*terms.at, agent))
                terms.check([agent], arrays)
                read[agent] = arrays
            except InputError as error:
                refused[agent] = str(error)
        return replace(terms, terms=read, refused=refused)

    def size(self, slots: Sequence[Slot]) -> int:
        return self.codec.size(slots)


def payload_size(length: int | None, bits: int) -> int:
    """A quantised vector starts with its scale."""
    if length is None:
        return bits // 8
    return 4 * (length and bits <= 16) + (length * bits + 7) // 8


def _rounded(vector: Array, bits: int) -> bytes:
    with np.errstate(all="ignore"):  # the receiver checks
        scale = np.float32(max(np.abs(vector).max(), 1e-30) / (2 ** (bits - 1) - 1))
        return scale.tobytes() + np.rint(vector / scale).astype(f"<i{bits // 8}").tobytes()


def _within(number: float, limit: float) -> float:
    if not abs(number) <= limit:
        raise InputError("a payload holds NaN, infinity or a number that is too large")
    return number


def quantise(vector: Array, bits: int, random: np.random.Generator) -> bytes:
    """`dequantise` needs a generator in the same state as `random`."""
    if len(vector) == 0:
        return b""
    rotated = rotate(vector.astype(float), random, inverse=False)
    power, levels = np.mean(rotated**2), _levels(bits)
    codes = np.searchsorted(np.sqrt(power) * (levels[1:] + levels[:-1]) / 2, rotated)
    scale = power / np.mean(rotated * levels[codes]) if power else 0.0
    planes = np.unpackbits(codes.astype(np.uint8)[:, None], axis=1, count=bits, bitorder="little")
    return np.array(scale, "<f4").tobytes() + np.packbits(planes).tobytes()


def dequantise(
    payload: bytes | memoryview, length: int, bits: int, random: np.random.Generator
) -> Array:
    if length == 0:
        return np.empty(0, np.float32)
    planes = np.unpackbits(np.frombuffer(payload, np.uint8, offset=4), count=length * bits)
    codes = np.packbits(planes.reshape(length, bits), axis=1, bitorder="little")[:, 0]
    scale = np.frombuffer(payload, "<f4", count=1)
    with np.errstate(over="ignore", invalid="ignore"):  # the receiver checks what comes out
        return np.asarray(scale * rotate(_levels(bits)[codes], random, inverse=True), np.float32)


def rotate(vector: Array, random: np.random.Generator, inverse: bool) -> Array:
    length = len(vector)
    if length <= _SHORT:
        q, r = np.linalg.qr(random.standard_normal((length, length)))
        q *= np.sign(np.diag(r))
        return np.asarray(vector @ q if inverse else q @ vector)
    signs = 1 - 2 * random.integers(2, size=(_ROUNDS, length), dtype=np.int8)
    for flip in signs[::-1] if inverse else signs:
        vector = flip * _hartley(vector) if inverse else _hartley(flip * vector)
    return vector


def _hartley(vector: Array) -> Array:
    """An orthogonal transform that is its own inverse and, unlike Hadamard's, takes any length."""
    half = np.fft.rfft(vector, norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored])


@cache
def _levels(bits: int) -> Array:
    """The 2^bits levels with the least squared error on a standard Gaussian, by Lloyd's method."""
    count, normal = 2**bits, NormalDist()
    levels = np.array([3**0.5 * normal.inv_cdf((i + 0.5) / count) for i in range(count)])
    for _ in range(100):
        edges = [-np.inf, *((levels[1:] + levels[:-1]) / 2).tolist(), np.inf]
        levels = -np.diff([normal.pdf(x) for x in edges]) / np.diff([normal.cdf(x) for x in edges])
    return levels.round(5)  # so that every CPU has the same table
