"""One critic for the whole federation, fitted through sums alone.

It is fitted to the batches' λ-returns, in stages. In each the agents send a term, the server makes
a message of the terms' mean, and everyone hears that message:

    Describe   each layer's two Kronecker factors, and the size of the targets
    then, three times,
    Descend    the gradient in the factors' eigenbasis, which gives one direction per layer
    Weigh      least squares over those directions and the last two steps, which gives a step
    Try        the change of the error at some multiples of that step, of which the best is taken

What is heard moves the state in arithmetic that is the same on every CPU.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from fednpg.aggregation.layout import Layout, Slot, numbers
from fednpg.arrays import Array, on_grid, symmetric
from fednpg.config import Learning
from fednpg.learning.value_scale import ValueScale
from fednpg.models.kronecker import Basis, Spectrum, check_width
from fednpg.models.mlp import MLP, Layer
from fednpg.streams import Stream

if TYPE_CHECKING:  # it loads Numba, which a server does without
    from fednpg.learning.lesson import Lesson

Term = TypeVar("Term")
Message = TypeVar("Message")

ROUNDS = 3
DAMPING = 0.01
MULTIPLES = (0.0, 0.1, 0.25, 0.5, 1.0)
QUANTISED_SHARE = 0.2  # of the gradient's coordinates, which travel when `bits` is below 32


class CriticState(NamedTuple):
    parameters: Array
    scale: ValueScale
    factors: list[Array]  # A and G of each layer, as last heard
    steps: Array  # the last two


@dataclass(frozen=True)
class Fit:
    """What everyone knows between two stages. A worker's agents share what is worked out here."""

    mlp: MLP
    state: CriticState
    basis: Basis | None = None
    direction: Array | None = None
    step: Array | None = None
    known: list[Layer] | None = None  # its `layers`, if an earlier stage had the same

    @cached_property
    def layers(self) -> list[Layer]:
        return self.known or self.mlp.stacked([self.state.parameters])

    @cached_property
    def candidates(self) -> list[Layer]:
        """The direction, and the last two steps."""
        assert self.direction is not None
        return self.mlp.stacked([self.direction, *self.state.steps])

    @cached_property
    def trials(self) -> list[Layer]:
        assert self.step is not None
        with np.errstate(over="ignore", invalid="ignore"):
            moved = [self.state.parameters + np.float32(it) * self.step for it in MULTIPLES[1:]]
        return self.mlp.stacked(moved)

    def residuals(self, lesson: "Lesson") -> Array:
        return np.asarray(lesson.scaled(self.state.scale) - lesson.at(self.layers).outputs)


class Stage(ABC, Generic[Term, Message]):
    uplink: Layout[Term]
    downlink: Layout[Message]

    @abstractmethod
    def term(self, fit: Fit, lesson: "Lesson") -> Term:
        """A sum over the agent's samples."""

    @abstractmethod
    def decide(self, fit: Fit, mean: Term) -> Message: ...

    @abstractmethod
    def hear(self, fit: Fit, message: Message) -> Fit: ...


class Description(NamedTuple):
    shift: float  # of the targets from the offset
    square: float
    changes: list[Array]  # of each factor since it was last heard, as a lower triangle


class Describe(Stage[Description, Description]):
    """A change corrects the last one's quantisation error too, and so that error stays small.

    Below 3 bits, or in a basis that whitens the factors, the error would feed on itself and grow.
    """

    def __init__(self, sides: list[int], bits: int) -> None:
        self._lower = [np.tri(side, dtype=bool) for side in sides]
        self._places = list(map(np.flatnonzero, self._lower))
        slots = [Slot(None, 64)] * 2 + [
            Slot(side * (side + 1) // 2, max(bits, 3)) for side in sides
        ]
        self.uplink = self.downlink = Layout(
            lambda shift, square, *changes: Description(shift, square, list(changes)), tuple(slots)
        )

    def term(self, fit: Fit, lesson: "Lesson") -> Description:
        state, at, count = fit.state, lesson.at(fit.layers), len(lesson.states)
        ones = np.ones((count, 1), np.float32)
        rows = (it for a, g in zip(*at[:2], strict=True) for it in (np.hstack([a, ones]), g))
        parts = zip(rows, state.factors, self._places, strict=True)
        changes = [(it.T @ it - count * old).take(lower) for it, old, lower in parts]
        distances = lesson.targets - state.scale.offset
        return Description(distances.sum(), float(distances @ distances), changes)

    def decide(self, fit: Fit, mean: Description) -> Description:
        return mean

    def hear(self, fit: Fit, message: Description) -> Fit:
        state, mlp, factors, spectra = fit.state, fit.mlp, [], []
        for triangle, old, lower in zip(message.changes, state.factors, self._lower, strict=True):
            factors.append(on_grid(old + symmetric(triangle, lower), bits=14))
            values, vectors = Spectrum.of(factors[-1].astype(float))
            spectra.append(Spectrum(np.maximum(values, 0), vectors))
        basis = Basis.of(mlp, list(zip(spectra[::2], spectra[1::2], strict=True)), np.empty(0))
        scale = state.scale.tracking(message.shift, message.square)
        parameters = state.scale.carried_to(scale, mlp, state.parameters)
        return Fit(mlp, CriticState(parameters, scale, factors, state.steps), basis)


class Descend(Stage[Array, Array]):
    """Divided by the root of its curvature, each coordinate has about the same noise."""

    def __init__(self, mlp: MLP, share: float) -> None:
        self._mlp, self._count = mlp, min(mlp.size, max(64, round(share * mlp.size)))
        self.uplink = self.downlink = Layout(np.asarray, (Slot(self._count),))
        self._last: tuple[Basis, Array | slice, Array] | None = None

    def term(self, fit: Fit, lesson: "Lesson") -> Array:
        at, residuals = lesson.at(fit.layers), fit.residuals(lesson)[:, None]
        gradient = np.empty(self._mlp.size, np.float32)
        for block, inputs, slopes in zip(self._mlp.matrices(gradient), *at[:2], strict=True):
            block[:-1], block[-1] = inputs.T @ (residuals * slopes), residuals[:, 0] @ slopes
        basis, kept, root = self._kept(fit)
        return np.asarray(basis.coordinates(gradient)[kept] / root)

    def decide(self, fit: Fit, mean: Array) -> Array:
        return mean

    def hear(self, fit: Fit, message: Array) -> Fit:
        (basis, kept, root), coordinates = self._kept(fit), np.zeros(self._mlp.size)
        coordinates[kept] = message / root
        blocks = self._mlp.matrices(basis.vector(coordinates))
        direction = np.concatenate([on_grid(it).ravel() for it in blocks])
        return replace(fit, direction=direction, known=fit.layers)

    def _kept(self, fit: Fit) -> tuple[Basis, Array | slice, Array]:
        basis = fit.basis
        assert basis is not None
        if self._last is None or self._last[0] is not basis:
            kept = slice(None) if self._count == self._mlp.size else basis.steepest(self._count)
            self._last = basis, kept, np.sqrt(basis.curvature[kept] + DAMPING)
        return self._last


class Weigh(Stage[Array, Array]):
    """A term is the Gram matrix of the candidates' effects on the values, and of the residuals."""

    def __init__(self, mlp: MLP) -> None:
        self._mlp, count = mlp, len(mlp.widths) + 1
        self._lower = np.tri(count + 1, dtype=bool)
        self.uplink = Layout(np.asarray, (Slot(int(self._lower.sum()), 64),))
        self.downlink = Layout(np.asarray, (Slot(count, 32),))

    def term(self, fit: Fit, lesson: "Lesson") -> Array:
        at, depth = lesson.at(fit.layers), len(fit.layers)
        rows = np.zeros((depth + 3, len(at.outputs)))
        for row, ((weights, biases), inputs, slopes) in enumerate(
            zip(fit.candidates, *at[:2], strict=True)
        ):
            effects = np.einsum("kij,ij->ki", inputs @ weights, slopes) + biases @ slopes.T
            rows[row] = effects[0]
            rows[depth : depth + 2] += effects[1:]
        rows[-1] = fit.residuals(lesson)
        return np.asarray((rows @ rows.T)[self._lower])

    def decide(self, fit: Fit, mean: Array) -> Array:
        whole = symmetric(mean, self._lower)
        gram, products = whole[:-1, :-1], whole[-1, :-1]
        # A candidate with next to no effect would get a weight that only blows up rounding.
        squares = gram.diagonal()
        useful = squares > 1e-14 * max(whole[-1, -1], 1e-14)
        inverse = np.where(useful, np.where(useful, squares, 1) ** -0.5, 0)
        alike = gram * np.outer(inverse, inverse) + 1e-4 * np.eye(len(gram))
        return np.asarray(inverse * np.linalg.lstsq(alike, inverse * products)[0])

    def hear(self, fit: Fit, message: Array) -> Fit:
        assert fit.direction is not None
        step = fit.direction.copy()
        for block, weight in zip(self._mlp.matrices(step), message, strict=False):
            block *= weight
        for earlier, weight in zip(fit.state.steps, message[-2:], strict=True):
            step += weight * earlier
        return replace(fit, step=step, known=fit.layers)


class Try(Stage[Array, float]):
    def __init__(self) -> None:
        self.uplink = Layout(np.asarray, (Slot(len(MULTIPLES) - 1, 64),))
        self.downlink = numbers(float, 32)

    def term(self, fit: Fit, lesson: "Lesson") -> Array:
        residuals = fit.residuals(lesson).astype(float)
        errors = lesson.squared_errors(fit.trials, fit.state.scale)
        return np.asarray(errors - min(residuals @ residuals, 1e30))

    def decide(self, fit: Fit, mean: Array) -> float:
        return MULTIPLES[int(np.append(0, mean).argmin())]

    def hear(self, fit: Fit, message: float) -> Fit:
        if not message:
            return fit
        assert fit.step is not None
        state, step = fit.state, np.float32(message) * fit.step
        steps = np.array([step, state.steps[0]])
        return Fit(
            fit.mlp, state._replace(parameters=state.parameters + step, steps=steps), fit.basis
        )


class SharedCritic:
    def __init__(self, features: int, learning: Learning) -> None:
        self.mlp = mlp = MLP((features, *learning.critic_hidden, 1), learning.activation, 0.0)
        check_width("a shared critic", mlp)
        sides = [side for it in mlp.template for side in (len(it.weights) + 1, len(it.bias))]
        share = 1.0 if learning.bits == 32 else QUANTISED_SHARE
        round_: list[Stage[Any, Any]] = [Descend(mlp, share), Weigh(mlp), Try()]
        self.stages: list[Stage[Any, Any]] = [Describe(sides, learning.bits), *round_ * ROUNDS]
        self.initial = CriticState(
            mlp.flatten(mlp.init(Stream.CRITIC.generator(learning.seed))),
            ValueScale(),
            [np.zeros((side, side), np.float32) for side in sides],
            np.zeros((2, mlp.size), np.float32),
        )

    def start(self, state: CriticState) -> Fit:
        return Fit(self.mlp, state)
