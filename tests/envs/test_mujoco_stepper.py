import functools
import warnings
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from federations import Federation

from fednpg import AgentError
from fednpg.envs.mujoco_stepper import accelerated

TASKS = ("Swimmer", "HalfCheetah", "Hopper", "Walker2d", "Humanoid")
CASES = [
    *((f"{task}-v{version}", {}) for task in TASKS for version in (4, 5)),
    ("Ant-v5", {}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "healthy_z_range": (0.5, 0.8)}),
    ("Hopper-v4", {"terminate_when_unhealthy": False, "healthy_reward": 2.0}),
    ("Hopper-v5", {"terminate_when_unhealthy": False, "frame_skip": 2, "ctrl_cost_weight": 1}),
    ("Walker2d-v5", {"exclude_current_positions_from_observation": False}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "contact_cost_range": (0, 0.01)}),
]


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_its_steps_equal_gymnasiums(name, arguments):
    stock, other = (gym.make(name, max_episode_steps=120, **arguments) for _ in range(2))
    fast = accelerated(other)
    assert fast is not other
    stock.action_space.seed(0)
    for episode in range(4):
        np.testing.assert_array_equal(fast.reset(seed=episode)[0], stock.reset(seed=episode)[0])
        over = False
        while not over:
            action = stock.action_space.sample()
            expected, found = stock.step(action), fast.step(action)
            np.testing.assert_array_equal(found[0], expected[0])
            assert found[1] == pytest.approx(expected[1], abs=1e-6)
            assert found[2:4] == expected[2:4]
            over = any(expected[2:4])


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", ["Swimmer-v5", "Hopper-v4", "Ant-v5"])
def test_a_compiled_stretch_gives_the_batch_of_single_steps(name):
    def batches(wrapper):
        federation = Federation(lambda: wrapper(gym.make(name, max_episode_steps=40)), agents=1)
        collector, spec = federation.agents[0].collector, federation.spec
        return [
            collector.collect(spec.behaviour(spec.states.initial), 70, iteration)
            for iteration in (1, 2)
        ]

    for fast, stock in zip(batches(lambda env: env), batches(gym.Wrapper), strict=True):
        assert len(fast.returns)
        for field, found in vars(fast).items():
            expected = getattr(stock, field)
            np.testing.assert_allclose(found, expected, atol=1e-4 * ("re" in field))


@pytest.mark.parametrize(
    ("name", "member"),
    [("Hopper-v5", "_get_rew"), ("Ant-v5", "_get_obs"), ("Swimmer-v4", "do_simulation")],
)
def test_a_task_with_a_replaced_method_keeps_its_own_step(name, member, monkeypatch):
    patched, stock = gym.make(name), gym.make(name)
    original = getattr(type(stock.unwrapped), member)
    setattr(patched.unwrapped, member, functools.partial(original, patched.unwrapped))
    assert (accelerated(patched) is patched, accelerated(stock) is stock) == (True, False)
    disguised = functools.wraps(original)(lambda *arguments: original(*arguments))
    monkeypatch.setattr(type(stock.unwrapped), member, disguised)
    assert accelerated(stock) is stock


def test_a_replaced_property_or_a_wrappers_replaced_step_is_respected(monkeypatch):
    outer, hopper = gym.make("Hopper-v5"), gym.make("Hopper-v5")
    outer.step = lambda action: None
    assert accelerated(outer) is outer
    monkeypatch.setattr(type(hopper.unwrapped), "is_healthy", property(lambda _: True))
    assert accelerated(hopper) is hopper


def test_a_wrapped_or_subclassed_task_keeps_its_own_step():
    class Mine(type(gym.make("Hopper-v5").unwrapped)):
        pass

    for env in (gym.wrappers.ClipAction(gym.make("Hopper-v5")), Mine(), gym.make("Reacher-v5")):
        assert accelerated(env) is env


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Humanoid-v5", {"contact_cost_range": (None, 10)}),
        ("Ant-v5", {"contact_force_range": (-np.ones(6), np.ones(6))}),
    ],
)
def test_a_task_whose_arguments_are_not_plain_numbers_keeps_its_own_step(name, arguments):
    env = gym.make(name, **arguments)
    assert accelerated(env) is env


def test_a_task_that_lacks_a_private_field_keeps_its_own_step():
    env = gym.make("Hopper-v5")
    del env.unwrapped._healthy_reward
    assert accelerated(env) is env


def batch_of(make):
    federation = Federation(make, agents=1)
    behaviour = federation.spec.behaviour(federation.spec.states.initial)
    return federation.agents[0].collector.collect(behaviour, 30, 1)


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Humanoid-v5"])
def test_a_simulation_that_diverges_pays_what_it_does_in_gymnasium(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # MuJoCo may write a log
    make = functools.partial(gym.make, name, reset_noise_scale=1e11, forward_reward_weight=0)
    with warnings.catch_warnings(action="ignore"):
        fast, stock = batch_of(make), batch_of(lambda: gym.Wrapper(make()))
    assert np.abs(stock.observations[1]).max() < 1e6 < np.abs(stock.observations[0]).max()
    np.testing.assert_allclose(fast.rewards, stock.rewards, rtol=0, atol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_stack_overflow_in_a_compiled_stretch_is_an_agent_error(train, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stock, file = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text(), tmp_path / "small.xml"
    arguments = {"xml_file": str(file), "terminate_when_unhealthy": False}
    for size in range(1, 100):  # the least memory that it starts with has no room for contacts
        file.write_text(stock.replace("<worldbody>", f'<size memory="{size}K"/><worldbody>'))
        with suppress(ValueError, mujoco.FatalError):
            env = gym.make("Hopper-v5", **arguments)
            env.reset(seed=0)
            break
    assert accelerated(env) is not env
    with suppress(mujoco.FatalError):
        for _ in range(256):
            env.step(env.action_space.sample())
        pytest.skip("this MuJoCo drops the contacts that do not fit, and does not overflow")
    with pytest.raises(AgentError, match="stack overflow"):
        train("Hopper-v5", env_args=arguments, steps=256, iterations=1)
