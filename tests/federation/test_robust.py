"""What `--robust` promises, and which settings go together."""

import re
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import liars
import numpy as np
import pytest
from checks import outcome
from deployments import Deployment, says
from federations import Federation
from toys import Target, error_on_target

import fednpg
from fednpg import InputError
from fednpg.aggregation import robust
from fednpg.presets import resolve

TEN = {"agents": 10, "hidden": (24,), "critic_hidden": (24,), "gamma": 0, "robust": True}


@pytest.mark.parametrize("lie", liars.LIES, ids=lambda lie: lie.__name__)
def test_it_learns_beside_three_liars_and_names_them(lie):
    federation = liars.corrupt(Federation(**TEN), lie, 3)
    last = federation.iterate(20)[-1]
    assert error_on_target(federation.server.policy()) < 0.08
    assert sorted(last.distrusted) == [7, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["fednpg-lean", "fednpg-cg", "fedppo", "momentum:Momentum"])
def test_every_algorithm_survives_liars_and_names_them(algo):
    def lie(*arguments):
        return liars.huge_weight(liars.flipped_sign(*arguments), *arguments[1:])

    federation, errors = liars.corrupt(Federation(algo=algo, **TEN | {"delta": 0.01}), lie, 3), []
    for _ in range(30):
        (last,) = federation.iterate(1)
        errors.append(error_on_target(federation.server.policy()))
    assert np.median(errors) < 0.16
    assert sorted(last.distrusted) == [7, 8, 9]


def test_a_site_with_a_flipped_reward_is_named():
    federation = Federation([Target] * 3 + [partial(Target, scale=-1)], **TEN | {"agents": 4})
    assert list(federation.iterate(20)[-1].distrusted) == [3]
    assert error_on_target(federation.server.policy()) < 0.1


@pytest.mark.parametrize(
    "envs",
    [
        [partial(Target, slope=it) for it in (0.2, 0.4, 0.5, 0.6, 0.8)],
        [partial(Target, scale=it) for it in (1, 1, 1, 100, 0.01)],
        [partial(gym.make, "Pendulum-v1", g=it) for it in (2, 6, 10, 14, 18)],
    ],
)
def test_agents_that_merely_differ_stay_trusted(envs):
    federation = Federation(envs, **TEN | {"agents": 5, "gamma": 0.9, "steps": 200})
    assert not any(it.distrusted for it in federation.iterate(30))


@pytest.mark.parametrize("weigh", [robust.vector_weights, robust.number_weights])
def test_no_minority_moves_the_weighted_mean_beyond_the_honest_spread(weigh):
    random = np.random.default_rng(0)
    for size in np.geomspace(1e-3, 1e100, 60):
        rows = random.normal(size=(10, 20))
        honest = rows[3:].mean(axis=0)
        rows[:3] = size * random.normal(size=20)
        weights = weigh(rows)
        assert np.linalg.norm(weights @ rows / weights.sum() - honest) < 1.3 * np.sqrt(20)
        assert weights[3:].mean() > 0.5


def test_it_resumes_exactly(train):
    whole, half = (train(robust=True, agents=3, iterations=it) for it in (8, 4))
    fednpg.resume(half.path, iterations=8, progress=False)
    assert outcome(half.path) == outcome(whole.path)


@pytest.mark.slow
def test_a_site_must_consent_to_be_read_and_a_liar_is_named(spawn, tmp_path):
    deployment = Deployment(tmp_path, spawn, "abcd")
    server = deployment.serve(
        "--robust", "--agents=4", "--min-agents=4", "--iterations=20", "--gamma=0"
    )
    sites = [deployment.join(name, "--min-sites=1", "--seed=0") for name in "abc"]
    says(refusing := deployment.join("d"), "--robust, and would read .* --min-sites 1")
    assert refusing.wait(60) == 2
    sites.append(deployment.join("d", "--min-sites=1", "--seed=0", "--env-arg=scale=-1"))
    assert [it.wait(120) for it in (server, *sites)] == [0] * 5
    assert "agent 3 (site 'd'): it is distrusted" in server.log.read_text()


def test_the_manuals_table_says_what_goes_together():
    page = (Path(__file__).parents[2] / "docs/privacy.md").read_text()
    table = page.partition("## What goes together")[2].strip().split("\n\n")[0]
    (_, *columns), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())

    def settings(cell):
        flags = re.findall(r"`--(\w+) ?([^`]*)`", cell)
        return [{name: value or True} for name, value in flags]

    for (row, *cells), at in product(rows, range(len(columns))):
        for one, other in product(settings(row), settings(columns[at])):
            if cells[at] == "yes":
                assert resolve(one | other)
            elif cells[at] != "—":
                with pytest.raises(InputError, match="the nearest that works is"):
                    resolve(one | other)
    assert len(rows) >= 7
