"""Pairwise masks, which cancel in a cohort's sum.

Two agents agree on a secret by X25519. For each attempt at an iteration they draw one stream from
it, by AES in counter mode, which one of them adds and the other subtracts. This is the low-overhead
masking of Taiello et al. (arXiv 2409.00974).
"""

from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fednpg.arrays import Array
from fednpg.errors import InputError


class Masks:
    """One agent's, for one attempt. A stream only moves on, so no part of it serves twice."""

    def __init__(self, pairs: Sequence[tuple[bool, bytes]], attempt: int) -> None:
        """Each pair is whether we add its stream, and its secret."""
        start = modes.CTR(attempt.to_bytes(8) + bytes(8))  # the last eight bytes count the blocks
        self._streams = [
            (adds, Cipher(algorithms.AES(secret), start).encryptor()) for adds, secret in pairs
        ]

    def number(self, size: int) -> int:
        """To be added modulo 256 ** size."""
        numbers = ((adds, int.from_bytes(it)) for adds, it in self._next(size))
        return sum(it if adds else -it for adds, it in numbers)

    def words(self, count: int) -> Array:
        """To be added modulo 2 ** 32, or any lower power of two."""
        total = np.zeros(count, np.uint32)
        for adds, part in self._next(4 * count):
            (np.add if adds else np.subtract)(total, np.frombuffer(part, "<u4"), out=total)
        return total

    def _next(self, size: int) -> Iterator[tuple[bool, bytes]]:
        zeros = bytes(size)
        return ((adds, stream.update(zeros)) for adds, stream in self._streams)


class Key:
    """It lives in memory alone, and gives masks for each attempt at most once."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()
        self._attempt = -1

    def pair(self, other: bytes) -> tuple[bool, bytes]:
        try:
            agreed = self._private.exchange(X25519PublicKey.from_public_bytes(other))
        except ValueError:
            raise InputError("a card's key is not a usable X25519 key") from None
        both = b"fednpg masks" + b"".join(sorted([self.public, other]))
        return self.public < other, HKDF(SHA256(), 32, salt=None, info=both).derive(agreed)

    def masks(self, pairs: Sequence[tuple[bool, bytes]], attempt: int) -> Masks | None:
        if attempt <= self._attempt:
            return None
        self._attempt = attempt
        return Masks(pairs, attempt)
