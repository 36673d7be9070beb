"""Whole episodes of a saved policy, in an environment made for the purpose."""

import math
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import cloudpickle
import numpy as np

from fednpg.arrays import Array
from fednpg.config import MAX_EPISODE_STEPS, SUCCESS
from fednpg.envs.interface import as_reward, first_reset, masker, measures, reseeded, spaces_of
from fednpg.envs.making import time_limit
from fednpg.envs.naming import Env
from fednpg.envs.world import World
from fednpg.errors import AgentError, InputError
from fednpg.policy.controllers import Controller
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Sample, Spaces
from fednpg.streams import Stream

_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')).close()"


@dataclass(frozen=True)
class Baseline:
    """In place of a policy, the user's controller."""

    pickled: bytes | None  # by the owner's own process; with none, it does nothing
    spaces: Spaces | None = None  # these two are set for each episode, as a policy's are
    random: np.random.Generator | None = None

    @cached_property
    def _controller(self) -> Controller:
        assert self.spaces is not None
        return Controller(
            cloudpickle.loads(self.pickled) if self.pickled else self._idle, self.spaces
        )

    def predict(
        self, observation: Sample, state: object, start: bool, deterministic: bool, masks: Sample
    ) -> tuple[Sample, None]:
        return self._controller.act(observation, masks, start), None

    def _idle(self, observation: Sample) -> Sample:
        assert self.spaces is not None
        bounds = self.spaces.action_map
        return self.spaces.as_action(np.clip(0.0, bounds.low, bounds.high))


@dataclass(frozen=True)
class Trial:
    policy: Policy | Baseline
    seeds: Sequence[int]  # one per episode
    deterministic: bool = True
    max_steps: int | None = None
    filmed: bool = False
    measured: Sequence[str] = (SUCCESS,)  # entries of `info`
    own: Mapping[int, Policy] = field(default_factory=dict)  # in a world, in place of `policy`


@dataclass(frozen=True)
class Episode:
    seed: int
    total: float
    length: int
    capped: bool  # it had not ended at the cap on steps
    info: dict[str, float]
    # In a world, of each player that took part. `total` and `info` are then means over those.
    players: "dict[int, Episode]" = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    pixels: Array
    rate: float  # frames a second


def play(trial: Trial, env: Env) -> Iterator[Episode | Frame | None]:
    """It pauses before each step, with the frame if the trial is filmed."""
    if isinstance(env, World):
        env.suit(trial.policy.spaces)
    spaces = spaces_of(env)
    if isinstance(trial.policy, Policy) and spaces != trial.policy.spaces:
        raise InputError(f"the policy has {trial.policy.spaces}, but the environment has {spaces}")
    # The environment applies its own limit, which a wrapper may stretch beyond the one that shows.
    usual = max(time_limit(env) or 0, MAX_EPISODE_STEPS)
    cap = usual if trial.max_steps is None else trial.max_steps
    masks = spaces.masked and masker(env)
    if trial.filmed:  # with no display
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if hasattr(env.unwrapped, "mujoco_renderer"):
            _choose_opengl()
    for number, seed in enumerate(trial.seeds):
        policy = replace(trial.policy, spaces=spaces, random=Stream.ACTIONS.generator(seed))
        env, observation = reseeded(env, seed) if number else (env, first_reset(env, spaces, seed))
        if isinstance(env.unwrapped, World):
            yield from _together(trial, env.unwrapped, seed, cap)
            continue
        total, length, over, info, state = 0.0, 0, False, None, None
        while not over and length < cap:
            yield _frame(env) if trial.filmed else None
            legal = masks() if masks else None
            action, state = policy.predict(
                observation, state, not length, trial.deterministic, legal
            )
            observation, reward, terminated, truncated, info = env.step(action)
            total, length, over = total + as_reward(reward), length + 1, terminated or truncated
        if not math.isfinite(total):
            raise AgentError("the environment gave a reward with NaN or infinity")
        yield Episode(seed, total, length, not over, measures(info, trial.measured))


def _together(trial: Trial, world: World, seed: int, cap: int) -> Iterator[Episode | Frame | None]:
    """The episode that a world has just begun."""
    random, length = Stream.ACTIONS.generator(seed), 0
    policies = [
        replace(trial.own.get(at, trial.policy), random=random) for at in range(len(world.names))
    ]
    states, players = dict[int, object](), dict[int, Episode]()
    while world.live and length < cap:
        yield _frame(world) if trial.filmed else None
        actions, length = {}, length + 1
        for at, (observation, _, legal) in world.live.items():
            actions[at], states[at] = policies[at].predict(
                observation, states.get(at), at not in states, trial.deterministic, legal
            )
        for at, step in world.advance(actions).items():
            total, steps = (players[at].total, players[at].length) if at in players else (0.0, 0)
            if step.over:  # if it comes back, its history begins anew
                del states[at]
            found = measures(step.info, trial.measured)
            players[at] = Episode(seed, total + step.reward, steps + 1, not step.over, found)
    total = sum(it.total for it in players.values()) / max(1, len(players))
    info = mean_info([player.info for player in players.values()])
    yield Episode(seed, total, length, bool(world.live), info, players)


def mean_info(infos: Collection[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each entry, over the tables that have it."""
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: float(np.mean([info[key] for info in infos if key in info])) for key in keys}


def _frame(env: Env) -> Frame:
    pixels = np.asarray(env.render())
    if pixels.ndim != 3:
        raise InputError("the environment gives no picture with render_mode='rgb_array'")
    return Frame(pixels.astype(np.uint8, order="C"), env.metadata.get("render_fps", 30))


def _choose_opengl() -> None:
    """Try each backend in a process of its own, because one that fails can abort its process."""
    backends = (
        [os.environ["MUJOCO_GL"]] if os.environ.get("MUJOCO_GL") else ["egl", "osmesa", "glfw"]
    )
    for backend in backends:
        variables = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], env=variables, capture_output=True
        ).returncode:
            os.environ["MUJOCO_GL"] = backend
            return
    raise InputError(
        f"MuJoCo cannot render with MUJOCO_GL={' or '.join(backends)}; install libosmesa6 "
        "(Debian, Ubuntu) and set MUJOCO_GL=osmesa, or a GPU driver and MUJOCO_GL=egl"
    )
