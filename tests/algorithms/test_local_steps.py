"""Local steps, and the published baselines that take them."""

import numpy as np
import pytest
from checks import weights
from fedavg import FedAvgPG
from federations import Federation
from fedsvrpg import FedSVRPGM
from momentum import Momentum
from toys import error_on_target

import fednpg
from fednpg.federation.step_size import MARGIN
from fednpg.learning.surrogate import Surrogate

PLAIN = {"normalise": False, "bits": 32, "steps": 20}


def recording(federation):
    """For each agent, a list that gets each of its problems."""
    problems = [[] for _ in federation.agents]
    for agent, own in zip(federation.agents, problems, strict=True):

        def surrogate(*arguments, made=agent.surrogate, own=own):
            own.append(made(*arguments))
            return own[-1]

        agent.surrogate = surrogate
    return problems


def gradient(problem, parameters, weights=1.0):
    """The policy gradient at any θ on a problem's batch, from a surrogate of its own."""
    advantages = np.float32(weights * problem.advantages)
    return Surrogate(problem.network, parameters, problem.batch, advantages, None).gradient


def test_federated_averaging_is_the_mean_of_each_agents_own_ascent():
    federation = Federation(algo=FedAvgPG, local_steps=3, local_lr=0.2, **PLAIN)
    problems, start = recording(federation), federation.parameters
    federation.iterate(1)
    ends = []
    for own in problems:
        parameters = start
        for problem in own:
            np.testing.assert_allclose(problem.parameters, parameters, atol=1e-6)
            parameters = parameters + 0.2 * gradient(problem, parameters)
        ends.append(parameters)
        assert len({problem.inputs.tobytes() for problem in own}) == 3
    np.testing.assert_allclose(federation.parameters, np.mean(ends, axis=0), atol=1e-6)


def test_an_agent_acts_under_its_own_theta():
    federation = Federation(algo=FedAvgPG, local_steps=4, local_lr=0.5, **PLAIN | {"steps": 2000})
    problems, start = recording(federation), federation.parameters
    federation.iterate(1)
    last = problems[0][-1]
    network = last.network

    def misfit(parameters):
        return np.mean((last.choices - network.outputs(parameters, last.inputs)) ** 2)

    assert misfit(last.parameters) < 0.9 * misfit(start)
    assert misfit(last.parameters) == pytest.approx(
        np.exp(2 * network.log_std(last.parameters)), 0.1
    )


def test_fedsvrpg_follows_its_papers_update():
    beta, rate, count = 0.3, 0.05, 2
    settings = {"beta": beta, "local_lr": rate, "local_steps": count, "max_weight": 1e9}
    federation = Federation(algo=FedSVRPGM, **settings | PLAIN)
    previous = federation.parameters
    federation.iterate(1)
    problems, start = recording(federation), federation.parameters
    estimate = (start - previous) / (rate * count)
    federation.iterate(1)

    changes = []
    for own in problems:
        parameters = start
        for problem in own:
            trajectories = np.split(problem.log_ratios(previous), np.flatnonzero(problem.ends) + 1)
            weights = np.concatenate([np.full(len(it), np.exp(it.sum())) for it in trajectories])
            fresh = gradient(problem, parameters)
            stale = gradient(problem, previous, weights)
            parameters = parameters + rate * (
                beta * fresh + (1 - beta) * (estimate + fresh - stale)
            )
        changes.append(parameters - start)
    np.testing.assert_allclose(federation.parameters, start + np.mean(changes, axis=0), atol=1e-5)


def test_fedsvrpg_without_momentum_is_federated_averaging():
    one = Federation(algo=FedAvgPG, local_steps=2, **PLAIN)
    other = Federation(algo=FedSVRPGM, local_steps=2, beta=1, **PLAIN)
    one.iterate(3), other.iterate(3)
    np.testing.assert_allclose(one.parameters, other.parameters, atol=1e-6)


@pytest.mark.parametrize(
    "algo", ["fedppo", "fednpg-admm", "fednpg", "fednpg-cg", "fednpg-lean", Momentum, FedAvgPG]
)
def test_every_algorithm_learns_by_local_steps_and_counts_their_samples(train, algo):
    rate = {"local_lr": 0.02} if algo is FedAvgPG else {}
    run = train(algo=algo, local_steps=4, iterations=8, gamma=0, steps=100, **rate)
    assert error_on_target(run.policy) < 0.15
    last = run.metrics[-1]
    assert (last.env_steps, last.episodes) == (8 * 4 * 2 * 100, 4 * 2 * 100 / 5)


def test_local_steps_send_no_more_bytes(train):
    one, eight = (train(algo="fedppo", critic="own", local_steps=it).metrics[-1] for it in (1, 8))
    assert eight.bytes_total == pytest.approx(one.bytes_total, rel=0.02)


def test_a_local_natural_gradient_step_meets_the_radius():
    federation = Federation(local_steps=2, delta=0.02, **PLAIN)
    problems = recording(federation)
    federation.iterate(1)
    first, second = problems[0]
    assert first.measure(second.parameters)[1] == pytest.approx(MARGIN * 0.02, rel=0.05)


@pytest.mark.parametrize("algo", ["fednpg-admm", FedSVRPGM])
def test_a_resume_is_exact(train, algo):
    whole, half = (train(algo=algo, local_steps=3, steps=33, iterations=it) for it in (4, 2))
    resumed = fednpg.resume(half.path, iterations=4, progress=False)
    assert weights(resumed.policy) == weights(whole.policy)


# A schedule for δ.


def test_delta_may_be_a_function_of_the_iteration(train):
    metrics = train(delta=lambda iteration: [0.04, 0.0, 0.01][iteration - 1], iterations=3).metrics
    assert [it.kl for it in metrics] == pytest.approx([MARGIN * 0.04, 0, MARGIN * 0.01], rel=0.05)
    with pytest.raises(fednpg.InputError, match="the schedule gives delta = -1"):
        train(delta=lambda iteration: -1)


def test_a_resume_takes_another_delta_and_never_forgets_that_there_was_a_schedule(train):
    def last_kl(iterations, **settings):
        resumed = fednpg.resume(run.path, iterations=iterations, progress=False, **settings)
        return resumed.metrics[-1].kl / MARGIN

    run = train(delta=lambda iteration: 0.04, iterations=1)
    with pytest.raises(fednpg.InputError, match="had a function as delta"):
        last_kl(2)
    assert last_kl(2, delta=lambda iteration: 0.01 * iteration) == pytest.approx(0.02, rel=0.05)
    assert last_kl(3, delta=0.005, delta_halflife=0) == pytest.approx(0.005, rel=0.05)
    assert last_kl(4) == pytest.approx(0.005, rel=0.05)
    plain = train(delta=0.005, delta_halflife=0)
    labels = {row["label"] for row in fednpg.curves(run.path, plain.path)}
    assert (len(labels), any("until iteration 1" in label for label in labels)) == (2, True)
    with pytest.raises(fednpg.InputError, match="delta has no effect with fedppo"):
        fednpg.resume(train(algo="fedppo", iterations=1).path, delta=0.1)


def test_a_pytorch_network_is_told_how_to_clone_it(train):
    module = type("Module", (), {"__module__": "torch.nn.modules.module"})
    network = type("Net", (module,), {})
    for given in (network, network()):
        with pytest.raises(fednpg.InputError, match=r"Net is a PyTorch module.*JAX.*demos="):
            train(network=given)
