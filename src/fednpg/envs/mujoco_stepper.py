"""A faster `step` for Gymnasium's stock MuJoCo locomotion tasks.

The physics is MuJoCo's own call. After it, Gymnasium makes the observation, the reward and the
test of health in many small NumPy calls. Here that is one compiled pass over a table, which has a
row for each number of MuJoCo's state that the task uses. Observations and episode ends equal
Gymnasium's to the bit, and rewards to float32 rounding. There is no `info`.

If the policy is an MLP, `stretch` runs it and the physics for many steps in one compiled call.
"""

import ctypes
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import mujoco
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import ArrayLike

from fednpg.arrays import Array
from fednpg.envs.naming import Env, Info, Wrapper
from fednpg.models.kernels import act, compiled

# The tasks and versions that have a stepper, by the module that defines each.
_TASKS = {
    f"gymnasium.envs.mujoco.{task}_v{version}": (task, version)
    for task in ("swimmer", "half_cheetah", "hopper", "walker2d", "humanoid", "ant")
    for version in (4, 5)
    if (task, version) != ("ant", 4)
}
_PASSIVE_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
# The fields of mjData that these tasks read.
_FIELDS = ("qpos", "qvel", "ctrl", "xpos", "xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
_ITEM_BYTES = 8  # Each of those fields holds float64.

# The table's columns. `_INDEX` is where the row's number lies in mjData's buffer.
_ROLE, _INDEX, _LOW, _HIGH, _WEIGHT = range(5)
# The roles that a row's number can have.
_OBSERVATION = 0  # It is clipped to the bounds, and is the observation's next entry.
_POSITION = 1  # It adds to the forward position, by its weight.
_HEALTH = 2  # The robot is healthy only while it is strictly within the bounds.
_CONTROL_COST = 3  # Its square adds to the control cost, by its weight.
_CONTACT_COST = 4  # It is clipped, and its square adds to the contact cost, by its weight.

_UNBOUNDED = (-np.inf, np.inf)

_Range = tuple[float, float] | Array
MujocoEnv: TypeAlias = Any  # one of the stock tasks, whose arguments are private fields


class _Rules(NamedTuple):
    """What a task's reward and termination need beside the table."""

    reward_per_distance: float
    healthy_reward: float
    terminates_when_unhealthy: bool
    always_pays_healthy_reward: bool  # even for the step that ends the episode
    min_contact_cost: float
    max_contact_cost: float


def accelerated(env: Env) -> Env:
    """Give `env` the faster step, if it is a stock task under none but the stock wrappers.

    Any other environment comes back as it is.
    """
    _stop_profiling()
    time_limit = np.inf
    layers = [env]
    if type(env) is gym.wrappers.TimeLimit:
        time_limit = env._max_episode_steps
        layers.append(env.env)
    while type(layers[-1]) in _PASSIVE_WRAPPERS:
        layers.append(layers[-1].env)  # type: ignore[attr-defined]
    inner = layers[-1]
    module = type(inner).__module__
    if module not in _TASKS or inner.render_mode is not None or not all(map(_is_stock, layers)):
        return env
    task, version = _TASKS[module]
    # Gymnasium keeps its own step if a field is missing, or an argument is not plain numbers.
    with suppress(AttributeError, TypeError, ValueError):
        return _Stepper(inner, task, version, time_limit)
    return env


def _is_stock(layer: Env) -> bool:
    """Tell whether none of a layer's methods or properties was replaced, on it or on a class."""
    kind = type(layer)
    if any(callable(getattr(kind, name, None)) for name in vars(layer)):
        return False
    for base in filter(_is_gymnasiums, kind.__mro__):
        for name, member in vars(base).items():
            is_code = callable(member) or isinstance(member, property)
            if is_code and not name.startswith("__") and not _is_gymnasiums(member):
                return False
    return True


def _is_gymnasiums(member: object) -> bool:
    """Tell whether Gymnasium defines a class, a function, a method or a property."""
    member = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if isinstance(member, type):
        module = member.__module__
    else:  # A decorator can borrow a function's `__module__`, but not its globals.
        module = getattr(member, "__globals__", {}).get("__name__", "")
    return str(module).startswith("gymnasium.")


def _stop_profiling() -> None:
    """Stop MuJoCo's Python bindings from reading the clock around every stage of the physics.

    They do that for a profiler. It is up to 40% of a step, and `set_mjcb_time(None)` only puts
    their own clock back.
    """
    library = ctypes.CDLL(mujoco._functions.__file__)
    ctypes.c_void_p.in_dll(library, "mjcb_time").value = None


class _Stepper(Wrapper):
    """A stock task with our `step`. It takes the place of the stock wrappers too."""

    def __init__(self, env: MujocoEnv, task: str, version: int, time_limit: float) -> None:
        super().__init__(env)
        self._model = env.model
        self._data = env.data
        self._controls = env.data.ctrl
        self._frame_skip = int(env.frame_skip)
        self._time_limit = time_limit

        self._memory, indices = _memory(env.data)
        self._table = _table(env, task, version, indices)
        self._rules = tuple(_rules(env, task, version))  # Numba reads a plain tuple much faster.
        self._observation = np.zeros(np.count_nonzero(self._table[:, _ROLE] == _OBSERVATION))
        if self._observation.shape != env.observation_space.shape:
            raise ValueError("the observation is not the stock one")
        self._needs_forces = task in ("humanoid", "ant")
        # MuJoCo resets a simulation that diverges, and its controls with it. Humanoid then costs
        # those controls, but the other tasks cost the action, so we have to put that back.
        self._restores_controls = task != "humanoid"

        self._position = 0.0
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Array, Info]:
        answer = self.env.reset(seed=seed, options=options)
        self._position, _, _, _ = _read(self._memory, self._table, self._observation)
        self._steps = 0
        return answer

    def step(self, action: Array) -> tuple[Array, float, bool, bool, Info]:
        self._controls[:] = action
        self._simulate()
        if self._restores_controls:
            self._controls[:] = action
        self._position, reward, terminated = _finish_step(
            self._rules, self._memory, self._table, self._observation, self._position
        )
        self._steps += 1
        return self._observation, reward, terminated, self._steps >= self._time_limit, {}

    def stretch(
        self, start: int, stop: int, rewards: Array, policy: tuple[object, ...]
    ) -> tuple[int, bool, bool]:
        """Take the steps of a batch from `start` to `stop`, or until the episode ends.

        `policy` is the arguments of the kernel `act` after its first two. Each step's reward goes
        into `rewards`, and the observation that it leads to into the next row of the policy's.

        Returns the last step that was taken, and whether it terminated or truncated the episode.
        """
        steps_left = self._time_limit - self._steps
        stop = int(min(stop, start + steps_left))
        simulate = self._simulate  # This name keeps the bound method alive while its id is in use.
        last, self._position, terminated = _roll_out(
            id(simulate),
            self._rules,
            self._restores_controls,
            self._controls,
            self._memory,
            self._table,
            self._position,
            start,
            stop,
            rewards,
            policy,
        )
        self._steps += last + 1 - start
        return last, terminated, self._steps >= self._time_limit

    def _simulate(self) -> None:
        """Run the physics through MuJoCo's bindings, which raise where its C would exit."""
        mujoco.mj_step(self._model, self._data, self._frame_skip)
        if self._needs_forces:
            mujoco.mj_rnePostConstraint(self._model, self._data)


def _rules(env: MujocoEnv, task: str, version: int) -> _Rules:
    can_fall = task not in ("swimmer", "half_cheetah")
    terminates = can_fall and bool(env._terminate_when_unhealthy)
    if (task, version) == ("humanoid", 5):
        min_contact_cost, max_contact_cost = env._contact_cost_range
    else:
        min_contact_cost, max_contact_cost = 0, np.inf
    return _Rules(
        reward_per_distance=float(env._forward_reward_weight / env.dt),
        healthy_reward=float(env._healthy_reward) if can_fall else 0.0,
        terminates_when_unhealthy=terminates,
        always_pays_healthy_reward=version == 4 and terminates,
        min_contact_cost=float(min_contact_cost),
        max_contact_cost=float(max_contact_cost),
    )


def _memory(data: mujoco.MjData) -> tuple[Array, dict[str, Array]]:
    """Return one flat view of mjData's buffer, and for each field its entries' indices in that."""
    fields = {name: getattr(data, name) for name in _FIELDS}
    first = min(fields.values(), key=lambda field: field.ctypes.data)
    indices = {}
    for name, field in fields.items():
        offset = (field.ctypes.data - first.ctypes.data) // _ITEM_BYTES
        indices[name] = offset + np.arange(field.size).reshape(field.shape)
    length = max(own.max() for own in indices.values()) + 1
    memory = np.lib.stride_tricks.as_strided(first, (length,), (_ITEM_BYTES,), writeable=False)
    return memory, indices


def _table(env: MujocoEnv, task: str, version: int, indices: dict[str, Array]) -> Array:
    """List which numbers of mjData make the observation, the position, the health and the costs."""
    rows: list[tuple[float, ...]] = []

    def add(role: int, where: Array, bounds: _Range = _UNBOUNDED, weight: ArrayLike = 1.0) -> None:
        low, high = map(float, bounds)
        for index, own_weight in np.broadcast(where, weight):
            rows.append((role, index, low, high, float(own_weight)))

    qpos = indices["qpos"]
    qvel = indices["qvel"]
    forces = indices["cfrc_ext"]
    is_planar = task in ("half_cheetah", "hopper", "walker2d")
    is_upright = task in ("hopper", "walker2d")

    horizontal_axes = 1 if is_planar else 2
    unobserved = horizontal_axes * env._exclude_current_positions_from_observation
    add(_OBSERVATION, qpos[unobserved:])
    add(_OBSERVATION, qvel, (-10, 10) if is_upright else _UNBOUNDED)
    add(_CONTROL_COST, indices["ctrl"], weight=env._ctrl_cost_weight)
    if is_planar or task == "swimmer":
        add(_POSITION, qpos[0])
    if is_upright:
        add(_HEALTH, qpos[1], env._healthy_z_range)
        add(_HEALTH, qpos[2], env._healthy_angle_range)

    if task == "hopper":
        add(_HEALTH, np.r_[qpos[2:], qvel], env._healthy_state_range)

    if task == "humanoid":
        masses = env.model.body_mass
        add(_POSITION, indices["xipos"][:, 0], weight=masses / masses.sum())  # the centre of mass
        add(_HEALTH, qpos[2], env._healthy_z_range)
        # Version 5 leaves out the entries of the world's body and of the root joint.
        for name, skipped in (("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)):
            if version == 4:
                add(_OBSERVATION, indices[name])
            elif getattr(env, f"_include_{name}_in_observation"):
                add(_OBSERVATION, indices[name][skipped:])
        if version == 5:
            add(_CONTACT_COST, forces, weight=env._contact_cost_weight)

    if task == "ant":
        main_body = env.data.body(env._main_body).id
        add(_POSITION, indices["xpos"][main_body, 0])
        # Ant's range includes its ends, so it is widened by the least step.
        add(_HEALTH, qpos[2], np.nextafter(env._healthy_z_range, _UNBOUNDED))
        add(_HEALTH, np.r_[qpos, qvel])  # The whole state must be finite.
        add(_CONTACT_COST, forces, env._contact_force_range, env._contact_cost_weight)
        if env._include_cfrc_ext_in_observation:
            add(_OBSERVATION, forces[1:], env._contact_force_range)
    return np.array(rows, float)


@compiled
def _read(memory: Array, table: Array, observation: Array) -> tuple[float, bool, float, float]:
    """Fill `observation`, and return the position, the health, and the two costs."""
    position = 0.0
    healthy = True
    control_cost = 0.0
    contact_cost = 0.0
    filled = 0
    for row in range(len(table)):
        role = table[row, _ROLE]
        value = memory[int(table[row, _INDEX])]
        low, high = table[row, _LOW], table[row, _HIGH]
        weight = table[row, _WEIGHT]
        # These two lines keep a NaN, as np.clip does.
        raised = low if value < low else value
        clipped = high if raised > high else raised
        if role == _OBSERVATION:
            observation[filled] = clipped
            filled += 1
        elif role == _POSITION:
            position += weight * value
        elif role == _HEALTH:
            healthy &= low < value < high
        elif role == _CONTROL_COST:
            control_cost += weight * value**2
        else:
            contact_cost += weight * clipped**2
    return position, healthy, control_cost, contact_cost


@compiled
def _finish_step(
    rules: tuple[float, ...],
    memory: Array,
    table: Array,
    observation: Array,
    last_position: float,
) -> tuple[float, float, bool]:
    """After the physics, fill `observation`, and return the position, reward and termination."""
    (
        reward_per_distance,
        healthy_reward,
        terminates_when_unhealthy,
        always_pays_healthy_reward,
        min_contact_cost,
        max_contact_cost,
    ) = rules
    position, healthy, control_cost, contact_cost = _read(memory, table, observation)
    reward = reward_per_distance * (position - last_position) - control_cost
    if healthy or always_pays_healthy_reward:
        reward += healthy_reward
    reward -= min(max(contact_cost, min_contact_cost), max_contact_cost)
    terminated = bool(terminates_when_unhealthy) and not healthy
    return position, reward, terminated


@intrinsic
def _call(_, address):  # type: ignore[no-untyped-def]
    """Call the Python function with this `id` from compiled code, and pass on what it raises."""

    def build(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
        python = context.get_python_api(builder)
        function = builder.inttoptr(arguments[0], python.pyobj)
        result = python.call_function_objargs(function, [])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            context.call_conv.return_exc(builder)
        python.decref(result)
        return context.get_dummy_value()

    return types.void(address), build


@compiled
def _roll_out(
    simulate: int,
    rules: tuple[float, ...],
    restores_controls: bool,
    controls: Array,
    memory: Array,
    table: Array,
    position: float,
    start: int,
    stop: int,
    rewards: Array,
    policy: Any,
) -> tuple[int, float, bool]:
    """Run the loop of `_Stepper.stretch`. Return the last step, the position and termination."""
    # `act` reads the first of its arrays, and writes the last.
    observations = policy[0]
    actions = policy[-1]
    for step in range(start, stop):
        act(step, step + 1, *policy)
        action = actions[step].astype(np.float32)  # The tasks' action spaces have this type.
        controls[:] = action
        _call(simulate)  # type: ignore[call-arg]
        if restores_controls:
            controls[:] = action
        position, rewards[step], terminated = _finish_step(
            rules, memory, table, observations[step + 1], position
        )
        if terminated:
            return step, position, True
    return stop - 1, position, False
