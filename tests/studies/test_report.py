import csv
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from toys import Target

from fednpg import Metrics
from fednpg.presets import resolve
from fednpg.runs.curve import smoothed
from fednpg.runs.folder import RunFolder, RunRecord
from fednpg.studies import tiers
from fednpg.studies.grid import by_folder
from fednpg.studies.paper import write_paper
from fednpg.studies.statistics import interval


def write_run(path, settings, returns, parameters=10, uplink=100):
    """A run folder in which every iteration costs the same."""
    path.mkdir(parents=True)
    folder, steps = RunFolder(path), settings.agents * settings.steps[0]
    folder.write_record(RunRecord.new(parameters))
    folder.write_settings(settings)
    folder.rewrite_metrics(
        [
            Metrics(k, value, 1, 0.01, (0,), k * steps, k * uplink, k * 50, k * 0.5)
            for k, value in enumerate(returns, 1)
        ]
    )


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_report_groups_seeds_and_handles_unfinished_runs(command, tmp_path):
    runs = {"a": (0.1, 0, 100), "b": (0.1, 1, 60), "c": (0.2, 0, 100), "d": (0.2, 1, 0)}
    for name, (rho, seed, length) in runs.items():
        settings = resolve({"env": "Toy-v0", "rho": rho, "seed": seed, "iterations": 100})
        write_run(tmp_path / "runs" / name, settings, 10 * rho * np.arange(1, length + 1))
    with (tmp_path / "runs/b/metrics.jsonl").open("a") as file:
        file.write('{"iteration": 61, "return_me')

    assert command("report", "runs", "runs/a", "--out=report", "--target=100")[0] == 0
    slow, fast = read_table(tmp_path / "report/table.csv")
    assert (slow["rho"], slow["seeds"], slow["unfinished"]) == ("0.1", "0 1", "1")
    assert (slow["low"], slow["final_return"], slow["high"]) == ("57.5", "57.5", "57.5")
    assert (fast["final_return"], fast["return_at_common_length"]) == ("191", "115")
    assert (fast["iterations_to_target"], fast["bytes_to_target"]) == ("50", "7500")
    assert slow["iterations_to_target"] == ""
    page = (tmp_path / "report/index.html").read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert len(list((tmp_path / "report").glob("*.png"))) == page.count("<img") == 5


def test_curves_do_not_lag_and_short_episodes_do_not_outweigh_long_ones():
    returns = np.minimum(20 * 1.4 ** np.arange(40), 500)
    history = [
        Metrics(k, value, round(4096 / value), 0.01, (0,), k, k, k, k)
        for k, value in enumerate(returns, 1)
    ]
    np.testing.assert_allclose(smoothed(history), returns, rtol=0.06)
    line = [replace(it, return_mean=it.iteration) for it in history]
    np.testing.assert_allclose(smoothed(line)[:-3], np.arange(1, 38))
    lucky = [*history[:-1], replace(history[-1], return_mean=900)]
    assert smoothed(lucky)[-1] == 600


def test_a_target_is_not_reached_by_the_seeds_that_happen_to_run_longest(command, tmp_path):
    for seed, returns in enumerate([[1.0] * 3, [1.0] * 3 + [500.0] * 22]):
        write_run(tmp_path / "runs" / str(seed), resolve({"seed": seed}), returns)
    command("report", "runs", "--out=report", "--target=100")
    (row,) = read_table(tmp_path / "report/table.csv")
    assert (row["final_return"], row["iterations_to_target"]) == ("1", "")


def test_factories_are_kept_apart_copies_count_once_and_links_are_followed(
    command, train, tmp_path
):
    def make(slope):
        return lambda: Target(slope)

    runs = tmp_path / "runs"
    for name, slope, seed in (("a", 0.1, 0), ("b", 0.1, 1), ("c", 0.9, 2)):
        train(make(slope), seed=seed, out=runs / name)
    shutil.copytree(runs / "a", runs / "copy")
    train(make(0.1), seed=1, iterations=6, out=runs / "longer")
    (runs / "link").symlink_to(train(make(0.9), seed=3).path)
    (runs / "loop").symlink_to(runs)
    assert command("report", "runs", "--out=report")[0] == 0
    assert sorted(row["seeds"] for row in read_table(tmp_path / "report/table.csv")) == [
        "0 1",
        "2 3",
    ]


def test_only_the_arguments_that_tell_a_tasks_runs_apart_are_shown(command, tmp_path):
    for at, (env, size) in enumerate([("A-v0", 20), ("A-v0", 30), ("B-v0", 20)]):
        arguments = {"login": {"size": size, "password": f"swordfish{env}"}}
        settings = resolve({"env": env, "env_args": arguments, "agent_env_args": [arguments]})
        write_run(tmp_path / "runs" / str(at), settings, [1.0, 2.0])
    command("report", "runs", "--out=report")
    rows = read_table(tmp_path / "report/table.csv")
    assert [row["env_args.login.size"] for row in rows] == ["20", "30", ""]
    assert not any(b"swordfish" in file.read_bytes() for file in (tmp_path / "report").iterdir())


def test_users_text_stays_text(command, tmp_path):
    for name, text in enumerate(["<script>alert(1)</script>", r"$\notmaths$"]):
        settings = resolve({"env": f"=SUM(1){text}", "init_policy": f"@{text}"})
        write_run(tmp_path / "runs" / str(name), settings, [-1.0, -2.0])
    assert command("report", "runs", "--out=report")[0] == 0
    assert "<script" not in (tmp_path / "report/index.html").read_text(encoding="utf-8")
    for row in read_table(tmp_path / "report/table.csv"):
        assert (row["task"][:2], row["init_policy"][:2], row["final_return"]) == ("'=", "'@", "-2")


def test_a_run_in_which_no_episode_ended_has_empty_cells(command, train, tmp_path):
    assert command("report", train(env_args={"length": -1}).path, "--out=report")[0] == 0
    assert read_table(tmp_path / "report/table.csv")[0]["final_return"] == ""


def test_a_folder_with_no_runs_is_refused(command, tmp_path):
    code, _, err = command("report", ".", "--out=report")
    assert (code, "there is no run" in err) == (2, True)
    assert not any(tmp_path.iterdir())


def test_the_bootstrap_interval_of_many_seeds_is_the_normal_one():
    rows = np.random.default_rng(0).normal(size=(400, 1))
    half = 1.96 * rows.std() / 20
    np.testing.assert_allclose(interval(rows)[:, 0] - rows.mean(), [-half, half], rtol=0.15)


def test_the_papers_report_recovers_known_slopes(tmp_path):
    plan = tiers.plan("standard")
    plan = {name: [run for run in plan[name] if run.seed == 0] for name in plan}
    for name, run in by_folder(run for runs in plan.values() for run in runs).items():
        size, returns = run.hidden[0], run.agents * np.arange(1.0, run.iterations + 1)
        uplink = size ** (2 if run.algo == "fednpg" else 1)
        write_run(tmp_path / "runs" / name, run, returns, size, uplink)
    write_paper(plan, tmp_path / "runs", tmp_path, "standard")
    slopes = {row["method"]: row["slope"] for row in read_table(tmp_path / "uplink.csv")}
    assert slopes == {"FedNPG": "2", "FedNPG-ADMM": "1"}
    for row in read_table(tmp_path / "samples.csv"):
        assert float(row["slope"]) == pytest.approx(-1, abs=0.1)
    assert len(list(tmp_path.glob("*.png"))) == 6
