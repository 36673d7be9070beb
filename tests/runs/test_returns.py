"""A run's return is the mean over its agents, however many episodes each has."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from worlds import Paid, Together

import fednpg

UNEVEN = [partial(Paid, 1, length) for length in (500, 500, 500, 13)]
MEAN = (3 * 500 + 13) / 4


@pytest.mark.parametrize("secure", [False, True])
def test_agents_count_alike_in_the_metrics_the_target_and_evaluations(train, secure):
    settings = {"agents": 4, "steps": 512, "eval_every": 1, "secure": secure}
    run = train(UNEVEN, target_return=300, **settings)
    assert (run.stopped_by, len(run.metrics)) == ("target_return", 1)
    assert run.metrics[0].return_mean == run.metrics[0].eval_return == MEAN
    assert fednpg.evaluate(run.path, env=UNEVEN, episodes=10).return_mean == MEAN


@pytest.mark.parametrize("secure", [False, True])
def test_there_is_no_return_until_every_agent_has_ended_an_episode(train, secure):
    costs = [partial(Paid, -1, length) for length in (2, 2, 150)]
    run = train(costs, agents=3, target_return=-10, secure=secure)
    assert run.stopped_by == "iterations"
    assert [it.return_mean for it in run.metrics] == [None, None, -154 / 3, -154 / 3]


def test_agents_that_are_not_drawn_still_count_in_the_return(train):
    unequal = [partial(Paid, pay, 2) for pay in (0, 0, 0, 50)]
    settings = {"agents": 4, "participation": 0.5, "target_return": 40, "iterations": 30}
    run = train(unequal, **settings)
    assert {metrics.return_mean for metrics in run.metrics} == {None, 25}
    assert train(unequal, secure=True, **settings).stopped_by == "iterations"
    reached = train(unequal, secure=True, **settings | {"target_return": 1})
    assert reached.stopped_by == "target_return"


def test_an_agent_with_an_endless_task_is_not_awaited_for_ever(train):
    run = train([Paid, partial(Paid, length=-1)], steps=4000, iterations=3)
    assert [it.return_mean for it in run.metrics] == [None, None, 5]


def test_a_report_says_which_kind_of_mean_an_older_run_shows(train, tmp_path):
    run = train(Paid, label="new")
    assert {row["mean_over"] for row in fednpg.curves(run.path)} == {"agents"}
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/version-3/sweep", tmp_path / "old")
    assert {row["mean_over"] for row in fednpg.curves(old)} == {"episodes"}
    page = fednpg.report([run.path, old], tmp_path / "report")
    assert "logged a mean over episodes" in page.read_text()
    table = (tmp_path / "report/table.csv").read_text()
    assert all(kind in table for kind in ("mean_over", ",agents,", ",episodes,"))
    assert json.loads(run.metrics[0].line())["mean_over"] == "agents"


def test_in_a_zero_sum_world_the_best_policy_is_not_the_first(train):
    def world():
        return Together([Paid(0.1), Paid(0.2), Paid(-0.3)])

    run = train(world, agents=3, eval_every=1)
    assert fednpg.load(run.path / "best.safetensors").iterations == len(run.metrics)
