"""The peer in PyTorch: sb3-contrib's TRPO behind VecNormalize."""

from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import TRPO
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
