"""What each agent is known to hold, and the cheapest message that brings it up to date."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import msgpack
import numpy as np

from fednpg.algorithms.base import Shared
from fednpg.arrays import Saved
from fednpg.federation.messages import DIGEST_BYTES, Begin, Resync, Update
from fednpg.federation.rules import Rules

MAX_UPDATES = 64  # replaying more would keep an agent from its deadline
_NEW, _UNKNOWN = 0, -1


class CatchUp:
    def __init__(self, rules: Rules, from_seed: bool) -> None:
        """`from_seed` is whether agents can compute the first shared state themselves."""
        self._rules = rules
        # The last iteration that each agent completed. It holds what it heard in that one.
        self._last = np.full(rules.learning.agents, _NEW if from_seed else _UNKNOWN)
        self._log: deque[Update] = deque(maxlen=MAX_UPDATES)

    def requests(
        self, shared: Shared[Any], agents: Sequence[int], roll: bytes
    ) -> dict[int, Begin | Resync]:
        """Agents that hold the same get the same object, which is then serialised once."""
        lasts = self._last[list(agents)].tolist()
        by_last = {last: self._request(shared, last, roll) for last in set(lasts)}
        return {agent: by_last[last] for agent, last in zip(agents, lasts, strict=True)}

    def active(self) -> set[int]:
        """The agents that have taken part, and have not been lost since."""
        return set(np.flatnonzero(self._last > _NEW).tolist())

    def forget(self, agents: Iterable[int]) -> None:
        self._last[list(agents)] = _UNKNOWN

    def record(self, iteration: int, update: Update, completed: Iterable[int]) -> None:
        self._last[list(completed)] = iteration
        self._log.append(update)
        # Keep no more than a snapshot's worth. A returning agent has heard the oldest.
        while _size(islice(self._log, 1, None)) > self._rules.snapshot_size:
            self._log.popleft()

    def save(self) -> Saved:
        log = np.frombuffer(msgpack.packb(list(self._log)), np.uint8)
        return {"last": self._last.copy(), "log": log}

    def restore(self, saved: Saved) -> None:
        self._last = np.array(saved["last"])
        log = msgpack.unpackb(saved["log"].tobytes(), use_list=False)
        self._log.extend(Update(*fields) for fields in log)

    def _request(self, shared: Shared[Any], last: int, roll: bytes) -> Begin | Resync:
        missed = shared.iteration - max(last, 1)
        if last == _UNKNOWN or missed > len(self._log):
            known = None if last == _UNKNOWN else last
            return Resync(shared.snapshot(), known, roll)
        updates = list(self._log)[len(self._log) - missed :]
        if last != _NEW:
            updates[0] = updates[0]._replace(heard=None)
        return Begin(tuple(updates), shared.digest[:DIGEST_BYTES], roll)


def _size(updates: Iterable[Update]) -> int:
    return sum(
        len(part) for it in updates for part in (it.normaliser, it.ending, *(it.heard or ()))
    )
