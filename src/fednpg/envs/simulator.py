"""The program that runs an environment in another Python, for `--env-python`.

This file alone runs in the simulator's interpreter. So it needs only Python 3.8 and NumPy, and it
imports nothing of ours. It answers the requests that `bridge.py` sends from our own process, and it
turns old gym's interface into Gymnasium's.
"""

from __future__ import annotations

import datetime
import faulthandler
import importlib
import importlib.util
import inspect
import io
import operator
import os
import pickle
import random
import signal
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np

DUMP = signal.SIGUSR1  # This signal makes the simulator's process write out its stack.

Foreign = Any  # an object of the simulator's, whose class we cannot know

_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone)
_BUILT_IN: tuple[Foreign, ...] = (float, int, str, bytes, tuple, list)
# A pickle may name only these classes and functions, which both interpreters have.
_CONSTRUCTORS = (np.ndarray, operator.getitem, dict, *_BUILT_IN, *_TIMES)
_SPACES = ("Dict", "Tuple", "Box", "Discrete", "MultiDiscrete", "MultiBinary")
_LIBRARIES = ("gymnasium", "gym")
_APPLIED = "applied_action"  # as in interface.py, which this file cannot import
_ANY_KEYWORD = "**"  # stands for a function's **kwargs among the names of its parameters


class _Pickler(pickle.Pickler):
    """A pickler whose output any Python with any NumPy can read.

    NumPy's own pickles do not cross its major versions, and each side lacks the other's classes.
    So an array goes as its bytes, and any other object as the nearest built-in one.
    """

    def reducer_override(self, value: Foreign) -> Foreign:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OVT":  # Objects, records and NumPy 2's strings go as lists.
                return operator.getitem, ([value.tolist()], 0)
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if type(value) is np.float64:  # Most rewards have this type.
            return float, (float(value),)
        if (callable(value) and value in _CONSTRUCTORS) or type(value) in _TIMES:
            return NotImplemented  # The usual pickle will do.
        if isinstance(value, np.generic) and value.dtype.kind != "V":
            return operator.getitem, (np.asarray(value), ())
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        for kind in _BUILT_IN:
            if isinstance(value, kind):
                return kind, (kind(value),)
        if hasattr(type(value), "__array__"):  # The value is a tensor or a table.
            with suppress(Exception):
                array = np.asarray(value)
                if array.dtype != object:
                    return self.reducer_override(array)
        return str, (f"<{type(value).__name__}>",)


def packed(value: object) -> bytes:
    """Pickle a value so that the other interpreter can read it."""
    buffer = io.BytesIO()
    _Pickler(buffer, 5).dump(value)
    return buffer.getvalue()


def stream_of(connection: Connection) -> io.BufferedRWPair[io.FileIO]:
    """Open a connection as a buffered file.

    Pickles need no framing, so this is quicker than the connection's own `send` and `recv`.
    """
    reader = io.FileIO(connection.fileno(), "r", closefd=False)
    writer = io.FileIO(connection.fileno(), "w", closefd=False)
    return io.BufferedRWPair(reader, writer)


def seed_globals(seed: int) -> None:
    """Seed `np.random` and `random`, which many environments use and a worker's agents share."""
    # Neither gets the seed itself. An environment that passes that to a generator of the same kind
    # would then get the same numbers from both.
    np.random.seed(seed % 2**32 ^ 0x9E3779B9)
    random.seed(seed + 2**64)


class Simulator:
    """One environment, or one PettingZoo parallel environment, which we call a world.

    Each public method answers the request of its name. `find` comes first, and then `make`.
    """

    def find(self, name: str, folders: list[str]) -> tuple[bool, str | None]:
        """Look up an id or a module:name. If the module is not installed, search `folders` too.

        Returns whether the name is a function's, and that function's file if it is outside
        Python's libraries. The caller decides from these whether the name may be called.
        """
        module, _, task = name.rpartition(":")
        self._id: str | None = None
        self._folders = folders
        self._controllers: dict[str, Foreign] = {}
        seed_globals(0)  # What a module draws as it is imported must be the same for all agents.
        found = _imported(module, task, folders) if module else None
        makes_a_world = task == "parallel_env" or hasattr(found, "parallel_env")
        found = getattr(found, "parallel_env", found)

        # As in our own process, a class that is registered under its name keeps its time limit.
        for library in _libraries(load=found is None):
            with suppress(Exception):
                spec = library.spec(_latest_id(library, task))
                if found is None or spec.entry_point in (found, name):
                    self._id = spec.id
                    self._maker = library.make
                    return False, None

        if not callable(found):
            raise LookupError(f"{task!r} is no class, function or registered id there")
        self._maker = found
        is_env_class = isinstance(found, type) and {"step", "reset"} <= set(dir(found))
        if makes_a_world or is_env_class:
            return False, None
        return True, _users_file(found)

    def make(
        self, arguments: dict[str, object], numpy_state: Foreign, python_state: Foreign
    ) -> dict[str, object]:
        """Make the environment, with the global generators in these states, and describe it."""
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        self._env = self._call_maker(arguments)
        self._layers = _layers(self._env)
        with warnings.catch_warnings():  # Gymnasium 0.29 warns of each look through a wrapper.
            warnings.simplefilter("ignore")
            self._is_world = hasattr(self._env, "possible_agents")
            description = self._describe_world() if self._is_world else self._describe_env()
        frame_rate = getattr(self._env, "metadata", {}).get("render_fps", 30)
        return {**description, "frame_rate": frame_rate}

    def _call_maker(self, arguments: dict[str, object]) -> Foreign:
        """Call the class, the function or the library's `make`.

        Old simulators take no `render_mode`, but a `mode` each time that they render.
        """
        positional = [self._id] if self._id else []
        self._render_arguments: dict[str, object] = {}
        try:
            return self._maker(*positional, **arguments)
        except TypeError:
            if "render_mode" not in arguments:
                raise
        self._render_arguments = {"mode": arguments.pop("render_mode")}
        return self._maker(*positional, **arguments)

    def _describe_world(self) -> dict[str, object]:
        world = self._env
        players = {
            player: {
                "observation": _describe_space(world.observation_space(player)),
                "action": _describe_space(world.action_space(player)),
            }
            for player in world.possible_agents
        }
        return {"players": players, "in_turns": hasattr(world, "agent_iter")}

    def _describe_env(self) -> dict[str, object]:
        env = self._env
        if getattr(env, "is_vector_env", False) or _class_names(env) & {"VectorEnv", "VecEnv"}:
            raise TypeError("a vector cannot run under --env-python; give one, and use --envs")
        self._masking_layer: Foreign = next(filter(_has_masks, self._layers), None)
        spec = vars(self._layers[-1]).get("spec")
        limits = [vars(layer).get("_max_episode_steps") for layer in self._layers]
        return {
            "observation": _describe_space(env.observation_space),
            "action": _describe_space(env.action_space),
            "masked": self._masking_layer is not None,
            "id": getattr(spec, "id", self._id),
            "time_limit": min(filter(None, limits), default=None),
        }

    def reset(self, seed: int | None) -> Foreign:
        """Begin an episode, and return (observation, info). A world adds its live players."""
        env = self._env
        arguments = {}
        if seed is not None:
            seed_globals(seed)
            if self._reset_takes_a_seed:
                arguments = {"seed": seed}
            elif callable(getattr(env, "seed", None)):
                env.seed(seed)
        answer = env.reset(**arguments)
        if not _has_info(answer, env):
            answer = answer, {}
        if self._is_world:
            return answer, list(env.agents)
        return answer

    @cached_property
    def _reset_takes_a_seed(self) -> bool:
        """Whether a seed that is given to `reset` reaches the innermost layer, and counts there."""
        parameters = [_parameter_names(layer.reset) for layer in self._layers]
        if not all(names & {"seed", _ANY_KEYWORD} for names in parameters):
            return False
        return "seed" in parameters[-1] or not hasattr(self._layers[-1], "seed")

    def step(self, action: Foreign, last_info_only: bool = False) -> Foreign:
        """Take a step, and return Gymnasium's five values. A world adds its live players.

        With `last_info_only`, `info` has at most the applied action until the episode ends, which
        saves much of the time.
        A malformed answer is passed on as it is, for our own process to name its fault.
        """
        answer = self._env.step(action)
        is_old = isinstance(answer, (tuple, list)) and len(answer) == 4
        if self._is_world:
            if is_old:
                answer = _from_old_world_step(*answer)
            return answer, list(self._env.agents)
        if is_old:
            answer = _from_old_step(*answer)
        if last_info_only and isinstance(answer, tuple) and len(answer) == 5:
            observation, reward, terminated, truncated, info = answer
            if not (terminated or truncated):
                overrides = isinstance(info, Mapping) and _APPLIED in info
                info = {_APPLIED: info[_APPLIED]} if overrides else {}
                return observation, reward, terminated, truncated, info
        return answer

    def find_controller(self, name: str) -> list[str]:
        """Load the controller module:name, and return the names of its parameters."""
        module, _, attribute = name.rpartition(":")
        found = _imported(module, attribute, self._folders)
        controller = found() if isinstance(found, type) else found
        function = getattr(controller, "predict", controller)
        if not callable(function):
            raise LookupError(f"{attribute!r} is no function, and has no method predict")
        self._controllers[name] = controller
        return list(inspect.signature(function).parameters)

    def control(self, name: str, observation: Foreign, arguments: dict[str, object]) -> Foreign:
        """Return what a controller gives for an observation."""
        controller = self._controllers[name]
        function: Foreign = getattr(controller, "predict", controller)
        return function(observation, **arguments)

    def reset_controller(self, name: str) -> None:
        """Tell a controller that an episode begins, if it has a method `reset`."""
        controller = self._controllers[name]
        reset = getattr(getattr(controller, "__self__", controller), "reset", None)
        if callable(reset):
            reset()

    def action_masks(self) -> Foreign:
        """Return the action masks, which the environment has as a method or as a value."""
        masks = self._masking_layer.action_masks
        return masks() if callable(masks) else masks

    def render(self) -> Foreign:
        """Return the environment's picture."""
        return self._env.render(**self._render_arguments)

    def close(self) -> None:
        """Close the environment. This is the last request."""
        self._env.close()


# Finding an environment by its name.


def _imported(module: str, attribute: str, folders: list[str]) -> Foreign:
    """Import a module, and return its attribute, or None if it has none of that name."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        sys.path += folders
    loaded = importlib.import_module(module)
    try:
        return operator.attrgetter(attribute)(loaded)
    except AttributeError:
        return None


def _libraries(load: bool) -> list[Foreign]:
    """Return those of Gymnasium and gym that the simulator has imported.

    If it has imported neither, then `load` imports those that are installed.
    """
    names = [name for name in _LIBRARIES if name in sys.modules]
    if load and not names:
        names = [name for name in _LIBRARIES if importlib.util.find_spec(name)]
    return [importlib.import_module(name) for name in names]


def _latest_id(library: Foreign, task: str) -> str:
    """Add the latest registered version to a task's name, unless the name has a version."""
    registry = library.envs.registry
    ids = registry if isinstance(registry, dict) else registry.env_specs
    versions = []
    for registered in ids:
        name, _, version = registered.rpartition("-v")
        if name == task:
            versions.append(int(version))
    return f"{task}-v{max(versions)}" if versions else task


def _users_file(function: Foreign) -> str | None:
    """Return the file that defines a function, or None if that is in Python's libraries."""
    file: str = getattr(function, "__globals__", {}).get("__file__", "")
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in libraries if folder)
    return None if os.path.realpath(file).startswith(folders) else file


# Looking at an environment, whose library and release are unknown.


def _layers(env: Foreign) -> list[Foreign]:
    """Return the wrappers from the outermost inwards, and last the environment itself."""
    layers = [env]
    while hasattr(type(env), "unwrapped") and env.unwrapped is not env:
        env = vars(env).get("env")
        if env is None:
            break
        layers.append(env)
    return layers


def _has_masks(layer: Foreign) -> bool:
    """Tell whether a layer has `action_masks`, without reading it: a property may need a reset."""
    return "action_masks" in dir(type(layer)) or "action_masks" in vars(layer)


def _parameter_names(function: Callable[..., object]) -> set[str]:
    return {
        _ANY_KEYWORD if parameter.kind is parameter.VAR_KEYWORD else parameter.name
        for parameter in inspect.signature(function).parameters.values()
    }


def _class_names(value: object) -> set[str]:
    """Name a value's class and its bases. We cannot know which library's classes those are."""
    return {base.__name__ for base in type(value).__mro__}


def _describe_space(space: Foreign) -> dict[str, object]:
    """Describe a space in the form that `Spaces.from_description` reads."""
    kind = next((name for name in _SPACES if name in _class_names(space)), None)
    if kind is None:
        raise TypeError(f"the space {space!r:.200} is not supported; use {', '.join(_SPACES)}")
    if kind in ("Dict", "Tuple"):
        parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
        return {"type": kind, "parts": [[key, _describe_space(part)] for key, part in parts]}
    # Before gym 0.10, a space has no dtype.
    dtype = getattr(space, "dtype", float if kind == "Box" else np.int64)
    fields: dict[str, object] = {"type": kind, "dtype": np.dtype(dtype).name}
    if kind == "Box":
        return {**fields, "low": space.low, "high": space.high}
    counts = space.nvec if kind == "MultiDiscrete" else space.n
    start = getattr(space, "start", 0 * np.asarray(counts))  # For a Discrete, this is a scalar.
    return {**fields, "n": counts, "start": start, "shape": list(space.shape)}


# From old gym's answers to Gymnasium's.


def _has_info(answer: Foreign, env: Foreign) -> bool:
    """Tell whether `reset` gave Gymnasium's (observation, info), or old gym's bare observation."""
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], Mapping)):
        return False
    # The observation of a Tuple space that ends in a Dict looks like such a pair too.
    space = env.observation_space
    ends_in_a_dict = "Tuple" in _class_names(space) and "Dict" in _class_names(space.spaces[-1])
    return not (ends_in_a_dict and answer in space)


def _from_old_step(observation: Foreign, reward: Foreign, done: Foreign, info: Foreign) -> Foreign:
    truncated = _is_truncated(info)
    terminated = bool(done) and not truncated
    return observation, reward, terminated, truncated, info


def _from_old_world_step(
    observations: Foreign, rewards: Foreign, dones: Foreign, infos: Foreign
) -> Foreign:
    """Convert a step of PettingZoo before 1.21."""
    truncations = {player: _is_truncated(infos.get(player)) for player in dones}
    terminations = {player: dones[player] and not truncations[player] for player in dones}
    return observations, rewards, terminations, truncations, infos


def _is_truncated(info: object) -> bool:
    return isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))


# The process's main loop.


def serve(connection: Connection) -> None:
    """Answer requests until `close`, or until the connection is lost.

    A request is (a method of `Simulator`, its arguments). An answer is (the value, None), or
    (the error's last line, its traceback).
    """
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A simulator that reads stdin must not hang.
    sys.stdout = sys.stderr
    stack_file = recv_handle(connection)  # The bridge reads this after a crash or a hang.
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(DUMP, stack_file, all_threads=False)

    simulator = Simulator()
    stream = stream_of(connection)
    method = None
    with suppress(EOFError, ConnectionError):
        while method != "close":
            method, arguments = pickle.load(stream)
            try:
                value = getattr(simulator, method)(*arguments)
                answer = packed((value, None))
            except BaseException as error:
                answer = packed((f"{type(error).__name__}: {error}", _users_traceback(error)))
            stream.write(answer)
            stream.flush()


def _users_traceback(error: BaseException) -> str:
    """Format a traceback without the frames of this file, or of Python's import machinery."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and not frame.filename.startswith("<")
    ]
    return "".join(traceback.format_list(frames))
