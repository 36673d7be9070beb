"""What agents pool about their batches before any gradient is taken, under every algorithm.

First comes a census: how many steps there are, and how many agents have each figure to log. From
its total each agent finds its weight, and what it may report. If any agent is unsure of its units,
all then compare theirs. Last comes the report: figures to log, advantages' sums, and moments.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import NOTHING, Layout, Nothing, Slot, joined
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array
from fednpg.collectors.base import Batch
from fednpg.combinations import smallest_cohort
from fednpg.errors import InputError
from fednpg.federation.channel import AgentChannel, Conversation, Reply, ServerChannel
from fednpg.federation.messages import Proceed, Totals
from fednpg.federation.spec import Spec
from fednpg.learning import moments
from fednpg.learning.calibration import AdvantageSums, Normalisation, typical_spread
from fednpg.learning.moments import Increments, Moments

if TYPE_CHECKING:
    from fednpg.federation.agent import Agent
    from fednpg.learning.advantages import Estimate

_FLAG = Slot(None, 16, plain=True)  # a total over 2,048 is rounded, which does no harm

log = logging.getLogger(__name__)


class Census(NamedTuple):
    """Each field counts agents."""

    rewarded: float  # that have seen their reward change, and so have a unit of reward
    undecided: float  # whose unit of reward is not yet final
    unscaled: float  # with a feature whose size the normaliser, which is due to move, does not fit
    holding: Array  # under secure aggregation, that have something to add to each figure

    @staticmethod
    def layout(spec: Spec) -> "Layout[Census]":
        figures = (1 + len(spec.learning.measured)) * bool(spec.learning.secure)
        return Layout(Census, (_FLAG, _FLAG, _FLAG, Slot(figures, 32, unlike=True)))

    def compares_rewards(self, spec: Spec, threshold: int) -> bool:
        """Among enough agents to hide each one's unit, and to outvote any liars."""
        fewest = max(2, threshold, smallest_cohort(spec.learning))
        return self.undecided > 0 and self.rewarded >= fewest

    @staticmethod
    def check(agents: Sequence[int], census: "Census") -> None:
        if not {*map(float, (*census[:3], *census.holding))} <= {*range(len(agents) + 1)}:
            raise InputError("a census counts more agents than there are")


class Units(NamedTuple):
    new: float  # how many agents have just seen their reward change for the first time
    spreads: Array  # how many have a typical spread of rewards, and the sum of its logarithms
    magnitudes: Array  # of the features

    @staticmethod
    def layout(spec: Spec, census: Census) -> "Layout[Units]":
        features = spec.network.features.width * bool(census.unscaled)
        spreads, magnitudes = Slot(2, 32, unlike=True, paired=True), Slot(3 * features, 32, True)
        # Not a flag: the others wait for a newcomer, and a liar could be one for ever.
        return Layout(Units, (Slot(None, 16), spreads, magnitudes))

    @staticmethod
    def check(agents: Sequence[int], units: "Units") -> None:
        if units.new not in range(len(agents) + 1):
            raise InputError("a comparison of units counts more agents than there are")


def agent_census(
    agent: "Agent", shared: SharedState, batch: Batch, server: AgentChannel
) -> Conversation[Census]:
    """It sets the agent's weight and unit of reward, and gives the cohort's total."""
    spec, learning, normaliser = agent.spec, agent.spec.learning, shared.normaliser
    seen = spec.network.features.measured(batch.observations, shared.iteration)
    spread = typical_spread(batch) if learning.standardise else None
    calibration = agent.state.calibration.having_seen(batch, spread)
    agent.keep(figures=agent.state.figures + batch.figures, calibration=calibration)
    if learning.normalise:
        agent.keep(increments=agent.state.increments.extended(seen, normaliser))
    magnitudes = np.zeros(3 * spec.network.features.width)  # a liar's census can ask at any time
    if _moving(spec, shared) and server.linear:  # a robust total needs no outlier left out
        magnitudes = moments.magnitudes(seen, normaliser)
    own = Census(
        calibration.rewarded > 0,
        spread is not None and not calibration.of_unit.lasted,
        bool(magnitudes.any() and moments.unfitted(magnitudes, normaliser).any()),
        agent.state.figures[:, 0] > 0 if learning.secure else np.empty(0),
    )
    server.steps = server.weight = steps = len(batch.rewards)
    total, all_steps = yield from server.all_reduce(own, Census.layout(spec))

    if (keys := server.aggregation.keys) and (summed := len(keys.participants.agents)) > 1:
        # No agent may be more than half of a sum, or the sum would all but be its term. A cap
        # gives the largest batch's length away, and with whole episodes that can be a return.
        all_steps = min(all_steps, sum(map(spec.most_steps, keys.participants.agents)))
        capped = all_steps // summed if learning.episodes else min(steps, all_steps - steps)
        server.weight = max(1, capped)

    if (rewards := total.compares_rewards(spec, server.aggregation.threshold)) or total.unscaled:
        spreads = np.array([own.rewarded, calibration.converted_spread]) * rewards
        new = own.undecided and calibration.rewarded == 1
        units = Units(new, spreads, magnitudes if total.unscaled else np.empty(0))
        units, _ = yield from server.all_reduce(units, Units.layout(spec, total))
        if rewards and own.undecided and units.spreads[0] > 1:
            mean, counts = units.spreads[1] / units.spreads[0], (total.rewarded, units.new)
            agent.keep(calibration=calibration.compared(batch, mean, *counts))
        if own.unscaled:
            outlying = moments.outlying(magnitudes, units.magnitudes, normaliser)
            agent.keep(increments=agent.state.increments.without(outlying))
    return total


def server_census(spec: Spec, agents: ServerChannel) -> tuple[Totals, int]:
    """It gives the request that carries the last total, and the cohort's steps."""
    total = agents.sum(None, Census.layout(spec), Census.check).sum
    request, census = agents.totals(total, Census.layout(spec))
    if census.compares_rewards(spec, agents.cohort.threshold) or census.unscaled:
        layout = Units.layout(spec, census)
        request, _ = agents.totals(agents.sum(request, layout, Units.check).sum, layout)
    return request, round(total.weight)


class Report(NamedTuple):
    figures: Array  # for the return, and then each entry of `info`: a count of episodes, and a sum
    advantages: AdvantageSums | Nothing  # without `standardise`, nothing
    increments: Increments | Nothing  # only when the normaliser is due to move

    @staticmethod
    def layout(spec: Spec, shared: SharedState) -> "Layout[Report]":
        figures = Slot(2 * (1 + len(spec.learning.measured)), 32, unlike=True, paired=True)
        return joined(
            Report,
            Layout(lambda flat: flat.reshape(-1, 2), (figures,)),
            AdvantageSums.layout() if spec.learning.standardise else NOTHING,
            Increments.layout(shared.iteration, shared.normaliser)
            if _moving(spec, shared)
            else NOTHING,
        )

    def check(self, most: int) -> None:
        """As the total of agents that can have taken `most` steps so far."""
        counts, sums = self.figures.T
        if (
            (counts % 1).any()
            or not 0 <= counts.min() <= counts.max() <= most
            or sums[counts == 0].any()
        ):
            raise InputError("a report's episodes do not fit its samples and return")
        if isinstance(self.advantages, AdvantageSums) and min(self.advantages[1:]) < 0:
            raise InputError("a report's advantages are impossible")
        if isinstance(self.increments, Increments):
            self.increments.check(most)


def agent_report(
    agent: "Agent", shared: SharedState, estimate: "Estimate", census: Census, server: AgentChannel
) -> Conversation[Proceed]:
    """A figure that too few agents have would be theirs alone, so it is held over."""
    spec, state = agent.spec, agent.state
    threshold = server.aggregation.threshold
    released = (census.holding >= threshold)[:, None] if threshold else np.True_
    report = Report(state.figures * released, Nothing(), Nothing())
    agent.keep(figures=state.figures * ~released)
    if spec.learning.standardise:
        report = report._replace(advantages=server.weighted(estimate.sums))
    if features := _moving(spec, shared):
        report = report._replace(increments=server.weighted(state.increments))
        agent.keep(increments=Increments.none(features))
        if state.increments.wild and server.aggregation.hides and not agent.warned:
            log.warning("agent %d: %s", agent.index, moments.WILD_NOTICE)  # the server cannot tell
            agent.warned = True
    return (yield from server.sum(report, Report.layout(spec, shared)))


@dataclass(frozen=True)
class Logged:
    """What the metrics say of the batches."""

    participants: list[int]  # the agents whose reports were accepted
    samples: int
    episodes: int
    mean_return: float | None
    info: dict[str, float] = field(default_factory=dict)
    # Empty under secure aggregation.
    agent_returns: dict[int, float | None] = field(default_factory=dict)
    # The agents that observed a value far beyond the usual, or one of which did.
    wild: list[int] = field(default_factory=list)


class PooledReport(NamedTuple):
    logged: Logged
    normalisation: Normalisation
    increments: Increments | Nothing
    headroom: float = math.inf  # the most that a step could gain, on the advantages' scale

    def moved(self, past: Moments, shared: SharedState) -> tuple[Moments, bytes]:
        """The moments of all batches so far, and the normaliser's update if it is due."""
        if isinstance(self.increments, Nothing):
            return past, b""
        now = past.extended(self.increments, shared.iteration, shared.normaliser)
        return now, moments.encode(now.mean, now.spread, shared.normaliser)


def server_report(
    spec: Spec, shared: SharedState, request: Totals, samples: int, agents: ServerChannel
) -> PooledReport:
    def check(members: Sequence[int], report: Report) -> None:
        report.check(shared.iteration * sum(map(spec.most_steps, members)))

    def is_wild(reply: Reply[Report]) -> bool:
        return isinstance(seen := reply.asked.increments, Increments) and seen.wild > 0

    total = agents.sum(request, Report.layout(spec, shared), check)
    (figures, advantages, increments), members = total.sum.asked, agents.cohort.members
    terms = total.terms()
    logged = Logged(
        members,
        samples,
        int(figures[0, 0]),
        *means(figures, spec.learning.measured),
        {agent: means(reply.asked.figures)[0] for agent, reply in terms.items()},
        [agent for agent in members if is_wild(terms.get(agent, total.sum))],
    )
    if isinstance(advantages, AdvantageSums):
        normalisation = Normalisation.of(advantages, total.sum.weight)
        headroom = advantages.shortfall / total.sum.weight / (normalisation.scale or 1)
        return PooledReport(logged, normalisation, increments, headroom)
    return PooledReport(logged, Normalisation(), increments)


def means(figures: Array, keys: Sequence[str] = ()) -> tuple[float | None, dict[str, float]]:
    """The mean return, and the mean of each entry of `info` that an episode ended with."""
    first, *rest = (total / count if count else None for count, total in figures.tolist())
    return first, {key: mean for key, mean in zip(keys, rest, strict=False) if mean is not None}


def _moving(spec: Spec, shared: SharedState) -> int:
    """How many features the normaliser is due to move in."""
    return spec.network.features.width * (spec.learning.normalise and moments.due(shared.iteration))
