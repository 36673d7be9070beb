"""Sites at their own pace: the server posts its policy, and begins once enough have sampled.

Every site that has ever filled a batch takes part, with its latest steps, however old they are.
The iteration begins a moment after half of them have a whole new batch. Until then the server
waits with no deadline, since the timeout is only for replies.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence

from fednpg.federation.cohort import Status, TooFewAgents, Transport

# The server waits for this further share of the time that the sampling has taken, so that sites of
# one speed all finish.
GRACE = 0.1

log = logging.getLogger(__name__)


class Pacer:
    """What decides when an iteration begins, and with which of the sites."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self._transport = transport
        self._timeout = timeout
        # An iteration waits for these sites. The first waits for all, which None stands for,
        # since a site that entered the sums later would show in their change.
        self._expected: set[int] | None = None

    def wait_for_batches(
        self,
        drawn: Sequence[int],
        needed: int,
        post: Callable[[list[int]], None],
        forget: Callable[[list[int]], None],
    ) -> list[int]:
        """Post the policy to the `drawn` sites, wait for their steps, and give those with a batch.

        A site that keeps lockstep has no status, and always takes part. `post` sends the policy to
        some sites, and `forget` has the server drop what it assumed of some sites' state. If fewer
        than `needed` have a batch in the end, this raises `TooFewAgents`.
        """
        statuses = self._poll(drawn, needed, post, forget)
        ready = _with_a_batch(drawn, statuses)
        if len(ready) < needed:
            raise TooFewAgents({})
        not_drawn = (self._expected or set()).difference(drawn)
        self._expected = not_drawn.union(ready)
        return ready

    def _poll(
        self,
        drawn: Sequence[int],
        needed: int,
        post: Callable[[list[int]], None],
        forget: Callable[[list[int]], None],
    ) -> dict[int, Status]:
        """Give the sites' statuses once the iteration can begin, or too few sites are left."""
        began = time.monotonic()
        expected = set(drawn) if self._expected is None else self._expected
        posted: set[int] = set()
        resynced: set[int] = set()
        end_of_grace = math.inf
        explained = False

        statuses = self._statuses(drawn)
        while statuses:
            # Each site gets the policy once. One that is out of sync then gets the state whole,
            # but also only once.
            out_of_sync = _having(statuses, Status.OUT_OF_SYNC) - resynced
            unposted = _having(statuses, Status.EMPTY, Status.STALE, Status.FRESH) - posted
            forget(sorted(out_of_sync))
            post(sorted(out_of_sync | unposted))
            posted |= out_of_sync | unposted
            resynced |= out_of_sync

            # A site is missing if it has gone, or has not acknowledged its post in time.
            statuses = self._statuses(drawn)
            waited = time.monotonic() - began
            is_late = waited > self._timeout
            missing = _having(statuses, Status.GONE)
            if is_late:
                missing |= _having(statuses, Status.BUSY)
            if len(drawn) - len(missing) < needed:
                break
            if is_late and not explained:
                explained = True
                sampling = sorted(_having(statuses, Status.EMPTY, Status.STALE))
                log.info("waiting for the steps of agents %s", ", ".join(map(str, sampling)))

            # The grace begins once every expected site has a batch, and half the batches are new.
            unready = _having(statuses, Status.EMPTY, Status.BUSY) - missing
            unready |= _having(statuses, Status.OUT_OF_SYNC) - resynced
            fresh = _having(statuses, Status.FRESH)
            stale = _having(statuses, Status.STALE)
            too_few = len(_with_a_batch(drawn, statuses)) < needed
            if unready & expected or too_few or len(fresh) < len(stale):
                continue
            end_of_grace = min(end_of_grace, waited * (1 + GRACE))
            if not stale or waited >= end_of_grace:
                break
        return statuses

    def _statuses(self, drawn: Sequence[int]) -> dict[int, Status]:
        statuses = self._transport.statuses()
        return {agent: statuses[agent] for agent in drawn if agent in statuses}


def _having(statuses: dict[int, Status], *wanted: Status) -> set[int]:
    return {agent for agent, status in statuses.items() if status in wanted}


def _with_a_batch(drawn: Sequence[int], statuses: dict[int, Status]) -> list[int]:
    """List the sites that can fill a batch. One with no status samples when it is asked."""
    return [agent for agent in drawn if statuses.get(agent, Status.FRESH) >= Status.STALE]
