import struct
from dataclasses import replace

import numpy as np
import pytest
from federations import Federation
from toys import error_on_target

from fednpg.config import Settings
from fednpg.federation import messages, step_size
from fednpg.federation.cohort import TooFewAgents
from fednpg.federation.step_size import Effects


def without(agent, kind):
    """Lose one agent's replies of one kind."""
    return lambda replies: {
        key: it for key, it in replies.items() if key != agent or messages.kind(it) is not kind
    }


def rewritten(reply, **fields):
    return messages.pack(reply[:3], replace(messages.unpack(reply), **fields))


def overwritten(reply, at, data):
    """A report starts with 32 bytes on its episodes and advantages. Its moments follow."""
    payload = messages.unpack(reply).payload
    return rewritten(reply, payload=payload[:at] + data + payload[at + len(data) :])


BAD_REPORTS = {
    "short payload": lambda it: rewritten(it, payload=messages.unpack(it).payload[:-1]),
    "nan": lambda it: overwritten(it, 4, b"\xff" * 4),
    "huge": lambda it: it[:-40] + b"\x7e" * 40,
    "nan moments": lambda it: overwritten(it, 44, b"\xff" * 8),
    "false samples": lambda it: overwritten(it, 32, struct.pack("<d", 1e6)),
    "too many episodes": lambda it: overwritten(it, 0, struct.pack("<f", 65)),
    "too many successes": lambda it: overwritten(it, 8, struct.pack("<f", 65)),
    "other iteration": lambda it: messages.stamp(99, 0) + it[3:],
    "other kind": lambda it: messages.pack(it[:3], messages.Measure(messages.unpack(it).payload)),
    "other types": lambda it: it[:4] + b"\x91\xa1x",
    "truncated": lambda it: it[:20],
    "empty": lambda it: b"",
}


@pytest.mark.parametrize("algo", ["fednpg-admm", "fednpg-lean"])
@pytest.mark.parametrize("fault", BAD_REPORTS)
def test_a_bad_report_is_named_and_counts_as_no_report(algo, fault):
    bad, silent = Federation(algo=algo, bits=32), Federation(algo=algo, bits=32)
    bad.tamper = lambda replies: {
        agent: BAD_REPORTS[fault](it) if (agent, messages.kind(it)) == (1, messages.Report) else it
        for agent, it in replies.items()
    }
    silent.tamper = without(1, messages.Report)
    assert list(bad.iterate(1)[0].left_out) == list(silent.iterate(1)[0].left_out) == [1]
    assert [agent for agent, _ in bad.refused] == [1]
    assert bad.server.shared == silent.server.shared


@pytest.mark.parametrize(
    "lost", [messages.Counts, messages.Report, messages.Answer, messages.Measure]
)
@pytest.mark.parametrize("participation", [1, 0.5])
def test_the_duals_sum_to_zero_again_after_a_reply_is_lost(lost, participation):
    federation = Federation(agents=4, participation=participation, bits=32)
    federation.iterate(6)
    federation.tamper = without(2, lost)
    assert any(it.left_out for it in federation.iterate(5))
    federation.tamper = lambda replies: replies
    federation.iterate(8)
    duals = np.array([agent.state.algorithm.dual for agent in federation.agents])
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
    assert sum(it.traffic.down for it in results) == sent


def test_when_no_step_passes_the_line_search_the_parameters_stay():
    federation = Federation(critic="own", mean_gradient=False)
    before = federation.parameters
    federation.tamper = lambda replies: {
        agent: overwritten(it, 0, struct.pack("<4f", *[-1] * 4))
        if messages.kind(it) is messages.Measure
        else it
        for agent, it in replies.items()
    }
    assert federation.iterate(1)[0].step.skipped == "no step passed the line search"
    assert federation.parameters.tobytes() == before.tobytes()
    asked = [messages.unpack(requests[0]) for requests, _ in federation.traffic]
    probes = [bool(it.broadcast) for it in asked if isinstance(it, messages.Probe)]
    assert probes == [True, False]


@pytest.mark.parametrize(("curvature", "why"), [(0.0, "zero"), (-1.0, "against the gradient")])
def test_a_direction_with_no_ascent_is_skipped_with_its_reason(curvature, why):
    step = step_size.choose(
        Settings(delta=0.05), 1, curvature, lambda *_: Effects(*np.ones((2, 1)))
    )
    assert step.size == 0
    assert why in step.skipped


def test_a_singular_fisher_matrix_does_not_stop_training():
    """The constant feature, once centred, leaves a row of weights with no curvature."""
    federation = Federation(algo="fednpg", damping=0, cg_steps=100, seed=1)
    results = federation.iterate(10)
    assert np.linalg.matrix_rank(federation.pooled_problem().fisher_matrix()) < 30
    assert np.isfinite(federation.parameters).all()
    assert 0.01 < max(it.step.kl for it in results) <= federation.settings.delta


def test_an_agent_that_leaves_between_iterations_takes_no_dual_with_it():
    federation = Federation(agents=3, bits=32)
    federation.iterate(4)
    federation.clients.pop()
    federation.iterate(3)
    duals = np.array([agent.state.algorithm.dual for agent in federation.agents])
    assert np.abs(duals.sum(axis=0)).max() < 1e-5 * np.abs(duals).max()


def test_an_answer_lost_during_conjugate_gradients_leaves_a_sound_step():
    federation, answers = Federation(algo="fednpg-cg", agents=3, steps=256), iter(range(999))

    def lose_the_third(replies):
        third = messages.kind(replies[0]) is messages.Answer and next(answers) == 2
        return {agent: it for agent, it in replies.items() if not (third and agent == 2)}

    federation.tamper = lose_the_third
    first, second = federation.iterate(2)
    assert (list(first.left_out), second.left_out, second.participants) == ([2], {}, [0, 1, 2])
    assert first.step.gain > 0
    assert 0.5 * federation.settings.delta < first.step.kl <= federation.settings.delta


def test_the_measured_kl_falls_with_the_radius():
    results = Federation(delta=0.01, delta_halflife=2, algo="fednpg-cg").iterate(9)
    shares = [it.step.kl / (0.01 / (1 + at / 2)) for at, it in enumerate(results)]
    assert 0.5 < min(shares) <= max(shares) <= 1
