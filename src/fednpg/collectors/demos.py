"""The demonstrations that a run clones before it trains, as the setting `demos` names them.

An entry of that setting stands for logs, in a file or in arrays, or for a controller, whose steps
an agent then logs itself. `logs.py` reads and checks the logs.
"""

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

CONTROLLER_STEPS = 4096  # how many steps of its controller each agent logs

log = logging.getLogger(__name__)


class Demonstrator:
    """The user's controller, with a log of its first `CONTROLLER_STEPS` steps."""

    def __init__(self, name: str, controller: object, spaces: Spaces) -> None:
        self._name = name
        self._controller = Controller(controller, spaces)
        self._spaces = spaces
        self._steps: list[Logs] = []

    @property
    def full(self) -> bool:
        """Whether the log has all its steps."""
        return len(self._steps) == CONTROLLER_STEPS

    def act(self, observation: Sample, masks: Sample, starting: bool) -> Sample:
        """Check, log and return the controller's action. `starting` marks an episode's first."""
        masks = self._spaces.masks_for(observation, masks)
        action = self._controller.act(observation, masks, starting)
        values = {"observations": observation, "actions": action}
        options = sum(self._spaces.action_map.groups)
        if masks is not None:
            values["action_masks"] = self._spaces.legal(masks)[0]
        elif options:  # A program may give masks at some steps only, and the rows must join.
            values["action_masks"] = np.ones(options, bool)
        step = checked_logs(self._name, values, self._spaces, one_step=True)
        if not self.full:
            self._steps.append(step._replace(starts=np.array([starting])))
        return action

    def logs(self) -> Logs:
        """Return the steps that have been logged."""
        return Logs.joined(self._steps)._replace(live=True)


@dataclass(frozen=True)
class Share:
    """The rows that one agent is dealt of the logs that a whole federation was given.

    With these, an agent that trains alone starts from the logs that it has in the federation.
    """

    demos: str  # the federation's entry of the setting `demos`
    agent: int
    agents: int

    @property
    def name(self) -> str:
        """The entry of the setting `demos` that stands for this share, and carries it."""
        text = f"<share {self.agent} of {self.agents} of {self.demos}>"
        return Named.of(cast(type, self), text)


def opened(name: str, spaces: Spaces, history: int = 0) -> Logs | Demonstrator | None:
    """Return what one entry of the setting `demos` stands for, or None for no demonstrations.

    This may import a module, so the name must come from the user, and not from a stored run.
    `history` is the length of the policy's history.
    """
    if name == NO_DEMOS:
        return None
    if isinstance(name, Named):
        return _carried(name, spaces, history)
    if name.startswith("<"):  # The name once carried its demos, but a run stores only the text.
        raise InputError(f"the demos {name} were never saved; give them again, with --demos")
    if is_file(name):
        return read_logs(name, spaces)
    controller = imported(name)
    if not is_controller(controller):
        raise InputError(f"{name} names no controller; --demos takes FILE.npz or module:function")
    return Demonstrator(name, controller, spaces)


def _carried(name: Named, spaces: Spaces, history: int) -> Logs | Demonstrator | None:
    """Open the share, the controller or the arrays that a name carries in memory."""
    given: object = name.kind
    if isinstance(given, Share):
        whole = opened(given.demos, spaces)
        if not isinstance(whole, Logs):
            return None
        return _share_of(whole, given.agent, given.agents, history)
    if is_controller(given):
        return Demonstrator(name, given, spaces)
    assert isinstance(given, Mapping | tuple)
    return checked_logs(name, given, spaces)


def is_file(name: str) -> bool:
    """Tell whether an entry of `demos` names a file, and no controller or arrays in memory."""
    if isinstance(name, Named) or name == NO_DEMOS:
        return False
    return name.lower().endswith(".npz") or ":" not in name or os.path.exists(as_path(name))


def holds_logs(name: str) -> bool:
    """Tell whether an entry of `demos` stands for logs, in a file or in memory."""
    return is_file(name) or (isinstance(name, Named) and not is_controller(name.kind))


def of_site(demos: object, spaces: Spaces, has_policy: bool) -> Logs | Demonstrator | None:
    """Open the argument `demos` of `join` or `connect`. A site with a policy runs no controller."""
    names = validated(Settings, {"demos": demos, "agents": 1}).demos
    if not names:
        return None
    (name,) = names
    given = opened(name, spaces)
    if isinstance(given, Demonstrator):
        if has_policy:
            log.warning("this site has a policy to act on already, so its controller is not used")
            return None
        log.info("logging %d steps of the controller %s before joining", CONTROLLER_STEPS, name)
    return given


def dealt(
    names: Sequence[str], agents: int, spaces: Spaces, history: int = 0
) -> dict[int, Logs | str]:
    """Return the logs, or the name of the controller, of each agent that has either.

    `names` has one entry for each agent, or one for all. The rows of logs for all are dealt out.
    """
    entries = [opened(name, spaces, history) for name in names]
    if not entries:
        return {}
    is_for_all = len(names) == 1
    by_agent: dict[int, Logs | str] = {}
    for agent in range(agents):
        index = agent % len(names)
        demos = entries[index]
        if is_for_all and isinstance(demos, Logs):
            demos = _share_of(demos, agent, agents, history)
        if isinstance(demos, Demonstrator):
            by_agent[agent] = names[index]
        elif demos is not None:
            by_agent[agent] = demos
    return by_agent


def _share_of(logs: Logs, agent: int, agents: int, history: int) -> Logs | None:
    """Return an agent's rows of the logs, or None if there are too few for it to get any."""
    all_rows = np.arange(len(logs.choices))
    # The rows are dealt in turn, unless a history needs consecutive ones.
    rows = np.array_split(all_rows, agents)[agent] if history else all_rows[agent::agents]
    return logs.rows(rows) if len(rows) else None


def demonstrated(
    demos: Logs | Demonstrator | None, env: Env, seed: int | None, agent: int
) -> Logs | None:
    """Run a controller until its log is full, and return that. Logs come back as they are.

    It runs in the agent's own environment, because there may be no way to make a second one.
    """
    if not isinstance(demos, Demonstrator):
        return demos
    own_seed = int(Stream.DEMOS.generator(seed, agent).integers(SEEDS))
    env, observation = reseeded(env, own_seed)

    def act(player: int, view: View, starting: bool) -> Sample:
        return demos.act(view.observation, view.legal, starting)

    while True:
        for _ in episode_steps(Solo(env, observation), act):
            if demos.full:
                return demos.logs()
        observation, _ = env.reset()
