"""The server's part in secure aggregation: the key exchange, and fault isolation."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from fednpg.aggregation.base import Participants
from fednpg.errors import InputError
from fednpg.federation.cohort import Cohort, Transport
from fednpg.federation.messages import MAX_KEY_BYTES, NewKey, PeerKeys

MAX_STRIKES = 3  # attempts that an agent fails, with no iteration completed in between
CORRUPT = "the secure sums that it adds to are rubbish"


class KeyExchange:
    """It passes the signed public keys on. None is saved, so after a resume every key is new."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._attempts, self._serial = count(), 0
        self._keys: dict[int, tuple[int, bytes]] = {}  # each with its serial number
        self._seen: dict[int, int] = {}  # the last serial number that an agent was sent

    def forget(self, agents: Iterable[int]) -> None:
        for agent in agents:
            self._keys.pop(agent, None)

    def list_participants(self, cohort: Cohort) -> bytes:
        """Fix the cohort, as those of its members that hold each other's keys."""
        new = [agent for agent in cohort.members if agent not in self._keys]
        for agent, key in cohort.aside(dict.fromkeys(new, NewKey())).items():
            try:
                if len(key) > MAX_KEY_BYTES:
                    raise InputError(f"a signed key is larger than {MAX_KEY_BYTES:,} bytes")
                self._transport.vouch(agent, key)
            except InputError as error:
                cohort.refuse(agent, str(error))
                continue
            self._serial += 1
            self._keys[agent], self._seen[agent] = (self._serial, key), 0
        behind = {it: self._seen[it] for it in cohort.members if self._seen[it] < self._serial}
        news = {seen: self._since(seen) for seen in set(behind.values())}
        met = cohort.aside({agent: news[seen] for agent, seen in behind.items()})
        self._seen |= dict.fromkeys(met, self._serial)
        cohort.check_members()
        cohort.listed = members = cohort.members
        cohort.threshold = min(self._transport.min_sites, len(members))
        guesses = cohort.aggregation.guesses()
        return Participants(next(self._attempts), cohort.threshold, members, guesses).pack()

    def _since(self, seen: int) -> PeerKeys:
        return PeerKeys(tuple((agent, key) for agent, (at, key) in self._keys.items() if at > seen))


class FaultIsolation:
    """It finds the agents that keep spoiling sums, which costs everyone a batch each time.

    Nothing shows who corrupted a sum. So some sit out until one is sound, and return singly.
    One that is late or leaves may be a plant at work, so it is never expelled. It sits out instead,
    for four times as long each time.
    """

    def __init__(self) -> None:
        self._strikes: Counter[int] = Counter()
        self._sound: set[int] | None = None  # None while no search is on
        self._tries = 0
        self._benched: Counter[int] = Counter()  # for how many more iterations

    def narrowed(self, drawn: Sequence[int], needed: int) -> list[int]:
        benched = sorted(set(drawn) & self._benched.keys(), key=self._benched.__getitem__)
        out = benched[::-1][: len(drawn) - needed]
        drawn = [agent for agent in drawn if agent not in out]
        if self._sound is None:
            return drawn
        sound = [agent for agent in drawn if agent in self._sound]
        if len(sound) >= needed:
            if len(sound) == len(drawn):
                self._sound = None
            return sorted(sound + [agent for agent in drawn if agent not in sound][:1])
        spare = min(len(drawn) - needed, len(drawn) // 2)
        return [
            it for at, it in enumerate(drawn) if (at - self._tries * spare) % len(drawn) >= spare
        ]

    def completed(self, members: Sequence[int]) -> None:
        self._benched -= Counter(self._benched.keys())
        for agent in members:
            del self._strikes[agent], self._benched[agent]
        if self._sound is not None:
            self._sound |= set(members)

    def failed(self, lost: Mapping[int, str], silent: set[int]) -> dict[int, str]:
        """Each of these gives the agents to expel, and why."""
        self._strikes.update(lost.keys())
        for agent in silent:
            self._benched[agent] = 4 ** (self._strikes[agent] - 1)
        out = [agent for agent in lost.keys() - silent if self._strikes[agent] >= MAX_STRIKES]
        return {it: f"it failed {MAX_STRIKES} attempts in a row: {lost[it]}" for it in out}

    def corrupted(self, members: Sequence[int]) -> dict[int, str]:
        unknown = set(members) - (self._sound or set())
        if self._sound and len(unknown) == 1:
            return dict.fromkeys(unknown, CORRUPT)
        self._sound, self._tries = set(), self._tries + 1
        return {}
