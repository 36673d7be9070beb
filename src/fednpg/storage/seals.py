"""Seals, by which a stored run shows that this user chose a value in it.

A seal is an HMAC under a key that never leaves the user's account, so a folder from someone else
cannot carry one that holds here.
"""

import hmac
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

_KEY_BYTES = 32


def seal(claims: Iterable[str]) -> list[str]:
    """With no home to keep a key in there are no seals, and the user repeats the value instead."""
    with suppress(OSError):
        if len(key := _key()) == _KEY_BYTES:
            return [hmac.digest(key, claim.encode(), "sha256").hex() for claim in claims]
    return []


def is_sealed(claim: str, seals: Iterable[str]) -> bool:
    return not set(seal([claim])).isdisjoint(seals)


def _key() -> bytes:
    path = Path(platformdirs.user_state_dir("fednpg", ensure_exists=True), "seal.key")
    if not path.exists():
        # Linking is atomic and never replaces, so runs that start together agree on one key.
        draft = path.with_name(secrets.token_hex(8))
        draft.touch(0o600)
        draft.write_bytes(secrets.token_bytes(_KEY_BYTES))
        with suppress(FileExistsError):
            path.hardlink_to(draft)
        draft.unlink()
    return path.read_bytes()
