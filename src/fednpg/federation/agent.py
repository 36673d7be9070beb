"""An agent: its collector, its critic, its own state, and the local work of an iteration.

`round.py` calls these methods in order, and does all the sending.
"""

import logging
import math
import secrets
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import SharedState
from fednpg.algorithms.catalogue import kind_of
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.log_comparison import LogComparison
from fednpg.collectors.logs import Logs
from fednpg.collectors.steps import Batch
from fednpg.errors import InputError
from fednpg.federation.messages import Contribute, Probe
from fednpg.federation.returns import EpisodeLog
from fednpg.federation.spec import Spec
from fednpg.federation.step_size import Effect, Effects, Line, measured
from fednpg.learning.action_values import LocalFit
from fednpg.learning.advantages import trace_shares
from fednpg.learning.calibration import Normalisation, Offset, RewardsSeen, Unit
from fednpg.learning.constraints import Constraints
from fednpg.learning.critic_targets import SharedCriticView, Targets
from fednpg.learning.critics import Adjustments, Critic, Estimate
from fednpg.learning.disagreement import PULL_NOTICE, WATCH_EVERY, Pull
from fednpg.learning.exploration import NARROW_NOTICE, actions_in_narrow_band, bonuses
from fednpg.learning.moments import Increments
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.personal import Code
from fednpg.learning.replay import ReplayCritic
from fednpg.learning.surrogate import Surrogate
from fednpg.limits import Limits
from fednpg.streams import Stream

UNIT_NOTICE = (
    "agent %d: its rewards seem to be in another unit than the federation's, "
    "so it multiplies them by %.2g. A stake this far from the others' is taken for a unit too"
)
COMMON_UNIT_NOTICE = (
    "agent %d: its rewards are now near the federation's, and count as they are paid"
)

log = logging.getLogger(__name__)


class AgentState(NamedTuple):
    """What an agent carries from one iteration to the next. The names are keys in checkpoints.

    Attributes:
        algorithm: The state of the algorithm's agent half, such as ADMM's dual.
        increments: The sums of its observations since the normaliser last moved.
        rewards: What it remembers of its rewards.
        unit: What it divides its rewards by.
        offset: What it adds to the shared critic's values.
        episodes: What it remembers of its episodes' returns.
        code: Under `--personal`, its private additions to the policy's and the critic's weights.
    """

    algorithm: object
    increments: Increments
    rewards: RewardsSeen
    unit: Unit
    offset: Offset
    episodes: EpisodeLog
    code: Code | Nothing


@dataclass
class Work:
    """What a site's own metrics need to know of the batch in hand.

    Attributes:
        tally: The counts and the sums of its episodes, as `returns.py` describes them.
        steps: How many of its steps are new.
        effect: The gain and the KL of the iteration's step, on this batch.
        line: The last step sizes that were measured on it.
    """

    tally: Array
    steps: int
    effect: Effect = field(default_factory=Effect)
    line: Line | None = None


class Agent:
    """One learner of the federation, with all that it keeps to itself.

    Attributes:
        index: Its number in the run.
        spec: What every party builds alike from the settings.
        collector: The source of its batches.
        critic: What gives it advantages.
        constraints: Its limits and its overrides, with what it has learned of them.
        state: What it carries from one iteration to the next.
        work: What it knows of the batch in hand, if there is one.
        warned_of_outliers: Whether it has warned of an observation far beyond the usual.
        cloned: Whether its logs went into the first policy.
        log_comparison: The comparison of its logs with its first live steps, until that is over.
    """

    def __init__(
        self,
        index: int,
        spec: Spec,
        collector: Collector,
        seed: int | None,
        min_steps: int = 1,
        limits: Limits | None = None,
    ) -> None:
        """Make an agent that has yet to sample.

        `seed` fixes the draws of its own critic and of its algorithm, and None keeps them secret.
        `min_steps` is the fewest steps in a batch of whole episodes.
        """
        learning = spec.learning
        self.index = index
        self.spec = spec
        self.collector = collector
        self._seed = seed
        self._min_steps = min_steps
        self._steps = learning.steps_of(index)
        self.critic = _critic_of(spec, index, seed)
        self.constraints = Constraints(limits or {}, spec.network, learning, index, seed)
        self.state = AgentState(
            algorithm=spec.method.agent_state,
            increments=Increments.none(spec.network.features.width),
            rewards=RewardsSeen(),
            unit=Unit(),
            offset=Offset(),
            episodes=EpisodeLog.empty(spec.tally_rows),
            code=Code.zero(spec.network.size) if learning.personal else Nothing(),
        )
        self.work: Work | None = None
        self.warned_of_outliers = False
        self.cloned = False
        self.log_comparison: LogComparison | None = None
        # This is the evidence that the agent needs a code. It is dropped once the agent has warned.
        # Stored steps recur, so under replay every agent would seem to pull one way.
        is_plain = not learning.replay and learning.local_steps == 1
        self._pull = Pull() if learning.agents > 1 and is_plain else None
        self._warned_actions = frozenset[int]()  # It has warned that these keep to a narrow band.
        self._last_sampled = 0  # This is the last iteration that it sampled for.
        self._stream = 0  # This is the number of the random stream of its last batch.

    def keep(self, **fields: object) -> None:
        """Replace some fields of the agent's state."""
        self.state = self.state._replace(**fields)  # type: ignore[arg-type]

    @property
    def code(self) -> Code | None:
        """The agent's private weights under `--personal`, and otherwise None."""
        return self.state.code if isinstance(self.state.code, Code) else None

    def own_parameters(self, parameters: Array) -> Array:
        """Add the agent's code, if it has one, to the shared policy's parameters."""
        return parameters + self.code.policy if self.code else parameters

    def behaviour(self, shared: SharedState) -> Behaviour:
        """Give the policy that the agent acts on, which is the shared one with its code."""
        return self.spec.behaviour(shared, self.code.policy if self.code else None)

    # Sampling.

    def sample(self, shared: SharedState) -> Batch:
        """Take the iteration's batch: a number of steps, or of whole episodes with `--episodes`."""
        episodes = self.spec.learning.episodes
        behaviour = self.behaviour(shared)
        earlier = self.work  # of the iteration's local steps so far
        if episodes:
            batch = self._batch_of_episodes(shared, episodes)
        else:
            batch = self.collector.collect(behaviour, self._steps, self._start_batch(shared))
            self.work = Work(tally=batch.tally, steps=batch.new_steps)
        if earlier and self.work and self.spec.learning.local_steps > 1:
            self.work = Work(earlier.tally + self.work.tally, earlier.steps + self.work.steps)
        self.critic.remember(batch, shared.iteration, self._stream)
        log_std = self.spec.network.log_std(behaviour.parameters)
        self.constraints.remember(batch, log_std, shared.iteration, self._stream)
        return batch

    def _batch_of_episodes(self, shared: SharedState, count: int) -> Batch:
        limit = self.spec.most_steps(self.index)
        episodes = []
        steps = 0
        for episode in self.episodes(shared, count, self._min_steps):
            steps += len(episode.rewards)
            if steps > limit:
                raise InputError(f"{count:,} episodes pass a batch's limit of {limit:,} steps")
            episodes.append(episode)
        return Batch.joined(episodes)

    def episodes(self, shared: SharedState, count: int, steps: int = 0) -> Iterator[Batch]:
        """Yield at least `count` episodes, and go on until they hold `steps` steps."""
        work = Work(tally=np.zeros_like(self.state.episodes.latest), steps=0)
        self.work = work
        episodes = self.collector.episodes(self.behaviour(shared), self._start_batch(shared))
        for number, episode in enumerate(episodes, 1):
            work.tally = work.tally + episode.tally
            work.steps += episode.new_steps
            yield episode
            ended, _ = work.tally[0]  # The first row is the count and the sum of the returns.
            if episode.by_controller.any():  # The tally leaves a controller's episodes out.
                ended = number
            if ended >= count and work.steps >= steps:
                return

    def _start_batch(self, shared: SharedState) -> int:
        """Give the number of the random stream that a new batch is drawn from.

        That is the iteration's number, unless the agent has sampled for this iteration before.
        Such a second attempt must share nothing with the first, or the two attempts' sums could
        differ by just an absent agent's term. So the agent then takes a secret stream, and forgets
        the statistics that it has gathered.
        """
        if shared.iteration > self._last_sampled:
            self._last_sampled = shared.iteration
            self._stream = shared.iteration
        else:
            self.keep(
                increments=Increments.none(len(shared.normaliser.mean)),
                episodes=EpisodeLog.empty(self.spec.tally_rows),
            )
            self._stream = secrets.randbits(62)
        return self._stream

    @property
    def has_experience(self) -> bool:
        """Whether the agent keeps its steps, and has some."""
        return isinstance(self.critic, ReplayCritic) and self.critic.stored_steps > 0

    def remember_logs(self, logs: Logs) -> None:
        """Under `--replay`, fill an empty buffer with the logs' steps, if those have rewards."""
        if not self.spec.learning.replay or self.has_experience:
            return
        batch = logs.experience(self.spec.spaces, self.spec.network)
        if batch is None:
            log.warning("agent %d: its demos have no rewards, so they are only cloned", self.index)
        else:
            self.critic.remember(batch, iteration=0, stream=0)
            log.info("agent %d: %s logged steps fill its buffer", self.index, f"{len(batch):,}")

    def fit_to_logs(self, shared: SharedState, random: np.random.Generator) -> LocalFit:
        """Take an iteration's steps of the critic's fit before iteration 1, and give the term."""
        assert isinstance(self.critic, ReplayCritic)
        return self.critic.fit(shared, self._adjustments(), random)

    def cloning_generator(self, again: bool) -> np.random.Generator:
        """Give the generator that draws minibatches from the agent's logs.

        As with batches, a second attempt (`again`) must not repeat the draws of the first.
        """
        seed = None if again else self._seed
        return Stream.DEMOS.generator(seed, self.index, 1)

    def compare_with_logs(self, live_features: Array, live_rewards: Array) -> None:
        """Refuse logs that do not fit the agent's first live steps."""
        if self.log_comparison and self.log_comparison.add(live_features, live_rewards):
            self.log_comparison = None

    # Advantages, and the surrogate.

    def compare_unit(self, gap: float) -> None:
        """Update the agent's unit of reward, and warn if the unit has changed much.

        `gap` is the logarithm of the spread of its rewards, less the federation's mean of those.
        """
        before = self.state.unit
        after = before.compared(gap)
        self.keep(unit=after)
        if after.log_size == before.log_size:
            return
        self.keep(offset=Offset())  # The offset was in the former unit.
        if not after.log_size:
            log.warning(COMMON_UNIT_NOTICE, self.index)
        elif abs(after.log_size - before.log_size) > math.log(2):
            log.warning(UNIT_NOTICE, self.index, 1 / after.size)

    def targets(self, shared: SharedState, batch: Batch) -> Any:
        """Show the critic a normalised batch. Give its targets for the federation's fit, if any."""
        return self.critic.begin(shared, batch, self._adjustments())

    def estimate(self, shared: SharedState, batch: Batch, targets: object) -> Estimate:
        """Estimate a normalised batch's advantages, in the federation's unit of reward."""
        adjustments = self._adjustments()
        estimate = self.critic.estimate(shared, batch, adjustments, targets)
        penalties = self.constraints.penalties(shared, batch, estimate.batch, adjustments)
        return replace(estimate, penalties=penalties)

    def _adjustments(self) -> Adjustments:
        return Adjustments(
            unit=self.state.unit.size,
            offset=self.state.offset.value,
            code=self.code.critic if self.code else None,
            policy_code=self.code.policy if self.code else None,
        )

    def surrogate(
        self, shared: SharedState, estimate: Estimate, request: Contribute, weight: int
    ) -> Surrogate:
        """Build the batch's surrogate objective, with the advantages normalised as `request` says.

        `weight` is for how many steps the batch counts. The gap between the batch's mean advantage
        and the federation's also corrects the offset that the agent adds to its values.
        """
        learning = self.spec.learning
        network = self.spec.network
        bounds = shared.action_normaliser(self.spec.spaces.action_map.draw_bounds)
        batch = estimate.batch

        normalisation = Normalisation(centre=request.centre, scale=request.scale)
        advantages = normalisation.applied(estimate.advantages, trace_shares(batch, learning))
        if learning.standardise and normalisation.scale:
            mean = float(estimate.advantages.mean())
            self.keep(offset=self.state.offset.after(batch, mean, normalisation, estimate.slope))
            own = self.own_parameters(shared.parameters)
            multiplier = sum(one.value for one in self.constraints.multipliers.values())
            advantages += bonuses(
                network, own, batch, bounds, learning, shared.iteration, multiplier
            )
        if estimate.penalties is not None:
            spread = 1.0 if learning.standardise else float(advantages.std()) or 1.0
            advantages -= spread * estimate.penalties

        for action in set(actions_in_narrow_band(batch, bounds).tolist()) - self._warned_actions:
            log.warning(NARROW_NOTICE, self.index, action)
            self._warned_actions |= {action}

        return Surrogate(
            network,
            shared.parameters,
            batch,
            advantages,
            random=Stream.LOCAL_UPDATE.generator(self._seed, self.index, shared.iteration),
            std_rate=1.0 if learning.std_rate is None else learning.std_rate,
            length=None if learning.replay else learning.padded_length(self.index, len(batch)),
            thinning=learning.thinning or 1,
            share=weight / self._steps,
            code=self.code.policy if self.code else None,
        )

    # The code, under `--personal`.

    def personalise(self, problem: Surrogate, common: Array, size: float) -> Array:
        """Give the direction of the agent's code, beside a step of `size` along `common`.

        This also adds the batch to the code's evidence that the agent differs from the others.
        """
        assert self.code is not None
        code, direction = self.code.directed(problem, common, size)
        self.keep(code=code)
        return direction

    def move_code(self, policy: Array) -> None:
        """Replace the policy's part of the agent's code."""
        assert self.code is not None
        self.keep(code=self.code._replace(policy=policy))

    def fit_code(
        self, shared: SharedState, targets: object, fit_messages: tuple[bytes, ...]
    ) -> None:
        """Fit the code's part in a shared state-value critic, if the run has such a critic."""
        assert self.code is not None
        if isinstance(targets, Targets):
            fit = self.spec.states.fit(shared, fit_messages)
            self.keep(code=self.code.fitted(fit, targets))

    def watch_for_pull(self, problem: Surrogate, step: Array, question: Array | None) -> None:
        """Warn once if the agent's gradients keep pulling away from the others'.

        An agent with no code does this, to find whether it needs one. `question` is the last
        vector that the server asked about, which for some algorithms is the mean gradient.
        """
        if self._pull is None or self._last_sampled % WATCH_EVERY:
            return
        algo = self.spec.learning.algo
        mean_gradient = question if kind_of(algo).asks_gradient else None
        self._pull = self._pull.extended(problem, step, mean_gradient)
        if self._pull.lasting(self._last_sampled, algo):
            log.warning("agent %d: %s", self.index, PULL_NOTICE)
            self._pull = None

    # The step.

    def measure(self, problem: Surrogate, direction: Array, probe: Probe) -> Effects:
        """Measure the gain and the KL on this batch, at each size that the probe asks for."""
        effects = measured(problem, direction, probe.size, ladder=bool(probe.aim))
        if self.work:
            # The chosen size comes only with the next update, so until then the agent guesses it.
            line = Line(size=probe.size, effects=effects)
            likely_size = line.size_for(probe.aim) if probe.aim else probe.size
            self.work.line = line
            self.work.effect = line.at(likely_size)
        return effects

    def note_step_size(self, size: float) -> None:
        """Note the size that the server chose for the last batch's step, for a site's metrics."""
        if self.work and self.work.line:
            self.work.effect = self.work.line.at(size)

    def follow(self, earlier: SharedState, shared: SharedState) -> None:
        """Go from one shared state to a later one, and drop what held only for the earlier."""
        if shared.restarts != earlier.restarts:
            self.keep(algorithm=self.spec.method.restarted(self.state.algorithm))
        if not all(map(np.array_equal, shared.normaliser, earlier.normaliser)):
            self.keep(increments=Increments.none(len(shared.normaliser.mean)))

    # Checkpoints.

    def frozen(self) -> "Agent":
        """Give a copy of the agent that later iterations do not change."""
        past = copy(self)
        past.collector = copy(self.collector)
        past.critic = copy(self.critic)
        past.constraints = copy(self.constraints)
        past.work = None
        return past

    def save(self, since: int = 0) -> Saved:
        """Give the agent's part of a checkpoint, if the last was from before iteration `since`."""
        return {
            "collector": self.collector.save(),
            "critic": self.critic.save(since),
            "constraints": self.constraints.save(since),
            "state": trees.saved(self.state),
        }

    def restore(self, saved: Saved) -> Iterator[str | None]:
        """Take up what `save` gave, and replay any episode that was in progress.

        It yields None after each step that it replays, and a notice if the replay fails.
        """
        self.critic.restore(saved.get("critic", {}))
        self.constraints.restore(saved.get("constraints", {}))
        self.state = trees.restored(self.state, saved["state"])
        if self.state.unit.log_size:
            log.warning(UNIT_NOTICE, self.index, 1 / self.state.unit.size)
        yield from self.collector.restore(saved.get("collector", {}))


def _critic_of(spec: Spec, agent: int, seed: int | None) -> Critic:
    """Make the agent's own critic, or its view of the shared one."""
    features = spec.network.features
    if spec.learning.replay:
        return ReplayCritic(spec.network, spec.learning, agent, seed)
    if spec.learning.critic == "own":
        return OwnCritic(features, spec.learning, agent, seed)
    return SharedCriticView(
        features, spec.learning, agent, seed, lambda shared: spec.states.fit(shared, ())
    )
