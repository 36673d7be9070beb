"""The interface of an engine, which decides where a run's agents live.

An engine is a `Transport`, which delivers the server's requests to the agents, with a life cycle
around it. A run calls `open`, perhaps `open_demos`, and `start`. It then exchanges messages and
calls `save` from time to time, and ends with `close`.
"""

import logging
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

from fednpg.arrays import Saved
from fednpg.envs.checking import EnvCheck
from fednpg.errors import InputError
from fednpg.federation.cohort import Transport
from fednpg.federation.spec import Spec
from fednpg.federation.standing import Standing
from fednpg.policy.spaces import Spaces

# A served run's folder, and each of its sites' folders, holds the run's id in this file.
RUN_ID = "federation-id.txt"
# A run that had sites before it had an id gets an id with this prefix. Only such a run can own a
# site's folder that holds no id.
LATE_ID = "late-"

_MOST_NAMED_AGENTS = 8  # A warning names this many agents, and counts the rest.
_WAIT_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Engine(Transport):
    """A run's agents, wherever they live. As a context manager, it closes at the end of the block.

    Attributes:
        members: What messages to the user call the agents.
        names: The sites' names, in the order of their agents. It is empty if there are no sites.
        has_demos: Whether any agent has demonstrations. It is known after `open`.
    """

    has_demos = False
    members = "agents"
    names: Sequence[str] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(finished=kind is None)

    @abstractmethod
    def open(self, expected: Spaces | None) -> Sequence[EnvCheck]:
        """Make the environments, or wait for the sites that have them, and describe each one.

        `expected` is the spaces of a saved policy, for an engine that can turn an agent away.
        """

    def open_demos(self, spaces: Spaces) -> None:
        """Get the agents' demonstrations ready. Only a new run calls this, before `start`."""

    @abstractmethod
    def start(self, spec: Spec, saved: Saved) -> None:
        """Create the agents. `saved` is what `save` returned, or is empty for a new run."""

    @abstractmethod
    def save(self, iteration: int, since: int) -> Saved:
        """Return the state that each of the owner's own agents had before this iteration.

        It leaves out the chunks of stored steps that the states from before `since` had already.
        """

    @abstractmethod
    def standings(self) -> list[Standing]:
        """Tell how each agent is doing, as far as this process may know it."""

    def halt(self) -> None:
        """Drop the work in hand when a run ends early, so that `save` and `close` can follow."""

    def wait(self) -> None:
        """Block until enough agents are available for an iteration."""
        last_reported = None
        while True:
            ready = len(self.available())
            if ready >= self.minimum:
                return
            if ready != last_reported:
                text = "waiting: %d %s are ready, and the minimum is %d"
                log.warning(text, ready, self.members, self.minimum)
                last_reported = ready
            time.sleep(_WAIT_POLL_SECONDS)

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Release everything. `finished` is false after an error or an interrupt."""


def common_spaces(checks: Sequence[EnvCheck]) -> Spaces:
    """Return the spaces that all the environments share, or raise `InputError` if they differ.

    The result has action masks if any of the environments has.
    """
    expected = checks[0].spaces
    for agent, check in enumerate(checks):
        if check.spaces != expected:
            raise InputError(f"agent 0 has {expected}, but agent {agent} has {check.spaces}")
    return replace(expected, masked=any(check.spaces.masked for check in checks))


def announce(notices: Mapping[int, str | None], names: Sequence[str] = ()) -> None:
    """Log each distinct notice as one warning, which lists the agents that it is about.

    Args:
        notices: What there is to say of each agent, or None if there is nothing.
        names: The sites' names, in the order of their agents, if the agents are at sites.
    """
    distinct = dict.fromkeys(notice for notice in notices.values() if notice)
    for notice in distinct:
        agents = [agent for agent in sorted(notices) if notices[agent] == notice]
        log.warning("%s: %s", _list_agents(agents, names), notice)


def _list_agents(agents: Sequence[int], names: Sequence[str]) -> str:
    named = agents[:_MOST_NAMED_AGENTS]
    labels = [f"{agent} (site {names[agent]!r})" if names else str(agent) for agent in named]
    noun = "agents" if len(agents) > 1 else "agent"
    text = f"{noun} {', '.join(labels)}"
    if len(agents) > len(named):
        text += f" and {len(agents) - len(named)} more"
    return text
