"""An agent's copy of the shared state, and what it has heard towards the next."""

from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from fednpg import trees
from fednpg.algorithms.base import Shared
from fednpg.arrays import Saved
from fednpg.federation.messages import DIGEST_BYTES, Begin, Resync
from fednpg.federation.rules import Rules


@dataclass(frozen=True)
class Replica:
    shared: Shared[Any]
    broadcast: bytes = b""
    fitting: tuple[bytes, ...] = ()  # the messages of the critic's fit

    def caught_up(self, rules: Rules, request: Begin | Resync) -> Shared[Any] | None:
        """The server's state, or None if this replica is not what the server assumes."""
        if isinstance(request, Resync):
            expected = request.last in (None, self.shared.iteration if self.broadcast else 0)
            return rules.from_snapshot(request.snapshot) if expected else None
        shared, updates = self.shared, list(request.updates)
        if (bool(updates) and updates[0].heard is None) != bool(self.broadcast):
            return None
        if self.broadcast:
            if updates[0].ending and len(self.fitting) + 1 != len(rules.stages):
                return None
            updates[0] = updates[0]._replace(heard=(self.broadcast, *self.fitting))
        for update in updates:
            shared = rules.advance(shared, update)
        return shared if shared.digest[:DIGEST_BYTES] == request.digest else None

    def save(self) -> Saved:
        heard = np.frombuffer(msgpack.packb([self.broadcast, *self.fitting]), np.uint8)
        return {"shared": trees.saved(self.shared.blocks()), "heard": heard}

    @classmethod
    def restored(cls, rules: Rules, saved: Saved) -> "Replica":
        broadcast, *fitting = msgpack.unpackb(saved["heard"].tobytes())
        return cls(rules.from_saved(saved["shared"]), broadcast, tuple(fitting))
