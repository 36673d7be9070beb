"""The server's side of one iteration, for any algorithm and any engine."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fednpg import trees
from fednpg.aggregation.base import Garbled, Total
from fednpg.arrays import Saved
from fednpg.config import Settings
from fednpg.errors import InputError
from fednpg.federation import moments, step_size
from fednpg.federation.catch_up import CatchUp
from fednpg.federation.cohort import OUT_OF_SYNC, Cohort, Incomplete, Traffic
from fednpg.federation.dialogue import Dialogue
from fednpg.federation.enrolment import Enrolment
from fednpg.federation.messages import Contribute, Finish, Update
from fednpg.federation.rules import Rules
from fednpg.federation.spoilers import GARBLED, MAX_STRIKES, Spoilers
from fednpg.federation.step_size import Step
from fednpg.federation.terms import Reply, Summary
from fednpg.federation.transport import TooFewAgents, Transport
from fednpg.learning.calibration import Sizes, Standard
from fednpg.learning.moments import Increments, Moments
from fednpg.policy.saved import Policy
from fednpg.streams import Stream

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    iteration: int
    participants: list[int]  # the agents whose reports were accepted
    samples: int
    episodes: int
    mean_return: float | None
    info: dict[str, float]
    step: Step
    left_out: dict[int, str]
    repaired: list[int]
    traffic: Traffic
    agent_returns: dict[int, float | None]  # empty under masks
    wild: list[int]  # the agents that observed a value far beyond the usual, or one of which did


class ServerState(NamedTuple):
    algorithm: object
    moments: Moments
    restart_due: bool = False  # an agent was lost since the last update


class Server:
    def __init__(
        self, settings: Settings, rules: Rules, transport: Transport, start: Policy | None = None
    ) -> None:
        self._settings, self._rules, self._transport = settings, rules, transport
        self.shared = rules.initial
        if start is not None:
            self.shared = replace(
                self.shared, parameters=start.parameters, normaliser=start.normaliser
            )
        seen = Moments.behind(self.shared.normaliser, start.samples if start else 0.0)
        self.state = ServerState(rules.algorithm.server_state, seen)
        self._catch_up = CatchUp(rules, from_seed=start is None)
        self._traffic = Traffic()  # with that of any attempts that did not count
        self._enrolment, self._spoilers = Enrolment(transport, settings.agents), Spoilers()

    def policy(self) -> Policy:
        return self._rules.policy(self.shared, self.state.moments.samples)

    def iterate(self) -> Outcome:
        """Raises `TooFewAgents` if it cannot. The same iteration may then be tried again."""
        lost: dict[int, str] = {}
        for _ in range(self._settings.agents + MAX_STRIKES):
            drawn = self._draw()
            needed = min(self._transport.minimum, len(drawn))
            cohort = self._cohort(self._spoilers.narrowed(drawn, needed))
            try:
                outcome = self._attempt(cohort)
                self._spoilers.completed(cohort.members)
                return replace(outcome, left_out=lost | outcome.left_out)
            except Incomplete:
                expelled = self._spoilers.failed(cohort.lost)
            except Garbled:
                if len(drawn) == needed:
                    raise TooFewAgents(dict.fromkeys(drawn, GARBLED)) from None
                expelled = self._spoilers.garbled(cohort.members)
            log.warning(
                "a masked sum failed, so the agents sample iteration %d anew", cohort.next[0]
            )
            lost |= cohort.lost | expelled
            for agent, reason in expelled.items():
                self._transport.expel(agent, reason)
        raise TooFewAgents(lost or dict.fromkeys(drawn, GARBLED))

    def finish(self) -> None:
        """Hand the final policy to agents of other owners."""
        if self._transport.remote:
            present = self._transport.available()
            self._cohort(present).greet(dict.fromkeys(present, Finish(self.shared.snapshot())))

    def save(self) -> Saved:
        """Later iterations change nothing in what this returns."""
        return {
            "shared": trees.saved(self.shared.blocks()),
            "state": trees.saved(self.state),
            "catch_up": self._catch_up.save(),
        }

    def restore(self, saved: Saved) -> None:
        self.shared = self._rules.from_saved(saved["shared"])
        self.state = trees.restored(self.state, saved["state"])
        self._catch_up.restore(saved["catch_up"])

    def _cohort(self, drawn: list[int]) -> Cohort:
        return Cohort(self._transport, self._rules, self.shared.iteration, drawn, self._traffic)

    def _attempt(self, cohort: Cohort) -> Outcome:
        iteration, dialogue = self.shared.iteration, Dialogue(self._rules, self.shared, cohort)
        try:
            sealed, repaired = self._sample(cohort)
            summary = dialogue.summary(sealed)
            participants, samples = cohort.members, round(dialogue.stretch * cohort.weight)
            broadcast, step = self._step(dialogue, summary.sum.asked, samples)
            ending = dialogue.finish() if broadcast else b""
        except (TooFewAgents, Incomplete, Garbled):
            self._lose(list(cohort.drawn))
            raise
        finally:
            self._enrolment.forget(cohort.lost)
        self._lose(list(cohort.lost if broadcast else cohort.drawn))

        heard = (broadcast, *dialogue.heard) if broadcast else ()
        normaliser = self._move_normaliser(summary.sum.asked)
        update = Update(step.size, normaliser, bool(self.state.restart_due), ending, heard)
        self._catch_up.record(iteration, update, cohort.members if broadcast else [])
        self.shared = self._rules.advance(self.shared, update)
        if update.restart:
            self.state = ServerState(self._rules.algorithm.server_state, self.state.moments)
        traffic, self._traffic = self._traffic, Traffic()
        episodes = summary.sum.asked.episodes
        return Outcome(
            iteration,
            participants,
            samples,
            int(episodes.ended),
            episodes.mean_return,
            episodes.means(self._settings.measured),
            step,
            cohort.lost,
            repaired,
            traffic,
            *_shown(summary, participants),
        )

    def _draw(self) -> list[int]:
        available, settings = self._transport.available(), self._settings
        self._lose(sorted(self._catch_up.active() - set(available)))
        self._enrolment.forget(set(range(settings.agents)) - set(available))
        if len(available) < self._transport.minimum:
            raise TooFewAgents({})
        count = min(len(available), settings.drawn)
        random = Stream.SELECTION.generator(settings.seed, self.shared.iteration)
        return sorted(random.choice(available, count, replace=False).tolist())

    def _lose(self, agents: list[int]) -> None:
        if agents:
            self.state = self.state._replace(restart_due=True)
            self._catch_up.forget(agents)

    def _sample(self, cohort: Cohort) -> tuple[dict[int, bytes], list[int]]:
        """The sealed reports, and the agents that first had to be sent the state whole."""
        roll = self._enrolment.call_roll(cohort) if self._rules.aggregation.hides else b""
        called = cohort.members
        sealed = cohort.deliver(self._catch_up.requests(self.shared, called, roll))
        repaired = [agent for agent in called if cohort.lost.get(agent) == OUT_OF_SYNC]
        if repaired:
            self._lose(repaired)
            sealed |= cohort.deliver(self._catch_up.requests(self.shared, repaired, roll))
        return sealed, repaired

    def _step(self, dialogue: Dialogue, summary: Summary, samples: int) -> tuple[bytes, Step]:
        """The broadcast, and the step to take along its direction."""
        rules, shared, sizes = self._rules, self.shared, summary.sizes
        standard = Standard.of(sizes, samples) if isinstance(sizes, Sizes) else Standard()
        sendable = [min(max(number, -1e38), 1e38) for number in (*standard, dialogue.stretch)]
        terms = dialogue.pooled(
            lambda riding: Contribute(riding, *sendable), rules.algorithm.uplink(shared.iteration)
        )
        state, proposal = rules.algorithm.combine(self.state.algorithm, shared, terms, dialogue.ask)
        broadcast = rules.broadcast(shared, proposal.broadcast)
        try:
            rules.received(shared, broadcast)
        except InputError:
            return b"", Step(skipped="the direction is too large or not finite")
        probe = partial(dialogue.probe, broadcast)
        step = step_size.choose(self._settings, shared.iteration, proposal.curvature, probe)
        self.state = self.state._replace(algorithm=state)
        return broadcast, replace(step, metrics=proposal.metrics)

    def _move_normaliser(self, summary: Summary) -> bytes:
        if not isinstance(summary.increments, Increments):
            return b""
        normaliser, bits = self.shared.normaliser, moments.bits(self.shared.iteration)
        seen = self.state.moments.extended(summary.increments, normaliser, bits)
        self.state = self.state._replace(moments=seen)
        return moments.encode(seen.mean, seen.spread, normaliser)


def _shown(
    total: Total[Reply[Summary]], agents: list[int]
) -> tuple[dict[int, float | None], list[int]]:
    def is_wild(reply: Reply[Summary]) -> bool:
        return isinstance(seen := reply.asked.increments, Increments) and seen.wild > 0

    return (
        {agent: reply.asked.episodes.mean_return for agent, reply in total.terms.items()},
        [agent for agent in agents if is_wild(total.terms.get(agent, total.sum))],
    )
