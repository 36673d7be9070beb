"""The peers in PyTorch, behind VecNormalize: sb3-contrib's TRPO, and Stable-Baselines3's PPO."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

ENVIRONMENTS = 8


def build(env: str, seed: int, *, processes: bool = False, threads: int = 1, **trpo: Any) -> TRPO:
    torch.set_num_threads(threads)
    kind, options = (SubprocVecEnv, {"start_method": "fork"}) if processes else (DummyVecEnv, {})
    vector = make_vec_env(
        lambda: gym.make(env), ENVIRONMENTS, seed=seed, vec_env_cls=kind, vec_env_kwargs=options
    )
    return TRPO("MlpPolicy", VecNormalize(vector), seed=seed, device="cpu", **trpo)


def ppo_controller(factories: Sequence[Callable[[], gym.Env]], steps: int, seed: int) -> Callable:
    """Train PPO at its defaults on all these environments, and give its deterministic controller.

    The environments share the default 2,048 steps of an update.
    """
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    vector = DummyVecEnv(list(map(_bounded, factories)))
    vector = VecNormalize(vector, norm_obs=isinstance(vector.observation_space, gym.spaces.Box))
    quick = {"optimizer_kwargs": {"eps": 1e-5, "fused": True}}  # the same Adam, in fewer calls
    model = PPO(
        "MlpPolicy", vector, n_steps=2048 // len(factories), seed=seed, policy_kwargs=quick
    ).learn(steps)
    return lambda seen: model.predict(vector.normalize_obs(seen), deterministic=True)[0][()]


def _bounded(factory: Callable[[], gym.Env]) -> Callable[[], gym.Env]:
    """PPO refuses an action with no bounds, so such a one gets bounds that it will never meet."""

    def make() -> gym.Env:
        env = gym.Wrapper(factory())
        if isinstance(env.action_space, gym.spaces.Box) and not env.action_space.is_bounded():
            env.action_space = gym.spaces.Box(-1e6, 1e6, env.action_space.shape)
        return env

    return make
