"""Engines whose agents all belong to one owner, and live in workers that each run a `Host`."""

import os
import socket
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from fednpg.aggregation.privacy import privacy_of
from fednpg.arrays import Saved
from fednpg.collectors.demos import dealt
from fednpg.combinations import check_world
from fednpg.config import Settings
from fednpg.engines.base import Engine, announce
from fednpg.engines.host import A, Host, HostCall, Piece, R, Recipe
from fednpg.envs.checking import EnvCheck
from fednpg.envs.episodes import Episode, Frame, Trial
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces

START_SECONDS = 60.0  # a worker's imports and compilation, which `timeout` does not count
CLOSE_SECONDS = 5.0  # for each agent to be saved or closed, once the run is ending


class WorkerPool(Engine):
    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        self.settings = settings
        self.agents = list(range(settings.agents))
        self._halted, self._played = False, False
        self._with_demos: list[int] = []
        self._players, self._registered = 0, isinstance(sources[0].recipe, EnvSpec)
        try:
            distinct = {id(source): source for source in sources}
            pickled = {key: cloudpickle.dumps(source) for key, source in distinct.items()}
        except Exception as error:
            raise InputError(
                f"the environment's factory cannot be sent to a worker: {error}"
            ) from error
        self.sources = {agent: pickled[id(source)] for agent, source in enumerate(sources)}
        seed = privacy_of(settings).episode_seed(settings.seed)
        self.recipes = {agent: Recipe(source, seed) for agent, source in self.sources.items()}

    @abstractmethod
    def call(
        self, method: HostCall[A, R], arguments: Mapping[int, A], seconds: float
    ) -> dict[int, R]:
        """Run a method of `Host` for some agents, giving each `seconds`. Raise any `Failure`."""

    @abstractmethod
    def stop_workers(self) -> None: ...

    def keep_one_worker(self) -> None:
        """That of agent 0, for all agents."""

    def open(self, expected: Spaces | None) -> list[EnvCheck]:
        """A factory may give a world, of which there must be only one, so agent 0 goes first."""
        seconds = self.settings.timeout + START_SECONDS
        first = self.recipes[0]._replace(stored=expected)
        checks = {} if self._registered else self.call(Host.open, {0: first}, seconds)
        if not (checks and checks[0].players):
            rest = {agent: it for agent, it in self.recipes.items() if agent not in checks}
            checks |= self.call(Host.open, rest, seconds)
        if players := max(it.players for it in checks.values()):
            check_world(self.settings, alike=len(set(self.sources.values())) == 1)
            self._players, self.agents = players, list(range(players))
            checks = dict.fromkeys(self.agents, checks[0])
            self.keep_one_worker()
        announce({agent: check.fault for agent, check in checks.items()})
        return [checks[agent] for agent in self.agents]

    def open_demos(self, spaces: Spaces) -> bool:
        own = dealt(self.settings.demos, len(self.agents), spaces, self.settings.history)
        if self._players and any(isinstance(it, str) for it in own.values()):
            raise InputError(
                "a controller cannot step a world without the other players; give --demos its logs"
            )
        self._with_demos = list(own)
        arguments = {agent: (it, self.settings.seed) for agent, it in own.items()}
        self.call(Host.open_demos, arguments, 8 * self.settings.timeout)  # as for so many batches
        return bool(own)

    def with_demos(self) -> dict[int, int]:
        return dict.fromkeys(self._with_demos, min(self.min_sites, len(self.agents)))

    def start(self, spec: Spec, saved: Saved) -> None:
        arguments = {agent: (spec.learning, saved.get(str(agent), {})) for agent in self.agents}
        announce(dict(self._stream(Host.start, arguments, START_SECONDS)))

    def players(self) -> int:
        """Of agent 0's environment, if that is a world. Call it just before its first `play`."""
        if self._registered:
            return 0
        recipe = Recipe(self.sources[0], self.settings.seed)
        return self.call(Host.players, {0: recipe}, self.settings.timeout + START_SECONDS)[0]

    def play(self, agent: int, trial: Trial) -> Iterator[Episode | Frame]:
        """In a new environment like this agent's. The pool must not also train."""
        grace, self._played = 0 if self._played else START_SECONDS, True
        argument = Recipe(self.sources[agent], self.settings.seed), trial
        return (result for _, result in self._stream(Host.play, {agent: argument}, grace))

    def available(self) -> list[int]:
        return self.agents

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        return self.call(Host.handle, requests, self.settings.timeout)

    def save(self, iteration: int) -> Saved:
        seconds = CLOSE_SECONDS if self._halted else self.settings.timeout + START_SECONDS
        trees = self.call(Host.save, dict.fromkeys(self.agents, iteration), seconds)
        return {str(agent): tree for agent, tree in trees.items()}

    def halt(self) -> None:
        self._halted = True

    def close(self, finished: bool) -> None:
        try:
            self.halt()
            self.close_environments()
        finally:
            self.stop_workers()

    def close_environments(self) -> None:
        with suppress(FedNPGError):  # the run is saved, whatever an environment does now
            self.call(Host.close, dict.fromkeys(self.agents), CLOSE_SECONDS)

    def _stream(
        self, method: HostCall[A, Piece[R]], arguments: Mapping[int, A], grace: float
    ) -> Iterator[tuple[int, R]]:
        """Run a long job of `Host`. Its first piece has `grace` seconds more."""
        pieces = self.call(method, arguments, self.settings.timeout + grace)
        while pieces:
            yield from ((agent, it) for agent, piece in pieces.items() for it in piece.results)
            unfinished = {agent: None for agent, piece in pieces.items() if not piece.last}
            pieces = self.call(Host.advance, unfinished, self.settings.timeout)


LOCAL = "local"  # Ray's name for a new cluster on this machine


def chosen_address(settings: Settings) -> str:
    return settings.ray_address or os.environ.get("RAY_ADDRESS") or LOCAL


def why_unreachable(address: str) -> str | None:
    """Ray itself would retry for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError, ValueError) as error:
        return str(error)
    return None
