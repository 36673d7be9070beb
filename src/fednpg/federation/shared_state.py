"""The shared state as a replicated state machine.

The shared state is θ, the normaliser, the shared critic and whatever the algorithm carries. It is
never sent in the normal course. Everyone starts from the seed and applies the same updates, in
arithmetic that is the same on every CPU.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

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
from fednpg.learning.fitting import FederatedCritic
from fednpg.policy.action_normaliser import ActionNormaliser
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

# The codec's random draws follow a key. Each kind of the server's messages has its own part in it.
BROADCAST_KEY = 0
QUESTION_KEY = 1
CRITIC_KEY = 2


class Received(NamedTuple):
    """An algorithm's broadcast, as everyone decodes it.

    Attributes:
        message: The decoded broadcast.
        parameters: θ before the step.
        direction: The direction that the broadcast gives.
        carried: What the algorithm carries into the next iteration.
    """

    message: object
    parameters: Array
    direction: Array
    carried: object

    def stepped(self, size: float) -> Array:
        """Give θ after a step of this size. This is line 13 of the paper, in float32."""
        return self.parameters + np.float32(size) * self.direction


class StateMachine:
    """The first shared state of a run, and the rules by which messages change it.

    `advance`, `received` and `fit` are cached forms of the private methods with those names. So a
    worker's agents do this work, and hold its results, once between them.

    Attributes:
        initial: The shared state of iteration 1, as the seed gives it.
        fit_steps: How many messages a whole fit of the shared critic has, or 0 with no such critic.
    """

    def __init__(
        self,
        learning: Learning,
        network: PolicyNetwork,
        method: AnyMethod,
        critic: FederatedCritic[Any] | None,
        codec: Codec,
    ) -> None:
        self._network = network
        self._method = method
        self._critic = critic
        self._codec = codec
        self.fit_steps = len(critic.steps(1)) if critic else 0
        self.initial: SharedState = Shared(
            iteration=1,
            parameters=_initial_parameters(learning, network),
            normaliser=Normaliser.initial(network.features.width, will_move=learning.normalise),
            critic=critic.initial if critic else Nothing(),
            carried=method.carried,
            action_normaliser=ActionNormaliser.identity(network.draws),
        )
        self.advance = lru_cache(maxsize=4)(self._advance)
        self.received = lru_cache(maxsize=2)(self._received)
        self.fit = lru_cache(maxsize=self.fit_steps + 1)(self._fit)

    def _advance(self, shared: SharedState, update: Update) -> SharedState:
        """Apply an iteration's update, and give the shared state of the next iteration."""
        after = replace(
            shared, iteration=shared.iteration + 1, restarts=shared.restarts + update.restart
        )
        if update.messages:
            broadcast, *fit_messages = update.messages
            received = self.received(shared, broadcast)
            after = replace(after, carried=received.carried)
            if update.size:
                after = replace(after, parameters=received.stepped(update.size))
            if update.last_fit_message:
                fit = self.fit(shared, (*fit_messages, update.last_fit_message))
                after = replace(after, critic=fit.state)
        if update.normaliser:
            mean, std = moments.decode(update.normaliser, shared.normaliser)
            after = self.renormalised(after, shared.normaliser.moved_to(mean, std))
        return after

    def renormalised(self, shared: SharedState, new: Normaliser) -> SharedState:
        """Take a new normaliser, and have the shared critic keep its values under it."""
        critic = shared.critic
        if self._critic and not self._network.features.pixels:
            critic = self._critic.renormalised(critic, shared.normaliser, new)
        return replace(shared, normaliser=new, critic=critic)

    # The messages that an update is made of.

    def broadcast(self, shared: SharedState, message: object) -> bytes:
        """Encode the algorithm's broadcast.

        The result is empty if agents would refuse it, as too large or not finite.
        """
        layout = self._method.downlink(shared.iteration)
        payload = self._codec.encode(message, layout, (shared.iteration, BROADCAST_KEY))
        try:
            self.received(shared, payload)
        except InputError:
            return b""
        return payload

    def _received(self, shared: SharedState, payload: bytes) -> Received:
        """Decode the algorithm's broadcast, and find the direction that it gives."""
        layout = self._method.downlink(shared.iteration)
        message = self._codec.decode(payload, layout, (shared.iteration, BROADCAST_KEY))
        direction, carried = self._method.direction(shared, message)
        return Received(
            message=message, parameters=shared.parameters, direction=direction, carried=carried
        )

    def fit_message(self, shared: SharedState, step: int, message: object) -> bytes:
        """Encode the server's message for this step of the shared critic's fit."""
        assert self._critic is not None
        layout = self._critic.steps(shared.iteration)[step].downlink
        return self._codec.encode(message, layout, (shared.iteration, CRITIC_KEY, step))

    def _fit(self, shared: SharedState, fit_messages: tuple[bytes, ...]) -> Any:
        """Give the shared critic's fit as it stands after these messages."""
        critic = self._critic
        if not critic or len(fit_messages) > self.fit_steps:
            raise InputError("a message is for a step that the critic's fit does not have")
        if not fit_messages:
            return critic.begin_fit(shared.critic, shared.iteration)
        earlier = fit_messages[:-1]
        step = critic.steps(shared.iteration)[len(earlier)]
        key = shared.iteration, CRITIC_KEY, len(earlier)
        message = self._codec.decode(fit_messages[-1], step.downlink, key)
        return step.apply(self.fit(shared, earlier), message)

    # The state whole.

    @cached_property
    def snapshot_size(self) -> int:
        """How many bytes a snapshot of the shared state has."""
        return len(self.initial.snapshot())

    def from_snapshot(self, snapshot: bytes) -> SharedState:
        """Read what `Shared.snapshot` gave. Raise an `InputError` if it cannot be this run's."""
        if len(snapshot) != self.snapshot_size:
            raise InputError(
                f"a snapshot has {len(snapshot):,} bytes instead of {self.snapshot_size:,}"
            )
        template = self.initial.blocks()
        arrays = []
        offset = 0
        for like in map(np.asarray, trees.leaves(template)):
            flat = np.frombuffer(snapshot, like.dtype, count=like.size, offset=offset)
            arrays.append(flat.reshape(like.shape).copy())
            offset += like.nbytes
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("a snapshot holds NaN or infinity")
        return Shared(**trees.rebuilt(template, arrays))  # type: ignore[arg-type]

    def from_saved(self, saved: Saved) -> SharedState:
        """Read a shared state from a checkpoint. One of format 3 has no action normaliser."""
        saved = {"action_normaliser": self.initial.action_normaliser._asdict()} | saved
        return Shared(**trees.restored(self.initial.blocks(), saved))  # type: ignore[arg-type]


def _initial_parameters(learning: Learning, network: PolicyNetwork) -> Array:
    """Draw the first θ from the run's seed, and check that the model accepts it."""
    parameters = network.flatten(network.init(Stream.POLICY.generator(learning.seed)))
    assert learning.log_std is not None  # A run chooses it before it starts.
    network.log_std(parameters)[:] = learning.log_std
    network.model.check(network.unflatten(parameters).weights)
    return parameters
