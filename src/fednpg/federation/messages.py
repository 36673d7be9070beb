"""Every message between the server and an agent, and how it is written as bytes.

The server sends requests, and an agent replies to each. A message has three parts: a three-byte
stamp that the reply repeats, one byte for its kind, and its fields as a MessagePack array. The
fields' types and ranges are checked as a message is read.
"""

import struct
from typing import Annotated, NamedTuple

import msgpack
from pydantic import ConfigDict, Field, Strict, ValidationError
from pydantic.dataclasses import dataclass

from fednpg.errors import InputError

PROTOCOL_VERSION = 4
MAX_KEY_BYTES = 16 << 10  # This bounds a signed public key.
STAMP_BYTES = 3
DIGEST_BYTES = 4  # A `Begin` carries this much of the shared state's hash.

# A post is a request whose reply the server does not wait for. This is the number in its stamp,
# and in that of a `Ready`.
POST = 2**16 - 1

Bytes = Annotated[bytes, Strict()]
Number = Annotated[float, Strict()]  # It travels as a float32.
Count = Annotated[int, Strict(), Field(ge=0)]
Flag = Annotated[bool, Strict()]
_CHECKED = ConfigDict(allow_inf_nan=False, extra="forbid")


class Update(NamedTuple):
    """All that takes the shared state from one iteration to the next.

    Checkpoints store an update's fields by position, so their order must not change.

    Attributes:
        size: The step size.
        normaliser: The normaliser's encoded move. It is empty if the normaliser stays.
        restart: Whether every agent restarts its algorithm, because an agent was lost.
        last_fit_message: The message that ends the shared critic's fit, or empty if there is none.
        messages: What the server sent during the iteration: the algorithm's broadcast, and then
            the fit's earlier messages. It is empty if there was no broadcast. It is None for an
            agent that took part, since that agent holds the messages already.
    """

    size: Number
    normaliser: Bytes
    restart: Flag
    last_fit_message: Bytes
    messages: tuple[Bytes, ...] | None


class Position(NamedTuple):
    """How far an agent's copy of the shared state has come.

    Attributes:
        iteration: The iteration whose shared state the agent holds.
        took_part: Whether the agent took part in that iteration, and so holds its messages.
    """

    iteration: Count
    took_part: Flag


# Requests that stand by themselves.


@dataclass(frozen=True, config=_CHECKED)
class Begin:
    """A request to apply some updates to the shared state, and then to sample a batch.

    Attributes:
        updates: The updates that the agent lacks, with the oldest first.
        digest: The start of the hash that the shared state must then have.
        participants: Under secure aggregation, the packed list of who is in the sums. It is None
            if the agent is only to take the new policy, and to sample with it at its own pace.
    """

    updates: tuple[Update, ...]
    digest: Bytes
    participants: Bytes | None = b""


@dataclass(frozen=True, config=_CHECKED)
class Resync:
    """A request to take the shared state whole, and then to sample a batch.

    Attributes:
        snapshot: The shared state.
        position: Where the agent's copy should be, or None if the server does not rely on that.
        participants: As in a `Begin`.
    """

    snapshot: Bytes
    position: Position | None
    participants: Bytes | None = b""


@dataclass(frozen=True, config=_CHECKED)
class Clone:
    """A request to begin behaviour cloning on the agent's logs. It comes before iteration 1."""

    participants: Bytes


@dataclass(frozen=True, config=_CHECKED)
class NewKey:
    """A request to make a new key for secure aggregation, and to send its public half, signed."""


@dataclass(frozen=True, config=_CHECKED)
class PeerKeys:
    """A request to take some agents' signed public keys. Each key follows its agent's number."""

    keys: tuple[tuple[Count, Bytes], ...]


@dataclass(frozen=True, config=_CHECKED)
class Grids:
    """A request, under secure aggregation, for the last term's vectors, rounded to these grids."""

    steps: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Finish:
    """The news that the run has ended, with its final shared state."""

    snapshot: Bytes


# Requests about the batch in hand.


@dataclass(frozen=True, config=_CHECKED)
class Proceed:
    """A request about the batch in hand. A plain `Proceed` only carries the critic's fit on.

    Attributes:
        critic: The next message of the shared critic's fit, or empty if there is none. The reply
            has the agent's next term of that fit.
    """

    critic: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Totals(Proceed):
    """A request that brings back the total of the agents' weights, and that of their last terms."""

    weight: Count
    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Contribute(Proceed):
    """A request for the algorithm's term, with the advantages normalised by these two numbers."""

    centre: Number
    scale: Annotated[Number, Field(ge=0)]


@dataclass(frozen=True, config=_CHECKED)
class Question(Proceed):
    """A request for the algorithm's answer to an encoded vector."""

    payload: Bytes


@dataclass(frozen=True, config=_CHECKED)
class Multiply(Question):
    """A request for the Fisher matrix times the vector, in place of the algorithm's answer."""


@dataclass(frozen=True, config=_CHECKED)
class Probe(Proceed):
    """A request to measure the gain and the KL of a step.

    Attributes:
        size: The step size to try.
        broadcast: The algorithm's broadcast, which gives the direction. Only an iteration's first
            probe has it.
        aim: The KL that the server aims at, or zero. With an aim, the agent also tries some
            multiples of the size.
    """

    size: Annotated[Number, Field(ge=0)]
    broadcast: Bytes
    aim: Annotated[Number, Field(ge=0)] = 0.0


# What an agent sends.


@dataclass(frozen=True, config=_CHECKED)
class Terms:
    """A reply with encoded terms of a sum, which are all that an agent ever sends about its data.

    The subclass names what the payload holds, and a site's log of its messages shows that name.
    """

    payload: Bytes


class Counts(Terms):
    """The first reply about a new batch. Under `--epsilon` it holds the batch's one noised sum."""


class Report(Terms):
    """Statistics of the batch, such as its returns. In behaviour cloning it holds other sums."""


class Contribution(Terms):
    """The algorithm's term."""


class Answer(Terms):
    """The answer to a `Question`."""


class Measure(Terms):
    """The gains and the KLs that a `Probe` asked for."""


class Fitting(Terms):
    """A term of the shared critic's fit, with nothing beside it."""


class Vectors(Terms):
    """The vectors that `Grids` asked for."""


class SignedKey(Terms):
    """The public key that `NewKey` asked for."""


class Noted(Terms):
    """An acknowledgement, whose payload is empty."""


@dataclass(frozen=True, config=_CHECKED)
class OutOfSync:
    """The reply to any request, from an agent whose state is not what the server assumes."""


@dataclass(frozen=True, config=_CHECKED)
class Ready:
    """What a site at its own pace sends unasked, whenever the `Level` of its buffer changes."""

    level: Annotated[Count, Field(le=2)]


Request = Begin | Resync | Clone | Proceed | NewKey | PeerKeys | Grids | Finish
Message = Request | Terms | OutOfSync | Ready

REPLIES: dict[type[Request], type[Terms]] = {
    Begin: Counts,
    Resync: Counts,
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

# A kind travels as its index here, so a change of this order needs a new `PROTOCOL_VERSION`.
KINDS: tuple[type[Message], ...] = (*REPLIES, *dict.fromkeys(REPLIES.values()), OutOfSync, Ready)


def stamp(iteration: int, number: int) -> bytes:
    """Make the stamp of an exchange, from its iteration and its number within that iteration."""
    return struct.pack("<BH", iteration % 2**8, number)


def number_of(stamp: bytes) -> int:
    """Read the exchange's number from a stamp."""
    return int.from_bytes(stamp[1:], "little")


def pack(stamp: bytes, message: Message) -> bytes:
    """Write a message as bytes, with this stamp."""
    kind_byte = bytes([KINDS.index(type(message))])
    fields: bytes = msgpack.packb(list(vars(message).values()), use_single_float=True)
    return stamp + kind_byte + fields


def kind(data: bytes) -> type[Message]:
    """Give the class of a packed message, without reading its fields."""
    if len(data) <= STAMP_BYTES or data[STAMP_BYTES] >= len(KINDS):
        raise InputError("a message is of no known kind")
    return KINDS[data[STAMP_BYTES]]


def unpack(data: bytes) -> Message:
    """Read what `pack` wrote. Raise an `InputError` if it is not a valid message."""
    expected = kind(data)
    body = memoryview(data)[STAMP_BYTES + 1 :]
    try:
        fields = msgpack.unpackb(body, use_list=False, max_array_len=2**16, max_map_len=0)
        return expected(*fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"a {expected.__name__} has a bad field {first['loc']}: {first['msg']}"
        ) from None
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise InputError(f"a {expected.__name__} cannot be read: {error}") from None
