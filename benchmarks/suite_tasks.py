"""The tasks of the suite. docs/suite.md says what each is there for."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples" / "homes"))

import gymnasium as gym
import numpy as np
import plants
from baselines import foresight
from families import Paced, in_unit, pendulum, rooms, told
from meters import HELD_OUT, TRAINING
from tictactoe import AgainstChance, SelfPlay

Factory = Callable[[], gym.Env]


@dataclass(frozen=True)
class Task:
    """A federation, a budget of steps, and the return that counts as a score of 1."""

    family: str
    sites: Sequence[Factory]  # one for each agent
    iterations: int
    # A return, or a function that gives one. Unset: that of the environment's own `best`.
    reference: float | Callable[[], float] | None = None
    settings: dict = field(default_factory=dict)  # what is not at its default
    scored: Sequence[Factory] = ()  # where the policy is scored, if not at the sites
    episodes: int = 20  # for a score, at each site that differs from the others
    world: bool = False  # its agents play in one world, which PPO cannot
    unseen: bool = False  # it was not run until the design was settled
    quick: bool = False  # it is in the tier for screening

    @property
    def steps(self):
        return len(self.sites) * self.settings.get("steps", 512) * self.iterations

    def scored_at(self):
        """Each distinct environment, with the first agent that has it."""
        factories = list(self.scored or self.sites)
        return {factories.index(factory): factory for factory in factories}


def public(family, name, reference, iterations=49, **options):
    """A public task with the default federation, for 200,000 steps unless it is easy."""
    make = partial(dm_control, name) if "/" in name else partial(gym.make, name)
    return Task(family, [make] * 8, iterations, reference, **{"episodes": 10} | options)


def dm_control(name):
    """A task of DeepMind Control, flattened, and with the time limit that it has inside."""
    env = gym.make(f"shimmy:{name}", max_episode_steps=1000)
    return gym.wrappers.FlattenObservation(env)


def plant(kind, *arguments, **options):
    return partial(plants.limited, kind, *arguments, **options)


def alike(factory, iterations=40, **options):
    """Four plants that are alike."""
    return Task("plants", [factory] * 4, iterations, **options)


def homes(weeks):
    return [plant(plants.Home, home, weeks) for home in range(0, 16, 2)]


def perfect_foresight():
    years = [factory().unwrapped.year for factory in homes(HELD_OUT)]
    return -np.mean([foresight(year, week) for year in years for week in HELD_OUT])


def stakes_optimum():
    """One policy's best return: an action of −0.1 weighs the four wishes by their stakes."""
    return -plants.Match.STEPS * (2 * 0.6**2 + 3 * 0.4**2) / 4


MATCH = plant(plants.Match)
PENDULUM = partial(pendulum, 10)
MOTORS = (3, 1), (8, 0.7), (13, 1.5), (8, -1)  # gravity, and the motor's gain
ROOMS = [partial(rooms, building) for building in range(4)]
PENDULUMS = [partial(pendulum, *motor) for motor in MOTORS]
CHEETAHS = [partial(Paced, speed) for speed in (-1, 0.5, 1, 2)]
STAKES = [plant(plants.Match, stake=2, slope=0, shift=0.5)] + [
    plant(plants.Match, slope=0, shift=-0.5) for _ in range(3)
]
HOURS = np.random.default_rng(0).uniform(0, 24, 8)
PERSONAL = {"personal": True}

# A public task's reference is its highest return, or else the best figure that we know of from
# the RL Zoo or Tianshou after a million steps.
TASKS = {
    "CartPole": public("gymnasium", "CartPole-v1", 500, 25, quick=True),
    "Pendulum": Task("gymnasium", [PENDULUM] * 8, 49, quick=True),
    "BipedalWalker": public("gymnasium", "BipedalWalker-v3", 288, episodes=5),
    "Taxi": public("gymnasium", "Taxi-v4", 7.9, episodes=50),
    "tic-tac-toe": Task(
        "gymnasium", [SelfPlay] * 2, 100, 1, scored=[AgainstChance], episodes=500, world=True
    ),
    "Acrobot": public("gymnasium", "Acrobot-v1", -73.5, 25, unseen=True),
    "LunarLander": public("gymnasium", "LunarLander-v3", 242, unseen=True),
    "MountainCarContinuous": public("gymnasium", "MountainCarContinuous-v0", 95, 25, unseen=True),
    "Hopper": public("mujoco", "Hopper-v5", 3618, quick=True),
    "HalfCheetah": public("mujoco", "HalfCheetah-v5", 5784, episodes=5, quick=True),
    "cartpole-swingup": public("mujoco", "dm_control/cartpole-swingup-v0", 1000, episodes=3),
    "Walker2d": public("mujoco", "Walker2d-v5", 4933, unseen=True),
    "Swimmer": public("mujoco", "Swimmer-v5", 366, episodes=5, unseen=True),
    "InvertedDoublePendulum": public("mujoco", "InvertedDoublePendulum-v5", 9360, 25, unseen=True),
    "trip": alike(plant(plants.Tripping, offset=10), quick=True),
    "one trip": alike(plant(plants.TrippedOnce, offset=100), scored=[MATCH]),
    "deadline": alike(plant(plants.Deadline, offset=100), quick=True),
    "corridor": alike(plant(plants.Corridor, 0.01), episodes=1),
    "late reward": alike(plant(plants.Patience), episodes=1, quick=True),
    "dose": alike(plant(plants.Match, shift=1, bounds=(0, 30)), 70, quick=True),
    "tiny dose": alike(plant(plants.Match, shift=1, bounds=(0, 10_000)), 70),
    "free mass": alike(plant(plants.Regulated, "free mass", 2), 70, quick=True),
    "homes": Task(
        "plants",
        homes(TRAINING),
        100,
        perfect_foresight,
        {"steps": 336},
        homes(HELD_OUT),
        episodes=len(HELD_OUT),
    ),
    "glitch": Task("plants", [plant(plants.Glitching), *[MATCH] * 3], 40, scored=[MATCH]),
    "springs": alike(plant(plants.Regulated, "springs"), unseen=True),
    "unstable": alike(plant(plants.Regulated, "unstable"), unseen=True),
    "weather": alike(plant(plants.Weather), 70, scored=[MATCH], unseen=True),
    "constant features": Task(
        "sites", [partial(told, PENDULUM, site) for site in range(4)], 60, episodes=10, quick=True
    ),
    "day and night": Task(
        "sites", [plant(plants.DayAndNight, hour) for hour in HOURS], 20, scored=[MATCH]
    ),
    "revenues": Task(
        "sites",
        [plant(plants.Match, offset=revenue) for revenue in (0, 10, 100, -50)],
        40,
        scored=[MATCH],
    ),
    "stakes": Task("sites", STAKES, 40, stakes_optimum, episodes=4),
    "rooms": Task("sites", ROOMS, 40, None, PERSONAL | {"steps": 256}, quick=True),
    "pendulums": Task("sites", PENDULUMS, 60, None, PERSONAL, episodes=10, quick=True),
    "cheetahs": Task("sites", CHEETAHS, 50, 0, PERSONAL, episodes=5, unseen=True),
    "told rooms": Task(
        "sites",
        [partial(told, building, site) for site, building in enumerate(ROOMS)],
        40,
        settings={"steps": 256},
        unseen=True,
    ),
    "units": Task(
        "sites",
        [partial(in_unit, PENDULUM, unit) for unit in (1, 1, 1000, 0.01)],
        60,
        scored=[PENDULUM],
        unseen=True,
    ),
    "64 small agents": Task("sites", [PENDULUM] * 64, 40, None, {"steps": 64}, unseen=True),
}
