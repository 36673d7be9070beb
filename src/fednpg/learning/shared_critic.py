"""One critic for the whole federation, fitted to the batches' λ-returns through sums alone.

The fit is a Gauss-Newton method with Kronecker-factored curvature (K-FAC: Martens and Grosse,
2015). `SharedCritic.steps` has its steps in order. In each, the agents send a term, the server
makes a message of the terms' mean, and everyone applies that message, in arithmetic that is the
same on every CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array, on_grid, symmetric
from fednpg.config import Learning
from fednpg.learning.value_scale import ValueScale
from fednpg.models.kronecker import Basis, Spectrum, check_width
from fednpg.models.mlp import MLP, Layer
from fednpg.streams import Stream

if TYPE_CHECKING:  # it loads Numba, which a server does without
    from fednpg.learning.critic_targets import Targets

ROUNDS = 2
STEPS = 1 + 2 * ROUNDS
MEMORY = 4  # earlier steps, which a step may repeat or undo
DAMPING = 0.01
STRUCTURAL_DAMPING = 0.03
SHARES = {32: 1.0, 16: 0.5}  # of the gradient's coordinates, which travel at so many bits
SMALL_SHARE = 0.2  # at 8 or fewer
PERIODS = 5, 3  # in iterations, of a layer's A and of its G, which ages faster
FRESH_ITERATIONS = 3  # at first the normaliser and the critic move too far to keep any factor


class FitStep(NamedTuple):
    term: "Callable[[Fit, Targets], object]"  # at an agent, as a mean over its samples
    uplink: Layout[object]
    message: "Callable[[Fit, Any], object]"  # at the server, from the terms' mean
    downlink: Layout[object]
    apply: "Callable[[Fit, Any], Fit]"  # at everyone


class SharedCritic:
    def __init__(self, features: int, learning: Learning) -> None:
        self.mlp = mlp = MLP((features, *learning.critic_hidden, 1), learning.activation, 0.0)
        check_width("a shared critic", mlp)
        sides = [side for it in mlp.template for side in (len(it.weights) + 1, len(it.bias))]
        self.lower = [np.tri(side, dtype=bool) for side in sides]  # of each Kronecker factor
        self.places = list(map(np.flatnonzero, self.lower))
        self._bits = learning.bits or 32
        share = SHARES.get(self._bits, SMALL_SHARE)
        self.coordinates = min(mlp.size, max(64, round(share * mlp.size)))
        self.initial = CriticState(
            mlp.flatten(mlp.init(Stream.CRITIC.generator(learning.seed))),
            ValueScale(),
            [np.zeros((side, side), np.float32) for side in sides],
            np.zeros((MEMORY, mlp.size), np.float32),
        )
        self.spectrum = lru_cache(2 * len(sides))(_spectrum)
        self._steps = cache(self._steps_with)

    def steps(self, iteration: int) -> list[FitStep]:
        return self._steps(self.due(iteration))

    def due(self, iteration: int) -> tuple[bool, ...]:
        """Which factors are measured anew. They are most of the bytes, so with few bits not all."""
        fresh = self._bits > 8 or iteration <= FRESH_ITERATIONS
        return tuple(fresh or iteration % it == 0 for it in PERIODS) * (len(self.lower) // 2)

    def _steps_with(self, due: tuple[bool, ...]) -> list[FitStep]:
        # Below 3 bits, the factors' quantisation error would feed on itself and grow.
        sizes = (len(it) * fresh for it, fresh in zip(self.places, due, strict=True))
        halved = self._bits == 16
        factors = [Slot(it, 8 if halved else max(self._bits, 3), even=halved) for it in sizes]
        curvature = Layout(
            lambda weight, *arrays: Curvature(weight, list(arrays)), (Slot(None, 32), *factors)
        )
        gradient = Layout(np.asarray, (Slot(self.coordinates),))
        count = len(self.mlp.widths) - 1 + MEMORY  # a direction for each layer, and earlier steps
        size = Slot(None, 64), Slot(None, 64)
        gram_matrix = Layout(Sized, (*size, Slot((count + 1) * (count + 2) // 2, 64)))
        weights = Layout(Sized, (*size, Slot(count, 32)))
        each_round = [
            FitStep(_gradient, gradient, lambda _, mean: mean, gradient, _with_direction),
            FitStep(_gram_matrix, gram_matrix, _least_squares, weights, _moved),
        ]
        first = FitStep(_curvature, curvature, _weighed, curvature, _with_curvature)
        return [first, *each_round * ROUNDS]


class CriticState(NamedTuple):
    parameters: Array
    scale: ValueScale
    factors: list[Array]  # A and G of each layer, as last heard
    steps: Array  # the last few, the latest first


class Preconditioner(NamedTuple):
    basis: Basis
    kept: Array | slice  # the coordinates that travel
    root: Array  # of their curvature; divided by it, each has about the same noise


@dataclass(frozen=True)
class Fit:
    """What everyone knows between two steps. A worker's agents share what is worked out here."""

    critic: SharedCritic
    state: CriticState
    iteration: int
    round: int = 0
    preconditioner: Preconditioner | None = None
    direction: Array | None = None
    known: list[Layer] | None = None  # its `layers`, if an earlier fit had the same

    @property
    def mlp(self) -> MLP:
        return self.critic.mlp

    @cached_property
    def layers(self) -> list[Layer]:
        return self.known or self.mlp.unflatten(self.state.parameters)

    @cached_property
    def candidates(self) -> list[Array]:
        """For each layer, a stack of its block of the direction, and of each earlier step."""
        assert self.direction is not None
        blocks = map(self.mlp.matrices, (self.direction, *self.state.steps))
        return [np.array(it) for it in zip(*blocks, strict=True)]


# The curvature: each layer's two Kronecker factors. They need no reward, and so can go first.


class Curvature(NamedTuple):
    weight: float  # 1, so that its total is that of the agents' weights
    # Of each factor since it was last heard, as a lower triangle; empty if it is not due. A change
    # corrects the last one's quantisation error too. In a whitening basis, that error would grow.
    changes: list[Array]


def _curvature(fit: Fit, targets: "Targets") -> Curvature:
    critic, at = fit.critic, targets.at(fit)
    rows = (it for pair in zip(at.inputs, at.slopes, strict=True) for it in pair)
    parts = zip(rows, critic.due(fit.iteration), fit.state.factors, critic.places, strict=True)
    changes = [
        (it.T @ it / len(it) - old).take(lower) if due else np.empty(0, "f")
        for it, due, old, lower in parts
    ]
    return Curvature(1.0, changes)


def _weighed(fit: Fit, mean: Curvature) -> Curvature:
    return Curvature(1.0, [it / mean.weight for it in mean.changes])


def _with_curvature(fit: Fit, message: Curvature) -> Fit:
    critic, mlp, changes = fit.critic, fit.mlp, message.changes
    factors = [
        on_grid(old + symmetric(triangle, lower), bits=14) if len(triangle) else old
        for triangle, old, lower in zip(changes, fit.state.factors, critic.lower, strict=True)
    ]
    spectra = [critic.spectrum(it.tobytes(), len(it)) for it in factors]
    basis = Basis.of(mlp, list(zip(spectra[::2], spectra[1::2], strict=True)), np.empty(0))
    kept = slice(None) if critic.coordinates == mlp.size else basis.steepest(critic.coordinates)
    preconditioner = Preconditioner(basis, kept, np.sqrt(basis.curvature[kept] + DAMPING))
    state = fit.state._replace(factors=factors)
    return replace(fit, state=state, preconditioner=preconditioner, known=fit.layers)


def _spectrum(factor: bytes, side: int) -> Spectrum:
    values, vectors = Spectrum.of(np.frombuffer(factor, "f").reshape(side, side).astype(float))
    return Spectrum(np.maximum(values, 0), vectors)


# The gradient of the squared error, in the factors' eigenbasis. Divided by the curvature, it gives
# a direction for each layer.


def _gradient(fit: Fit, targets: "Targets") -> Array:
    assert fit.preconditioner is not None
    (basis, kept, root), at = fit.preconditioner, targets.at(fit)
    residuals, gradient = targets.residuals(fit)[:, None], np.empty(fit.mlp.size, np.float32)
    for block, inputs, slopes in zip(fit.mlp.matrices(gradient), *at[:2], strict=True):
        np.matmul(inputs.T, residuals * slopes, out=block)
    return np.asarray(basis.coordinates(gradient)[kept] / (len(residuals) * root))


def _with_direction(fit: Fit, message: Array) -> Fit:
    assert fit.preconditioner is not None
    (basis, kept, root), coordinates = fit.preconditioner, np.zeros(fit.mlp.size)
    coordinates[kept] = message / root
    blocks = fit.mlp.matrices(basis.vector(coordinates))
    direction = np.concatenate([on_grid(it).ravel() for it in blocks])
    return replace(fit, direction=direction, known=fit.layers)


# The Gram matrix of the candidates' effects on the values, and of the residuals. Least squares
# gives the candidates' weights in a step.


class Sized(NamedTuple):
    """With the size of the targets, which the values' scale follows after each step."""

    shift: float  # of the targets from the offset
    square: float
    numbers: Array


def _gram_matrix(fit: Fit, targets: "Targets") -> Sized:
    at, depth = targets.at(fit), len(fit.layers)
    rows = np.zeros((depth + MEMORY + 1, len(at.outputs)))
    for layer, (blocks, inputs, slopes) in enumerate(zip(fit.candidates, *at[:2], strict=True)):
        effects = np.einsum("kij,ij->ki", inputs @ blocks, slopes)
        rows[layer] = effects[0]
        rows[depth:-1] += effects[1:]
    rows[-1] = targets.residuals(fit)
    distances = targets.returns - fit.state.scale.offset
    triangle = (rows @ rows.T)[_triangle(len(rows))] / len(at.outputs)
    return Sized(distances.mean(), float(distances @ distances) / len(distances), triangle)


@cache
def _triangle(side: int) -> Array:
    return np.tri(side, dtype=bool)


def _least_squares(fit: Fit, mean: Sized) -> Sized:
    """The values are linear in a step only while it changes the hidden units' inputs little.

    So that change is penalised (structural damping), and the more where the residuals have
    outgrown their scale.
    """
    depth = len(fit.layers)
    whole = symmetric(mean.numbers, _triangle(depth + MEMORY + 1))
    gram, products, error = whole[:-1, :-1], whole[-1, :-1], whole[-1, -1]
    hidden = zip(fit.candidates[:-1], fit.state.factors[::2], strict=False)
    for layer, (blocks, factor) in enumerate(hidden):
        moves = np.einsum("kij,lij->kl", factor @ blocks, blocks) / blocks.shape[2]
        places = np.r_[layer, depth : depth + MEMORY]
        gram[np.ix_(places, places)] += STRUCTURAL_DAMPING * max(error, 1) * moves
    # A candidate with next to no effect would get a weight that only blows up rounding.
    squares = gram.diagonal()
    useful = squares > 1e-14 * max(error, 1e-14)
    inverse = np.where(useful, np.where(useful, squares, 1) ** -0.5, 0)
    alike = gram * np.outer(inverse, inverse) + 1e-4 * np.eye(len(gram))
    return mean._replace(numbers=inverse * np.linalg.lstsq(alike, inverse * products)[0])


def _moved(fit: Fit, message: Sized) -> Fit:
    assert fit.direction is not None
    state, step, weights = fit.state, fit.direction.copy(), message.numbers
    for block, weight in zip(fit.mlp.matrices(step), weights, strict=False):
        block *= weight
    for earlier, weight in zip(state.steps, weights[-MEMORY:], strict=True):
        step += weight * earlier
    scale = state.scale.tracking(message.shift, message.square, ROUNDS)
    parameters = state.scale.carried_to(scale, fit.mlp, state.parameters + step)
    state = CriticState(parameters, scale, state.factors, np.array([step, *state.steps[:-1]]))
    return Fit(fit.critic, state, fit.iteration, fit.round + 1, fit.preconditioner)
