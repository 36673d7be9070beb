"""The two ends of an iteration's sums, each of which is an all-reduce over the cohort.

Every reply has the term that was asked for, and the agent's weight. While the shared critic's fit
goes on, every exchange also carries its next message down, and its next term up.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Encoded, Exchange
from fednpg.aggregation.layout import NOTHING, NUMBER, Layout, Nothing, joined
from fednpg.aggregation.pipeline import Aggregation, Check, Total
from fednpg.algorithms.base import Pooled, SharedState
from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.federation.cohort import Cohort
from fednpg.federation.messages import Proceed, Question, Totals
from fednpg.federation.spec import Spec
from fednpg.learning.shared_critic import STEPS, FitStep

if TYPE_CHECKING:
    from fednpg.learning.critic_targets import Targets

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Proceed)

# An agent's side of some exchanges. It yields each reply, and is sent the next request.
Conversation = Generator[Encoded, Proceed, T]

_QUESTION = 1  # for the codec's key; the shared state's messages have 0 and 2


class OutOfTurn(Exception):
    """A request is not the one that an agent's side of the iteration has come to."""


def expected(kind: type[Kind], request: Proceed) -> Kind:
    if not isinstance(request, kind):
        raise OutOfTurn
    return request


class Reply(NamedTuple, Generic[T]):
    asked: T
    critic: object
    weight: float

    @staticmethod
    def layout(asked: Layout[T], critic: Layout[object]) -> "Layout[Reply[T]]":
        return joined(Reply, asked, critic, NUMBER)


class AgentChannel:
    """An agent's end, for one batch. Its client keeps `at` and `heard` up to date."""

    def __init__(self, spec: Spec, aggregation: Aggregation, shared: SharedState) -> None:
        self._spec, self.aggregation, self._shared = spec, aggregation, shared
        self.linear = aggregation.linear
        self.at = Exchange(shared.iteration, 0)
        self.heard: tuple[bytes, ...] = ()  # the messages of the critic's fit
        self.weight = 1  # for how many steps its batch counts
        self._targets: Targets | None = None
        self._served = self._allowed = 0  # how many of the fit's terms it has sent, and can

    def fit_critic(self, targets: "Targets | None", steps: int = STEPS) -> None:
        """From the next reply on, up to that step. With an own critic there are no targets."""
        self._targets, self._allowed = targets, steps

    def sum(self, term: T, layout: Layout[T]) -> Conversation[Proceed]:
        """Send a term as it is. It gives the next request."""
        return (yield self._encoded(term, layout)[0])

    def mean(self, mean: T, layout: Layout[T]) -> Conversation[tuple[Proceed, T]]:
        """Send a mean over the batch. It also gives that mean as it entered the total."""
        encoded, whole = self._encoded(trees.scaled(mean, self.weight), layout)
        request = yield encoded
        return request, trees.scaled(whole.tree(encoded.rounded()).asked, 1 / self.weight)

    def all_reduce(self, term: T, layout: Layout[T]) -> Conversation[tuple[T, int]]:
        """It gives the cohort's total, and that of the weights."""
        request = expected(Totals, (yield from self.sum(term, layout)))
        return self._spec.codec.decode(request.payload, layout, ()), request.weight

    def weighted(self, sums: T, steps: int) -> T:
        """Sums over so many steps, scaled to the weight that the batch has."""
        return sums if self.weight == steps else trees.scaled(sums, self.weight / steps)

    def question(self, request: Question) -> Array:
        key = self.at.iteration, _QUESTION, self.at.number
        return self._spec.codec.decode(request.payload, self._spec.vector, key)

    def finish_critic(self) -> Conversation[None]:
        """Serve the exchanges that only carry the fit on."""
        while type((yield from self.sum(Nothing(), NOTHING))) is Proceed:
            pass
        raise OutOfTurn

    def _encoded(self, term: T, layout: Layout[T]) -> tuple[Encoded, Layout[Reply[T]]]:
        riding: object = Nothing()
        uplink: Layout[object] = NOTHING
        if len(self.heard) >= STEPS:
            raise InputError("a request is for a step that the critic's fit does not have")
        if self._targets and len(self.heard) == self._served < self._allowed:
            fit = self._spec.states.fit(self._shared, self.heard)
            step = fit.critic.steps(fit.iteration)[self._served]
            # Before the census no weight is capped, so in a secure sum all count alike.
            weight = 1 if self.aggregation.hides and not self._served else self.weight
            riding, uplink = trees.scaled(step.term(fit, self._targets), weight), step.uplink
            self._served += 1
        whole = Reply.layout(layout, uplink)
        return self.aggregation.send(Reply(term, riding, self.weight), whole, self.at), whole


class ServerChannel:
    """The server's end, for one attempt at an iteration."""

    def __init__(
        self, spec: Spec, cohort: Cohort, shared: SharedState, first: Mapping[int, bytes]
    ) -> None:
        """`first` is the replies to the requests to sample."""
        self._spec, self.cohort, self._shared, self.first = spec, cohort, shared, first
        self._steps = spec.critic.steps(shared.iteration) if spec.critic else []  # of its fit
        self._allowed = 0
        self.heard: tuple[bytes, ...] = ()  # the messages of the critic's fit that were sent
        self.unsent = b""  # its latest; at the end its last, or empty if it came to nothing

    def fit_critic(self, steps: int = STEPS) -> None:
        """From the next exchange on, up to that step."""
        self._allowed = steps

    def sum(
        self, request: Proceed | None, layout: Layout[T], check: Check[T] | None = None
    ) -> Total[Reply[T]]:
        """One exchange. With no request, it totals the first replies."""
        spec, cohort = self._spec, self.cohort
        at, replies = Exchange(self._shared.iteration, 0), self.first
        if request is not None:
            if self._steps and self.unsent:
                request = replace(request, critic=self.unsent)
                self.heard, self.unsent = (*self.heard, self.unsent), b""
            at, replies = cohort.next, cohort.deliver(dict.fromkeys(cohort.members, request))

        def checked(agents: Sequence[int], reply: Reply[T]) -> None:
            if not len(agents) <= reply.weight <= sum(map(spec.most_weight, agents)):
                raise InputError(f"a reply claims {reply.weight:,.0f} steps")
            if check:
                check(agents, reply.asked)

        step = next(iter(self._steps[len(self.heard) : self._allowed]), None)
        whole = Reply.layout(layout, step.uplink if step else NOTHING)
        total = cohort.total(replies, whole, at, checked)
        if step:
            self._advance_fit(step, trees.scaled(total.sum.critic, 1 / total.sum.weight))
        return total

    def mean(
        self, request: Proceed, layout: Layout[T], check: Callable[[T], None] = lambda _: None
    ) -> Pooled[T]:
        asked, _, weight = self.sum(request, layout, lambda _, term: check(term)).sum
        return Pooled(trees.scaled(asked, 1 / weight), round(weight))

    def totals(self, total: Reply[T], layout: Layout[T]) -> tuple[Totals, T]:
        """The request that completes an all-reduce, and the total as the agents will read it."""
        payload = self._spec.codec.encode(total.asked, layout, ())
        return Totals(b"", round(total.weight), payload), self._spec.codec.decode(
            payload, layout, ()
        )

    def question(self, vector: Array, kind: type[Question] = Question) -> Question:
        key = self.cohort.next.iteration, _QUESTION, self.cohort.next.number
        return kind(b"", self._spec.codec.encode(vector, self._spec.vector, key))

    def finish_critic(self) -> None:
        """Run what is left of the fit."""
        while self._steps:
            self.sum(Proceed(b""), NOTHING)

    def _advance_fit(self, step: FitStep, mean: object) -> None:
        states, shared, heard = self._spec.states, self._shared, self.heard
        try:
            with np.errstate(all="ignore"):
                message = step.message(states.fit(shared, heard), mean)
            self.unsent = states.fit_message(shared, len(heard), message)
            states.fit(shared, (*heard, self.unsent))
        except (InputError, np.linalg.LinAlgError):  # its numbers are too large; the critic stays
            self.unsent = b""
        if not self.unsent or len(heard) + 1 == STEPS:
            self._steps = []
