"""What agents pool about their batches before any gradient is taken, under every algorithm.

First comes a census: how many steps there are, and how many agents have episodes to log. From
its total each agent finds its weight, and what it may report. If any agent is unsure of its units,
all then compare theirs. Last comes the report: returns to log, advantages' sums, and moments.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import NOTHING, Layout, Nothing, Slot, joined
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.combinations import byzantine, smallest_cohort
from fednpg.errors import InputError
from fednpg.federation.channel import AgentChannel, Conversation, Reply, ServerChannel
from fednpg.federation.messages import Proceed, Totals
from fednpg.federation.returns import means
from fednpg.federation.spec import Spec
from fednpg.learning import moments
from fednpg.learning.calibration import AdvantageSums, Normalisation, log_spread
from fednpg.learning.moments import Increments, Moments

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent
    from fednpg.learning.critics import Estimate

_FLAG = Slot(None, 16, plain=True)  # a total over 2,048 is rounded, which does no harm

log = logging.getLogger(__name__)


class Census(NamedTuple):
    """Each field counts agents."""

    rewarded: float  # that have seen their reward change, and so have a unit of reward
    could_gain: float  # whose batch did not earn the best reward at every step
    undecided: float  # whose unit of reward is due to be compared
    unscaled: float  # with a feature whose size the normaliser, which is due to move, does not fit
    awaited: float  # whose first episode has yet to end
    holding: Array  # under secure aggregation, with new episodes for each row of the tally

    @staticmethod
    def layout(spec: Spec) -> "Layout[Census]":
        rows = (1 + len(spec.learning.measured)) * bool(spec.learning.secure)
        return Layout(Census, (*[_FLAG] * 5, Slot(rows, 32, unlike=True)))

    def has_every_return(self, spec: Spec) -> bool:
        """Whether the mean over agents can be had. No liars can hold it back."""
        return self.awaited <= byzantine(spec.learning)

    @property
    def solved(self) -> bool:
        """Whether every step earned the best reward, in a task that is known to have worse."""
        return self.rewarded > 0 and not self.could_gain

    def compares_rewards(self, spec: Spec, threshold: int) -> bool:
        """Among enough agents to hide each one's unit, and to outvote any liars."""
        fewest = max(2, threshold, smallest_cohort(spec.learning))
        return self.undecided > 0 and self.rewarded >= fewest

    @staticmethod
    def check(agents: Sequence[int], census: "Census") -> None:
        if not {*map(float, (*census[:-1], *census.holding))} <= {*range(len(agents) + 1)}:
            raise InputError("a census counts more agents than there are")


class Units(NamedTuple):
    spreads: Array  # how many have a typical spread of rewards, and the sum of its logarithms
    magnitudes: Array  # of the features

    @staticmethod
    def layout(spec: Spec, census: Census) -> "Layout[Units]":
        features = spec.network.features.width * bool(census.unscaled)
        spreads = Slot(2, 32, unlike=True, paired=True)
        magnitudes = Slot(3 * features, 32, unlike=True)
        return Layout(Units, (spreads, magnitudes))


def agent_census(
    agent: "Agent", shared: SharedState, batch: Batch, server: AgentChannel
) -> Conversation[Census]:
    """It sets the agent's weight and unit of reward, and gives the cohort's total."""
    spec, learning, normaliser = agent.spec, agent.spec.learning, shared.normaliser
    steps = server.weight = spec.weight(agent.index, len(batch.rewards))
    seen = spec.network.features.measured(batch.observations[-steps:], shared.iteration)
    agent.compare_with_logs(seen)
    spread = log_spread(batch)
    rewards, unit = agent.state.rewards.after(batch, spread), agent.state.unit
    episodes = agent.state.episodes.extended(batch)
    agent.keep(episodes=episodes, rewards=rewards)
    # An agent compares its unit once, and again from time to time for as long as it has its own.
    due = not unit.comparisons or (unit.log_size != 0 and moments.due(shared.iteration))
    if learning.normalise:
        agent.keep(increments=agent.state.increments.extended(seen, normaliser))
    magnitudes = np.zeros(3 * spec.network.features.width)  # a liar's census can ask at any time
    if _moving(spec, shared) and server.linear:  # a robust total needs no outlier left out
        magnitudes = moments.magnitudes(seen, normaliser)
    own = Census(
        rewarded=rewards.varied,
        could_gain=rewards.could_gain(batch),
        undecided=learning.standardise and spread is not None and due,
        unscaled=bool(magnitudes.any() and moments.unfitted(magnitudes, normaliser).any()),
        awaited=episodes.awaited,
        holding=episodes.has_news if learning.secure else np.empty(0),
    )
    total, all_steps = yield from server.all_reduce(own, Census.layout(spec))

    if (keys := server.aggregation.keys) and (summed := len(keys.participants.agents)) > 1:
        # No agent may be more than half of a sum, or the sum would all but be its term. A cap
        # gives the largest batch's length away, and with whole episodes that can be a return.
        all_steps = min(all_steps, sum(map(spec.most_weight, keys.participants.agents)))
        capped = all_steps // summed if learning.episodes else min(steps, all_steps - steps)
        server.weight = max(1, capped)

    compares = total.compares_rewards(spec, server.aggregation.threshold)
    if compares or total.unscaled:
        spreads = np.array([1.0, rewards.log_spread - unit.log_size]) * rewards.varied * compares
        units = Units(spreads, magnitudes if total.unscaled else np.empty(0))
        units, _ = yield from server.all_reduce(units, Units.layout(spec, total))
        count, log_spreads = units.spreads
        if compares and own.undecided and count > 1:
            agent.compare_unit(rewards.log_spread - log_spreads / count)
        if own.unscaled:
            outlying = moments.outlying(magnitudes, units.magnitudes, normaliser)
            agent.keep(increments=agent.state.increments.without(outlying))
    return total


def server_census(spec: Spec, agents: ServerChannel) -> tuple[Totals, Census, int]:
    """It gives the request that carries the last total, the census, and the cohort's steps."""
    total = agents.sum(None, Census.layout(spec), Census.check).sum
    request, census = agents.totals(total, Census.layout(spec))
    if census.compares_rewards(spec, agents.cohort.threshold) or census.unscaled:
        layout = Units.layout(spec, census)
        request, _ = agents.totals(agents.sum(request, layout).sum, layout)
    return request, census, round(total.weight)


class Counts(NamedTuple):
    """Of what is new since the last report."""

    agents: float  # that have ended an episode
    episodes: float
    steps: Array  # at their own pace, the agents' new steps; otherwise empty, since all are new

    @staticmethod
    def layout(spec: Spec) -> "Layout[Counts]":
        steps = Slot(int(bool(spec.learning.own_pace)), 32, unlike=True)
        agents = Slot(None, 32, name="agents")
        episodes = Slot(None, 32, counted_by="agents")
        return Layout(Counts, (agents, episodes, steps))


class Report(NamedTuple):
    tally: Array  # for the return, and then each entry of `info`: a count of agents, and a sum
    counts: Counts
    advantages: AdvantageSums | Nothing  # without `standardise`, nothing
    increments: Increments | Nothing  # only when the normaliser is due to move

    @staticmethod
    def layout(spec: Spec, shared: SharedState) -> "Layout[Report]":
        tally = Slot(2 * (1 + len(spec.learning.measured)), 32, unlike=True, paired=True)
        return joined(
            Report,
            Layout(lambda flat: flat.reshape(-1, 2), (tally,)),
            Counts.layout(spec),
            AdvantageSums.layout() if spec.learning.standardise else NOTHING,
            Increments.layout(shared.iteration, shared.normaliser)
            if _moving(spec, shared)
            else NOTHING,
        )

    def check(self, agents: int, most: int) -> None:
        """As the total of so many agents, which can have taken `most` steps so far."""
        having, sums = self.tally.T
        new = self.counts
        counts = np.array([*having, new.agents, new.episodes, *new.steps])
        possible = not (counts % 1).any() and 0 <= counts.min() <= counts.max() <= most
        if not possible or max(*having, new.agents) > agents or sums[having == 0].any():
            raise InputError("a report's episodes do not fit its samples and return")
        if isinstance(self.advantages, AdvantageSums) and self.advantages.squares < 0:
            raise InputError("a report's advantages are impossible")
        if isinstance(self.increments, Increments):
            self.increments.check(most)


def agent_report(
    agent: "Agent", shared: SharedState, estimate: "Estimate", census: Census, server: AgentChannel
) -> Conversation[Proceed]:
    """Under secure aggregation, a mean is held over until it hides each agent's part.

    That takes enough agents with new episodes, or its change would be theirs alone. It also takes
    every agent's first return, or the last to come would show as a jump.
    """
    spec, state, batch = agent.spec, agent.state, estimate.batch
    released = np.ones(len(state.episodes.latest), bool)
    if threshold := server.aggregation.threshold:
        released = (census.holding >= threshold) & census.has_every_return(spec)
    ended = state.episodes.unreported[0, 0] * released[0]
    new_steps = np.array([batch.new_steps] if spec.learning.own_pace else [], float)
    agent.keep(episodes=state.episodes.reported(released))
    tally = agent.state.episodes.latest * released[:, None]
    report = Report(tally, Counts(ended > 0, ended, new_steps), Nothing(), Nothing())
    if spec.learning.standardise:
        report = report._replace(advantages=server.weighted(estimate.sums, len(batch.rewards)))
    if features := _moving(spec, shared):
        measured = spec.weight(agent.index, len(batch.rewards))
        report = report._replace(increments=server.weighted(state.increments, measured))
        agent.keep(increments=Increments.none(features))
        if state.increments.wild and server.aggregation.hides and not agent.warned:
            # The server cannot tell which agent it was.
            log.warning("agent %d: %s", agent.index, moments.OUTLIER_NOTICE)
            agent.warned = True
    return (yield from server.sum(report, Report.layout(spec, shared)))


@dataclass(frozen=True)
class Logged:
    """What the metrics say of the batches."""

    participants: list[int]  # the agents whose reports were accepted
    samples: int
    episodes: int
    mean_return: float | None  # over the agents; None if no episode has ended, or one is awaited
    info: dict[str, float] = field(default_factory=dict)
    # Empty under secure aggregation.
    agent_returns: dict[int, float | None] = field(default_factory=dict)
    # The agents that observed a value far beyond the usual, or one of which did.
    wild: list[int] = field(default_factory=list)


class PooledReport(NamedTuple):
    logged: Logged
    normalisation: Normalisation
    increments: Increments | Nothing

    def moved(self, past: Moments, shared: SharedState) -> tuple[Moments, bytes]:
        """The moments of all batches so far, and the normaliser's update if it is due."""
        if isinstance(self.increments, Nothing):
            return past, b""
        now = past.extended(self.increments, shared.iteration, shared.normaliser)
        return now, moments.encode(now.mean, now.spread, shared.normaliser)


def server_report(
    spec: Spec,
    shared: SharedState,
    request: Totals,
    census: Census,
    samples: int,
    agents: ServerChannel,
) -> PooledReport:
    def check(members: Sequence[int], report: Report) -> None:
        report.check(len(members), shared.iteration * sum(map(spec.most_steps, members)))

    def is_wild(reply: Reply[Report]) -> bool:
        return isinstance(seen := reply.asked.increments, Increments) and seen.wild > 0

    total = agents.sum(request, Report.layout(spec, shared), check)
    tally, new, advantages, increments = total.sum.asked
    members = agents.cohort.members
    terms = total.terms()
    mean_return, info = means(tally, spec.learning.measured)
    if not (new.episodes and census.has_every_return(spec)):
        mean_return, info = None, {}
    logged = Logged(
        members,
        round(new.steps[0]) if new.steps.size else samples,
        round(new.episodes),
        mean_return,
        info,
        {
            agent: means(reply.asked.tally)[0] if reply.asked.counts.episodes else None
            for agent, reply in terms.items()
        },
        [agent for agent in members if is_wild(terms.get(agent, total.sum))],
    )
    if isinstance(advantages, AdvantageSums):
        normalisation = Normalisation.of(advantages, total.sum.weight)
        return PooledReport(logged, normalisation, increments)
    return PooledReport(logged, Normalisation(), increments)


def _moving(spec: Spec, shared: SharedState) -> int:
    """How many features the normaliser is due to move in."""
    return spec.network.features.width * (spec.learning.normalise and moments.due(shared.iteration))
