"""Different factories get different fingerprints, and the same one gets the same anywhere."""

import os
import runpy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import jax
import numpy as np
import pytest
from toys import Counter, Target

from fednpg.envs.making import Source
from fednpg.runs.fingerprint import fingerprint

SCRIPT = """
import gymnasium as gym
SIZE = 1
def helper(depth):
    return helper(depth - 1) if depth else [SIZE for _ in "ab"]
make = lambda: gym.make("Toy-v0", sizes=helper(2), seed=0)
"""


class Holder:
    def __init__(self, value):
        self.value, self.me = value, self

    def make(self):
        return Target(self.value)


def of(factory):
    return fingerprint([Source(factory, {})])


def capturing(value):
    return lambda: Target(value)


@pytest.mark.parametrize(
    "factory",
    [
        capturing,
        lambda number: partial(Target, slope=number),
        lambda number: lambda slope=number: Target(slope),
        lambda number: Holder(number).make,
        lambda number: capturing(jax.random.key(number)),
        lambda number: capturing({"inner": [capturing(number)]}),
        lambda number: capturing(np.insert(np.zeros(5000), 2500, number)),
        lambda number: capturing(SimpleNamespace(data=np.insert(np.zeros(5000), 2500, number))),
    ],
)
def test_a_factory_is_known_by_the_values_that_it_holds(factory):
    assert of(factory(1)) == of(factory(1)) != of(factory(2))


def test_lambdas_that_share_a_line_or_have_no_source_are_told_apart():
    first, second = lambda: Target(1), lambda: Target(2)
    assert of(first) != of(second)
    assert of(eval("lambda: Target(1)")) == of(eval("lambda: Target(1)"))
    assert of(eval("lambda: Target(1)")) != of(eval("lambda: Target(2)"))


def test_it_follows_helpers_and_globals_but_not_layout_or_a_later_edit(tmp_path):
    def factory(text):
        (tmp_path / "study.py").write_text(text)
        return runpy.run_path(str(tmp_path / "study.py"))["make"]

    first = of(factory(SCRIPT))
    assert first == of(factory(f"# a comment\nseed = 5\n{SCRIPT.replace('(2)', '( 2 )')}"))
    assert first != of(factory(SCRIPT.replace("SIZE = 1", "SIZE = 22")))
    assert first != of(factory(SCRIPT.replace("depth - 1", "depth - 100")))
    running = factory(SCRIPT)
    edited = factory(SCRIPT.replace("seed=0", "seed=12345"))
    assert of(running) != of(edited)


def test_another_process_gives_the_same_fingerprint(tmp_path):
    (tmp_path / "study.py").write_text(
        SCRIPT.replace("SIZE = 1", "SIZE = [set('abcdef'), object(), len]")
        + "from fednpg.envs.making import Source\n"
        + "from fednpg.runs.fingerprint import fingerprint\n"
        + "print(fingerprint([Source(make, {})]))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, tmp_path / "study.py"], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


def test_a_class_and_an_id_keep_the_fingerprints_that_stored_sweeps_have():
    assert (of(Counter), of(gym.spec("CartPole-v1"))) == ("5a44abd4", "7d850858")
