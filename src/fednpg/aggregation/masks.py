"""Pairwise masks, which cancel in a cohort's sum, and the keys that they come from.

Two agents agree on a secret by X25519. For each attempt at an iteration they draw one stream from
it, by AES in counter mode, which one of them adds and the other subtracts. This is the low-overhead
masking of Taiello et al. (arXiv 2409.00974).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

from fednpg.aggregation.base import Participants
from fednpg.arrays import Array
from fednpg.errors import InputError

_KEY_BYTES = 32
_NO_ATTEMPT = Participants(attempt=-1, threshold=0, agents=())


class Identity:
    """How an agent shows that a public key is its own. One owner's agents need no proof."""

    min_sites = 1  # The agent adds to no sum over fewer sites than this.

    def sign(self, key: bytes) -> bytes:
        """Give a public key together with the proof that it is this agent's."""
        return key

    def verify(self, signed: bytes) -> tuple[str, bytes]:
        """Give a signed key's owner and the key. Raise `InputError` if nothing vouches for it."""
        return signed.hex(), signed


class Pair(NamedTuple):
    """The secret that an agent shares with one other, and whether it adds or subtracts the mask."""

    adds: bool
    secret: bytes


class Key:
    """A fresh X25519 key, whose private half lives in memory alone."""

    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def pair(self, other: bytes) -> Pair:
        """Agree on a secret with the owner of the public key `other`."""
        try:
            agreed = self._private.exchange(X25519PublicKey.from_public_bytes(other))
        except ValueError:
            raise InputError("a public key is not a usable X25519 key") from None
        info = b"fednpg masks" + b"".join(sorted([self.public, other]))
        secret = HKDF(SHA256(), _KEY_BYTES, salt=None, info=info).derive(agreed)
        return Pair(adds=self.public < other, secret=secret)


class Masks:
    """One agent's masks for one attempt. A stream only moves on, so no part of it serves twice."""

    def __init__(self, pairs: Sequence[Pair], context: bytes) -> None:
        """Masks cancel only among agents with the same `context`, which must never recur."""
        self._streams = []
        for pair in pairs:
            key = HKDFExpand(SHA256(), _KEY_BYTES, context).derive(pair.secret)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
            self._streams.append((pair.adds, stream))

    def number(self, size: int) -> int:
        """Draw a mask that is to be added modulo 256 ** size."""
        total = 0
        for adds, drawn in self._next(size):
            number = int.from_bytes(drawn)
            total += number if adds else -number
        return total

    def words(self, count: int) -> Array:
        """Draw `count` masks that are to be added modulo 2 ** 32, or any lower power of two."""
        total = np.zeros(count, np.uint32)
        for adds, drawn in self._next(4 * count):
            words = np.frombuffer(drawn, "<u4")
            if adds:
                total += words
            else:
                total -= words
        return total

    def _next(self, size: int) -> Iterator[tuple[bool, bytes]]:
        """Give the next `size` bytes of each pair's stream, after whether this agent adds them."""
        zeros = bytes(size)
        return ((adds, stream.update(zeros)) for adds, stream in self._streams)


class _Peer(NamedTuple):
    name: str
    pair: Pair


class KeyRing:
    """An agent's side of the key exchange. It gives masks for each attempt at most once.

    Attributes:
        participants: Those of the last attempt that it accepted.
        masks: The masks of the attempt in hand, or None if there is none.
    """

    def __init__(self, agent: int, identity: Identity | None) -> None:
        self._agent = agent
        self._identity = identity or Identity()
        self._key: Key | None = None
        self._name = ""
        self._peers: dict[int, _Peer] = {}
        self.participants = _NO_ATTEMPT
        self.masks: Masks | None = None

    def new_key(self) -> bytes:
        """Make a new key, forget all that came of the old one, and give the signed public key."""
        self._key = Key()
        self._peers = {}
        self.masks = None
        self.participants = _NO_ATTEMPT
        signed = self._identity.sign(self._key.public)
        self._name, _ = self._identity.verify(signed)
        return signed

    def add_peers(self, signed_keys: Sequence[tuple[int, bytes]]) -> bool:
        """Agree on a secret with each listed agent. Give False if this agent has no key yet."""
        if self._key is None:
            return False
        for agent, signed in signed_keys:
            if agent != self._agent:
                name, key = self._identity.verify(signed)
                self._peers[agent] = _Peer(name, self._key.pair(key))
        return True

    def begin(self, listed: bytes, digest: bytes) -> bool:
        """Take masks for a new batch. Give False if this list of participants allows none.

        The masks depend on the list and on the shared state's digest. So a server that gives one
        site a policy of its own gets rubbish, and not that site's term (Pasquini et al., 2022).
        """
        self.masks = None
        participants = Participants.unpack(listed)
        others = set(participants.agents) - {self._agent}
        has_every_key = self._key is not None and others <= self._peers.keys()
        if not has_every_key or self._agent not in participants.agents:
            return False
        peers = [self._peers[agent] for agent in others]
        self._check_sites(participants, peers)
        if participants.attempt <= self.participants.attempt:
            return False
        self.participants = participants
        self.masks = Masks([peer.pair for peer in peers], listed + digest)
        return True

    def _check_sites(self, participants: Participants, peers: Sequence[_Peer]) -> None:
        """Raise an `InputError` unless the sum is over enough sites, and all are distinct."""
        names = {self._name, *(peer.name for peer in peers)}
        if len(names) < len(participants.agents):
            raise InputError("the server counts one site twice in a sum")
        fewest = min(len(names), participants.threshold)
        if fewest < self._identity.min_sites:
            raise InputError(
                f"the server asks for a sum over {fewest} sites, under this site's "
                f"--min-sites of {self._identity.min_sites}"
            )
