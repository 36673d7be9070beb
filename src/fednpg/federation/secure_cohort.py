"""The server's part in secure aggregation: the key exchange, and fault isolation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from fednpg.aggregation.base import Participants
from fednpg.errors import InputError
from fednpg.federation.cohort import Cohort, Transport
from fednpg.federation.messages import MAX_KEY_BYTES, NewKey, PeerKeys

# An agent gets a strike for each attempt that it fails, until it completes an iteration.
MAX_STRIKES = 3
CORRUPT = "the secure sums that it adds to are rubbish"


class _Key(NamedTuple):
    """A signed public key. The serial numbers rise in the order in which keys arrive."""

    serial: int
    signed: bytes


class KeyExchange:
    """What passes each agent's signed public key on to the others.

    No key is saved, so after a resume every key is new.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._attempts = count()
        self._keys: dict[int, _Key] = {}
        self._last_serial = 0
        self._sent_up_to: dict[int, int] = {}  # Each agent holds the keys up to this serial number.

    def forget(self, agents: Iterable[int]) -> None:
        """Drop these agents' keys, so that each makes a new one before it next takes part."""
        for agent in agents:
            self._keys.pop(agent, None)

    def list_participants(self, cohort: Cohort) -> bytes:
        """Exchange keys in a cohort, and fix its sums to the members that then hold them all.

        Give the packed `Participants`, from which those members derive their masks.
        """
        self._collect_new_keys(cohort)
        self._send_missing_keys(cohort)
        cohort.check_members()
        members = cohort.members
        cohort.masked = members
        cohort.threshold = min(self._transport.min_sites, len(members))
        participants = Participants(
            attempt=next(self._attempts),
            threshold=cohort.threshold,
            agents=members,
            guesses=cohort.aggregation.guesses(),
        )
        return participants.pack()

    def _collect_new_keys(self, cohort: Cohort) -> None:
        keyless = [agent for agent in cohort.members if agent not in self._keys]
        for agent, signed in cohort.deliver_uncounted(dict.fromkeys(keyless, NewKey())).items():
            try:
                if len(signed) > MAX_KEY_BYTES:
                    raise InputError(f"a signed key is larger than {MAX_KEY_BYTES:,} bytes")
                self._transport.vouch(agent, signed)
            except InputError as error:
                cohort.refuse(agent, str(error))
                continue
            self._last_serial += 1
            self._keys[agent] = _Key(serial=self._last_serial, signed=signed)
            self._sent_up_to[agent] = 0

    def _send_missing_keys(self, cohort: Cohort) -> None:
        behind = {
            agent: self._sent_up_to[agent]
            for agent in cohort.members
            if self._sent_up_to[agent] < self._last_serial
        }
        # Agents that lack the same keys get the same object, which is then serialised once.
        by_serial = {serial: self._keys_after(serial) for serial in set(behind.values())}
        requests = {agent: by_serial[serial] for agent, serial in behind.items()}
        for agent in cohort.deliver_uncounted(requests):
            self._sent_up_to[agent] = self._last_serial

    def _keys_after(self, serial: int) -> PeerKeys:
        newer = [(agent, key.signed) for agent, key in self._keys.items() if key.serial > serial]
        return PeerKeys(tuple(newer))


class FaultIsolation:
    """What finds the agents that keep spoiling secure sums, which costs everyone a batch each time.

    A sum can fail in three ways:

    - An agent sends a bad message. It is expelled at `MAX_STRIKES` strikes.
    - An agent is late, or leaves. It may be a plant at work, so it is never expelled. It is
      suspended instead, for four times as long at each strike.
    - The total is corrupt, and nothing shows who made it so. A search then begins: some agents sit
      out until a sum is sound, which clears those in it, and the rest return one at a time.
    """

    def __init__(self) -> None:
        self._strikes: Counter[int] = Counter()
        self._suspended: Counter[int] = Counter()  # Each sits out this many more iterations.
        self._cleared: set[int] | None = None  # This is None while no search is on.
        self._searches = 0

    def narrowed(self, drawn: Sequence[int], needed: int) -> list[int]:
        """Choose which of the drawn agents to ask. None sits out if that leaves under `needed`."""
        candidates = self._without_suspended(drawn, needed)
        if self._cleared is None:
            return candidates

        cleared = [agent for agent in candidates if agent in self._cleared]
        suspects = [agent for agent in candidates if agent not in self._cleared]
        if len(cleared) < needed:
            return self._without_a_block(candidates, needed)
        if not suspects:
            self._cleared = None
        return sorted(cleared + suspects[:1])

    def _without_suspended(self, drawn: Sequence[int], needed: int) -> list[int]:
        """Leave out as many suspended agents as can be spared, the longest suspended first."""
        suspended = sorted(set(drawn) & self._suspended.keys(), key=self._suspended.__getitem__)
        suspended.reverse()
        sitting_out = suspended[: len(drawn) - needed]
        return [agent for agent in drawn if agent not in sitting_out]

    def _without_a_block(self, agents: list[int], needed: int) -> list[int]:
        """Leave out a block of up to half the agents. Each new search takes the next block."""
        block = min(len(agents) - needed, len(agents) // 2)
        start = self._searches * block
        return [
            agent for place, agent in enumerate(agents) if (place - start) % len(agents) >= block
        ]

    def completed(self, members: Sequence[int]) -> None:
        """Note that these agents completed an iteration, which clears them."""
        # This takes one iteration off each suspension, and drops those that reach zero.
        self._suspended -= Counter(self._suspended.keys())
        for agent in members:
            del self._strikes[agent]
            del self._suspended[agent]
        if self._cleared is not None:
            self._cleared |= set(members)

    def failed(self, lost: Mapping[int, str], silent: set[int]) -> dict[int, str]:
        """Note that an attempt lost some agents. Give the agents to expel, each with the reason.

        `lost` has the reason for each loss. `silent` is those that were late, or left.
        """
        self._strikes.update(lost.keys())
        for agent in silent:
            self._suspended[agent] = 4 ** (self._strikes[agent] - 1)
        return {
            agent: f"it failed {MAX_STRIKES} attempts in a row: {lost[agent]}"
            for agent in lost.keys() - silent
            if self._strikes[agent] >= MAX_STRIKES
        }

    def corrupted(self, members: Sequence[int]) -> dict[int, str]:
        """Note that these agents' total was corrupt. Give any agent to expel, with the reason."""
        if self._cleared:
            suspects = set(members) - self._cleared
            if len(suspects) == 1:
                return dict.fromkeys(suspects, CORRUPT)
        self._cleared = set()
        self._searches += 1
        return {}
