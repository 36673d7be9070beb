"""Logs in CSV and Parquet, as people save them."""

import sys

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from fednpg import InputError
from fednpg.collectors import demos
from fednpg.config import Settings, validated
from fednpg.policy.spaces import Spaces

SPACES = Spaces(Box(-99, 99, (2,)), Box(-1, 1, (1,)))
COLUMNS = ("observations=level,°C", "actions=valve", "episodes=batch")
CLEAN = """batch,level,°C,valve,rewards,terminations,note
a,0.5,20,0.25,1.5,false,
a,1.5,21,0.5,2.5,true,fine
b,2.5,22,-0.5,3.5,false,
b,3.5,23,0,4.5,false,
b,4.5,24,1,5.5,false,
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", columns=COLUMNS, spaces=SPACES):
        (tmp_path / "logs.csv").write_bytes(text.encode(encoding))
        return demos.opened(str(tmp_path / "logs.csv"), spaces, columns=columns)

    return read


def assert_clean(logs):
    assert logs.observations[0].tolist() == [[row + 0.5, row + 20] for row in range(5)]
    assert logs.choices[:, 0].tolist() == [0.25, 0.5, -0.5, 0, 1]
    assert logs.outcomes.rewards.tolist() == [1.5, 2.5, 3.5, 4.5, 5.5]
    assert np.flatnonzero(logs.outcomes.terminated).tolist() == [1]
    assert np.flatnonzero(logs.outcomes.ends).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param(CLEAN, "utf-8", id="clean"),
        pytest.param(CLEAN.replace("\n", "\r\n"), "utf-8-sig", id="BOM and CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\r\n"), "utf-8", id="blank lines"),
        pytest.param(CLEAN.replace(",", "\t"), "utf-16", id="UTF-16"),
        pytest.param(CLEAN.replace(",", ";").replace(".", ","), "utf-8", id="decimal commas"),
        pytest.param(CLEAN, "cp1252", id="Windows"),
        pytest.param(CLEAN.replace("fine", "Zoë 北京 🙂"), "utf-8", id="other scripts"),
        pytest.param(CLEAN.replace(",", " , "), "utf-8", id="spaces"),
        pytest.param(CLEAN.upper() + ",,,,,,\n\n", "utf-8", id="capitals and empty last rows"),
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(read, caplog, text, encoding):
    assert_clean(read(text, encoding))
    assert not caplog.messages


def test_parquet_may_hold_lists_and_needs_no_columns_for_our_names(read, tmp_path):
    read(CLEAN)
    frame = pd.read_csv(tmp_path / "logs.csv")
    frame["observations"] = frame[["level", "°C"]].to_numpy().tolist()
    frame = frame.rename(columns={"valve": "actions", "batch": "episodes"})
    frame.set_index("episodes").to_parquet(tmp_path / "logs.parquet")
    assert_clean(demos.opened(str(tmp_path / "logs.parquet"), SPACES))


def test_an_empty_cell_ends_a_run_of_steps_and_is_counted_once(read, caplog):
    logs = read(CLEAN.replace("3.5,23,0,4.5", "3.5,23,,"))
    assert logs.starts.tolist() == [True, False, True, True]
    assert logs.outcomes.ends.tolist() == [False, True, True, True]
    assert logs.outcomes.finals[0].tolist() == [[3.5, 23]]
    (message,) = caplog.messages
    assert "2 in 1 of 5 rows" in message
    assert "row 5" in message


def test_each_part_of_a_space_has_its_columns(read):
    spaces = Spaces(Dict(level=Box(0, 9, (1,)), mode=Discrete(3)), Discrete(2))
    text = "h,observations.mode,actions,left,right\n1.5,2,1,FALSE,TRUE\n"
    logs = read(text, columns=("observations.level=h", "action_masks=left,right"), spaces=spaces)
    assert [part.tolist() for part in logs.observations] == [[[1.5]], [2]]
    assert logs.legal.tolist() == [[False, True]]
    with pytest.raises(InputError, match=r"the space has observations\.level, observations\.mode"):
        read(text, columns=("observations=h",), spaces=spaces)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("valve", "valves", "no column 'valve'; the nearest is 'valves'"),
        ("note", "level", "columns 2 and 7 are both named 'level'"),
        ("note", "reward", "either 'rewards' or 'reward'"),
        ("b,3.5,23", "\nb,3.5,hot", "row 6 of the column '°C' holds 'hot'"),
        ("b,4.5", "a,4.5", "row 6 goes back to the episode of row 2"),
        ("0,4.5,false,\nb,4.5,24,1", ",4.5,false,\nb,4.5,24,7", "row 6 of actions is out of"),
        ("4.5,false", "inf,false", "row 5 .* not a finite number"),
        ("true", "2", "row 3 of terminations is 2"),
        (",22,", ',"1,022",', "row 4 .* one decimal mark"),
        ("fine", "fine,thanks", "line 3"),
    ],
)
def test_a_fault_is_named_with_the_files_own_row(read, old, new, cause):
    with pytest.raises(InputError, match=cause):
        read(CLEAN.replace(old, new))


def test_a_comma_that_may_group_thousands_is_refused(read):
    with pytest.raises(InputError, match=r"row 2 .* a fraction or thousands"):
        read("batch;level;°C;valve\n1;1,234;20;0\n")


@pytest.mark.parametrize(
    "columns", ["actions", "action=a", "rewards=a,b", "actions=a,a", ["actions=a", "actions=b"]]
)
def test_malformed_columns_are_refused(columns):
    with pytest.raises(InputError, match="columns"):
        validated(Settings, {"columns": columns})


def test_columns_may_be_a_mapping():
    columns = {"observations": ["level, m", "flow"], "actions": "valve"}
    entries = validated(Settings, {"columns": columns}).columns
    assert entries == ('observations="level, m",flow', "actions=valve")


def test_a_missing_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "fednpg.collectors.cells", None)
    with pytest.raises(InputError, match=r"\.\[tables\]"):
        read(CLEAN)


def test_a_run_a_site_and_a_lone_agent_are_each_given_the_columns(
    read, train, monkeypatch, tmp_path
):
    read(CLEAN)
    path = str(tmp_path / "logs.csv")
    assert_clean(demos.of_site(path, SPACES, has_policy=False, columns=COLUMNS))
    assert_clean(demos.dealt([demos.Share(path, 0, 1).name], 1, SPACES, True, COLUMNS)[0])
    with pytest.raises(InputError, match="no column 'fan'"):
        train(demos=path, columns={"observations": ["level", "°C"], "actions": "fan"})
