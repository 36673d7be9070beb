"""Which collector an environment gets."""

from collections.abc import Sequence

from fednpg.collectors.answers import spaces_of
from fednpg.collectors.base import Collector
from fednpg.collectors.environments import Source, time_limit
from fednpg.collectors.episodes import MAX_EPISODE_STEPS
from fednpg.collectors.functional import functions_of
from fednpg.collectors.gymnasium_env import GymnasiumCollector, quickened
from fednpg.collectors.lanes import Copies, FirstLane
from fednpg.collectors.naming import Env
from fednpg.collectors.vector import VectorCollector
from fednpg.config import MAX_STEPS, Learning
from fednpg.errors import InputError


def chosen_collector(
    source: Source,
    env: Env,
    learning: Learning,
    seed: int | None,
    agent: int,
    measured: Sequence[str | None],
) -> Collector:
    """`env` is one that the source has made. Whoever made it closes it."""
    if learning.epsilon:  # with a seed, a resume or a second attempt would repeat episodes
        seed = None
    lanes, spaces = learning.envs, spaces_of(env)
    limit = min(time_limit(env) or MAX_EPISODE_STEPS, MAX_STEPS)
    if (functions := functions_of(env)) is not None:
        from fednpg.collectors.compiled import CompiledCollector  # it loads JAX

        return CompiledCollector(
            functions, spaces, lanes, time_limit(env), limit, seed, agent, measured
        )
    if isinstance(inner := env.unwrapped, FirstLane):
        if env is not inner:
            raise InputError("a vector takes no --wrapper, and must accept a seed at every reset")
        vector = (
            inner.vector if inner.vector.num_envs == lanes else source.native(lanes, seed, agent)
        )
        if vector is None or vector.num_envs != lanes:
            raise InputError(
                f"the factory gives a vector of {inner.vector.num_envs}, but envs is {lanes}; "
                f"use --envs {inner.vector.num_envs}, or give the factory an argument num_envs"
            )
    elif lanes == 1:
        return GymnasiumCollector(env, seed, agent, measured)
    elif spaces.masked or (vector := source.native(lanes, seed, agent)) is None:
        envs = [env, *(source.make(seed, agent, lane) for lane in range(1, lanes))]
        vector = Copies([quickened(it, measured) for it in envs], spaces, time_limit(env), measured)
    return VectorCollector(vector, spaces, limit, seed, agent, measured)
