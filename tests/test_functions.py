"""Every command is also a function."""

import csv
import inspect
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
import typer
from checks import logged, wait_until, weights
from deployments import free_port
from toys import SMALL, Counter, Target

import fednpg
from fednpg import InputError
from fednpg.algorithms.catalogue import OUR_OPTIONS
from fednpg.cli import COMMANDS, application
from fednpg.config import Settings


def test_each_command_has_a_documented_function_of_its_name():
    for name in COMMANDS:
        assert getattr(fednpg, name).__doc__
    assert all(getattr(fednpg, name) for name in dir(fednpg))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_an_argument_of_the_commands_function(name):
    """--no-x is x=False, --env-arg is `env_args`, and --json only says how to print."""
    command = typer.main.get_command(application([name])).commands[name]
    spellings = (it for option in command.params for it in (*option.opts, *option.secondary_opts))
    flags = {it[2:].removeprefix("no-").replace("-", "_") for it in spellings if it[:2] == "--"}
    arguments = set(inspect.signature(getattr(fednpg, name)).parameters)
    if "settings" in arguments:
        arguments |= {*Settings.model_fields, *OUR_OPTIONS}
    assert flags
    assert {it.replace("env_arg", "env_args") for it in flags} - {"json"} <= arguments


def test_they_give_values_and_raise_our_errors(train, tmp_path):
    run = train("toys:Counter-v0")
    assert fednpg.evaluate(run.path, env_args={"reward": 2}).return_mean == 6
    assert fednpg.evaluate(run.policy, env=lambda: Counter(length=9), episodes=2).lengths == (9, 9)
    for call in (
        lambda: fednpg.evaluate(run.path, episodes=0),
        lambda: fednpg.evaluate(run.policy),
        lambda: fednpg.report(run.path, tmp_path / "report", smoothing=-1),
        lambda: fednpg.sweep({"env": "toys:Target-v0", "agent": 2}, tmp_path / "sweep"),
        lambda: fednpg.join("127.0.0.1:9", Target, certs=tmp_path, min_sites=0),
        lambda: fednpg.serve("127.0.0.1:9", tmp_path, out=tmp_path / "served"),
        lambda: fednpg.compare(Target, out=tmp_path / "compare", agents=1),
        lambda: fednpg.reproduce(tmp_path / "paper", tier="huge"),
        lambda: fednpg.curves(tmp_path / "nothing"),
    ):
        with pytest.raises(InputError):
            call()
    assert list(tmp_path.iterdir()) == [run.path]


@pytest.mark.slow
def test_a_server_and_its_sites_may_be_threads_of_one_process(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    server, *sites = fednpg.certs(["a", "b"], out=tmp_path, host="127.0.0.1")
    with ThreadPoolExecutor() as pool:
        terms = {"patience": 60, "min_sites": 2}
        joining = [pool.submit(fednpg.join, address, Target, certs=it, **terms) for it in sites]
        spaces = Target.observation_space, Target.action_space
        run = fednpg.serve(address, server, out=tmp_path / "run", spaces=spaces, **SMALL)
    assert [weights(it.result().policy) for it in joining] == [weights(run.policy)] * 2


@pytest.mark.slow
def test_a_sweep_takes_a_dict_and_a_lambda_and_its_curves_go_into_pandas(tmp_path):
    study = SMALL | {"label": "first", "grid": {"rho": [0.1, 0.2]}}
    tally = fednpg.sweep(study, tmp_path, env=lambda: Counter(length=4))
    assert (
        fednpg.sweep(study | {"label": "ours"}, tmp_path, env=lambda: Counter(length=4)).paths
        == tally.paths
    )
    frame = pd.DataFrame(fednpg.curves(tmp_path))
    assert set(frame.label) == {"ours, rho = 0.1", "ours, rho = 0.2"}
    assert frame.groupby("rho").env_steps.max().to_dict() == {0.1: 512, 0.2: 512}
    assert set(frame.return_mean) == {4}


@pytest.mark.slow
def test_the_runs_of_a_killed_sweep_end_and_are_saved(spawn, tmp_path):
    (tmp_path / "a.toml").write_text(
        'env = "toys:Target-v0"\nagents = 1\niterations = 1000000\n[grid]\nseed = [0]'
    )
    sweep = spawn("sweep", "a.toml", "--out=out")
    (path,) = wait_until(lambda: [it for it in tmp_path.glob("out/toys*") if logged(it)])
    below = psutil.Process(sweep.pid).children(recursive=True)
    sweep.kill()
    wait_until(lambda: not any(it.is_running() and it.status() != "zombie" for it in below), 20)
    assert fednpg.load(path).iterations >= len(logged(path)) - 1


@pytest.mark.slow
def test_compare_shows_whom_joining_harms_and_that_tuning_mends_it(command, tmp_path):
    (tmp_path / "a.toml").write_text("agent_env_args = [{slope = 0.6}, {slope = -0.6}]\ngamma = 0")
    flags = ["--agents=2", "--steps=128", "--hidden=8", "--iterations=24", "--tuning=0.5"]
    line = "compare", "toys:Target-v0", "--config=a.toml", "--seeds=1", "--out=out", *flags
    code, out, said = command(*line)
    assert "the 7 runs will take about" in said
    with (tmp_path / "out/compare.csv").open() as file:
        for row in csv.DictReader(file):
            alone, federated, tuned = (float(row[it]) for it in ("alone", "federated", "tuned"))
            assert federated < 2 * min(alone, tuned) < 0
            assert federated < float(row["personal"])
    lengths = sorted(len(logged(it.parent)) for it in tmp_path.glob("out/*/*/run.json"))
    assert (code, lengths) == (0, [12, 12, 12, 24, 24, 24, 24])
    assert command(*line)[:2] == (0, out)
    assert (tmp_path / "out/compare.pdf").read_bytes().startswith(b"%PDF")
