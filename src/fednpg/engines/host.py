"""The agents that live in one worker process, whichever engine started that process.

An engine drives a worker by sending it a method of `Host`, and an argument for each agent. So every
such method has the same shape: it takes an agent's number and one argument.

A long job, such as an evaluation or the replay of an episode, runs in short slices. The engine's
timeout holds for each slice, so it bounds a hang and not the length of the job.
"""

import gc
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import cloudpickle

from fednpg.arrays import Saved
from fednpg.collectors.base import Behaviour, Collector
from fednpg.collectors.demos import demonstrated, opened
from fednpg.collectors.fallback import Safeguards
from fednpg.collectors.logs import Logs
from fednpg.config import NO_DEMOS, Learning
from fednpg.envs.checking import EnvCheck, checked_env
from fednpg.envs.episodes import Episode, Frame, Trial, play
from fednpg.envs.interface import GlobalState, seed_globals, spaces_of
from fednpg.envs.making import Source
from fednpg.envs.naming import Env
from fednpg.envs.world import World, players_of
from fednpg.errors import AgentError, FedNPGError, InputError, describe
from fednpg.federation.spec import Spec
from fednpg.federation.standing import Standing
from fednpg.limits import Limits
from fednpg.policy.spaces import Spaces

if TYPE_CHECKING:
    from fednpg.collectors.world import Rollouts
    from fednpg.federation.client import Client

SLICE_SECONDS = 0.2  # A long job reports back after running for this long.

Argument = TypeVar("Argument")
Result = TypeVar("Result")
HostMethod = Callable[["Host", int, Argument], Result]


class EnvRequest(NamedTuple):
    """What a worker needs to make an agent's environment.

    Attributes:
        source: The environment's `Source`, pickled. The owner's own process pickles it, and it is
            never read from a file or from another site.
        seed: The run's seed, or None if the environment is to use the system's entropy.
        stored_spaces: The spaces of the policy that the run starts from, if there is one.
    """

    source: bytes
    seed: int | None
    stored_spaces: Spaces | None = None


class Guarding(NamedTuple):
    """An agent's limits, and the name of its fallback's controller."""

    limits: Limits = {}  # noqa: RUF012
    fallback: str = NO_DEMOS


@dataclass(frozen=True)
class Failure:
    """An error in a worker, reduced to text so that it can pass between processes."""

    cause: str
    bad_input: bool = False

    def error(self, agent: int) -> FedNPGError:
        """Return the exception that reports this as a failure of the agent."""
        kind = InputError if self.bad_input else AgentError
        return kind(f"agent {agent}: {self.cause}")


@dataclass(frozen=True)
class Progress(Generic[Result]):
    """The results of one slice of a long job. Until it is finished, `Host.advance` gives more."""

    results: list[Result]
    finished: bool


class Host:
    """The environments and agents of one process, each under its agent's number."""

    def __init__(self) -> None:
        self._sources: dict[int, Source] = {}
        self._envs: dict[int, Env] = {}
        self._collectors: dict[int, Collector] = {}
        self._agents: dict[int, Client] = {}
        self._logs: dict[int, Logs | None] = {}
        # A paused job is kept with the state that the global random generators had at the pause.
        self._jobs: dict[int, tuple[Iterator[object], GlobalState]] = {}
        self._safeguards: dict[int, Safeguards] = defaultdict(Safeguards)
        self._spec: Spec | None = None
        # In a PettingZoo world all the players live in this process, and share its rollouts.
        self._rollouts: Rollouts | None = None
        self._compiled_batch_sizes: set[int] = set()

    def call(
        self, method: HostMethod[Argument, Result], agent: int, argument: Argument
    ) -> Result | Failure:
        """Run one of the methods below for an agent, and return any error as a `Failure`."""
        try:
            return method(self, agent, argument)
        except (Exception, SystemExit) as error:
            return Failure(self._explain(agent, error), bad_input=isinstance(error, InputError))

    def open(self, agent: int, request: EnvRequest) -> EnvCheck:
        """Make and check an agent's environment. A world becomes that of all its players."""
        env = self._make(agent, request)
        if isinstance(env, World):
            env.suit(request.stored_spaces)
        env, check = checked_env(env, request.seed, agent)
        self._envs[agent] = env
        for player in range(check.players):
            self._envs[player] = env
            self._sources[player] = self._sources[agent]
        # The spaces are rebuilt from Gymnasium's own classes, which any process can unpickle.
        return replace(check, spaces=Spaces.from_description(check.spaces.describe()))

    def guard(self, agent: int, guarding: Guarding) -> None:
        """Give an agent its safeguards, after `open` and before anything else."""
        self._safeguards[agent] = Safeguards.in_env(self._envs[agent], *guarding)

    def open_demos(self, agent: int, argument: tuple[Logs | str, int]) -> None:
        """Keep an agent's demonstrations for `start`.

        The argument is its logs, or the name of a controller to run and log, and the run's seed.
        """
        given, seed = argument
        env = self._envs[agent]
        demos = opened(given, spaces_of(env), env=env) if isinstance(given, str) else given
        self._logs[agent] = demonstrated(demos, env, seed, agent, self._safeguards[agent].fallback)

    def start(self, agent: int, argument: tuple[Learning, Saved]) -> Progress[str]:
        """Create an agent from the settings and its saved state, which is empty in a new run.

        Restoring a state replays the episode in progress. That is a long job, whose results are
        notices for the user.
        """
        # These modules load Numba and JAX, which a worker that only evaluates does without.
        with _without_garbage_collection():
            from fednpg.federation.client import Client
            from fednpg.federation.dry_run import warm_up

        learning, saved = argument
        if self._spec is None:
            self._spec = Spec(learning, spaces_of(self._envs[agent]))
        collector = self._new_collector(agent, learning)
        self._collectors[agent] = collector
        limits = self._safeguards[agent].limits
        client = Client(agent, self._spec, collector, learning.seed, limits=limits)
        client.take_logs(self._logs.pop(agent, None))
        self._agents[agent] = client

        batch_size = learning.steps_of(agent)
        if batch_size not in self._compiled_batch_sizes:
            self._compiled_batch_sizes.add(batch_size)
            with _without_garbage_collection():
                warm_up(client.agent)

        if saved:
            return self._pause(agent, client.restore(saved), results=[])
        return Progress(results=[], finished=True)

    def players(self, agent: int, request: EnvRequest) -> int:
        """Count the players of a world, or return 0 for any other environment.

        The agent's next `play` takes over the environment that this makes.
        """
        return players_of(self._env_for_play(agent, request))

    def play(self, agent: int, argument: tuple[EnvRequest, Trial]) -> Progress[Episode | Frame]:
        """Begin a long job that plays a trial's episodes, and then closes their environment."""
        request, trial = argument
        env = self._env_for_play(agent, request)

        def job() -> Iterator[Episode | Frame | None]:
            yield from play(trial, env)
            self.close(agent, None)

        return self._pause(agent, job(), results=[])

    def advance(self, agent: int, _: None) -> Progress[Any]:
        """Run the next slice of an agent's long job.

        A job is an iterator. It yields None where it can be paused but has no result.
        """
        job, generators = self._jobs.pop(agent)
        generators.restore()
        results = []
        deadline = time.monotonic() + SLICE_SECONDS
        for result in job:
            if result is not None:
                results.append(result)
            if time.monotonic() > deadline:
                return self._pause(agent, job, results)
        return Progress(results, finished=True)

    def handle(self, agent: int, request: bytes) -> bytes:
        """Return an agent's reply to a request from the server."""
        return self._agents[agent].handle(request)

    def standing(self, agent: int, _: None) -> Standing:
        """Tell how an agent is doing."""
        return Standing.of(str(agent), self._agents[agent].agent, self._safeguards[agent].fallback)

    def save(self, agent: int, argument: tuple[int, int]) -> Saved:
        """Return an agent's state, as `Engine.save` asks. Agent 0's includes that of any world."""
        iteration, since = argument
        world = {}
        if self._rollouts is not None and agent == 0:
            world["collector"] = self._rollouts.save(iteration)
        return self._agents[agent].save(iteration, since) | world

    def close(self, agent: int, _: None) -> None:
        """Close an agent's collector and its environment."""
        for held in (self._collectors, self._envs):
            if agent in held:
                # An error no longer matters to the run, and must not keep the rest from closing.
                with suppress(Exception, SystemExit):
                    held.pop(agent).close()

    def _explain(self, agent: int, error: BaseException) -> str:
        if agent in self._sources:
            return self._sources[agent].explain(error)
        return describe(error)

    def _make(self, agent: int, request: EnvRequest) -> Env:
        # Unpickling imports the user's modules, which may draw from the global generators.
        seed_globals(secrets.randbits(63) if request.seed is None else request.seed)
        self._sources[agent] = cloudpickle.loads(request.source)
        self._envs[agent] = self._sources[agent].make(request.seed, agent)
        return self._envs[agent]

    def _env_for_play(self, agent: int, request: EnvRequest) -> Env:
        if agent in self._envs:
            return self._envs[agent]
        try:
            return self._make(agent, request)
        except Exception as error:
            raise InputError(self._explain(agent, error)) from None

    def _new_collector(self, agent: int, learning: Learning) -> Collector:
        # As in `start`, a worker that only evaluates does without these modules.
        with _without_garbage_collection():
            from fednpg.collectors.choice import chosen_collector
            from fednpg.collectors.world import PlayerCollector, Rollouts

        env = self._envs[agent]
        safeguards = self._safeguards[agent]
        if not players_of(env):
            return chosen_collector(
                self._sources[agent],
                env,
                learning,
                learning.seed,
                agent,
                learning.measured,
                safeguards,
            )
        if self._rollouts is None:
            self._rollouts = Rollouts(env, learning, self._policies, list(safeguards.limits))
        return PlayerCollector(self._rollouts, agent)

    def _policies(self, asker: int) -> tuple[int, Callable[[int], Behaviour]]:
        """Return the iteration that `asker` is in, and a function that gives each player's policy.

        Every policy comes from the asker's copy of the shared state. The other players have yet to
        hear of this iteration, and those that were not drawn for it never will.
        """
        shared = self._agents[asker].replica.shared
        return shared.iteration, lambda agent: self._agents[agent].agent.behaviour(shared)

    def _pause(
        self, agent: int, job: Iterator[Result | None], results: list[Result]
    ) -> Progress[Result]:
        """Keep a job for the next `advance`, and return the results of its last slice."""
        self._jobs[agent] = job, GlobalState.now()
        return Progress(results, finished=False)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector around imports or compilation.

    Those make many objects that last, which a collection would walk through for nothing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
