"""The shared critic's fit: by itself against dense solutions, and within a federation."""

import jax
import numpy as np
import pytest
from checks import float64
from federations import Federation
from gymnasium.spaces import Box
from toys import Counter

from fednpg import InputError
from fednpg.config import Learning
from fednpg.federation import messages
from fednpg.learning.critic_targets import Targets
from fednpg.learning.shared_critic import DAMPING, STRUCTURAL_DAMPING, Fit, SharedCritic
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve, with_defaults

STATES = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
TARGETS = 50 + 20 * np.sin(STATES[:, 0]) * STATES[:, 1].astype(float)


def fits(critic, state):
    """Yield the fit after each step of one iteration, with a single agent."""
    fit = Fit(critic, state, iteration=1)
    targets = Targets(STATES, thinning=1, random=None)
    targets.returns = TARGETS
    for step in critic.steps(1):
        message = step.message(fit, step.term(fit, targets))
        fit = step.apply(fit, message)
        yield fit


def error(critic, state):
    outputs = critic.mlp.apply(critic.mlp.unflatten(state.parameters), STATES)[:, 0]
    return np.mean((state.scale.unscaled(outputs) - TARGETS) ** 2)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_its_direction_and_step_are_the_dense_solutions(activation):
    critic = SharedCritic(3, Learning(critic_hidden=(6, 5), activation=activation))
    *_, warm = fits(critic, critic.initial)
    _, descended, moved, *_ = fits(critic, warm.state)
    mlp = critic.mlp
    state = descended.state
    start = state.parameters.astype(float)
    inputs = STATES.astype(float)

    def values(parameters):
        return mlp.apply(mlp.unflatten(parameters), inputs, jax.numpy)[:, 0]

    with float64():
        jacobian = np.array(jax.jacfwd(values)(start))
        residuals = state.scale.scaled(TARGETS) - np.array(values(start))
    gradient = jacobian.T @ residuals / len(STATES)

    # The direction solves each layer's damped Kronecker system.
    blocks = zip(state.factors[::2], state.factors[1::2], mlp.matrices(gradient), strict=True)
    expected = np.concatenate(
        [
            np.linalg.solve(np.kron(a, g) + DAMPING * np.eye(block.size), block.ravel())
            for a, g, block in blocks
        ]
    )
    np.testing.assert_allclose(descended.direction, expected, atol=0.03 * np.abs(expected).max())

    # The move is the least-squares combination of the candidates, with structural damping.
    layer_of = np.repeat(range(3), [block.size for block in mlp.matrices(start)])
    candidates = np.array(
        [*(descended.direction * (layer_of == layer) for layer in range(3)), *state.steps]
    )
    effects = jacobian @ candidates.T
    # The root mean square by which each candidate moves the hidden units' inputs.
    hidden = mlp.activations(mlp.unflatten(start), inputs)[:2]
    moves = np.array(
        [
            np.hstack(
                [
                    (rows @ block[:-1] + block[-1]).ravel() / np.sqrt(block.shape[1])
                    for rows, block in zip(hidden, mlp.matrices(candidate), strict=False)
                ]
            )
            for candidate in candidates
        ]
    )
    penalty = np.sqrt(STRUCTURAL_DAMPING * max(1, np.mean(residuals**2))) * moves.T
    wanted = np.r_[residuals, np.zeros(len(penalty))]
    best = effects @ np.linalg.lstsq(np.vstack([effects, penalty]), wanted)[0]
    assert np.linalg.norm(jacobian @ moved.state.steps[0] - best) < 0.01 * np.linalg.norm(best)


def test_thinned_samples_stand_for_the_whole_batch():
    whole = Federation(steps=2048, thinning=1, normalise=False, bits=32)
    thin = Federation(steps=2048, thinning=4, normalise=False, bits=32)
    whole.iterate(1)
    thin.iterate(1)
    ours = thin.agents[0]
    theirs = whole.agents[0]
    vector = ours.problem.gradient
    assert [len(rows) for rows in ours.fitted.rows] == [1024, 1024]
    assert vector.tobytes() == theirs.problem.gradient.tobytes()
    moved = ours.problem.parameters + 0.01 * vector
    assert ours.problem.measure(moved) == pytest.approx(theirs.problem.measure(moved), rel=0.1)
    for one, other in (
        (ours.problem.fisher(vector), theirs.problem.fisher(vector)),
        (thin.server.shared.critic.factors[0], whole.server.shared.critic.factors[0]),
    ):
        assert 0 < np.linalg.norm(one - other) < 0.1 * np.linalg.norm(other)


def test_its_factors_are_the_second_moments_and_its_error_falls():
    critic = SharedCritic(3, Learning(critic_hidden=(16, 16)))
    state = critic.initial
    errors = []
    for _ in range(8):
        *_, fit = fits(critic, state)
        state = fit.state
        errors.append(error(critic, state))
    rows = np.column_stack([STATES, np.ones(len(STATES))])
    np.testing.assert_allclose(state.factors[0], rows.T @ rows / len(rows), atol=1e-3)
    assert (np.diff(errors[1:]) < 0).all()  # from when the last layer has weights
    assert errors[-1] < 0.05 * TARGETS.var()


@pytest.mark.parametrize("bits", [3, 32])
def test_under_a_time_limit_it_learns_the_value_of_going_on(bits):
    federation = Federation(
        lambda: Counter(length=8, truncates=True, blind=True), gamma=0.9, bits=bits
    )
    federation.iterate(40)
    critic = federation.server.shared.critic
    mlp = federation.spec.critic.mlp
    states = federation.agents[0].problem.inputs
    outputs = mlp.apply(mlp.unflatten(critic.parameters), states)
    np.testing.assert_allclose(critic.scale.unscaled(outputs), 10, rtol=0.02)


@pytest.mark.parametrize("bits", [1, 3])
@pytest.mark.slow
def test_quantised_factors_stay_near_the_true_ones(bits):
    federation = Federation(agents=1, steps=256, bits=bits, critic_hidden=(32, 32))
    federation.iterate(40)
    factors = federation.server.shared.critic.factors
    assert [a[-1, -1] for a in factors[::2]] == pytest.approx([1] * 3, abs=0.1)  # the bias's
    assert max(np.abs(a).max() for a in factors[2::2]) < 1.3  # of tanh's values


def test_its_steps_ride_on_the_policys_exchanges_and_its_bytes_are_counted():
    shared = Federation()
    own = Federation(critic="own")
    (with_it,) = shared.iterate(1)
    (without,) = own.iterate(1)
    assert len(own.traffic) == len(shared.traffic)
    spec = shared.spec
    terms = 2 * sum(spec.codec.size(step.uplink.slots) for step in spec.critic.steps(1))
    assert with_it.traffic.up - without.traffic.up == pytest.approx(terms, abs=20)


@pytest.mark.parametrize(
    ("algo", "secure"), [("fednpg-admm", False), ("fednpg-admm", True), ("fednpg-lean", False)]
)
def test_an_iteration_takes_five_exchanges_once_the_units_are_known(algo, secure):
    federation = Federation(algo=algo, secure=secure, steps=256, hidden=(64, 64))
    federation.iterate(8)
    counts = []
    for _ in range(12):
        federation.traffic.clear()
        federation.iterate(1)
        counts.append(len(federation.traffic))
    assert min(counts) == 5
    assert np.mean(counts) < 6


def test_a_fit_whose_numbers_cannot_be_sent_leaves_the_critic_and_training_goes_on(monkeypatch):
    federation = Federation()
    federation.iterate(2)
    before = federation.server.shared
    with monkeypatch.context() as patch:
        patch.setattr("fednpg.learning.shared_critic.STRUCTURAL_DAMPING", np.inf)
        (outcome,) = federation.iterate(1)
    assert outcome.step.size > 0
    assert federation.server.shared.critic.steps is before.critic.steps
    assert not any(later.repaired or later.left_out for later in federation.iterate(2))


def test_an_agent_refuses_a_step_too_many():
    federation = Federation()
    federation.iterate(1)
    with pytest.raises(InputError, match="a step that the critic's fit does not have"):
        federation.clients[0].handle(
            messages.pack(messages.stamp(1, 20), messages.Proceed(b"more"))
        )


@pytest.mark.parametrize(
    ("settings", "features", "critic"),
    [
        ({}, 11, "shared"),
        ({"algo": "fednpg-lean", "steps": 64}, 11, "shared"),
        ({"algo": "fednpg-lean"}, 11, "own"),
        ({}, 5000, "own"),
    ],
)
def test_it_is_the_default_unless_bytes_or_widths_forbid(settings, features, critic):
    spaces = Spaces(Box(0, 1, (features,)), Box(-1, 1))
    assert with_defaults(resolve(settings), 0.99, spaces).critic == critic
