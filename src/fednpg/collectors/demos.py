"""The demonstrations that a run clones before it trains, as the setting `demos` names them.

An entry of that setting stands for logs, in a file, a dataset or arrays, or for a controller, whose
steps an agent then logs itself. `logs.py` checks the logs, and `tables.py` and `datasets.py` read
those that are not NumPy's.
"""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors import datasets
from fednpg.collectors.fallback import Fallback
from fednpg.collectors.logs import Logs, checked_logs, checked_observation, read_logs
from fednpg.collectors.outcomes import Outcomes, numbered
from fednpg.collectors.tables import is_table, read_table
from fednpg.config import NO_DEMOS, Settings, validated
from fednpg.envs.bridge import with_every_info
from fednpg.envs.episodes import Solo, episode_steps
from fednpg.envs.interface import SEEDS, as_reward, reseeded
from fednpg.envs.making import loaded_in
from fednpg.envs.naming import Env
from fednpg.envs.world import View
from fednpg.errors import InputError
from fednpg.importing import Named, is_controller
from fednpg.policy.controllers import Controller
from fednpg.policy.spaces import Sample, Spaces
from fednpg.storage.files import as_path
from fednpg.streams import Stream

CONTROLLER_STEPS = 4096  # how many steps of its controller each agent logs

log = logging.getLogger(__name__)


class _Result(NamedTuple):
    """What came of one of a controller's actions."""

    reward: float
    terminated: bool
    over: bool
    final: list[Array] | None  # the observation that it led to, unless the next row has that


class Demonstrator:
    """The user's controller, with a log of its first `CONTROLLER_STEPS` steps."""

    def __init__(self, name: str, controller: object, spaces: Spaces) -> None:
        self.name = name
        self.controller = Controller(controller, spaces)
        self._spaces = spaces
        self._steps: list[Logs] = []
        self._results: dict[int, _Result] = {}  # by the step, for each that was observed
        self._waiting = False  # whether the last action is logged, and its result is not
        self._fault = ""

    @property
    def full(self) -> bool:
        """Whether the log has all its steps."""
        return len(self._steps) == CONTROLLER_STEPS

    def act(self, observation: Sample, masks: Sample, starting: bool) -> Sample:
        """Check, log and return the controller's action. `starting` marks an episode's first."""
        self._waiting = False
        masks = self._spaces.masks_for(observation, masks)
        action = self.controller.act(observation, masks, starting)
        values = {"observations": observation, "actions": action}
        options = sum(self._spaces.action_map.groups)
        if masks is not None:
            values["action_masks"] = self._spaces.legal(masks)[0]
        elif options:  # A program may give masks at some steps only, and the rows must join.
            values["action_masks"] = np.ones(options, bool)
        step = checked_logs(self.name, values, self._spaces, one_step=True)
        if not self.full:
            self._steps.append(step._replace(starts=np.array([starting])))
            self._waiting = True
        return action

    def observe(self, reward: object, after: Sample, terminated: bool, truncated: bool) -> None:
        """Log what came of the last action. `after` is the observation that it led to.

        This refuses nothing, because cloning can do without. The logs keep the first fault.
        """
        if not self._waiting or self._fault:
            return
        self._waiting = False
        step = len(self._steps) - 1
        needs_final = not terminated and (truncated or self.full)
        try:
            paid = as_reward(reward, "it got")
            if not math.isfinite(paid):
                raise InputError(f"it got the reward {paid}")
            final = checked_observation(after, self._spaces) if needs_final else None
        except InputError as error:
            self._fault = f"the demos {self.name} cannot be replayed: at step {step:,}, {error}"
            return
        self._results[step] = _Result(
            reward=paid,
            terminated=bool(terminated),
            over=bool(terminated or truncated),
            final=final,
        )

    def logs(self) -> Logs:
        """Return the steps that have been logged."""
        logs = Logs.joined(self._steps)._replace(live=True, fault=self._fault)
        if self._fault or not self._results:
            return logs
        return logs._replace(outcomes=self._outcomes(logs))

    def _outcomes(self, logs: Logs) -> Outcomes:
        # A step that was never observed ends a trajectory, and serves as its final observation.
        unobserved = _Result(reward=0.0, terminated=False, over=True, final=None)
        results = [self._results.get(step, unobserved) for step in range(len(logs.starts))]
        finals = [result.final for result in results if result.final is not None]
        return Outcomes(
            rewards=np.array([result.reward for result in results]),
            terminated=np.array([result.terminated for result in results]),
            ends=np.array([result.over for result in results]) | np.append(logs.starts[1:], True),
            final_index=numbered(np.array([result.final is not None for result in results])),
            finals=[
                np.concatenate([part[:0], *(final[leaf] for final in finals)])
                for leaf, part in enumerate(logs.observations)
            ],
        )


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


def opened(
    name: str,
    spaces: Spaces,
    consecutive: bool = False,
    columns: Sequence[str] = (),
    env: Env | None = None,
) -> Logs | Demonstrator | None:
    """Return what one entry of the setting `demos` stands for, or None for no demonstrations.

    This may import a module, so the name must come from the user, and not from a stored run.
    `consecutive` and `columns` are as for `dealt`. A controller may live in the Python of `env`.
    """
    if name == NO_DEMOS:
        return None
    if isinstance(name, Named):
        return _carried(name, spaces, consecutive, columns)
    if name.startswith("<"):  # The name once carried its demos, but a run stores only the text.
        raise InputError(f"the demos {name} were never saved; give them again, with --demos")
    if is_file(name) and is_table(name):
        return read_table(name, spaces, columns)
    if name.startswith(datasets.PREFIX) and not is_file(name):
        return datasets.read_dataset(name, spaces)
    if is_file(name):
        return read_logs(name, spaces)
    controller = loaded_in(env, name)
    if not is_controller(controller):
        raise InputError(
            f"{name} names no controller; --demos takes a file, minari:ID or module:function"
        )
    return Demonstrator(name, controller, spaces)


def _carried(
    name: Named, spaces: Spaces, consecutive: bool, columns: Sequence[str]
) -> Logs | Demonstrator | None:
    """Open the share, the controller or the arrays that a name carries in memory."""
    given: object = name.kind
    if isinstance(given, Share):
        whole = opened(given.demos, spaces, columns=columns)
        if not isinstance(whole, Logs):
            return None
        return _share_of(whole, given.agent, given.agents, consecutive)
    if is_controller(given):
        return Demonstrator(name, given, spaces)
    assert isinstance(given, Mapping | tuple)
    return checked_logs(name, given, spaces)


def is_file(name: str) -> bool:
    """Tell whether an entry of `demos` names a file, and no controller or arrays in memory."""
    if isinstance(name, Named) or name == NO_DEMOS:
        return False
    if name.lower().endswith(".npz") or is_table(name):
        return True
    return ":" not in name or os.path.exists(as_path(name))


def holds_logs(name: str) -> bool:
    """Tell whether an entry of `demos` stands for logs, in a file, a dataset or memory."""
    if isinstance(name, Named):
        return not is_controller(name.kind)
    return is_file(name) or name.startswith(datasets.PREFIX)


def names_controller(name: str) -> bool:
    """Tell whether an entry of `demos` stands for a controller."""
    return name != NO_DEMOS and not holds_logs(name)


def fallbacks_of(settings: Settings) -> tuple[str, ...]:
    """Return the setting `fallback`, or where that is unset the controllers among the demos.

    With several environments at an agent, which can only be a simulator, there is none by default.
    """
    if settings.fallback or settings.envs > 1:
        return settings.fallback or (NO_DEMOS,)
    names = tuple(name if names_controller(name) else NO_DEMOS for name in settings.demos)
    return names or (NO_DEMOS,)


def holds_table(name: str) -> bool:
    """Tell whether an entry of `demos` stands for a table, or for a share of one."""
    given: object = name.kind if isinstance(name, Named) else None
    return is_table(given.demos if isinstance(given, Share) else name)


def of_site(
    demos: object, spaces: Spaces, has_policy: bool, columns: object = (), env: Env | None = None
) -> Logs | Demonstrator | None:
    """Open the argument `demos` of `join` or `connect`. A site with a policy logs no controller."""
    settings = validated(Settings, {"demos": demos, "columns": columns, "agents": 1})
    names = settings.demos
    if settings.columns and not any(map(holds_table, names)):
        log.warning("columns has no effect without a table among the demos")
    if not names:
        return None
    (name,) = names
    given = opened(name, spaces, columns=settings.columns, env=env)
    if isinstance(given, Demonstrator):
        if has_policy:
            log.info("this site has a policy already, so its controller is not cloned")
            return None
        log.info("logging %d steps of the controller %s before joining", CONTROLLER_STEPS, name)
    return given


def dealt(
    names: Sequence[str],
    agents: int,
    spaces: Spaces,
    consecutive: bool = False,
    columns: Sequence[str] = (),
    bridged: bool = False,
) -> dict[int, Logs | str]:
    """Return the logs, or the name of the controller, of each agent that has either.

    `names` has one entry for each agent, or one for all. The rows of logs for all are dealt out:
    in turn, or in `consecutive` stretches, which a history and replay need. `columns` is the
    setting of that name, for the entries that are tables. With `bridged`, the environments have
    a Python of their own, and so only they can tell whether a controller exists.
    """
    entries = [
        name if bridged and names_controller(name) else opened(name, spaces, consecutive, columns)
        for name in names
    ]
    if not entries:
        return {}
    is_for_all = len(names) == 1
    by_agent: dict[int, Logs | str] = {}
    for agent in range(agents):
        index = agent % len(names)
        demos = entries[index]
        if is_for_all and isinstance(demos, Logs):
            demos = _share_of(demos, agent, agents, consecutive)
        if isinstance(demos, Demonstrator | str):
            by_agent[agent] = names[index]
        elif demos is not None:
            by_agent[agent] = demos
    return by_agent


def _share_of(logs: Logs, agent: int, agents: int, consecutive: bool) -> Logs | None:
    """Return an agent's rows of the logs, or None if there are too few for it to get any."""
    all_rows = np.arange(len(logs.choices))
    if agent:
        logs = logs._replace(doubt="")  # The first agent says it for all.
    rows = np.array_split(all_rows, agents)[agent] if consecutive else all_rows[agent::agents]
    return logs.rows(rows) if len(rows) else None


def demonstrated(
    demos: Logs | Demonstrator | None,
    env: Env,
    seed: int | None,
    agent: int,
    fallback: Fallback | None = None,
) -> Logs | None:
    """Run a controller until its log is full, and return that. Logs come back as they are.

    It runs in the agent's own environment, because there may be no way to make a second one. If it
    is the `fallback`'s controller too, these episodes begin that one's record.
    """
    if not isinstance(demos, Demonstrator):
        return demos
    own_seed = int(Stream.DEMOS.generator(seed, agent).integers(SEEDS))
    if fallback and fallback.name != demos.name:
        fallback = None
    env, observation = reseeded(with_every_info(env) if fallback else env, own_seed)

    def act(player: int, view: View, starting: bool) -> Sample:
        return demos.act(view.observation, view.legal, starting)

    while True:
        solo = Solo(env, observation)
        for steps in episode_steps(solo, act):
            step = steps[0]
            truncated = step.over and not step.terminated
            demos.observe(step.reward, solo.observation, step.terminated, truncated)
            if fallback and math.isfinite(step.reward):
                fallback.observe(step.reward, step.info, step.over)
            if demos.full:
                return demos.logs()
        observation, _ = env.reset()
