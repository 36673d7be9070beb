"""Where the setting `demos` leads: to logs in a file or in arrays, or to a controller to log."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from fednpg.collectors.logs import Logs, checked_logs, read_logs
from fednpg.config import NO_DEMOS, Settings, validated
from fednpg.envs.episodes import Solo, episode_steps
from fednpg.envs.interface import SEEDS, reseeded
from fednpg.envs.naming import Env
from fednpg.envs.world import View
from fednpg.errors import InputError
from fednpg.importing import Named, imported, is_controller
from fednpg.policy.controllers import Controller
from fednpg.policy.spaces import Sample, Spaces
from fednpg.storage.files import as_path
from fednpg.streams import Stream

CONTROLLER_STEPS = 4096  # that each agent logs of its controller

log = logging.getLogger(__name__)


class Demonstrator:
    """It acts by the user's controller, and logs its first steps."""

    def __init__(self, name: str, controller: object, spaces: Spaces) -> None:
        self._name = name
        self._controller = Controller(controller, spaces)
        self._spaces = spaces
        self._steps: list[Logs] = []

    @property
    def full(self) -> bool:
        return len(self._steps) == CONTROLLER_STEPS

    def act(self, observation: Sample, masks: Sample, starting: bool) -> Sample:
        """`starting` is whether the observation is an episode's first."""
        masks = self._spaces.masks_for(observation, masks)
        action = self._controller.act(observation, masks, starting)
        options = sum(self._spaces.action_map.groups)
        legal = np.ones(options, bool) if masks is None else self._spaces.legal(masks)[0]
        given = (observation, action, legal) if options else (observation, action)
        step = checked_logs(self._name, given, self._spaces, one=True)
        if not self.full:
            self._steps.append(step._replace(starts=np.array([starting])))
        return action

    def logs(self) -> Logs:
        return Logs.joined(self._steps)._replace(live=True)


@dataclass(frozen=True)
class Share:
    """The rows that one agent is dealt of the logs that a whole federation was given."""

    demos: str
    agent: int
    agents: int

    @property
    def name(self) -> str:
        """As an entry of the setting `demos`."""
        text = f"<share {self.agent} of {self.agents} of {self.demos}>"
        return Named.of(cast(type, self), text)


def opened(name: str, spaces: Spaces, history: int = 0) -> Logs | Demonstrator | None:
    """What one entry of the setting `demos` stands for. Only the user may have named it."""
    given: object = name.kind if isinstance(name, Named) else None
    if name == NO_DEMOS:
        return None
    if isinstance(given, Share):
        whole = opened(given.demos, spaces)
        return _hand(whole, given.agent, given.agents, history) if isinstance(whole, Logs) else None
    if given is None and name.startswith("<"):
        raise InputError(f"the demos {name} were never saved; give them again, with --demos")
    if given is None and is_file(name):
        return read_logs(name, spaces)
    if given is None and not is_controller(given := imported(name)):
        raise InputError(f"{name} names no controller; --demos takes FILE.npz or module:function")
    if is_controller(given):
        return Demonstrator(name, given, spaces)
    assert isinstance(given, Mapping | tuple)
    return checked_logs(name, given, spaces)


def is_file(name: str) -> bool:
    """Whether an entry of `demos` names a file, and not a controller or something in memory."""
    if isinstance(name, Named) or name == NO_DEMOS:
        return False
    return name.lower().endswith(".npz") or ":" not in name or os.path.exists(as_path(name))


def holds_logs(name: str) -> bool:
    return is_file(name) or (isinstance(name, Named) and not is_controller(name.kind))


def of_site(demos: object, spaces: Spaces, has_policy: bool) -> Logs | Demonstrator | None:
    """From the argument of `join` or `connect`."""
    names = validated(Settings, {"demos": demos, "agents": 1}).demos
    given = opened(names[0], spaces) if names else None
    if isinstance(given, Demonstrator):
        if has_policy:
            log.warning("this site has a policy to act on already, so its controller is not used")
            return None
        log.info("logging %d steps of the controller %s before joining", CONTROLLER_STEPS, names[0])
    return given


def dealt(
    names: Sequence[str], agents: int, spaces: Spaces, history: int = 0
) -> dict[int, Logs | str]:
    """Each agent's logs, or its controller's name. Logs that are given once are dealt out."""
    own = [opened(name, spaces, history) for name in names]
    if len(own) == 1 and isinstance(logs := own[0], Logs):
        hands = {agent: _hand(logs, agent, agents, history) for agent in range(agents)}
        return {agent: hand for agent, hand in hands.items() if hand}
    each = [
        name if isinstance(demos, Demonstrator) else demos
        for demos, name in zip(own, names, strict=True)
    ]
    return {agent: demos for agent, demos in enumerate((each * agents)[:agents]) if demos}


def _hand(logs: Logs, agent: int, agents: int, history: int) -> Logs | None:
    """The rows are dealt in turn, but a history needs consecutive ones. None if there are none."""
    every = np.arange(len(logs.choices))
    rows = np.array_split(every, agents)[agent] if history else every[agent::agents]
    return logs.rows(rows) if len(rows) else None


def demonstrated(
    demos: Logs | Demonstrator | None, env: Env, seed: int | None, agent: int
) -> Logs | None:
    """A controller runs in the agent's own environment, which may be the only one there can be."""
    if not isinstance(demos, Demonstrator):
        return demos
    env, observation = reseeded(env, int(Stream.DEMOS.generator(seed, agent).integers(SEEDS)))

    def act(player: int, view: View, starting: bool) -> Sample:
        return demos.act(view.observation, view.legal, starting)

    while True:
        for _ in episode_steps(Solo(env, observation), act):
            if demos.full:
                return demos.logs()
        observation, _ = env.reset()
