"""Every message between the server and an agent, and its bytes.

A message is a three-byte stamp that a reply repeats, one byte for its kind, and its fields as a
MessagePack array. Numbers are checked as a message is read.
"""

import struct
from typing import Annotated, NamedTuple

import msgpack
from pydantic import ConfigDict, Field, Strict, ValidationError
from pydantic.dataclasses import dataclass

from fednpg.config import MAX_STEPS
from fednpg.errors import InputError

PROTOCOL_VERSION = 2
STAMP_BYTES = 3
DIGEST_BYTES = 4

Bytes = Annotated[bytes, Strict()]
Number = Annotated[float, Strict()]  # travels as a float32
Count = Annotated[int, Strict(), Field(ge=0)]
_CHECKED = ConfigDict(allow_inf_nan=False, extra="forbid")


class Update(NamedTuple):
    """All that takes the shared state from one iteration to the next."""

    size: Number
    normaliser: Bytes  # empty if it does not move
    broadcast: Bytes | None  # empty if there was none; None for the one that the agent holds


@dataclass(frozen=True, config=_CHECKED)
class Begin:
    """Apply these updates, check the digest, then sample. The reply is a `Report`."""

    updates: tuple[Update, ...]
    digest: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Resync:
    """Take this shared state whole, then sample. The reply is a `Report`."""

    iteration: Count
    snapshot: Bytes
    last: Count | None  # the iteration that the agent should be at; None to start it afresh


@dataclass(frozen=True, config=_CHECKED)
class Report:
    samples: Annotated[Count, Field(ge=1, le=MAX_STEPS)]
    episodes: Annotated[Count, Field(le=MAX_STEPS)]
    return_mean: Number | None
    moments: Bytes  # of all the agent's observations; empty unless the normaliser is due to move
    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Question:
    """The reply is an `Answer`."""

    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Answer:
    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Probe:
    """Try this step size. An iteration's first has the broadcast. The reply is a `Measure`."""

    size: Number
    broadcast: Bytes | None


@dataclass(frozen=True, config=_CHECKED)
class Measure:
    gain: Number
    kl: Annotated[Number, Field(ge=0)]


@dataclass(frozen=True, config=_CHECKED)
class OutOfSync:
    """The reply to any request, from an agent whose state is not what the server assumes."""


Message = Begin | Resync | Report | Question | Answer | Probe | Measure | OutOfSync
KINDS = (Begin, Resync, Report, Question, Answer, Probe, Measure, OutOfSync)


def stamp(iteration: int, exchange: int) -> bytes:
    return struct.pack("<HB", iteration % 2**16, exchange)


def pack(stamp: bytes, message: Message) -> bytes:
    fields: bytes = msgpack.packb(list(vars(message).values()), use_single_float=True)
    return stamp + bytes([KINDS.index(type(message))]) + fields


def kind(data: bytes) -> type[Message]:
    if len(data) <= STAMP_BYTES or data[STAMP_BYTES] >= len(KINDS):
        raise InputError("a message is of no known kind")
    return KINDS[data[STAMP_BYTES]]


def unpack(data: bytes) -> Message:
    expected = kind(data)
    try:
        fields = msgpack.unpackb(
            memoryview(data)[STAMP_BYTES + 1 :], use_list=False, max_array_len=2**16, max_map_len=0
        )
        return expected(*fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"a {expected.__name__} has a bad field {first['loc']}: {first['msg']}"
        ) from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise InputError(f"a {expected.__name__} cannot be read: {error}") from None
