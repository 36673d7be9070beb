from dataclasses import replace

import numpy as np
import pytest
from federations import Federation
from toys import CALM, error_on_target

LEAN = {"algo": "fednpg-lean", "hidden": (64, 64), "agents": 4, "gamma": 0, "critic": "own"}


def test_it_moves_about_one_bit_per_parameter():
    federation = Federation(**LEAN)
    federation.iterate(4)  # in which the agents also compare their units
    moved = sum(it.traffic.up + it.traffic.down for it in federation.iterate(40))
    assert 8 * moved / (40 * 4) < 1.2 * federation.spec.network.size


@pytest.mark.parametrize("algo", ["fednpg-lean", "fednpg-admm"])
def test_a_mismatch_is_noticed_and_repaired(algo):
    federation = Federation(algo=algo)
    federation.iterate(3)
    agent = federation.clients[1]
    shared = agent.replica.shared
    off = replace(shared, parameters=np.nextafter(shared.parameters, 9))
    agent.replica = replace(agent.replica, shared=off)
    expected = federation.parameters
    (repair,) = federation.iterate(1)
    assert (repair.repaired, list(repair.participants)) == ([1], [0, 1])
    assert agent.replica.shared.parameters.tobytes() == expected.tobytes()
    assert not any(it.repaired for it in federation.iterate(3))


@pytest.mark.parametrize("critic", ["own", "shared"])
@pytest.mark.slow
def test_an_agent_whose_arithmetic_differs_in_the_last_bits_costs_few_bytes(monkeypatch, critic):
    """Its matrices are off by a few units in the last place, going into and out of each eigh."""
    random, eigh, calls = np.random.default_rng(0), np.linalg.eigh, []

    def jitter(values):
        return values * (1 + 2.0**-52 * random.integers(-4, 5, values.shape))

    def other_eigh(matrix):
        calls.append(1)
        values, vectors = eigh(jitter(matrix))
        return jitter(values), jitter(vectors) * random.choice([-1, 1], len(values))

    same, mixed = (Federation(**LEAN | CALM | {"critic": critic}) for _ in range(2))
    handle = mixed.clients[1].handle

    def on_another_cpu(request):
        with monkeypatch.context() as patch:
            patch.setattr(np.linalg, "eigh", other_eigh)
            return handle(request)

    mixed.clients[1].handle = on_another_cpu
    plain, odd = same.iterate(50), mixed.iterate(50)
    assert calls
    assert all(len(it.participants) == 4 for it in odd)
    assert error_on_target(mixed.server.policy()) < 0.06
    assert sum(it.traffic.down for it in odd) < 1.1 * sum(it.traffic.down for it in plain)
