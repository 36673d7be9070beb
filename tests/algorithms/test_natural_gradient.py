import numpy as np
import pytest
from federations import Federation

from fednpg.algorithms.admm import POOR

PLAIN = {"line_search": False, "true_curvature": False, "std_rate": 1}


def natural_step(problem, damping, delta):
    fisher = problem.fisher_matrix().astype(float)
    direction = np.linalg.solve(fisher + damping * np.eye(len(fisher)), problem.gradient)
    return np.sqrt(2 * delta / (problem.gradient @ direction)) * direction


def test_the_dense_method_and_conjugate_gradients_give_the_same_policy():
    """One step from the same state: over several, rounding would grow as the batches part."""
    settings = {"cg_steps": 50, "normalise": False, "true_curvature": False, "line_search": False}
    dense, matrix_free = (Federation(algo=algo, **settings) for algo in ("fednpg", "fednpg-cg"))
    start = dense.parameters
    dense.iterate(1)
    matrix_free.iterate(1)
    assert np.abs(dense.parameters - start).max() > 0.02
    np.testing.assert_allclose(dense.parameters, matrix_free.parameters, atol=2e-4)


@pytest.mark.parametrize("algo", ["fednpg", "fednpg-cg", "fednpg-admm"])
def test_one_agent_takes_the_natural_gradient_step(algo):
    settings = {"damping": 0, "rho": 0.1} if algo == "fednpg-admm" else {"damping": 0.1}
    federation = Federation(algo=algo, agents=1, cg_steps=60, delta=0.01, **PLAIN, **settings)
    before = federation.parameters
    federation.iterate(1)
    expected = natural_step(federation.pooled_problem(), 0.1, 0.01)
    np.testing.assert_allclose(federation.parameters - before, expected, atol=1e-4)


@pytest.mark.parametrize("algo", ["fednpg", "fednpg-cg"])
def test_agents_with_different_batches_take_the_pooled_step(algo):
    federation = Federation(algo=algo, steps=(64, 256), cg_steps=60, delta=0.01, **PLAIN)
    before = federation.parameters
    federation.iterate(1)
    expected = natural_step(federation.pooled_problem(), federation.settings.damping, 0.01)
    np.testing.assert_allclose(federation.parameters - before, expected, atol=1e-4)


def test_the_measured_kl_of_a_small_undamped_step_is_delta():
    federation = Federation(algo="fednpg-cg", agents=1, damping=0, cg_steps=3, delta=1e-5, **PLAIN)
    assert federation.iterate(1)[0].step.kl == pytest.approx(1e-5, rel=0.02)


def test_a_std_rate_of_zero_freezes_the_standard_deviation_alone():
    federation = Federation(std_rate=0)
    before, weights = federation.parameters, federation.spec.network.model.size
    federation.iterate(3)
    assert np.flatnonzero(federation.parameters != before).max() == weights - 1


def test_the_true_curvature_meets_the_radius_in_spite_of_damping():
    federation = Federation(damping=10, delta=0.01, delta_halflife=0, line_search=False)
    kls = [it.step.kl for it in federation.iterate(5) if not it.step.skipped]
    assert kls == pytest.approx([0.01] * max(3, len(kls)), rel=0.25)


def test_admm_sends_two_vectors_up_and_little_else():
    federation = Federation(hidden=(64, 64), critic="own")
    vectors = 2 * 2 * federation.spec.network.size
    assert all(0 < it.traffic.up / 2 - vectors < 2000 for it in federation.iterate(3))


def test_the_dense_method_sends_its_matrix():
    federation = Federation(algo="fednpg")
    size = federation.spec.network.size
    assert federation.iterate(1)[0].traffic.up / 2 > 4 * (size * (size + 1) / 2 + size)


@pytest.mark.parametrize("secure", [False, True])
def test_admm_turns_to_pooled_products_while_the_local_solves_overshoot(monkeypatch, secure):
    """Each agent's two samples miss most of the others' curvature."""

    def overshoot(bar):
        monkeypatch.setattr("fednpg.algorithms.admm.POOR", bar)
        settings = {"agents": 8, "steps": 2, "rho": 1e-3, "damping": 1e-3, "log_std": -2}
        federation = Federation(hidden=(32,), secure=secure, **settings)
        algorithm, excesses = federation.spec.algorithm, []
        measured = algorithm.measured
        algorithm.measured = lambda state, it: excesses.append(it) or measured(state, it)
        federation.iterate(15)
        return np.median(excesses[-10:])

    assert overshoot(POOR) < POOR < overshoot(np.inf) / 2
