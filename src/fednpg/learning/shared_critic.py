"""One critic for the whole federation, fitted to the batches' λ-returns through sums alone.

The fit is a Gauss-Newton method on the squared error. Each layer's curvature is modelled as A ⊗ G
(K-FAC: Martens and Grosse, 2015). The factor A is the second moment of the layer's inputs, and G is
that of the output's derivative by the layer's outputs. An iteration's fit has these steps:

1. The agents measure the factors.
2. They compute the gradient. Divided by the curvature, it gives a direction for each layer.
3. They measure how those directions, and the last few moves, would change the values. Least squares
   finds the best combination of these candidates, and the weights move by it.

Steps 2 and 3 are a round, and there are `ROUNDS` of them. `fitting.py` says how a step travels.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fednpg.aggregation.layout import Layout, Slot
from fednpg.arrays import Array, on_grid, symmetric
from fednpg.config import Learning
from fednpg.learning.fitting import FederatedCritic, FitStep
from fednpg.learning.value_scale import ValueScale
from fednpg.models.kronecker import Basis, Spectrum, check_width
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.features import Normaliser
from fednpg.streams import Stream

if TYPE_CHECKING:  # That module loads Numba, which a server does without.
    from fednpg.learning.critic_targets import Targets

ROUNDS = 2
MEMORY = 4  # A move may repeat or undo so many earlier moves.
DAMPING = 0.01  # It is added to each coordinate's curvature.
STRUCTURAL_DAMPING = 0.03  # It weighs a move's change to the hidden units' inputs.

# This share of the gradient's coordinates travels, by the run's bits.
SHARES = {32: 1.0, 16: 0.5}
SMALL_SHARE = 0.2  # The share at 8 bits or fewer.
FEWEST_COORDINATES = 64

# At 8 bits or fewer, a factor is measured only once in so many iterations. G ages faster than A.
A_PERIOD = 5
G_PERIOD = 3
# In so many first iterations, the normaliser and the critic move too far for any factor to be kept.
FRESH_ITERATIONS = 3


class CriticState(NamedTuple):
    """What the critic keeps between iterations. Checkpoints store it by its fields' names.

    Attributes:
        parameters: The network's flat weights.
        scale: The map from the network's outputs to values.
        factors: The first layer's A and G, then the second's, and so on, as they were last sent.
        steps: The last `MEMORY` moves of the weights, as rows, with the latest first.
    """

    parameters: Array
    scale: ValueScale
    factors: list[Array]
    steps: Array


class SharedCritic(FederatedCritic[CriticState]):
    """The parts of the shared critic that never change: its network, and the steps of its fit.

    Attributes:
        mlp: The network, which takes `features` inputs and gives one output.
        coordinates: How many of the gradient's coordinates travel.
        triangles: For each factor, the flat indices of its lower triangle, which is what travels.
        spectrum: A function that decomposes a factor. It remembers those that have not changed.
    """

    def __init__(self, features: int, learning: Learning) -> None:
        widths = (features, *learning.critic_hidden, 1)
        mlp = MLP(widths=widths, activation=learning.activation, last_gain=0.0)
        check_width("a shared critic", mlp)
        self.mlp = mlp

        self._bits = learning.bits or 32
        share = SHARES.get(self._bits, SMALL_SHARE)
        self.coordinates = min(mlp.size, max(FEWEST_COORDINATES, round(share * mlp.size)))

        sides = []
        for layer in mlp.template:
            inputs, outputs = layer.weights.shape
            sides += [inputs + 1, outputs]  # A has a row for the bias too.
        self.triangles = [np.flatnonzero(_lower_mask(side)) for side in sides]

        self.initial = CriticState(
            parameters=mlp.flatten(mlp.init(Stream.CRITIC.generator(learning.seed))),
            scale=ValueScale(),
            factors=[np.zeros((side, side), np.float32) for side in sides],
            steps=np.zeros((MEMORY, mlp.size), np.float32),
        )
        self.spectrum = lru_cache(2 * len(sides))(_spectrum)
        self._cached_steps = cache(self._build_steps)

    def steps(self, iteration: int) -> list[FitStep]:
        return self._cached_steps(self.due(iteration))

    def begin_fit(self, state: CriticState, iteration: int) -> "Fit":
        return Fit(critic=self, state=state, iteration=iteration)

    def renormalised(self, state: CriticState, old: Normaliser, new: Normaliser) -> CriticState:
        """Change the first layer, so that the values stay as they are."""
        return state._replace(parameters=old.carried_to(new, self.mlp, state.parameters))

    def due(self, iteration: int) -> tuple[bool, ...]:
        """Say of each factor whether it is measured anew in this iteration.

        The factors are most of the fit's bytes, so a run with few bits does not always send them.
        """
        all_due = self._bits > 8 or iteration <= FRESH_ITERATIONS
        a_due = all_due or iteration % A_PERIOD == 0
        g_due = all_due or iteration % G_PERIOD == 0
        return (a_due, g_due) * len(self.mlp.template)

    def _build_steps(self, due: tuple[bool, ...]) -> list[FitStep]:
        curvature = self._curvature_layout(due)
        measure_curvature = FitStep(
            term=_curvature,
            uplink=curvature,
            message=_mean_curvature,
            downlink=curvature,
            apply=_with_curvature,
        )

        gradient = Layout(np.asarray, (Slot(self.coordinates),))
        find_direction = FitStep(
            term=_gradient,
            uplink=gradient,
            message=lambda fit, mean: mean,
            downlink=gradient,
            apply=_with_direction,
        )

        candidates = len(self.mlp.template) + MEMORY
        gram_side = candidates + 1  # The residuals have a row too.
        triangle = Slot(gram_side * (gram_side + 1) // 2, 64)
        number = Slot(None, 64)
        move = FitStep(
            term=_gram_matrix,
            uplink=Layout(GramMatrix, (number, number, triangle)),
            message=_least_squares,
            downlink=Layout(Move, (number, number, Slot(candidates, 32))),
            apply=_moved,
        )
        return [measure_curvature] + [find_direction, move] * ROUNDS

    def _curvature_layout(self, due: tuple[bool, ...]) -> "Layout[Curvature]":
        slots = [Slot(None, 32)]
        for triangle, is_due in zip(self.triangles, due, strict=True):
            length = len(triangle) if is_due else 0
            if self._bits == 16:
                slots.append(Slot(length, 8, even=True))
            else:
                # Below 3 bits, the factors' quantisation error would feed on itself and grow.
                slots.append(Slot(length, max(self._bits, 3)))

        def build(weight: float, *changes: Array) -> Curvature:
            return Curvature(weight=weight, changes=list(changes))

        return Layout(build, tuple(slots))


class Preconditioner(NamedTuple):
    """The model of the curvature, by which a gradient is turned into a direction.

    Attributes:
        basis: The factors' eigenbasis, in which the model is diagonal.
        kept: The coordinates that travel, which are those with the highest curvature.
        root: The square root of their damped curvature. Divided by it, each coordinate of a
            gradient has about the same noise.
    """

    basis: Basis
    kept: Array | slice
    root: Array


@dataclass(frozen=True)
class Fit:
    """What everyone knows between two steps of an iteration's fit.

    The agents of one worker share a `Fit`, and so compute its cached properties only once.

    Attributes:
        critic: The parts of the critic that never change.
        state: Its state so far.
        iteration: The iteration.
        round: How many rounds have ended.
        preconditioner: The model of the curvature, once the factors are measured.
        direction: The present round's direction, as flat weights, once it is found.
        known_layers: The `layers` of an earlier fit that had the same weights. An agent tells by
            their identity that it need not run the network again.
    """

    critic: SharedCritic
    state: CriticState
    iteration: int
    round: int = 0
    preconditioner: Preconditioner | None = None
    direction: Array | None = None
    known_layers: list[Layer] | None = None

    @property
    def mlp(self) -> MLP:
        """The critic's network."""
        return self.critic.mlp

    @cached_property
    def layers(self) -> list[Layer]:
        """The critic's present weights, as layers."""
        return self.known_layers or self.mlp.unflatten(self.state.parameters)

    @cached_property
    def candidates(self) -> list[Array]:
        """For each layer, a stack of its block of the direction and of each earlier move."""
        assert self.direction is not None
        by_vector = [self.mlp.matrices(vector) for vector in (self.direction, *self.state.steps)]
        return [np.array(blocks) for blocks in zip(*by_vector, strict=True)]


@cache
def _lower_mask(side: int) -> Array:
    return np.tri(side, dtype=bool)


# Step 1: each layer's two Kronecker factors. They need no reward, and so can go first.


class Curvature(NamedTuple):
    """The term and the message of step 1.

    Attributes:
        weight: 1 in a term, so that its total is that of the weights that the agents gave theirs.
        changes: How each factor has changed since it was last sent, as a lower triangle, or nothing
            if it is not due. A change corrects the last one's quantisation error too. In a
            whitening basis, that error would grow.
    """

    weight: float
    changes: list[Array]


def _curvature(fit: Fit, targets: "Targets") -> Curvature:
    """Measure the factors that are due, on an agent's samples."""
    linearised = targets.linearised(fit)
    samples_by_factor = []
    for inputs, slopes in zip(linearised.inputs, linearised.slopes, strict=True):
        samples_by_factor += [inputs, slopes]

    due = fit.critic.due(fit.iteration)
    changes = []
    for index, samples in enumerate(samples_by_factor):
        if due[index]:
            change = samples.T @ samples / len(samples) - fit.state.factors[index]
            changes.append(change.take(fit.critic.triangles[index]))
        else:
            changes.append(np.empty(0, np.float32))
    return Curvature(weight=1.0, changes=changes)


def _mean_curvature(fit: Fit, mean: Curvature) -> Curvature:
    """Divide the changes by their own weight, which in a secure sum is not the batches' steps."""
    return Curvature(weight=1.0, changes=[change / mean.weight for change in mean.changes])


def _with_curvature(fit: Fit, message: Curvature) -> Fit:
    """Add the changes to the factors, and build the preconditioner from those."""
    critic = fit.critic
    factors = []
    for factor, change in zip(fit.state.factors, message.changes, strict=True):
        if len(change):
            factor = on_grid(factor + symmetric(change, _lower_mask(len(factor))), bits=14)
        factors.append(factor)

    spectra = [critic.spectrum(factor.tobytes(), len(factor)) for factor in factors]
    spectra_by_layer = list(zip(spectra[::2], spectra[1::2], strict=True))
    basis = Basis.of(fit.mlp, spectra_by_layer, rest=np.empty(0))
    all_travel = critic.coordinates == fit.mlp.size
    kept = slice(None) if all_travel else basis.steepest(critic.coordinates)
    root = np.sqrt(basis.curvature[kept] + DAMPING)
    return replace(
        fit,
        state=fit.state._replace(factors=factors),
        preconditioner=Preconditioner(basis=basis, kept=kept, root=root),
        known_layers=fit.layers,
    )


def _spectrum(factor: bytes, side: int) -> Spectrum:
    """Decompose a float32 factor, which comes as bytes so that it can be the key of a cache."""
    matrix = np.frombuffer(factor, np.float32).reshape(side, side).astype(float)
    spectrum = Spectrum.of(matrix)
    # Quantisation can make an eigenvalue negative.
    return spectrum._replace(values=np.maximum(spectrum.values, 0))


# Step 2: the direction (A ⊗ G + damping · I)⁻¹ g of each layer. In the factors' eigenbasis that is
# a division by the curvature. It is done in two halves: by the root before the sum, and after it.


def _gradient(fit: Fit, targets: "Targets") -> Array:
    """Compute g = mean(residual · ∇output) on an agent's samples, in the form that travels."""
    preconditioner = fit.preconditioner
    assert preconditioner is not None
    linearised = targets.linearised(fit)
    residuals = targets.residuals(fit)[:, None]

    total = np.empty(fit.mlp.size, np.float32)
    blocks = fit.mlp.matrices(total)
    for block, inputs, slopes in zip(blocks, linearised.inputs, linearised.slopes, strict=True):
        np.matmul(inputs.T, residuals * slopes, out=block)
    coordinates = preconditioner.basis.coordinates(total)[preconditioner.kept]
    return np.asarray(coordinates / (len(residuals) * preconditioner.root))


def _with_direction(fit: Fit, message: Array) -> Fit:
    """Turn the mean of the agents' gradients into the direction."""
    preconditioner = fit.preconditioner
    assert preconditioner is not None
    coordinates = np.zeros(fit.mlp.size)
    coordinates[preconditioner.kept] = message / preconditioner.root
    blocks = fit.mlp.matrices(preconditioner.basis.vector(coordinates))
    direction = np.concatenate([on_grid(block).ravel() for block in blocks])
    return replace(fit, direction=direction, known_layers=fit.layers)


# Step 3: the move. Its candidates are each layer's direction, and then the earlier moves. A
# candidate's effect is its first-order change to the output at each sample. With the effects as the
# rows of E and the residuals r, the move's coefficients c minimise |Eᵀc − r|² plus a penalty.


class GramMatrix(NamedTuple):
    """The term of step 3. It also has the targets' moments, which the values' scale follows.

    Attributes:
        shift: The mean of the targets less the values' offset.
        square: The mean square of the same.
        triangle: The lower triangle of the mean products among the effects and the residuals.
    """

    shift: float
    square: float
    triangle: Array


class Move(NamedTuple):
    """The message of step 3: the federation's `shift` and `square`, and the coefficients c."""

    shift: float
    square: float
    coefficients: Array


def _gram_matrix(fit: Fit, targets: "Targets") -> GramMatrix:
    """Measure the candidates' effects on an agent's samples."""
    linearised = targets.linearised(fit)
    samples = len(linearised.outputs)
    depth = len(fit.layers)

    # There is a row for each layer's direction, one for each earlier move, and the residuals'.
    rows = np.zeros((depth + MEMORY + 1, samples))
    for layer, blocks in enumerate(fit.candidates):
        changes = linearised.inputs[layer] @ blocks
        effects = np.einsum("kij,ij->ki", changes, linearised.slopes[layer])
        rows[layer] = effects[0]
        rows[depth:-1] += effects[1:]  # An earlier move has an effect through every layer.
    rows[-1] = targets.residuals(fit)

    distances = targets.returns - fit.state.scale.offset
    return GramMatrix(
        shift=distances.mean(),
        square=float(distances @ distances) / len(distances),
        triangle=(rows @ rows.T)[_lower_mask(len(rows))] / samples,
    )


def _least_squares(fit: Fit, mean: GramMatrix) -> Move:
    """Solve the normal equations (EEᵀ + penalty) c = Er for the candidates' coefficients."""
    whole = symmetric(mean.triangle, _lower_mask(len(fit.layers) + MEMORY + 1))
    gram = whole[:-1, :-1]
    products = whole[-1, :-1]
    squared_error = whole[-1, -1]
    _add_structural_damping(gram, fit, squared_error)

    # Each candidate is scaled to an effect of unit size. One with next to no effect is dropped,
    # since its coefficient would only blow up rounding.
    squares = gram.diagonal()
    useful = squares > 1e-14 * max(squared_error, 1e-14)
    scales = np.where(useful, np.where(useful, squares, 1) ** -0.5, 0)
    correlations = gram * np.outer(scales, scales) + 1e-4 * np.eye(len(gram))
    solution, *_ = np.linalg.lstsq(correlations, scales * products)
    return Move(shift=mean.shift, square=mean.square, coefficients=scales * solution)


def _add_structural_damping(gram: Array, fit: Fit, squared_error: float) -> None:
    """Add to `gram`, in place, a penalty on the mean square change of the hidden units' inputs.

    The values are linear in a move only while that change is small. The penalty is the higher
    where the residuals have outgrown their scale.
    """
    depth = len(fit.layers)
    strength = STRUCTURAL_DAMPING * max(squared_error, 1)
    input_moments = fit.state.factors[::2]
    for layer in range(depth - 1):
        blocks = fit.candidates[layer]
        units = blocks.shape[2]
        changes = np.einsum("kij,lij->kl", input_moments[layer] @ blocks, blocks) / units
        # Only this layer's own direction, and the earlier moves, change its weights.
        indices = [layer, *range(depth, depth + MEMORY)]
        gram[np.ix_(indices, indices)] += strength * changes


def _moved(fit: Fit, message: Move) -> Fit:
    """Move the weights by the combination of the candidates, and end the round."""
    assert fit.direction is not None
    state = fit.state
    layer_coefficients, memory_coefficients = np.split(message.coefficients, [-MEMORY])
    move = fit.direction.copy()
    for block, coefficient in zip(fit.mlp.matrices(move), layer_coefficients, strict=True):
        block *= coefficient
    for earlier, coefficient in zip(state.steps, memory_coefficients, strict=True):
        move += coefficient * earlier

    scale = state.scale.tracking(message.shift, message.square, ROUNDS)
    state = state._replace(
        parameters=state.scale.carried_to(scale, fit.mlp, state.parameters + move),
        scale=scale,
        steps=np.array([move, *state.steps[:-1]]),
    )
    return replace(fit, state=state, round=fit.round + 1, direction=None, known_layers=None)
