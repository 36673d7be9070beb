"""An agent: it takes a request as bytes and gives a reply as bytes. Its samples stay here."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import Identity, Round, Sealed
from fednpg.aggregation.layout import NOTHING, Layout, Nothing
from fednpg.algorithms.base import Sent, Shared
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Batch, Collector
from fednpg.errors import InputError
from fednpg.federation import messages, moments
from fednpg.federation.messages import (
    Begin,
    Contribute,
    Finish,
    Grids,
    Introduce,
    Meet,
    Probe,
    Proceed,
    Question,
    Resync,
)
from fednpg.federation.rehearsal import made_up
from fednpg.federation.replica import Replica
from fednpg.federation.rules import Rules
from fednpg.federation.terms import TRIAL, Episodes, Reply, Summary, Trial
from fednpg.learning.calibration import Calibration, Standard
from fednpg.learning.moments import Increments
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.surrogate import Surrogate
from fednpg.learning.valuation import Valuation, by_own_critic, by_shared_critic
from fednpg.streams import Stream

T = TypeVar("T")

_UNTRIED = Trial(0.0, 0.0)
_HUGE = 1e6  # the KL that stands for an overflow


class AgentState(NamedTuple):
    algorithm: object
    increments: Increments
    calibration: Calibration


@dataclass
class Work:
    """The batch in hand, and how far the exchanges about it have come."""

    valuation: Valuation
    episodes: Episodes
    problem: Surrogate | None = None
    sealed: Sealed[Any] | None = None  # the last reply
    term: Sealed[Reply[Any]] | None = None  # the algorithm's, until it has settled
    answer: Sealed[Reply[Array]] | None = None
    trial: Trial = _UNTRIED  # the last


class Agent:
    def __init__(
        self,
        index: int,
        collector: Collector,
        rules: Rules,
        seed: int | None,
        identity: Identity | None = None,
        min_steps: int = 1,
    ) -> None:
        """`seed` fixes its own critic and its algorithm's draws. None keeps them secret."""
        self._sealer = rules.aggregation.sealer(index, identity or Identity())
        self._min_steps, self._seed = min_steps, seed
        self.index, self.rules, self._collector = index, rules, collector
        features = rules.network.features
        self._critic = None if rules.critic else OwnCritic(features, rules.learning, index, seed)
        self._steps = rules.learning.steps_of(index)
        self.replica = Replica(rules.initial)
        self.state = AgentState(
            rules.algorithm.agent_state, Increments.none(features.width), Calibration()
        )
        self.work: Work | None = None
        # The last iteration that it began, and itself as it was before that.
        self._before: tuple[int, Agent] | None = None

    def handle(self, data: bytes) -> bytes:
        stamp, request = data[: messages.STAMP_BYTES], messages.unpack(data)
        sealed, work = None, self.work  # None stands for a request that comes out of turn
        match request:
            case Begin() | Resync():
                shared, self.work = self.replica.caught_up(self.rules, request), None
                if shared is not None and self._sealer.begin(request.roll):
                    sealed = self._begin(shared)
            case Proceed():
                at = Round(self.replica.shared.iteration, messages.exchange_of(stamp))
                sealed = self._proceed(work, request, at) if work else None
            case Grids():
                sealed = work.sealed.rest(request.steps) if work and work.sealed else None
            case Introduce():
                sealed, self.work = self._sealer.introduce(), None
            case Meet():
                sealed = b"" if self._sealer.meet(request.cards) else None
            case Finish():
                self._follow(self.rules.from_snapshot(request.snapshot))
                sealed = b""
            case _:
                raise InputError(f"an agent takes no {type(request).__name__}")
        kind = messages.REPLIES[type(request)]
        return messages.pack(stamp, messages.OutOfSync() if sealed is None else kind(sealed))

    def rehearse(self) -> None:
        """Compile what an iteration runs, so that no deadline and no metric counts that."""
        rules, shared = self.rules, self.rules.initial
        self._collector.rehearse(rules.behaviour(shared))
        batch, problem = made_up(rules, self._steps)
        if self._critic:
            copy(self._critic).learn(batch, 1)
        elif lesson := self._by_shared_critic(batch, shared).lesson:
            lesson.at(rules.fit(shared, ()).layers)
        state, _ = rules.algorithm.contribute(self.state.algorithm, shared, problem, self.index)
        if rules.algorithm.answers:
            rules.algorithm.answer(state, shared, problem, shared.parameters)
        problem.measure(shared.parameters)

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
        batch = self._sample(shared)
        steps = len(batch.rewards) if self.rules.learning.episodes else Nothing()
        episodes = Episodes(len(batch.returns), batch.returns.sum(), steps, batch.measures.ravel())
        self.work = work = Work(self._valued(batch, shared), episodes)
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
            state = state._replace(increments=Increments.none(len(shared.normaliser.mean)))
        self.replica, self.state, self.work = Replica(shared), state, None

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

    def _proceed(self, work: Work, request: Proceed, at: Round) -> bytes | None:
        if request.critic:
            self.replica = replace(self.replica, fitting=(*self.replica.fitting, request.critic))
        if isinstance(request, Contribute):
            return None if work.problem else self._contribute(work, request, at)
        if isinstance(request, Question):
            return self._answer(work, request, at)
        if isinstance(request, Probe):
            return self._measure(work, request, at)
        return self._seal(work, Nothing(), NOTHING, at, bool(request.critic)).payload

    def _contribute(self, work: Work, request: Contribute, at: Round) -> bytes:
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

    def _answer(self, work: Work, request: Question, at: Round) -> bytes | None:
        if work.problem is None or work.term is None:
            return None
        rules, question = self.rules, self.rules.asked(request.payload, *at)
        answer = rules.algorithm.answer(
            self.state.algorithm, self.replica.shared, work.problem, question
        )
        work.answer = self._seal_mean(work, answer, rules.vector, at, request)
        return work.answer.payload

    def _measure(self, work: Work, request: Probe, at: Round) -> bytes | None:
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
        self, work: Work, mean: T, layout: Layout[T], at: Round, request: Proceed
    ) -> Sealed[Reply[T]]:
        """A mean over the batch goes as its sum."""
        return self._seal(work, trees.scaled(mean, self._steps), layout, at, bool(request.critic))

    def _seal(
        self, work: Work, term: T, layout: Layout[T], at: Round, fitting: bool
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
