"""Where an environment's randomness comes from, when that is not the seed that it is given."""

import pickle
import random
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from fednpg.policy.spaces import Spaces

UNREPEATABLE = (
    "the environment does not repeat from reset(seed=), so this run cannot be repeated, and a "
    "resume is not exact. If it fixes a seed of its own, all agents see the same episodes"
)
FIXED_SEED = (
    "the environment ignores reset(seed=) and fixes a seed of its own, so all agents and all "
    "evaluations see the same episodes"
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def seed_globals(seed: int) -> None:
    """Many environments draw from `np.random` or `random`, which a worker's agents share."""
    # Not with the seed itself: an environment that passes it to a generator of the same kind
    # would get the same numbers from both.
    np.random.seed(seed % 2**32 ^ 0x9E3779B9)
    random.seed(seed + 2**64)


@dataclass(frozen=True)
class GlobalState:
    """Each agent keeps its own while the others step."""

    of_numpy: Any
    of_python: Any

    @classmethod
    def now(cls) -> "GlobalState":
        return cls(np.random.get_state(legacy=False), random.getstate())

    def restore(self) -> None:
        np.random.set_state(self.of_numpy)
        random.setstate(self.of_python)


def seeding_fault(env: gym.Env[Any, Any], spaces: Spaces) -> str | None:
    """Reset with one seed, another, and the first again, and say what that shows to be wrong."""
    starts, states = [], []
    for seed in (1, 2, 1):
        seed_globals(seed)
        starts.append(spaces.flatten(env.reset(seed=seed)[0]).tobytes())
        own = [it for it in vars(env.unwrapped).values() if type(it) in _GENERATORS]
        states.append([pickle.dumps(it) for it in (*vars(GlobalState.now()).values(), *own)])
    if starts[0] != starts[2]:
        return UNREPEATABLE
    # A task may always start alike. It is at fault only if a generator does not follow the seed.
    unmoved = any(one == other for one, other in zip(states[0], states[1], strict=False))
    return FIXED_SEED if starts[0] == starts[1] and unmoved else None
