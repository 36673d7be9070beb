"""Judging a policy by whole episodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fednpg.errors import AgentError, InputError, describe
from fednpg.experience.environments import Env, Source
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Spaces

MAX_EPISODE_STEPS = 10_000
FIRST_SEED = 10_000


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    capped: int  # the episodes that had not ended at the cap on steps

    @property
    def return_mean(self) -> float:
        return float(np.mean(self.returns))

    def summary(self) -> dict[str, Any]:
        return {
            "episodes": len(self.returns),
            "return_mean": self.return_mean,
            "return_std": float(np.std(self.returns)),
            "return_min": min(self.returns),
            "return_max": max(self.returns),
            "length_mean": float(np.mean(self.lengths)),
            "length_std": float(np.std(self.lengths)),
            "length_min": min(self.lengths),
            "length_max": max(self.lengths),
            "capped": self.capped,
        }


def run_episodes(
    policy: Policy,
    sources: Sequence[Source],
    episodes: int,
    *,
    deterministic: bool = True,
    seed: int = FIRST_SEED,
    max_steps: int = MAX_EPISODE_STEPS,
    watch: Callable[[Env], None] | None = None,
) -> Evaluation:
    """Episode k has the seed `seed + k`, and the agents' environments take turns."""
    policy = replace(policy, random=np.random.default_rng(seed))
    returns, lengths, capped = [], [], 0
    with ExitStack() as stack:
        env = None
        for episode in range(episodes):
            agent = episode % len(sources)
            try:
                if env is None or sources[agent] != sources[agent - 1]:
                    stack.close()
                    env = stack.enter_context(sources[agent].make())
                    spaces = Spaces(env.observation_space, env.action_space)
                    if spaces != policy.spaces:
                        raise InputError(
                            f"the policy has {policy.spaces}, but the environment has {spaces}"
                        )
                observation, _ = env.reset(seed=seed + episode)
                total, length, over = 0.0, 0, False
                while not over and length < max_steps:
                    if watch:
                        watch(env)
                    action, _ = policy.predict(observation, deterministic=deterministic)
                    observation, reward, terminated, truncated, _ = env.step(action)
                    total, length, over = total + float(reward), length + 1, terminated or truncated
                if not np.isfinite(total):
                    raise AgentError("the environment gave a reward with NaN or infinity")
            except Exception as error:
                raise AgentError(
                    f"evaluating in agent {agent}'s environment: {describe(error)}"
                ) from error
            returns.append(total)
            lengths.append(length)
            capped += not over
    return Evaluation(tuple(returns), tuple(lengths), capped)
