from dataclasses import replace

import numpy as np
import pytest
from federations import Federation
from toys import Target, error_on_target

from fednpg.config import Settings
from fednpg.federation import messages, step_size
from fednpg.federation.exchange import TooFewAgents
from fednpg.federation.step_size import Step


def without(agent, kind):
    """Lose one agent's replies of one kind."""
    return lambda replies: {
        key: it for key, it in replies.items() if key != agent or messages.kind(it) is not kind
    }


def rewritten(reply, **fields):
    return messages.pack(reply[:3], replace(messages.unpack(reply), **fields))


BAD_REPORTS = {
    "short payload": lambda it: rewritten(it, payload=messages.unpack(it).payload[:-1]),
    "nan": lambda it: rewritten(it, payload=b"\xff" * len(messages.unpack(it).payload)),
    "huge": lambda it: rewritten(it, payload=b"\x7e" * len(messages.unpack(it).payload)),
    "nan moments": lambda it: rewritten(it, moments=b"\xff" * 8),
    "false samples": lambda it: rewritten(it, samples=1_000_000),
    "too many episodes": lambda it: rewritten(it, episodes=65),
    "other iteration": lambda it: messages.stamp(99, 0) + it[3:],
    "other kind": lambda it: messages.pack(it[:3], messages.Measure(0.0, 0.0)),
    "other types": lambda it: it[:4] + b"\x95" + b"\xa1x" * 5,
    "truncated": lambda it: it[:20],
    "empty": lambda it: b"",
}


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.parametrize("fault", BAD_REPORTS)
def test_a_bad_report_is_named_and_counts_as_no_report(algo, fault):
    bad, silent = Federation(algo=algo), Federation(algo=algo)
    bad.tamper = lambda it: it | {1: BAD_REPORTS[fault](it[1])} if 1 in it else it
    silent.tamper = without(1, messages.Report)
    assert list(bad.iterate(1)[0].left_out) == list(silent.iterate(1)[0].left_out) == [1]
    assert [agent for agent, _ in bad.refused] == [1]
    assert bad.server.shared == silent.server.shared


@pytest.mark.parametrize("lost", [messages.Report, messages.Measure])
@pytest.mark.parametrize("participation", [1, 0.5])
def test_the_duals_sum_to_zero_again_after_a_reply_is_lost(lost, participation):
    federation = Federation(agents=4, participation=participation)
    federation.iterate(6)
    federation.tamper = without(2, lost)
    assert any(it.left_out for it in federation.iterate(5))
    federation.tamper = lambda replies: replies
    federation.iterate(8)
    duals = np.array([agent.state.dual for agent in federation.agents])
    np.testing.assert_array_equal(duals, federation.server.state.duals)
    assert np.abs(duals.sum(axis=0)).max() < 1e-5 * np.abs(duals).max()


@pytest.mark.parametrize(
    ("algo", "lost"),
    [
        ("fednpg-admm", messages.Report),
        ("fednpg-admm", messages.Measure),
        ("fednpg-cg", messages.Answer),
    ],
)
def test_an_iteration_with_too_few_agents_does_not_count_and_training_goes_on(algo, lost):
    federation = Federation(algo=algo, gamma=0)
    federation.minimum = 2
    results = federation.iterate(2)
    before = federation.server.shared
    federation.tamper = without(1, lost)
    with pytest.raises(TooFewAgents, match="agent 1: no reply in time"):
        federation.iterate(1)
    assert federation.server.shared == before
    federation.tamper = lambda replies: replies
    results += federation.iterate(40)
    assert [it.iteration for it in results] == list(range(1, 43))
    assert error_on_target(federation.server.policy()) < 0.1
    sent = sum(len(it) for requests, _ in federation.traffic for it in requests.values())
    assert sum(it.bytes_down for it in results) == sent


def test_when_no_step_passes_the_line_search_the_parameters_stay():
    federation = Federation()
    before = federation.parameters
    federation.tamper = lambda replies: {
        agent: rewritten(it, gain=-1.0) if messages.kind(it) is messages.Measure else it
        for agent, it in replies.items()
    }
    assert federation.iterate(1)[0].step.skipped == "no step passed the line search"
    assert federation.parameters.tobytes() == before.tobytes()
    vector = 4 * federation.rules.network.size
    assert sum(len(requests[0]) > vector for requests, _ in federation.traffic) == 1


@pytest.mark.parametrize(("curvature", "why"), [(0.0, "zero"), (-1.0, "against the gradient")])
def test_a_direction_with_no_ascent_is_skipped_with_its_reason(curvature, why):
    step = step_size.choose(Settings(), 1, curvature, lambda size: Step(size, 1.0, 0.0))
    assert step.size == 0
    assert why in step.skipped


def test_a_singular_fisher_matrix_does_not_stop_training():
    """The constant feature, once centred, leaves a row of weights with no curvature."""
    federation = Federation(algo="fednpg", damping=0, cg_steps=100)
    results = federation.iterate(10)
    assert np.linalg.matrix_rank(federation.pooled_problem().fisher_matrix()) < 30
    assert np.isfinite(federation.parameters).all()
    assert all(it.step.skipped or it.step.kl <= federation.settings.delta for it in results)


def test_the_normaliser_has_the_moments_of_all_agents_observations():
    seen = []

    class Recorded(Target):
        def step(self, action):
            seen.append(self.buffer.copy())
            return super().step(action)

    federation = Federation(lambda: Recorded(offset=1e6), steps=(64, 256))
    federation.iterate(3)
    normaliser = federation.server.shared.normaliser
    np.testing.assert_allclose(normaliser.mean, np.mean(seen, axis=0), atol=0.01, rtol=0)
    np.testing.assert_allclose(normaliser.scale, [np.std(seen, axis=0)[0], 1], rtol=0.01)
