"""How each agent's replica of the shared state is kept in step with the server's.

An agent that is behind replays the updates that it missed. If those would be larger than the state
itself, or if the server does not know what the agent holds, the agent gets the state whole.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import msgpack
import numpy as np

from fednpg import trees
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Saved
from fednpg.federation.messages import DIGEST_BYTES, Begin, Position, Resync, Update
from fednpg.federation.shared_state import StateMachine

MAX_UPDATES = 64  # Replaying more would keep an agent from its deadline.

# These stand in place of the last iteration that an agent completed. Checkpoints hold them.
_NEW = 0  # The agent has completed none, and holds the state that the seed gives.
_UNKNOWN = -1  # The server does not know what the agent holds.


class CatchUp:
    """What each agent is known to hold, and the cheapest request that brings it up to date."""

    def __init__(self, states: StateMachine, agents: int, from_seed: bool) -> None:
        """`from_seed` says whether agents can compute the first shared state themselves."""
        self._states = states
        # An agent holds the messages of the last iteration that it completed.
        self._last_completed = np.full(agents, _NEW if from_seed else _UNKNOWN)
        # An agent that has had a post since then holds the shared state of this iteration.
        self._posted: dict[int, int] = {}
        self._log: deque[Update] = deque(maxlen=MAX_UPDATES)  # The latest update is the last.

    def requests(
        self, shared: SharedState, agents: Sequence[int], participants: bytes | None
    ) -> dict[int, Begin | Resync]:
        """Give each agent the request that brings it to `shared`, with these `participants`.

        Agents that hold the same get the same object, which is then serialised once.
        """
        positions = {agent: self._position(agent) for agent in agents}
        by_position = {
            position: self._request(shared, position, participants)
            for position in set(positions.values())
        }
        return {agent: by_position[position] for agent, position in positions.items()}

    def posts(self, shared: SharedState, agents: Sequence[int]) -> dict[int, Begin | Resync]:
        """Give requests that only bring agents up to date, and assume that they will arrive."""
        requests = self.requests(shared, agents, participants=None)
        self._posted |= dict.fromkeys(agents, shared.iteration)
        return requests

    def active(self) -> set[int]:
        """Give the agents that have completed an iteration, and have not been lost since."""
        return set(np.flatnonzero(self._last_completed > _NEW).tolist())

    def forget(self, agents: Sequence[int]) -> None:
        """Assume nothing of what these agents hold, so that each next gets the state whole."""
        self._set_last_completed(agents, _UNKNOWN)

    def record(self, iteration: int, update: Update, completed: Sequence[int]) -> None:
        """Keep an iteration's update, and note which agents completed that iteration."""
        self._set_last_completed(completed, iteration)
        self._log.append(update)
        # The log keeps no more than a snapshot's worth. The oldest update does not count, since
        # an agent that needs it took part in its iteration, and holds its messages.
        while _size(islice(self._log, 1, None)) > self._states.snapshot_size:
            self._log.popleft()

    def save(self) -> Saved:
        """Give the part of a checkpoint that says what each agent holds."""
        log = np.frombuffer(msgpack.packb(list(self._log)), np.uint8)
        return {"last": self._last_completed.copy(), "log": log}

    def restore(self, saved: Saved) -> None:
        """Take up what `save` gave."""
        self._last_completed = np.array(saved["last"])
        log = msgpack.unpackb(saved["log"].tobytes(), use_list=False)
        self._log.extend(Update(*fields) for fields in log)

    def _set_last_completed(self, agents: Sequence[int], iteration: int) -> None:
        self._last_completed[list(agents)] = iteration
        for agent in agents:
            self._posted.pop(agent, None)

    def _position(self, agent: int) -> Position | None:
        """Give how far the agent's replica has come, or None if that is unknown."""
        if agent in self._posted:
            return Position(iteration=self._posted[agent], took_part=False)
        last = int(self._last_completed[agent])
        if last == _UNKNOWN:
            return None
        if last == _NEW:
            return Position(iteration=1, took_part=False)
        return Position(iteration=last, took_part=True)

    def _request(
        self, shared: SharedState, position: Position | None, participants: bytes | None
    ) -> Begin | Resync:
        if position is None or shared.iteration - position.iteration > len(self._log):
            return Resync(snapshot=shared.snapshot(), position=position, participants=participants)
        missed = shared.iteration - position.iteration
        updates = list(self._log)[len(self._log) - missed :]
        if position.took_part:
            updates[0] = updates[0]._replace(messages=None)
        return Begin(
            updates=tuple(updates), digest=shared.digest[:DIGEST_BYTES], participants=participants
        )


def _size(updates: Iterable[Update]) -> int:
    """Count the bytes of the messages in these updates."""
    size = 0
    for update in updates:
        size += len(update.normaliser) + len(update.last_fit_message)
        size += sum(map(len, update.messages or ()))
    return size


@dataclass(frozen=True)
class Replica:
    """An agent's copy of the shared state, and the messages that it holds towards the next.

    Attributes:
        shared: The shared state.
        broadcast: The algorithm's broadcast in that state's iteration, once it has arrived.
        fit_messages: The messages of the shared critic's fit in that iteration, so far.
    """

    shared: SharedState
    broadcast: bytes = b""
    fit_messages: tuple[bytes, ...] = ()

    @property
    def position(self) -> Position:
        """How far this replica has come."""
        return Position(iteration=self.shared.iteration, took_part=bool(self.broadcast))

    def caught_up(self, states: StateMachine, request: Begin | Resync) -> SharedState | None:
        """Give the server's shared state, or None if this replica is not what it assumes."""
        if isinstance(request, Begin):
            return self._replayed(states, request)
        if request.position is None or request.position == self.position:
            return states.from_snapshot(request.snapshot)
        return None

    def _replayed(self, states: StateMachine, request: Begin) -> SharedState | None:
        updates = list(request.updates)
        assumes_took_part = bool(updates) and updates[0].messages is None
        if assumes_took_part != self.position.took_part:
            return None
        if assumes_took_part:
            # The server left out of the first update what this replica holds.
            holds_all_but_last = len(self.fit_messages) + 1 == states.fit_steps
            if updates[0].last_fit_message and not holds_all_but_last:
                return None
            updates[0] = updates[0]._replace(messages=(self.broadcast, *self.fit_messages))

        shared = self.shared
        for update in updates:
            shared = states.advance(shared, update)
        return shared if shared.digest[:DIGEST_BYTES] == request.digest else None

    def save(self) -> Saved:
        """Give the replica's part of a checkpoint."""
        messages = np.frombuffer(msgpack.packb([self.broadcast, *self.fit_messages]), np.uint8)
        return {"shared": trees.saved(self.shared.blocks()), "heard": messages}

    @classmethod
    def restored(cls, states: StateMachine, saved: Saved) -> "Replica":
        """Read what `save` gave."""
        broadcast, *fit_messages = msgpack.unpackb(saved["heard"].tobytes())
        shared = states.from_saved(saved["shared"])
        return cls(shared=shared, broadcast=broadcast, fit_messages=tuple(fit_messages))
