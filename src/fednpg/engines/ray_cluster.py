"""The engine that puts a run's agents in Ray actors, on a cluster with one owner.

Ray restarts a dead actor with no state, and says nothing. A worker that has lost its agents leaves
the federation until they are created again. They then start afresh, which the server treats like
any agent that was lost.
"""

import ipaddress
import logging
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray._private import ray_constants
from ray.exceptions import OutOfMemoryError, RayActorError

from fednpg.arrays import Saved
from fednpg.combinations import quorum
from fednpg.config import Learning, Settings
from fednpg.engines.host import Argument, Failure, Host, HostMethod, Result
from fednpg.engines.pool import LOCAL, START_SECONDS, WorkerPool, chosen_address, why_unreachable
from fednpg.engines.processes import cores, prepare_this_process
from fednpg.envs.making import Source
from fednpg.errors import AgentError, InputError
from fednpg.federation.spec import Spec

# A run ends if one worker dies more often than this, with no checkpoint of its agents in between.
MAX_DEATHS = 3
# A request of up to this size rides in the call, which is faster than Ray's object store.
_INLINE_BYTES = 4096
_ALWAYS_RESTART = -1  # This value of `max_restarts` tells Ray that there is no limit.
_ROUNDING = 1e-9  # Without this margin, three shares of 0.1 would not fit in 0.3.

_Call = Any  # A call is Ray's reference to a future result of `_Actor.run`.

log = logging.getLogger(__name__)


class _Actor:
    """The part of a worker that runs on the cluster. `paths` is the server's `sys.path`."""

    def __init__(self, paths: list[str]) -> None:
        prepare_this_process()
        sys.path.extend(path for path in paths if path not in sys.path)
        self._host = Host()
        self._opened = False

    def run(
        self, method: HostMethod[Argument, Result], positions: dict[int, int], *arguments: Argument
    ) -> dict[int, Result | Failure] | None:
        """Run a method of `Host` for some agents, or return None if Ray has restarted this actor.

        Args:
            method: The method, such as `Host.handle`.
            positions: For each agent, the index of its argument among `arguments`.
            arguments: The distinct arguments. Ray replaces a reference to its object store by the
                value only if the reference is an argument by itself, so they are not in a dict.
        """
        if method is Host.open:
            self._opened = True
        if not self._opened:
            return None
        return {
            agent: self._host.call(method, agent, arguments[position])
            for agent, position in positions.items()
        }


@dataclass
class _Worker:
    """The server's end of one actor.

    Attributes:
        actor: Ray's handle on the `_Actor`. It has no type, since Ray makes its methods as it runs.
        agents: The agents that live in it.
        revival: While it is down, the calls that create its agents again. Otherwise None.
        deaths: How often it has died since its agents were last saved.
    """

    actor: Any
    agents: list[int]
    revival: list[_Call] | None = None
    deaths: int = 0

    @property
    def is_up(self) -> bool:
        """Whether it has its agents, as far as the server knows."""
        return self.revival is None

    def submit(
        self, method: HostMethod[Argument, Result], arguments: Mapping[int, Argument]
    ) -> _Call:
        """Start a method for those of its agents that have an argument. A shared one goes once."""
        own = {agent: arguments[agent] for agent in self.agents if agent in arguments}
        distinct = {id(argument): argument for argument in own.values()}
        position_of = {key: position for position, key in enumerate(distinct)}
        positions = {agent: position_of[id(argument)] for agent, argument in own.items()}
        return self.actor.run.remote(method, positions, *distinct.values())


class RayEngine(WorkerPool):
    """Agents in Ray actors. A run goes on without a worker that dies, until Ray restarts it.

    If this process is connected to Ray already, the engine uses that connection and leaves it open.
    """

    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        super().__init__(settings, sources)
        self.minimum = quorum(settings, otherwise=1)
        self._spec: Spec | None = None  # It is None until the agents have started.
        self._owns_connection = not ray.is_initialized()
        self._workers: list[_Worker] = []
        try:
            if self._owns_connection:
                _connect(settings)
            count = _count_workers(settings)
        except InputError:
            self.stop_workers()
            raise

        make_remote = ray.remote(
            num_cpus=settings.ray_cpus, num_gpus=settings.ray_gpus, max_restarts=_ALWAYS_RESTART
        )
        remote_actor = make_remote(_Actor)
        paths = [os.path.abspath(path) for path in sys.path]
        self._workers = [
            _Worker(actor=remote_actor.remote(paths), agents=self.agents[index::count])
            for index in range(count)
        ]

    def start(self, spec: Spec, saved: Saved) -> None:
        """Create the agents. From then on, the death of a worker no longer ends the run."""
        super().start(spec, saved)
        self._spec = spec

    def available(self) -> list[int]:
        """Return the agents of the workers that are up, including any that have just come back."""
        for worker in self._workers:
            self._check_revival(worker)
        return sorted(agent for worker in self._workers if worker.is_up for agent in worker.agents)

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        """Return the agents' replies. A long request goes through the object store, and once."""
        distinct = {id(request): request for request in requests.values()}
        sent = {
            key: ray.put(request) if len(request) > _INLINE_BYTES else request
            for key, request in distinct.items()
        }
        # Ray hands an actor the bytes in place of a reference to them.
        by_agent = {agent: cast(bytes, sent[id(request)]) for agent, request in requests.items()}
        return super().exchange(by_agent)

    def why_silent(self, agent: int) -> str:
        """Give the only reason for which a reply can be missing, since a late one is an error."""
        return "its worker died"

    def call(
        self,
        method: HostMethod[Argument, Result],
        arguments: Mapping[int, Argument],
        seconds: float,
    ) -> dict[int, Result]:
        """Run a method on all the agents' workers at once. A dead worker's agents get no result."""
        began = time.monotonic()
        calls = [
            (worker, worker.submit(method, arguments))
            for worker in self._workers
            if worker.is_up and arguments.keys() & worker.agents
        ]
        results: dict[int, Result] = {}
        for worker, call in calls:
            # A worker serves its agents in turn, and replies once for all of them.
            turns = 1 if method is Host.open else len(worker.agents)
            seconds_left = max(0.0, began + seconds * turns - time.monotonic())
            try:
                replies = _fetch(call, seconds_left, starting=self._spec is None)
            except TimeoutError:
                raise _timeout_error(worker, seconds, opening=method is Host.open) from None
            if replies is None:
                self._revive(worker)
                continue
            results |= cast(dict[int, Result], replies)
            if method is Host.save:
                worker.deaths = 0
        return results

    def stop_workers(self) -> None:
        """Kill the actors, and disconnect from Ray if it was this engine that connected."""
        for worker in self._workers:
            ray.kill(worker.actor)
        if self._owns_connection:
            ray.shutdown()

    def _revive(self, worker: _Worker) -> None:
        """Begin to bring a dead worker's agents back, or raise if it dies too early or often."""
        worker.deaths += 1
        if self._spec is None or worker.deaths > MAX_DEATHS:
            raise AgentError(f"the worker of agents {worker.agents} keeps dying")
        log.warning(
            "the worker of agents %s died; they start afresh once Ray restarts it", worker.agents
        )
        self._create_agents(worker)

    def _create_agents(self, worker: _Worker) -> None:
        """Ask a worker to make its environments and agents with no saved state, and do not wait."""
        assert self._spec
        afresh: tuple[Learning, Saved] = (self._spec.learning, {})
        worker.revival = [
            worker.submit(Host.open, self.env_requests),
            worker.submit(Host.guard, self.guardings),
            worker.submit(Host.start, dict.fromkeys(worker.agents, afresh)),
        ]

    def _check_revival(self, worker: _Worker) -> None:
        """Mark a worker as up if its agents have been created, or ask again if that has failed."""
        if worker.revival is None:
            return
        _, unfinished = ray.wait(worker.revival, num_returns=len(worker.revival), timeout=0)
        if unfinished:
            return
        if all(_fetch(call, START_SECONDS) is not None for call in worker.revival):
            worker.revival = None
        else:
            # A call fails at once while the actor is still waiting for its restart.
            self._create_agents(worker)


def _fetch(call: _Call, seconds: float, starting: bool = False) -> dict[int, object] | None:
    """Wait for a call, and return its result for each agent. A `Failure` is raised as its error.

    Return None if the worker is dead, or was restarted. While the run is `starting`, a dead worker
    is an error too, as when its node lacks fednpg. After `seconds`, Ray raises a `TimeoutError`.
    """
    try:
        results = cast(dict[int, object] | None, ray.get(call, timeout=seconds))
    except (RayActorError, OutOfMemoryError) as error:
        if starting:
            raise AgentError(f"a Ray worker could not start: {_root_cause(error)}") from None
        return None
    if results is None:
        return None
    for agent, result in results.items():
        if isinstance(result, Failure):
            raise result.error(agent)
    return results


def _root_cause(error: Exception) -> str:
    """Pick the last line that names an exception from Ray's long message, or else the first."""
    message = str(error)
    exceptions = [line for line in message.splitlines() if re.match(r"\w*Error: ", line)]
    return exceptions[-1] if exceptions else message.partition("\n")[0]


def _timeout_error(worker: _Worker, seconds: float, opening: bool) -> AgentError:
    cause = "Ray found no room for it" if opening else "an environment hangs"
    return AgentError(
        f"the worker of agents {worker.agents} gave no reply within the timeout of "
        f"{seconds:g} s; perhaps {cause}"
    )


def _count_workers(settings: Settings) -> int:
    """Return how many workers to start: as many as are wanted, if the cluster has room for them."""
    wanted = min(settings.agents, settings.workers or settings.agents)
    room = _room_for_workers(ray.available_resources(), settings)
    reserved = " and ".join(f"{amount:g} {name}" for name, amount in _reserved(settings).items())
    if not room:
        # Other jobs may finish, and a cluster that we did not start may grow. So only our own
        # cluster can be known to be too small.
        room_when_idle = _room_for_workers(ray.cluster_resources(), settings)
        if not room_when_idle and chosen_address(settings) == LOCAL:
            raise InputError(f"each Ray worker reserves {reserved}, and this machine has less")
        log.warning("waiting for room on the Ray cluster: each worker reserves %s", reserved)
        return min(wanted, settings.workers or 1)
    if settings.workers and room < wanted:
        log.warning("only %d workers of %s fit in what Ray has free", room, reserved)
    return min(wanted, room)


def _reserved(settings: Settings) -> dict[str, float]:
    """Return how much a worker reserves of each of Ray's resources, if it reserves any."""
    amounts = {"CPU": settings.ray_cpus, "GPU": settings.ray_gpus}
    return {name: amount for name, amount in amounts.items() if amount}


def _room_for_workers(resources: Mapping[str, float], settings: Settings) -> int:
    """Count the workers that fit in these resources."""
    reserved = _reserved(settings)
    if not reserved:
        # Any number would fit, so there are as many as were asked for, or one for each core.
        return settings.workers or int(resources.get("CPU", 1)) or 1
    return min(
        int(resources.get(name, 0) / amount + _ROUNDING) for name, amount in reserved.items()
    )


def _connect(settings: Settings) -> None:
    """Join the cluster that the user has named, or else start one on this machine."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    address = chosen_address(settings)
    if address == LOCAL:
        _start_own_cluster(settings)
        return
    cause = why_unreachable(address)
    if cause:
        raise InputError(f"cannot join a Ray cluster at {address}: {cause}")
    _init_ray(address)


def _start_own_cluster(settings: Settings) -> None:
    """Start a cluster that listens on loopback alone, or raise `InputError` if Ray will not."""
    log.warning("starting Ray, which probes cloud metadata addresses as it starts")
    # Without this switch Ray listens on the machine's network, and runs the code of whoever
    # connects.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    wanted_cpus = math.ceil((settings.workers or 1) * settings.ray_cpus)
    _init_ray(LOCAL, include_dashboard=False, num_cpus=max(cores(), wanted_cpus))

    # The switch is private to Ray, so a later release may not heed it.
    node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(node).is_loopback:
        raise InputError(
            f"Ray {ray.__version__} started its cluster on {node} and not on loopback, so it was "
            "stopped; use --engine local, or start a cluster yourself and give --ray-address"
        )


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init`, and keep our handler of SIGTERM. Ray's would exit before a run is saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from error
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
