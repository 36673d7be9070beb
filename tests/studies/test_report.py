import csv
import json
import re
import shutil
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest
from toys import Target

import fednpg
from fednpg import Metrics
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder, RunRecord
from fednpg.runs.watchers import smoothed
from fednpg.studies.figures import draw_returns, legible
from fednpg.studies.grid import folder_name
from fednpg.studies.statistics import Curves, contests, interval
from fednpg.studies.sweeping import Tally


@pytest.fixture(autouse=True)
def drawn_axes(monkeypatch):
    """Drawing takes most of a report's time, so only the axes that a test adds here are drawn."""
    axes = set()

    def draw(panels, **options):
        blank = dict.fromkeys(("png", "pdf", "svg"), bytes(24))
        return draw_returns(panels, **options) if panels[0].axis in axes else blank

    monkeypatch.setattr("fednpg.studies.reporting.draw_returns", draw)
    monkeypatch.setattr("fednpg.studies.breakdowns.draw_returns", draw)
    return axes


def write_run(path, settings, returns, parameters=10, uplink=100, **more):
    """A run folder in which every iteration costs the same."""
    path.mkdir(parents=True)
    folder, steps = RunFolder(path), settings.agents * settings.steps[0]
    folder.write_record(RunRecord.new(parameters))
    folder.write_settings(settings)
    folder.rewrite_metrics(
        [
            Metrics(k, value, 1, 0.01, (0,), k * steps, k * uplink, k * 50, 9 + k * 0.5, **more)
            for k, value in enumerate(returns, 1)
        ]
    )


def read_table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_report_groups_seeds_and_handles_unfinished_runs(command, tmp_path, drawn_axes):
    drawn_axes.add("iterations")
    runs = {"a": (0.1, 0, 100), "b": (0.1, 1, 60), "c": (0.2, 0, 100), "d": (0.2, 1, 0)}
    for name, (rho, seed, length) in runs.items():
        settings = resolve({"env": "Toy-v0", "rho": rho, "seed": seed, "iterations": 100})
        write_run(tmp_path / "runs" / name, settings, 10 * rho * np.arange(1, length + 1))
    with (tmp_path / "runs/b/metrics.jsonl").open("a") as file:
        file.write('{"iteration": 61, "return_me')

    assert command("report", "runs", "runs/a", "--out=report", "--target=100")[0] == 0
    slow, fast = read_table(tmp_path / "report/table.csv")
    assert (slow["rho"], slow["seeds"], slow["unfinished"]) == ("0.1", "0 1", "1")
    assert (slow["low"], slow["final_return"], slow["high"]) == ("", "57.5", "")
    assert (fast["final_return"], fast["return_at_common_length"]) == ("191", "115")
    assert (fast["iterations_to_target"], fast["bytes_to_target"]) == ("50", "7500")
    assert slow["iterations_to_target"] == ""
    page = (tmp_path / "report/index.html").read_text(encoding="utf-8")
    assert (fast["seconds_to_target"], "95%" in page) == ("25", False)
    linked = {"index.html", *re.findall(r'href="([^"]+)', page)}
    assert linked == {it.name for it in (tmp_path / "report").iterdir()}
    for kind in ("png", "pdf", "svg"):
        assert len(list(tmp_path.glob(f"report/*.{kind}"))) == page.count('src="data:') == 5
    drawn = [it for it in read_table(tmp_path / "report/curves.csv") if it["iterations"] == "30"]
    assert [(it["seed"], it["value"]) for it in drawn] == [
        ("mean", "30"),
        ("0", "30"),
        ("1", "30"),
        ("mean", "60"),
    ]


def test_curves_do_not_lag_and_short_episodes_do_not_outweigh_long_ones():
    returns = np.minimum(20 * 1.4 ** np.arange(40), 500)
    np.testing.assert_allclose(smoothed(returns), returns, rtol=0.06)
    np.testing.assert_allclose(smoothed(np.arange(1.0, 41))[:-3], np.arange(1, 38))
    lucky = np.append(returns[:-1], 900)
    assert (smoothed(lucky)[-1], smoothed(lucky, 0)[-1]) == (600, 900)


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


def test_users_text_stays_text(command, tmp_path, drawn_axes):
    drawn_axes.add("seconds")
    for name, text in enumerate(["<script>alert(1)</script>", r"$\notmaths$"]):
        settings = resolve({"env": f"=SUM(1){text}", "init_policy": f"@{text}"})
        write_run(tmp_path / "runs" / str(name), settings, [-1.0, -2.0])
    assert command("report", "runs", "--out=report")[0] == 0
    assert "<script" not in (tmp_path / "report/index.html").read_text(encoding="utf-8")
    for row in read_table(tmp_path / "report/table.csv"):
        assert (row["task"][:2], row["init_policy"][:2], row["final_return"]) == ("'=", "'@", "-2")


def test_a_run_in_which_no_episode_ended_has_empty_cells(command, train, tmp_path):
    path = train(env_args={"length": -1}).path
    lines = path / "metrics.jsonl"
    logged = (json.loads(it) | {"algorithm": {"norm": 2}} for it in lines.read_text().splitlines())
    lines.write_text("".join(json.dumps(it) + "\n" for it in logged))
    assert command("report", path, "--out=report")[0] == 0
    (row,) = read_table(tmp_path / "report/table.csv")
    assert (row["final_return"], row["final_algorithm/norm"]) == ("", "2")


def test_a_folder_with_no_runs_is_refused(command, tmp_path):
    code, _, err = command("report", ".", "--out=report")
    assert (code, "there is no run" in err) == (2, True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("seeds", [5, 20])
def test_an_interval_holds_the_true_mean_95_times_in_100_and_needs_five_seeds(seeds):
    rows = np.random.default_rng(0).normal(size=(seeds, 4000))
    low, high = interval(rows)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.95, abs=0.012)
    assert np.isnan(interval(rows[:4])).all()


def test_the_interval_of_a_cost_follows_the_seeds_spread_and_may_be_open():
    steps, paces = np.arange(1.0, 1001), np.random.default_rng(0).normal(1, 0.2, 100)
    curves = Curves(np.outer(paces, steps), {"iterations": steps}, 1000)
    ends = 500 / (paces.mean() + np.array([1.96, -1.96]) * paces.std() / 10)
    assert [it["iterations"] for it in curves.cost_interval(500)] == pytest.approx(ends, abs=4)
    assert [bool(it) for it in curves.cost_interval(1000 * paces.mean())] == [True, False]


def test_the_probability_of_beating_counts_pairs_of_seeds():
    pairs = [(np.array([3.0, 5, 7]), np.array([3.0, 4])), (np.arange(10.0) + 2.5, np.arange(10.0))]
    (few, _), (many, _) = contests(pairs)
    assert (few["probability"], np.isnan(few["low"])) == (4.5 / 6, True)
    assert many["low"] < many["probability"] == 0.72 < many["high"]


def test_a_report_names_no_winner_from_one_seed(tmp_path):
    for label, level in (("ours", 100.7), ("theirs", 100.0)):
        write_run(tmp_path / "runs" / label, resolve({"label": label}), [level] * 3)
    fednpg.report(tmp_path / "runs", tmp_path / "report")
    (pair,) = read_table(tmp_path / "report/contests.csv")
    assert (pair["method"], pair["winner"]) == ("ours", "")


def test_among_many_equal_methods_none_wins_by_chance():
    finals = np.random.default_rng(0).normal(size=(12, 4))
    results = list(contests(list(combinations(finals, 2))))
    assert any(figures["p_value"] < 0.05 for figures, _ in results)
    assert not any(clear for _, clear in results)


def test_evaluations_measures_labels_and_intervals_reach_the_page(tmp_path, drawn_axes):
    drawn_axes.add("bytes")
    for label, level in (("ours <b>", 2), ("=theirs", 1)):
        for seed in range(5):
            settings = resolve({"label": label, "seed": seed, "log_std": -level})
            more = {"eval_return": 7.0 * level, "info": {"is_success": 0.25 * level}}
            returns = (level + seed / 100) * np.arange(20)
            write_run(tmp_path / f"runs/{level}-{seed}", settings, returns, **more)
    page = fednpg.report(tmp_path / "runs", tmp_path / "report", target=15, smoothing=0)
    theirs, ours = read_table(tmp_path / "report/table.csv")
    assert (theirs["label"], theirs["log_std"], ours["label"]) == ("'=theirs", "-1.0", "ours <b>")
    assert (ours["final_eval_return"], ours["final_info/is_success"]) == ("14", "0.5")
    assert float(ours["low"]) < float(ours["final_return"]) < float(ours["high"])
    assert [ours[f"iterations_to_target{end}"] for end in ("_low", "", "_high")] == ["9"] * 3
    (pair,) = read_table(tmp_path / "report/contests.csv")
    assert (pair["method"], pair["probability"], pair["winner"]) == ("ours <b>", "1", "ours <b>")
    assert "<b>" not in page.read_text()
    assert (
        "ours <b>"
        in ElementTree.parse(tmp_path / "report/bytes-eval_return.svg").getroot().itertext()
    )
    assert (tmp_path / "report/samples_per_agent-info-is_success.svg").exists()
    drawn_axes.clear()
    fednpg.report(tmp_path / "runs/2-0", tmp_path / "report")
    assert not (tmp_path / "report/contests.csv").exists()  # it is no part of the new report


def test_labels_that_are_long_or_in_a_missing_font_can_be_told_apart():
    labels = [
        *(f"{'setting = 1, ' * 9}{it}{', more = 2' * 9}" for it in "ab"),
        "甲方",
        "乙方",
        "plain",
    ]
    texts = legible(labels)
    assert (len(set(texts)), texts[-1]) == (5, "plain")
    assert max(len(line) for text in texts for line in text.splitlines()) <= 48


@pytest.mark.slow
def test_the_papers_report_recovers_known_slopes(tmp_path, monkeypatch):
    def made_up(runs, out, *_):
        paths = tuple(out / folder_name(run) for run in runs)
        for path, run in dict(zip(paths, runs, strict=True)).items():
            size, returns = run.hidden[0], np.arange(1.0, run.iterations + 1)
            write_run(path, run, returns, size, size ** (2 if run.algo == "fednpg" else 1))
        return Tally(0, len(paths), {}, paths)

    monkeypatch.setattr("fednpg.studies.reproducing.run_sweep", made_up)
    fednpg.reproduce(tmp_path, tier="standard")
    slopes = {row["method"]: float(row["slope"]) for row in read_table(tmp_path / "uplink.csv")}
    assert slopes == pytest.approx({"FedNPG": 2, "FedNPG-ADMM": 1})
    for row in read_table(tmp_path / "samples.csv"):
        assert float(row["slope"]) == pytest.approx(-1, abs=0.1)
    assert len(list(tmp_path.glob("*.png"))) == 6
