"""An agent: it takes a request as bytes and gives a reply as bytes. Its samples stay here."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Round
from fednpg.aggregation.layout import NOTHING, Layout, Nothing
from fednpg.algorithms.base import Sent, Shared
from fednpg.arrays import Saved
from fednpg.collectors.base import Batch, Behaviour, Collector
from fednpg.errors import InputError
from fednpg.federation import messages, moments
from fednpg.federation.messages import Begin, Contribute, Probe, Proceed, Question, Resync
from fednpg.federation.replica import Replica
from fednpg.federation.rules import Rules
from fednpg.federation.terms import TRIAL, Episodes, Reply, Summary, Trial
from fednpg.learning.calibration import Calibration, Standard
from fednpg.learning.moments import Increments
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.surrogate import Surrogate
from fednpg.learning.valuation import Valuation, by_own_critic, by_shared_critic

T = TypeVar("T")

_HUGE = 1e30  # the KL that stands for an overflow


class AgentState(NamedTuple):
    algorithm: object
    increments: Increments
    calibration: Calibration


@dataclass
class _Work:
    """The batch in hand, and how far the exchanges about it have come."""

    valuation: Valuation
    problem: Surrogate | None = None
    sent: Sent[Any] | None = None


class Agent:
    def __init__(self, index: int, collector: Collector, rules: Rules, seed: int | None) -> None:
        """`seed` fixes its own critic, if it has one. With None, nobody can repeat that."""
        self.index, self.rules, self._collector = index, rules, collector
        features = rules.spaces.features
        self._critic = None if rules.critic else OwnCritic(features, rules.learning, index, seed)
        self._steps = rules.learning.steps_of(index)
        self.replica = Replica(rules.initial)
        self.state = AgentState(
            rules.algorithm.agent_state, Increments.none(features), Calibration()
        )
        self.work: _Work | None = None
        # The last iteration that it began, and itself as it was before that.
        self._before: tuple[int, Agent] | None = None

    def handle(self, data: bytes) -> bytes:
        stamp, request = data[: messages.STAMP_BYTES], messages.unpack(data)
        if isinstance(request, Begin | Resync):
            shared = self.replica.caught_up(self.rules, request)
            sealed = None if shared is None else self._begin(shared)
        elif isinstance(request, Proceed):
            at = Round(self.replica.shared.iteration, stamp[-1])
            sealed = None if self.work is None else self._proceed(self.work, request, at)
        else:
            raise InputError(f"an agent takes no {type(request).__name__}")
        kind = messages.REPLIES[type(request)]
        return messages.pack(stamp, messages.OutOfSync() if sealed is None else kind(sealed))

    def save(self, iteration: int) -> Saved:
        """Its state before this iteration, which an error may have cut short."""
        if self._before and self._before[0] == iteration:
            return self._before[1].save(iteration)
        return {
            "collector": self._collector.save(),
            "critic": self._critic.save() if self._critic else {},
            "state": trees.saved(self.state),
            "replica": self.replica.save(),
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """It pauses after each step that it replays, and says if the replay fails."""
        if self._critic:
            self._critic.restore(saved["critic"])
        self.state = trees.restored(self.state, saved["state"])
        self.replica = Replica.restored(self.rules, saved["replica"])
        yield from self._collector.restore(saved.get("collector", {}))

    # A new batch.

    def _begin(self, shared: Shared[Any]) -> bytes:
        self._remember(shared.iteration)
        self._follow(shared)
        behaviour = Behaviour(self.rules.network, shared.parameters, shared.normaliser)
        batch = self._collector.collect(behaviour, self._steps, shared.iteration)
        self.work = _Work(self._valued(batch.normalised(shared.normaliser), shared))
        summary = Summary(
            Episodes(len(batch.returns), batch.returns.sum()),
            self.work.valuation.sizes if self.rules.learning.standardise else Nothing(),
            self._increments(batch, shared),
        )
        layout, at = self.rules.summary(shared.iteration), Round(shared.iteration, 0)
        return self._seal(summary, layout, at, fitting=bool(self.rules.stages))

    def _remember(self, iteration: int) -> None:
        past = copy(self)
        past._collector, past._critic = copy(self._collector), copy(self._critic)
        past._before = past.work = None
        self._before = iteration, past

    def _follow(self, shared: Shared[Any]) -> None:
        """Drop what belongs to an earlier shared state."""
        earlier, state = self.replica.shared, self.state
        if shared.restarts != earlier.restarts:
            state = state._replace(algorithm=self.rules.algorithm.restarted(state.algorithm))
        if not all(map(np.array_equal, shared.normaliser, earlier.normaliser)):
            state = state._replace(increments=Increments.none(self.rules.spaces.features))
        self.replica, self.state, self.work = Replica(shared), state, None

    def _valued(self, batch: Batch, shared: Shared[Any]) -> Valuation:
        rules, calibration = self.rules, self.state.calibration
        if self._critic:
            return by_own_critic(self._critic, batch, calibration, shared.iteration)
        return by_shared_critic(rules.fit(shared, ()), batch, calibration, rules.learning)

    def _increments(self, batch: Batch, shared: Shared[Any]) -> Increments | Nothing:
        """What to send of the observations' moments. The rest is kept until it is due."""
        if not self.rules.learning.normalise:
            return Nothing()
        seen = self.state.increments.extended(batch.observations, shared.normaliser)
        due = moments.due(shared.iteration)
        kept = Increments.none(self.rules.spaces.features) if due else seen
        self.state = self.state._replace(increments=kept)
        return seen if due else Nothing()

    # The exchanges about it. A step gives None if the request comes out of turn.

    def _proceed(self, work: _Work, request: Proceed, at: Round) -> bytes | None:
        if request.critic:
            self.replica = replace(self.replica, fitting=(*self.replica.fitting, request.critic))
        if isinstance(request, Contribute):
            return self._contribute(work, request, at)
        if isinstance(request, Question):
            return self._answer(work, request, at)
        if isinstance(request, Probe):
            return self._measure(work, request, at)
        return self._seal(Nothing(), NOTHING, at, bool(request.critic))

    def _contribute(self, work: _Work, request: Contribute, at: Round) -> bytes:
        rules, shared, valuation = self.rules, self.replica.shared, work.valuation
        standard = Standard(request.centre, request.scale, request.log_change)
        work.problem = Surrogate(
            rules.network,
            shared.parameters,
            valuation.batch.observations,
            valuation.batch.choices,
            standard.applied(valuation.advantages),
            rules.learning.std_rate,
        )
        state, term = rules.algorithm.contribute(
            self.state.algorithm, shared, work.problem, self.index
        )
        calibration = self.state.calibration
        if rules.learning.standardise:
            calibration = calibration.after(
                valuation.batch, valuation.sizes, standard, valuation.lever
            )
        self.state = AgentState(state, self.state.increments, calibration)
        sealed, counted = self._seal_mean(term, rules.algorithm.uplink(at.iteration), at, request)
        work.sent = Sent(counted)
        return sealed

    def _answer(self, work: _Work, request: Question, at: Round) -> bytes | None:
        if work.problem is None or work.sent is None:
            return None
        rules, question = self.rules, self.rules.asked(request.payload, *at)
        answer = rules.algorithm.answer(
            self.state.algorithm, self.replica.shared, work.problem, question
        )
        sealed, counted = self._seal_mean(answer, rules.vector, at, request)
        work.sent = replace(work.sent, answer=counted)
        return sealed

    def _measure(self, work: _Work, request: Probe, at: Round) -> bytes | None:
        rules, shared = self.rules, self.replica.shared
        if request.broadcast and work.sent is not None:
            broadcast, _, _ = rules.received(shared, request.broadcast)
            settled = rules.algorithm.settle(self.state.algorithm, work.sent, broadcast)
            self.state, work.sent = self.state._replace(algorithm=settled), None
            self.replica = replace(self.replica, broadcast=request.broadcast)
        if work.problem is None or not self.replica.broadcast:
            return None
        gain, kl = work.problem.measure(rules.stepped(shared, self.replica.broadcast, request.size))
        trial = Trial(gain, max(kl, 0.0)) if abs(gain) + kl < _HUGE else Trial(0.0, _HUGE)
        return self._seal(trees.scaled(trial, self._steps), TRIAL, at, bool(request.critic))

    def _seal_mean(
        self, mean: T, layout: Layout[T], at: Round, request: Proceed
    ) -> tuple[bytes, T]:
        """A mean over the batch goes as its sum. It also gives that mean as it is counted."""
        fitting, aggregation = bool(request.critic), self.rules.aggregation
        sealed = self._seal(trees.scaled(mean, self._steps), layout, at, fitting)
        whole = self.rules.reply(layout, len(self.replica.fitting) if fitting else None)
        counted = aggregation.counted(sealed, whole, at, self.index).asked
        return sealed, trees.scaled(counted, 1 / self._steps)

    def _seal(self, term: T, layout: Layout[T], at: Round, fitting: bool) -> bytes:
        """With the term for the critic's next stage, if its fit goes on."""
        rules, replica, stage = self.rules, self.replica, len(self.replica.fitting)
        riding: object = Nothing()
        if fitting:
            lesson = self.work.valuation.lesson if self.work else None
            if lesson is None or stage >= len(rules.stages):
                raise InputError("a request is for a stage that the critic does not have")
            riding = rules.stages[stage].term(rules.fit(replica.shared, replica.fitting), lesson)
        whole = rules.reply(layout, stage if fitting else None)
        return rules.aggregation.seal(Reply(term, riding), whole, at, self.index)
