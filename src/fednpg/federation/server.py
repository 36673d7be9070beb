"""The server: it draws a cohort, runs an iteration, and adopts the result or tries again."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.base import CorruptSum
from fednpg.aggregation.layout import Nothing
from fednpg.aggregation.pipeline import Aggregation
from fednpg.aggregation.robust import Reputation
from fednpg.arrays import Array, Saved
from fednpg.combinations import byzantine, cohort_size, overruled, smallest_cohort
from fednpg.config import Settings
from fednpg.errors import AgentError, InputError
from fednpg.federation import cloning
from fednpg.federation.channel import ServerChannel
from fednpg.federation.cohort import (
    OUT_OF_SYNC,
    Cohort,
    Incomplete,
    TooFewAgents,
    Traffic,
    Transport,
)
from fednpg.federation.messages import POST, Clone, Finish, Update, stamp
from fednpg.federation.pace import Pacer
from fednpg.federation.private_round import round_of
from fednpg.federation.secure_cohort import CORRUPT, MAX_STRIKES, FaultIsolation, KeyExchange
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import Logged
from fednpg.federation.step_size import Step
from fednpg.federation.sync import CatchUp
from fednpg.learning.moments import Moments
from fednpg.policy.saved import Policy
from fednpg.streams import Stream

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome(Logged):
    iteration: int
    step: Step
    left_out: dict[int, str]
    repaired: list[int]
    traffic: Traffic
    distrusted: dict[int, str]  # under `--robust`, and why


class ServerState(NamedTuple):
    algorithm: object
    moments: Moments
    restart_due: bool  # an agent was lost since the last update
    reputation: Reputation | Nothing
    guesses: Array = np.zeros(0, np.uint8)  # the bytes of a secure sum's


class Server:
    def __init__(
        self, settings: Settings, spec: Spec, transport: Transport, start: Policy | None = None
    ) -> None:
        self._settings, self._spec, self._transport = settings, spec, transport
        self.shared = spec.states.initial
        if start is not None:
            self.shared = replace(
                self.shared, parameters=start.parameters, normaliser=start.normaliser
            )
        seen = Moments.behind(self.shared.normaliser, start.samples if start else 0.0)
        reputation = Aggregation(spec.learning).reputation()
        self.state = ServerState(spec.method.server_state, seen, False, reputation)
        for warning in overruled(settings):
            log.warning(warning)
        self._catch_up = CatchUp(spec.states, settings.agents, from_seed=start is None)
        self._traffic = Traffic()  # with that of any attempts that did not count
        self._keys, self._isolation = KeyExchange(transport), FaultIsolation()
        self._cloned = False
        self._pacer = Pacer(transport, settings.timeout)

    def policy(self) -> Policy:
        policy = self._spec.policy(self.shared, self.state.moments.samples)
        return replace(policy, wrappers=self._settings.wrapper)

    def clone(self, log_std: float | None) -> Policy:
        """Before iteration 1, fit the policy to the agents' logs. Those with none sit this out."""
        spec, transport = self._spec, self._transport
        holders = transport.with_demos()
        for _ in range(MAX_STRIKES):
            self._await_holders(holders)
            cohort = self._cohort(sorted(holders))
            asked = holders.values() if cohort.aggregation.hides else ()
            cohort.needed = needed = max([smallest_cohort(self._settings), *asked])
            if len(holders) < needed:
                why = (
                    f"only {len(holders)} of the agents have demos, and a sum needs {needed}, by "
                    "--min-sites or --robust; give demos to more of them, or to none"
                )
                if transport.remote and len(holders) >= smallest_cohort(self._settings):
                    why += f", or have those sites consent with --min-sites {len(holders)}"
                for agent in transport.available() if transport.remote else ():
                    transport.expel(agent, why)  # which is how a site hears a reason
                raise InputError(why)
            log.info("cloning the demos of %d of %d agents", len(holders), spec.learning.agents)
            try:
                listed = self._keys.list_participants(cohort) if cohort.aggregation.hides else b""
                first = cohort.deliver(dict.fromkeys(cohort.members, Clone(listed)))
                agents = ServerChannel(spec, cohort, self.shared, first)
                self.shared, seen = cloning.server_clone(spec, agents, log_std)
            except (TooFewAgents, Incomplete, CorruptSum):
                log.warning("cloning failed: %s", str(TooFewAgents(cohort.lost)) or CORRUPT)
                continue
            finally:
                self._keys.forget(cohort.lost)
            self.state, self._cloned = self.state._replace(moments=seen), True
            self._catch_up.forget(range(spec.learning.agents))
            return self.policy()
        raise AgentError(f"cloning failed {MAX_STRIKES} times, so the run has not started")

    def _await_holders(self, holders: Collection[int]) -> None:
        """Under secure aggregation, two fits that differed by a site would give its terms away."""
        deadline = time.monotonic() + self._settings.timeout
        while absent := sorted(set(holders) - set(self._transport.with_demos())):
            if time.monotonic() > deadline:
                raise AgentError(
                    f"agent {absent[0]} was lost during the fit to the demos, and has not come "
                    "back, so the run has not started. A fit without it would give its terms "
                    "away; start again with the same sites"
                )
            time.sleep(0.05)

    def iterate(self) -> Outcome:
        """Raises `TooFewAgents` if it cannot. The same iteration may then be tried again."""
        lost: dict[int, str] = {}
        for _ in range(self._settings.agents + MAX_STRIKES):
            drawn = self._draw()
            needed = self._needed(drawn)
            asked = self._isolation.narrowed(drawn, needed)
            cohort = self._cohort(self._pacer.cohort(asked, needed, self._post, self._lose))
            try:
                outcome = self._attempt(cohort)
                self._isolation.completed(cohort.members)
                return replace(outcome, left_out=lost | outcome.left_out)
            except Incomplete:
                expelled = self._isolation.failed(cohort.lost, cohort.silent)
            except CorruptSum:
                if len(drawn) == needed:
                    raise TooFewAgents(dict.fromkeys(drawn, CORRUPT)) from None
                expelled = self._isolation.corrupted(cohort.members)
            text = "a secure sum failed, so the agents sample iteration %d anew"
            log.warning(text, self.shared.iteration)
            lost |= cohort.lost | expelled
            for agent, reason in expelled.items():
                self._transport.expel(agent, reason)
        raise TooFewAgents(lost or dict.fromkeys(drawn, CORRUPT))

    def finish(self) -> None:
        """Hand the final policy to agents of other owners."""
        if self._transport.remote:
            present = self._transport.available()
            self._cohort(present).aside(dict.fromkeys(present, Finish(self.shared.snapshot())))

    def save(self) -> Saved:
        """Later iterations change nothing in what this returns."""
        return {
            "shared": trees.saved(self.shared.blocks()),
            "state": trees.saved(self.state),
            "catch_up": self._catch_up.save(),
            "cloned": int(self._cloned),
        }

    def restore(self, saved: Saved) -> None:
        self.shared = self._spec.states.from_saved(saved["shared"])
        self.state = trees.restored(self.state, saved["state"])
        self._catch_up.restore(saved["catch_up"])
        self._cloned = bool(saved.get("cloned"))

    def _draw(self) -> list[int]:
        available, settings = self._transport.available(), self._settings
        self._lose(sorted(self._catch_up.active() - set(available)))
        self._keys.forget(set(range(settings.agents)) - set(available))
        if len(available) < self._transport.minimum:
            raise TooFewAgents({})
        count = min(len(available), cohort_size(settings))
        random = Stream.SELECTION.generator(settings.seed, self.shared.iteration)
        return sorted(random.choice(available, count, replace=False).tolist())

    def _post(self, agents: list[int]) -> None:
        if agents:
            posts = self._catch_up.posts(self.shared, agents)
            self._transport.post(self._traffic.packed(posts, stamp(self.shared.iteration, POST)))

    def _cohort(self, drawn: list[int]) -> Cohort:
        past = self.state.reputation, self.state.guesses.tobytes()
        aggregation = Aggregation(self._spec.learning, None, None, *past)
        iteration, needed = self.shared.iteration, self._needed(drawn)
        return Cohort(self._transport, aggregation, iteration, drawn, needed, self._traffic)

    def _needed(self, drawn: list[int]) -> int:
        return max(min(self._transport.minimum, len(drawn)), smallest_cohort(self._settings))

    def _attempt(self, cohort: Cohort) -> Outcome:
        shared, spec = self.shared, self._spec
        play = round_of(spec).server
        settings = cloning.paced(self._settings, shared) if self._cloned else self._settings
        try:
            replies, repaired = self._begin(cohort)
            agents = ServerChannel(spec, cohort, shared, replies)
            decision = play(settings, spec, shared, *self.state[:2], agents)
        except (TooFewAgents, Incomplete, CorruptSum):
            self._lose(list(cohort.drawn))
            raise
        finally:
            self._keys.forget(cohort.lost)

        broadcast = decision.broadcast
        self._lose(list(cohort.lost if broadcast else cohort.drawn))
        heard, ending = ((broadcast, *agents.heard), agents.unsent) if broadcast else ((), b"")
        restart = bool(self.state.restart_due)
        update = Update(decision.step.size, decision.normaliser, restart, ending, heard)
        self._catch_up.record(shared.iteration, update, cohort.members if broadcast else [])
        self.shared = spec.states.advance(shared, update)
        state = spec.method.server_state if restart else decision.algorithm
        reputation = cohort.aggregation.reputation()
        seen, past = decision.moments, self.state
        if isinstance(past.reputation, Reputation):
            f = byzantine(spec.learning)
            seen = seen._replace(
                samples=past.reputation.remembered(past.moments.samples, seen.samples, f)
            )
        guesses = np.frombuffer(cohort.aggregation.guesses(), np.uint8)
        self.state = ServerState(state, seen, False, reputation, guesses)
        traffic, self._traffic = self._traffic, Traffic()
        return Outcome(
            **vars(decision.logged),
            iteration=shared.iteration,
            step=decision.step,
            left_out=cohort.lost,
            repaired=repaired,
            traffic=traffic,
            distrusted=reputation.named() if isinstance(reputation, Reputation) else {},
        )

    def _begin(self, cohort: Cohort) -> tuple[dict[int, bytes], list[int]]:
        """The first replies, and the agents that had to be sent the state whole for them."""
        listed = self._keys.list_participants(cohort) if cohort.aggregation.hides else b""
        called = cohort.members
        replies = cohort.deliver(self._catch_up.requests(self.shared, called, listed))
        repaired = [agent for agent in called if cohort.lost.get(agent) == OUT_OF_SYNC]
        if repaired:
            self._lose(repaired)
            replies |= cohort.deliver(self._catch_up.requests(self.shared, repaired, listed))
        return replies, repaired

    def _lose(self, agents: list[int]) -> None:
        if agents:
            self.state = self.state._replace(restart_due=True)
            self._catch_up.forget(agents)
