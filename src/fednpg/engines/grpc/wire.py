"""What a site's stream carries: a `Hello` up, a `Welcome` down, then requests and replies.

Every message is cut into frames. gRPC's own limit then holds for a frame, and ours, which depends
on the policy and so is not known when the port opens, for the whole message.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from fednpg.aggregation.pipeline import Aggregation
from fednpg.config import MAX_AGENTS, MAX_STEPS, MIN_SITES, Learning, validated
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.cloning import exact
from fednpg.federation.messages import MAX_KEY_BYTES, PROTOCOL_VERSION
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import AgentCounts, Report, Units

SERVICE, METHOD = "fednpg.Federation", "Join"
FRAME_BYTES = 1 << 20
MAX_GREETING_BYTES = 8 << 20
_ENVELOPE_BYTES = 1024

OPTIONS = (
    ("grpc.max_receive_message_length", FRAME_BYTES + 1),
    # Notice within a minute a peer that vanished with no word.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.ping_timeout_ms", 40_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # A ping waits behind the data in flight. Left to grow, that window outlasts the timeout on a
    # slow link, and a healthy site is cut off in the middle of a long message.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", FRAME_BYTES),
)


class Greeting(BaseModel, frozen=True, extra="forbid"):
    def pack(self) -> bytes:
        return json.dumps({"version": PROTOCOL_VERSION} | self.model_dump()).encode()

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        try:
            fields = dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"the first message is not a {cls.__name__}") from None
        if (version := fields.pop("version", None)) != PROTOCOL_VERSION:
            raise InputError(
                f"protocol versions differ: {version!r:.20} was sent, and {PROTOCOL_VERSION} is "
                "expected; install the same release of fednpg on both sides"
            )
        return validated(cls, fields)


class Limits(BaseModel, frozen=True):
    """Those of a site's conditions that the server is told."""

    min_steps: int = Field(64, ge=2, le=MAX_STEPS)  # the smallest batch that it reports on
    min_sites: int = Field(MIN_SITES, ge=1, le=MAX_AGENTS)  # the smallest sum that it adds to
    max_epsilon: float | None = Field(None, gt=0, allow_inf_nan=False)
    # The most sites of a sum, itself included, on whose noise it relies. None is all but one.
    honest: int | None = Field(None, ge=1, le=MAX_AGENTS)
    demos: bool = False  # whether it brings logs


class Hello(Greeting, Limits, frozen=True, extra="forbid"):
    spaces: dict[str, Any]
    discount: float = Field(ge=0, le=1)  # the γ that suits the site's time limit
    # Random, and the same each time that one process dials. It lets that process replace its own
    # broken connection, while a second process with the same certificate is refused.
    process: str = Field(max_length=64)
    seeded: bool = False  # it then keeps lockstep, so that it can be repeated


class Welcome(Greeting, frozen=True):
    run: str = Field(pattern=r"^[\w-]{1,64}$")  # its id, which a resume keeps
    agent: int = Field(ge=0)
    learning: Learning
    size: int  # d
    least: int = Field(ge=1)  # the fewest sites that the server would put in a sum

    def digest(self) -> bytes:
        """Of what every site must be told alike, as a site reads it."""
        told = self.unpack(self.pack()).model_dump(exclude={"agent", "least"})
        return hashlib.sha256(json.dumps(told, sort_keys=True).encode()).digest()


def largest_reply(spec: Spec) -> int:
    """An upper bound, in bytes."""
    aggregation, first = Aggregation(spec.learning), spec.states.initial
    units = Units.layout(spec, AgentCounts(1, 1, 1, 1, 0, np.empty(0)))
    counts = AgentCounts.layout(spec)
    asked = counts, units, Report.layout(spec, first), spec.method.largest_uplink()
    riding = [it.uplink for it in spec.critic.steps(1)] if spec.critic else []
    size = sum(max(map(aggregation.size, [*it, spec.vector])) for it in (asked, riding))
    size = max(size, aggregation.size(exact(spec.network.size, unlike=False)))
    return max(size, MAX_KEY_BYTES * aggregation.hides) + _ENVELOPE_BYTES


def largest_request(spec: Spec) -> int:
    """An upper bound, in bytes. A catch-up's updates are within a snapshot's size."""
    keys = (MAX_KEY_BYTES + 16) * spec.learning.agents * bool(spec.learning.secure)
    return max(2 * spec.states.snapshot_size + largest_reply(spec), keys) + _ENVELOPE_BYTES


def ready(level: int) -> bytes:
    return messages.pack(messages.stamp(0, messages.POST), messages.Ready(int(level)))


def frames(message: bytes) -> Iterator[bytes]:
    """Each frame starts with a byte that says whether more follow."""
    for start in range(0, len(message) or 1, FRAME_BYTES):
        end = start + FRAME_BYTES
        yield bytes([end < len(message)]) + message[start:end]


class Assembler:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._parts: list[bytes] = []

    def add(self, frame: bytes) -> bytes | None:
        """The message that this frame ends, if it ends one."""
        if not frame or (frame[0] and len(frame) != FRAME_BYTES + 1):
            raise InputError("a frame is malformed")
        if len(self._parts) * FRAME_BYTES + len(frame) - 1 > self.limit:
            raise InputError(f"a message is larger than the limit of {self.limit:,} bytes")
        self._parts.append(frame[1:])
        if frame[0]:
            return None
        message, self._parts = b"".join(self._parts), []
        return message


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16 or "/" in host:
        raise InputError(f"an address is HOST:PORT, with a port from 1 to 65535, not {address!r}")
    return host.strip("[]"), int(port)
