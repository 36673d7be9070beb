"""The server's side of one iteration, for any algorithm and any engine."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fednpg import trees
from fednpg.algorithms.base import Reply, Vector, pooled
from fednpg.arrays import Array, Saved
from fednpg.config import Settings
from fednpg.errors import InputError
from fednpg.federation import moments, step_size
from fednpg.federation.catch_up import CatchUp
from fednpg.federation.exchange import OUT_OF_SYNC, Exchanges, Expected, TooFewAgents, Transport
from fednpg.federation.messages import Answer, Measure, Message, Probe, Question, Report, Update
from fednpg.federation.rules import Rules
from fednpg.federation.step_size import Step
from fednpg.policy.normaliser import Moments
from fednpg.policy.saved import Policy
from fednpg.streams import Stream


@dataclass(frozen=True)
class Participant:
    """An agent whose report was accepted."""

    reply: Reply
    episodes: int
    return_mean: float | None
    moments: tuple[Array, Array] | None


@dataclass(frozen=True)
class Outcome:
    iteration: int
    participants: dict[int, Participant]
    step: Step
    left_out: dict[int, str]
    repaired: list[int]
    bytes_up: int
    bytes_down: int


class Server:
    def __init__(
        self,
        settings: Settings,
        rules: Rules,
        transport: Transport,
        start: Policy | None = None,
    ) -> None:
        self._settings, self._rules, self._transport = settings, rules, transport
        self._algorithm = rules.algorithm
        self.shared = rules.initial
        self.state = self._algorithm.initial_server_state()
        self._catch_up = CatchUp(rules, from_seed=start is None)
        self._void_bytes = 0, 0  # up and down, in attempts that did not count
        self._samples = np.zeros(settings.agents)
        # The latest moments of each agent's observations. The last row is the starting policy's.
        rows = settings.agents + 1
        self._counts, self._moments = np.zeros(rows), np.zeros((rows, 2, rules.spaces.features))
        if start is not None:
            self.shared = replace(
                self.shared, parameters=start.parameters, normaliser=start.normaliser
            )
            self._counts[-1], self._moments[-1] = (
                start.samples,
                (start.normaliser.mean, start.normaliser.scale),
            )

    def policy(self) -> Policy:
        rules, shared = self._rules, self.shared
        return Policy(
            rules.spaces,
            rules.network,
            shared.parameters,
            shared.normaliser,
            self._counts.sum(),
            shared.iteration - 1,
        )

    def iterate(self) -> Outcome:
        """Raises `TooFewAgents` if it cannot. The same iteration may then be tried again."""
        iteration, drawn = self.shared.iteration, self._draw()
        needed = min(self._transport.minimum, len(drawn))
        exchanges = Exchanges(self._transport, iteration)
        exchanges.bytes_up, exchanges.bytes_down = self._void_bytes
        participants = self._collect(exchanges, drawn)
        repaired = [agent for agent, why in exchanges.lost.items() if why == OUT_OF_SYNC]
        if repaired:
            self._forget(repaired)
            participants = dict(sorted((participants | self._collect(exchanges, repaired)).items()))
        self._forget(list(exchanges.lost))

        try:
            replies = [one.reply for one in participants.values()]
            broadcast, step = self._step(exchanges, replies, needed)
        except TooFewAgents:
            self._forget(drawn)
            self._void_bytes = exchanges.bytes_up, exchanges.bytes_down
            raise
        self._void_bytes = 0, 0
        completed = {agent for agent in participants if broadcast and agent not in exchanges.lost}
        self._forget([agent for agent in participants if agent not in completed])

        update = Update(step.size, self._pool_moments(participants), broadcast)
        self._catch_up.record(iteration, update, completed)
        self.shared = self._rules.advance(self.shared, update)
        return Outcome(
            iteration,
            participants,
            step,
            exchanges.lost,
            repaired,
            exchanges.bytes_up,
            exchanges.bytes_down,
        )

    def save(self) -> Saved:
        """Later iterations change nothing in what this returns."""
        return {
            "shared": self.shared.save(),
            "state": trees.saved(self.state),
            "catch_up": self._catch_up.save(),
            "samples": self._samples,
            "counts": self._counts,
            "moments": self._moments,
        }

    def restore(self, saved: Saved) -> None:
        self.shared = self.shared.restored(saved["shared"])
        self.state = trees.restored(self.state, saved.get("state", {}))
        self._catch_up.restore(saved["catch_up"])
        self._samples, self._counts, self._moments = (
            np.array(saved[name]) for name in ("samples", "counts", "moments")
        )

    def _draw(self) -> list[int]:
        available, settings = self._transport.available(), self._settings
        if len(available) < self._transport.minimum:
            raise TooFewAgents({})
        count = min(
            len(available), max(1, math.floor(settings.participation * settings.agents + 0.5))
        )
        random = Stream.SELECTION.generator(settings.seed, self.shared.iteration)
        return sorted(random.choice(available, count, replace=False).tolist())

    def _forget(self, agents: list[int]) -> None:
        if agents:
            self.state = self._algorithm.forget(self.state, agents)
            self._catch_up.forget(agents)

    def _collect(self, exchanges: Exchanges, agents: list[int]) -> dict[int, Participant]:
        rules, shared, iteration = self._rules, self.shared, self.shared.iteration

        def read(agent: int, report: Report) -> Participant:
            if report.samples != (steps := self._settings.steps_of(agent)):
                raise InputError(f"a report claims {report.samples:,} samples, not {steps:,}")
            if report.episodes > report.samples or (report.episodes == 0) != (
                report.return_mean is None
            ):
                raise InputError("a report's episodes do not fit its samples and return")
            message = rules.decode(
                report.payload, self._algorithm.uplink(iteration), iteration, 0, agent
            )
            seen = (
                moments.decode(report.moments, shared.normaliser)
                if rules.moments_due(iteration)
                else None
            )
            return Participant(
                Reply(agent, report.samples, message), report.episodes, report.return_mean, seen
            )

        return exchanges.run(self._catch_up.requests(shared, agents), Report, read)

    def _step(self, exchanges: Exchanges, replies: list[Reply], needed: int) -> tuple[bytes, Step]:
        """The broadcast, and the step to take along its direction."""
        rules, shared = self._rules, self.shared
        samples = {reply.agent: reply.samples for reply in replies}

        def enough(received: list[Reply]) -> list[Reply]:
            if len(received) < needed:
                raise TooFewAgents(exchanges.lost)
            return received

        def run(
            request: Message, kind: type[Expected], read: Callable[[int, Expected], Any]
        ) -> list[Reply]:
            present = [agent for agent in samples if agent not in exchanges.lost]
            results = exchanges.run(dict.fromkeys(present, request), kind, read)
            return enough([Reply(agent, samples[agent], it) for agent, it in results.items()])

        def ask(vector: Array) -> list[Reply]:
            key = (shared.iteration, exchanges.count)

            def read(agent: int, answer: Answer) -> Any:
                return rules.decode(answer.payload, rules.vector, *key, agent)

            return run(Question(rules.encode(Vector(vector), *key)), Answer, read)

        proposal = self._algorithm.combine(self.state, shared, enough(replies), ask)
        payload = rules.encode(proposal.broadcast, shared.iteration)
        try:
            broadcast, _, _ = rules.received(shared, payload)
        except InputError:
            return b"", Step(skipped="the direction is too large or not finite")
        self.state = self._algorithm.record(self.state, replies, broadcast)
        first = exchanges.count

        def probe(size: float) -> Step:
            request = Probe(size, payload if exchanges.count == first else None)
            measures = run(request, Measure, lambda _, measure: measure)
            gain, kl = (float(pooled(measures, name)) for name in ("gain", "kl"))
            return Step(size, gain, kl)

        return payload, step_size.choose(
            self._settings, shared.iteration, proposal.curvature, probe
        )

    def _pool_moments(self, participants: dict[int, Participant]) -> bytes:
        """The move of the normaliser, if one is due. Absent agents count as they last reported."""
        reported = {agent: one for agent, one in participants.items() if one.moments is not None}
        self._samples = self._samples.copy()
        for agent, one in participants.items():
            self._samples[agent] += one.reply.samples
        if not reported:
            return b""
        self._counts, self._moments = self._counts.copy(), self._moments.copy()
        for agent, one in reported.items():
            self._counts[agent], self._moments[agent] = self._samples[agent], one.moments
        whole = Moments.pooled(
            [Moments(count, *row) for count, row in zip(self._counts, self._moments, strict=True)]
        )
        return moments.encode(whole.mean, whole.std, self.shared.normaliser)
