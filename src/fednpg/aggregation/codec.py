"""Vectors as bytes: float32, or a random rotation, a quantiser and packed bits.

The quantiser follows DRIVE and EDEN (Vargaftik et al., 2021 and 2022). A rotation makes any
vector look Gaussian, each entry takes the nearest Lloyd-Max level of a Gaussian, and one scale is
chosen so that the estimate's component along the vector is exact. The rest of the error is then
as likely in any direction as in its opposite, so the estimate is unbiased.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError

_SHORT = 32  # up to this length, signs and transforms mix too little, and a dense rotation is cheap
_ROUNDS = 3


def payload_size(length: int, bits: int) -> int:
    if bits == 32 or length == 0:
        return 4 * length
    return 4 + (length * bits + 7) // 8


def encode(vector: Array, bits: int, random: np.random.Generator) -> bytes:
    """`decode` needs a generator in the same state as `random`."""
    if bits == 32 or len(vector) == 0:
        return vector.astype("<f4").tobytes()
    rotated = rotate(vector.astype(float), random, inverse=False)
    power, levels = np.mean(rotated**2), _levels(bits)
    codes = np.searchsorted(np.sqrt(power) * (levels[1:] + levels[:-1]) / 2, rotated)
    scale = power / np.mean(rotated * levels[codes]) if power else 0.0
    planes = np.unpackbits(codes.astype(np.uint8)[:, None], axis=1, count=bits, bitorder="little")
    return np.array(scale, "<f4").tobytes() + np.packbits(planes).tobytes()


def decode(
    payload: bytes | memoryview, length: int, bits: int, random: np.random.Generator
) -> Array:
    if len(payload) != payload_size(length, bits):
        raise InputError(
            f"a payload has {len(payload):,} bytes, but {length:,} numbers at {bits} bits "
            f"take {payload_size(length, bits):,}"
        )
    if bits == 32 or length == 0:
        return np.frombuffer(payload, "<f4")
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
