"""The far side of `--env-python`: this file alone runs in the simulator's interpreter.

So it needs only Python 3.8 and NumPy, and it imports nothing of ours. It turns old gym's interface
into Gymnasium's. `bridge.py` is the near side.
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
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np

DUMP = signal.SIGUSR1  # makes it write where it is

Foreign = Any  # an object of the simulator's
_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone)
_BUILT_IN: tuple[Foreign, ...] = (float, int, str, bytes, tuple, list)
_BUILDERS = (np.ndarray, operator.getitem, dict, *_BUILT_IN, *_TIMES)
_SPACES = ("Dict", "Tuple", "Box", "Discrete", "MultiDiscrete", "MultiBinary")


class _Pickler(pickle.Pickler):
    """NumPy's own pickles do not cross its major versions, and each side lacks the other's classes.

    So an array goes as its bytes, and any other object as the nearest built-in one.
    """

    def reducer_override(self, value: Foreign) -> Foreign:
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OVT":
                return operator.getitem, ([value.tolist()], 0)
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if type(value) is np.float64:  # as most rewards are
            return float, (float(value),)
        if (callable(value) and value in _BUILDERS) or type(value) in _TIMES:
            return NotImplemented
        if isinstance(value, np.generic) and value.dtype.kind != "V":
            return operator.getitem, (np.asarray(value), ())
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        for kind in _BUILT_IN:
            if isinstance(value, kind):
                return kind, (kind(value),)
        with suppress(Exception):  # a tensor, or a table
            if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype != object:
                return self.reducer_override(array)
        return str, (f"<{type(value).__name__}>",)


def packed(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), 5).dump(value)
    return buffer.getvalue()


def opened(connection: Connection) -> io.BufferedRWPair[io.FileIO]:
    """Pickles need no framing, and this is quicker than the connection's own."""
    reader, writer = (io.FileIO(connection.fileno(), mode, closefd=False) for mode in "rw")
    return io.BufferedRWPair(reader, writer)


def seed_globals(seed: int) -> None:
    """Many environments draw from `np.random` or `random`, which a worker's agents share."""
    # Not with the seed itself: an environment that passes it to a generator of the same kind
    # would get the same numbers from both.
    np.random.seed(seed % 2**32 ^ 0x9E3779B9)
    random.seed(seed + 2**64)


class Simulator:
    """Each public method is a request. A world is a PettingZoo parallel environment."""

    def find(self, name: str, folders: list[str]) -> tuple[bool, str | None]:
        """Whether the name is a function's, and its file if that is outside the libraries."""
        module, _, task = name.rpartition(":")
        found, self._id = None, None
        seed_globals(0)  # what a module draws as it is imported must be the same for all agents
        if module:
            if importlib.util.find_spec(module.partition(".")[0]) is None:
                sys.path += folders
            loaded = importlib.import_module(module)
            with suppress(AttributeError):
                found = operator.attrgetter(task)(loaded)
        of_a_world = task == "parallel_env" or hasattr(found, "parallel_env")
        found = getattr(found, "parallel_env", found)
        # As in our own process, a class that is registered under its name keeps its time limit.
        for library in _libraries(load=found is None):
            with suppress(Exception):
                spec = library.spec(_latest(library, task))
                if found is None or spec.entry_point in (found, name):
                    self._id, self._maker = spec.id, library.make
                    return False, None
        if not callable(found):
            raise LookupError(f"{task!r} is no class, function or registered id there")
        self._maker = found
        if of_a_world or (isinstance(found, type) and {"step", "reset"} <= {*dir(found)}):
            return False, None
        file = getattr(found, "__globals__", {}).get("__file__", "")
        libraries = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE
        inside = tuple(os.path.join(os.path.realpath(it), "") for it in libraries if it)
        return True, None if os.path.realpath(file).startswith(inside) else file

    def make(self, arguments: dict[str, object], states: Foreign) -> dict[str, object]:
        np.random.set_state(states[0])
        random.setstate(states[1])
        env = self._env = self._made(arguments)
        rate = getattr(env, "metadata", {}).get("render_fps", 30)
        self._layers = layers = [env]
        while hasattr(type(layers[-1]), "unwrapped") and layers[-1].unwrapped is not layers[-1]:
            if (inner := vars(layers[-1]).get("env")) is None:
                break
            layers.append(inner)
        self._world = hasattr(env, "possible_agents")
        if self._world:
            spaces = {
                it: [_described(env.observation_space(it)), _described(env.action_space(it))]
                for it in env.possible_agents
            }
            return {"players": spaces, "turns": hasattr(env, "agent_iter"), "rate": rate}
        if getattr(env, "is_vector_env", False) or _kinds(env) & {"VectorEnv", "VecEnv"}:
            raise TypeError("a vector cannot run under --env-python; give one, and use --envs")
        masking = (it for it in layers if "action_masks" in {*dir(type(it)), *vars(it)})
        self._masking = next(masking, None)
        spec = vars(layers[-1]).get("spec")
        limits = [vars(it).get("_max_episode_steps") for it in layers]
        return {
            "observation": _described(env.observation_space),
            "action": _described(env.action_space),
            "masked": self._masking is not None,
            "id": getattr(spec, "id", self._id),
            "limit": min(filter(None, limits), default=None),
            "rate": rate,
        }

    def _made(self, arguments: dict[str, object]) -> Foreign:
        """Old simulators take no `render_mode`, but a `mode` each time that they render."""
        named = [self._id] if self._id else []
        self._rendering: dict[str, object] = {}
        try:
            return self._maker(*named, **arguments)
        except TypeError:
            if "render_mode" not in arguments:
                raise
        self._rendering = {"mode": arguments.pop("render_mode")}
        return self._maker(*named, **arguments)

    def reset(self, seed: int | None) -> Foreign:
        env, given = self._env, {}
        if seed is not None:
            seed_globals(seed)
            if self._reset_takes_a_seed:
                given = {"seed": seed}
            elif callable(getattr(env, "seed", None)):
                env.seed(seed)
        first = env.reset(**given)
        pair = isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)
        if not pair or (_ends_in_a_dict(env.observation_space) and first in env.observation_space):
            first = first, {}
        return (first, list(env.agents)) if self._world else first

    @cached_property
    def _reset_takes_a_seed(self) -> bool:
        takes = [_arguments(it.reset) for it in self._layers]
        passed_on = all(it & {"seed", "**"} for it in takes)
        return passed_on and ("seed" in takes[-1] or not hasattr(self._layers[-1], "seed"))

    def step(self, action: Foreign, brief: bool = False) -> Foreign:
        """If it is `brief`, only an episode's last `info` is sent, which saves much of the time."""
        answer = self._env.step(action)
        if self._world:
            if isinstance(answer, (tuple, list)) and len(answer) == 4:  # PettingZoo before 1.21
                observations, rewards, done, infos = answer
                truncations = {name: _is_truncated(infos.get(name)) for name in done}
                terminations = {name: done[name] and not truncations[name] for name in done}
                answer = observations, rewards, terminations, truncations, infos
            return answer, list(self._env.agents)
        if isinstance(answer, (tuple, list)) and len(answer) == 4:
            observation, reward, done, info = answer
            truncated = _is_truncated(info)
            answer = observation, reward, bool(done) and not truncated, truncated, info
        if brief and isinstance(answer, tuple) and len(answer) == 5 and not any(answer[2:4]):
            return (*answer[:4], {})
        return answer

    def action_masks(self) -> Foreign:
        masks = self._masking.action_masks  # type: ignore[union-attr]
        return masks() if callable(masks) else masks

    def render(self) -> Foreign:
        return self._env.render(**self._rendering)

    def close(self) -> None:
        self._env.close()


def _is_truncated(info: object) -> bool:
    return isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))


def _libraries(load: bool) -> list[Foreign]:
    """Those that the simulator has imported, or else those that are installed."""
    names = [it for it in ("gymnasium", "gym") if it in sys.modules]
    if load and not names:
        names = [it for it in ("gymnasium", "gym") if importlib.util.find_spec(it)]
    return list(map(importlib.import_module, names))


def _latest(library: Foreign, task: str) -> str:
    registry = library.envs.registry
    ids = (
        it.rpartition("-v")
        for it in (registry if isinstance(registry, dict) else registry.env_specs)
    )
    versions = [int(version) for name, _, version in ids if name == task]
    return f"{task}-v{max(versions)}" if versions else task


def _arguments(function: Callable[..., object]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {"**" if it.kind is it.VAR_KEYWORD else it.name for it in parameters}


def _kinds(value: object) -> set[str]:
    """We cannot know which library's classes these are."""
    return {it.__name__ for it in type(value).__mro__}


def _ends_in_a_dict(space: Foreign) -> bool:
    """Then old gym's observation looks like Gymnasium's pair."""
    return "Tuple" in _kinds(space) and "Dict" in _kinds(space.spaces[-1])


def _described(space: Foreign) -> dict[str, object]:
    """As `Spaces.from_description` reads it."""
    kind = next((it for it in _SPACES if it in _kinds(space)), None)
    if kind is None:
        raise TypeError(f"the space {space!r:.200} is not supported; use {', '.join(_SPACES)}")
    if kind in ("Dict", "Tuple"):
        parts = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
        return {"type": kind, "parts": [[key, _described(it)] for key, it in parts]}
    # Before gym 0.10, a space has no dtype.
    dtype = getattr(space, "dtype", float if kind == "Box" else np.int64)
    fields: dict[str, object] = {"type": kind, "dtype": np.dtype(dtype).name}
    if kind == "Box":
        return {**fields, "low": space.low, "high": space.high}
    counts = space.nvec if kind == "MultiDiscrete" else space.n
    start = getattr(space, "start", 0 * np.asarray(counts))
    return {**fields, "n": counts, "start": start, "shape": list(space.shape)}


def serve(connection: Connection) -> None:
    """An answer is (value, None), or (the error's last line, its traceback)."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout, simulator, stacks, method = sys.stderr, Simulator(), recv_handle(connection), None
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(DUMP, stacks, all_threads=False)
    stream = opened(connection)
    with suppress(EOFError, ConnectionError):
        while method != "close":
            method, arguments = pickle.load(stream)
            try:
                answer = packed((getattr(simulator, method)(*arguments), None))
            except BaseException as error:
                frames = traceback.extract_tb(error.__traceback__)
                own = [it for it in frames if it.filename != __file__ and it.filename[0] != "<"]
                trace = "".join(traceback.format_list(own))
                answer = packed((f"{type(error).__name__}: {error}", trace))
            stream.write(answer)
            stream.flush()
