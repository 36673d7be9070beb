import json

import numpy as np
import pytest
from checks import outcome
from toys import Target, error_on_target

import fednpg
from fednpg.envs.making import sources
from fednpg.runs.evaluation import Evaluator, usual_trial


def test_a_run_shows_the_settings_that_it_chose_and_no_others(train, capsys):
    train("CartPole-v1", delta=0.02, progress=True)
    lines = capsys.readouterr().err.splitlines()
    (shown,) = (it for it in lines if it.startswith("chosen for this task"))
    assert "gamma = 0.995" in shown
    assert "delta" not in shown  # it was given
    assert "log_std" not in shown  # the actions are discrete


def test_the_run_folder_repeats_the_run(train, tmp_path):
    run = train(env_args={"slope": -0.3}, participation=0.5, seed=4)
    record = json.loads((run.path / "run.json").read_text())
    assert (record["format_version"], record["parameters"]) == (4, 34)
    assert [metrics.iteration for metrics in run.metrics] == [1, 2, 3, 4]
    assert run.metrics[-1].env_steps == 4 * 64
    again = fednpg.train(config=run.path / "config.toml", out=tmp_path / "again", progress=False)
    assert outcome(again.path) == outcome(run.path)


def test_agents_that_differ_find_the_optimum_weighted_by_their_samples(train):
    arguments = [{"slope": 0.8}, {"slope": -0.4}]
    run = train(
        agent_env_args=arguments, steps=(512, 128), iterations=60, gamma=0, delta_halflife=2
    )
    errors = [error_on_target(run.policy, slope) for slope in (0.56, 0.8, 0.2)]
    assert errors[0] < min(0.06, errors[1] / 2, errors[2] / 2)  # than without the small, or alike
    larger, smaller = run.metrics[-1].agent_returns
    assert larger > smaller


def test_each_agent_may_have_its_own_factory(train):
    run = train([lambda: Target(length=4), lambda: Target(length=64)], iterations=1)
    assert run.metrics[0].episodes == 16 + 1


def test_evaluating_does_not_change_the_training_and_keeps_the_best_policy(train):
    never, often, seldom = (train(iterations=20, eval_every=every) for every in (0, 5, 10))
    for run in (often, seldom):
        assert outcome(run.path, eval_return=None, eval_agent_returns=()) == outcome(never.path)
    scores = [it.eval_return for it in often.metrics if it.eval_return is not None]
    best = fednpg.load(often.path / "best.safetensors")
    assert len(scores) == 4
    with Evaluator(sources(often.settings), often.settings) as evaluator:
        assert evaluator.run(usual_trial(best, often.settings)).return_mean == max(scores)


@pytest.mark.parametrize("truth", [bool, np.bool_, np.array])
def test_a_callback_gets_each_iteration_and_can_stop_the_run(train, truth):
    seen = []
    run = train(callback=lambda metrics: seen.append(metrics) or truth(metrics.iteration < 3))
    assert (run.stopped_by, len(seen)) == ("callback", 3)
    assert tuple(seen) == run.metrics
    assert fednpg.load(run.path).parameters.tobytes() == run.policy.parameters.tobytes()


def test_it_stops_at_a_target_return(train):
    run = train(iterations=100, target_return=-0.5)
    assert run.stopped_by == "target_return"
    assert run.metrics[-2].return_mean < -0.5 <= run.metrics[-1].return_mean


def test_it_stops_at_a_byte_budget(train):
    run = train(iterations=100, byte_budget=50_000)
    assert run.stopped_by == "byte_budget"
    assert run.metrics[-2].bytes_total < 50_000 <= run.metrics[-1].bytes_total


def test_tensorboard_logs_hold_each_iterations_return(train):
    from tensorboardX.proto.event_pb2 import Event

    run = train(tensorboard=True)
    data, found = next((run.path / "tensorboard").iterdir()).read_bytes(), []
    while data:  # a record is its length, a checksum, the event, and another checksum
        size = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        found += [it.simple_value for it in event.summary.value if it.tag == "return_mean"]
    np.testing.assert_allclose(found, [metrics.return_mean for metrics in run.metrics], 1e-6)


def test_the_defaults_solve_cartpole(train, tmp_path):
    run = fednpg.train("CartPole-v1", out=tmp_path, iterations=40, target_return=475)
    assert run.stopped_by == "target_return"
