"""An agent: it takes a request as bytes and gives a reply as bytes. Its samples stay here."""

from collections.abc import Iterator
from copy import copy
from typing import Any

import numpy as np

from fednpg import trees
from fednpg.algorithms.base import Shared, Vector
from fednpg.arrays import Saved
from fednpg.collectors.base import Behaviour, Collector
from fednpg.errors import InputError
from fednpg.federation import messages, moments
from fednpg.federation.messages import (
    Answer,
    Begin,
    Measure,
    Message,
    OutOfSync,
    Probe,
    Question,
    Report,
    Resync,
)
from fednpg.federation.rules import Rules
from fednpg.learning.advantages import is_flawless, standardised
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.surrogate import Surrogate
from fednpg.policy.normaliser import Moments

_HUGE = 1e30  # the KL that stands for an overflow


class Agent:
    def __init__(self, index: int, collector: Collector, rules: Rules, seed: int | None) -> None:
        """`seed` fixes its episodes, actions and critic. With None, nobody can repeat them."""
        self.index, self.rules, self._algorithm = index, rules, rules.algorithm
        self._sampler = collector
        self._critic = OwnCritic(rules.spaces.features, rules.learning, index, seed)
        self._moments = Moments.empty(rules.spaces.features)
        self.shared = rules.initial
        self.state = self._algorithm.initial_agent_state()
        self._held: bytes | None = None  # this iteration's broadcast, until its update arrives
        self.problem: Surrogate | None = None
        self._sent: Any = None
        # The last iteration that it began, and itself as it was before that.
        self._before: tuple[int, Agent] | None = None

    def handle(self, data: bytes) -> bytes:
        stamp = data[: messages.STAMP_BYTES]
        return messages.pack(stamp, self._reply(messages.unpack(data), exchange=stamp[-1]))

    def save(self, iteration: int) -> Saved:
        """Its state before this iteration, which an error may have cut short."""
        if self._before and self._before[0] == iteration:
            return self._before[1].save(iteration)
        return {
            "sampler": self._sampler.save(),
            "critic": self._critic.save(),
            "moments": vars(self._moments),
            "state": trees.saved(self.state),
            "shared": self.shared.save(),
            "held": np.frombuffer(self._held or b"", np.uint8),
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """It pauses after each step that it replays, and says if the replay fails."""
        self._critic.restore(saved["critic"])
        self._moments = Moments(**saved["moments"])
        self.state = trees.restored(self.state, saved.get("state", {}))
        self.shared = self.shared.restored(saved["shared"])
        self._held = saved["held"].tobytes() or None
        yield from self._sampler.restore(saved.get("sampler", {}))

    def _remember(self, iteration: int) -> None:
        past = copy(self)
        past._sampler, past._critic = copy(self._sampler), copy(self._critic)
        past._before = past.problem = None
        self._before = iteration, past

    def _reply(self, request: Message, exchange: int) -> Message:
        if isinstance(request, Begin):
            shared = self._caught_up(request)
            return OutOfSync() if shared is None else self._sample(shared)
        if isinstance(request, Resync):
            if request.last is None:
                self.state = self._algorithm.initial_agent_state()
            elif request.last != (self.shared.iteration if self._held else 0):
                return OutOfSync()
            return self._sample(self.rules.from_snapshot(request.iteration, request.snapshot))
        if self.problem is None:
            return OutOfSync()
        if isinstance(request, Question):
            rules, key = self.rules, (self.shared.iteration, exchange)
            question = rules.decode(request.payload, rules.vector, *key)
            answer = Vector(self._algorithm.answer(self.problem, question.values))
            return Answer(rules.encode(answer, *key, self.index))
        if isinstance(request, Probe):
            return self._measure(self.problem, request)
        raise InputError(f"an agent takes no {type(request).__name__}")

    def _caught_up(self, request: Begin) -> Shared | None:
        shared, updates = self.shared, list(request.updates)
        if (bool(updates) and updates[0].broadcast is None) != (self._held is not None):
            return None
        if self._held is not None:
            updates[0] = updates[0]._replace(broadcast=self._held)
        for update in updates:
            shared = self.rules.advance(shared, update)
        return shared if shared.digest[: messages.DIGEST_BYTES] == request.digest else None

    def _sample(self, shared: Shared) -> Report:
        rules, learning, iteration = self.rules, self.rules.learning, shared.iteration
        self._remember(iteration)
        self.shared, self._held = shared, None
        steps = learning.steps_of(self.index)
        batch = self._sampler.collect(
            Behaviour(rules.network, shared.parameters, shared.normaliser), steps, iteration
        )

        inputs = batch.normalised(shared.normaliser)
        raw = self._critic.learn(inputs, iteration)
        estimates = standardised(raw) if learning.standardise else raw.astype(np.float32)
        # A categorical policy must go on sharpening, or its likeliest actions stay untried.
        if not rules.network.groups and is_flawless(batch):
            estimates = np.zeros_like(estimates)
        self.problem = Surrogate(
            rules.network,
            shared.parameters,
            inputs.observations,
            batch.choices,
            estimates,
            learning.std_rate,
        )
        self.state, message = self._algorithm.contribute(
            self.state, shared, self.problem, self.index
        )
        key = (iteration, 0, self.index)
        payload = rules.encode(message, *key)
        self._sent = rules.decode(payload, self._algorithm.uplink(iteration), *key)

        seen = self._moments = Moments.pooled([self._moments, Moments.of(batch.observations)])
        due = rules.moments_due(iteration)
        return Report(
            samples=steps,
            episodes=len(batch.returns),
            return_mean=float(np.mean(batch.returns)) if len(batch.returns) else None,
            moments=moments.encode(seen.mean, seen.std, shared.normaliser) if due else b"",
            payload=payload,
        )

    def _measure(self, problem: Surrogate, request: Probe) -> Message:
        if request.broadcast is not None and self._held is None:
            broadcast, _, _ = self.rules.received(self.shared, request.broadcast)
            self.state = self._algorithm.settle(self.state, self._sent, broadcast)
            self._held, self._sent = request.broadcast, None
        if self._held is None:
            return OutOfSync()
        gain, kl = problem.measure(self.rules.stepped(self.shared, self._held, request.size))
        return Measure(gain, max(kl, 0.0)) if abs(gain) + kl < _HUGE else Measure(0.0, _HUGE)
