"""A run that starts from logs, or from a controller."""

import gymnasium as gym
import numpy as np
import pytest
from checks import weights
from gymnasium.spaces import Box, Dict, Discrete
from in_process import InProcess
from promises.harness import Wire
from toys import error_on_target

import fednpg
from fednpg import InputError
from fednpg.collectors import demos
from fednpg.federation import cloning
from fednpg.policy.spaces import Spaces

OFFSET = 1e5  # of the first feature, so that nothing works without the logs' normaliser


@pytest.fixture(autouse=True)
def _briefly(monkeypatch, request):
    if "train" in request.fixturenames:  # its agents share this process, and so the patch
        monkeypatch.setattr(cloning, "STEPS", 8)
    monkeypatch.setattr(demos, "CONTROLLER_STEPS", 200)


def rule(observation):
    return 0.3 * observation[:1]


def logs(rows=300, slope=0.3, low=-1, high=1, offset=0.0):
    x = np.random.default_rng(rows).uniform(low, high, rows)
    return np.column_stack([x + offset, np.full(rows, 7.0)]), slope * x


def saved(path, arrays):
    np.savez(path, **dict(zip(("observations", "actions"), arrays, strict=False)))
    return path


def start(run):
    return fednpg.load(run.path / "start.safetensors")


def deviation(policy):
    return np.exp(policy.network.log_std(policy.parameters)).item()


@pytest.mark.parametrize("mode", [{}, {"secure": True, "bits": 2}, {"robust": True}], ids=str)
def test_agents_that_each_see_a_part_clone_the_whole_rule_in_raw_units(train, mode):
    parts = [(1000, -1, 0), (40, -1, 1), (300, 0, 1)]
    own = [logs(rows, 0.3, low, high, OFFSET) for rows, low, high in parts]
    run = train(agents=4, demos=[*own, None], env_args={"offset": OFFSET}, iterations=1, **mode)
    assert error_on_target(start(run), 0.3, OFFSET) < 0.03
    assert deviation(run.policy) == pytest.approx(cloning.LEAST_NOISE * 0.3 * 0.6, rel=0.2)


def test_exploration_is_as_wide_as_the_logs_own_noise(train):
    seen, taken = logs(4000)
    taken += np.random.default_rng(1).uniform(-0.2, 0.2, len(taken))
    run = train(demos=(seen, taken), iterations=1)
    assert deviation(run.policy) == pytest.approx(0.2 / np.sqrt(3), rel=0.15)


def test_the_user_may_set_the_floor_of_the_exploration(train):
    assert deviation(train(demos=logs(), log_std=-1, iterations=1).policy) == pytest.approx(
        np.exp(-1)
    )


def test_a_feature_that_was_constant_in_the_logs_does_not_move_the_clone(train):
    policy = start(train(demos=logs(), iterations=1))
    assert policy.predict([0.5, 100.0])[0] == policy.predict([0.5, 7.0])[0]


@pytest.mark.parametrize("algo", ["fednpg-admm", "fedppo"])
def test_the_policy_waits_for_the_critic_and_then_improves_on_the_controller(train, algo):
    seen = []
    run = train(demos=rule, algo=algo, gamma=0, iterations=30, callback=seen.append)
    waited = cloning.CRITIC_ITERATIONS
    assert [it.step_size > 0 for it in seen[: waited + 1]] == [False] * waited + [True]
    assert seen[waited].kl < max(it.kl for it in seen) / 10
    assert error_on_target(run.policy) < error_on_target(start(run)) / 2


def test_no_agent_is_more_than_half_of_a_secure_sum(train):
    own = [logs(5000, 0.6), logs(64, 0.0)]
    run = train(demos=own, steps=(640, 64), secure=True, iterations=1)
    assert error_on_target(start(run), 0.3) < 0.06


def test_a_liars_logs_do_not_spoil_a_robust_clone(train):
    own = [logs(300), logs(301), logs(302), logs(303, slope=-1)]
    assert error_on_target(start(train(agents=4, demos=own, robust=True)), 0.3) < 0.03


def test_a_lost_reply_starts_a_secure_fit_again(train, monkeypatch, caplog):
    Wire(monkeypatch).lose_next_reply(1)
    assert error_on_target(start(train(demos=logs(), secure=True, iterations=1)), 0.3) < 0.03
    assert "cloning failed: agent 1" in caplog.text


class Doors(gym.Env):
    """One of three doors is shut, and there is a dial to set."""

    observation_space = Dict(shut=Discrete(3), x=Box(-1, 1, (1,)))
    action_space = Dict(door=Discrete(3, start=1), dial=Box(10, 20, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shut = self.np_random.integers(3)
        return {"shut": self.shut, "x": self.np_random.uniform(-1, 1, 1)}, {}

    def step(self, action):
        assert action["door"] - 1 != self.shut
        return self.reset()[0], 0.0, True, False, {}

    def action_masks(self):
        return np.arange(3) != self.shut


def doorman(observation, action_masks):
    (x,) = observation["x"]
    return {"door": 1 + np.flatnonzero(action_masks)[int(x > 0)], "dial": [15 + 3 * x]}


def test_nested_discrete_and_masked_actions_are_cloned_and_still_explored(train, monkeypatch):
    monkeypatch.setattr(cloning, "STEPS", 20)
    policy = train(Doors, demos=doorman, hidden=(16,), steps=256, iterations=1).policy
    for shut, x in np.ndindex(3, 2):
        seen, masks = {"shut": shut, "x": [1.4 * x - 0.7]}, np.arange(3) != shut
        action, wanted = policy.predict(seen, action_masks=masks)[0], doorman(seen, masks)
        assert action["door"] == wanted["door"]
        assert action["dial"] == pytest.approx(wanted["dial"], abs=0.6)
    many = {"shut": np.zeros(4000, int), "x": np.random.default_rng(0).uniform(0.3, 1, (4000, 1))}
    drawn, _ = policy.predict(many, deterministic=False, action_masks=[[0, 1, 1]] * 4000)
    assert 0.003 < np.mean(drawn["door"] != 3) < 0.15


def test_a_file_names_the_parts_of_a_nested_space_and_its_masks_are_checked(tmp_path):
    spaces, path = Spaces(Doors.observation_space, Doors.action_space), str(tmp_path / "a.npz")
    arrays = {"observations.shut": [0, 1], "observations.x": [0.5, 0.5]}
    arrays |= {"actions.door": [2, 3], "actions.dial": [10, 20]}
    np.savez(path, **arrays)
    assert demos.opened(path, spaces).choices.tolist() == [[-1, 1], [1, 2]]
    np.savez(path, **arrays, action_masks=[[0, 1, 1], [1, 1, 0]])
    with pytest.raises(InputError, match="row 1 of actions is masked out"):
        demos.opened(path, spaces)


SEEN, TAKEN = logs(10)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ((SEEN,), r"no array 'actions', only \['observations'\]"),
        ((SEEN.T, TAKEN), r"observations has the shape \(2, 10\)"),
        ((SEEN[:0], TAKEN[:0]), "observations is empty"),
        ((SEEN, TAKEN[1:]), "numbers of rows: {'observations': 10, 'actions': 9}"),
        ((SEEN, np.r_[TAKEN[:9], np.nan]), "row 9 of actions holds NaN"),
        ((SEEN, np.r_[1.01, TAKEN[1:]]), "row 0 of actions is out of the bounds"),
        ((SEEN, TAKEN.astype(str)), "not numbers"),
        ((SEEN, TAKEN.astype(object)), "cannot be read.*savez.*pandas"),  # it needs a pickle
    ],
)
def test_bad_logs_are_refused_by_name_before_training(train, tmp_path, arrays, cause):
    with pytest.raises(InputError, match=f"bad.npz.*{cause}"):
        train(demos=saved(tmp_path / "bad.npz", arrays))
    assert not (tmp_path / "run0").exists()


def test_logs_may_pass_a_bound_only_by_rounding_and_optional_arrays_are_checked(tmp_path):
    spaces, path = Spaces(Box(0, np.inf, (2,)), Box(0, 5000, (1,))), str(tmp_path / "a.npz")
    sound = {"observations": [[1, 2], [3, -1e-4]], "actions": [-0.4, 5000.4]}
    np.savez(path, **sound, rewards=[0, 1])
    assert demos.opened(path, spaces).choices.tolist() == [[-1], [1]]
    for change, cause in [
        ({"observations": [[1, -9999], [3, 4]]}, "row 0 of observations .* feature 1 is -9999"),
        ({"episode_starts": [0, 50]}, "not indices"),
        ({"episode_start": [1, 0]}, "name it 'episode_starts'"),
    ]:
        np.savez(path, **sound | change)
        with pytest.raises(InputError, match=f"a.npz.*{cause}"):
            demos.opened(path, spaces)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"demos": "missing.npz"}, "missing.npz cannot be read"),
        ({"demos": "toys:SMALL"}, "names no controller"),
        ({"demos": lambda _: [2.0]}, "<lambda>.*out of the bounds"),
        ({"demos": [rule] * 3}, "3 entries for 2 agents"),
        ({"demos": [rule, None], "secure": True}, "only 1 .* needs 2"),
        ({"demos": [rule, rule, None], "agents": 3, "robust": True}, "only 2 .* needs 3"),
    ],
)
def test_demos_that_cannot_be_used_are_refused(train, tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(**settings)
    assert not (tmp_path / "run0/run.json").exists()


def test_a_resume_reads_no_logs_and_a_stored_config_names_none(train, tmp_path):
    file = saved(tmp_path / "logs.npz", logs())
    whole, early = train(demos=file, iterations=8), train(demos=file, iterations=2)
    file.unlink()
    resumed = fednpg.resume(early.path, iterations=8, progress=False)
    assert weights(resumed.policy) == weights(whole.policy) != weights(early.policy)
    with pytest.raises(InputError, match="no stored run makes fednpg read"):
        train(config=early.path / "config.toml")
    assert not train(config=early.path / "config.toml", demos="none").metrics[0].skipped


def test_a_function_is_never_saved(train, tmp_path):
    run = train(demos=rule, iterations=1)
    (copy := tmp_path / "copy.toml").write_text((run.path / "config.toml").read_text())
    with pytest.raises(InputError, match=r"<rule .* never saved"):
        train(config=copy)


@pytest.mark.slow
def test_the_commands_take_one_entry_for_each_agent(command, tmp_path):
    saved(tmp_path / "logs.npz", logs())
    (tmp_path / "plant_rule.py").write_text("def rule(seen):\n    return 0.3 * seen[:1]\n")
    flags = "--demos=logs.npz", "--demos=plant_rule:rule", "--demos=none", "--agents=3"
    small = "--steps=64", "--hidden=8", "--iterations=1", "--workers=1", "--out=run"
    code, _, said = command("train", "toys:Target-v0", *flags, *small)
    assert code == 0, said
    assert error_on_target(fednpg.load(tmp_path / "run"), 0.3) < 0.03


def test_a_secure_fit_that_loses_an_agent_is_never_repeated_without_it(train, monkeypatch):
    wire, cohorts = Wire(monkeypatch), []
    fit = cloning.server_clone

    def watched(spec, agents, log_std):
        cohorts.append(agents.cohort.members)
        if len(cohorts) == 1:
            wire.lose_next_reply(2)
        elif leaves:
            pytest.fail("the fit was repeated")
        return fit(spec, agents, log_std)

    def present(_):
        return dict.fromkeys(range(2 if cohorts and leaves else 3), 2)

    monkeypatch.setattr(cloning, "server_clone", watched)
    monkeypatch.setattr(InProcess, "with_demos", present)
    settings, leaves = {"agents": 3, "demos": logs(), "secure": True, "timeout": 0.1}, False
    train(iterations=1, **settings)
    assert cohorts == [[0, 1, 2]] * 2
    cohorts, leaves = [], True
    with pytest.raises(fednpg.AgentError, match="agent 2 was lost during the fit"):
        train(**settings)
