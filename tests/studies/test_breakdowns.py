"""A report's view of agents, of tasks and of a swept setting."""

import csv
import re

import numpy as np
import pytest

import fednpg
from fednpg import Metrics
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder, RunRecord
from fednpg.studies.statistics import interquartile_mean


@pytest.fixture(autouse=True)
def panels(monkeypatch):
    """Drawing takes most of a report's time, so curves are only noted."""
    noted = []

    def note(panels, **_):
        noted.extend(panels)
        return dict.fromkeys(("png", "pdf", "svg"), bytes(24))

    monkeypatch.setattr("fednpg.studies.reporting.draw_returns", note)
    monkeypatch.setattr("fednpg.studies.breakdowns.draw_returns", note)
    return noted


@pytest.fixture
def write(tmp_path):
    """Write a run of two agents, whose returns are constant."""

    def run(returns, **settings):
        folder = RunFolder(tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*")))))
        folder.path.mkdir(parents=True)
        folder.write_record(RunRecord.new(10))
        folder.write_settings(resolve({"env": "Toy-v0", "agents": 2, "iterations": 4} | settings))
        own = {"agent_returns": returns, "eval_agent_returns": tuple(2 * it for it in returns)}
        mean = float(np.mean(returns))
        lines = [Metrics(k, mean, 1, 0.01, (0, 1), k, k, k, k, **own) for k in range(1, 5)]
        folder.rewrite_metrics(lines)

    return run


def table(folder, name):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_each_agent_and_the_worst_are_in_the_curves_and_the_report(write, tmp_path, panels):
    write((1.0, 5.0))
    row = fednpg.curves(tmp_path / "runs")[-1]
    assert (row["agent_return/1"], row["worst_agent_return"]) == (5, 1)
    assert (row["eval_agent_return/1"], row["eval_worst_agent_return"]) == (10, 2)
    fednpg.report(tmp_path / "runs", tmp_path)
    agents = [(it["final_return"], it["final_eval_return"]) for it in table(tmp_path, "agents")]
    assert agents == [("1", "2"), ("5", "10")]
    assert table(tmp_path, "table")[0]["final_worst_agent_return"] == "1"
    assert list(panels[-1].lines) == ["Agent 0", "Agent 1"]


@pytest.fixture
def study(write, tmp_path):
    for spread, level in ((1, 100), (10, 10)):
        for algo, lead in (("fedppo", 1), ("fednpg-cg", 2)):
            for seed in range(5):
                value = level * lead + seed
                write(
                    (value, value), algo=algo, seed=seed, env_args={"spread": spread, "key": "s3"}
                )
    return tmp_path / "runs"


def test_runs_whose_environments_differ_are_never_rivals(study, tmp_path, panels):
    fednpg.report(study, tmp_path)
    contests = [(it["task"], it["method"], it["against"]) for it in table(tmp_path, "contests")]
    tasks = [f"Toy-v0, env_args.spread = {spread}" for spread in (1, 10)]
    assert contests == [(task, "fednpg-cg", "fedppo") for task in tasks]
    assert {panel.title for panel in panels if "fedppo" in panel.lines} == set(tasks)
    assert "s3" not in re.sub(
        r'(src|data-sha256)="[^"]*"', "", (tmp_path / "index.html").read_text()
    )


def test_several_tasks_get_an_interquartile_mean_and_a_table_for_latex(study, tmp_path):
    fednpg.report(study, tmp_path)
    better, worse = table(tmp_path, "tasks")
    assert float(worse["high"]) < 0.3 < 0.8 < float(better["low"]) < float(better["high"])
    latex = (tmp_path / "tasks.tex").read_text()
    assert latex.startswith(r"\begin{tabular}{lrrrrr}")
    assert r"{}fednpg-cg & 202 $\pm$ 2 & 22 $\pm$ 2 &" in latex


def test_the_interquartile_mean_leaves_out_both_quarters():
    middle, low, high = interquartile_mean([np.array([0, 1, 2, 3.0]), np.array([4, 5, 6, 1e9])])
    assert (middle, low < 3.5 < high) == (3.5, True)


def test_a_swept_setting_can_be_the_x_axis(study, tmp_path, command):
    assert command("report", study, "--out", tmp_path / "out", "--x", "spread")[0] == 0
    rows = table(tmp_path / "out", "against-env_args-spread")
    found = {(it["task"], it["label"], it["env_args.spread"]): it["final_return"] for it in rows}
    assert (found["Toy-v0", "fedppo", "10"], len(found)) == ("12", 4)
    assert (tmp_path / "out/against-env_args-spread-toy-v0.pdf").stat().st_size > 1000
    code, _, err = command("report", study, "--out", tmp_path / "out", "--x", "delta")
    assert (code, "env_args.spread" in err) == (2, True)


def test_a_figure_of_bytes_says_what_else_differs(write, tmp_path, panels):
    write((1.0, 1.0), algo="fednpg-admm", bits=16)
    write((1.0, 1.0), algo="fednpg-lean", bits=3)
    fednpg.report(tmp_path / "runs", tmp_path)
    labels = {panel.axis: list(panel.lines) for panel in reversed(panels)}
    assert labels["bytes"] == ["fednpg-admm (bits = 16)", "fednpg-lean (bits = 3)"]
    assert labels["iterations"] == ["fednpg-admm", "fednpg-lean"]


def test_a_label_stays_text_in_latex(write, tmp_path):
    write((1.0, 1.0), label="[50%] & \\input{x}_$")
    fednpg.report(tmp_path / "runs", tmp_path)
    expected = r"{}[50\%] \& \textbackslash{}input\{x\}\_\$ & 1 \\"
    assert expected in (tmp_path / "tasks.tex").read_text().splitlines()


def test_the_metrics_come_as_one_flat_dict_of_numbers(train):
    flat = train(eval_every=4).metrics[-1].flat()
    assert {"return_mean", "kl", "agent_return/1", "eval_agent_return/1"} <= flat.keys()
    assert all(type(value) in (int, float) for value in flat.values())
