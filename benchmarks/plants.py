"""Small plants whose best controller is known. Each has one trait that real plants have."""

from functools import cache
from importlib.metadata import distribution

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from meters import CAPACITY, DATASET, EFFICIENCY, FEATURES, MOST_POWER, POWER, WEEK, Year
from regulator import Regulator


class Match(gym.Env):
    """It shows x, drawn from −1 to 1 at each step, and pays `offset` − `stake` · (a − best)².

    The best action is `slope` · x + `shift`, and lies within `bounds`. Episodes have 50 steps.
    """

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    STEPS = 50

    def __init__(self, offset=0.0, stake=1.0, slope=0.5, shift=0.0, bounds=(-1, 1)):
        self.offset, self.stake, self.slope, self.shift = offset, stake, slope, shift
        self.action_space = Box(*bounds, (1,))
        self.age = 0  # the steps of all its episodes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        self.age += 1
        action = float(action[0])
        reward = self.reward(action - self.slope * self.x - self.shift)
        return self.observe(), reward, self.trips(action), False, {}

    def observe(self):
        self.x = 2 * self.np_random.random() - 1
        return np.array([self.x])

    def reward(self, error):
        return self.offset - self.stake * error**2

    def trips(self, action):
        return False

    def best(self, observation):
        return np.float32([self.slope * observation[0] + self.shift])


class Tripping(Match):
    """A large action ends the episode."""

    def trips(self, action):
        return abs(action) > 0.95


class TrippedOnce(Match):
    """It trips once in its life, whatever the action."""

    def trips(self, action):
        return self.age == 1000


class Deadline(Match):
    """It shows the time too, and its last step is a termination."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def observe(self):
        return np.append(super().observe(), self.clock)

    def trips(self, action):
        return self.clock == self.STEPS


class Weather(Match):
    """Most of the reward is a slow random process that the policy neither sees nor moves."""

    def reset(self, *, seed=None, options=None):
        started = super().reset(seed=seed)
        self.weather = self.np_random.normal()
        return started

    def reward(self, error):
        self.weather = 0.9 * self.weather + 0.436 * self.np_random.normal()
        return super().reward(error) + self.weather


class Glitching(Match):
    """Twice in its life, a faulty meter gives the largest 32-bit integer as the reward."""

    def reward(self, error):
        return 2.0**32 - 1 if self.age in (100, 3000) else super().reward(error)


class DayAndNight(Match):
    """The reward is 1,000 times larger by day. A day and a night take 4,000 steps together."""

    def __init__(self, hour):
        super().__init__()
        self.age = round(hour / 24 * 4000)

    def reward(self, error):
        return super().reward(error) * (1000 if self.age % 4000 < 2000 else 1)


class Corridor(gym.Env):
    """Thirty cells with a prize of 100 in the last, and a wage for each step."""

    observation_space = Box(0, 30, (1,), np.float64)
    action_space = Discrete(2)
    STEPS = 100  # too few for a random walk to find the prize

    def __init__(self, wage):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return np.zeros(1), {}

    def step(self, action):
        self.cell = max(self.cell + (1 if action else -1), 0)
        arrived = self.cell == 29
        return np.array([float(self.cell)]), self.wage + 100 * arrived, arrived, False, {}

    def best(self, observation):
        return 1


class Patience(gym.Env):
    """The first action takes 0.5 at once, or 1 at the last step. It shows the time and that."""

    observation_space = Box(0, 50, (2,), np.float64)
    action_space = Discrete(2)
    STEPS = 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = self.waiting = 0
        return np.zeros(2), {}

    def step(self, action):
        self.clock += 1
        reward = 0.0
        if self.clock == 1:
            self.waiting = int(action)
            reward = 0.5 * (1 - self.waiting)
        over = self.clock == self.STEPS
        reward += over * self.waiting
        return np.array([self.clock, self.waiting], float), reward, over, False, {}

    def best(self, observation):
        return 1


class Regulated(Regulator):
    """One of regulator.py's systems, with a bound on its actions if one is given."""

    def __init__(self, system, bound=np.inf):
        super().__init__(system)
        self.action_space = Box(-bound, bound, self.action_space.shape, np.float64)
        self.STEPS = self.system.steps
        self.gain = self.system.optimal_gain()

    def best(self, observation):
        return (-self.gain @ observation).clip(self.action_space.low, self.action_space.high)


@cache
def _year(home):
    folder = distribution("citylearn").locate_file(f"citylearn/data/{DATASET}")
    year = Year.read(folder, home)
    return year, year.features()


class Home(gym.Env):
    """A home of examples/homes in plain Python, whose reward is minus its raw bill.

    A reset with the seed k starts the k-th of its weeks, counted round.
    """

    observation_space = Box(-np.inf, np.inf, (len(FEATURES),), np.float64)
    action_space = Box(-POWER / CAPACITY, POWER / CAPACITY, (1,))
    STEPS = WEEK

    def __init__(self, home, weeks):
        self.year, self.features = _year(home)
        self.weeks = weeks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        week = self.np_random.integers(len(self.weeks)) if seed is None else seed
        self.hour = WEEK * self.weeks[week % len(self.weeks)]
        self.stored = 0.0
        self.efficiency = 1.0
        return self.observe(), {}

    def step(self, action):
        most = POWER * np.interp(self.stored / CAPACITY, *MOST_POWER)
        asked = min(max(float(action[0]) * CAPACITY, -most), most)
        asked = min(max(asked, -self.stored * self.efficiency), CAPACITY - self.stored)
        self.efficiency = np.interp(abs(asked) / POWER, *EFFICIENCY) ** 0.5
        gain = self.efficiency if asked > 0 else 1 / self.efficiency
        stored = min(max(self.stored + asked * gain, 0), CAPACITY)
        drawn = (stored - self.stored) / gain
        self.stored = stored
        self.hour += 1
        return self.observe(), -self.year.bill(self.hour, drawn), False, False, {}

    def observe(self):
        return np.concatenate([[self.stored / CAPACITY], self.features[self.hour]])


def limited(plant, *arguments, **options):
    """The plant, behind its time limit."""
    env = plant(*arguments, **options)
    return gym.wrappers.TimeLimit(env, env.STEPS)
