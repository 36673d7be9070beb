"""The surrogate, the solvers and the Kronecker model, against dense float64 references."""

import jax
import numpy as np
import pytest
from checks import float64
from federations import surrogate
from gymnasium.spaces import Box, Dict

from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import Shared
from fednpg.algorithms.ppo import FedPPO
from fednpg.config import Learning
from fednpg.learning.conjugate_gradients import solve
from fednpg.learning.derivatives import GaussianStates, kronecker_basis
from fednpg.models.mlp import MLP
from fednpg.policy.cnn import CNN
from fednpg.policy.distributions import distribution
from fednpg.policy.features import Features, Normaliser
from fednpg.policy.network import PolicyNetwork

NETWORKS = {
    "gaussian": PolicyNetwork(MLP((3, 5, 2), "tanh"), 2, (), False),
    "squashed": PolicyNetwork(MLP((3, 5, 2), "relu"), 2, (), True),
    "categorical": PolicyNetwork(MLP((3, 5, 5), "tanh"), 5, (2, 3), False),
    "mixed": PolicyNetwork(MLP((3, 5, 7), "tanh"), 7, (2, 3), True),
}
SCENE = Features.of(Dict(view=Box(0, 255, (5, 6, 2), np.uint8), speed=Box(-1, 1, (2,))), True)
EVERY = NETWORKS | {
    "masked": PolicyNetwork(MLP((3, 4, 7), "tanh"), 7, (3, 3), False),
    "cnn": PolicyNetwork(CNN(SCENE, (), 2, "tanh"), 2, (2,), False, SCENE),
}


def make_problem(network, samples=40):
    random = np.random.default_rng(0)
    parameters = random.normal(0, 0.5, network.size).astype(np.float32)
    inputs = random.normal(size=(samples, 3)).astype(np.float32)
    legal = None
    noise = network.noise(parameters, samples, random)
    if network is EVERY["cnn"]:
        rows = SCENE.packed(random.integers(256, size=(samples, 62)).astype(float))
        scales = np.array([[100, 100, 0.5, 0.4], [50, 50, 0.3, 0.4]])
        inputs = SCENE.normalised(rows, Normaliser(*scales, np.array(10.0)))
        parameters /= 4
    if network is EVERY["masked"]:
        legal = random.random((samples, 2, 3)) < 0.5
        legal = (legal | (random.integers(3, size=(samples, 2, 1)) == range(3))).reshape(-1, 6)
        network.forbid(noise, legal)
    choices = network.mode(network.outputs(parameters, inputs) + noise).astype(np.float32)
    advantages = random.normal(size=samples).astype(np.float32)
    return surrogate(network, parameters, inputs, choices, advantages, legal)


def dense_fisher(network, parameters, inputs, legal=None):
    """Compute JᵀMJ in float64 NumPy: J by central differences, and M from the textbook."""
    parameters = parameters.astype(float)
    differences = [
        network.outputs(parameters + step, inputs) - network.outputs(parameters - step, inputs)
        for step in 1e-6 * np.eye(network.size)
    ]
    jacobians = np.stack(differences, axis=-1) / 2e-6
    fisher = np.diag(2.0 * (np.arange(network.size) >= network.model.size))
    logits = network.outputs(parameters, inputs)
    if legal is not None and legal.size:
        logits[:, network.draws :][~legal] = -np.inf
    for jacobian, outputs in zip(jacobians, logits, strict=True):
        metric = np.zeros((len(outputs), len(outputs)))
        for span in network.spans:
            chances = np.exp(outputs[span]) / np.exp(outputs[span]).sum()
            metric[span, span] = np.diag(chances) - np.outer(chances, chances)
        metric[: network.draws, : network.draws] = np.diag(np.exp(-2 * network.log_std(parameters)))
        fisher += jacobian.T @ metric @ jacobian / len(inputs)
    return fisher


def slope_of_the_gain(problem, parameters):
    """Differentiate the measured gain at `parameters`, by central differences."""
    slope = []
    for step in 1e-3 * np.eye(len(parameters)):
        above, _ = problem.measure(parameters + step)
        below, _ = problem.measure(parameters - step)
        slope.append((above - below) / 2e-3)
    return slope


@pytest.mark.parametrize("name", EVERY)
def test_products_equal_the_dense_fisher_matrix_and_the_hessian_of_the_kl(name):
    network = EVERY[name]
    problem = make_problem(network)
    products = np.array([problem.fisher(unit) for unit in np.eye(network.size)])
    inputs = problem.samples.inputs
    legal = problem.samples.legal
    dense = dense_fisher(network, problem.parameters, inputs, legal)
    with float64():
        start = problem.parameters.astype(float)

        def kl(new):
            old = distribution(network, network.unflatten(start), inputs, legal)
            return old.kl(distribution(network, network.unflatten(new), inputs, legal)).mean()

        hessian = np.array(jax.jit(jax.hessian(kl))(start))
    for matrix in (products, hessian, problem.fisher_matrix()):
        np.testing.assert_allclose(matrix, dense, atol=2e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_kl_in_numpy_is_the_surrogates(name):
    problem = make_problem(NETWORKS[name])
    moved = problem.parameters + np.random.default_rng(1).normal(0, 0.2, len(problem.parameters))
    found = NETWORKS[name].kl(problem.parameters, moved, problem.inputs)
    assert found == pytest.approx(problem.measure(moved)[1], rel=1e-4)


@pytest.mark.parametrize("name", ["gaussian", "masked"])
def test_a_weighted_gradient_at_another_point_is_the_slope_of_the_gain_there(name):
    problem = make_problem(EVERY[name])
    other = problem.parameters + np.random.default_rng(1).normal(0, 0.1, len(problem.parameters))
    slope = slope_of_the_gain(problem, other)
    weighted = np.exp(problem.log_ratios(other)) * problem.advantages
    np.testing.assert_allclose(problem.gradient_at(other, weighted), slope, atol=2e-3)


@pytest.mark.parametrize("name", [*NETWORKS, "masked"])
def test_the_gradient_is_the_slope_of_the_measured_gain(name):
    problem = make_problem(EVERY[name])
    slope = slope_of_the_gain(problem, problem.parameters)
    np.testing.assert_allclose(problem.gradient, slope, atol=2e-3)


def test_conjugate_gradients_equal_a_dense_solve():
    random = np.random.default_rng(0)
    factor = random.normal(size=(30, 12))
    target = random.normal(size=12)
    matrix = factor.T @ factor
    expected = np.linalg.solve(matrix + 0.1 * np.eye(12), target)
    np.testing.assert_allclose(solve(matrix.dot, target, 0.1, 30), expected, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-25, 1.0, 0.0])
def test_the_compiled_solve_equals_a_dense_one(size):
    problem = make_problem(NETWORKS["mixed"])
    dense = dense_fisher(problem.network, problem.parameters, problem.inputs)
    expected = np.linalg.solve(dense + 0.1 * np.eye(len(dense)), size * problem.gradient)
    found = problem.solve(size * problem.gradient.astype(float), 0.1, 100)
    np.testing.assert_allclose(found, expected, atol=1e-4 * size)


def test_a_singular_matrix_gives_a_zero_solution():
    assert not solve(np.zeros((3, 3)).dot, np.ones(3), 0.0, 10).any()


@pytest.mark.parametrize("name", NETWORKS)
def test_the_kronecker_basis_is_orthonormal(name):
    problem = make_problem(NETWORKS[name])
    random = np.random.default_rng(1)
    basis = kronecker_basis(
        problem.network, problem.parameters, GaussianStates(np.zeros(3), np.eye(3)), random
    )
    vector = random.normal(size=problem.network.size)
    np.testing.assert_allclose(basis.vector(basis.coordinates(vector)), vector, atol=1e-10)
    assert np.linalg.norm(basis.coordinates(vector)) == pytest.approx(np.linalg.norm(vector))


def test_the_kronecker_model_of_a_linear_gaussian_policy_is_its_fisher_matrix(monkeypatch):
    monkeypatch.setattr("fednpg.learning.derivatives.SYNTHETIC_STATES", 20_000)
    network = PolicyNetwork(MLP((3, 2), "tanh"), 2, (), False)
    problem = make_problem(network, 20_000)
    random = np.random.default_rng(1)
    mean = np.array([1.0, 0, -2])
    root = np.array([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 0.3]])
    problem.inputs[:] = mean + problem.inputs @ root
    basis = kronecker_basis(network, problem.parameters, GaussianStates(mean, root), random)
    vectors = np.array([basis.vector(unit) for unit in np.eye(network.size)])
    fisher = problem.fisher_matrix()
    modelled = vectors.T * basis.curvature @ vectors
    np.testing.assert_allclose(modelled, fisher, atol=0.03 * fisher.max())


@pytest.mark.parametrize("name", NETWORKS)
def test_each_layers_kronecker_block_is_the_true_one_where_the_states_hardly_vary(name):
    """A mean of Kronecker products is then the product of the means."""
    problem = make_problem(NETWORKS[name])
    network = problem.network
    mean = np.array([0.5, -1, 0.3])
    states = GaussianStates(mean, 1e-6 * np.eye(3))
    basis = kronecker_basis(network, problem.parameters, states, np.random.default_rng(1))
    vectors = np.array([basis.vector(unit) for unit in np.eye(network.size)])
    modelled = vectors.T * basis.curvature @ vectors
    fisher = dense_fisher(network, problem.parameters, mean[None])
    for block in (slice(0, 20), slice(20, network.model.size)):
        true = fisher[block, block]
        np.testing.assert_allclose(modelled[block, block], true, atol=0.15 * true.max())


@pytest.mark.parametrize("name", NETWORKS)
def test_a_padded_batch_gives_the_same_means(name):
    plain = make_problem(NETWORKS[name])
    vector = np.random.default_rng(1).normal(size=plain.network.size)
    samples = plain.inputs, plain.choices, plain.advantages
    padded = surrogate(plain.network, plain.parameters, *samples, length=80)
    moved = (plain.parameters + 0.05 * vector).astype(np.float32)
    for read in (
        lambda problem: problem.gradient,
        lambda problem: problem.fisher(vector),
        lambda problem: problem.fisher_matrix(),
        lambda problem: problem.measure(moved),
    ):
        np.testing.assert_allclose(read(padded), read(plain), rtol=1e-3, atol=1e-5)


def test_ppo_stops_pushing_a_ratio_at_its_clip():
    network = PolicyNetwork(MLP((1, 2), "tanh"), 2, (2,), False)
    start = np.zeros(network.size, np.float32)
    ones = np.ones((64, 1), np.float32)
    problem = surrogate(network, start, ones, ones, ones[:, 0])

    def ratio(clip):
        ppo = FedPPO(Learning(ppo_clip=clip, ppo_epochs=100, ppo_lr=2e-3), network)
        shared = Shared(1, start, None, Nothing(), Nothing())
        _, change = ppo.contribute(ppo.agent_state, shared, problem, 0)
        return 1 + problem.measure(change)[0]

    assert 1.05 < ratio(0.05) < 1.1 < 1.3 < ratio(1.0)  # Adam's momentum carries it a little on
