"""A choice wins only beyond the noise. The returns are made up, so that nothing is trained."""

import csv

import numpy as np
import pytest
from in_process import InProcess
from scipy import stats
from toys import ideal

import fednpg
from fednpg import Evaluation
from fednpg.studies import comparing
from fednpg.studies.statistics import beats

TASK = "toys:Target-v0"
EPISODES = np.linspace(-1, 1, 10)

pytestmark = pytest.mark.filterwarnings("error:Mean of empty slice")


def evaluation(mean):
    """One agent's evaluation, whose episodes' returns are spread around this mean."""
    return Evaluation(
        returns=tuple(mean + EPISODES),
        lengths=(1,) * len(EPISODES),
        capped=0,
        agent_returns=(mean,),
        environments=1,
        info={},
    )


@pytest.fixture
def scored(monkeypatch):
    """Gives a function that sets each choice's score on each seed."""
    monkeypatch.setattr(comparing, "_train", lambda *_: {0: {}})
    monkeypatch.setattr("fednpg.runs.evaluation.LocalEngine", InProcess)

    def score(draw=False, **choices):
        returns = {name: [evaluation(mean) for mean in means] for name, means in choices.items()}
        monkeypatch.setattr(comparing, "_evaluate", lambda *_: returns)
        if not draw:
            monkeypatch.setattr(comparing, "draw_choices", lambda *_: {"png": bytes(24)})

    return score


@pytest.mark.parametrize("federated", [100.7, 500])
def test_one_seed_names_no_winner(scored, command, tmp_path, federated):
    scored(alone=[100], federated=[federated], tuned=[100.3])
    code, out, _ = command("compare", TASK, "--agents=2", "--seeds=1", "--out=out")
    assert (code, out.splitlines()[1].split()[-1], "raise --seeds" in out) == (0, "none", True)
    with (tmp_path / "out/compare.csv").open() as file:
        row = next(csv.DictReader(file))
    assert {row[it] for it in ("best", "beaten", "alone_low", "tuned_beats_alone")} == {""}


@pytest.mark.parametrize(
    ("federated", "tuned", "best", "beaten"),
    [
        ([102, 103, 104], [99, 100, 102], None, ""),
        ([120, 121, 122], [99, 100, 102], "federated", "alone tuned"),
        ([120, 121, 122], [119, 120, 122], None, "alone"),
        ([99, 100, 101], [99, 100, 101], None, ""),
    ],
)
def test_the_best_lies_beyond_every_other_interval(
    scored, tmp_path, federated, tuned, best, beaten
):
    scored(alone=[99, 100, 101], federated=federated, tuned=tuned)
    row, _ = fednpg.compare(TASK, agents=2, out=tmp_path).rows
    assert (row["best"], row["beaten"]) == (best, beaten)
    expected = stats.t.interval(0.95, 2, np.mean(tuned), stats.sem(tuned))
    assert (row["tuned_low"], row["tuned_high"]) == pytest.approx(expected)


def test_the_command_shows_intervals(scored, command, tmp_path):
    scored(draw=True, alone=[99, 100, 101], federated=[120, 121, 122], tuned=[119, 120, 122])
    line = command("compare", TASK, "--agents=2", "--out=out")[1].splitlines()[1]
    assert ("100 ± 2.48" in line, line.endswith("none; behind another: alone")) == (True, True)
    assert (tmp_path / "out/compare.pdf").read_bytes().startswith(b"%PDF")


def test_baselines_are_columns_on_the_held_out_task_with_their_info(scored, command, tmp_path):
    scored(alone=[-30, -31, -32], federated=[-20, -21, -22], tuned=[-20, -21, -22])
    name = "toys:ideal"
    flags = (
        f"--baseline={name}",
        "--baseline=nothing",
        "--eval-env-arg=length=50",
        "--info=distance",
    )
    code, out, _ = command("compare", "toys:Scored-v0", "--agents=2", "--out=out", *flags)
    with (tmp_path / "out/compare.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (code, row["best"], float(row[name]), "distance:" in out) == (0, name, 0, True)
    assert float(row["nothing"]) == pytest.approx(-50 * 0.5**2 / 3, rel=0.1)
    assert (row["nothing_info_is_success"], row["alone_info_is_success"]) == ("1", "")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"baseline": "toys:missing"}, "names no controller"),
        ({"baseline": "missing"}, "a baseline is module:function"),
        ({"baseline": lambda seen: seen[9]}, "with the baseline <lambda>"),
        ({"baseline": [ideal, ideal]}, "named ideal already"),
        ({"eval_env_args": {"season": 1}}, "season"),
    ],
)
def test_a_bad_baseline_or_held_out_task_is_refused_before_training(scored, tmp_path, wrong, words):
    with pytest.raises(fednpg.InputError, match=words):
        fednpg.compare(TASK, agents=2, out=tmp_path / "out", **wrong)


def test_a_lead_that_every_seed_owes_to_one_episode_does_not_win():
    other = np.tile(100 * EPISODES, (3, 1))
    assert beats(other + 1, other)
    assert not beats(other + 10 * (EPISODES == 1), other)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_of_two_equal_choices_one_wins_less_than_once_in_twenty(seeds):
    random = np.random.default_rng(0)
    trials = random.normal(size=(200, 2, seeds, 1)) + random.normal(0, 0.1, (200, 2, seeds, 10))
    assert np.mean([beats(one, other) or beats(other, one) for one, other in trials]) < 0.05
