"""A faster `step` for Gymnasium's stock MuJoCo locomotion tasks.

The physics is MuJoCo's own call. What Gymnasium then does in many small NumPy calls is one
compiled pass over a table. Observations and episode ends are equal to the bit, and rewards to
float32 rounding. There is no `info`. With an MLP, a stretch of an episode is one compiled call.
"""

import ctypes
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.naming import Env
from fednpg.models.compiling import compiled
from fednpg.models.mlp_kernel import act

_TASKS = {
    f"gymnasium.envs.mujoco.{task}_v{version}": (task, version)
    for task in ("swimmer", "half_cheetah", "hopper", "walker2d", "humanoid", "ant")
    for version in (4, 5)
    if (task, version) != ("ant", 4)
}
_PASSIVE = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_FIELDS = ("qpos", "qvel", "ctrl", "xpos", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
_OBSERVE, _POSITION, _GUARD, _CONTROL, _CONTACT = range(5)
_LIBRARY = ctypes.CDLL(mujoco._functions.__file__)
_PHYSICS = tuple(
    ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)((name, _LIBRARY))
    for name in ("mj_step", "mj_rnePostConstraint")
)


class _Task(NamedTuple):
    model: int  # its address
    data: int
    skip: int
    forces: bool  # whether contact forces are computed
    pace: float  # the reward per unit of distance
    alive: float
    mortal: bool
    last_step_pays: bool
    least_contact: float
    most_contact: float


def accelerated(env: Env) -> Env:
    """`env` with the faster step, if it is a stock task under none but the stock wrappers."""
    _stop_profiling()
    limit, layers = np.inf, [env]
    if type(env) is gym.wrappers.TimeLimit:
        limit, layers = env._max_episode_steps, [env, env.env]
    while type(layers[-1]) in _PASSIVE:
        layers.append(layers[-1].env)  # type: ignore[attr-defined]
    inner = layers[-1]
    task = _TASKS.get(type(inner).__module__)
    if task is None or inner.render_mode is not None or not all(map(_is_stock, layers)):
        return env
    return _Stepper(inner, *task, limit)


def _is_stock(layer: Env) -> bool:
    """Whether none of its methods or properties was replaced, on the instance or on a class."""
    kind = type(layer)
    if any(callable(getattr(kind, name, None)) for name in vars(layer)):
        return False
    members = (it for owner in kind.__mro__ for it in vars(owner).items() if _gyms(owner))
    return all(_gyms(it) for name, it in members if not name.startswith("__") and _is_code(it))


def _is_code(member: Any) -> bool:
    return callable(member) or isinstance(member, property)


def _gyms(member: Any) -> bool:
    """Whether Gymnasium defines it. A wrapper can borrow a function's name, but not its globals."""
    member = getattr(member, "fget", None) or getattr(member, "__func__", member)
    module = member.__module__ if isinstance(member, type) else ""
    return str(getattr(member, "__globals__", {}).get("__name__", module)).startswith("gymnasium.")


def _stop_profiling() -> None:
    """MuJoCo's Python bindings read the clock around every stage of the physics, for a profiler.

    That is up to 40% of a step, and `set_mjcb_time(None)` only puts their own clock back.
    """
    ctypes.c_void_p.in_dll(_LIBRARY, "mjcb_time").value = None


class _Stepper(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, task: str, version: int, limit: float) -> None:
        super().__init__(env)
        self._model, self._data, self._controls = env.model, env.data, env.data.ctrl
        self._memory, at = _memory(env.data)
        self._table = _table(env, task, version, at)
        self._observation = np.zeros(env.observation_space.shape)
        mortal = bool(getattr(env, "_terminate_when_unhealthy", False))
        self._task = _Task(
            env.model._address,
            env.data._address,
            int(env.frame_skip),
            task in ("humanoid", "ant"),
            float(env._forward_reward_weight / env.dt),
            float(getattr(env, "_healthy_reward", 0.0)),
            mortal,
            version == 4 and mortal,
            *map(float, getattr(env, "_contact_cost_range", (0.0, np.inf))),
        )
        self._numbers = tuple(self._task)  # Numba reads a plain tuple much faster
        self._limit, self._position, self._steps = limit, 0.0, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**options)
        self._position, self._steps = _read(self._memory, self._table, self._observation)[0], 0
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._controls[:] = action
        mujoco.mj_step(self._model, self._data, self._task.skip)
        if self._task.forces:
            mujoco.mj_rnePostConstraint(self._model, self._data)
        self._position, reward, fallen = _judge(
            self._numbers, self._memory, self._table, self._observation, self._position
        )
        self._steps += 1
        return self._observation, reward, fallen, self._steps >= self._limit, {}

    def stretch(
        self, start: int, stop: int, rewards: Array, policy: tuple[Any, ...]
    ) -> tuple[int, bool, bool]:
        """Take these steps of a batch, or those that the episode has left.

        `policy` is the arguments of `act`. It gives the last step, and how the episode ended there.
        """
        stop = int(min(stop, start + self._limit - self._steps))
        physics, contacts = _PHYSICS
        state = self._controls, self._memory, self._table, self._position
        last, self._position, fallen = _roll(
            physics, contacts, self._numbers, *state, start, stop, rewards, policy
        )
        self._steps += last + 1 - start
        return last, fallen, self._steps >= self._limit


def _memory(data: Any) -> tuple[Array, dict[str, Array]]:
    """One view over mjData's buffer, and the index in it of each field's entries."""
    fields = {name: getattr(data, name) for name in _FIELDS}
    first = min(fields.values(), key=lambda field: field.ctypes.data)
    at = {
        name: (field.ctypes.data - first.ctypes.data) // 8
        + np.arange(field.size).reshape(field.shape)
        for name, field in fields.items()
    }
    span = max(indices.max() for indices in at.values()) + 1
    return np.lib.stride_tricks.as_strided(first, (span,), (8,), writeable=False), at


def _table(env: Any, task: str, version: int, at: dict[str, Array]) -> Array:
    """Which numbers of mjData make the observation, the position, the health and the costs."""
    rows: list[tuple[Any, ...]] = []

    def add(role: int, where: Any, bounds: Any = (-np.inf, np.inf), weight: Any = 1.0) -> None:
        rows.extend((role, index, *bounds, factor) for index, factor in np.broadcast(where, weight))

    qpos, qvel = at["qpos"], at["qvel"]
    planar = task in ("half_cheetah", "hopper", "walker2d")
    add(_OBSERVE, qpos[(1 if planar else 2) * env._exclude_current_positions_from_observation :])
    add(_OBSERVE, qvel, (-10, 10) if task in ("hopper", "walker2d") else (-np.inf, np.inf))
    add(_CONTROL, at["ctrl"], weight=env._ctrl_cost_weight)
    if planar or task == "swimmer":
        add(_POSITION, qpos[0])
    if task in ("hopper", "walker2d"):
        add(_GUARD, qpos[1], env._healthy_z_range)
        add(_GUARD, qpos[2], env._healthy_angle_range)
    if task == "hopper":
        add(_GUARD, np.r_[qpos[2:], qvel], env._healthy_state_range)
    if task == "humanoid":
        add(_POSITION, at["xipos"][:, 0], weight=env.model.body_mass / env.model.body_mass.sum())
        add(_GUARD, qpos[2], env._healthy_z_range)
        for name, skipped in (("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)):
            if version == 4:
                add(_OBSERVE, at[name])
            elif getattr(env, f"_include_{name}_in_observation"):
                add(_OBSERVE, at[name][skipped:])
        if version == 5:
            add(_CONTACT, at["cfrc_ext"], weight=env._contact_cost_weight)
    if task == "ant":
        add(_POSITION, at["xpos"][env.data.body(env._main_body).id, 0])
        add(_GUARD, qpos[2], np.nextafter(env._healthy_z_range, (-np.inf, np.inf)))
        add(_GUARD, np.r_[qpos, qvel])
        add(_CONTACT, at["cfrc_ext"], env._contact_force_range, env._contact_cost_weight)
        if env._include_cfrc_ext_in_observation:
            add(_OBSERVE, at["cfrc_ext"][1:], env._contact_force_range)
    return np.array(rows, float)


@compiled
def _read(memory: Array, table: Array, observation: Array) -> tuple[float, bool, float, float]:
    position, healthy, control, contact, filled = 0.0, True, 0.0, 0.0, 0
    for row in range(len(table)):
        role, value = table[row, 0], memory[int(table[row, 1])]
        low, high, weight = table[row, 2], table[row, 3], table[row, 4]
        clipped = low if value < low else high if value > high else value
        if role == _OBSERVE:
            observation[filled] = clipped
            filled += 1
        elif role == _POSITION:
            position += weight * value
        elif role == _GUARD:
            healthy &= low < value < high
        elif role == _CONTROL:
            control += weight * value**2
        else:
            contact += weight * clipped**2
    return position, healthy, control, contact


@compiled
def _judge(
    task: Any, memory: Array, table: Array, observation: Array, before: float
) -> tuple[float, float, bool]:
    """After a step: the position, the reward, and whether it has fallen."""
    _, _, _, forces, pace, alive, mortal, last_step_pays, least, most = task
    position, healthy, control, contact = _read(memory, table, observation)
    reward = pace * (position - before) - control
    if healthy or last_step_pays:
        reward += alive
    if forces:
        reward -= min(max(contact, least), most)
    return position, reward, mortal and not healthy


@compiled
def _roll(
    physics: Any,
    contacts: Any,
    task: Any,
    controls: Array,
    memory: Array,
    table: Array,
    position: float,
    start: int,
    stop: int,
    rewards: Array,
    policy: Any,
) -> tuple[int, float, bool]:
    model, data, skip, forces = task[:4]
    observations, actions, fallen = policy[0], policy[-1], False
    for step in range(start, stop):
        act(step, step + 1, *policy)
        for j in range(len(controls)):
            controls[j] = np.float32(actions[step, j])  # the type of the tasks' action spaces
        for _ in range(skip):
            physics(model, data)
        if forces:
            contacts(model, data)
        position, rewards[step], fallen = _judge(
            task, memory, table, observations[step + 1], position
        )
        if fallen:
            return step, position, True
    return stop - 1, position, False
