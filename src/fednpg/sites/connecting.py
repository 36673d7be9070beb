"""The call by which a program that owns its loop takes part in a federation.

The site itself runs in another process, the learner, so that learning never holds this
process's GIL.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from subprocess import TimeoutExpired
from threading import Event, Thread
from typing import Any, Self

import numpy as np
from gymnasium import Space

from fednpg.child import Child, calling
from fednpg.collectors.base import Behaviour
from fednpg.collectors.buffer import Segment
from fednpg.collectors.demos import Demonstrator, of_site
from fednpg.collectors.logs import Logs
from fednpg.collectors.own_loop import Order, Recorder
from fednpg.collectors.steps import Batch
from fednpg.config import MIN_SITES, REPLY_AFTER
from fednpg.engines.processes import agent_environment
from fednpg.errors import AgentError, FedNPGError, InputError, require
from fednpg.policy.saved import Policy, load
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
from fednpg.sites.learner import SiteSpec
from fednpg.storage.files import absolute

_ENDING_SECONDS = 60.0  # The learner has this long to write the site's folder.
_QUIET_SECONDS = 10.0  # After this long, a wait for the first policy is explained.

_log = logging.getLogger(__name__)


def connect(
    address: str,
    observation_space: Space[Any],
    action_space: Space[Any],
    *,
    certs: str | Path,
    out: str | Path | None = None,
    init_policy: str | Path | Policy | None = None,
    demos: object = None,
    columns: object = (),
    time_limit: int | None = None,
    action_masks: bool = False,
    algo: str | type | None = None,
    network: str | type | None = None,
    info: str | Sequence[str] = (),
    min_steps: int = 64,
    min_sites: int = MIN_SITES,
    max_epsilon: float | None = None,
    honest: int | None = None,
    reply_after: float = REPLY_AFTER,
    log: str | Path | None = None,
    patience: float = math.inf,
) -> "Connected":
    """Take part in a federation as one site, for the length of a `with` block.

    Entering the block waits for a first policy, unless `out` or `init_policy` has one, or `demos`
    is a controller. The parameters that are not listed here are as for `join`.

    Args:
        observation_space: The Gymnasium space of the observations that `act` will be given.
        action_space: The Gymnasium space of the actions that it returns.
        init_policy: What to act on until the federation's policy comes.
        demos: Logs, or a controller. `act` follows a controller until a policy comes, and the site
            joins once it has logged enough of those steps.
        time_limit: The most steps of an episode, from which the server chooses an unset γ.
        action_masks: Whether `act` will be given them, so that the policy's file can say so.

    Returns:
        A context manager, whose `act` and `observe` the program calls at each step.
    """
    require("fednpg.engines.grpc.credentials", "sites")
    from fednpg.engines.grpc import wire
    from fednpg.engines.grpc.conditions import Conditions
    from fednpg.engines.grpc.credentials import Credentials

    wire.split_address(address)
    # The program's simulator may change the working folder at any time.
    certs = absolute(certs)
    out = absolute(out) if out else out
    log = absolute(log) if log else log

    description = Spaces(observation_space, action_space, action_masks).describe()
    spaces = Spaces.from_description(description)
    conditions = Conditions.of(
        algo,
        network,
        info=info,
        honest=honest,
        reply_after=reply_after,
        patience=patience,
        min_steps=min_steps,
        min_sites=min_sites,
        max_epsilon=max_epsilon,
    )
    if isinstance(init_policy, str | Path):
        init_policy = load(init_policy, conditions.network)
    if init_policy is not None and init_policy.spaces != spaces:
        raise InputError(f"init_policy has {init_policy.spaces}, but the site has {spaces}")
    credentials = Credentials.read(certs)

    has_policy = init_policy is not None
    if out and not has_policy:
        has_policy = RunFolder(out).policy.exists()
    demonstrations = of_site(demos, spaces, has_policy, columns)
    spec = SiteSpec(
        address=address,
        spaces=spaces,
        time_limit=time_limit,
        conditions=conditions,
        credentials=credentials,
        out=out,
        log=log,
        has_demos=bool(demonstrations),
    )
    return Connected(spec, init_policy, demonstrations)


class Connected:
    """A program's end of a site, which `connect` makes.

    The program calls `act` and `observe` in turn, on one thread. Neither ever waits.

    Attributes:
        policy: The latest policy that the site was given.
    """

    def __init__(
        self, spec: SiteSpec, init_policy: Policy | None, demos: Logs | Demonstrator | None
    ) -> None:
        self.policy = init_policy
        self._spec = spec
        # The outbox holds functions, so that a batch is assembled on the sending thread and not in
        # the program's loop. None ends that thread.
        self._outbox: SimpleQueue[Callable[[], Batch | Segment | Logs] | None] = SimpleQueue()
        self._controller = demos if isinstance(demos, Demonstrator) else None
        if isinstance(demos, Logs):
            self._outbox.put(lambda: demos)
        self._recorder = Recorder(spec.spaces, self._outbox.put)
        self._ready = Event()  # It is set once there is a policy, or none will come.
        self._ended = Event()
        self._leaving = False
        self._threads: list[Thread] = []
        self._between_episodes = True
        self._error: FedNPGError | None = None
        if init_policy is not None:
            self._take_policy(init_policy)

    @property
    def running(self) -> bool:
        """Whether the run goes on and the site has not failed. `act` works either way."""
        return not self._ended.is_set()

    def act(self, observation: object, action_masks: object = None) -> Any:
        """Draw an action from the latest policy, with its exploration noise.

        With `action_masks`, the action is one of those that they allow.
        """
        if self._controller:
            if self._recorder.posted is None:
                return self._demonstrate(self._controller, observation, action_masks)
            # The policy takes over, perhaps within an episode.
            self._controller = None
            self._recorder.truncate(over=self._between_episodes)
        if self._recorder.posted is None:
            raise InputError("there is no policy yet: use `with fednpg.connect(...) as site`")
        return self._recorder.act(observation, action_masks)

    def observe(
        self,
        reward: object,
        next_observation: object,
        terminated: bool,
        truncated: bool,
        info: object = None,
    ) -> None:
        """Record what the last action led to. If this raises, the next `act` drops the step."""
        self._between_episodes = bool(terminated or truncated)
        if not self._controller:
            self._recorder.observe(reward, next_observation, terminated, truncated, info)
        elif not self._controller.full:  # A full log is the sending thread's.
            self._controller.observe(reward, next_observation, terminated, truncated)

    def __enter__(self) -> Self:
        """Start the learner, and wait until there is a policy or a controller to act by."""
        if self._threads:
            raise InputError("a connection serves one `with` block; call fednpg.connect() again")
        self._learner = Child(
            calling("fednpg.sites.learner:learn"), agent_environment(), ending="TERM"
        )
        self._learner.connection.send(self._spec)
        self._threads = [
            Thread(target=self._listen, daemon=True),
            Thread(target=self._send, daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        if not self._controller:
            try:
                self._wait_for_policy()
            except BaseException:
                self._close()
                raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Stop the learner, and raise the error that made the site fail, if there was one."""
        self._close()
        if self._error and kind is None:
            raise self._error

    def _demonstrate(
        self, controller: Demonstrator, observation: object, action_masks: object
    ) -> Any:
        """Act by the controller, and send its logs to the learner once there are enough."""
        was_full = controller.full
        action = controller.act(observation, action_masks, self._between_episodes)
        if controller.full and not was_full:
            self._outbox.put(controller.logs)
        return action

    def _wait_for_policy(self) -> None:
        if not self._ready.wait(_QUIET_SECONDS):
            _log.warning(
                "waiting for a first policy, which the server at %s sends once enough sites "
                "have joined; if this program is several of them, give each its own thread",
                self._spec.address,
            )
        self._ready.wait()
        if self._recorder.posted is None:
            raise self._error or AgentError("the run ended before it gave this site a policy")

    def _close(self) -> None:
        self._leaving = True
        self._outbox.put(None)
        process = self._learner.process
        if self.running:
            process.terminate()
        with suppress(TimeoutExpired):
            process.wait(_ENDING_SECONDS)
        process.kill()
        for thread in self._threads:
            thread.join()
        self._learner.stop()

    def _take_policy(self, policy: Policy) -> None:
        """Act on `policy` from now on. An endless order goes on under it, and any other ends."""
        self.policy = policy
        behaviour = Behaviour(policy.network, policy.parameters, policy.normaliser)
        posted = self._recorder.posted
        if posted and posted.endless:
            self._post(replace(posted, behaviour=behaviour))
        else:
            self._post(Order(behaviour))

    def _take_order(self, order: Order) -> None:
        if self.policy is None:
            self.policy = Policy(self._spec.spaces, **vars(order.behaviour), samples=0)
        self._post(order)

    def _post(self, order: Order) -> None:
        """Hand `order` to the recorder, whose `act` then follows it."""
        behaviour = order.behaviour
        posted = self._recorder.posted
        if posted is None or posted.behaviour.network != behaviour.network:
            # The user's network compiles at its first call, and `act` must not wait for that.
            row = behaviour.network.first_rows(np.zeros((1, self._spec.spaces.features)))
            behaviour.network.outputs(behaviour.parameters, behaviour.inputs(row))
        self._recorder.posted = order
        self._ready.set()

    def _listen(self) -> None:
        """Handle the learner's messages, until it sends None or dies."""
        try:
            while True:
                message = self._learner.connection.recv()
                if message is None:
                    break
                self._handle(message)
        except (EOFError, OSError):
            if not self._leaving:
                self._error = AgentError("the site's learning process died")
        self._ended.set()
        self._ready.set()

    def _handle(self, message: Order | Policy | logging.LogRecord | FedNPGError) -> None:
        if isinstance(message, Order):
            self._take_order(message)
        elif isinstance(message, Policy):
            self._take_policy(message)
        elif isinstance(message, logging.LogRecord):
            logger = logging.getLogger(message.name)
            if logger.isEnabledFor(message.levelno):
                logger.handle(message)
        else:
            self._error = message

    def _send(self) -> None:
        """Assemble whatever comes into the outbox, and send it to the learner."""
        with suppress(OSError):
            for assemble in iter(self._outbox.get, None):
                self._learner.connection.send(assemble())
