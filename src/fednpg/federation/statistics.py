"""What agents pool about their batches before any gradient is taken, under every algorithm.

It takes two or three sums:

1. The counts: how many steps there are, and how many agents have episodes to log. From the total,
   each agent finds its weight, and what it may report.
2. The units, only if some agent is unsure of its own. All then compare the sizes of their rewards
   and of their features.
3. The report: the returns to log, the advantages' sums, and the observations' moments.

As in `round.py`, each `agent_` function here meets the `server_` function of the same name.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import NOTHING, Layout, Nothing, Slot, joined
from fednpg.aggregation.pipeline import Total
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array
from fednpg.collectors.steps import Batch
from fednpg.combinations import byzantine, smallest_cohort
from fednpg.errors import InputError
from fednpg.federation.channel import AgentChannel, Conversation, Reply, ServerChannel
from fednpg.federation.messages import Proceed, Totals
from fednpg.federation.returns import COUNT, RETURN, means
from fednpg.federation.spec import Spec
from fednpg.learning import moments
from fednpg.learning.calibration import AdvantageSums, Normalisation
from fednpg.learning.moments import Increments, Moments

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent
    from fednpg.learning.critics import Estimate

# An agent sends 0 or 1 in such a slot. A total over 2,048 is rounded, which does no harm.
_FLAG = Slot(None, 16, plain=True)

log = logging.getLogger(__name__)


# The counts, and the units.


class AgentCounts(NamedTuple):
    """How many agents are in each of some conditions. In one agent's term, each is 0 or 1.

    Attributes:
        reward_varied: Those that have seen their reward change, and so have a unit of reward.
        unit_due: Those whose unit of reward is due to be compared.
        unfitted: Those with a feature whose size the normaliser does not fit, when it is due to
            move.
        awaiting_return: Those whose first episode has yet to end.
        with_new_episodes: Under secure aggregation, those with unreported episodes, for the return
            and for each entry of `info`. Otherwise it is empty.
    """

    reward_varied: float
    unit_due: float
    unfitted: float
    awaiting_return: float
    with_new_episodes: Array

    @staticmethod
    def layout(spec: Spec) -> "Layout[AgentCounts]":
        """Give the layout of the counts in this run."""
        rows = spec.tally_rows if spec.learning.secure else 0
        return Layout(AgentCounts, (_FLAG, _FLAG, _FLAG, _FLAG, Slot(rows, 32, unlike=True)))

    def has_every_return(self, spec: Spec) -> bool:
        """Say whether every agent has a return, but for as many as may be liars that delay it."""
        return self.awaiting_return <= byzantine(spec.learning)

    def compares_rewards(self, spec: Spec, threshold: int) -> bool:
        """Say whether the agents compare their units of reward in this iteration.

        That takes enough agents to hide each one's unit, and to outvote any liars. `threshold` is
        the fewest that must add to a statistic in a secure sum.
        """
        fewest = max(2, threshold, smallest_cohort(spec.learning))
        return self.unit_due > 0 and self.reward_varied >= fewest

    @staticmethod
    def check(agents: Sequence[int], counts: "AgentCounts") -> None:
        """Raise an `InputError` unless each count is a whole number of these agents."""
        possible = set(range(len(agents) + 1))
        if not possible.issuperset(np.hstack(counts).tolist()):
            raise InputError("a reply counts more agents than there are")


class Units(NamedTuple):
    """What agents compare, to find whose rewards or features are in other units than most.

    Attributes:
        spreads: How many agents have a spread of rewards, and the sum of its logarithms.
        magnitudes: The three sums for each feature that `moments.magnitudes` gives. It is empty
            unless some agent has a feature that the normaliser does not fit.
    """

    spreads: Array
    magnitudes: Array

    @staticmethod
    def layout(spec: Spec, counts: AgentCounts) -> "Layout[Units]":
        """Give the layout of the units in an iteration with these total counts."""
        features = spec.network.features.width if counts.unfitted else 0
        spreads = Slot(2, 32, unlike=True, paired=True)
        magnitudes = Slot(3 * features, 32, unlike=True)
        return Layout(Units, (spreads, magnitudes))


def agent_counts(
    agent: "Agent", shared: SharedState, batch: Batch, server: AgentChannel
) -> Conversation[AgentCounts]:
    """Send a new batch's counts, set the agent's weight and units, and give the cohort's total."""
    spec = agent.spec
    learning = spec.learning
    steps = spec.weight(agent.index, len(batch.rewards))
    server.weight = steps

    # Add the batch to what the agent remembers.
    observations = spec.network.features.measured(batch.observations[-steps:], shared.iteration)
    agent.compare_with_logs(observations, batch.rewards[-steps:])
    spread = agent.critic.log_spread(batch)
    rewards = agent.state.rewards.after(spread)
    episodes = agent.state.episodes.extended(batch)
    agent.keep(rewards=rewards, episodes=episodes)
    if learning.normalise:
        agent.keep(increments=agent.state.increments.extended(observations, shared.normaliser))

    # A robust total needs no outlier left out, so only a linear one needs the magnitudes.
    if _normaliser_is_due(spec, shared) and server.linear:
        magnitudes = moments.magnitudes(observations, shared.normaliser)
    else:  # A liar's counts can ask for them at any time, and then these zeros are sent.
        magnitudes = np.zeros(3 * spec.network.features.width)

    own = AgentCounts(
        reward_varied=rewards.varied,
        unit_due=learning.standardise and spread is not None and _unit_is_due(agent, shared),
        unfitted=bool(magnitudes.any() and moments.unfitted(magnitudes, shared.normaliser).any()),
        awaiting_return=episodes.awaits_first_return,
        with_new_episodes=episodes.has_new_episodes if learning.secure else np.empty(0),
    )
    total, total_steps = yield from server.all_reduce(own, AgentCounts.layout(spec))

    keys = server.aggregation.keys
    if keys and len(keys.participants.agents) > 1:
        server.weight = _secure_weight(spec, steps, total_steps, keys.participants.agents)
    yield from _compare_units(agent, shared, own, total, magnitudes, server)
    return total


def _unit_is_due(agent: "Agent", shared: SharedState) -> bool:
    """Say whether to compare the unit of reward: once, and now and then while it differs."""
    unit = agent.state.unit
    if not unit.comparisons:
        return True
    return unit.log_size != 0 and moments.due(shared.iteration)


def _secure_weight(spec: Spec, steps: int, total_steps: int, participants: Sequence[int]) -> int:
    """Give a batch's weight in secure sums, which is never more than half of the total.

    With more, the sum would all but be that agent's term. A cap gives the largest batch's length
    away, though, and with whole episodes that can be a return. So then all batches count alike.
    """
    total_steps = min(total_steps, sum(map(spec.most_weight, participants)))
    if spec.learning.episodes:
        return max(1, total_steps // len(participants))
    return max(1, min(steps, total_steps - steps))


def _compare_units(
    agent: "Agent",
    shared: SharedState,
    own: AgentCounts,
    total: AgentCounts,
    magnitudes: Array,
    server: AgentChannel,
) -> Conversation[None]:
    """Exchange the units if the total counts call for it, and act on where this agent differs."""
    compares_rewards = total.compares_rewards(agent.spec, server.aggregation.threshold)
    if not (compares_rewards or total.unfitted):
        return

    rewards = agent.state.rewards
    spreads = np.zeros(2)
    if compares_rewards and rewards.varied:
        spreads = np.array([1.0, rewards.log_spread - agent.state.unit.log_size])
    term = Units(spreads=spreads, magnitudes=magnitudes if total.unfitted else np.empty(0))
    units, _ = yield from server.all_reduce(term, Units.layout(agent.spec, total))

    count, sum_of_log_spreads = units.spreads
    if compares_rewards and own.unit_due and count > 1:
        agent.compare_unit(rewards.log_spread - sum_of_log_spreads / count)
    if own.unfitted:
        outlying = moments.outlying(magnitudes, units.magnitudes, shared.normaliser)
        agent.keep(increments=agent.state.increments.without(outlying))


def server_counts(spec: Spec, agents: ServerChannel) -> tuple[Totals, AgentCounts, int]:
    """Total the counts in the agents' first replies, and then their units if the counts say so.

    Give the request that carries the last total back, the total counts, and the cohort's steps.
    """
    layout = AgentCounts.layout(spec)
    total = agents.sum(None, layout, AgentCounts.check).sum
    request, counts = agents.totals(total, layout)
    if counts.compares_rewards(spec, agents.cohort.threshold) or counts.unfitted:
        units_layout = Units.layout(spec, counts)
        units = agents.sum(request, units_layout).sum
        request, _ = agents.totals(units, units_layout)
    return request, counts, round(total.weight)


# The report.


class Progress(NamedTuple):
    """What is new since the last report.

    Attributes:
        agents: How many agents have ended an episode.
        episodes: How many episodes they have ended.
        steps: One number, the new steps, at own pace or with local steps. Otherwise it is empty,
            since the batch has them all, and no others.
        by_controller: The share of the batch's steps that a fallback's controller took, times its
            weight.
    """

    agents: float
    episodes: float
    steps: Array
    by_controller: float = 0.0

    @staticmethod
    def layout(spec: Spec) -> "Layout[Progress]":
        """Give the layout of the progress in this run."""
        agents = Slot(None, 32, name="agents")
        episodes = Slot(None, 32, counted_by="agents")
        steps = Slot(int(_counts_steps(spec)), 32, unlike=True)
        return Layout(Progress, (agents, episodes, steps, Slot(None, 32)))


class Report(NamedTuple):
    """An agent's statistics of its batch, or their total over the cohort.

    Attributes:
        tally: A row for the return, and then one for each entry of `info`. Each has a count of
            agents, and the sum of those agents' means.
        progress: What is new since the last report.
        advantages: The sums that standardise the advantages, or `Nothing` without `standardise`.
        increments: The observations' sums when the normaliser is due to move, and else `Nothing`.
    """

    tally: Array
    progress: Progress
    advantages: AdvantageSums | Nothing
    increments: Increments | Nothing

    @staticmethod
    def layout(spec: Spec, shared: SharedState) -> "Layout[Report]":
        """Give the layout of a report in the iteration of this shared state."""
        tally_slot = Slot(2 * spec.tally_rows, 32, unlike=True, paired=True)
        tally = Layout(lambda flat: flat.reshape(-1, 2), (tally_slot,))
        advantages = AdvantageSums.layout() if spec.learning.standardise else NOTHING
        increments: Layout[Increments | Nothing] = NOTHING
        if _normaliser_is_due(spec, shared):
            increments = Increments.layout(shared.iteration, shared.normaliser)
        return joined(Report, tally, Progress.layout(spec), advantages, increments)

    @property
    def has_outliers(self) -> bool:
        """Whether some observation lay far beyond the usual."""
        return isinstance(self.increments, Increments) and self.increments.wild > 0

    def check(self, agents: int, most_steps: int) -> None:
        """Raise an `InputError` unless this can be the total of so many agents.

        `most_steps` is how many steps they can have taken in the run so far.
        """
        agents_by_row, sums = self.tally.T
        progress = self.progress
        counts = np.array([*agents_by_row, progress.agents, progress.episodes, *progress.steps])
        are_whole = not (counts % 1).any()
        are_in_range = 0 <= counts.min() <= counts.max() <= most_steps
        too_many_agents = max(*agents_by_row, progress.agents) > agents
        sums_of_nothing = sums[agents_by_row == 0].any()
        if not (are_whole and are_in_range) or too_many_agents or sums_of_nothing:
            raise InputError("a report's episodes do not fit its samples and return")
        if isinstance(self.advantages, AdvantageSums) and self.advantages.squares < 0:
            raise InputError("a report's advantages are impossible")
        if isinstance(self.increments, Increments):
            self.increments.check(most_steps)


def agent_report(
    agent: "Agent",
    shared: SharedState,
    batch: Batch,
    estimate: "Estimate",
    counts: AgentCounts,
    server: AgentChannel,
) -> Conversation[Proceed]:
    """Send the agent's report, and give the server's next request. `counts` is the cohort's."""
    spec = agent.spec

    released = _released_rows(spec, counts, server.aggregation.threshold)
    ended = agent.state.episodes.unreported[RETURN, COUNT] if released[RETURN] else 0.0
    new_steps = np.array([agent.work.steps] if agent.work and _counts_steps(spec) else [], float)
    episodes = agent.state.episodes.reported(released)
    agent.keep(episodes=episodes)

    advantages: AdvantageSums | Nothing = Nothing()
    if spec.learning.standardise:
        advantages = server.weighted(estimate.sums, len(estimate.batch))

    increments: Increments | Nothing = Nothing()
    if _normaliser_is_due(spec, shared):
        measured_steps = spec.weight(agent.index, len(batch.rewards))
        increments = server.weighted(agent.state.increments, measured_steps)
        agent.keep(increments=Increments.none(spec.network.features.width))

    by_controller = server.weight * (1 - batch.policy_steps / len(batch))
    report = Report(
        tally=episodes.latest * released[:, None],
        progress=Progress(
            agents=ended > 0, episodes=ended, steps=new_steps, by_controller=by_controller
        ),
        advantages=advantages,
        increments=increments,
    )
    # In a secure sum the server cannot tell whose outliers they are, so the agent says so itself.
    if report.has_outliers and server.aggregation.hides and not agent.warned_of_outliers:
        log.warning("agent %d: %s", agent.index, moments.OUTLIER_NOTICE)
        agent.warned_of_outliers = True
    return (yield from server.sum(report, Report.layout(spec, shared)))


def _released_rows(spec: Spec, counts: AgentCounts, threshold: int) -> Array:
    """Say for each row of the tally whether it may be reported now.

    Under secure aggregation, a mean is held over until it hides each agent's part. That takes
    `threshold` agents with new episodes, or its change would be theirs alone. It also takes every
    agent's first return, or the last to come would show as a jump.
    """
    if not threshold:
        return np.ones(spec.tally_rows, bool)
    return (counts.with_new_episodes >= threshold) & counts.has_every_return(spec)


@dataclass(frozen=True)
class BatchStatistics:
    """What the metrics say of an iteration's batches.

    Attributes:
        participants: The agents whose reports were accepted.
        samples: How many new steps were taken.
        episodes: How many episodes were reported.
        mean_return: The mean over agents of their latest mean returns. It is None if no episode
            was reported, or if some agent's first has yet to end.
        info: The same mean of each logged entry of `info`.
        agent_returns: Each agent's mean return, or None if it ended no episode. It is empty under
            secure aggregation.
        tallies: The tally that each agent reported. It is empty under secure aggregation.
        with_outliers: The agents that observed a value far beyond the usual. Under secure
            aggregation it is all of them, if any did.
    """

    participants: list[int]
    samples: int
    episodes: int
    mean_return: float | None
    info: dict[str, float] = field(default_factory=dict)
    agent_returns: dict[int, float | None] = field(default_factory=dict)
    tallies: dict[int, Array] = field(default_factory=dict)
    with_outliers: list[int] = field(default_factory=list)


class PooledReport(NamedTuple):
    """What the server makes of the agents' reports.

    Attributes:
        statistics: What the metrics say of the batches.
        normalisation: The centre and the scale of all the advantages.
        increments: The observations' sums when the normaliser is due to move, and else `Nothing`.
        policy_share: The share of the samples that the policy took, and not a controller.
    """

    statistics: BatchStatistics
    normalisation: Normalisation
    increments: Increments | Nothing
    policy_share: float

    def update_moments(self, past: Moments, shared: SharedState) -> tuple[Moments, bytes]:
        """Give the moments of all batches so far, and the normaliser's encoded move, if any."""
        if isinstance(self.increments, Nothing):
            return past, b""
        now = past.extended(self.increments, shared.iteration, shared.normaliser)
        return now, moments.encode(now.mean, now.spread, shared.normaliser)


def server_report(
    spec: Spec,
    shared: SharedState,
    request: Totals,
    counts: AgentCounts,
    samples: int,
    agents: ServerChannel,
) -> PooledReport:
    """Ask for the agents' reports, and pool them.

    `request`, `counts` and `samples` are what `server_counts` gave.
    """

    def check(senders: Sequence[int], report: Report) -> None:
        most_steps = (
            shared.iteration * spec.learning.local_steps * sum(map(spec.most_steps, senders))
        )
        report.check(len(senders), most_steps)

    total = agents.sum(request, Report.layout(spec, shared), check)
    report = total.sum.asked
    normalisation = Normalisation()
    if isinstance(report.advantages, AdvantageSums):
        normalisation = Normalisation.of(report.advantages, total.sum.weight)
    return PooledReport(
        statistics=_batch_statistics(spec, total, counts, samples, agents.cohort.members),
        normalisation=normalisation,
        increments=report.increments,
        policy_share=float(np.clip(1 - report.progress.by_controller / total.sum.weight, 0, 1)),
    )


def _batch_statistics(
    spec: Spec, total: Total[Reply[Report]], counts: AgentCounts, samples: int, members: list[int]
) -> BatchStatistics:
    pooled = total.sum.asked
    progress = pooled.progress
    # Under secure aggregation the server reads no agent's own report, so this is empty.
    reports = {agent: reply.asked for agent, reply in total.terms().items()}

    mean_return = None
    info: dict[str, float] = {}
    if progress.episodes and counts.has_every_return(spec):
        mean_return, info = means(pooled.tally, spec.learning.measured)

    agent_returns = {}
    for agent, report in reports.items():
        own_return, _ = means(report.tally)
        agent_returns[agent] = own_return if report.progress.episodes else None

    return BatchStatistics(
        participants=members,
        samples=round(progress.steps.item()) if progress.steps.size else samples,
        episodes=round(progress.episodes),
        mean_return=mean_return,
        info=info,
        agent_returns=agent_returns,
        tallies={agent: report.tally for agent, report in reports.items()},
        with_outliers=[agent for agent in members if reports.get(agent, pooled).has_outliers],
    )


def _counts_steps(spec: Spec) -> bool:
    """Say whether an iteration's new steps can be other than its batch's."""
    return bool(spec.learning.own_pace) or spec.learning.local_steps > 1


def _normaliser_is_due(spec: Spec, shared: SharedState) -> bool:
    """Say whether the normaliser moves in this iteration."""
    return spec.learning.normalise and moments.due(shared.iteration)
