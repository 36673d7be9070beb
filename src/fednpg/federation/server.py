"""The server's side of one iteration, for any algorithm and any engine."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fednpg import trees
from fednpg.aggregation.base import Total
from fednpg.arrays import Saved
from fednpg.config import Settings
from fednpg.errors import InputError
from fednpg.federation import moments, step_size
from fednpg.federation.catch_up import CatchUp
from fednpg.federation.cohort import OUT_OF_SYNC, Cohort, Traffic
from fednpg.federation.dialogue import Dialogue
from fednpg.federation.messages import Contribute, Update
from fednpg.federation.rules import Rules
from fednpg.federation.step_size import Step
from fednpg.federation.terms import Episodes, Reply, Summary
from fednpg.federation.transport import TooFewAgents, Transport
from fednpg.learning.calibration import Sizes, Standard
from fednpg.learning.moments import Increments, Moments
from fednpg.policy.saved import Policy
from fednpg.streams import Stream


@dataclass(frozen=True)
class Outcome:
    iteration: int
    participants: list[int]  # the agents whose reports were accepted
    samples: int
    episodes: Episodes
    step: Step
    left_out: dict[int, str]
    repaired: list[int]
    traffic: Traffic
    # These two need an aggregation that shows each agent's term.
    agent_returns: dict[int, float | None]
    wild: list[int]  # the agents that observed a value far beyond the usual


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

    def policy(self) -> Policy:
        rules, shared = self._rules, self.shared
        samples, done = self.state.moments.samples, shared.iteration - 1
        return Policy(
            rules.spaces, rules.network, shared.parameters, shared.normaliser, samples, done
        )

    def iterate(self) -> Outcome:
        """Raises `TooFewAgents` if it cannot. The same iteration may then be tried again."""
        iteration, drawn = self.shared.iteration, self._draw()
        cohort = Cohort(self._transport, self._rules, iteration, drawn, self._traffic)
        dialogue = Dialogue(self._rules, self.shared, cohort)
        try:
            sealed, repaired = self._sample(cohort)
            summary = dialogue.summary(sealed)
            participants, samples = cohort.members, cohort.samples
            broadcast, step = self._step(dialogue, summary.sum.asked, samples)
            ending = dialogue.finish() if broadcast else b""
        except TooFewAgents:
            self._lose(drawn)
            raise
        self._lose(list(cohort.lost) if broadcast else drawn)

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
            episodes,
            step,
            cohort.lost,
            repaired,
            traffic,
            *_shown(summary),
        )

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

    def _draw(self) -> list[int]:
        available, settings = self._transport.available(), self._settings
        self._lose(sorted(self._catch_up.active() - set(available)))
        if len(available) < self._transport.minimum:
            raise TooFewAgents({})
        count = min(
            len(available), max(1, math.floor(settings.participation * settings.agents + 0.5))
        )
        random = Stream.SELECTION.generator(settings.seed, self.shared.iteration)
        return sorted(random.choice(available, count, replace=False).tolist())

    def _lose(self, agents: list[int]) -> None:
        if agents:
            self.state = self.state._replace(restart_due=True)
            self._catch_up.forget(agents)

    def _sample(self, cohort: Cohort) -> tuple[dict[int, bytes], list[int]]:
        """The sealed reports, and the agents that first had to be sent the state whole."""
        sealed = cohort.deliver(self._catch_up.requests(self.shared, cohort.members))
        repaired = [agent for agent, why in cohort.lost.items() if why == OUT_OF_SYNC]
        if repaired:
            self._lose(repaired)
            sealed |= cohort.deliver(self._catch_up.requests(self.shared, repaired))
        return sealed, repaired

    def _step(self, dialogue: Dialogue, summary: Summary, samples: int) -> tuple[bytes, Step]:
        """The broadcast, and the step to take along its direction."""
        rules, shared, sizes = self._rules, self.shared, summary.sizes
        standard = Standard.of(sizes, samples) if isinstance(sizes, Sizes) else Standard()
        sendable = [min(max(number, -1e38), 1e38) for number in standard]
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
        return broadcast, step

    def _move_normaliser(self, summary: Summary) -> bytes:
        if not isinstance(summary.increments, Increments):
            return b""
        normaliser, bits = self.shared.normaliser, moments.bits(self.shared.iteration)
        seen = self.state.moments.extended(summary.increments, normaliser, bits)
        self.state = self.state._replace(moments=seen)
        return moments.encode(seen.mean, seen.spread, normaliser)


def _shown(total: Total[Reply[Summary]]) -> tuple[dict[int, float | None], list[int]]:
    each = {agent: reply.asked for agent, reply in total.terms.items()}
    seen = {agent: it.increments for agent, it in each.items()}
    return (
        {agent: it.episodes.mean_return for agent, it in each.items()},
        [agent for agent, it in seen.items() if isinstance(it, Increments) and it.wild],
    )
