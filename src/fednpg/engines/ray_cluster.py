"""Agents in Ray actors, on a cluster with one owner.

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
from fednpg.engines.host import A, Failure, Host, HostCall, R
from fednpg.engines.pool import LOCAL, START_SECONDS, WorkerPool, chosen_address, why_unreachable
from fednpg.engines.processes import cores, prepare_this_process
from fednpg.envs.making import Source
from fednpg.errors import AgentError, InputError
from fednpg.federation.spec import Spec

MAX_DEATHS = 3  # of one worker, with no checkpoint of its agents in between
_INLINE_BYTES = 4096  # a shorter request rides in the call, which is faster than the object store

_Call = Any  # Ray's reference to a result of `_Actor.run`

log = logging.getLogger(__name__)


class _Actor:
    def __init__(self, paths: list[str]) -> None:
        prepare_this_process()
        sys.path.extend(path for path in paths if path not in sys.path)
        self._host, self._opened = Host(), False

    def run(
        self, method: HostCall[A, R], slots: dict[int, int], *arguments: A
    ) -> dict[int, R | Failure] | None:
        """`slots` gives each agent's place among the arguments. None means we were restarted."""
        self._opened |= method is Host.open
        if not self._opened:
            return None
        return {agent: self._host.call(method, agent, arguments[at]) for agent, at in slots.items()}


@dataclass
class _Worker:
    actor: Any  # Ray makes its methods as it runs
    agents: list[int]
    # While it is down, the calls that create its agents again.
    revival: list[_Call] | None = None
    deaths: int = 0

    def submit(self, method: HostCall[A, R], arguments: Mapping[int, A]) -> _Call:
        mine = {agent: arguments[agent] for agent in self.agents if agent in arguments}
        distinct = {id(argument): argument for argument in mine.values()}
        places = {key: place for place, key in enumerate(distinct)}
        slots = {agent: places[id(argument)] for agent, argument in mine.items()}
        return self.actor.run.remote(method, slots, *distinct.values())


class RayEngine(WorkerPool):
    def __init__(self, settings: Settings, sources: Sequence[Source]) -> None:
        super().__init__(settings, sources)
        self.minimum = quorum(settings, otherwise=1)
        self._spec: Spec | None = None
        self._ours = not ray.is_initialized()
        self._workers: list[_Worker] = []
        try:
            if self._ours:
                _connect(settings)
            count = _workers_that_fit(settings)
        except InputError:
            self.stop_workers()
            raise
        actor = ray.remote(num_cpus=settings.ray_cpus, num_gpus=settings.ray_gpus, max_restarts=-1)(
            _Actor
        )
        paths = [os.path.abspath(path) for path in sys.path]
        self._workers = [
            _Worker(actor.remote(paths), self.agents[at::count]) for at in range(count)
        ]

    def start(self, spec: Spec, saved: Saved) -> None:
        super().start(spec, saved)
        self._spec = spec

    def available(self) -> list[int]:
        for worker in self._workers:
            self._check_revival(worker)
        return sorted(agent for it in self._workers if not it.revival for agent in it.agents)

    def exchange(self, requests: Mapping[int, bytes]) -> Mapping[int, bytes]:
        distinct = {id(request): request for request in requests.values()}
        stored = {
            key: ray.put(it) if len(it) > _INLINE_BYTES else it for key, it in distinct.items()
        }
        # Ray hands an actor the bytes in place of a reference to them.
        shared = {agent: cast(bytes, stored[id(request)]) for agent, request in requests.items()}
        return super().exchange(shared)

    def why_silent(self, agent: int) -> str:
        return "its worker died"

    def call(
        self, method: HostCall[A, R], arguments: Mapping[int, A], seconds: float
    ) -> dict[int, R]:
        began = time.monotonic()
        results: dict[int, R] = {}
        asked = [it for it in self._workers if not it.revival and arguments.keys() & it.agents]
        for worker, call in [(worker, worker.submit(method, arguments)) for worker in asked]:
            turns = 1 if method is Host.open else len(worker.agents)
            try:
                wait = max(0.0, began + seconds * turns - time.monotonic())
                replies = _fetch(call, wait, starting=self._spec is None)
            except TimeoutError:
                cause = (
                    "Ray found no room for it" if method is Host.open else "an environment hangs"
                )
                raise AgentError(
                    f"the worker of agents {worker.agents} gave no reply within the timeout of "
                    f"{seconds:g} s; perhaps {cause}"
                ) from None
            if replies is None:
                self._revive(worker)
                continue
            results |= cast(dict[int, R], replies)
            if method is Host.save:
                worker.deaths = 0
        return results

    def stop_workers(self) -> None:
        for worker in self._workers:
            ray.kill(worker.actor)
        if self._ours:
            ray.shutdown()

    def _revive(self, worker: _Worker) -> None:
        worker.deaths += 1
        if self._spec is None or worker.deaths > MAX_DEATHS:
            raise AgentError(f"the worker of agents {worker.agents} keeps dying")
        log.warning(
            "the worker of agents %s died; they start afresh once Ray restarts it", worker.agents
        )
        self._create_agents(worker)

    def _create_agents(self, worker: _Worker) -> None:
        assert self._spec
        afresh: dict[int, tuple[Learning, Saved]]
        afresh = dict.fromkeys(worker.agents, (self._spec.learning, {}))
        worker.revival = [worker.submit(Host.open, self.recipes), worker.submit(Host.start, afresh)]

    def _check_revival(self, worker: _Worker) -> None:
        if not worker.revival or ray.wait(worker.revival, num_returns=2, timeout=0)[1]:
            return
        if all(_fetch(call, START_SECONDS) is not None for call in worker.revival):
            worker.revival = None
        else:  # a call fails at once while the actor waits for its restart
            self._create_agents(worker)


def _workers_that_fit(settings: Settings) -> int:
    needs = {"CPU": settings.ray_cpus, "GPU": settings.ray_gpus}

    def room(resources: Mapping[str, float]) -> int:
        fits = (int(resources.get(name, 0) / need + 1e-9) for name, need in needs.items() if need)
        return min(fits, default=settings.workers or int(resources.get("CPU", 1)) or 1)

    wanted = min(settings.agents, settings.workers or settings.agents)
    free = ray.available_resources()
    asked = " and ".join(f"{need:g} {name}" for name, need in needs.items() if need)
    if not room(free):
        # Others may finish, and a cluster that we did not start may grow.
        if not room(ray.cluster_resources()) and chosen_address(settings) == LOCAL:
            raise InputError(f"each Ray worker reserves {asked}, and this machine has less")
        log.warning("waiting for room on the Ray cluster: each worker reserves %s", asked)
        return min(wanted, settings.workers or 1)
    if settings.workers and room(free) < wanted:
        log.warning("only %d workers of %s fit in what Ray has free", room(free), asked)
    return min(wanted, room(free))


def _fetch(call: _Call, seconds: float, starting: bool = False) -> dict[int, object] | None:
    """A worker's results, or None if it is dead or was restarted."""
    try:
        results = cast(dict[int, object] | None, ray.get(call, timeout=seconds))
    except (RayActorError, OutOfMemoryError) as error:
        if starting:  # such as on a node that lacks fednpg
            lines = [line for line in str(error).splitlines() if re.match(r"\w*Error: ", line)]
            cause = lines[-1] if lines else str(error).partition("\n")[0]
            raise AgentError(f"a Ray worker could not start: {cause}") from None
        return None
    for agent, result in (results or {}).items():
        if isinstance(result, Failure):
            raise result.error(agent)
    return results


def _connect(settings: Settings) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    address = chosen_address(settings)
    options: dict[str, Any] = {}
    if address == LOCAL:
        log.warning("starting Ray, which probes cloud metadata addresses as it starts")
        # Or it listens on the machine's network, and runs the code of whoever connects.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False
        wanted = (settings.workers or 1) * settings.ray_cpus
        options = {"include_dashboard": False, "num_cpus": max(cores(), math.ceil(wanted))}
    if cause := why_unreachable(address):
        raise InputError(f"cannot join a Ray cluster at {address}: {cause}")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot join a Ray cluster at {address}: {error}") from error
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would exit before the run is saved
    if address != LOCAL:
        return
    # The switch above is private to Ray, so a later release may not heed it.
    taken = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(taken).is_loopback:
        raise InputError(
            f"Ray {ray.__version__} started its cluster on {taken} and not on loopback, so it was "
            "stopped; use --engine local, or start a cluster yourself and give --ray-address"
        )
