"""What a site's stream carries: a `Hello` up, a `Welcome` down, and then requests and replies.

Every message is cut into frames, and gRPC's own limit on size holds for one frame. Our limit holds
for the whole message. It depends on the policy, so it is not known yet when the port opens.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field

from fednpg.aggregation.pipeline import Aggregation
from fednpg.config import MAX_AGENTS, MAX_STEPS, MIN_SITES, MIN_STEPS, Learning, validated
from fednpg.errors import InputError
from fednpg.federation import messages
from fednpg.federation.cloning import exact
from fednpg.federation.messages import MAX_KEY_BYTES, PROTOCOL_VERSION
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import AgentCounts, Report, Units

SERVICE = "fednpg.Federation"
METHOD = "Join"

FRAME_BYTES = 1 << 20  # A frame holds this much of a message, after one byte of its own.
MAX_GREETING_BYTES = 8 << 20
_ENVELOPE_BYTES = 1024  # This bounds all that a message has around its payload.
_KEY_ENTRY_BYTES = 16  # This bounds all that a list of keys has around each key.

# Both the server and the sites give gRPC these options.
OPTIONS = (
    ("grpc.max_receive_message_length", FRAME_BYTES + 1),
    # With these pings, each side notices within a minute that the other has vanished.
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
    """The first message in either direction. It is JSON, and carries the protocol's version."""

    def pack(self) -> bytes:
        """Return the greeting as it is sent."""
        return json.dumps({"version": PROTOCOL_VERSION} | self.model_dump()).encode()

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read a greeting, or raise `InputError` if it is malformed or of another version."""
        try:
            fields = dict(json.loads(data))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"the first message is not a {cls.__name__}") from None
        version = fields.pop("version", None)
        if version != PROTOCOL_VERSION:
            raise InputError(
                f"protocol versions differ: {version!r:.20} was sent, and {PROTOCOL_VERSION} is "
                "expected; install the same release of fednpg on both sides"
            )
        return validated(cls, fields)


class Limits(BaseModel, frozen=True):
    """The part of a site's conditions that the server is told.

    Attributes:
        min_steps: The smallest batch that the site reports on.
        min_sites: The fewest sites in any sum that the site adds to.
        max_epsilon: The largest ε of differential privacy that the site accepts. With None, it
            accepts a run with no noise.
        honest: The most sites of a sum, itself included, on whose noise the site relies. None
            stands for all but one.
        demos: Whether the site brings demonstrations.
    """

    min_steps: int = Field(MIN_STEPS, ge=2, le=MAX_STEPS)
    min_sites: int = Field(MIN_SITES, ge=1, le=MAX_AGENTS)
    max_epsilon: float | None = Field(None, gt=0, allow_inf_nan=False)
    honest: int | None = Field(None, ge=1, le=MAX_AGENTS)
    demos: bool = False


class Hello(Greeting, Limits, frozen=True, extra="forbid"):
    """A site's first message, which has its `Limits` too.

    Attributes:
        spaces: The description of its environment's spaces.
        discount: The γ that suits its environment's time limit.
        process: A random id, which is the same each time that one process dials. It lets that
            process replace its own broken connection, while a second process with the same
            certificate is refused.
        seeded: Whether the site has a seed. It then never samples at its own pace, so that the run
            can be repeated.
    """

    spaces: dict[str, Any]
    discount: float = Field(ge=0, le=1)
    process: str = Field(max_length=64)
    seeded: bool = False


class Welcome(Greeting, frozen=True):
    """The server's first message to a site, which is its plan for the run.

    Attributes:
        run: The run's id, which a resume keeps.
        agent: Which agent the site is.
        learning: The settings that the agents need.
        size: The number of the policy's parameters, d.
        least: The fewest sites that the server would put in a sum.
    """

    run: str = Field(pattern=r"^[\w-]{1,64}$")
    agent: int = Field(ge=0)
    learning: Learning
    size: int
    least: int = Field(ge=1)

    def digest(self) -> bytes:
        """Return a digest of the part that every site must be told alike."""
        # The round trip makes the server digest the very values that a site reads.
        as_read = self.unpack(self.pack())
        common = as_read.model_dump(exclude={"agent", "least"})
        return hashlib.sha256(json.dumps(common, sort_keys=True).encode()).digest()


def largest_reply(spec: Spec) -> int:
    """Return an upper bound on the bytes of any reply that a site sends in this run."""
    aggregation = Aggregation(spec.learning)
    # With these counts, the agents are asked for every unit that they can be asked for.
    counts = AgentCounts(
        reward_varied=1,
        unit_due=1,
        unfitted=1,
        awaiting_return=0,
        with_new_episodes=np.empty(0),
    )
    round_layouts = [
        AgentCounts.layout(spec),
        Units.layout(spec, counts),
        Report.layout(spec, spec.states.initial),
        spec.method.largest_uplink(),
    ]
    critic_layouts = [step.uplink for step in spec.critic.steps(1)] if spec.critic else []
    # One reply holds a term of the round, and beside it a term of the shared critic's fit.
    round_bytes = max(map(aggregation.size, [*round_layouts, spec.vector]))
    critic_bytes = max(map(aggregation.size, [*critic_layouts, spec.vector]))

    cloning_bytes = aggregation.size(exact(spec.network.size, unlike=False))
    key_bytes = MAX_KEY_BYTES if aggregation.hides else 0
    return max(round_bytes + critic_bytes, cloning_bytes, key_bytes) + _ENVELOPE_BYTES


def largest_request(spec: Spec) -> int:
    """Return an upper bound on the bytes of any request that the server sends in this run."""
    # The updates with which a site catches up are never larger than a snapshot of the state.
    state_bytes = 2 * spec.states.snapshot_size + largest_reply(spec)
    key_bytes = 0
    if spec.learning.secure:
        key_bytes = (MAX_KEY_BYTES + _KEY_ENTRY_BYTES) * spec.learning.agents
    return max(state_bytes, key_bytes) + _ENVELOPE_BYTES


def ready(level: int) -> bytes:
    """Return the message in which a site at its own pace reports the level of its buffer."""
    return messages.pack(messages.stamp(0, messages.POST), messages.Ready(int(level)))


def frames(message: bytes) -> Iterator[bytes]:
    """Cut a message into one frame or more. Each starts with a byte that says if more follow."""
    for start in range(0, max(len(message), 1), FRAME_BYTES):
        end = start + FRAME_BYTES
        more_follow = end < len(message)
        yield bytes([more_follow]) + message[start:end]


class Assembler:
    """Joins a stream's frames into messages, and refuses one that grows beyond `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._parts: list[bytes] = []

    def add(self, frame: bytes) -> bytes | None:
        """Take the next frame, and return the message that it ends, or None if more must follow."""
        if not frame:
            raise InputError("a frame is malformed")
        more_follow = frame[0] != 0
        part = frame[1:]
        if more_follow and len(part) != FRAME_BYTES:
            raise InputError("a frame is malformed")
        if len(self._parts) * FRAME_BYTES + len(part) > self.limit:
            raise InputError(f"a message is larger than the limit of {self.limit:,} bytes")
        self._parts.append(part)
        if more_follow:
            return None
        message = b"".join(self._parts)
        self._parts = []
        return message


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of HOST:PORT, or raise `InputError` if it is not that."""
    host, _, port = address.rpartition(":")
    is_host = bool(host) and "/" not in host
    is_port = port.isdecimal() and 0 < int(port) < 2**16
    if not (is_host and is_port):
        raise InputError(f"an address is HOST:PORT, with a port from 1 to 65535, not {address!r}")
    return host.strip("[]"), int(port)
