"""How far to go along a direction: the paper's line 13, the true curvature, and the line search.

Line 13 predicts the size at which the KL meets its radius. The agents then measure the gain and
the KL at a *ladder* of multiples of that size, all in one exchange. The server interpolates between
those, so that it seldom needs another exchange to correct the size, or to search along the line.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.config import Settings
from fednpg.errors import InputError
from fednpg.importing import Named

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

# Most of the multiples are below 1, since the size from line 13 is mostly too long.
LADDER = np.array([0.16, 0.4, 1.0, 2.5])
CORRECTIONS = 3  # The size is corrected at most this often, to meet the KL that is aimed at.
MARGIN = 0.95  # The aim is this share of the radius, so that the line search's first try can pass.
SHRINK = 0.8  # Each try of the line search multiplies the size by this.
TRIES = 10

# A KL is interpolated only where it grows as a power of the size between these two.
_LOWEST_POWER = 1.6
_HIGHEST_POWER = 2.5
_SAME_SIZE = 0.025  # Two sizes whose logarithms differ by less than this count as the same.
_OVERFLOW_KL = 1e6  # This KL stands for an overflow.
_LARGEST_DELTA = 10
_LARGEST = 1e30  # A size or a gain up to this fits a float32.


def multiples(ladder: bool) -> Array:
    """Give the multiples of a size that one exchange measures: the ladder, or else only 1."""
    return LADDER if ladder else np.ones(1)


class Effect(NamedTuple):
    """What a step does on some samples: the surrogate's gain, and the KL."""

    gain: float = 0.0
    kl: float = 0.0


class Effects(NamedTuple):
    """What some multiples of a step do, in a form that varies little between the multiples.

    Attributes:
        gains: The gain of each multiple, divided by that multiple.
        kls: The KL of each multiple, divided by that multiple's square.
    """

    gains: Array
    kls: Array

    @classmethod
    def of(cls, gains: Array, kls: Array) -> "Effects":
        """Convert measured gains and KLs. A step that overflows gets no gain, and a huge KL."""
        factors = multiples(ladder=len(kls) > 1)
        sound = (kls < _OVERFLOW_KL) & (np.abs(gains) < _LARGEST)
        gains = np.where(sound, gains, 0)
        kls = np.where(sound, np.maximum(kls, 0), _OVERFLOW_KL)
        return cls(gains=gains / factors, kls=kls / factors**2)

    @staticmethod
    def layout(ladder: bool) -> "Layout[Effects]":
        """Give the layout of the effects of a whole ladder, or else of one size."""
        slot = Slot(len(multiples(ladder)), 32, unlike=True, watched="effect")
        return Layout(Effects, (slot, slot))

    def check(self) -> None:
        """Raise an `InputError` if no agent can have measured these effects."""
        if self.kls.min() < 0:
            raise InputError("a KL is negative")


class Line(NamedTuple):
    """The effect of a step at any size, interpolated from measurements.

    Attributes:
        size: The size whose multiples were measured.
        effects: What those multiples do.
    """

    size: float
    effects: Effects

    def at(self, size: float) -> Effect:
        """Give the effect of a step of this size."""
        if not (size and self.size):
            return Effect()
        multiple = size / self.size
        gain = float(np.interp(multiple, self._multiples, self.effects.gains)) * multiple
        if not self.effects.kls.any():
            return Effect(gain=gain, kl=0.0)
        log_kl = np.interp(math.log(multiple), self._log_multiples, self._log_kls)
        return Effect(gain=gain, kl=math.exp(log_kl) * multiple**2)

    def size_for(self, kl: float) -> float:
        """Give the size that has this KL. Beyond the ladder, the KL is taken to be quadratic."""
        wanted = math.log(kl)
        # The running maximum makes the KL rise with the size, so that it can be inverted.
        measured = np.maximum.accumulate(self._log_kls + 2 * self._log_multiples)
        log_multiple = np.interp(wanted, measured, self._log_multiples)
        nearest = float(np.clip(wanted, measured[0], measured[-1]))
        beyond = max((wanted - nearest) / 2, math.log(1e-3))
        return self.size * math.exp(log_multiple + beyond)

    def covers(self, size: float) -> bool:
        """Say whether `at` can be trusted for this size, so that it need not be measured.

        The size must lie within the ladder. It must also be all but the size that was asked for,
        or lie between two multiples where the KL is nearly quadratic.
        """
        log_multiples = self._log_multiples
        log_multiple = math.log(size / self.size)
        above = int(np.searchsorted(log_multiples, log_multiple))
        if not 0 < above < len(log_multiples):
            return False
        if abs(log_multiple) < _SAME_SIZE:
            return True
        powers = 2 + np.diff(self._log_kls) / np.diff(log_multiples)
        return bool(_LOWEST_POWER < powers[above - 1] < _HIGHEST_POWER)

    @property
    def _multiples(self) -> Array:
        return multiples(ladder=len(self.effects.kls) > 1)

    @property
    def _log_multiples(self) -> Array:
        return np.asarray(np.log(self._multiples))

    @property
    def _log_kls(self) -> Array:
        return np.asarray(np.log(np.maximum(self.effects.kls, 1e-30, dtype=float)))


@dataclass(frozen=True)
class Step:
    """The step that an iteration takes.

    Attributes:
        size: What the direction is multiplied by.
        gain: The surrogate's gain on the agents' batches.
        kl: The KL between the policies before and after, on those batches.
        skipped: Why no step was taken, or None if one was.
        metrics: The numbers that the algorithm gave to be logged.
        has_radius: False if the algorithm gave no curvature, and so set the length itself.
    """

    size: float = 0.0
    gain: float = 0.0
    kl: float = 0.0
    skipped: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    has_radius: bool = True


def radius(settings: Settings, iteration: int) -> float:
    """Give the KL radius of this iteration's step.

    It does not depend on `settings.iterations`, so extending a run changes nothing.
    """
    if isinstance(settings.delta_schedule, Named):
        return settings.eta**2 * _scheduled(settings.delta_schedule.kind, iteration)
    assert settings.delta is not None  # A run chooses it before it starts.
    halflife = settings.delta_halflife or math.inf
    return settings.eta**2 * settings.delta / (1 + (iteration - 1) / halflife)


def _scheduled(schedule: Callable[[int], float], iteration: int) -> float:
    delta = float(schedule(iteration))
    if not 0 <= delta <= _LARGEST_DELTA:
        raise InputError(
            f"the schedule gives delta = {delta} for iteration {iteration}, where 0 to "
            f"{_LARGEST_DELTA} is due; it gets the iteration's number, counted from 1"
        )
    return delta


def measured(problem: "Surrogate", direction: Array, size: float, ladder: bool) -> Effects:
    """Measure the gain and the KL on a batch, of one size of step or of its whole ladder."""
    sizes = (size * multiples(ladder)).astype(np.float32)
    return Effects.of(*problem.measure_each(problem.parameters + sizes[:, None] * direction))


def choose(
    settings: Settings,
    iteration: int,
    curvature: float | None,
    probe: Callable[[float, float], Effects],
    signal: float = 1.0,
) -> Step:
    """Choose the size of an iteration's step, or skip the step.

    Args:
        settings: The run's settings.
        iteration: The iteration's number, which the radius falls with.
        curvature: The algorithm's estimate of yᵀHy for its direction y. With None, the size is η.
        probe: A function of a size and of the KL that is aimed at. It measures that size on the
            agents' batches, and the whole ladder unless the aim is zero. It is called at least
            once, even for a skipped step, since its first call carries the broadcast.
        signal: A factor on the radius, for a gradient that is noisier than usual. It is the share
            of the samples that the policy took, or under `--epsilon` the share that is not noise.
    """
    lines: list[Line] = []

    def try_size(size: float, aim: float = 0.0) -> Step:
        size = float(np.float32(min(size, _LARGEST)))  # The size is rounded as it will travel.
        is_known = size and lines and lines[-1].covers(size)
        if not is_known:
            lines.append(Line(size=size, effects=probe(size, aim)))
        effect = lines[-1].at(size)
        return Step(size=size, gain=effect.gain, kl=effect.kl)

    reason = _reason_to_skip(settings, curvature, signal)
    if reason:
        try_size(0.0)
        return Step(skipped=reason)
    if curvature is None:
        return replace(try_size(settings.eta), has_radius=False)

    # 1. Line 13 has sqrt(2Nδ / (Σg_i)ᵀy). The curvature here is a mean over agents, so N cancels.
    limit = signal * radius(settings, iteration)
    if not limit:
        try_size(0.0)
        return Step(skipped="the radius is zero")
    aim = 0.0
    if settings.true_curvature:
        aim = limit * MARGIN if settings.line_search else limit
    step = try_size(math.sqrt(2 * limit / curvature), aim)

    # 2. Correct the size until the measured KL meets the aim.
    if aim:
        for _ in range(CORRECTIONS):
            if step.kl == 0 or math.isclose(step.kl, aim, rel_tol=1e-3):
                break
            step = try_size(lines[-1].size_for(aim), aim)

    # 3. Shorten the step until it gains, and keeps within the radius.
    tries = 1
    while settings.line_search and not (step.gain > 0 and step.kl <= limit):
        if tries == TRIES:
            return Step(skipped="no step passed the line search")
        step = try_size(step.size * SHRINK, aim * SHRINK ** (2 * tries))
        tries += 1
    return step


def _reason_to_skip(settings: Settings, curvature: float | None, signal: float) -> str | None:
    """Say why no step should be tried at all, or give None."""
    if not settings.eta:  # Only the first iterations after behaviour cloning have η at zero.
        return "the critic is first fitted to the cloned policy"
    if not signal:
        return "the controllers took every step"
    if curvature is None or curvature > 0:
        return None
    if curvature == 0:
        return "the gradient or its curvature is zero"
    return "the direction goes against the gradient"
