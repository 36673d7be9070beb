"""An agent: its collector, its critic, its own state, and the local work of an iteration."""

import logging
import math
import secrets
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import SharedState
from fednpg.algorithms.catalogue import kind_of
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.logs import check_units
from fednpg.collectors.steps import Batch
from fednpg.errors import InputError
from fednpg.federation.messages import Contribute, Probe
from fednpg.federation.returns import EpisodeLog
from fednpg.federation.spec import Spec
from fednpg.federation.step_size import Effect, Effects, Line, multiples
from fednpg.learning.advantages import trace_shares
from fednpg.learning.calibration import Normalisation, Offset, RewardsSeen, Unit
from fednpg.learning.critic_targets import SharedCriticView, Targets
from fednpg.learning.critics import Adjustments, Critic, Estimate
from fednpg.learning.disagreement import PULL_NOTICE, WATCH_EVERY, Pull
from fednpg.learning.exploration import NARROW_NOTICE, actions_in_narrow_band, bonuses
from fednpg.learning.moments import Increments
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.personal import Code
from fednpg.learning.surrogate import Surrogate
from fednpg.streams import Stream

UNIT_NOTICE = (
    "agent %d: its rewards seem to be in another unit than the federation's, "
    "so it multiplies them by %.2g. A stake this far from the others' is taken for a unit too"
)

log = logging.getLogger(__name__)


class AgentState(NamedTuple):
    algorithm: object
    increments: Increments  # of the moments, since the normaliser last moved
    rewards: RewardsSeen
    unit: Unit
    offset: Offset
    episodes: EpisodeLog
    code: Code | Nothing


@dataclass
class Work:
    """The batch in hand, for a site's own metrics."""

    tally: Array  # of its episodes
    steps: int  # that are new
    effect: Effect = field(default_factory=Effect)  # of the step, on this batch
    line: Line | None = None  # the last sizes that it measured


class Agent:
    def __init__(
        self, index: int, spec: Spec, collector: Collector, seed: int | None, min_steps: int = 1
    ) -> None:
        """`seed` fixes its own critic and its algorithm's draws. None keeps them secret."""
        self.index, self.spec, self.collector = index, spec, collector
        self._seed, self._min_steps = seed, min_steps
        learning, features = spec.learning, spec.network.features
        self._steps = learning.steps_of(index)
        self._critic = _critic_of(spec, index, seed)
        self.state = AgentState(
            algorithm=spec.method.agent_state,
            increments=Increments.none(features.width),
            rewards=RewardsSeen(),
            unit=Unit(),
            offset=Offset(),
            episodes=EpisodeLog.empty(1 + len(learning.measured)),
            code=Code.zero(spec.network.size) if learning.personal else Nothing(),
        )
        self.work: Work | None = None
        self.warned = False  # of an observation far beyond the usual
        self.cloned = False  # whether its logs went into the first policy
        self.logged: Array | None = None  # some of their features, until its first batch
        self._pull = Pull() if learning.agents > 1 else None  # None too once it has said so
        self._cramped = frozenset[int]()  # the actions that it has named for their narrow band
        self._latest = 0  # the last iteration that it sampled for

    def keep(self, **fields: object) -> None:
        """Replace fields of its state."""
        self.state = self.state._replace(**fields)  # type: ignore[arg-type]

    def behaviour(self, shared: SharedState) -> Behaviour:
        """The policy that it acts on."""
        return replace(self.spec.behaviour(shared), parameters=self.own(shared.parameters))

    def own(self, parameters: Array) -> Array:
        """Common parameters, with its code."""
        return parameters + self.code.policy if self.code else parameters

    @property
    def code(self) -> Code | None:
        """Its private weights, in a run with `personal`."""
        return self.state.code if isinstance(self.state.code, Code) else None

    def sample(self, shared: SharedState) -> Batch:
        if wanted := self.spec.learning.episodes:
            episodes, steps, most = [], 0, self.spec.most_steps(self.index)
            for episode in self.episodes(shared, wanted, self._min_steps):
                if (steps := steps + len(episode.rewards)) > most:
                    raise InputError(f"{wanted:,} episodes pass a batch's limit of {most:,} steps")
                episodes.append(episode)
            return Batch.joined(episodes)
        batch = self.collector.collect(self.behaviour(shared), self._steps, self._draws(shared))
        self.work = Work(batch.tally, batch.new_steps)
        return batch

    def compare_with_logs(self, seen: Array) -> None:
        """Refuse demos whose features do not fit those of its first live batch."""
        logged, self.logged = self.logged, None
        if logged is not None:
            check_units(logged, seen[:, : logged.shape[1]])

    def episodes(self, shared: SharedState, count: int, steps: int = 0) -> Iterator[Batch]:
        """So many, and more until they have so many steps."""
        self.work = work = Work(np.zeros_like(self.state.episodes.latest), 0)
        for episode in self.collector.episodes(self.behaviour(shared), self._draws(shared)):
            work.tally = work.tally + episode.tally
            work.steps += episode.new_steps
            yield episode
            if work.tally[0, 0] >= count and work.steps >= steps:
                return

    def minibatches(self, again: bool) -> np.random.Generator:
        """For cloning. As with batches, a second attempt must not repeat the first one's."""
        return Stream.DEMOS.generator(None if again else self._seed, self.index, 1)

    def _draws(self, shared: SharedState) -> int:
        """Which stream a batch is drawn from: the iteration's, unless it is sampled anew."""
        if shared.iteration > self._latest:
            self._latest = shared.iteration
            return shared.iteration
        # If anything recurred, an iteration's two sums could differ by an absent agent's term.
        nothing = Increments.none(len(shared.normaliser.mean))
        self.keep(increments=nothing, episodes=EpisodeLog.empty(len(self.state.episodes.latest)))
        return secrets.randbits(62)

    def compare_unit(self, gap: float) -> None:
        """Take the unit of reward that `Unit.compared` gives, and say so if that is news."""
        before = self.state.unit
        after = before.compared(gap)
        if after == before._replace(comparisons=after.comparisons):
            self.keep(unit=after)
            return
        self.keep(unit=after, offset=Offset())  # the offset was in the former unit
        if not after.log_size:
            text = "agent %d: its rewards are now near the federation's, and count as they are paid"
            log.warning(text, self.index)
        elif abs(after.log_size - before.log_size) > math.log(2):
            log.warning(UNIT_NOTICE, self.index, 1 / after.size)

    def targets(self, shared: SharedState, batch: Batch) -> Targets | None:
        """Show the critic a normalised batch. Give the samples for the federation's fit, if any."""
        return self._critic.begin(shared, batch, self._adjustments())

    def estimate(self, shared: SharedState, batch: Batch, targets: Targets | None) -> Estimate:
        """Have the critic estimate that batch's advantages, in the federation's unit of reward."""
        return self._critic.estimate(shared, batch, self._adjustments(), targets)

    def _adjustments(self) -> Adjustments:
        return Adjustments(
            unit=self.state.unit.size,
            offset=self.state.offset.value,
            code=self.code.critic if self.code else None,
        )

    def surrogate(
        self, shared: SharedState, estimate: Estimate, request: Contribute, weight: int
    ) -> Surrogate:
        """With the advantages normalised. Their gap to the others' also corrects its values."""
        learning, network, batch = self.spec.learning, self.spec.network, estimate.batch
        normalisation = Normalisation(request.centre, request.scale)
        advantages = normalisation.applied(estimate.advantages, trace_shares(batch, learning))
        bounds = self.spec.spaces.action_map.draw_bounds
        if learning.standardise and normalisation.scale:
            mean = float(estimate.advantages.mean())
            self.keep(offset=self.state.offset.after(batch, mean, normalisation, estimate.slope))
            own = self.own(shared.parameters)
            advantages += bonuses(network, own, batch, bounds, learning, shared.iteration)
        for action in set(actions_in_narrow_band(batch, bounds).tolist()) - self._cramped:
            log.warning(NARROW_NOTICE, self.index, action)
            self._cramped |= {action}
        return Surrogate(
            network,
            shared.parameters,
            batch,
            advantages,
            Stream.LOCAL_UPDATE.generator(self._seed, self.index, shared.iteration),
            1.0 if learning.std_rate is None else learning.std_rate,
            learning.padded_length(self.index, len(batch.rewards)),
            learning.thinning or 1,
            weight / self._steps,
            self.code.policy if self.code else None,
        )

    def personalise(self, problem: Surrogate, common: Array, size: float) -> Array:
        """Its code's part of the direction, beside the `common` one. It weighs the evidence too."""
        assert self.code is not None
        code, direction = self.code.directed(problem, common, size)
        self.keep(code=code)
        return direction

    def move_code(self, policy: Array) -> None:
        """Replace the policy's part of its code."""
        assert self.code is not None
        self.keep(code=self.code._replace(policy=policy))

    def fit_code(self, shared: SharedState, targets: Targets, heard: tuple[bytes, ...]) -> None:
        """Fit the critic's part of its code to what the shared critic leaves of its targets."""
        assert self.code is not None
        self.keep(code=self.code.fitted(self.spec.states.fit(shared, heard), targets))

    def watch_for_pull(self, problem: Surrogate, step: Array, question: Array | None) -> None:
        """With no code, it looks for the signs that it needs one, and says so once."""
        if self._pull is None or self._latest % WATCH_EVERY:
            return
        algo = self.spec.learning.algo
        mean_gradient = question if kind_of(algo).asks_gradient else None
        self._pull = self._pull.extended(problem, step, mean_gradient)
        if self._pull.lasting(self._latest, algo):
            log.warning("agent %d: %s", self.index, PULL_NOTICE)
            self._pull = None

    def measure(self, problem: Surrogate, direction: Array, probe: Probe) -> Effects:
        """The gain and the KL on its batch, at each size that the probe asks for."""
        sizes = (probe.size * multiples(bool(probe.aim))).astype(np.float32)
        effects = Effects.of(*problem.measure_each(problem.parameters + sizes[:, None] * direction))
        if self.work:
            line = Line(probe.size, effects)
            self.work.line = line
            self.work.effect = line.at(line.size_for(probe.aim) if probe.aim else probe.size)
        return effects

    def stepped(self, size: float) -> None:
        """The size that was chosen for its last batch's step."""
        if self.work and self.work.line:
            self.work.effect = self.work.line.at(size)

    def follow(self, earlier: SharedState, shared: SharedState) -> None:
        """Drop what belongs to an earlier shared state."""
        if shared.restarts != earlier.restarts:
            self.keep(algorithm=self.spec.method.restarted(self.state.algorithm))
        if not all(map(np.array_equal, shared.normaliser, earlier.normaliser)):
            self.keep(increments=Increments.none(len(shared.normaliser.mean)))

    def frozen(self) -> "Agent":
        """A copy that later iterations do not change."""
        past = copy(self)
        past.collector, past._critic, past.work = copy(self.collector), copy(self._critic), None
        return past

    def save(self) -> Saved:
        return {
            "collector": self.collector.save(),
            "critic": self._critic.save(),
            "state": trees.saved(self.state),
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """It pauses after each step that it replays, and says if the replay fails."""
        self._critic.restore(saved.get("critic", {}))
        self.state = trees.restored(self.state, saved["state"])
        if self.state.unit.log_size:
            log.warning(UNIT_NOTICE, self.index, 1 / self.state.unit.size)
        yield from self.collector.restore(saved.get("collector", {}))


def _critic_of(spec: Spec, agent: int, seed: int | None) -> Critic:
    features = spec.network.features
    if spec.learning.critic == "own":
        return OwnCritic(features, spec.learning, agent, seed)
    return SharedCriticView(
        features, spec.learning, agent, seed, lambda shared: spec.states.fit(shared, ())
    )
