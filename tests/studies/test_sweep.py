import re
import signal

import pytest
from checks import logged, outcome, wait_until, weights
from toys import SMALL

import fednpg
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder
from fednpg.studies.grid import by_folder, folder_name, read_sweep, stored_name
from fednpg.studies.groups import find_runs, grouped
from fednpg.studies.reproducing import plan

SETTINGS = """
env = "toys:Faulty-v0"
agents = 2
steps = 64
hidden = [8]
critic_hidden = [8]
iterations = 200
"""


@pytest.mark.slow
def test_a_sweep_survives_a_failed_run_and_an_interruption(spawn, train, tmp_path):
    grids = '[[grid]]\nenv_args = [{fault = "raise"}]\n[[grid]]\nseed = [1, 2]'
    (tmp_path / "sweep.toml").write_text(SETTINGS + grids)
    arguments = ("sweep", "sweep.toml", "--out=out", "--jobs=1")
    first = spawn(*arguments)
    (finished,), (cut,) = (
        wait_until(lambda seed=seed: list(tmp_path.glob(f"out/*seed{seed}*"))) for seed in (1, 2)
    )
    wait_until(lambda: len(logged(cut)) > 25)
    first.send_signal(signal.SIGINT)
    assert first.wait(30) == 130
    assert len(logged(cut)) < 200
    written = (finished / "metrics.jsonl").stat().st_mtime_ns

    second = spawn(*arguments)
    assert second.wait(120) == 1
    assert "1 finished, 1 done before, 1 failed" in second.log.read_text()
    assert "the motor burnt out" in second.log.read_text()
    assert (finished / "metrics.jsonl").stat().st_mtime_ns == written
    assert outcome(cut) == outcome(train(seed=2, iterations=200).path)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "empty grid"),
        ("[grid]", "empty grid"),
        ("[grid]\nseed = []", "one or more values"),
        ("[grid]\nseed = 1", "one or more values"),
        ("[grid]\nsed = [1]", "the nearest is 'seed'"),
        ("[gird]\nseed = [1]", "the nearest is 'grid'"),
        ("[grid]\nhidden = [64, 64]", r"\[\[64, 64\]\]"),
        ("[grid]\ngamma = [0.9, 2]", "gamma = 2"),
        ('[grid]\nenv = ["CartPole-v1", "Cartpol-v1"]', "unknown environment"),
        (f"[grid]\nseed = {list(range(101))}\nagents = {list(range(1, 101))}", "limit is 10,000"),
    ],
    ids=range(10),
)
def test_a_bad_sweep_is_refused_before_any_work(command, tmp_path, rest, message):
    (tmp_path / "sweep.toml").write_text(SETTINGS + rest)
    code, _, err = command("sweep", "sweep.toml", "--out=out")
    assert code == 2
    assert re.search(message, err)
    assert not (tmp_path / "out").exists()


def test_a_sweep_says_when_a_kept_run_had_other_defaults(command, train, tmp_path):
    sweep = tmp_path / "sweep.toml"
    sweep.write_text(SETTINGS.replace("200", "1") + "[grid]\nseed = [1, 2]")
    same, other = (tmp_path / "out" / folder_name(run) for run in read_sweep(sweep))
    train("toys:Faulty-v0", out=same, seed=1, iterations=1)
    train("toys:Faulty-v0", out=other, seed=2, iterations=1, rho=0.5)
    code, out, err = command("sweep", "sweep.toml", "--out=out")
    assert code == 0
    assert "2 done before" in out
    assert f"{other.name} has rho = 0.5, not 0.05. Move" in err
    assert same.name not in err


def test_arguments_at_the_top_merge_with_those_in_the_grid(tmp_path, caplog):
    top = "env_args = {a = 1, table = {b = 2}}\nagent_env_args = [{d = 4}, {}]\nppo_lr = 0.1\n"
    grid = "[grid]\nenv_args = [{table = {c = 3}}]\nagent_env_args = [[{e = 5}, {e = 6}]]\n"
    grid += 'algo = ["fednpg-admm", "fednpg-lean"]\nmomentum = [0.9]'
    (tmp_path / "sweep.toml").write_text(SETTINGS + top + grid)
    run, _ = read_sweep(tmp_path / "sweep.toml")
    assert run.env_args == {"a": 1, "table": {"b": 2, "c": 3}}
    assert run.agent_env_args == ({"d": 4, "e": 5}, {"e": 6})
    assert re.findall(r"(\w+) has no effect", caplog.text) == ["ppo_lr"]


@pytest.mark.slow
def test_a_new_timeout_and_a_replaced_starting_policy_apply(command, train, tmp_path):
    def sweep(iterations, timeout):
        text = f'{SETTINGS}timeout = {timeout}\ninit_policy = "start.safetensors"\n'
        (tmp_path / "sweep.toml").write_text(text.replace("200", iterations) + "[grid]\nseed = [1]")
        assert command("sweep", "sweep.toml", "--out=out")[0] == 0
        return [RunFolder(path.parent) for path in sorted(tmp_path.glob("out/*/run.json"))]

    first, second = (train(seed=seed).policy for seed in (0, 1))
    first.save(tmp_path / "start.safetensors")
    sweep("1", 100)
    (folder,) = sweep("2", 150)
    assert folder.read_settings().timeout == 150
    second.save(tmp_path / "start.safetensors")
    assert [weights(fednpg.load(it.start)) for it in sweep("2", 150)] == [
        weights(first),
        weights(second),
    ]
    assert len(grouped(find_runs([tmp_path / "out"]))) == 2


def test_a_runs_folder_depends_on_its_settings_but_not_its_length():
    short, long, other = (resolve(it) for it in ({"iterations": 5}, {"iterations": 9}, {"rho": 7}))
    assert by_folder([long, short, other]) == {folder_name(short): long, folder_name(other): other}


def test_a_run_with_an_earlier_releases_defaults_does_not_take_the_folder_of_todays(
    train, tmp_path
):
    today = resolve(SMALL | {"env": "toys:Target-v0"})
    train(out=tmp_path / folder_name(today))
    earlier = resolve(SMALL | {"env": "toys:Target-v0", "rho": 0.1})
    assert stored_name(earlier, tmp_path) == folder_name(earlier) != folder_name(today)


def test_a_given_damping_differs_from_an_unset_one_but_finds_a_folder_whose_name_left_it_out(
    train, tmp_path
):
    unset, given = (
        resolve(SMALL | {"env": "toys:Target-v0"} | it) for it in ({}, {"damping": 0.005})
    )
    assert folder_name(given) != folder_name(unset)
    train(out=tmp_path / folder_name(unset), damping=0.005)  # the default of that time
    assert stored_name(given, tmp_path) == folder_name(unset)


def test_the_full_tier_has_the_papers_lengths_and_ten_seeds():
    runs = plan("full")["agents"]
    assert len(runs) == 2 * 2 * 4 * 10
    assert {(run.env, run.iterations) for run in runs} == {
        ("Swimmer-v4", 1000),
        ("Hopper-v4", 2000),
    }


@pytest.mark.parametrize("tier", ["quick", "standard", "full"])
def test_each_tier_prints_its_cost(command, tmp_path, tier):
    _, out, _ = command("reproduce", "--tier", tier, "--out=out", "--estimate")
    assert re.match(rf"{tier}: \d+ runs, [\d,]+ steps, about .*\d:\d\d:\d\d on", out)
    assert not (tmp_path / "out").exists()
