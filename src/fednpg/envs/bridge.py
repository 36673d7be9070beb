"""`--env-python`: an environment that runs in another interpreter, one process for each copy.

`simulator.py` is the far side. Both are the owner's own processes, so pickles may pass.
"""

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

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from fednpg.arguments import Arguments, redacted
from fednpg.arrays import Saved
from fednpg.child import Child
from fednpg.envs import simulator
from fednpg.envs.simulator import Foreign
from fednpg.errors import TRACEBACK, AgentError, InputError
from fednpg.importing import check_module
from fednpg.policy.spaces import Sample, Space, Spaces
from fednpg.storage.files import as_path

_START_SECONDS = 60.0  # for imports and the constructor, beyond the timeout
_CLOSE_SECONDS = 4.0
_EARLY = 0.9  # of the timeout. An engine waits for all of it, and knows of no traceback.
_PROGRAM = f"""
__file__ = {simulator.__file__!r}
exec(compile(open(__file__, "rb").read(), __file__, "exec"))
serve(connection)
"""
# What `conda activate` runs, and then the interpreter.
_ACTIVATE = """
for script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -f "$script" ] && . "$script"; done
exec "$0" "$@"
"""
_NO_START = (
    "; it must be Python 3.8 or later, with NumPy, or a script that ends with "
    'exec python "$@", and not with a command such as conda run, which closes our connection'
)


@dataclass(frozen=True)
class Bridge:
    """A factory of environments, each in a new process of that Python."""

    name: str
    python: str
    timeout: float
    pythonpath: str  # the user's. In a worker, that variable has our own libraries too.
    folders: tuple[str, ...]  # where else the module may be

    @classmethod
    def of(cls, name: str, python: str, timeout: float) -> "Bridge":
        path = as_path(python)
        found = shutil.which(path / "bin/python" if path.is_dir() else os.path.expanduser(python))
        if found is None:
            raise InputError(f"env_python, {path.absolute()}, is no program or virtual environment")
        check_module(name)
        folders = os.path.abspath(sys.path[0]), os.getcwd()
        # A link is not followed, since a virtual environment's Python is one.
        return cls(name, os.path.abspath(found), timeout, os.environ.get("PYTHONPATH", ""), folders)

    def __call__(self, /, **arguments: object) -> "Bridged | BridgedWorld":
        far = _Far(self, arguments)
        try:
            far.find()
            made = far.ask("make", arguments, (np.random.get_state(), random.getstate()))
            return (BridgedWorld if "players" in made else Bridged)(far, made)
        except BaseException:
            far.close()
            raise


@lru_cache
def looked_up(bridge: Bridge) -> tuple[bool, str | None]:
    """As `Simulator.find` gives it."""
    with closing(_Far(bridge, {})) as far:
        return far.find()


def _conda_variables(prefix: Path) -> dict[str, str]:
    """Those that its packages set, and then those of `conda env config vars`."""
    variables = {"CONDA_PREFIX": str(prefix)}
    for file in sorted(prefix.glob("etc/conda/env_vars.d/*")):
        variables |= json.loads(file.read_bytes())
    for file in prefix.glob("conda-meta/state"):
        variables |= json.loads(file.read_bytes() or "{}").get("env_vars", {})
    return variables


class _Far(Child):
    def __init__(self, bridge: Bridge, arguments: Arguments) -> None:
        path = os.pathsep.join([str(Path(bridge.python).parent), os.environ.get("PATH", "")])
        variables = {"PYTHONPATH": bridge.pythonpath, "PYTHONHOME": "", "PATH": path}
        command, prefix = [bridge.python], Path(bridge.python).parents[1]
        if (prefix / "conda-meta").is_dir():
            command = ["bash", "-c", _ACTIVATE, bridge.python]
            variables |= _conda_variables(prefix)
        super().__init__(_PROGRAM, variables, python=command)
        self._bridge, self._arguments, self._poll = bridge, arguments, select.poll()
        self._poll.register(self.connection, select.POLLIN)
        self._stream = simulator.opened(self.connection)
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115  # of a crash or a hang
        with suppress(ConnectionError):  # the first request then says why
            send_handle(self.connection, self._stacks.fileno(), self.process.pid)

    def find(self) -> tuple[bool, str | None]:
        name, python = self._bridge.name, self._bridge.python
        try:
            is_function, file = self.ask("find", name, self._bridge.folders)
        except AgentError as error:
            hint = _NO_START * (TRACEBACK not in str(error))
            hint *= self.connection.closed
            raise InputError(f"{python} cannot load {name}: {error}{hint}") from None
        return is_function, file

    def ask(self, method: str, *arguments: object) -> Foreign:
        seconds = _EARLY * (self._bridge.timeout + _START_SECONDS * (method in ("find", "make")))
        try:
            self._send(method, arguments)
            if not self._poll.poll(1000 * seconds):
                raise self._lost(method, f"gave no answer within the timeout of {seconds:g} s")
            value, trace = pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._lost(method, "closed its end of the bridge") from None
        except KeyboardInterrupt:  # the user's, or that of an engine whose own timeout has passed
            if not self._poll.poll(500):
                print(
                    self._error(f"the simulator is in {method}()", self._stack()), file=sys.stderr
                )
            raise
        if trace is None:
            return value
        raise self._error(f"the simulator's {method}() raised {value}", trace)

    def _send(self, method: str, arguments: tuple[object, ...]) -> None:
        request = memoryview(simulator.packed((method, arguments)))
        while request:
            request = request[os.write(self.connection.fileno(), request) :]

    def _lost(self, method: str, how: str) -> AgentError:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
            how = self.fate()
        stack = self._stack()
        self.stop()
        return self._error(f"in {method}(), the simulator {how}", stack)

    def _stack(self) -> str:
        """Where it is, or where it crashed."""
        if self.process.poll() is None:
            self.process.send_signal(simulator.DUMP)
            time.sleep(0.3)
        self._stacks.seek(0)
        lines = reversed(self._stacks.read().decode(errors="replace").splitlines(keepends=True))
        ours = simulator.__file__, '"<'
        return "".join(
            it for it in lines if it.startswith("  File") and not any(map(it.count, ours))
        )

    def _error(self, cause: str, trace: str) -> AgentError:
        return AgentError(redacted(cause + (trace and TRACEBACK + trace), self._arguments))

    def close(self) -> None:
        if not self.connection.closed:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._send("close", ())
                self.process.wait(_CLOSE_SECONDS)  # so that it can finish its own files
            self.stop()


class Bridged(gym.Env[Sample, Sample]):
    brief = True  # whether `info` is wanted only at an episode's end

    def __init__(self, far: _Far, made: Saved) -> None:
        spaces, self._far = Spaces.from_description(made), far
        self.observation_space, self.action_space = spaces.observation, spaces.action
        self.time_limit: int | None = made["limit"]
        self.metadata = {"render_fps": made["rate"]}
        self.spec = EnvSpec(made["id"]) if made["id"] else None
        if made["masked"]:
            self.action_masks = partial(far.ask, "action_masks")

    def reset(self, *, seed: int | None = None, options: object = None) -> Foreign:
        return self._far.ask("reset", seed)

    def step(self, action: Sample) -> Foreign:
        return self._far.ask("step", action, self.brief)

    def render(self) -> Foreign:
        return self._far.ask("render")

    def close(self) -> None:
        self._far.close()


class BridgedWorld:
    """A PettingZoo parallel environment."""

    def __init__(self, far: _Far, made: Saved) -> None:
        self._far, self.close = far, far.close
        self.metadata = {"render_fps": made["rate"]}
        self._spaces = {
            player: Spaces.from_description({"observation": seen, "action": done})
            for player, (seen, done) in made["players"].items()
        }
        self.possible_agents, self.agents = list(self._spaces), list[str]()
        if made["turns"]:
            self.agent_iter = None  # by which an AECEnv is known, and refused

    def observation_space(self, player: str) -> Space:
        return self._spaces[player].observation

    def action_space(self, player: str) -> Space:
        return self._spaces[player].action

    def reset(self, seed: int | None = None, options: object = None) -> Foreign:
        first, self.agents = self._far.ask("reset", seed)
        return first

    def step(self, actions: Sample) -> Foreign:
        answer, self.agents = self._far.ask("step", actions)
        return answer

    def render(self) -> Foreign:
        return self._far.ask("render")
