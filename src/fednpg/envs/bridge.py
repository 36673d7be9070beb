"""Environments that run in another Python, for `--env-python`. Each copy has a process of its own.

That process runs `simulator.py`. Here, `Bridge` starts it, and `Bridged` or `BridgedWorld` stands
in for its environment. Both sides are the owner's own processes, so pickles may pass between them.
"""

import inspect
import json
import os
import pickle
import random
import select
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from fednpg.arguments import Arguments, redacted
from fednpg.arrays import Saved
from fednpg.child import Child
from fednpg.envs import simulator
from fednpg.envs.simulator import Foreign
from fednpg.errors import TRACEBACK, AgentError, InputError
from fednpg.importing import check_module, imported
from fednpg.policy.spaces import Sample, Space, Spaces
from fednpg.storage.files import as_path

_START_SECONDS = 60.0  # for imports and the constructor, beyond the timeout
_CLOSE_SECONDS = 4.0
# We wait for this share of the timeout. An engine waits for all of it, but has no stack to show.
_TIMEOUT_SHARE = 0.9

_PROGRAM = f"""
__file__ = {simulator.__file__!r}
exec(compile(open(__file__, "rb").read(), __file__, "exec"))
serve(connection)
"""
# This runs the scripts that `conda activate` runs, and then the interpreter.
_ACTIVATE = """
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script"; done
exec "$0" "$@"
"""
_NO_START_HINT = (
    "; it must be Python 3.8 or later, with NumPy, or a script that ends with "
    'exec python "$@", and not with a command such as conda run, which closes our connection'
)


@dataclass(frozen=True)
class Bridge:
    """A factory of environments, each in a new process of another Python."""

    name: str  # an id or a module:name, which that Python looks up
    python: str  # the interpreter's absolute path
    timeout: float  # seconds for each answer
    pythonpath: str  # the user's own; in a worker, that variable has our libraries too
    folders: tuple[str, ...]  # where the module may be, if it is not installed

    @classmethod
    def of(cls, name: str, python: str, timeout: float) -> "Bridge":
        """Make a bridge to `python`, which is a program or the folder of a virtual environment."""
        path = as_path(python)
        program = shutil.which(path / "bin/python" if path.is_dir() else os.path.expanduser(python))
        if program is None:
            raise InputError(f"env_python, {path.absolute()}, is no program or virtual environment")
        check_module(name)
        return cls(
            name=name,
            # A link is not followed, since a virtual environment's Python is one.
            python=os.path.abspath(program),
            timeout=timeout,
            pythonpath=os.environ.get("PYTHONPATH", ""),
            folders=(os.path.abspath(sys.path[0]), os.getcwd()),
        )

    def __call__(self, /, **arguments: object) -> "Bridged | BridgedWorld":
        """Start a process, and make the environment there with these arguments."""
        process = _SimulatorProcess(self, arguments)
        try:
            process.find()
            description = process.ask("make", arguments, np.random.get_state(), random.getstate())
            if "players" in description:
                return BridgedWorld(process, description)
            return Bridged(process, description)
        except BaseException:
            process.close()
            raise


class Found(NamedTuple):
    """What a bridge's name stands for in the other Python."""

    is_function: bool  # as against a registered id, an environment's class or a world's module
    file: str | None  # that defines the function, if that is outside Python's libraries


@lru_cache
def looked_up(bridge: Bridge) -> Found:
    """Look up a bridge's name in a process of its own, which makes no environment."""
    with closing(_SimulatorProcess(bridge, {})) as process:
        return process.find()


def _launch(bridge: Bridge) -> tuple[list[str], dict[str, str]]:
    """Return the command and the variables that start the interpreter as if it were activated."""
    python = Path(bridge.python)
    variables = {
        "PYTHONPATH": bridge.pythonpath,
        "PYTHONHOME": "",
        "PATH": os.pathsep.join([str(python.parent), os.environ.get("PATH", "")]),
    }
    prefix = python.parents[1]
    if (prefix / "conda-meta").is_dir():
        return ["bash", "-c", _ACTIVATE, bridge.python], variables | _conda_variables(prefix)
    return [bridge.python], variables


def _conda_variables(prefix: Path) -> dict[str, str]:
    """Return the variables that a conda environment's packages and `conda env config vars` set."""
    variables = {"CONDA_PREFIX": str(prefix)}
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        variables |= json.loads(file.read_bytes())
    state = prefix / "conda-meta/state"
    if state.exists():
        variables |= json.loads(state.read_bytes() or "{}").get("env_vars", {})
    return variables


class _SimulatorProcess(Child):
    """The process that runs `simulator.py`. No error of its shows the values of `arguments`."""

    def __init__(self, bridge: Bridge, arguments: Arguments) -> None:
        command, variables = _launch(bridge)
        super().__init__(_PROGRAM, variables, python=command)
        self.bridge = bridge
        self._arguments = arguments
        self._poll = select.poll()
        self._poll.register(self.connection, select.POLLIN)
        self._stream = simulator.stream_of(self.connection)
        # The simulator writes its stack here when it crashes, or when we ask where it hangs.
        self._stack_file = tempfile.TemporaryFile()  # noqa: SIM115
        with suppress(ConnectionError):  # If the process has ended, the first request says why.
            send_handle(self.connection, self._stack_file.fileno(), self.process.pid)

    def find(self) -> Found:
        """Have the simulator look up the bridge's name. Raise `InputError` if it cannot."""
        bridge = self.bridge
        try:
            is_function, file = self.ask("find", bridge.name, bridge.folders)
        except AgentError as error:
            never_started = self.connection.closed and TRACEBACK not in str(error)
            hint = _NO_START_HINT if never_started else ""
            raise InputError(f"{bridge.python} cannot load {bridge.name}: {error}{hint}") from None
        return Found(is_function=is_function, file=file)

    def ask(self, method: str, *arguments: object) -> Foreign:
        """Call a method of `Simulator`. Raise `AgentError` if it raises, crashes or hangs."""
        timeout = self.bridge.timeout
        if method in ("find", "make", "find_controller"):
            timeout += _START_SECONDS
        seconds = _TIMEOUT_SHARE * timeout
        try:
            self._send(method, arguments)
            if not self._poll.poll(1000 * seconds):
                raise self._give_up(method, f"gave no answer within the timeout of {seconds:g} s")
            value, trace = pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._give_up(method, "closed its end of the bridge") from None
        except KeyboardInterrupt:  # This is the user's, or an engine's whose timeout has passed.
            if not self._poll.poll(500):
                whereabouts = self._error(f"the simulator is in {method}()", self._stack())
                print(whereabouts, file=sys.stderr)
            raise
        if trace is not None:
            raise self._error(f"the simulator's {method}() raised {value}", trace)
        return value

    def close(self) -> None:
        """Ask the simulator to close, and then stop its process."""
        if self.connection.closed:
            return
        with suppress(OSError, subprocess.TimeoutExpired):
            self._send("close", ())
            self.process.wait(_CLOSE_SECONDS)  # The simulator may have files to finish.
        self.stop()

    def _send(self, method: str, arguments: tuple[object, ...]) -> None:
        unsent = memoryview(simulator.packed((method, arguments)))
        while unsent:
            written = os.write(self.connection.fileno(), unsent)
            unsent = unsent[written:]

    def _give_up(self, method: str, what_happened: str) -> AgentError:
        """Stop a process that does not answer, and return the error that says so."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
            what_happened = self.fate()  # The process has ended, which says more.
        stack = self._stack()
        self.stop()
        return self._error(f"in {method}(), the simulator {what_happened}", stack)

    def _stack(self) -> str:
        """Return the user's frames in which the simulator is, or crashed, the innermost last."""
        if self.process.poll() is None:
            self.process.send_signal(simulator.DUMP)
            time.sleep(0.3)
        self._stack_file.seek(0)
        lines = self._stack_file.read().decode(errors="replace").splitlines(keepends=True)
        return "".join(filter(_is_users_frame, reversed(lines)))

    def _error(self, cause: str, trace: str) -> AgentError:
        text = cause + TRACEBACK + trace if trace else cause
        return AgentError(redacted(text, self._arguments))


def _is_users_frame(line: str) -> bool:
    """Tell whether a line of a stack is a frame, in neither our file nor one like "<string>"."""
    return line.startswith("  File") and simulator.__file__ not in line and '"<' not in line


class Bridged(gym.Env[Sample, Sample]):
    """A Gymnasium environment whose calls go to another process."""

    last_info_only = True  # whether `info` is wanted only at an episode's end

    def __init__(self, process: _SimulatorProcess, description: Saved) -> None:
        self._process = process
        spaces = Spaces.from_description(description)
        self.observation_space = spaces.observation
        self.action_space = spaces.action
        self.time_limit: int | None = description["time_limit"]
        self.metadata = {"render_fps": description["frame_rate"]}
        self.spec = EnvSpec(description["id"]) if description["id"] else None
        if description["masked"]:
            self.action_masks = partial(process.ask, "action_masks")

    def reset(self, *, seed: int | None = None, options: object = None) -> Foreign:
        return self._process.ask("reset", seed)

    def step(self, action: Sample) -> Foreign:
        return self._process.ask("step", action, self.last_info_only)

    def render(self) -> Foreign:
        return self._process.ask("render")

    def controller(self, name: str) -> object:
        """Load the controller module:name, from our Python or else from the simulator's.

        One that shares the environment's module is always the simulator's.
        """
        if name.rpartition(":")[0] != self._process.bridge.name.rpartition(":")[0]:
            with suppress(InputError):
                return imported(name)
        return BridgedController(self._process, name)

    def close(self) -> None:
        self._process.close()


def with_every_info(env: gym.Env[Sample, Sample]) -> gym.Env[Sample, Sample]:
    """Have an environment in another process send the `info` of every step, and return it."""
    if isinstance(env.unwrapped, Bridged):
        env.unwrapped.last_info_only = False
    return env


class BridgedController:
    """The user's controller, which lives in the process of a `Bridged` environment.

    It takes the arguments that the user's own does, so `Controller` treats it like any other.
    """

    def __init__(self, process: _SimulatorProcess, name: str) -> None:
        self._process = process
        self._name = name
        try:
            parameters = process.ask("find_controller", name)
        except AgentError as error:
            raise InputError(f"cannot load the controller {name}: {error}") from None
        keyword = inspect.Parameter.KEYWORD_ONLY
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(parameter, keyword) for parameter in parameters]
        )

    def __call__(self, observation: Sample, /, **arguments: object) -> Sample:
        return self._process.ask("control", self._name, observation, arguments)

    def reset(self) -> None:
        """Call the controller's own `reset`, if it has one."""
        self._process.ask("reset_controller", self._name)


class BridgedWorld:
    """A PettingZoo parallel environment whose calls go to another process."""

    def __init__(self, process: _SimulatorProcess, description: Saved) -> None:
        self._process = process
        self._spaces = {
            player: Spaces.from_description(spaces)
            for player, spaces in description["players"].items()
        }
        self.metadata = {"render_fps": description["frame_rate"]}
        self.possible_agents = list(self._spaces)
        self.agents: list[str] = []
        if description["in_turns"]:
            self.agent_iter = None  # `World` knows an AECEnv by this attribute, and refuses it.

    def observation_space(self, player: str) -> Space:
        return self._spaces[player].observation

    def action_space(self, player: str) -> Space:
        return self._spaces[player].action

    def reset(self, seed: int | None = None, options: object = None) -> Foreign:
        answer, self.agents = self._process.ask("reset", seed)
        return answer

    def step(self, actions: Sample) -> Foreign:
        answer, self.agents = self._process.ask("step", actions)
        return answer

    def render(self) -> Foreign:
        return self._process.ask("render")

    def close(self) -> None:
        self._process.close()
