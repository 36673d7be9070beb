"""The two ends of an iteration's sums, each of which is an all-reduce over the cohort.

An exchange is one request from the server, and the agents' replies. Every reply has the term that
was asked for, and the agent's weight. The shared critic's fit needs no exchanges of its own: while
it goes on, every request also carries its next message, and every reply its next term.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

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
from fednpg.federation.shared_state import QUESTION_KEY
from fednpg.federation.spec import Spec
from fednpg.learning.fitting import FitStep

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Proceed)

# A conversation is an agent's side of some exchanges, as a generator. It yields each reply, is sent
# the next request, and in the end returns a T.
Conversation = Generator[Encoded, Proceed, T]


class OutOfTurn(Exception):
    """A request is not the one that an agent's side of the iteration has come to."""


def expected(kind: type[Kind], request: Proceed) -> Kind:
    """Give the request back if it is of this kind, and otherwise raise `OutOfTurn`."""
    if not isinstance(request, kind):
        raise OutOfTurn
    return request


class Reply(NamedTuple, Generic[T]):
    """What an agent sends in one exchange, or the total of that over the cohort.

    Attributes:
        asked: The term that the request asked for.
        critic: The next term of the shared critic's fit, or `Nothing`.
        weight: For how many steps the batch counts.
    """

    asked: T
    critic: object
    weight: float

    @staticmethod
    def layout(asked: Layout[T], critic: Layout[object]) -> "Layout[Reply[T]]":
        """Give the layout of a reply whose two terms have these layouts."""
        return joined(Reply, asked, critic, NUMBER)


class AgentChannel:
    """An agent's end of the sums about one batch.

    The agent's client sets `at` and `fit_messages` as each request arrives.

    Attributes:
        aggregation: The stages that the agent's terms pass through.
        linear: Whether a total is the sum of the terms as they were sent.
        at: The exchange in hand.
        fit_messages: The messages of the shared critic's fit that have arrived so far.
        weight: For how many steps the batch counts.
    """

    def __init__(self, spec: Spec, aggregation: Aggregation, shared: SharedState) -> None:
        self._spec = spec
        self._shared = shared
        self.aggregation = aggregation
        self.linear = aggregation.linear
        self.at = Exchange(shared.iteration, number=0)
        self.fit_messages: tuple[bytes, ...] = ()
        self.weight = 1
        self._fit_steps = spec.critic.steps(shared.iteration) if spec.critic else []
        self._targets: object = None
        self._fit_terms_sent = 0
        self._fit_terms_allowed = 0

    def fit_critic(self, targets: object, steps: int | None = None) -> None:
        """Let the replies from now on carry the terms of the critic's fit, or of its first `steps`.

        An agent with its own critic has no targets, and sends no such terms.
        """
        self._targets = targets
        self._fit_terms_allowed = steps or len(self._fit_steps)

    def sum(self, term: T, layout: Layout[T]) -> Conversation[Proceed]:
        """Send a term as it is, and give the server's next request."""
        encoded, _ = self._encode_reply(term, layout)
        request = yield encoded
        return request

    def mean(self, mean: T, layout: Layout[T]) -> Conversation[tuple[Proceed, T]]:
        """Send a mean over the batch, times the batch's weight.

        Give the server's next request, and the mean as it entered the total, after rounding.
        """
        encoded, reply_layout = self._encode_reply(trees.scaled(mean, self.weight), layout)
        request = yield encoded
        rounded = reply_layout.tree(encoded.rounded()).asked
        return request, trees.scaled(rounded, 1 / self.weight)

    def all_reduce(self, term: T, layout: Layout[T]) -> Conversation[tuple[T, int]]:
        """Send a term, and give the cohort's total of the terms, and that of the weights."""
        request = yield from self.sum(term, layout)
        totals = expected(Totals, request)
        return self._spec.codec.decode(totals.payload, layout, ()), totals.weight

    def weighted(self, sums: T, steps: int) -> T:
        """Scale sums over `steps` steps, so that they count for the batch's weight."""
        if self.weight == steps:
            return sums
        return trees.scaled(sums, self.weight / steps)

    def question(self, request: Question) -> Array:
        """Decode the vector that the server asks about."""
        return self._spec.codec.decode(request.payload, self._spec.vector, _question_key(self.at))

    def finish_critic(self) -> Conversation[None]:
        """Serve the exchanges that only carry the critic's fit on. Nothing may follow them."""
        while True:
            request = yield from self.sum(Nothing(), NOTHING)
            if type(request) is not Proceed:
                raise OutOfTurn

    def _encode_reply(self, term: T, layout: Layout[T]) -> tuple[Encoded, Layout[Reply[T]]]:
        """Give the whole reply around a term, encoded, and that reply's layout."""
        critic_term, critic_layout = self._next_fit_term()
        reply = Reply(asked=term, critic=critic_term, weight=self.weight)
        reply_layout = Reply.layout(layout, critic_layout)
        return self.aggregation.send(reply, reply_layout, self.at), reply_layout

    def _next_fit_term(self) -> tuple[object, Layout[object]]:
        """Give the next term of the critic's fit and its layout, or `Nothing` if none is due."""
        if self.fit_messages and len(self.fit_messages) >= len(self._fit_steps):
            raise InputError("a request is for a step that the critic's fit does not have")
        sent = self._fit_terms_sent
        last_was_answered = len(self.fit_messages) == sent
        if not (self._targets and last_was_answered and sent < self._fit_terms_allowed):
            return Nothing(), NOTHING

        fit = self._spec.states.fit(self._shared, self.fit_messages)
        step = self._fit_steps[sent]
        # The first term goes before any weight is capped, so in a secure sum all count alike.
        weight = 1 if self.aggregation.hides and sent == 0 else self.weight
        term = trees.scaled(step.term(fit, self._targets), weight)
        self._fit_terms_sent += 1
        return term, step.uplink


class ServerChannel:
    """The server's end of the sums, for one attempt at an iteration.

    Attributes:
        cohort: The agents that take part.
        first_replies: Each agent's payload in reply to the request that began the attempt.
        fit_messages: The messages of the shared critic's fit that have been sent so far.
        unsent_fit_message: The fit's latest message, until it is sent. Once the fit has ended,
            this is its last message, or empty if the fit came to nothing.
    """

    def __init__(
        self, spec: Spec, cohort: Cohort, shared: SharedState, first_replies: Mapping[int, bytes]
    ) -> None:
        self._spec = spec
        self._shared = shared
        self.cohort = cohort
        self.first_replies = first_replies
        self.fit_messages: tuple[bytes, ...] = ()
        self.unsent_fit_message = b""
        self._fit_steps = spec.critic.steps(shared.iteration) if spec.critic else []
        self._fit_steps_allowed = 0
        self._fitting = bool(self._fit_steps)

    def fit_critic(self, steps: int | None = None) -> None:
        """Let the exchanges from now on carry the critic's fit, or its first `steps`."""
        self._fit_steps_allowed = steps or len(self._fit_steps)

    def sum(
        self, request: Proceed | None, layout: Layout[T], check: Check[T] | None = None
    ) -> Total[Reply[T]]:
        """Send a request to the cohort, and give the total of the replies.

        With no request, it totals the first replies. `check` raises an `InputError` for a term
        that some agents cannot have sent.
        """
        if request is None:
            at = Exchange(self._shared.iteration, number=0)
            replies = self.first_replies
        else:
            at = self.cohort.next
            replies = self.cohort.deliver_to_all(self._with_fit_message(request))

        def check_reply(agents: Sequence[int], reply: Reply[T]) -> None:
            most_weight = sum(map(self._spec.most_weight, agents))
            if not len(agents) <= reply.weight <= most_weight:
                raise InputError(f"a reply claims {reply.weight:,.0f} steps")
            if check:
                check(agents, reply.asked)

        fit_step = self._due_fit_step()
        reply_layout = Reply.layout(layout, fit_step.uplink if fit_step else NOTHING)
        total = self.cohort.total(replies, reply_layout, at, check_reply)
        if fit_step:
            self._advance_fit(fit_step, trees.scaled(total.sum.critic, 1 / total.sum.weight))
        return total

    def mean(
        self, request: Proceed, layout: Layout[T], check: Callable[[T], None] = lambda _: None
    ) -> Pooled[T]:
        """Send a request to the cohort, and give the weighted mean of the terms."""
        total = self.sum(request, layout, lambda _, term: check(term)).sum
        return Pooled(mean=trees.scaled(total.asked, 1 / total.weight), samples=round(total.weight))

    def totals(self, total: Reply[T], layout: Layout[T]) -> tuple[Totals, T]:
        """Give the request that completes an all-reduce, and the total as agents will decode it."""
        codec = self._spec.codec
        payload = codec.encode(total.asked, layout, ())
        request = Totals(critic=b"", weight=round(total.weight), payload=payload)
        return request, codec.decode(payload, layout, ())

    def question(self, vector: Array, kind: type[Question] = Question) -> Question:
        """Make the request that asks about a vector. It is valid only for the next exchange."""
        key = _question_key(self.cohort.next)
        return kind(critic=b"", payload=self._spec.codec.encode(vector, self._spec.vector, key))

    def finish_critic(self) -> None:
        """Run what is left of the critic's fit, in exchanges of its own."""
        while self._fitting:
            self.sum(Proceed(critic=b""), NOTHING)

    def _with_fit_message(self, request: Proceed) -> Proceed:
        """Put the fit's unsent message in a request. Its last one travels in the update instead."""
        message = self.unsent_fit_message
        if not (self._fitting and message):
            return request
        self.fit_messages = (*self.fit_messages, message)
        self.unsent_fit_message = b""
        return replace(request, critic=message)

    def _due_fit_step(self) -> FitStep | None:
        """Give the step of the critic's fit whose terms are in the present replies, if any."""
        done = len(self.fit_messages)
        if self._fitting and done < self._fit_steps_allowed:
            return self._fit_steps[done]
        return None

    def _advance_fit(self, step: FitStep, mean: object) -> None:
        """Make the fit's next message from the mean of the agents' terms."""
        states = self._spec.states
        shared = self._shared
        earlier = self.fit_messages
        try:
            with np.errstate(all="ignore"):
                message = step.message(states.fit(shared, earlier), mean)
            encoded = states.fit_message(shared, len(earlier), message)
            states.fit(shared, (*earlier, encoded))  # This raises if the agents would refuse it.
        except (InputError, np.linalg.LinAlgError):
            encoded = b""  # The fit's numbers are too large, so the critic stays as it is.
        self.unsent_fit_message = encoded
        if not encoded or len(earlier) + 1 == len(self._fit_steps):
            self._fitting = False


def _question_key(at: Exchange) -> tuple[int, int, int]:
    """Give the codec's key for the question of an exchange. Both ends must use the same."""
    return at.iteration, QUESTION_KEY, at.number
