"""The agents of one process, whichever engine started it."""

import gc
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import cloudpickle

from fednpg.arrays import Saved
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.demos import demonstrated, opened
from fednpg.collectors.logs import Logs
from fednpg.config import Learning
from fednpg.envs.checking import EnvCheck, checked_env
from fednpg.envs.episodes import Episode, Frame, Trial, play
from fednpg.envs.interface import GlobalState, seed_globals, spaces_of
from fednpg.envs.making import Source
from fednpg.envs.naming import Env
from fednpg.envs.world import World, players_of
from fednpg.errors import AgentError, FedNPGError, InputError, describe
from fednpg.federation.spec import Spec
from fednpg.policy.spaces import Spaces

if TYPE_CHECKING:
    from fednpg.collectors.world import Rollouts
    from fednpg.federation.client import Client

PIECE_SECONDS = 0.2

A = TypeVar("A")
R = TypeVar("R")
HostCall = Callable[["Host", int, A], R]  # one of `Host`'s, which takes an agent and an argument


class Recipe(NamedTuple):
    source: bytes  # pickled by the owner's own process, never read from a file or another site
    seed: int | None
    stored: Spaces | None = None  # those of the policy that the run starts from


@dataclass(frozen=True)
class Failure:
    cause: str
    bad_input: bool = False

    def error(self, agent: int) -> FedNPGError:
        return (InputError if self.bad_input else AgentError)(f"agent {agent}: {self.cause}")


@dataclass(frozen=True)
class Piece(Generic[R]):
    """Some of the results of a long job. Each piece has its own `timeout`."""

    results: list[R]
    last: bool


@contextmanager
def _uncollected() -> Iterator[None]:
    """Imports and compilation make many objects that last, which collections would only walk."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Host:
    def __init__(self) -> None:
        self._sources: dict[int, Source] = {}
        self._envs: dict[int, Env] = {}
        self._collectors: dict[int, Collector] = {}
        self._agents: dict[int, Client] = {}
        self._logs: dict[int, Logs | None] = {}
        self._jobs: dict[int, tuple[Iterator[object], GlobalState]] = {}
        self._spec: Spec | None = None
        self._rollouts: Rollouts | None = None  # of a world, whose players are all here
        self._warmed_up: set[int] = set()  # sizes of batch

    def call(self, method: HostCall[A, R], agent: int, argument: A) -> R | Failure:
        try:
            return method(self, agent, argument)
        except (Exception, SystemExit) as error:
            return Failure(self._explain(agent, error), isinstance(error, InputError))

    def open(self, agent: int, recipe: Recipe) -> EnvCheck:
        env = self._make(agent, recipe)
        if isinstance(env, World):
            env.suit(recipe.stored)
        self._envs[agent], check = checked_env(env, recipe.seed, agent)
        for player in range(check.players):
            self._envs[player], self._sources[player] = self._envs[agent], self._sources[agent]
        # As Gymnasium's own classes, which any process can read.
        return replace(check, spaces=Spaces.from_description(check.spaces.describe()))

    def open_demos(self, agent: int, argument: tuple[Logs | str, int]) -> None:
        (given, seed), env = argument, self._envs[agent]
        demos = opened(given, spaces_of(env)) if isinstance(given, str) else given
        self._logs[agent] = demonstrated(demos, env, seed, agent)

    def start(self, agent: int, argument: tuple[Learning, Saved]) -> Piece[str]:
        with _uncollected():  # they load Numba and JAX, which `play` does without
            from fednpg.collectors.choice import chosen_collector
            from fednpg.collectors.world import PlayerCollector, Rollouts
            from fednpg.federation.client import Client
            from fednpg.federation.dry_run import warm_up

        (learning, saved), env = argument, self._envs[agent]
        self._spec = self._spec or Spec(learning, spaces_of(env))
        if players_of(env):
            self._rollouts = self._rollouts or Rollouts(env, learning, self._policies)
            self._collectors[agent] = PlayerCollector(self._rollouts, agent)
        else:
            self._collectors[agent] = chosen_collector(
                self._sources[agent], env, learning, learning.seed, agent, learning.measured
            )
        self._agents[agent] = Client(agent, self._spec, self._collectors[agent], learning.seed)
        self._agents[agent].logs = self._logs.pop(agent, None)
        if learning.steps_of(agent) not in self._warmed_up:
            self._warmed_up.add(learning.steps_of(agent))
            with _uncollected():
                warm_up(self._agents[agent].agent)
        return self._paused(agent, self._agents[agent].restore(saved)) if saved else Piece([], True)

    def players(self, agent: int, recipe: Recipe) -> int:
        """The next `play` takes the environment that this has made."""
        return players_of(self._for_play(agent, recipe))

    def play(self, agent: int, argument: tuple[Recipe, Trial]) -> Piece[Episode | Frame]:
        recipe, trial = argument

        def job() -> Iterator[Episode | Frame | None]:
            yield from play(trial, env)
            self.close(agent, None)

        env = self._for_play(agent, recipe)
        return self._paused(agent, job())

    def advance(self, agent: int, _: None) -> Piece[Any]:
        """Carry a long job on for a moment. It yields None where it has no result."""
        job, state = self._jobs.pop(agent)
        state.restore()
        results, end = [], time.monotonic() + PIECE_SECONDS
        for result in job:
            if result is not None:
                results.append(result)
            if time.monotonic() > end:
                return self._paused(agent, job, results)
        return Piece(results, last=True)

    def handle(self, agent: int, request: bytes) -> bytes:
        return self._agents[agent].handle(request)

    def save(self, agent: int, iteration: int) -> Saved:
        world = (
            {"collector": self._rollouts.save(iteration)} if self._rollouts and not agent else {}
        )
        return self._agents[agent].save(iteration) | world

    def close(self, agent: int, _: None) -> None:
        for held in (self._collectors, self._envs):
            if agent in held:
                with suppress(Exception, SystemExit):  # its work is done; the rest must close too
                    held.pop(agent).close()

    def _explain(self, agent: int, error: BaseException) -> str:
        return self._sources[agent].explain(error) if agent in self._sources else describe(error)

    def _make(self, agent: int, recipe: Recipe) -> Env:
        # For what a module draws as it is imported.
        seed_globals(secrets.randbits(63) if recipe.seed is None else recipe.seed)
        self._sources[agent] = cloudpickle.loads(recipe.source)
        self._envs[agent] = self._sources[agent].make(recipe.seed, agent)
        return self._envs[agent]

    def _for_play(self, agent: int, recipe: Recipe) -> Env:
        try:
            return self._envs[agent] if agent in self._envs else self._make(agent, recipe)
        except Exception as error:
            raise InputError(self._explain(agent, error)) from None

    def _policies(self, asker: int) -> tuple[int, Callable[[int], Behaviour]]:
        """The others have yet to hear of this iteration, and those not drawn never will."""
        shared = self._agents[asker].replica.shared
        return shared.iteration, lambda agent: self._agents[agent].agent.behaviour(shared)

    def _paused(
        self, agent: int, job: Iterator[R | None], results: list[R] | None = None
    ) -> Piece[R]:
        self._jobs[agent] = job, GlobalState.now()
        return Piece(results or [], last=False)
