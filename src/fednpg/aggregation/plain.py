"""Plain aggregation: the server reads each term, checks it, and adds it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fednpg.aggregation.base import (
    Aggregation,
    Check,
    FollowUp,
    Identity,
    Round,
    Sealed,
    Sealer,
    T,
    Total,
)
from fednpg.aggregation.layout import Layout
from fednpg.aggregation.payload import Key, Payloads
from fednpg.errors import InputError


class _Encoded(Sealed[T]):
    def __init__(self, payloads: Payloads, term: T, layout: Layout[T], key: Key) -> None:
        self._payloads, self._layout, self._key = payloads, layout, key
        self.payload = payloads.encode(term, layout, key)

    def counted(self) -> T:
        return self._payloads.decode(self.payload, self._layout, self._key)


@dataclass(frozen=True)
class _Encoder(Sealer):
    payloads: Payloads
    agent: int

    def seal(self, term: T, layout: Layout[T], at: Round) -> Sealed[T]:
        return _Encoded(self.payloads, term, layout, (*at, self.agent))


class Plain(Aggregation):
    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads

    def sealer(self, agent: int, identity: Identity) -> Sealer:
        return _Encoder(self._payloads, agent)

    def size(self, layout: Layout[object]) -> int:
        return self._payloads.size(layout)

    def total(
        self,
        sealed: Mapping[int, bytes],
        layout: Layout[T],
        at: Round,
        check: Check[T],
        follow_up: FollowUp,
    ) -> Total[T]:
        sums = [np.zeros(() if slot.length is None else slot.length) for slot in layout.slots]
        refused, terms = {}, {}
        for agent in sorted(sealed):
            try:
                arrays = self._payloads.arrays(sealed[agent], layout, (*at, agent))
                check([agent], term := layout.build(*arrays))
            except InputError as error:
                refused[agent] = str(error)
                continue
            terms[agent] = term
            for running, array in zip(sums, arrays, strict=True):
                running += array
        return Total(layout.build(*(it[()] for it in sums)), refused, terms)
