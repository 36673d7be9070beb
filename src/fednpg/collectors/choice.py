"""Which collector an environment gets."""

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.gymnasium_env import GymnasiumCollector, quickened
from fednpg.collectors.vector import VectorCollector
from fednpg.config import Learning
from fednpg.envs.interface import Measured, spaces_of
from fednpg.envs.making import Source, functions_of, longest_episode, time_limit
from fednpg.envs.naming import Env
from fednpg.envs.vectors import Copies, FirstOfVector
from fednpg.errors import InputError


def chosen_collector(
    source: Source,
    env: Env,
    learning: Learning,
    seed: int | None,
    agent: int,
    measured: Measured,
) -> Collector:
    """`env` is one that the source has made. Whoever made it closes it."""
    seed = privacy_of(learning).episode_seed(seed)
    count, spaces, cap, limit = learning.envs, spaces_of(env), time_limit(env), longest_episode(env)
    if (functions := functions_of(env)) is not None:
        from fednpg.collectors.compiled import CompiledCollector  # it loads JAX

        return CompiledCollector(
            functions, spaces, count, cap, limit, seed, agent, measured, learning.history
        )
    if isinstance(inner := env.unwrapped, FirstOfVector):
        if env is not inner:
            raise InputError("a vector takes no --wrapper, and must accept a seed at every reset")
        given = inner.vector.num_envs
        vector = inner.vector if given == count else source.native(count, seed, agent)
        if vector is None or vector.num_envs != count:
            raise InputError(
                f"the factory gives a vector of {given}, but envs is {count}; "
                f"use --envs {given}, or give the factory an argument num_envs"
            )
    elif count == 1:
        return GymnasiumCollector(env, seed, agent, measured)
    elif spaces.masked or (vector := source.native(count, seed, agent)) is None:
        envs = [env, *(source.make(seed, agent, copy) for copy in range(1, count))]
        vector = Copies([quickened(it, measured) for it in envs], spaces, cap, measured)
    return VectorCollector(vector, spaces, limit, seed, agent, measured)
