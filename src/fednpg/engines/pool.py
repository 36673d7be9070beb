"""What the local engine and the Ray engine have in common.

Their agents all belong to one owner, and live in workers that each run a `Host`. The functions at
the end are about Ray's address. They are here so that a resume can call them without Ray installed.
"""

import os
import socket
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from fednpg.aggregation.privacy import privacy_of
from fednpg.arrays import Saved
from fednpg.collectors.demos import dealt, names_controller
from fednpg.combinations import check_world
from fednpg.config import NO_DEMOS, Settings
from fednpg.engines.base import Engine, announce
from fednpg.engines.host import Argument, EnvRequest, Guarding, Host, HostMethod, Progress, Result
from fednpg.envs.checking import EnvCheck
from fednpg.envs.episodes import Episode, Frame, Trial
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError
from fednpg.federation.spec import Spec
from fednpg.federation.standing import Standing
from fednpg.policy.spaces import Spaces

# A worker gets this long for its imports and compilation, on top of the setting `timeout`.
START_SECONDS = 60.0
# Once a run is ending, each agent gets this long to be saved, and again to be closed.
CLOSE_SECONDS = 5.0
# Logging a controller's demonstrations may take as long as this many batches.
_DEMOS_BATCHES = 8

LOCAL = "local"  # This is the address at which Ray starts a new cluster on this machine.
_CONNECT_SECONDS = 10


class WorkerPool(Engine):
    """An engine whose agents live in workers. A subclass has the workers, and implements `call`.

    Args:
        settings: The run's settings.
        sources: How to make each agent's environment.

    Attributes:
        agents: The agents' numbers. In a world, `open` sets them to those of its players.
        sources: Each agent's source, pickled.
        env_requests: What each agent's worker is sent, to make the environment that it trains in.
    """

    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        self.settings = settings
        self.has_demos = bool(settings.demos)
        self.agents = list(range(settings.agents))
        self.sources = _pickled(sources)
        seed = privacy_of(settings).episode_seed(settings.seed)
        self.env_requests = {
            agent: EnvRequest(source, seed) for agent, source in self.sources.items()
        }
        # A factory may make a PettingZoo world, but a registered Gymnasium id cannot.
        self._may_be_world = not isinstance(sources[0].recipe, EnvSpec)
        self._is_world = False
        self._agents_with_demos: list[int] = []
        self._halted = False
        self._has_played = False

    @abstractmethod
    def call(
        self,
        method: HostMethod[Argument, Result],
        arguments: Mapping[int, Argument],
        seconds: float,
    ) -> dict[int, Result]:
        """Run a method of `Host` for some agents, and return each one's result.

        A `Failure` is raised as its error.

        Args:
            method: The method, such as `Host.handle`.
            arguments: The argument of each agent for which it is to run.
            seconds: The time that it may take for each agent.
        """

    @abstractmethod
    def stop_workers(self) -> None:
        """End every worker, whatever it is doing."""

    def keep_one_worker(self) -> None:
        """Stop every worker but that of agent 0, which then holds all the agents."""

    def open(self, expected: Spaces | None) -> list[EnvCheck]:
        """Make and check each agent's environment, or the one world that all of them share."""
        seconds = self.settings.timeout + START_SECONDS
        checks: dict[int, EnvCheck] = {}
        if self._may_be_world:
            # A world must be made only once, so agent 0 goes first and finds out if it has one.
            first = self.env_requests[0]._replace(stored_spaces=expected)
            checks = self.call(Host.open, {0: first}, seconds)
        first_is_world = 0 in checks and checks[0].players > 0
        if not first_is_world:
            rest = {
                agent: request
                for agent, request in self.env_requests.items()
                if agent not in checks
            }
            checks |= self.call(Host.open, rest, seconds)

        players = max(check.players for check in checks.values())
        if players:
            self._become_world(players)
            checks = dict.fromkeys(self.agents, checks[0])
        if self.guardings:
            self.call(Host.guard, self.guardings, seconds)
        announce({agent: check.fault for agent, check in checks.items()})
        return [checks[agent] for agent in self.agents]

    @property
    def guardings(self) -> dict[int, Guarding]:
        """The limits and the fallback of each agent that has either."""
        names = self.settings.fallback or (NO_DEMOS,)
        guardings = {
            agent: Guarding(self.settings.limits_of(agent), fallback=names[agent % len(names)])
            for agent in self.agents
        }
        return {agent: own for agent, own in guardings.items() if own != Guarding()}

    def standings(self) -> list[Standing]:
        """Ask the workers how their agents are doing. Those of a dead one are not connected."""
        found = self.call(Host.standing, dict.fromkeys(self.agents), self.settings.timeout)
        return [found.get(agent) or Standing(str(agent), connected=False) for agent in self.agents]

    def open_demos(self, spaces: Spaces) -> None:
        """Give each agent its logs, or have it log its controller."""
        settings = self.settings
        consecutive = settings.replay or settings.history > 0
        bridged = bool(settings.env_python)
        demos = dealt(
            settings.demos, len(self.agents), spaces, consecutive, settings.columns, bridged
        )
        self._agents_with_demos = list(demos)
        arguments = {agent: (given, self.settings.seed) for agent, given in demos.items()}
        self.call(Host.open_demos, arguments, _DEMOS_BATCHES * self.settings.timeout)

    def with_demos(self) -> dict[int, int]:
        """Return the agents that have logs, each with the smallest secure sum that it adds to."""
        smallest_sum = min(self.min_sites, len(self.agents))
        return dict.fromkeys(self._agents_with_demos, smallest_sum)

    def start(self, spec: Spec, saved: Saved) -> None:
        """Create the agents in their workers, and warn of any whose episode does not replay."""
        arguments = {agent: (spec.learning, saved.get(str(agent), {})) for agent in self.agents}
        notices = dict(self._run_long_job(Host.start, arguments, START_SECONDS))
        announce(notices)

    def players(self) -> int:
        """Count the players of agent 0's environment, or return 0 if that is not a world.

        This makes the environment, so call it just before agent 0's first `play`.
        """
        if not self._may_be_world:
            return 0
        request = EnvRequest(self.sources[0], self.settings.seed)
        counts = self.call(Host.players, {0: request}, self.settings.timeout + START_SECONDS)
        return counts[0]

    def play(self, agent: int, trial: Trial) -> Iterator[Episode | Frame]:
        """Yield a trial's episodes and frames, from a new environment like this agent's.

        A pool that plays must not also train.
        """
        extra_seconds = 0 if self._has_played else START_SECONDS
        self._has_played = True
        request = EnvRequest(self.sources[agent], self.settings.seed)
        results = self._run_long_job(Host.play, {agent: (request, trial)}, extra_seconds)
        return (result for _, result in results)

    def available(self) -> list[int]:
        """Return all the agents."""
        return self.agents

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Return each agent's reply to its request."""
        return self.call(Host.handle, requests, self.settings.timeout)

    def save(self, iteration: int, since: int) -> Saved:
        """Return each agent's state before this iteration, under its number as text."""
        seconds = CLOSE_SECONDS if self._halted else self.settings.timeout + START_SECONDS
        states = self.call(Host.save, dict.fromkeys(self.agents, (iteration, since)), seconds)
        return {str(agent): state for agent, state in states.items()}

    def halt(self) -> None:
        """Note that the run is ending, so that `save` waits only briefly."""
        self._halted = True

    def close(self, finished: bool) -> None:
        """Close the environments, as far as that can be done, and stop the workers."""
        try:
            self.halt()
            self.close_environments()
        finally:
            self.stop_workers()

    def close_environments(self) -> None:
        """Have the workers close their environments."""
        with suppress(FedNPGError):  # The run is saved already, whatever an environment does now.
            self.call(Host.close, dict.fromkeys(self.agents), CLOSE_SECONDS)

    def _become_world(self, players: int) -> None:
        """Check that the settings suit a world, and have one agent for each of its players."""
        all_alike = len(set(self.sources.values())) == 1
        if any(map(names_controller, (*self.settings.demos, *self.settings.fallback))):
            raise InputError(
                "a controller cannot step a world without the other players, and so is no "
                "fallback there; give --demos its logs"
            )
        check_world(self.settings, alike=all_alike)
        self._is_world = True
        self.agents = list(range(players))
        self.keep_one_worker()

    def _run_long_job(
        self,
        method: HostMethod[Argument, Progress[Result]],
        arguments: Mapping[int, Argument],
        extra_seconds: float,
    ) -> Iterator[tuple[int, Result]]:
        """Run a long job of `Host` slice by slice, and yield each result after its agent.

        Each slice has the run's timeout, and the first call has `extra_seconds` more.
        """
        slices = self.call(method, arguments, self.settings.timeout + extra_seconds)
        while slices:
            for agent, progress in slices.items():
                for result in progress.results:
                    yield agent, result
            unfinished = [agent for agent, progress in slices.items() if not progress.finished]
            slices = self.call(Host.advance, dict.fromkeys(unfinished), self.settings.timeout)


def _pickled(sources: Sequence[Source]) -> dict[int, bytes]:
    """Pickle each agent's source. One that several agents share is pickled once."""
    distinct = {id(source): source for source in sources}
    try:
        pickles = {key: cloudpickle.dumps(source) for key, source in distinct.items()}
    except Exception as error:
        raise InputError(
            f"the environment's factory cannot be sent to a worker: {error}"
        ) from error
    return {agent: pickles[id(source)] for agent, source in enumerate(sources)}


def chosen_address(settings: Settings) -> str:
    """Return the Ray cluster's address from the settings or RAY_ADDRESS, or else `LOCAL`."""
    return settings.ray_address or os.environ.get("RAY_ADDRESS") or LOCAL


def why_unreachable(address: str) -> str | None:
    """Return why a Ray cluster's address takes no connection, or None if it does or has no port.

    Ray itself would retry for minutes.
    """
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not port.isdigit():
        return None
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
    except (OSError, OverflowError, ValueError) as error:
        return str(error)
    return None
