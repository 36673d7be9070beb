"""A roll: the number of an attempt at an iteration, and who is in its sums."""

from collections.abc import Sequence

import numpy as np

_ATTEMPT_BYTES = 4


def pack(attempt: int, members: Sequence[int], agents: int) -> bytes:
    return attempt.to_bytes(_ATTEMPT_BYTES) + np.packbits(np.isin(range(agents), members)).tobytes()


def unpack(roll: bytes) -> tuple[int, list[int]]:
    present = np.unpackbits(np.frombuffer(roll[_ATTEMPT_BYTES:], np.uint8))
    return int.from_bytes(roll[:_ATTEMPT_BYTES]), np.flatnonzero(present).tolist()
