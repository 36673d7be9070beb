"""The server's part in masks: it passes the agents' cards on, and calls each attempt's roll."""

from collections.abc import Iterable
from itertools import count

from fednpg.aggregation import roll
from fednpg.errors import InputError
from fednpg.federation.cohort import Cohort
from fednpg.federation.messages import MAX_CARD_BYTES, Introduce, Meet
from fednpg.federation.transport import Transport


class Enrolment:
    """Nothing here is saved. A resumed server holds no cards, so every agent takes a new key."""

    def __init__(self, transport: Transport, agents: int) -> None:
        self._transport, self._agents = transport, agents
        self._attempts, self._serial = count(), 0
        self._cards: dict[int, tuple[int, bytes]] = {}  # each with its serial number
        self._seen: dict[int, int] = {}  # the last serial number that an agent was sent

    def forget(self, agents: Iterable[int]) -> None:
        for agent in agents:
            self._cards.pop(agent, None)

    def call_roll(self, cohort: Cohort) -> bytes:
        """Fix the cohort, as those of its members that hold each other's cards."""
        new = [agent for agent in cohort.members if agent not in self._cards]
        for agent, card in cohort.greet(dict.fromkeys(new, Introduce())).items():
            try:
                if len(card) > MAX_CARD_BYTES:
                    raise InputError(f"a card is larger than {MAX_CARD_BYTES:,} bytes")
                self._transport.vouch(agent, card)
            except InputError as error:
                cohort.refuse(agent, str(error))
                continue
            self._serial += 1
            self._cards[agent], self._seen[agent] = (self._serial, card), 0
        behind = {it: self._seen[it] for it in cohort.members if self._seen[it] < self._serial}
        news = {seen: self._since(seen) for seen in set(behind.values())}
        met = cohort.greet({agent: news[seen] for agent, seen in behind.items()})
        self._seen |= dict.fromkeys(met, self._serial)
        cohort.check_members()
        cohort.enrolled = cohort.members
        return roll.pack(next(self._attempts), cohort.members, self._agents)

    def _since(self, seen: int) -> Meet:
        return Meet(tuple((agent, card) for agent, (at, card) in self._cards.items() if at > seen))
