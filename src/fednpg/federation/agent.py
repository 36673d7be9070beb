"""An agent that sends its batch's terms as they are, in as many exchanges as the server needs."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fednpg import trees
from fednpg.aggregation.base import Round, Sealed
from fednpg.aggregation.layout import NOTHING, Layout, Nothing
from fednpg.algorithms.base import Sent, Shared
from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.errors import InputError
from fednpg.federation import moments
from fednpg.federation.member import AgentState, Member, Work
from fednpg.federation.messages import (
    Contribute,
    Probe,
    Proceed,
    Question,
)
from fednpg.federation.rehearsal import made_up
from fednpg.federation.terms import TRIAL, Episodes, Reply, Summary, Trial
from fednpg.learning.calibration import Standard
from fednpg.learning.moments import Increments
from fednpg.learning.surrogate import Surrogate
from fednpg.learning.valuation import Valuation, by_own_critic, by_shared_critic
from fednpg.streams import Stream

T = TypeVar("T")

_HUGE = 1e6  # the KL that stands for an overflow


@dataclass(kw_only=True)
class Exchanges(Work):
    """How far those about the batch have come."""

    valuation: Valuation
    problem: Surrogate | None = None
    term: Sealed[Reply[Any]] | None = None  # the algorithm's, until it has settled
    answer: Sealed[Reply[Array]] | None = None


class Agent(Member[Exchanges]):
    def rehearse(self) -> None:
        super().rehearse()
        rules, shared = self.rules, self.rules.initial
        batch, problem = made_up(rules, self._steps)
        if self._critic:
            copy(self._critic).learn(batch, 1)
        elif lesson := self._by_shared_critic(batch, shared).lesson:
            lesson.at(rules.fit(shared, ()).layers)
        state, _ = rules.algorithm.contribute(self.state.algorithm, shared, problem, self.index)
        if rules.algorithm.answers:
            rules.algorithm.answer(state, shared, problem, shared.parameters)
        problem.measure(shared.parameters)

    # A new batch.

    def _begin(self, shared: Shared[Any]) -> bytes:
        assert not self.rules.learning.epsilon
        batch = self._sample(shared)
        steps = len(batch.rewards) if self.rules.learning.episodes else Nothing()
        episodes = Episodes(len(batch.returns), batch.returns.sum(), steps, batch.measures.ravel())
        work = Exchanges(episodes, len(batch.rewards), valuation=self._valued(batch, shared))
        self.work = work
        summary = Summary(
            episodes,
            work.valuation.sizes if self.rules.learning.standardise else Nothing(),
            self._increments(batch, shared),
        )
        layout, at = self.rules.summary(shared.iteration), Round(shared.iteration, 0)
        return self._seal(work, summary, layout, at, bool(self.rules.stages)).payload

    def _sample(self, shared: Shared[Any]) -> Batch:
        behaviour = self.rules.behaviour(shared)
        if not (wanted := self.rules.learning.episodes):
            return self._collector.collect(behaviour, self._steps, shared.iteration)
        episodes, steps, most = [], 0, self.rules.most_steps(self.index)
        for episode in self._collector.episodes(behaviour, shared.iteration):
            episodes.append(episode)
            if (steps := steps + len(episode.rewards)) > most:
                raise InputError(f"{wanted:,} episodes pass the limit of {most:,} steps in a batch")
            if len(episodes) >= wanted and steps >= self._min_steps:
                break
        return Batch.joined(episodes)

    def _valued(self, batch: Batch, shared: Shared[Any]) -> Valuation:
        batch = batch.normalised(self.rules.behaviour(shared))
        if self._critic:
            return by_own_critic(self._critic, batch, self.state.calibration, shared.iteration)
        return self._by_shared_critic(batch, shared)

    def _by_shared_critic(self, batch: Batch, shared: Shared[Any]) -> Valuation:
        rules, calibration = self.rules, self.state.calibration
        random = Stream.MINIBATCHES.generator(self._seed, self.index, shared.iteration)
        fit, features = rules.fit(shared, ()), rules.network.features
        return by_shared_critic(fit, features, batch, calibration, rules.learning, random)

    def _increments(self, batch: Batch, shared: Shared[Any]) -> Increments | Nothing:
        """What to send of the observations' moments. The rest is kept until it is due."""
        if not self.rules.learning.normalise:
            return Nothing()
        measured = self.rules.network.features.measured(batch.observations, shared.iteration)
        seen = self.state.increments.extended(measured, shared.normaliser)
        due = moments.due(shared.iteration)
        kept = Increments.none(measured.shape[1]) if due else seen
        self.state = self.state._replace(increments=kept)
        return seen if due else Nothing()

    # The exchanges about it.

    def _proceed(self, work: Exchanges, request: Proceed, at: Round) -> bytes | None:
        if request.critic:
            self.replica = replace(self.replica, fitting=(*self.replica.fitting, request.critic))
        if isinstance(request, Contribute):
            return None if work.problem else self._contribute(work, request, at)
        if isinstance(request, Question):
            return self._answer(work, request, at)
        if isinstance(request, Probe):
            return self._measure(work, request, at)
        return self._seal(work, Nothing(), NOTHING, at, bool(request.critic)).payload

    def _contribute(self, work: Exchanges, request: Contribute, at: Round) -> bytes:
        rules, shared, valuation = self.rules, self.replica.shared, work.valuation
        standard, batch = (
            Standard(request.centre, request.scale, request.log_change),
            valuation.batch,
        )
        advantages = standard.applied(valuation.advantages)
        # With whole episodes a weight stays fixed, and a long batch's terms are larger.
        count = request.stretch * self._steps if rules.learning.episodes else None
        random = Stream.LOCAL_UPDATE.generator(self._seed, self.index, at.iteration)
        work.problem = Surrogate(
            rules.network,
            shared.parameters,
            batch,
            advantages,
            random,
            rules.learning.std_rate,
            count,
            rules.learning.thinning,
        )
        state, term = rules.algorithm.contribute(
            self.state.algorithm, shared, work.problem, self.index
        )
        calibration = self.state.calibration
        if rules.learning.standardise:
            calibration = calibration.after(batch, valuation.sizes, standard, valuation.lever)
        self.state = AgentState(state, self.state.increments, calibration)
        work.term = self._seal_mean(work, term, rules.algorithm.uplink(at.iteration), at, request)
        return work.term.payload

    def _answer(self, work: Exchanges, request: Question, at: Round) -> bytes | None:
        if work.problem is None or work.term is None:
            return None
        rules, question = self.rules, self.rules.asked(request.payload, *at)
        answer = rules.algorithm.answer(
            self.state.algorithm, self.replica.shared, work.problem, question
        )
        work.answer = self._seal_mean(work, answer, rules.vector, at, request)
        return work.answer.payload

    def _measure(self, work: Exchanges, request: Probe, at: Round) -> bytes | None:
        rules, shared = self.rules, self.replica.shared
        if request.broadcast and work.term is not None:
            broadcast, _, _ = rules.received(shared, request.broadcast)
            answer = work.answer.counted().asked / self._steps if work.answer else None
            sent = Sent(trees.scaled(work.term.counted().asked, 1 / self._steps), answer)
            settled = rules.algorithm.settle(self.state.algorithm, sent, broadcast)
            self.state, work.term = self.state._replace(algorithm=settled), None
            self.replica = replace(self.replica, broadcast=request.broadcast)
        if work.problem is None or not self.replica.broadcast:
            return None
        gain, kl = work.problem.measure(rules.stepped(shared, self.replica.broadcast, request.size))
        sound = kl < _HUGE and abs(gain) < 1e30
        work.trial = Trial(gain, max(kl, 0.0)) if sound else Trial(0.0, _HUGE)
        return self._seal_mean(work, work.trial, TRIAL, at, request).payload

    def _seal_mean(
        self, work: Exchanges, mean: T, layout: Layout[T], at: Round, request: Proceed
    ) -> Sealed[Reply[T]]:
        """A mean over the batch goes as its sum."""
        return self._seal(work, trees.scaled(mean, self._steps), layout, at, bool(request.critic))

    def _seal(
        self, work: Exchanges, term: T, layout: Layout[T], at: Round, fitting: bool
    ) -> Sealed[Reply[T]]:
        """With the term for the critic's next stage, if its fit goes on."""
        rules, replica, stage = self.rules, self.replica, len(self.replica.fitting)
        riding: object = Nothing()
        if fitting:
            if (lesson := work.valuation.lesson) is None or stage >= len(rules.stages):
                raise InputError("a request is for a stage that the critic does not have")
            riding = rules.stages[stage].term(rules.fit(replica.shared, replica.fitting), lesson)
            riding = riding if lesson.weight == 1 else trees.scaled(riding, lesson.weight)
        whole = rules.reply(layout, stage if fitting else None)
        work.sealed = sealed = self._sealer.seal(Reply(term, riding), whole, at)
        return sealed
