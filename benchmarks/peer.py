"""The peers in PyTorch: sb3-contrib's TRPO behind VecNormalize, and two kinds of PPO."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import torch
from sb3_contrib import TRPO, MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

ENVIRONMENTS = 8


def build(env: str, seed: int, *, processes: bool = False, threads: int = 1, **trpo: Any) -> TRPO:
    torch.set_num_threads(threads)
    kind, options = (SubprocVecEnv, {"start_method": "fork"}) if processes else (DummyVecEnv, {})
    vector = make_vec_env(
        lambda: gym.make(env), ENVIRONMENTS, seed=seed, vec_env_cls=kind, vec_env_kwargs=options
    )
    return TRPO("MlpPolicy", VecNormalize(vector), seed=seed, device="cpu", **trpo)


class Convolved(BaseFeaturesExtractor):
    """What fednpg's cnn does with a small picture."""

    def __init__(self, space):
        height, width, channels = space.shape
        super().__init__(space, 16 * (height - 2) * (width - 2))
        self.layer = torch.nn.Conv2d(channels, 16, 3)

    def forward(self, pictures):
        return self.layer(pictures.permute(0, 3, 1, 2)).relu().flatten(1)


def ppo_class(make):
    return MaskablePPO if hasattr(make, "action_masks") else PPO


def ppo(make, seed, *, threads=1, **settings):
    torch.set_num_threads(threads)
    vector = make_vec_env(lambda: make(), ENVIRONMENTS, seed=seed)
    pictures = len(vector.observation_space.shape) == 3
    network = {"features_extractor_class": Convolved} if pictures else {}
    kind = ppo_class(make)
    return kind("MlpPolicy", vector, seed=seed, device="cpu", policy_kwargs=network, **settings)


def returns(model: TRPO, env: str, seeds: Sequence[int]) -> list[float]:
    """The return of one episode per seed, with deterministic actions."""
    normaliser, task, totals = model.get_vec_normalize_env(), gym.make(env), []
    for seed in seeds:
        observation, _ = task.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            action, _ = model.predict(normaliser.normalize_obs(observation), deterministic=True)
            observation, reward, terminated, truncated, _ = task.step(action)
            total, over = total + float(reward), terminated or truncated
        totals.append(total)
    return totals


def evaluated(policy, env, episodes):
    """The mean return of one of our policies, by Stable-Baselines3's own evaluation."""
    return float(evaluate_policy(policy, make_vec_env(env, 2, seed=0), episodes)[0])
