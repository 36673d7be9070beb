"""The rules that the server and the agents both follow, so that their shared state stays equal.

θ is never sent in the normal course. Everyone starts from the seed and applies the same updates.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Aggregation
from fednpg.aggregation.layout import NOTHING, Layout, Nothing, Slot, joined
from fednpg.aggregation.payload import Payloads
from fednpg.aggregation.plain import Plain
from fednpg.algorithms.base import Shared
from fednpg.algorithms.catalogue import build
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour
from fednpg.combinations import check_combination
from fednpg.config import MAX_STEPS, Learning
from fednpg.errors import InputError, require
from fednpg.federation import moments
from fednpg.federation.messages import MAX_CARD_BYTES, Update
from fednpg.federation.terms import SIZES, Episodes, Reply, Summary
from fednpg.learning.shared_critic import CriticState, Fit, SharedCritic
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces
from fednpg.streams import Stream

T = TypeVar("T")

MAX_SAMPLE_NUMBERS = 250_000_000  # steps × the network's total width, in one agent's batch
MAX_TOTAL_PARAMETERS = 2 * 10**9  # agents × d
_ENVELOPE_BYTES = 1024
_BROADCAST, _QUESTION, _CRITIC = range(3)  # the server's messages, for the codec's keys


class Rules:
    def __init__(self, learning: Learning, spaces: Spaces) -> None:
        check_combination(learning)
        self.learning, self.spaces = learning, spaces
        self.network = network = PolicyNetwork.build(spaces, learning)
        self._most_steps = _checked_size(learning, network, spaces)
        self.algorithm = build(learning, network)
        self.critic = (
            SharedCritic(spaces.features, learning) if learning.critic == "shared" else None
        )
        self.stages = self.critic.stages if self.critic else []
        self._payloads = Payloads(learning.bits, learning.seed)
        self.aggregation: Aggregation = Plain(self._payloads)
        if learning.secure:
            masked = require("fednpg.aggregation.masked", "sites")
            self.aggregation = masked.Masked(learning.bits, learning.seed, learning.agents)
        self.vector: Layout[Array] = Layout(np.asarray, (Slot(network.size),))
        parameters = network.flatten(network.init(Stream.POLICY.generator(learning.seed)))
        assert learning.log_std is not None  # a run settles it before it starts
        network.log_std(parameters)[:] = learning.log_std
        network.model.check(network.unflatten(parameters).weights)
        self.initial: Shared[Any] = Shared(
            1,
            parameters,
            Normaliser.initial(network.features.width, will_move=learning.normalise),
            self.critic.initial if self.critic else Nothing(),
            self.algorithm.carried,
        )
        # A worker's agents share these rules, so they do this work, and hold its results, once.
        self.received = lru_cache(maxsize=2)(self._received)
        self.advance = lru_cache(maxsize=4)(self._advance)
        self.fit = lru_cache(maxsize=len(self.stages) + 1)(self._fit)

    # What agents send.

    def most_steps(self, agent: int) -> int:
        """In a batch."""
        return self._most_steps if self.learning.episodes else self.learning.steps_of(agent)

    def summary(self, iteration: int) -> Layout[Summary]:
        learning = self.learning
        due = learning.normalise and moments.due(iteration)
        return joined(
            Summary,
            Episodes.layout(len(learning.measured), whole=bool(learning.episodes)),
            SIZES if learning.standardise else NOTHING,
            moments.layout(self.network.features.width, iteration) if due else NOTHING,
        )

    def reply(self, asked: Layout[T], stage: int | None) -> Layout[Reply[T]]:
        return joined(Reply, asked, NOTHING if stage is None else self.stages[stage].uplink)

    def largest_reply(self) -> int:
        """An upper bound, in bytes."""
        size = self.aggregation.size
        asked = max(map(size, (self.summary(1), self.algorithm.largest_uplink(), self.vector)))
        term = asked + max((size(it.uplink) for it in self.stages), default=0)
        return max(term, MAX_CARD_BYTES * self.aggregation.hides) + _ENVELOPE_BYTES

    # What the server sends.

    def largest_request(self) -> int:
        """An upper bound, in bytes. A catch-up's updates are within a snapshot's size."""
        cards = (MAX_CARD_BYTES + 16) * self.learning.agents * self.aggregation.hides
        return max(2 * self.snapshot_size + self.largest_reply(), cards) + _ENVELOPE_BYTES

    def broadcast(self, shared: Shared[Any], message: object) -> bytes:
        layout = self.algorithm.downlink(shared.iteration)
        return self._payloads.encode(message, layout, (shared.iteration, _BROADCAST))

    def _received(self, shared: Shared[Any], payload: bytes) -> tuple[object, Array, object]:
        """A broadcast decoded, its direction, and the next carried state."""
        layout = self.algorithm.downlink(shared.iteration)
        broadcast = self._payloads.decode(payload, layout, (shared.iteration, _BROADCAST))
        return broadcast, *self.algorithm.direction(shared, broadcast)

    def question(self, vector: Array, iteration: int, exchange: int) -> bytes:
        return self._payloads.encode(vector, self.vector, (iteration, _QUESTION, exchange))

    def asked(self, payload: bytes, iteration: int, exchange: int) -> Array:
        return self._payloads.decode(payload, self.vector, (iteration, _QUESTION, exchange))

    def fit_message(self, shared: Shared[Any], heard: tuple[bytes, ...], mean: object) -> bytes:
        """The next message of the critic's fit, from the mean of the terms for that stage."""
        stage, key = self.stages[len(heard)], (shared.iteration, _CRITIC, len(heard))
        message = stage.decide(self.fit(shared, heard), mean)
        return self._payloads.encode(message, stage.downlink, key)

    def _fit(self, shared: Shared[Any], heard: tuple[bytes, ...]) -> Fit:
        """The critic's fit after these messages."""
        if not (self.critic and isinstance(shared.critic, CriticState)) or len(heard) > len(
            self.stages
        ):
            raise InputError("a message is for a stage that the critic does not have")
        if not heard:
            return self.critic.start(shared.critic)
        at = len(heard) - 1
        key = shared.iteration, _CRITIC, at
        message = self._payloads.decode(heard[at], self.stages[at].downlink, key)
        return self.stages[at].hear(self.fit(shared, heard[:at]), message)

    # The shared state.

    def stepped(self, shared: Shared[Any], broadcast: bytes, size: float) -> Array:
        """Line 13, in float32 arithmetic that is the same on every CPU."""
        _, direction, _ = self.received(shared, broadcast)
        return shared.parameters + np.float32(size) * direction

    def _advance(self, shared: Shared[Any], update: Update) -> Shared[Any]:
        moved: dict[str, Any] = {"restarts": shared.restarts + update.restart}
        if update.heard:
            broadcast, fitting = update.heard[0], update.heard[1:]
            _, _, moved["carried"] = self.received(shared, broadcast)
            if update.size:
                moved["parameters"] = self.stepped(shared, broadcast, update.size)
            if update.ending:
                moved["critic"] = self.fit(shared, (*fitting, update.ending)).state
        if update.normaliser:
            target = moments.decode(update.normaliser, shared.normaliser)
            moved["normaliser"] = shared.normaliser.moved_to(*target)
        return replace(shared, iteration=shared.iteration + 1, **moved)

    @cached_property
    def snapshot_size(self) -> int:
        return len(self.initial.snapshot())

    def from_snapshot(self, snapshot: bytes) -> Shared[Any]:
        if len(snapshot) != self.snapshot_size:
            raise InputError(
                f"a snapshot has {len(snapshot):,} bytes instead of {self.snapshot_size:,}"
            )
        arrays, offset, blocks = [], 0, self.initial.blocks()
        for like in map(np.asarray, trees.leaves(blocks)):
            flat = np.frombuffer(snapshot, like.dtype, like.size, offset)
            arrays.append(flat.reshape(like.shape).copy())
            offset += like.nbytes
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("a snapshot holds NaN or infinity")
        return Shared(**trees.rebuilt(blocks, arrays))  # type: ignore[arg-type]

    def behaviour(self, shared: Shared[Any]) -> Behaviour:
        return Behaviour(self.network, shared.parameters, shared.normaliser)

    def policy(self, shared: Shared[Any], samples: float) -> Policy:
        """`samples` is how many observations the normaliser stands for."""
        parts = shared.parameters, shared.normaliser, samples, shared.iteration - 1
        return Policy(self.spaces, self.network, *parts)

    def from_saved(self, saved: Saved) -> Shared[Any]:
        return Shared(**trees.restored(self.initial.blocks(), saved))  # type: ignore[arg-type]


def _checked_size(learning: Learning, network: PolicyNetwork, spaces: Spaces) -> int:
    """Before any weight is made. It gives the most steps that a batch may have."""
    if learning.agents * network.size > MAX_TOTAL_PARAMETERS:
        raise InputError(
            f"{learning.agents:,} agents with d = {network.size:,} pass the limit of "
            f"{MAX_TOTAL_PARAMETERS:,} for agents × d"
        )
    breadth = max(network.breadth, spaces.features + sum(learning.critic_hidden) + 1)
    most, asked = MAX_SAMPLE_NUMBERS // breadth, learning.episodes or max(learning.steps)
    if asked > most:
        raise InputError(
            f"{asked:,} steps through layers that hold {breadth:,} numbers pass the "
            f"limit of {MAX_SAMPLE_NUMBERS:,} numbers in a batch"
        )
    return min(most, MAX_STEPS)
