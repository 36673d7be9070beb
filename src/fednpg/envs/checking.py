"""The environment check: what is found out about one before a run starts."""

import pickle
import random
from dataclasses import dataclass

import numpy as np

from fednpg.envs.interface import SEEDS, GlobalState, SeededOnce, first_reset, reseeded, spaces_of
from fednpg.envs.making import time_limit
from fednpg.envs.naming import Env
from fednpg.envs.world import players_of
from fednpg.policy.spaces import Spaces
from fednpg.streams import Stream

UNREPEATABLE = (
    "the environment does not repeat from reset(seed=), so this run cannot be repeated, and a "
    "resume is not exact. If it fixes a seed of its own, all agents see the same episodes"
)
FIXED_SEED = (
    "the environment ignores reset(seed=) and fixes a seed of its own, so all agents and all "
    "evaluations see the same episodes"
)
SEEDED_ONCE = "the environment takes a seed only once, so a resume is not exact"
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class EnvCheck:
    spaces: Spaces
    discount: float  # the γ that suits it
    task: str | None = None  # the id that it is registered under
    fault: str | None = None  # what is wrong with it that we cannot mend
    players: int = 0  # of a PettingZoo world


def checked_env(env: Env, seed: int | None, agent: int) -> tuple[Env, EnvCheck]:
    """Reset with one seed, another, and the first again. It gives the environment to go on with.

    The first seed is the agent's own, because it may be the only one that the environment takes.
    """
    spaces, spec = spaces_of(env), env.unwrapped.spec
    first = int(Stream.EPISODES.generator(seed, agent, 0).integers(SEEDS))
    starts, states = [spaces.flatten(first_reset(env, spaces, first)).tobytes()], [_states(env)]
    for later in (first + 1, first):
        env, observation = reseeded(env, later)
        starts.append(spaces.flatten(observation).tobytes())
        states.append(_states(env))
    # A task may always start alike. It is at fault only if a generator does not follow the seed.
    unmoved = any(one == other for one, other in zip(states[0], states[1], strict=False))
    faults = {
        SEEDED_ONCE: isinstance(env, SeededOnce),
        UNREPEATABLE: starts[0] != starts[2],
        FIXED_SEED: starts[0] == starts[1] and unmoved,
    }
    fault = next((text for text, holds in faults.items() if holds), None)
    spaces, task = spaces_of(env), spec.id if spec else None  # a world's masks show at a reset
    return env, EnvCheck(spaces, discount(time_limit(env)), task, fault, players_of(env))


def _states(env: Env) -> list[bytes]:
    own = [it for it in vars(env.unwrapped).values() if type(it) in _GENERATORS]
    return [pickle.dumps(it) for it in (*vars(GlobalState.now()).values(), *own)]


def discount(time_limit: int | None) -> float:
    """A γ that looks half an episode ahead, after the rule of TD-MPC2 (Hansen et al., 2024).

    Further ahead, the critic of a short episode learns mostly from its own guesses past the limit.
    But below 0.99, a reward at the end of even a short episode would count for too little.
    """
    return min(max(1 - 2 / time_limit, 0.99), 0.995) if time_limit else 0.99
