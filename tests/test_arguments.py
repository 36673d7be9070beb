"""An environment gets the arguments that were meant, and nobody else sees their values."""

import ast
import enum
import stat

import numpy as np
import pytest
from toys import SMALL_FLAGS

import fednpg
from fednpg.cli.env_args import parse_env_args

SECRET = "swordfish"


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(".5", 0.5), ("5.", 5.0), ("-.5e1", -5.0), ("1e-3", 0.001), ("1_000", 1000), (" 3", 3)],
        *[("None", None), ("null", None), ("FALSE", False), ("True", True), ("inf", np.inf)],
        *[("(0.2, 1.0)", (0.2, 1.0)), ("[.5, None]", [0.5, None]), ("['a', 'b']", ["a", "b"])],
        *[('{"duration": 3, "on": true}', {"duration": 3, "on": True}), ("{a = 1}", {"a": 1})],
        *[("4x4", "4x4"), ("a b=c", "a b=c"), ("", ""), ("12#34", "12#34"), ("1.2.3", "1.2.3")],
        *[('"007"', "007"), ("'None'", "None"), ("a,b", "a,b"), ("./maps/a.xml", "./maps/a.xml")],
    ],
)
def test_a_flag_gives_the_value_meant(text, value):
    assert repr(parse_env_args([f"key={text}"])) == repr({"key": value})


@pytest.mark.parametrize("text", ["1,024", "0,5", "007", "[1, 2", "{duration: 3}", "{1: 2}", "{7}"])
def test_an_ambiguous_flag_gets_a_message_without_its_value(text):
    with pytest.raises(fednpg.InputError, match="key") as refusal:
        parse_env_args([f"key={text}"])
    assert text not in str(refusal.value)


def received(diary):
    return [ast.literal_eval(line) for line in diary.read_text().splitlines()]


def test_values_come_back_the_same_at_a_resume_and_in_evaluation(train, command, tmp_path):
    values = {"goal": (3, 3), "limit": None, "walls": [(1, [2, None])], "deep": {"empty": ()}}
    arguments = values | {"diary": "diary", "size": np.int64(4)}
    path = train("toys:Echo-v0", agents=1, env_args=arguments).path
    command("resume", path, "--iterations=5")
    command("evaluate", path)
    command("train", "--config", path / "config.toml")
    assert received(tmp_path / "diary") == [values | {"size": 4}] * 4


@pytest.mark.parametrize("value", [{1: 2}, {1}, np.zeros(2), enum.IntEnum("Level", "LOW").LOW])
def test_a_value_that_would_not_come_back_is_refused(train, value):
    with pytest.raises(fednpg.InputError, match=r"env_args\.key is a .* use a factory"):
        train("toys:Echo-v0", env_args={"key": value})


def test_tables_merge_at_every_depth(train, command, tmp_path):
    (tmp_path / "run.toml").write_text(
        "agent_env_args = [{config = {vehicles = 2}}]\n"
        '[env_args]\ndiary = "diary"\n[env_args.config]\nduration = 3'
    )
    flags = [*SMALL_FLAGS, "--iterations=1", "--config=run.toml", "--out=run"]
    command("train", "toys:Echo-v0", *flags, "--env-arg=config.lanes=4")
    command("evaluate", "run", '--env-arg=config={"vehicles": 9}')
    first, _, evaluated = (it["config"] for it in received(tmp_path / "diary"))
    assert first == {"duration": 3, "lanes": 4, "vehicles": 2}
    assert evaluated == {"duration": 3, "lanes": 4, "vehicles": 9}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "CartPole-v1", f"--env-arg=pasword={SECRET}"], "pasword"),
        (["train", "FrozenLake-v1", f"--env-arg=map_name={SECRET}"], "<map_name>"),
        (["train", "CartPole-v1", f"--env-arg={SECRET}"], "KEY=VALUE"),
        (["train", "CartPole-v1", "--config=text.toml"], "env_args"),
        (["evaluate", "run", f"--env-arg=pasword={SECRET}"], "pasword"),
        (["join", "127.0.0.1:9", "CartPole-v1", "--certs=a", f"--env-arg=pin={SECRET}"], "pin"),
    ],
)
def test_a_message_names_keys_and_not_values(train, command, tmp_path, arguments, named):
    train("CartPole-v1", out="run", iterations=1)
    command("certs", "--out=.", "--host=localhost", "a")
    (tmp_path / "text.toml").write_text(f'env_args = "password={SECRET}"')
    code, out, err = command(*arguments)
    assert (code > 0, named in err, SECRET in out + err) == (True, True, False)


@pytest.mark.slow
def test_only_their_owner_can_read_the_files_of_a_sweep_that_hold_them(command, tmp_path):
    (tmp_path / "sweep.toml").write_text(
        'env = "toys:Echo-v0"\niterations = 1\nagents = 1\n'
        f'[grid]\nenv_args = [{{password = "{SECRET}"}}]'
    )
    assert command("sweep", "sweep.toml", "--out=out")[0] == 0
    files = [it for it in (tmp_path / "out").rglob("*") if it.is_file()]
    holders = {it.name: it for it in files if SECRET.encode() in it.read_bytes()}
    assert holders.keys() == {"config.toml"}
    assert {stat.S_IMODE(it.stat().st_mode) for it in holders.values()} == {0o600}
    assert SECRET not in repr(fednpg.resume(holders["config.toml"].parent, progress=False).settings)
