"""Whole episodes of a saved policy, in an environment made for the purpose."""

import math
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fednpg.arrays import Array
from fednpg.config import MAX_EPISODE_STEPS, SUCCESS
from fednpg.envs.bridge import with_every_info
from fednpg.envs.interface import (
    APPLIED,
    as_reward,
    costs_in,
    first_reset,
    mask_reader,
    measures,
    reseeded,
    spaces_of,
)
from fednpg.envs.making import loaded_in, time_limit
from fednpg.envs.naming import Env
from fednpg.envs.world import Transition, View, World
from fednpg.errors import AgentError, InputError
from fednpg.policy.controllers import Controller, checked_controller
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Sample, Spaces
from fednpg.streams import Stream

_NO_ROW = np.empty((0, 0))  # in place of a flattened observation, which evaluation does not use
_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')).close()"


@dataclass(frozen=True)
class Baseline:
    """The user's controller in place of a policy, or with none the action nearest to zero."""

    name: str | None  # of the controller. One that was given as an object rides on its name.
    # It is set where the trial is played, since a controller may live there.
    env: Env | None = None
    # These two are set for each episode, as a policy's are.
    spaces: Spaces | None = None
    random: np.random.Generator | None = None

    @cached_property
    def _controller(self) -> Controller:
        assert self.spaces is not None
        if self.name is None:
            return Controller(self._idle, self.spaces)
        given = checked_controller(self.name, loaded_in(self.env, self.name))
        return Controller(given, self.spaces)

    def predict(
        self, observation: Sample, state: object, start: bool, deterministic: bool, masks: Sample
    ) -> tuple[Sample, None]:
        """Act as `Policy.predict` does. The controller keeps its own state."""
        assert self.spaces is not None
        action = self._controller.act(observation, masks, start)
        self.spaces.numbers_of(action, "the controller gave")  # This refuses what is no action.
        return action, None

    def overridden(self, state: None, action: Sample) -> None:
        """Take an applied action, as `Policy.overridden` does. A controller is not told of it."""

    def _idle(self, observation: Sample) -> Sample:
        assert self.spaces is not None
        bounds = self.spaces.action_map
        return self.spaces.as_action(np.clip(0.0, bounds.low, bounds.high))


@dataclass(frozen=True)
class Trial:
    """Which episodes to play, and how."""

    policy: Policy | Baseline
    seeds: Sequence[int]  # one per episode
    deterministic: bool = True
    max_steps: int | None = None
    filmed: bool = False
    measured: Sequence[str] = (SUCCESS,)  # entries of `info`
    own: Mapping[int, Policy] = field(default_factory=dict)  # in a world, in place of `policy`
    costs: Sequence[str] = ()  # entries of `info` to sum over each episode


@dataclass(frozen=True)
class Episode:
    """The result of one episode."""

    seed: int
    total: float  # the return
    length: int
    capped: bool  # whether it had not ended at the cap on steps
    info: dict[str, float]
    # In a world, each player that took part has its own. `total` and `info` are then their means.
    players: "dict[int, Episode]" = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    """One picture of a filmed episode."""

    pixels: Array
    rate: float  # frames a second


class Solo:
    """One environment as a world of one player, so that one loop plays the episodes of both."""

    def __init__(self, env: Env, observation: Sample) -> None:
        """`observation` is the one that the environment's reset has just given."""
        self._env = env
        self._masks = mask_reader(env) if spaces_of(env).masked else None
        self.observation = observation  # the latest, which may be the episode's final one
        self.live = self._viewed(observation)

    def advance(self, actions: Mapping[int, Sample]) -> dict[int, Transition]:
        """Take one step, as `World.advance` does."""
        observation, reward, terminated, truncated, info = self._env.step(actions[0])
        over = bool(terminated or truncated)
        self.observation = observation
        self.live = {} if over else self._viewed(observation)
        step = Transition(
            flat=_NO_ROW,
            reward=as_reward(reward),
            terminated=bool(terminated),
            over=over,
            info=info,
        )
        return {0: step}

    def _viewed(self, observation: Sample) -> dict[int, View]:
        return {0: View(observation, _NO_ROW, self._masks() if self._masks else None)}


# Takes a player, what it sees, and whether that begins its trajectory. Gives its action.
Act = Callable[[int, View, bool], Sample]


def episode_steps(world: World | Solo, act: Act) -> Iterator[dict[int, Transition]]:
    """Play the episode that has just begun, and yield what each step did to each live player."""
    going_on: set[int] = set()
    while world.live:
        actions = {
            player: act(player, view, player not in going_on) for player, view in world.live.items()
        }
        steps = world.advance(actions)
        going_on = {player for player, step in steps.items() if not step.over}
        yield steps


def play(trial: Trial, env: Env) -> Iterator[Episode | Frame | None]:
    """Play a trial's episodes, and yield each as it ends.

    Before each step it also yields None, or the frame if the trial is filmed, so that the caller
    can pause there.
    """
    if isinstance(env, World):
        env.suit(trial.policy.spaces)
    spaces = spaces_of(env)
    if isinstance(trial.policy, Policy) and spaces != trial.policy.spaces:
        raise InputError(f"the policy has {trial.policy.spaces}, but the environment has {spaces}")
    if isinstance(trial.policy, Baseline):
        trial = replace(trial, policy=replace(trial.policy, env=env))
    if trial.costs:
        with_every_info(env)
    # The environment applies its own limit, which a wrapper may stretch beyond the one that shows.
    usual = max(time_limit(env) or 0, MAX_EPISODE_STEPS)
    cap = usual if trial.max_steps is None else trial.max_steps
    if trial.filmed:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # there may be no display
        if hasattr(env.unwrapped, "mujoco_renderer"):
            _choose_opengl()
    for number, seed in enumerate(trial.seeds):
        if number:
            env, observation = reseeded(env, seed)
        else:
            observation, _ = first_reset(env, spaces, seed)
        world = env.unwrapped if isinstance(env.unwrapped, World) else Solo(env, observation)
        scores: dict[int, _Score] = defaultdict(_Score)
        steps = episode_steps(world, _acting(trial, spaces, seed, scores))
        length = 0
        while world.live and length < cap:
            yield _frame(env) if trial.filmed else None
            for player, step in next(steps).items():
                scores[player].add(step, trial)
            length += 1
        if isinstance(world, Solo):
            yield scores[0].episode(seed, trial.measured)
            continue
        players = {player: score.episode(seed, trial.measured) for player, score in scores.items()}
        total = sum(episode.total for episode in players.values()) / max(1, len(players))
        info = mean_info([episode.info for episode in players.values()])
        capped = bool(world.live)
        costs = mean_info([episode.costs for episode in players.values()])
        yield Episode(seed, total, length, capped=capped, info=info, players=players, costs=costs)


def _acting(trial: Trial, spaces: Spaces, seed: int, scores: "Mapping[int, _Score]") -> Act:
    """Give the function that acts in one episode, for each player by its own policy.

    `scores` has each player's episode so far, with any override of its last action.
    """
    random = Stream.ACTIONS.generator(seed)
    policies: dict[int, Policy | Baseline] = {}
    states: dict[int, Any] = {}

    def act(player: int, view: View, starting: bool) -> Sample:
        if player not in policies:
            policy = trial.own.get(player, trial.policy)
            policies[player] = replace(policy, spaces=spaces, random=random)
        state = None if starting else states[player]
        if state is not None and scores[player].applied is not None:
            state = policies[player].overridden(state, scores[player].applied)
        action, states[player] = policies[player].predict(
            view.observation, state, starting, trial.deterministic, view.legal
        )
        return action

    return act


@dataclass
class _Score:
    """One player's episode so far."""

    total: float = 0.0
    length: int = 0
    over: bool = False
    info: object = None
    applied: Sample = None  # what was really done in the last step, if the environment said so
    costs: dict[str, float] = field(default_factory=dict)

    def add(self, step: Transition, trial: Trial) -> None:
        self.applied = step.info.get(APPLIED) if isinstance(step.info, Mapping) else None
        for key, cost in zip(trial.costs, costs_in(step.info, trial.costs), strict=True):
            if not math.isnan(cost):
                self.costs[key] = self.costs.get(key, 0.0) + cost
        self.total += step.reward
        self.length += 1
        self.over = step.over
        # A world may reuse the table of a player that has left.
        self.info = measures(step.info, trial.measured) if step.over else step.info

    def episode(self, seed: int, measured: Sequence[str]) -> Episode:
        if not math.isfinite(self.total):
            raise AgentError("the environment gave a reward with NaN or infinity")
        return Episode(
            seed=seed,
            total=self.total,
            length=self.length,
            capped=not self.over,
            info=measures(self.info, measured),
            costs=self.costs,
        )


def mean_info(infos: Collection[Mapping[str, float]]) -> dict[str, float]:
    """Average each entry over the tables that have it."""
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: float(np.mean([info[key] for info in infos if key in info])) for key in keys}


def _frame(env: Env) -> Frame:
    pixels = np.asarray(env.render())
    if pixels.ndim != 3:
        raise InputError("the environment gives no picture with render_mode='rgb_array'")
    return Frame(pixels.astype(np.uint8, order="C"), env.metadata.get("render_fps", 30))


def _choose_opengl() -> None:
    """Try each backend in a process of its own, because one that fails can abort its process."""
    chosen = os.environ.get("MUJOCO_GL")
    backends = [chosen] if chosen else ["egl", "osmesa", "glfw"]
    for backend in backends:
        variables = os.environ | {"MUJOCO_GL": backend}
        command = [sys.executable, "-P", "-c", _PROBE]
        if subprocess.run(command, env=variables, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    raise InputError(
        f"MuJoCo cannot render with MUJOCO_GL={' or '.join(backends)}; install libosmesa6 "
        "(Debian, Ubuntu) and set MUJOCO_GL=osmesa, or a GPU driver and MUJOCO_GL=egl"
    )
