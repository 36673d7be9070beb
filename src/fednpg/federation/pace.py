"""Sites at their own pace: the server posts its policy, and begins once enough have sampled.

Every site that has ever filled a batch takes part, with its latest steps, however old they are.
The iteration begins a moment after half of them have a whole new batch. Until then the server
waits with no deadline, which is only for replies.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence

from fednpg.federation.cohort import Status, TooFewAgents, Transport

GRACE = 0.1  # of the time that the sampling has taken, so that sites of one speed all finish

log = logging.getLogger(__name__)


class Pacer:
    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport = transport
        self._timeout = timeout
        # The sites that an iteration waits for. The first waits for all, since a site that
        # entered the sums later would show in their change.
        self._expected: set[int] | None = None

    def cohort(
        self,
        drawn: Sequence[int],
        needed: int,
        post: Callable[[list[int]], None],
        lose: Callable[[list[int]], None],
    ) -> list[int]:
        """Post the policy to the `drawn` sites, wait for their steps, and give those with a batch.

        A site that keeps lockstep has no status, and always takes part. `lose` has the server
        forget what it assumed of some sites' state. It raises `TooFewAgents` below `needed`.
        """
        began = time.monotonic()
        expected = set(drawn) if self._expected is None else self._expected
        posted: set[int] = set()
        repaired: set[int] = set()
        end = math.inf
        explained = False
        statuses = self._statuses(drawn)
        while statuses:
            # A site that is out of sync is sent the state whole, but only once.
            lost = _having(statuses, Status.OUT_OF_SYNC) - repaired
            due = _having(statuses, Status.EMPTY, Status.STALE, Status.FRESH) - posted
            lose(sorted(lost))
            post(sorted(lost | due))
            posted |= lost | due
            repaired |= lost

            statuses = self._statuses(drawn)
            waited = time.monotonic() - began
            late = waited > self._timeout
            busy = _having(statuses, Status.BUSY)
            missing = _having(statuses, Status.GONE) | (busy if late else set())
            if len(drawn) - len(missing) < needed:
                break
            if late and not explained:
                explained = True
                sampling = sorted(_having(statuses, Status.EMPTY, Status.STALE))
                log.info("waiting for the steps of agents %s", ", ".join(map(str, sampling)))

            unready = _having(statuses, Status.EMPTY, Status.BUSY) - missing
            unready |= _having(statuses, Status.OUT_OF_SYNC) - repaired
            fresh = len(_having(statuses, Status.FRESH))
            stale = len(_having(statuses, Status.STALE))
            if unready & expected or len(_ready(drawn, statuses)) < needed or fresh < stale:
                continue
            end = min(end, waited * (1 + GRACE))
            if not stale or waited >= end:
                break
        ready = _ready(drawn, statuses)
        if len(ready) < needed:
            raise TooFewAgents({})
        self._expected = (self._expected or set()).difference(drawn).union(ready)
        return ready

    def _statuses(self, drawn: Sequence[int]) -> dict[int, Status]:
        statuses = self._transport.statuses()
        return {agent: statuses[agent] for agent in drawn if agent in statuses}


def _having(statuses: dict[int, Status], *wanted: Status) -> set[int]:
    return {agent for agent, status in statuses.items() if status in wanted}


def _ready(drawn: Sequence[int], statuses: dict[int, Status]) -> list[int]:
    return [agent for agent in drawn if statuses.get(agent, Status.FRESH) >= Status.STALE]
