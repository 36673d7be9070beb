"""Which collector an environment gets."""

from collections.abc import Sequence

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.base import Collector
from fednpg.collectors.driver import Driver, DriverCollector
from fednpg.collectors.fallback import NO_SAFEGUARDS, Safeguards
from fednpg.collectors.guarded import GuardedDriver
from fednpg.collectors.python_driver import PythonDriver
from fednpg.combinations import ONE_PLANT
from fednpg.config import SUCCESS, Learning
from fednpg.envs.groups import Copies, EnvGroup, Single
from fednpg.envs.interface import Measured, spaces_of
from fednpg.envs.making import Source, functions_of, longest_episode, overrides_actions, time_limit
from fednpg.envs.naming import Env, Vector
from fednpg.envs.vectors import FirstOfVector, VectorGroup
from fednpg.errors import InputError

REPLAYED_EPISODES = 10  # a vector gets a new seed after so many episodes of the greatest length


def chosen_collector(
    source: Source,
    env: Env,
    learning: Learning,
    seed: int | None,
    agent: int,
    measured: Measured,
    safeguards: Safeguards = NO_SAFEGUARDS,
) -> Collector:
    """Give an agent the fastest collector that its environment and its safeguards allow.

    `env` is one that the source has made, and whoever made it closes it. With `--envs`, the source
    makes the others. `measured` names the entries of `info` to log.
    """
    seed = privacy_of(learning).episode_seed(seed)
    limit = longest_episode(env)
    costs = list(safeguards.limits)
    functions = None if costs else functions_of(env)
    driver: Driver
    if safeguards.fallback:
        if learning.envs > 1:
            raise InputError(ONE_PLANT)
        driver = GuardedDriver(env, measured, safeguards.fallback)
    elif functions is not None and not overrides_actions(functions):
        from fednpg.collectors.compiled import CompiledDriver  # it loads JAX

        driver = CompiledDriver(
            functions, spaces_of(env), learning.envs, time_limit(env), measured, learning.history
        )
    elif learning.envs == 1 and not isinstance(env.unwrapped, FirstOfVector):
        return single_collector(env, seed, agent, measured, costs)
    else:
        group = _own_vector(source, env, learning.envs, seed, agent)
        if group is None:
            others = [source.make(seed, agent, copy) for copy in range(1, learning.envs)]
            group = Copies([env, *others], time_limit(env), measured, needs_every_step=bool(costs))
        driver = PythonDriver(group, measured, REPLAYED_EPISODES * limit, costs)
    return DriverCollector(driver, limit, seed, agent)


def single_collector(
    env: Env,
    seed: int | None,
    agent: int,
    measured: Measured = (SUCCESS,),
    costs: Sequence[str] = (),
) -> Collector:
    """Give a collector for one Gymnasium environment."""
    group = Single(env, measured, needs_every_step=bool(costs))
    driver = PythonDriver(group, measured, costs=costs)
    return DriverCollector(driver, longest_episode(env), seed, agent)


def _own_vector(
    source: Source, env: Env, count: int, seed: int | None, agent: int
) -> EnvGroup | None:
    """Give the user's vector, or else the task's own if it has one."""
    spaces = spaces_of(env)
    if isinstance(env.unwrapped, FirstOfVector):
        return VectorGroup(_users_vector(source, env, count, seed, agent), spaces)
    native = None if spaces.masked else source.make_vector(count, seed, agent)
    return None if native is None else VectorGroup(native, spaces)


def _users_vector(source: Source, env: Env, count: int, seed: int | None, agent: int) -> Vector:
    """Give the vector that the user's factory makes, with `count` environments."""
    if not isinstance(env, FirstOfVector):
        raise InputError("a vector takes no --wrapper, and must accept a seed at every reset")
    given = env.vector.num_envs
    vector = env.vector if given == count else source.make_vector(count, seed, agent)
    if vector is None or vector.num_envs != count:
        raise InputError(
            f"the factory gives a vector of {given}, but envs is {count}; "
            f"use --envs {given}, or give the factory an argument num_envs"
        )
    return vector
