"""Simulators for `--env-python`. They need only NumPy, and have old gym's interface."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
from collections import OrderedDict

import numpy as np


class Box:
    def __init__(self, size):
        self.low, self.high, self.dtype = -np.ones(size), np.ones(size), np.float64


class Discrete:
    n, dtype, shape = 3, np.int64, ()


class Old:
    """It pays 1 a step, and says at its fourth that time is up."""

    observation_space, action_space = Box(2), Box(1)

    def __init__(self, fault=None, password=None, pids=None):
        self.fault, self.password, self.random = fault, password, np.random.RandomState()
        if pids:  # as one that starts a program of its own
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            with open(pids, "a") as file:
                print(os.getpid(), helper.pid, file=file)

    def seed(self, seed):
        self.random.seed(seed)

    def reset(self):
        self.clock = 0
        return self.random.uniform(-1, 1, 2)

    def step(self, action):
        self.clock += 1
        if self.fault:
            getattr(self, self.fault)()
        info = OrderedDict({"TimeLimit.truncated": self.clock == 4, "cost": np.float32(2)})
        info["me"], info["again"] = self, info
        return self.random.uniform(-1, 1, 2), np.float64(1), self.clock == 4, info

    def close(self):
        pass

    def chatter(self):
        print("\x80 from Python")
        os.write(1, b"\x80 from C\n")
        assert sys.stdin.read() == ""

    def refuse(self):
        raise PermissionError(f"{self.password} is wrong")

    def crash(self):
        ctypes.string_at(0)

    def dawdle(self):
        time.sleep(600 if self.clock == 4 else 1)

    def hang(self):
        time.sleep(600)


class Masked(Old):
    action_space = Discrete()

    def action_masks(self):
        return np.arange(3) == self.clock % 3

    def step(self, action):
        assert action == self.clock % 3
        return super().step(action)


def make(**arguments):
    return Old(**arguments)


class Ancient(Old):
    """Its spaces have no dtype, as in gym 0.9. It shows a variable of its environment."""

    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = Box(2), Box(1)
        del self.observation_space.dtype, self.action_space.dtype

    def reset(self):
        super().reset()
        return np.array([float(os.environ.get(name, 0)) for name in ("BY_SCRIPT", "BY_STATE")])


class OldWorld:
    """It has the interface of PettingZoo 1.19, and pays each player 1 for four steps."""

    possible_agents = ("a", "b")

    def observation_space(self, name):
        return Box(2)

    action_space = observation_space

    def reset(self, seed=None):
        self.agents, self.clock = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.zeros(2))

    def step(self, actions):
        self.clock += 1
        self.agents = self.agents * (self.clock < 4)
        return [dict.fromkeys(actions, it) for it in (np.zeros(2), 1.0, self.clock == 4, {})]

    def render(self, mode="human"):
        return np.zeros((16, 16, 3), np.uint8) if mode == "rgb_array" else None

    def close(self):
        pass


class Helped(Old):
    """It forks a helper, which inherits every open file."""

    def reset(self):
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)).start()
        return super().reset()


class Counting:
    """A controller whose action counts its episode's steps. It notes the process that it is in."""

    def __init__(self):
        with open(os.environ["CONTROLLER_PIDS"], "a") as file:
            print(os.getpid(), file=file)

    def reset(self):
        self.steps = 0

    def predict(self, observation):
        self.steps += 1
        return np.array([self.steps / 10])


class PaysTheAction(Old):
    def step(self, action):
        observation, _, done, info = super().step(action)
        return observation, float(action[0]), done, info
