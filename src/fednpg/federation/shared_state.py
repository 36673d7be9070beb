"""The shared state as a replicated state machine.

θ is never sent in the normal course. Everyone starts from the seed and applies the same updates,
in arithmetic that is the same on every CPU.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.codec import Codec
from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import AnyMethod, Shared, SharedState
from fednpg.arrays import Array, Saved
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.federation.messages import Update
from fednpg.learning import moments
from fednpg.learning.shared_critic import STEPS, CriticState, Fit, SharedCritic
from fednpg.models.mlp import MLP
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

WIDE_LOG_STD = -1.3
_BROADCAST, _CRITIC = 0, 2  # for the codec's keys


class Received(NamedTuple):
    """A broadcast as everyone decodes it."""

    message: object
    parameters: Array  # before the step
    direction: Array
    carried: object  # the algorithm's next

    def stepped(self, size: float) -> Array:
        """Line 13 of the paper, in float32."""
        return self.parameters + np.float32(size) * self.direction


class StateMachine:
    def __init__(
        self,
        learning: Learning,
        network: PolicyNetwork,
        method: AnyMethod,
        critic: SharedCritic | None,
        codec: Codec,
    ) -> None:
        self._method, self._critic, self._codec = method, critic, codec
        self._network = network
        self._keeps_outputs = learning.keep_outputs and method.can_keep_outputs
        self.fit_steps = STEPS if critic else 0
        parameters = network.flatten(network.init(Stream.POLICY.generator(learning.seed)))
        assert learning.log_std is not None  # a run chooses it before it starts
        network.log_std(parameters)[:] = learning.log_std
        network.model.check(network.unflatten(parameters).weights)
        normaliser = Normaliser.initial(network.features.width, will_move=learning.normalise)
        first_critic = critic.initial if critic else Nothing()
        self.initial: SharedState = Shared(1, parameters, normaliser, first_critic, method.carried)
        # A worker's agents then do this work, and hold its results, once between them.
        self.advance = lru_cache(maxsize=4)(self._advance)
        self.received = lru_cache(maxsize=2)(self._received)
        self.fit = lru_cache(maxsize=self.fit_steps + 1)(self._fit)

    def _advance(self, shared: SharedState, update: Update) -> SharedState:
        after = replace(
            shared, iteration=shared.iteration + 1, restarts=shared.restarts + update.restart
        )
        if update.heard:
            broadcast = self.received(shared, update.heard[0])
            after = replace(after, carried=broadcast.carried)
            if update.size:
                after = replace(after, parameters=broadcast.stepped(update.size))
            if update.ending:
                after = replace(
                    after, critic=self.fit(shared, (*update.heard[1:], update.ending)).state
                )
        if update.normaliser:
            target = moments.decode(update.normaliser, shared.normaliser)
            after = self._renormalised(after, shared.normaliser.moved_to(*target))
        return after

    def _renormalised(self, shared: SharedState, new: Normaliser) -> SharedState:
        """Each MLP keeps its outputs, but for a policy that still explores widely.

        Such a policy learns faster if a move of the normaliser changes its outputs.
        """
        parameters, critic, old = shared.parameters, shared.critic, shared.normaliser
        network = self._network
        wide = network.draws and network.log_std(parameters).mean(dtype=float) > WIDE_LOG_STD
        if isinstance(network.model, MLP) and self._keeps_outputs and not wide:
            parameters = old.carried_to(new, network.model, parameters)
        if self._critic and isinstance(critic, CriticState) and not network.features.pixels:
            carried = old.carried_to(new, self._critic.mlp, critic.parameters)
            critic = critic._replace(parameters=carried)
        return replace(shared, parameters=parameters, normaliser=new, critic=critic)

    # The messages that an update is made of.

    def broadcast(self, shared: SharedState, message: object) -> bytes:
        """Empty if agents would refuse it, as too large or not finite."""
        layout = self._method.downlink(shared.iteration)
        payload = self._codec.encode(message, layout, (shared.iteration, _BROADCAST))
        try:
            self.received(shared, payload)
        except InputError:
            return b""
        return payload

    def _received(self, shared: SharedState, payload: bytes) -> Received:
        layout = self._method.downlink(shared.iteration)
        message = self._codec.decode(payload, layout, (shared.iteration, _BROADCAST))
        return Received(message, shared.parameters, *self._method.direction(shared, message))

    def fit_message(self, shared: SharedState, step: int, message: object) -> bytes:
        assert self._critic is not None
        layout = self._critic.steps(shared.iteration)[step].downlink
        return self._codec.encode(message, layout, (shared.iteration, _CRITIC, step))

    def _fit(self, shared: SharedState, heard: tuple[bytes, ...]) -> Fit:
        """The critic's fit after these messages."""
        critic, state = self._critic, shared.critic
        if not (critic and isinstance(state, CriticState)) or len(heard) > self.fit_steps:
            raise InputError("a message is for a step that the critic's fit does not have")
        if not heard:
            return Fit(critic, state, shared.iteration)
        at = len(heard) - 1
        step = critic.steps(shared.iteration)[at]
        message = self._codec.decode(heard[at], step.downlink, (shared.iteration, _CRITIC, at))
        return step.apply(self.fit(shared, heard[:at]), message)

    # The state whole.

    @cached_property
    def snapshot_size(self) -> int:
        return len(self.initial.snapshot())

    def from_snapshot(self, snapshot: bytes) -> SharedState:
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

    def from_saved(self, saved: Saved) -> SharedState:
        return Shared(**trees.restored(self.initial.blocks(), saved))  # type: ignore[arg-type]
