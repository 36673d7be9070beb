"""Finding the agents that keep spoiling masked sums, which cost everyone a batch each time."""

from collections import Counter
from collections.abc import Mapping, Sequence

MAX_STRIKES = 3  # attempts that an agent fails, with no iteration completed in between
GARBLED = "the masked sums that it adds to are rubbish"


class Spoilers:
    """Nothing shows who garbled a sum. So some sit out until one is sound, and return singly."""

    def __init__(self) -> None:
        self._strikes: Counter[int] = Counter()
        self._sound: set[int] | None = None  # None while no search is on
        self._tries = 0

    def narrowed(self, drawn: Sequence[int], needed: int) -> list[int]:
        if self._sound is None:
            return list(drawn)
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
        for agent in members:
            del self._strikes[agent]
        if self._sound is not None:
            self._sound |= set(members)

    def failed(self, lost: Mapping[int, str]) -> dict[int, str]:
        """Each of these gives the agents to expel, and why."""
        self._strikes.update(lost.keys())
        out = [agent for agent in lost if self._strikes[agent] >= MAX_STRIKES]
        return {it: f"it failed {MAX_STRIKES} attempts in a row: {lost[it]}" for it in out}

    def garbled(self, members: Sequence[int]) -> dict[int, str]:
        unknown = set(members) - (self._sound or set())
        if self._sound and len(unknown) == 1:
            return dict.fromkeys(unknown, GARBLED)
        self._sound, self._tries = set(), self._tries + 1
        return {}
