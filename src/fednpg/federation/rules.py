"""The rules that the server and the agents both follow, so that their shared state stays equal.

θ is never sent in the normal course. Everyone starts from the seed and applies the same updates.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fednpg import algorithms
from fednpg.aggregation import codec
from fednpg.algorithms.base import Layout, Shared, Vector
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.federation import moments
from fednpg.federation.messages import Update
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser
from fednpg.policy.spaces import Spaces
from fednpg.streams import Stream

MAX_MAGNITUDE = 1e12  # of any entry of a vector
MAX_SAMPLE_NUMBERS = 250_000_000  # steps × the network's total width, in one agent's batch
_ENVELOPE_BYTES = 1024


class Rules:
    def __init__(self, learning: Learning, spaces: Spaces) -> None:
        self.learning, self.spaces = learning, spaces
        self.network = PolicyNetwork.build(spaces, learning)
        widths = self.network.mlp("training").widths
        if max(learning.steps) * sum(widths) > MAX_SAMPLE_NUMBERS:
            raise InputError(
                f"{max(learning.steps):,} steps through layers {widths} pass the "
                f"limit of {MAX_SAMPLE_NUMBERS:,} numbers in a batch"
            )
        self.algorithm = algorithms.build(learning, self.network)
        self.vector = Layout(Vector, (self.network.size,))
        parameters = self.network.flatten(self.network.init(Stream.POLICY.generator(learning.seed)))
        self.network.log_std(parameters)[:] = learning.log_std
        normaliser = Normaliser.initial(spaces.features, will_move=learning.normalise)
        self.initial = Shared(1, parameters, normaliser, self.algorithm.initial_carried())
        # A worker's agents share these rules, so they do this work, and hold its results, once.
        self.received = lru_cache(maxsize=2)(self._received)
        self.advance = lru_cache(maxsize=4)(self._advance)

    def encode(self, message: Any, *key: int) -> bytes:
        """An algorithm's message as a payload. `key` picks the codec's rotations."""
        random = Stream.CODEC.generator(self.learning.seed, *key)
        return b"".join(codec.encode(field, self.learning.bits, random) for field in message)

    def decode(self, payload: bytes, layout: Layout, *key: int) -> Any:
        if len(payload) != self.payload_size(layout):
            raise InputError(
                f"a payload has {len(payload):,} bytes instead of {self.payload_size(layout):,}"
            )
        bits, random = self.learning.bits, Stream.CODEC.generator(self.learning.seed, *key)
        fields, rest = [], memoryview(payload)
        for length in layout.lengths:
            size = codec.payload_size(length, bits)
            fields.append(codec.decode(rest[:size], length, bits, random))
            rest = rest[size:]
        if not all(np.abs(field).max(initial=0) <= MAX_MAGNITUDE for field in fields):
            raise InputError(f"a payload holds NaN, infinity or a number above {MAX_MAGNITUDE:.0e}")
        return layout.kind(*fields)

    def payload_size(self, layout: Layout) -> int:
        return sum(codec.payload_size(length, self.learning.bits) for length in layout.lengths)

    def largest_reply(self) -> int:
        """An upper bound, in bytes. Iteration 2 has every algorithm's largest uplink."""
        payload = max(self.payload_size(self.algorithm.uplink(2)), self.payload_size(self.vector))
        return payload + 16 * self.spaces.features + _ENVELOPE_BYTES

    def largest_request(self) -> int:
        """An upper bound, in bytes. A catch-up's updates are within a snapshot's size."""
        return 2 * self.snapshot_size() + self.largest_reply() + _ENVELOPE_BYTES

    def moments_due(self, iteration: int) -> bool:
        return self.learning.normalise and moments.due(iteration)

    def _received(self, shared: Shared, payload: bytes) -> tuple[Any, Array, Any]:
        """A broadcast decoded, its direction, and the next carried state."""
        broadcast = self.decode(
            payload, self.algorithm.downlink(shared.iteration), shared.iteration
        )
        return broadcast, *self.algorithm.direction(shared, broadcast)

    def stepped(self, shared: Shared, broadcast: bytes, size: float) -> Array:
        """Line 13, in float32 arithmetic that is the same on every CPU."""
        _, direction, _ = self.received(shared, broadcast)
        return shared.parameters + np.float32(size) * direction

    def _advance(self, shared: Shared, update: Update) -> Shared:
        parameters, normaliser, carried = shared.parameters, shared.normaliser, shared.carried
        if update.broadcast:
            _, _, carried = self.received(shared, update.broadcast)
            if update.size:
                parameters = self.stepped(shared, update.broadcast, update.size)
        if update.normaliser:
            normaliser = normaliser.moved_to(*moments.decode(update.normaliser, normaliser))
        return Shared(shared.iteration + 1, parameters, normaliser, carried)

    def snapshot(self, shared: Shared) -> bytes:
        return b"".join(array.tobytes() for array in shared.arrays())

    def from_snapshot(self, iteration: int, snapshot: bytes) -> Shared:
        if len(snapshot) != self.snapshot_size():
            raise InputError(
                f"a snapshot has {len(snapshot):,} bytes instead of {self.snapshot_size():,}"
            )
        arrays, offset = [], 0
        for like in self.initial.arrays():
            arrays.append(
                np.frombuffer(snapshot, like.dtype, like.size, offset).reshape(like.shape).copy()
            )
            offset += like.nbytes
        if not all(np.isfinite(array).all() for array in arrays):
            raise InputError("a snapshot holds NaN or infinity")
        parameters, mean, scale, clip, *carried = arrays
        return Shared(
            iteration,
            parameters,
            Normaliser(mean, scale, clip),
            type(self.initial.carried)(*carried),
        )

    def snapshot_size(self) -> int:
        return sum(array.nbytes for array in self.initial.arrays())
