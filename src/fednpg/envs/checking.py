"""The environment check: what is found out about an environment before a run starts."""

import pickle
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fednpg.envs.interface import SEEDS, GlobalState, SeededOnce, first_reset, reseeded, spaces_of
from fednpg.envs.making import time_limit
from fednpg.envs.naming import Env
from fednpg.envs.world import players_of
from fednpg.policy.spaces import MASK, Sample, Spaces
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
UNUSED_MASK = (
    f"the environment gives info[{MASK!r}], which is ignored, so illegal actions may be taken. To "
    "have it used, give the environment or a wrapper a method action_masks() that returns it"
)

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


@dataclass(frozen=True)
class EnvCheck:
    """What the check has found out about one agent's environment."""

    spaces: Spaces
    discount: float  # the γ that suits it
    task: str | None = None  # the id that it is registered under
    fault: str | None = None  # what is wrong with it that we cannot mend, as a warning
    players: int = 0  # how many it has, if it is a PettingZoo world


class _Start(NamedTuple):
    """What a reset has led to, as bytes that can be compared."""

    observation: bytes
    generators: list[bytes]  # the states of the global generators and of the environment's own

    @classmethod
    def of(cls, env: Env, spaces: Spaces, observation: Sample) -> "_Start":
        shared = GlobalState.now()
        own = [value for value in vars(env.unwrapped).values() if type(value) in _GENERATORS]
        return cls(
            observation=spaces.flatten(observation).tobytes(),
            generators=[pickle.dumps(one) for one in (shared.of_numpy, shared.of_python, *own)],
        )


def checked_env(env: Env, seed: int | None, agent: int) -> tuple[Env, EnvCheck]:
    """Check an agent's new environment. Return the environment to go on with, and the findings.

    The check resets with one seed, then with another, and then with the first again. The first is
    the agent's own, because it may be the only one that the environment takes.
    """
    spaces = spaces_of(env)
    spec = env.unwrapped.spec
    own_seed = int(Stream.EPISODES.generator(seed, agent, 0).integers(SEEDS))

    observation, info = first_reset(env, spaces, own_seed)
    first = _Start.of(env, spaces, observation)
    env, observation = reseeded(env, own_seed + 1)
    other = _Start.of(env, spaces, observation)
    env, observation = reseeded(env, own_seed)
    repeated = _Start.of(env, spaces, observation)

    faults = [_seeding_fault(env, first, other, repeated), _mask_fault(spaces, info)]
    check = EnvCheck(
        spaces=spaces_of(env),  # These are read again, since a world's masks show only at a reset.
        discount=discount(time_limit(env)),
        task=spec.id if spec else None,
        fault=". Also, ".join(filter(None, faults)) or None,
        players=players_of(env),
    )
    return env, check


def _seeding_fault(env: Env, first: _Start, other: _Start, repeated: _Start) -> str | None:
    if isinstance(env, SeededOnce):
        return SEEDED_ONCE
    if repeated.observation != first.observation:
        return UNREPEATABLE
    # A task may always start alike. It is at fault only if a generator does not follow the seed.
    states = zip(first.generators, other.generators, strict=False)
    ignores_the_seed = any(before == after for before, after in states)
    if other.observation == first.observation and ignores_the_seed:
        return FIXED_SEED
    return None


def _mask_fault(spaces: Spaces, info: object) -> str | None:
    """Name a mask that only `info` holds, as Taxi's does. Only a world's is read from there."""
    has_a_mask = isinstance(info, Mapping) and MASK in info
    if has_a_mask and spaces.action_map.groups and not spaces.masked:
        return UNUSED_MASK
    return None


def discount(time_limit: int | None) -> float:
    """Return a γ that looks half an episode ahead, by the rule of TD-MPC2 (Hansen et al., 2024).

    Further ahead, the critic of a short episode learns mostly from its own guesses past the limit.
    But below 0.99, a reward at the end of even a short episode would count for too little.
    """
    if not time_limit:
        return 0.99
    return min(max(1 - 2 / time_limit, 0.99), 0.995)
