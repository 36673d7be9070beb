"""Plain aggregation: the server reads each term, checks it, and adds it."""

from collections.abc import Mapping

import numpy as np

from fednpg.aggregation.base import Aggregation, Check, Round, T, Total
from fednpg.aggregation.layout import Layout
from fednpg.aggregation.payload import Payloads
from fednpg.errors import InputError


class Plain(Aggregation):
    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads

    def seal(self, term: T, layout: Layout[T], at: Round, agent: int) -> bytes:
        return self._payloads.encode(term, layout, (*at, agent))

    def counted(self, sealed: bytes, layout: Layout[T], at: Round, agent: int) -> T:
        return self._payloads.decode(sealed, layout, (*at, agent))

    def size(self, layout: Layout[object]) -> int:
        return self._payloads.size(layout)

    def total(
        self, sealed: Mapping[int, bytes], layout: Layout[T], at: Round, check: Check[T]
    ) -> Total[T]:
        sums = [np.zeros(() if slot.length is None else slot.length) for slot in layout.slots]
        refused, terms = {}, {}
        for agent in sorted(sealed):
            try:
                arrays = self._payloads.arrays(sealed[agent], layout, (*at, agent))
                check(agent, term := layout.build(*arrays))
            except InputError as error:
                refused[agent] = str(error)
                continue
            terms[agent] = term
            for running, array in zip(sums, arrays, strict=True):
                running += array
        return Total(layout.build(*(it[()] for it in sums)), refused, terms)
