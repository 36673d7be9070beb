"""How far to go along a direction: line 13, the true curvature, and the line search."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array
from fednpg.config import Settings
from fednpg.errors import InputError

SHRINK, TRIES = 0.8, 10
MARGIN = 0.95  # aim this far inside the radius, so that the line search's first try can pass
# The multiples of a size that one exchange measures. Line 13's is mostly too long.
LADDER = np.array([0.16, 0.4, 1.0, 2.5])
_SMOOTH = 1.6, 2.5  # the powers of the size between which a KL may grow, and be interpolated
_HUGE = 1e6  # the KL that stands for an overflow


class Effect(NamedTuple):
    """Of a step, on some samples: the surrogate's gain, and the KL."""

    gain: float = 0.0
    kl: float = 0.0


class Effects(NamedTuple):
    """Of some multiples of a step. Each is divided by its multiple, and a KL by the square."""

    gains: Array
    kls: Array

    @classmethod
    def of(cls, gains: Array, kls: Array) -> "Effects":
        """As they can be sent."""
        rungs, sound = multiples(len(kls) > 1), (kls < _HUGE) & (np.abs(gains) < 1e30)
        kls = np.where(sound, np.maximum(kls, 0), _HUGE)
        return cls(np.where(sound, gains, 0) / rungs, kls / rungs**2)

    @staticmethod
    def layout(ladder: bool) -> "Layout[Effects]":
        slot = Slot(len(multiples(ladder)), 32, unlike=True, watched="effect")
        return Layout(Effects, (slot, slot))

    def check(self) -> None:
        if self.kls.min() < 0:
            raise InputError("a KL is negative")


def multiples(ladder: bool) -> Array:
    return LADDER if ladder else np.ones(1)


class Line(NamedTuple):
    """A step's effect at any size, interpolated between those that were measured round one."""

    size: float
    effects: Effects

    def at(self, size: float) -> Effect:
        if not (size and self.size):
            return Effect()
        multiple, (gains, kls) = size / self.size, self.effects
        log_kl = np.interp(math.log(multiple), self._log_rungs, self._log_kls)
        gain = np.interp(multiple, multiples(len(kls) > 1), gains)
        return Effect(float(gain) * multiple, math.exp(log_kl) * multiple**2 if kls.any() else 0.0)

    def size_for(self, kl: float) -> float:
        """Beyond the ladder, a KL is taken to be quadratic in the size."""
        logs, wanted = np.maximum.accumulate(self._log_kls + 2 * self._log_rungs), math.log(kl)
        beyond = max((wanted - float(np.clip(wanted, logs[0], logs[-1]))) / 2, math.log(1e-3))
        return self.size * math.exp(np.interp(wanted, logs, self._log_rungs) + beyond)

    def covers(self, size: float) -> bool:
        """Whether it is all but the size that was asked for, or lies on a smooth stretch."""
        rungs, place = self._log_rungs, math.log(size / self.size)
        if not 0 < (above := int(np.searchsorted(rungs, place))) < len(rungs):
            return False
        power = 2 + (np.diff(self._log_kls) / np.diff(rungs))[above - 1]
        return abs(place) < 0.025 or bool(_SMOOTH[0] < power < _SMOOTH[1])

    @property
    def _log_rungs(self) -> Array:
        return np.asarray(np.log(multiples(len(self.effects.kls) > 1)))

    @property
    def _log_kls(self) -> Array:
        return np.asarray(np.log(np.maximum(self.effects.kls, 1e-30, dtype=float)))


@dataclass(frozen=True)
class Step:
    size: float = 0.0
    gain: float = 0.0
    kl: float = 0.0
    skipped: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)  # the algorithm's
    has_radius: bool = True  # false if the algorithm gave no curvature, and so set the length


def radius(settings: Settings, iteration: int) -> float:
    """The KL that a step aims at. It ignores `iterations`, so extending a run changes nothing."""
    assert settings.delta is not None  # a run chooses it before it starts
    halflife = settings.delta_halflife or math.inf
    return settings.eta**2 * settings.delta / (1 + (iteration - 1) / halflife)


def choose(
    settings: Settings,
    iteration: int,
    curvature: float | None,
    probe: Callable[[float, float], Effects],
    solved: bool = False,
) -> Step:
    """`probe` measures a size on the agents' data, and the whole ladder if it is given an aim.

    It always runs, since it carries the broadcast. `solved` says that no reward is left to gain.
    """
    lines: list[Line] = []

    def attempt(size: float, aim: float = 0.0) -> Step:
        size = float(np.float32(min(size, 1e30)))  # as it travels
        if not (size and lines and lines[-1].covers(size)):
            lines.append(Line(size, probe(size, aim)))
        return Step(size, *lines[-1].at(size))

    if not settings.eta:
        attempt(0.0)
        return Step(skipped="the critic is first fitted to the cloned policy")
    if solved and settings.hold_solved:
        # The advantages are then only the critic's error, which standardising makes as large as
        # ever. Steps along them would walk at random until the policy fails.
        attempt(0.0)
        return Step(skipped="the rewards match the highest seen so far")
    if curvature is None:
        return replace(attempt(settings.eta), has_radius=False)
    if not curvature > 0:
        attempt(0.0)
        return Step(
            skipped="the direction goes against the gradient"
            if curvature
            else "the gradient or its curvature is zero"
        )

    limit = radius(settings, iteration)
    aim = settings.true_curvature * (limit * MARGIN if settings.line_search else limit)
    # Line 13 has sqrt(2Nδ / (Σg_i)ᵀy). The curvature here is a mean over agents, so N cancels.
    step = attempt(math.sqrt(2 * limit / curvature), aim)
    for _ in range(3 if aim else 0):
        if step.kl == 0 or math.isclose(step.kl, aim, rel_tol=1e-3):
            break
        step = attempt(lines[-1].size_for(aim), aim)
    tries = 1
    while settings.line_search and not (step.gain > 0 and step.kl <= limit):
        if tries == TRIES:
            return Step(skipped="no step passed the line search")
        step, tries = attempt(step.size * SHRINK, aim * SHRINK ** (2 * tries)), tries + 1
    return step
