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
from fednpg.algorithms.base import AnyMethod, Method, Shared
from fednpg.algorithms.catalogue import build, kind_of
from fednpg.algorithms.lean import Lean
from fednpg.algorithms.shared_basis import BasisOptions, SharedBasis, Subspace
from fednpg.arrays import Array, symmetric
from fednpg.collectors.steps import Batch
from fednpg.combinations import PRIVATE_ALGORITHM, PRIVATE_EPISODES
from fednpg.config import Learning, validated
from fednpg.learning import derivatives
from fednpg.learning.noisy_estimates import CLIP, TRACKING_NOISE, Pool, Search, Tracker
from fednpg.policy.network import PolicyNetwork
from fednpg.streams import Stream

FEWEST_COORDINATES = 16
MOST_CORRELATED = 16  # features; with more, the model has only their variances
NORM_CLIP = 1.5  # times the usual norm; less would favour the many short gradients
EVIDENCE = 3.5  # noise alone passes for a gradient with a chance far below exp(-this)
FAINTEST = 0.01  # a pool whose noise has fallen to this norm holds no gradient, and is dropped
FOREIGN = 10.0  # a value so many times the usual one is in another unit of reward
RETURN, LENGTH, VALUE = range(3)  # the tracked measures
READINGS = 7  # two of each, and one of the gradient's norm
# The most that the norm of the gradient, each reading and the states' part can be.
_GRADIENT, _READING, _STATES = np.sqrt([0.7, 0.15 / READINGS, 0.15]).tolist()

SEARCHING = "the units of the features and the rewards are still being found"
TOO_NOISY = "the noise hides the signal, so more iterations are pooled"
RETURN_NOISE = "return_noise"  # the metric that holds the deviation of a logged return's noise


class Estimates(NamedTuple):
    """All that the server has made of the totals so far."""

    search: Search  # for the measures, and then the features
    measures: Tracker
    log_norm: float  # of a usual episode's gradient
    readings: Pool  # of those two, since they last moved
    misfit: Pool  # of the state model, since the last step
    state_model: Array
    steps: float


class Carried(NamedTuple):
    direction: Array
    gradient: Pool  # since the last step, in all the basis's coordinates
    estimates: Estimates


class Broadcast(NamedTuple):
    gradient: Pool  # in the coordinates that travel; with no precision if the pool ends here
    estimates: Estimates


@dataclass(frozen=True)
class Reading:
    """What the server makes of a total."""

    broadcast: Broadcast
    mean_length: float
    mean_return: float | None = None  # None while it is pooled, or lies beyond its clip
    metrics: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None  # why no step is due
    prunes: bool = False  # even so, θ takes the whole direction, which only zeroes idle weights
    normaliser: tuple[Array, Array] | None = None  # its next mean and scale, if it moves
    curvature: float = 0.0
    signal: float = 0.0  # the share of the KL radius that the gradient's strength warrants
    step_number: int = 0  # from 1. The radius shrinks with this, so that waiting costs none.


class PrivateLean(Method[Array, Broadcast, Nothing, Nothing, Carried]):
    """Its halves are `terms` and `read`. Clipping and noise go between them."""

    defaults: ClassVar[dict[str, float]] = Lean.defaults | {
        "damping": 0.002,
        "delta": 0.05,
        "delta_halflife": 10,
    }
    ignores = ("standardise", "thinning", "critic_hidden", "action_penalty", "entropy", "bits")
    uses_critic = False
    can_keep_outputs = False  # the normaliser's moves are only a search for the features' units

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        self.learning, self.network = learning, network
        own = {key: it for key, it in learning.options.items() if key in BasisOptions.model_fields}
        self.options = validated(BasisOptions, own)
        # With more coordinates, the noise would outweigh that of sampling.
        episodes = learning.agents * (learning.episodes or 0)
        most = int(episodes / noise.deviation(learning, learning.agents) ** 2)
        self.basis = SharedBasis(
            network, self.options, learning.seed, max(FEWEST_COORDINATES, most)
        )
        features = self.basis.features
        self._tracked = (
            self.basis.lower if features <= MOST_CORRELATED else np.eye(features, dtype=bool)
        )
        self._misfit_clip = CLIP * math.sqrt(features)
        misfit = Pool(np.zeros(features + self._tracked.sum()))
        self._length = self.basis.kept + READINGS + len(misfit.mean)
        search = Search.start(np.r_[np.ones(3), np.full(features, learning.normalise)])
        measures, readings = Tracker(np.zeros(3), np.ones(3), np.zeros(3)), Pool(np.zeros(READINGS))
        self.carried = Carried(
            np.zeros(network.size, np.float32),
            Pool(np.zeros(network.size)),
            Estimates(search, measures, 0.0, readings, misfit, self.basis.standard_model, 0.0),
        )

    def uplink(self, iteration: int) -> Layout[Array]:
        return noise.layout(self._length)

    def downlink(self, iteration: int) -> Layout[Broadcast]:
        """In float64, since a centre can be a billion times its spread."""
        example = Broadcast(Pool(np.zeros(self.basis.kept)), self.carried.estimates)
        leaves = [np.asarray(it) for it in trees.leaves(example)]

        def build(*arrays: Array) -> Broadcast:
            pairs = zip(arrays, leaves, strict=True)
            return trees.rebuilt(example, [a.reshape(b.shape).astype(b.dtype) for a, b in pairs])

        return Layout(build, tuple(Slot(it.size, 64) for it in leaves))

    def direction(self, shared: Shared[Carried], broadcast: Broadcast) -> tuple[Array, Carried]:
        (gradient, estimates), (last, pool, before) = broadcast, shared.carried
        direction, pool = np.zeros_like(last), pool.emptied()
        if before.search.sought.any():
            # A constant may start to vary, and random weights on it would then upset the policy.
            idle, mlp = np.flatnonzero(estimates.search.spread[3:] == 0), self.network.mlp("")
            mlp.matrices(direction)[0][idle] = -mlp.matrices(shared.parameters)[0][idle]
        elif estimates.steps > before.steps:
            direction = self._subspace(shared).direction(gradient.mean, last)
            return direction, Carried(direction, pool, estimates)
        elif gradient.precision:
            pool.mean[self._subspace(shared).kept] = gradient.mean
        # Momentum fades during a wait: after one, the last direction would only overshoot.
        faded = last * np.float32(self.options.momentum)
        return direction, Carried(faded, Pool(pool.mean, gradient.precision), estimates)

    # The agent half.

    def terms(self, shared: Shared[Carried], episodes: Iterable[Batch]) -> Array:
        """One row for each episode, as it was collected."""
        searching = shared.carried.estimates.search.sought.any()
        term = self._search_term if searching else self._learning_term
        with np.errstate(all="ignore"):  # what is not finite counts as zero
            return np.array([term(shared, episode) for episode in episodes])

    def _search_term(self, shared: Shared[Carried], episode: Batch) -> Array:
        search, (measures, _) = shared.carried.estimates.search, self._measured(episode, 0.0)
        values = np.hstack([np.tile(measures, (len(episode.rewards), 1)), episode.observations])
        readings = search.readings(values).ravel() * _share(search)
        return np.pad(readings, (0, self._length - len(readings)))

    def _learning_term(self, shared: Shared[Carried], episode: Batch) -> Array:
        estimates = shared.carried.estimates
        measures, advantages = self._measured(episode, estimates.measures.centre[VALUE])
        seen = replace(episode, observations=shared.normaliser(episode.observations))
        largest = np.abs(advantages).max() or 1.0  # taken out, so that float32 holds any reward
        gradient = derivatives.gradient(self.network, shared.parameters, seen, advantages / largest)
        gradient[self.network.model.size :] *= self.learning.std_rate
        gradient = self._subspace(shared).sketched(gradient)
        norm = float(np.linalg.norm(gradient))
        excess = np.log(norm) + np.log(largest) - estimates.log_norm if norm else 0.0
        gradient *= min(1, np.exp(excess) / NORM_CLIP) / (norm or 1)
        readings = np.append(_readings(estimates.measures, measures), np.clip(excess / CLIP, -1, 1))
        misfit = self._misfit(estimates.state_model, seen.observations)
        misfit /= max(self._misfit_clip, float(np.linalg.norm(misfit)))
        return np.concatenate([_GRADIENT * gradient, _READING * readings, _STATES * misfit])

    def _measured(self, episode: Batch, baseline: float) -> tuple[Array, Array]:
        """Its measures, and its advantages if every state's value is `baseline`.

        Those are linear in the baseline. The episode's value is the one that makes their mean zero.
        """
        from fednpg.learning.advantages import advantages  # it loads Numba

        steps, cuts = np.ones(len(episode.rewards)), np.ones(len(episode.truncations))
        earned = advantages(episode, 0 * steps, 0 * cuts, self.learning)
        slope = -advantages(replace(episode, rewards=0 * steps), steps, cuts, self.learning)
        value = earned.sum() / slope.sum() if slope.any() else 0.0
        return np.array([episode.rewards.sum(), len(steps), value]), earned - baseline * slope

    def _misfit(self, state_model: Array, states: Array) -> Array:
        """The first two moments in the model's own units, less what the model has for them."""
        model = self.basis.states(state_model)
        white = np.linalg.solve(model.root, (states - model.mean).T)
        second = white @ white.T / len(states) - np.eye(len(white))
        return np.concatenate([white.mean(axis=1), second[self._tracked]])

    # The server half.

    def read(self, shared: Shared[Carried], mean: Array, deviation: float) -> Reading:
        """From the mean of the episodes' terms, and the deviation of each entry's noise."""
        _, pool, estimates = shared.carried
        if estimates.search.sought.any():
            return self._searched(estimates, mean, deviation)
        subspace, kept = self._subspace(shared), self.basis.kept
        gradient, readings, misfit = np.split(mean, [kept, kept + READINGS])
        pool = Pool(pool.mean[subspace.kept], pool.precision).extended(gradient, deviation)
        pooled, unit = pool.precision * deviation**2, self._misfit_clip / _STATES
        estimates = estimates._replace(
            readings=estimates.readings.extended(readings / _READING, deviation / _READING),
            misfit=estimates.misfit.extended(misfit * unit, deviation * unit),
        )
        estimates, mean_return, metrics = _tracked(estimates)

        # Of noise alone this is χ², whose tail Laurent and Massart (2000) bound.
        statistic = float(pool.mean @ pool.mean) * pool.precision
        steps = statistic > kept + 2 * math.sqrt(kept * EVIDENCE) + 2 * EVIDENCE
        if steps or math.sqrt(kept) * pool.noise < FAINTEST:
            estimates = estimates._replace(
                state_model=self._refitted(estimates.state_model, estimates.misfit),
                misfit=estimates.misfit.emptied(),
                steps=estimates.steps + steps,
            )
            pool = Pool(pool.mean)
        length = max(1.0, estimates.measures.centre[LENGTH])
        reading = Reading(Broadcast(pool, estimates), length, mean_return, metrics)
        if not steps:
            return replace(reading, skipped=TOO_NOISY)
        coordinates = subspace.coordinates(pool.mean, shared.carried.direction)
        return replace(
            reading,
            curvature=float((subspace.basis.curvature + self.options.damping) @ coordinates**2),
            # A gradient that took many iterations to show is small, and a full step overshoots.
            signal=(1 - kept / statistic) / math.sqrt(pooled),
            step_number=int(estimates.steps),
        )

    def _searched(self, estimates: Estimates, mean: Array, deviation: float) -> Reading:
        before, share = estimates.search, _share(estimates.search)
        resolution = np.full(len(before.centre), 1e-9)
        resolution[LENGTH] = 0.05  # it only counts steps, and is often fixed
        readings = mean[: before.pool.mean.size].reshape(2, -1)
        search = before.after(readings / share, deviation / share, resolution)
        estimates = estimates._replace(search=search)
        nothing = Pool(np.zeros(self.basis.kept))
        # Until it is found, a centre can be a hundred times too large.
        length = 1.0 if search.sought[LENGTH] else max(1.0, search.centre[LENGTH])
        if search.sought.any():
            why = SEARCHING if search.moves > before.moves else TOO_NOISY
            return Reading(Broadcast(nothing, estimates), length, skipped=why)

        # A typical episode's spread is less than that of all, and the policy will find new states.
        centre, spread, constant = search.centre, 1.65 * search.spread, search.spread == 0
        width = np.where(constant, np.where(centre, 0.05 * np.abs(centre), 1), spread)[:3]
        estimates = estimates._replace(
            measures=Tracker(centre[:3], width, width / 10), log_norm=math.log(width[RETURN])
        )
        normaliser = None
        if self.learning.normalise and not estimates.steps:
            scale = np.where(constant, np.maximum(1, 1e-6 * np.abs(centre)), spread)
            normaliser, root = (centre[3:], scale[3:]), np.diag(np.where(constant[3:], 0.1, 1))
            model = np.r_[np.zeros(len(root)), root[self.basis.lower]]
            estimates = estimates._replace(state_model=model)
        return Reading(
            Broadcast(nothing, estimates),
            length,
            skipped=SEARCHING,
            prunes=bool(constant[3:].any()),
            normaliser=normaliser,
        )

    def _refitted(self, state_model: Array, misfit: Pool) -> Array:
        """As in a Kalman filter, the gain falls with the noise, which grows with the features."""
        model = self.basis.states(state_model)
        features, lower = self.basis.features, self.basis.lower
        gain, second = 0.7 / (1 + 4 * features * misfit.noise**2), np.zeros(lower.shape)
        second[self._tracked] = misfit.mean[features:]
        values, axes = np.linalg.eigh(symmetric(second[lower], lower))
        stretched = model.root @ axes * np.exp(0.5 * gain * values.clip(-1, 2))
        values, axes = np.linalg.eigh(stretched @ stretched.T)
        root = axes * np.sqrt(values.clip(1e-4, 1e4)) @ axes.T
        return np.concatenate(
            [model.mean + gain * model.root @ misfit.mean[:features], root[lower]]
        )

    def kl(self, shared: Shared[Carried], parameters: Array) -> float:
        """Of a step, on states from the model. Its curvature alone can be a hundred times off."""
        random = Stream.SYNTHETIC_STATES.generator(self.learning.seed, shared.iteration, 1)
        states = self.basis.states(shared.carried.estimates.state_model).drawn(random)
        return self.network.kl(shared.parameters, parameters, states)

    def _subspace(self, shared: Shared[Carried]) -> Subspace:
        """It is drawn anew for each step, and not each iteration, so that a pool has one basis."""
        estimates = shared.carried.estimates
        return self.basis.at(shared.parameters, estimates.state_model, int(estimates.steps))


def _share(search: Search) -> float:
    """The factor that gives a search's readings a norm of at most 1."""
    return 1 / math.sqrt(2 * search.sought.sum())


def _readings(tracker: Tracker, measures: Array) -> Array:
    """A foreign value leaves the baseline alone, which would otherwise drown all other advantages.

    It reads as twice the usual square, so the spread still grows if most values are foreign.
    """
    readings = tracker.readings(measures)
    if abs(measures[VALUE]) > FOREIGN * (abs(tracker.centre[VALUE]) + tracker.spread[VALUE]):
        readings[:, VALUE] = 0.0, -0.4
    return readings


def _tracked(estimates: Estimates) -> tuple[Estimates, float | None, dict[str, float]]:
    """With the measures moved, if their pool is precise enough, and what is then logged."""
    pool, before = estimates.readings, estimates.measures
    # A value that has plainly moved cannot wait, since a stale baseline adds to a gradient's noise.
    moved = min(1, abs(pool.mean[VALUE])) > 3.5 * pool.noise
    if pool.noise > TRACKING_NOISE and not moved:
        return estimates, None, {}
    measures = before.after(pool.mean[:-1].reshape(2, -1))
    log_norm = estimates.log_norm + CLIP * float(pool.mean[-1].clip(-1, 1))
    estimates = estimates._replace(measures=measures, log_norm=log_norm, readings=pool.emptied())
    if abs(pool.mean[RETURN]) > 0.8 or pool.noise > TRACKING_NOISE:
        return estimates, None, {}
    deviation = float(CLIP * before.spread[RETURN] * pool.noise)
    return estimates, float(measures.centre[RETURN]), {RETURN_NOISE: deviation}


def remedies(learning: Learning, agents: int) -> str:
    """What would cut the noise to where each iteration gives estimates, or else to a third."""
    episodes, total = learning.episodes or 0, noise.deviation(learning, agents)
    factor = max(3.0, total / (agents * episodes * _READING * TRACKING_NOISE))
    # Unless they share the noise, each further agent brings as much as the first.
    shared = learning.secure and not learning.honest
    text = (
        f"For {factor:.2g} times less noise, use --episodes {math.ceil(episodes * factor)}, or "
        f"about {math.ceil(agents * factor ** (1 if shared else 2)):,} agents"
    )
    if learning.secure or agents < 3:
        return text + ("" if learning.secure else ", or far fewer with --secure")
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
