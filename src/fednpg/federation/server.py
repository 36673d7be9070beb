"""The server: it draws a cohort, runs an iteration, and adopts the result or tries again."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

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
    describe_losses,
)
from fednpg.federation.messages import POST, Clone, Finish, Update, stamp
from fednpg.federation.pace import Pacer
from fednpg.federation.private_round import round_of
from fednpg.federation.returns import LatestReports, means
from fednpg.federation.round import Decision
from fednpg.federation.secure_cohort import CORRUPT, MAX_STRIKES, FaultIsolation, KeyExchange
from fednpg.federation.spec import Spec
from fednpg.federation.statistics import BatchStatistics
from fednpg.federation.step_size import Step
from fednpg.federation.sync import CatchUp
from fednpg.learning.moments import Moments
from fednpg.policy.saved import Policy
from fednpg.streams import Stream

_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Outcome(BatchStatistics):
    """What a completed iteration gives to the metrics, beside the statistics of its batches.

    Attributes:
        iteration: The iteration's number.
        step: The step that it took.
        left_out: The agents that failed in it, each with the reason.
        repaired: The agents that were out of sync, and so were sent the shared state whole.
        traffic: Its bytes, with those of any attempts that did not count.
        distrusted: Under `--robust`, the agents that are distrusted, each with the reason.
    """

    iteration: int
    step: Step
    left_out: dict[int, str]
    repaired: list[int]
    traffic: Traffic
    distrusted: dict[int, str]


class ServerState(NamedTuple):
    """What the server alone carries between iterations. The names are keys in checkpoints.

    Attributes:
        algorithm: The state of the algorithm's server half.
        moments: The moments of all observations so far.
        restart_due: Whether an agent was lost since the last update, so that the algorithm must
            restart.
        reputation: Under `--robust`, how far each agent is trusted.
        guesses: Under secure aggregation, the bytes of the guesses of how large vectors will be.
    """

    algorithm: object
    moments: Moments
    restart_due: bool
    reputation: Reputation | Nothing
    guesses: Array = np.zeros(0, np.uint8)


class Server:
    """What drives the agents through a run, one call of `iterate` for each iteration.

    Attributes:
        shared: The shared state, which the next iteration starts from.
        state: What the server alone carries between iterations.
    """

    def __init__(
        self, settings: Settings, spec: Spec, transport: Transport, start: Policy | None = None
    ) -> None:
        """Make the server of a run that starts from the policy `start`, or else from the seed."""
        self._settings = settings
        self._spec = spec
        self._transport = transport

        self.shared = spec.states.initial
        samples = 0.0
        if start is not None:
            self.shared = spec.with_policy(self.shared, start)
            samples = start.samples
        self.state = ServerState(
            algorithm=spec.method.server_state,
            moments=Moments.behind(self.shared.normaliser, samples),
            restart_due=False,
            reputation=Aggregation(spec.learning).reputation(),
        )
        for warning in overruled(settings):
            log.warning(warning)

        self._catch_up = CatchUp(spec.states, settings.agents, from_seed=start is None)
        self._keys = KeyExchange(transport)
        self._isolation = FaultIsolation()
        self._pacer = Pacer(transport, settings.timeout)
        self._traffic = Traffic()  # This counts the bytes since the last completed iteration.
        self._cloned = False
        self._reports = LatestReports.none(settings.agents, spec.tally_rows)

    def policy(self) -> Policy:
        """Give the shared policy as it is now."""
        policy = self._spec.policy(self.shared, self.state.moments.samples)
        return replace(policy, wrappers=self._settings.wrapper)

    def go_back_to(self, policy: Policy) -> None:
        """Make an earlier policy of this run the shared one. The iterations' count goes on."""
        renormalised = self._spec.states.renormalised(self.shared, policy.normaliser)
        self.shared = self._spec.with_policy(renormalised, policy)
        self.state = self.state._replace(moments=Moments.behind(policy.normaliser, policy.samples))
        self._forget(list(range(self._settings.agents)))

    # Behaviour cloning.

    def clone(self, log_std: float | None) -> Policy:
        """Fit the policy to the agents' logs before iteration 1, and give it.

        Agents with no logs sit this out. `log_std` is the user's floor for the exploration, if any.
        """
        agents = self._spec.learning.agents
        holders = self._transport.with_demos()
        for _ in range(MAX_STRIKES):
            self._wait_for_holders(holders)
            cohort = self._cohort(sorted(holders))
            cohort.needed = smallest_cohort(self._settings)
            if cohort.aggregation.hides:  # Each site has a smallest secure sum that it joins.
                cohort.needed = max([cohort.needed, *holders.values()])
            if len(holders) < cohort.needed:
                self._refuse_to_clone(len(holders), cohort.needed)

            log.info("cloning the demos of %d of %d agents", len(holders), agents)
            try:
                replies = cohort.deliver_to_all(Clone(self._list_participants(cohort)))
                channel = ServerChannel(self._spec, cohort, self.shared, replies)
                self.shared, moments = cloning.server_clone(self._spec, channel, log_std)
            except (TooFewAgents, Incomplete, CorruptSum):
                log.warning("cloning failed: %s", describe_losses(cohort.lost) or CORRUPT)
                continue
            finally:
                self._keys.forget(cohort.lost)

            self.state = self.state._replace(moments=moments)
            self._cloned = True
            self._catch_up.forget(range(agents))  # No agent can derive the clone from the seed.
            return self.policy()
        raise AgentError(f"cloning failed {MAX_STRIKES} times, so the run has not started")

    def _wait_for_holders(self, holders: Collection[int]) -> None:
        """Wait until all these holders of logs are present, or raise an `AgentError`.

        Under secure aggregation, two fits that differed by a site would give its terms away.
        """
        deadline = time.monotonic() + self._settings.timeout
        while True:
            absent = set(holders) - set(self._transport.with_demos())
            if not absent:
                return
            if time.monotonic() > deadline:
                raise AgentError(
                    f"agent {min(absent)} was lost during the fit to the demos, and has not come "
                    "back, so the run has not started. A fit without it would give its terms "
                    "away; start again with the same sites"
                )
            time.sleep(_POLL_SECONDS)

    def _refuse_to_clone(self, holders: int, needed: int) -> NoReturn:
        """Raise an `InputError`, since too few agents have logs, and tell any sites why."""
        reason = (
            f"only {holders} of the agents have demos, and a sum needs {needed}, by "
            "--min-sites or --robust; give demos to more of them, or to none"
        )
        if self._transport.remote:
            if holders >= smallest_cohort(self._settings):
                reason += f", or have those sites consent with --min-sites {holders}"
            for agent in self._transport.available():
                self._transport.expel(agent, reason)  # Only an expelled site is told a reason.
        raise InputError(reason)

    # An iteration.

    def iterate(self) -> Outcome:
        """Run one iteration, and move the shared state on.

        If a secure sum fails, the agents sample anew in another attempt. If too few agents are
        left, this raises `TooFewAgents`, and the same iteration may then be tried again.
        """
        lost: dict[int, str] = {}
        for _ in range(self._settings.agents + MAX_STRIKES):
            drawn = self._draw()
            needed = self._needed(drawn)
            asked = self._isolation.narrowed(drawn, needed)
            ready = self._pacer.wait_for_batches(asked, needed, self._post, self._forget)
            cohort = self._cohort(ready)
            try:
                outcome = self._attempt(cohort)
            except Incomplete:
                expelled = self._isolation.failed(cohort.lost, cohort.silent)
            except CorruptSum:
                if len(drawn) == needed:  # No agent can sit out, so no search can find the culprit.
                    raise TooFewAgents(dict.fromkeys(drawn, CORRUPT)) from None
                expelled = self._isolation.corrupted(cohort.members)
            else:
                self._isolation.completed(cohort.members)
                return replace(outcome, left_out=lost | outcome.left_out)

            log.warning(
                "a secure sum failed, so the agents sample iteration %d anew", self.shared.iteration
            )
            lost |= cohort.lost | expelled
            for agent, reason in expelled.items():
                self._transport.expel(agent, reason)
        raise TooFewAgents(lost or dict.fromkeys(drawn, CORRUPT))

    def _draw(self) -> list[int]:
        """Forget the agents that have left, and draw the iteration's agents from the rest."""
        settings = self._settings
        available = self._transport.available()
        self._forget(sorted(self._catch_up.active() - set(available)))
        self._keys.forget(set(range(settings.agents)) - set(available))
        if len(available) < self._transport.minimum:
            raise TooFewAgents({})
        count = min(len(available), cohort_size(settings))
        random = Stream.SELECTION.generator(settings.seed, self.shared.iteration)
        return sorted(random.choice(available, count, replace=False).tolist())

    def _needed(self, drawn: list[int]) -> int:
        """Give the fewest of the drawn agents that an attempt goes on with."""
        quorum = min(self._transport.minimum, len(drawn))
        return max(quorum, smallest_cohort(self._settings))

    def _post(self, agents: list[int]) -> None:
        """Bring some agents up to date without waiting, so that they sample at their own pace."""
        if agents:
            posts = self._catch_up.posts(self.shared, agents)
            packed = self._traffic.pack_and_count(posts, stamp(self.shared.iteration, POST))
            self._transport.post(packed)

    def _forget(self, agents: list[int]) -> None:
        """Assume nothing more of these agents' state. The algorithm then restarts everywhere."""
        if agents:
            self.state = self.state._replace(restart_due=True)
            self._catch_up.forget(agents)

    def _cohort(self, drawn: list[int]) -> Cohort:
        aggregation = Aggregation(
            self._spec.learning,
            reputation=self.state.reputation,
            guesses=self.state.guesses.tobytes(),
        )
        return Cohort(
            self._transport,
            aggregation,
            iteration=self.shared.iteration,
            drawn=drawn,
            needed=self._needed(drawn),
            traffic=self._traffic,
        )

    def _list_participants(self, cohort: Cohort) -> bytes:
        """Exchange keys, and give who is in the secure sums. Other runs get empty bytes."""
        return self._keys.list_participants(cohort) if cohort.aggregation.hides else b""

    def _attempt(self, cohort: Cohort) -> Outcome:
        """Run the iteration with this cohort, and adopt its result unless it raises."""
        spec = self._spec
        shared = self.shared
        settings = self._settings
        if self._cloned:
            settings = cloning.ramped(settings, shared.iteration)
        try:
            replies, repaired = self._begin(cohort)
            agents = ServerChannel(spec, cohort, shared, replies)
            decision = round_of(spec).server(
                settings, spec, shared, self.state.algorithm, self.state.moments, agents
            )
        except (TooFewAgents, Incomplete, CorruptSum):
            self._forget(list(cohort.drawn))
            raise
        finally:
            self._keys.forget(cohort.lost)

        self._advance_shared_state(decision, agents)
        self.state = self._next_state(decision, cohort.aggregation)

        traffic = self._traffic
        self._traffic = Traffic()
        reputation = self.state.reputation
        return Outcome(
            **vars(self._over_all_agents(decision.statistics, shared.iteration)),
            iteration=shared.iteration,
            step=decision.step,
            left_out=cohort.lost,
            repaired=repaired,
            traffic=traffic,
            distrusted=reputation.named() if isinstance(reputation, Reputation) else {},
        )

    def _over_all_agents(self, drawn: BatchStatistics, iteration: int) -> BatchStatistics:
        """Have the return and the entries of `info` count the agents that were not drawn too."""
        if not drawn.tallies or cohort_size(self._settings) == self._settings.agents:
            return drawn
        self._reports = self._reports.extended(drawn.tallies, iteration)
        if drawn.mean_return is None:
            return drawn
        total = self._reports.total(self._transport.available(), iteration)
        mean_return, info = means(total, self._spec.learning.measured)
        return replace(drawn, mean_return=mean_return, info=info)

    def _begin(self, cohort: Cohort) -> tuple[dict[int, bytes], list[int]]:
        """Ask the cohort to sample. Give the replies, and the agents that were out of sync.

        Those agents are asked once more, with the shared state whole.
        """
        participants = self._list_participants(cohort)
        asked = cohort.members
        replies = cohort.deliver(self._catch_up.requests(self.shared, asked, participants))
        repaired = [agent for agent in asked if cohort.lost.get(agent) == OUT_OF_SYNC]
        if repaired:
            self._forget(repaired)
            replies |= cohort.deliver(self._catch_up.requests(self.shared, repaired, participants))
        return replies, repaired

    def _advance_shared_state(self, decision: Decision, agents: ServerChannel) -> None:
        """Make the iteration's update, keep it for the agents, and apply it."""
        cohort = agents.cohort
        if decision.broadcast:
            self._forget(list(cohort.lost))
            completed = cohort.members
            messages: tuple[bytes, ...] = (decision.broadcast, *agents.fit_messages)
            last_fit_message = agents.unsent_fit_message
        else:
            # With no broadcast, every agent was left in the middle of the iteration.
            self._forget(list(cohort.drawn))
            completed = []
            messages = ()
            last_fit_message = b""
        update = Update(
            size=decision.step.size,
            normaliser=decision.normaliser,
            restart=bool(self.state.restart_due),
            last_fit_message=last_fit_message,
            messages=messages,
        )
        self._catch_up.record(self.shared.iteration, update, completed)
        self.shared = self._spec.states.advance(self.shared, update)

    def _next_state(self, decision: Decision, aggregation: Aggregation) -> ServerState:
        """Give the server's own state after an iteration whose update has been made."""
        past = self.state
        moments = decision.moments
        if isinstance(past.reputation, Reputation):
            liars = byzantine(self._spec.learning)
            samples = past.reputation.remembered(past.moments.samples, moments.samples, liars)
            moments = moments._replace(samples=samples)
        return ServerState(
            algorithm=self._spec.method.server_state if past.restart_due else decision.algorithm,
            moments=moments,
            restart_due=False,
            reputation=aggregation.reputation(),
            guesses=np.frombuffer(aggregation.guesses(), np.uint8),
        )

    # The end of a run, and checkpoints.

    def finish(self) -> None:
        """Hand the final policy to the agents, if they have other owners."""
        if self._transport.remote:
            present = self._transport.available()
            requests = dict.fromkeys(present, Finish(self.shared.snapshot()))
            self._cohort(present).deliver_uncounted(requests)

    def save(self) -> Saved:
        """Give the server's part of a checkpoint. Later iterations change nothing in it."""
        return {
            "shared": trees.saved(self.shared.blocks()),
            "state": trees.saved(self.state),
            "catch_up": self._catch_up.save(),
            "cloned": int(self._cloned),
            "reports": trees.saved(self._reports),
        }

    def restore(self, saved: Saved) -> None:
        """Take up what `save` gave."""
        self.shared = self._spec.states.from_saved(saved["shared"])
        self.state = trees.restored(self.state, saved["state"])
        self._catch_up.restore(saved["catch_up"])
        self._cloned = bool(saved.get("cloned"))
        if "reports" in saved:
            self._reports = trees.restored(self._reports, saved["reports"])
