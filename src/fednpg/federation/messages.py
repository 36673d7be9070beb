"""Every message between the server and an agent, and its bytes.

A message is a three-byte stamp that a reply repeats, one byte for its kind, and its fields as a
MessagePack array. Numbers are checked as a message is read.
"""

import struct
from typing import Annotated, NamedTuple

import msgpack
from pydantic import ConfigDict, Field, Strict, ValidationError
from pydantic.dataclasses import dataclass

from fednpg.errors import InputError

PROTOCOL_VERSION = 4
MAX_KEY_BYTES = 16 << 10
STAMP_BYTES = 3
DIGEST_BYTES = 4
POST = 2**16 - 1  # the number in the stamp of a post, and of a `Ready`

Bytes = Annotated[bytes, Strict()]
Number = Annotated[float, Strict()]  # travels as a float32
Count = Annotated[int, Strict(), Field(ge=0)]
_CHECKED = ConfigDict(allow_inf_nan=False, extra="forbid")


class Update(NamedTuple):
    """All that takes the shared state from one iteration to the next."""

    size: Number
    normaliser: Bytes  # empty if it does not move
    restart: Annotated[bool, Strict()]
    ending: Bytes  # the last message of the shared critic's fit; empty if there is none
    # The broadcast, then the fit's earlier messages. Empty if there was no broadcast, and None
    # for an agent that took part, and so holds them.
    heard: tuple[Bytes, ...] | None


class Position(NamedTuple):
    """Of an agent's replica."""

    iteration: Count
    heard: Annotated[bool, Strict()]  # whether it took part, and so holds the update's messages


@dataclass(frozen=True, config=_CHECKED)
class Begin:
    """Apply these updates, check the digest, then sample."""

    updates: tuple[Update, ...]
    digest: Bytes
    # Under secure aggregation, who is in the sums. None if the agent is only to take the new
    # policy, and sample with it at its own pace.
    participants: Bytes | None = b""


@dataclass(frozen=True, config=_CHECKED)
class Resync:
    """Take this shared state whole, then sample."""

    snapshot: Bytes
    position: Position | None  # where the agent should be, if the server relies on that
    participants: Bytes | None = b""


@dataclass(frozen=True, config=_CHECKED)
class Clone:
    """Before iteration 1, begin to fit the policy to the logs."""

    participants: Bytes


@dataclass(frozen=True, config=_CHECKED)
class NewKey:
    """Take a new key for secure aggregation, and give its public half, signed."""


@dataclass(frozen=True, config=_CHECKED)
class PeerKeys:
    keys: tuple[tuple[Count, Bytes], ...]  # each after its agent's number


@dataclass(frozen=True, config=_CHECKED)
class Grids:
    """Send the vectors of the last term, on these grids."""

    steps: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Finish:
    """The run has ended, with this shared state."""

    snapshot: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Proceed:
    """A request about the batch in hand. Alone, it only carries the critic's fit on."""

    critic: Bytes  # the fit's next message, to which the reply adds a term; empty if there is none


@dataclass(frozen=True, config=_CHECKED)
class Totals(Proceed):
    """The total of the last terms, and of the agents' weights."""

    weight: Count
    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Contribute(Proceed):
    """Send the algorithm's term, with the advantages normalised so."""

    centre: Number
    scale: Annotated[Number, Field(ge=0)]


@dataclass(frozen=True, config=_CHECKED)
class Question(Proceed):
    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Multiply(Question):
    """Send the Fisher matrix times this vector, in place of the algorithm's answer."""


@dataclass(frozen=True, config=_CHECKED)
class Probe(Proceed):
    """Try this step size. An iteration's first has the broadcast."""

    size: Annotated[Number, Field(ge=0)]
    broadcast: Bytes
    aim: Annotated[Number, Field(ge=0)] = 0.0  # if a KL is aimed at, try some sizes round it too


@dataclass(frozen=True, config=_CHECKED)
class Terms:
    """All that an agent ever sends about its data. Each kind of request has its own subclass."""

    payload: Bytes


class Census(Terms): ...


class Report(Terms): ...


class Contribution(Terms): ...


class Answer(Terms): ...


class Measure(Terms): ...


class Fitting(Terms): ...


class Vectors(Terms): ...


class SignedKey(Terms): ...


class Noted(Terms): ...


@dataclass(frozen=True, config=_CHECKED)
class OutOfSync:
    """The reply to any request, from an agent whose state is not what the server assumes."""


@dataclass(frozen=True, config=_CHECKED)
class Ready:
    """From a site at its own pace, unasked, whenever the `Level` of its steps changes."""

    level: Annotated[Count, Field(le=2)]


Request = Begin | Resync | Clone | Proceed | NewKey | PeerKeys | Grids | Finish
Message = Request | Terms | OutOfSync | Ready
REPLIES: dict[type[Request], type[Terms]] = {
    Begin: Census,
    Resync: Census,
    Clone: Report,
    Totals: Report,
    Contribute: Contribution,
    Question: Answer,
    Multiply: Answer,
    Probe: Measure,
    Proceed: Fitting,
    Grids: Vectors,
    NewKey: SignedKey,
    PeerKeys: Noted,
    Finish: Noted,
}
KINDS: tuple[type[Message], ...] = (*REPLIES, *dict.fromkeys(REPLIES.values()), OutOfSync, Ready)


def stamp(iteration: int, number: int) -> bytes:
    return struct.pack("<BH", iteration % 2**8, number)


def number_of(stamp: bytes) -> int:
    return int.from_bytes(stamp[1:], "little")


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
