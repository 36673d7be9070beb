"""An unbiased quantiser for vectors, at 1 to 8 bits an entry.

It follows DRIVE and EDEN (Vargaftik et al., 2021 and 2022). A rotation makes any vector look
Gaussian, each entry takes the nearest Lloyd-Max level of a Gaussian, and one scale is chosen so
that the estimate's component along the vector is exact. The rest of the error is then as likely in
any direction as in its opposite, so the estimate is unbiased.
"""

from functools import cache
from statistics import NormalDist

import numpy as np

from fednpg.arrays import Array

SCALE_BYTES = 4  # A payload starts with its scale, as a float32.

# Up to this length, signs and transforms mix too little, and a dense rotation is cheap.
_SHORT = 32
_ROTATION_ROUNDS = 3
_LLOYD_ITERATIONS = 100


def quantise(vector: Array, bits: int, random: np.random.Generator) -> bytes:
    """Encode a vector as a scale and `bits` bits an entry, after a rotation drawn from `random`."""
    if len(vector) == 0:
        return b""
    rotated = rotate(vector.astype(float), random, inverse=False)
    power = np.mean(rotated**2)
    levels = _levels(bits)
    edges = np.sqrt(power) * (levels[1:] + levels[:-1]) / 2
    codes = np.searchsorted(edges, rotated)
    scale = power / np.mean(rotated * levels[codes]) if power else 0.0
    planes = np.unpackbits(codes.astype(np.uint8)[:, None], axis=1, count=bits, bitorder="little")
    return np.array(scale, "<f4").tobytes() + np.packbits(planes).tobytes()


def dequantise(
    payload: bytes | memoryview, length: int, bits: int, random: np.random.Generator
) -> Array:
    """Decode a float32 vector. `random` must be in the state in which `quantise` got it."""
    if length == 0:
        return np.empty(0, np.float32)
    scale = np.frombuffer(payload, "<f4", count=1)
    packed = np.frombuffer(payload, np.uint8, offset=SCALE_BYTES)
    planes = np.unpackbits(packed, count=length * bits).reshape(length, bits)
    codes = np.packbits(planes, axis=1, bitorder="little")[:, 0]
    with np.errstate(over="ignore", invalid="ignore"):  # The receiver checks what comes out.
        return np.asarray(scale * rotate(_levels(bits)[codes], random, inverse=True), np.float32)


def rotate(vector: Array, random: np.random.Generator, inverse: bool) -> Array:
    """Apply an orthogonal transform that is drawn from `random`, or with `inverse` undo it."""
    length = len(vector)
    if length <= _SHORT:
        rotation, triangle = np.linalg.qr(random.standard_normal((length, length)))
        rotation *= np.sign(np.diag(triangle))
        return np.asarray(vector @ rotation if inverse else rotation @ vector)

    rounds = 1 - 2 * random.integers(2, size=(_ROTATION_ROUNDS, length), dtype=np.int8)
    if inverse:
        for signs in rounds[::-1]:
            vector = signs * _hartley(vector)
    else:
        for signs in rounds:
            vector = _hartley(signs * vector)
    return vector


def _hartley(vector: Array) -> Array:
    """Apply Hartley's transform: its own inverse and, unlike Hadamard's, fit for any length."""
    half = np.fft.rfft(vector, norm="ortho")
    mirrored = (half.real + half.imag)[(len(vector) - 1) // 2 : 0 : -1]
    return np.concatenate([half.real - half.imag, mirrored])


@cache
def _levels(bits: int) -> Array:
    """Find the 2^bits levels with the least squared error on a standard Gaussian, as Lloyd did."""
    count = 2**bits
    normal = NormalDist()
    levels = np.array([3**0.5 * normal.inv_cdf((index + 0.5) / count) for index in range(count)])
    for _ in range(_LLOYD_ITERATIONS):
        midpoints = (levels[1:] + levels[:-1]) / 2
        edges = [-np.inf, *midpoints.tolist(), np.inf]
        densities = [normal.pdf(edge) for edge in edges]
        probabilities = [normal.cdf(edge) for edge in edges]
        levels = -np.diff(densities) / np.diff(probabilities)
    return levels.round(5)  # Rounding gives every CPU the same table.
