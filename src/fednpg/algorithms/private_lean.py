"""fednpg-lean under `--epsilon`: all that an episode gives is one vector with a norm of at most 1.

It depends on that episode and on the shared state alone. At first it serves a search for the units
of the features and the rewards. Nothing could check what a move of the normaliser does to a
policy, so no step is taken before the search ends, and after it the normaliser stays. From then on
the vector has three parts:

    gradient   in a few of lean's coordinates, and clipped at a multiple of the usual norm
    measures   where its return, length, value and gradient's norm lie from their estimates
    states     where its states lie from the model of the states

The estimated value stands in for a critic, and a step's KL is measured on the model's states.
θ and the basis stay put until the gradient, pooled over the iterations, stands out from its noise.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

from fednpg import trees
from fednpg.aggregation import noise
from fednpg.aggregation.layout import Layout, Nothing, Slot
from fednpg.algorithms.base import AnyMethod, Method, Shared, options_from
from fednpg.algorithms.catalogue import build, kind_of
from fednpg.algorithms.lean import Lean
from fednpg.algorithms.shared_basis import BasisOptions, SharedBasis, Subspace
from fednpg.arrays import Array, symmetric
from fednpg.collectors.steps import Batch
from fednpg.combinations import PRIVATE_ALGORITHM, PRIVATE_EPISODES
from fednpg.config import Learning
from fednpg.learning import derivatives
from fednpg.learning.noisy_estimates import (
    CLIP,
    SPREAD_TO_FLOOR,
    TRACKING_NOISE,
    NoisyMean,
    Search,
    Tracker,
)
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

FEWEST_COORDINATES = 16
MOST_CORRELATED = 16  # With more features than this, the model has only their variances.
# A gradient is clipped at so many times the usual norm. Less would favour the many short ones.
NORM_CLIP = 1.5
EVIDENCE = 3.5  # Noise alone passes for a gradient with a chance far below exp(-EVIDENCE).
FAINTEST = 0.01  # A pooled gradient whose noise has fallen to this norm is nil, and is dropped.
FOREIGN = 10.0  # A value so many times the usual one is in another unit of reward.

# The measures of an episode. The search has them first, and then the features.
MEASURES = 3
RETURN, LENGTH, VALUE = range(MEASURES)
READINGS = 2 * MEASURES + 1  # Each measure has two, and the last is of the gradient's norm.

# The parts of an episode's vector have at most these norms, whose squares add up to 1.
_GRADIENT_NORM = math.sqrt(0.7)
_READING_NORM = math.sqrt(0.15 / READINGS)
_STATES_NORM = math.sqrt(0.15)

# A typical episode's spread is less than that of all, and the policy will find new states. So the
# spreads that the search finds are widened by this factor.
_SPREAD_MARGIN = 1.65

SEARCHING = "the units of the features and the rewards are still being found"
TOO_NOISY = "the noise hides the signal, so more iterations are pooled"
RETURN_NOISE = "return_noise"  # This metric holds the deviation of a logged return's noise.


class Estimates(NamedTuple):
    """All that the server has made of the totals so far.

    Attributes:
        search: The search for the units of the measures and the features.
        measures: The centre and the spread of each measure, once the search has ended.
        log_norm: The logarithm of the norm of a usual episode's gradient.
        readings: The readings of the measures and of that norm, since they last moved.
        misfit: How far the states have lain from the state model, since the last step.
        state_model: The model of the states, as `SharedBasis` takes it.
        steps: How many steps θ has taken.
    """

    search: Search
    measures: Tracker
    log_norm: float
    readings: NoisyMean
    misfit: NoisyMean
    state_model: Array
    steps: float

    @property
    def searching(self) -> bool:
        """Whether any unit has yet to be found."""
        return bool(self.search.sought.any())


class Carried(NamedTuple):
    """What everyone holds.

    Attributes:
        direction: The last direction, for momentum.
        gradient: The mean gradient since the last step, in all the basis's coordinates.
        estimates: The server's latest.
    """

    direction: Array
    gradient: NoisyMean
    estimates: Estimates


class Broadcast(NamedTuple):
    """What the server sends.

    Attributes:
        gradient: The mean gradient since the last step, in the coordinates that travel. It has no
            precision if the next iteration starts a new mean.
        estimates: The server's latest.
    """

    gradient: NoisyMean
    estimates: Estimates


@dataclass(frozen=True)
class Reading:
    """What the server makes of a total.

    Attributes:
        broadcast: What it sends to the agents.
        mean_length: The estimate of an episode's length.
        mean_return: That of its return, or None while it is pooled or lies beyond its clip.
        metrics: Numbers to be logged.
        skipped: Why no step is due, or None if one is.
        prunes: Whether θ takes the whole direction even so, which only zeroes idle weights.
        normaliser: The normaliser's next mean and scale, if it moves.
        curvature: The estimate of yᵀHy for the direction y.
        signal: The share of the KL radius that the gradient's strength warrants.
        step_number: Counted from 1. The radius shrinks with this, so that waiting costs none.
    """

    broadcast: Broadcast
    mean_length: float
    mean_return: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None
    prunes: bool = False
    normaliser: tuple[Array, Array] | None = None
    curvature: float = 0.0
    signal: float = 0.0
    step_number: int = 0


class PrivateLean(Method[Array, Broadcast, Nothing, Nothing, Carried]):
    """The method of a private run. Clipping and noise go between its halves, `terms` and `read`."""

    defaults: ClassVar[dict[str, float]] = Lean.defaults | {
        "damping": 0.002,
        "delta": 0.05,
        "delta_halflife": 10,
    }
    ignores = ("standardise", "thinning", "critic_hidden", "action_penalty", "entropy", "bits")
    uses_critic = False

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning = learning
        self.network = network
        self.options = options_from(learning, BasisOptions)
        # With more coordinates, the noise would outweigh that of sampling.
        episodes = learning.agents * (learning.episodes or 0)
        most = int(episodes / noise.deviation(learning, learning.agents) ** 2)
        self.basis = SharedBasis(
            network, self.options, learning.seed, max(FEWEST_COORDINATES, most)
        )

        features = self.basis.features
        # This mask picks the entries of the states' second moment that an episode reports.
        correlated = features <= MOST_CORRELATED
        self._reported = self.basis.lower if correlated else np.eye(features, dtype=bool)
        self._misfit_clip = CLIP * math.sqrt(features)
        misfit_size = features + int(self._reported.sum())
        self._length = self.basis.kept + READINGS + misfit_size

        wanted = np.concatenate([np.ones(MEASURES), np.full(features, learning.normalise)])
        estimates = Estimates(
            search=Search.start(wanted),
            measures=Tracker(
                centre=np.zeros(MEASURES), spread=np.ones(MEASURES), floor=np.zeros(MEASURES)
            ),
            log_norm=0.0,
            readings=NoisyMean(np.zeros(READINGS)),
            misfit=NoisyMean(np.zeros(misfit_size)),
            state_model=self.basis.standard_model,
            steps=0.0,
        )
        self.carried = Carried(
            direction=np.zeros(network.size, np.float32),
            gradient=NoisyMean(np.zeros(network.size)),
            estimates=estimates,
        )

    def uplink(self, iteration: int) -> Layout[Array]:
        return noise.layout(self._length)

    def downlink(self, iteration: int) -> Layout[Broadcast]:
        example = self._without_gradient(self.carried.estimates)
        leaves = [np.asarray(leaf) for leaf in trees.leaves(example)]

        def build(*arrays: Array) -> Broadcast:
            pairs = zip(arrays, leaves, strict=True)
            shaped = [array.reshape(leaf.shape).astype(leaf.dtype) for array, leaf in pairs]
            return trees.rebuilt(example, shaped)

        # All travels in float64, since a centre can be a billion times its spread.
        return Layout(build, tuple(Slot(leaf.size, 64) for leaf in leaves))

    def direction(self, shared: Shared[Carried], broadcast: Broadcast) -> tuple[Array, Carried]:
        before = shared.carried
        estimates = broadcast.estimates
        direction = np.zeros_like(before.direction)
        gradient = np.zeros_like(before.gradient.mean)
        if before.estimates.searching:
            direction = self._pruning(shared.parameters, estimates.search)
        elif estimates.steps > before.estimates.steps:
            direction = self._subspace(shared).direction(broadcast.gradient.mean, before.direction)
            return direction, Carried(direction, NoisyMean(gradient), estimates)
        elif broadcast.gradient.precision:
            gradient[self._subspace(shared).kept] = broadcast.gradient.mean

        # Momentum fades during a wait: after one, the last direction would only overshoot.
        faded = before.direction * np.float32(self.options.momentum)
        pooled = NoisyMean(gradient, broadcast.gradient.precision)
        return direction, Carried(faded, pooled, estimates)

    def _pruning(self, parameters: Array, search: Search) -> Array:
        """Give the direction that zeroes the first layer's weights on the constant features.

        A constant may start to vary, and random weights on it would then upset the policy.
        """
        constant = np.flatnonzero(search.spread[MEASURES:] == 0)
        mlp = self.network.mlp("fednpg-lean")
        direction = np.zeros(self.network.size, np.float32)
        first_layer = mlp.matrices(direction)[0]  # This is a view into the direction.
        first_layer[constant] = -mlp.matrices(parameters)[0][constant]
        return direction

    # The agent half.

    def terms(self, shared: Shared[Carried], episodes: Iterable[Batch]) -> Array:
        """Give a row for each episode. The episodes come as collected, not yet normalised."""
        term = self._search_term if shared.carried.estimates.searching else self._learning_term
        with np.errstate(all="ignore"):  # What is not finite will count as zero.
            return np.array([term(shared, episode) for episode in episodes])

    def _search_term(self, shared: Shared[Carried], episode: Batch) -> Array:
        search = shared.carried.estimates.search
        measures, _ = self._measured(episode, baseline=0.0)
        measures_by_step = np.tile(measures, (len(episode.rewards), 1))
        values = np.hstack([measures_by_step, episode.observations])
        readings = search.readings(values).ravel() * _search_scale(search)
        return np.pad(readings, (0, self._length - len(readings)))

    def _learning_term(self, shared: Shared[Carried], episode: Batch) -> Array:
        estimates = shared.carried.estimates
        measures, advantages = self._measured(episode, baseline=estimates.measures.centre[VALUE])
        normalised = replace(episode, observations=shared.normaliser(episode.observations))

        gradient, log_excess = self._clipped_gradient(shared, normalised, advantages)
        norm_reading = np.clip(log_excess / CLIP, -1, 1)
        readings = np.append(_readings(estimates.measures, measures), norm_reading)
        misfit = self._misfit(estimates.state_model, normalised.observations)
        misfit /= max(self._misfit_clip, float(np.linalg.norm(misfit)))
        return np.concatenate(
            [_GRADIENT_NORM * gradient, _READING_NORM * readings, _STATES_NORM * misfit]
        )

    def _clipped_gradient(
        self, shared: Shared[Carried], episode: Batch, advantages: Array
    ) -> tuple[Array, float]:
        """Give an episode's sketched gradient, and the logarithm of its norm over the usual one.

        The gradient is in units of the norm at which it is clipped.
        """
        # The largest advantage is divided out, so that float32 holds any reward.
        largest = np.abs(advantages).max() or 1.0
        gradient = derivatives.gradient(
            self.network, shared.parameters, episode, advantages / largest
        )
        gradient[self.network.model.size :] *= self.learning.std_rate
        gradient = self._subspace(shared).sketched(gradient)
        norm = float(np.linalg.norm(gradient))
        if not norm:
            return gradient, 0.0
        log_excess = np.log(norm) + np.log(largest) - shared.carried.estimates.log_norm
        gradient *= min(1, np.exp(log_excess) / NORM_CLIP) / norm
        return gradient, log_excess

    def _measured(self, episode: Batch, baseline: float) -> tuple[Array, Array]:
        """Give an episode's measures, and its advantages if every state's value is `baseline`.

        Those are linear in the baseline. The episode's value is the one that makes their mean zero.
        """
        from fednpg.learning.advantages import advantages  # It loads Numba.

        steps = len(episode.rewards)
        truncations = len(episode.truncations)
        at_zero = advantages(episode, np.zeros(steps), np.zeros(truncations), self.learning)
        unrewarded = replace(episode, rewards=np.zeros(steps))
        slope = -advantages(unrewarded, np.ones(steps), np.ones(truncations), self.learning)
        value = at_zero.sum() / slope.sum() if slope.any() else 0.0
        measures = np.array([episode.rewards.sum(), steps, value])
        return measures, at_zero - baseline * slope

    def _misfit(self, state_model: Array, states: Array) -> Array:
        """Give the states' first two moments in the model's units, less the model's own."""
        model = self.basis.states(state_model)
        whitened = np.linalg.solve(model.root, (states - model.mean).T)
        second = whitened @ whitened.T / len(states) - np.eye(len(whitened))
        return np.concatenate([whitened.mean(axis=1), second[self._reported]])

    # The server half.

    def read(self, shared: Shared[Carried], mean: Array, deviation: float) -> Reading:
        """Interpret the mean of the episodes' terms, whose entries have noise of `deviation`."""
        carried = shared.carried
        if carried.estimates.searching:
            return self._read_search(carried.estimates, mean, deviation)

        # Pool each part of the mean with those of earlier iterations.
        subspace = self._subspace(shared)
        kept = self.basis.kept
        new_gradient, readings, misfit = np.split(mean, [kept, kept + READINGS])
        earlier = NoisyMean(carried.gradient.mean[subspace.kept], carried.gradient.precision)
        gradient = earlier.extended(new_gradient, deviation)
        estimates = self._pooled(carried.estimates, readings, misfit, deviation)
        estimates, mean_return, metrics = _tracked(estimates)

        # Of noise alone this statistic is χ², whose tail Laurent and Massart (2000) bound.
        statistic = float(gradient.mean @ gradient.mean) * gradient.precision
        stands_out = statistic > kept + 2 * math.sqrt(kept * EVIDENCE) + 2 * EVIDENCE
        is_nil = math.sqrt(kept) * gradient.noise < FAINTEST
        broadcast = Broadcast(gradient, estimates)
        if stands_out or is_nil:
            estimates = estimates._replace(
                state_model=self._refitted(estimates.state_model, estimates.misfit),
                misfit=estimates.misfit.emptied(),
                steps=estimates.steps + 1 if stands_out else estimates.steps,
            )
            broadcast = Broadcast(NoisyMean(gradient.mean), estimates)

        reading = Reading(
            broadcast,
            mean_length=max(1.0, estimates.measures.centre[LENGTH]),
            mean_return=mean_return,
            metrics=metrics,
        )
        if not stands_out:
            return replace(reading, skipped=TOO_NOISY)
        coordinates = subspace.coordinates(gradient.mean, carried.direction)
        iterations_pooled = gradient.precision * deviation**2
        return replace(
            reading,
            curvature=float((subspace.basis.curvature + self.options.damping) @ coordinates**2),
            # A gradient that took many iterations to show is small, and a full step overshoots.
            signal=(1 - kept / statistic) / math.sqrt(iterations_pooled),
            step_number=int(estimates.steps),
        )

    def _pooled(
        self, estimates: Estimates, readings: Array, misfit: Array, deviation: float
    ) -> Estimates:
        """Add two parts of an iteration's mean to the estimates, each back in its own units."""
        readings_noise = deviation / _READING_NORM
        misfit_unit = self._misfit_clip / _STATES_NORM
        return estimates._replace(
            readings=estimates.readings.extended(readings / _READING_NORM, readings_noise),
            misfit=estimates.misfit.extended(misfit * misfit_unit, deviation * misfit_unit),
        )

    def _read_search(self, estimates: Estimates, mean: Array, deviation: float) -> Reading:
        before = estimates.search
        scale = _search_scale(before)
        resolution = np.full(len(before.centre), 1e-9)
        resolution[LENGTH] = 0.05  # The length serves only to count steps, and is often fixed.
        readings = mean[: before.pool.mean.size].reshape(2, -1)
        search = before.after(readings / scale, deviation / scale, resolution)
        estimates = estimates._replace(search=search)

        # Until it is found, a centre can be a hundred times too large.
        length = 1.0 if search.sought[LENGTH] else max(1.0, search.centre[LENGTH])
        if estimates.searching:
            why = SEARCHING if search.moves > before.moves else TOO_NOISY
            return Reading(self._without_gradient(estimates), mean_length=length, skipped=why)
        return self._end_search(estimates, length)

    def _end_search(self, estimates: Estimates, mean_length: float) -> Reading:
        """Start the tracker, the normaliser and the state model from what the search has found."""
        centre = estimates.search.centre
        spread = _SPREAD_MARGIN * estimates.search.spread
        constant = estimates.search.spread == 0

        # A constant measure may yet move, so it gets a twentieth of its size, or 1 if it is zero.
        spread_if_constant = np.where(centre, 0.05 * np.abs(centre), 1)
        measure_spread = np.where(constant, spread_if_constant, spread)[:MEASURES]
        tracker = Tracker(
            centre=centre[:MEASURES], spread=measure_spread, floor=measure_spread / SPREAD_TO_FLOOR
        )
        estimates = estimates._replace(measures=tracker, log_norm=math.log(measure_spread[RETURN]))

        normaliser = None
        constant_features = constant[MEASURES:]
        if self.learning.normalise and not estimates.steps:
            scale = np.where(constant, np.maximum(1, 1e-6 * np.abs(centre)), spread)
            normaliser = (centre[MEASURES:], scale[MEASURES:])
            root = np.diag(np.where(constant_features, 0.1, 1))
            state_model = self.basis.state_model(np.zeros(len(root)), root)
            estimates = estimates._replace(state_model=state_model)
        return Reading(
            self._without_gradient(estimates),
            mean_length=mean_length,
            skipped=SEARCHING,
            prunes=bool(constant_features.any()),
            normaliser=normaliser,
        )

    def _refitted(self, state_model: Array, misfit: NoisyMean) -> Array:
        """Move the state model towards the states, by the misfit that has been pooled."""
        model = self.basis.states(state_model)
        features = self.basis.features
        lower = self.basis.lower
        # As in a Kalman filter, the gain falls with the noise, which grows with the features.
        gain = 0.7 / (1 + 4 * features * misfit.noise**2)
        mean = model.mean + (gain * model.root) @ misfit.mean[:features]

        second = np.zeros(lower.shape)
        second[self._reported] = misfit.mean[features:]
        excesses, axes = np.linalg.eigh(symmetric(second[lower], lower))
        stretched = (model.root @ axes) * np.exp(0.5 * gain * excesses.clip(-1, 2))
        variances, axes = np.linalg.eigh(stretched @ stretched.T)
        root = (axes * np.sqrt(variances.clip(1e-4, 1e4))) @ axes.T
        return self.basis.state_model(mean, root)

    def kl(self, shared: Shared[Carried], parameters: Array) -> float:
        """Measure the KL of a step to `parameters`, on states that are drawn from the model.

        The step's curvature alone can be a hundred times off.
        """
        random = Stream.SYNTHETIC_STATES.generator(self.learning.seed, shared.iteration, 1)
        states = self.basis.states(shared.carried.estimates.state_model).drawn(random)
        return self.network.kl(shared.parameters, parameters, states)

    def _subspace(self, shared: Shared[Carried]) -> Subspace:
        """Give the basis. It is drawn for each step, so that pooled gradients all share one."""
        estimates = shared.carried.estimates
        return self.basis.at(shared.parameters, estimates.state_model, int(estimates.steps))

    def _without_gradient(self, estimates: Estimates) -> Broadcast:
        return Broadcast(NoisyMean(np.zeros(self.basis.kept)), estimates)


def _search_scale(search: Search) -> float:
    """Give the factor that brings a search's readings to a norm of at most 1."""
    return 1 / math.sqrt(2 * search.sought.sum())


def _readings(tracker: Tracker, measures: Array) -> Array:
    """Give the tracker's readings of an episode's measures.

    A foreign value leaves the baseline alone, which would otherwise drown all other advantages.
    It reads as twice the usual square, so the spread still grows if most values are foreign.
    """
    readings = tracker.readings(measures)
    usual_value = abs(tracker.centre[VALUE]) + tracker.spread[VALUE]
    if abs(measures[VALUE]) > FOREIGN * usual_value:
        readings[:, VALUE] = [0.0, -0.4]
    return readings


def _tracked(estimates: Estimates) -> tuple[Estimates, float | None, dict[str, float]]:
    """Move the measures if their readings are precise enough.

    Returns:
        The estimates, the mean return if it can be logged, and the metrics that go with that.
    """
    readings = estimates.readings
    before = estimates.measures
    too_noisy = readings.noise > TRACKING_NOISE
    # A value that has plainly moved cannot wait, since a stale baseline adds to a gradient's noise.
    value_moved = min(1, abs(readings.mean[VALUE])) > 3.5 * readings.noise
    if too_noisy and not value_moved:
        return estimates, None, {}

    measures = before.after(readings.mean[:-1].reshape(2, MEASURES))
    norm_reading = float(readings.mean[-1].clip(-1, 1))
    estimates = estimates._replace(
        measures=measures,
        log_norm=estimates.log_norm + CLIP * norm_reading,
        readings=readings.emptied(),
    )
    return_is_clipped = abs(readings.mean[RETURN]) > 0.8
    if too_noisy or return_is_clipped:
        return estimates, None, {}
    deviation = float(CLIP * before.spread[RETURN] * readings.noise)
    return estimates, float(measures.centre[RETURN]), {RETURN_NOISE: deviation}


def remedies(learning: Learning, agents: int) -> str:
    """Say what would cut the noise until each iteration gives estimates, or at least to a third."""
    episodes = learning.episodes or 0
    deviation = noise.deviation(learning, agents)
    factor = max(3.0, deviation / (agents * episodes * _READING_NORM * TRACKING_NOISE))
    # Unless they share the noise, each further agent brings as much as the first.
    share_noise = learning.secure and not learning.honest
    agents_factor = factor if share_noise else factor**2
    text = (
        f"For {factor:.2g} times less noise, use --episodes {math.ceil(episodes * factor)}, or "
        f"about {math.ceil(agents * agents_factor):,} agents"
    )
    if learning.secure:
        return text
    if agents < 3:
        return f"{text}, or far fewer with --secure"
    return f"{text}; --secure alone gives {math.sqrt(agents - 1):.2g} times less"


def implied_settings(chosen: Mapping[str, object]) -> dict[str, object]:
    """Give the settings that `--epsilon` implies, whatever a preset has. Without it, give none."""
    if chosen.get("epsilon") is None:
        return {}
    implied: dict[str, object] = {"algo": PRIVATE_ALGORITHM, "critic": None}
    if "steps" not in chosen:
        implied["episodes"] = PRIVATE_EPISODES
    return implied


def method_class(settings: Mapping[str, Any]) -> type[Method[Any, Any, Any, Any, Any]]:
    """Give the class that learns under these settings: this one, or else the algorithm's."""
    return kind_of(settings["algo"]) if settings.get("epsilon") is None else PrivateLean


def build_method(learning: Learning, network: PolicyNetwork) -> AnyMethod:
    """Build the method of a run: the private one under `--epsilon`, or else its algorithm."""
    if learning.epsilon:
        return cast(AnyMethod, PrivateLean(learning, network))
    return build(learning, network)
