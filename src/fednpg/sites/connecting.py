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
from fednpg.collectors.demos import Demonstrator, names_controller, of_site
from fednpg.collectors.fallback import Account, Fallback, FallbackRecord, Safeguards, check_shadow
from fednpg.collectors.ledger import Ledger
from fednpg.collectors.logs import Logs
from fednpg.collectors.own_loop import Order, Recorder, finite_reward
from fednpg.collectors.steps import Batch
from fednpg.config import MIN_SITES, NO_DEMOS, REPLY_AFTER, Settings, validated
from fednpg.engines.processes import agent_environment
from fednpg.envs.interface import costs_in
from fednpg.errors import AgentError, FedNPGError, InputError, require
from fednpg.importing import imported, is_controller
from fednpg.limits import Limits, unseen
from fednpg.policy.controllers import Controller, checked_controller
from fednpg.policy.saved import Policy, load
from fednpg.policy.spaces import Spaces
from fednpg.runs.folder import RunFolder
from fednpg.sites.learner import SiteSpec
from fednpg.sites.record import check_safeguards, read_account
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
    limit: object = (),
    fallback: object = None,
    shadow: bool = False,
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

    Entering the block waits for a first policy, unless `out` or `init_policy` has one, or the
    site has a controller. The parameters that are not listed here are as for `join`.

    Args:
        observation_space: The Gymnasium space of the observations that `act` will be given.
        action_space: The Gymnasium space of the actions that it returns.
        init_policy: What to act on until the federation's policy comes.
        demos: Logs, or a controller. `act` follows a controller until a policy comes, and the site
            joins once it has logged enough of those steps.
        limit: For each key of `info`, the most that its sum over an episode may be, in the mean.
        fallback: A controller that acts while the policy is not trusted, or "none". Unset: the
            controller of `demos`.
        shadow: Have `act` always follow the fallback's controller, and never the policy.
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
    own = validated(Settings, {"limit": limit, "agents": 1})
    guard = _fallback(fallback, demos, demonstrations, spaces, own.limits_of(0), time_limit)
    check_shadow(shadow, has_fallback=guard is not None)
    check_safeguards(out, own.limit, fallback_is_set=guard is not None or fallback is not None)
    if guard:
        guard.shadow = shadow
        if out:
            read_account(RunFolder(out), guard)
    spec = SiteSpec(
        address=address,
        spaces=spaces,
        time_limit=time_limit,
        conditions=conditions,
        credentials=credentials,
        out=out,
        log=log,
        has_demos=bool(demonstrations),
        limit=own.limit,
        fallback=FallbackRecord(guard.name, guard.limits, shadow) if guard else None,
    )
    return Connected(spec, init_policy, demonstrations, Safeguards(own.limits_of(0), guard))


def _fallback(
    given: object,
    demos: object,
    demonstrations: Logs | Demonstrator | None,
    spaces: Spaces,
    limits: Limits,
    time_limit: int | None,
) -> Fallback | None:
    """Make the site's fallback from the arguments `fallback` and `demos`, if it is to have one."""
    if given is None and (
        is_controller(demos) or (isinstance(demos, str) and names_controller(demos))
    ):
        given = demos
    if given is None or given is False or (isinstance(given, str) and given == NO_DEMOS):
        return None
    if isinstance(given, str):
        name = given
        found = imported(given) if ":" in given else None
    else:
        name = getattr(given, "__qualname__", type(given).__qualname__)
        found = given
    if given is demos and isinstance(demonstrations, Demonstrator):
        controller = demonstrations.controller  # It may have a state, so there is only one.
    else:
        controller = Controller(checked_controller(name, found), spaces)
    return Fallback(name, controller, spaces, limits, time_limit)


class Connected:
    """A program's end of a site, which `connect` makes.

    The program calls `act` and `observe` in turn, on one thread. Neither ever waits.

    Attributes:
        policy: The latest policy that the site was given.
    """

    def __init__(
        self,
        spec: SiteSpec,
        init_policy: Policy | None,
        demos: Logs | Demonstrator | None,
        safeguards: Safeguards,
    ) -> None:
        self.policy = init_policy
        self._spec = spec
        # The outbox holds functions, so that a batch is assembled on the sending thread and not in
        # the program's loop. None ends that thread.
        self._outbox: SimpleQueue[Callable[[], Batch | Segment | Logs | Account] | None] = (
            SimpleQueue()
        )
        self._demonstrator = demos if isinstance(demos, Demonstrator) else None
        if isinstance(demos, Logs):
            self._outbox.put(lambda: demos)
        self._recorder = Recorder(spec.spaces, self._outbox.put, safeguards)
        self._fallback = safeguards.fallback
        self._unseen_costs = list(safeguards.limits)  # No step's `info` has had these keys yet.
        self._sent_ledger: Ledger | None = None
        self._recording = False  # It tells whether the last action came through the recorder.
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

    @property
    def controller_acted(self) -> bool:
        """Whether the last action was a controller's, and not the policy's."""
        return not self._recording or self._recorder.controller_acted

    def act(self, observation: object, action_masks: object = None) -> Any:
        """Draw an action from the latest policy, with its exploration noise.

        While the policy is not trusted, or there is none yet, the action is the controller's.
        With `action_masks`, it is one of those that they allow.
        """
        if self._recorder.posted is None:
            return self._act_without_policy(observation, action_masks)
        if not self._recording:  # The first policy may come within an episode.
            self._recorder.truncate(over=self._between_episodes)
            self._recording = True
        return self._recorder.act(observation, action_masks)

    def observe(
        self,
        reward: object,
        next_observation: object,
        terminated: bool,
        truncated: bool,
        info: object = None,
        action: object = None,
    ) -> None:
        """Record what the last action led to. If this raises, the next `act` drops the step.

        Give `action` if what was really done may differ from what `act` returned, as under an
        interlock. The policy then learns from that, and learns not to need it.
        """
        over = bool(terminated or truncated)
        self._between_episodes = over
        demonstrator = self._demonstrator
        fallback = self._fallback
        if self._recording or not (demonstrator or fallback):
            self._recorder.observe(reward, next_observation, terminated, truncated, info, action)
        else:
            if demonstrator and not demonstrator.full:  # A full log is the sending thread's.
                demonstrator.observe(reward, next_observation, terminated, truncated)
            if fallback and (not demonstrator or demonstrator.controller is fallback.controller):
                fallback.observe(finite_reward(reward), info, over)
        if fallback and fallback.account.ledger is not self._sent_ledger:
            account = fallback.account
            self._sent_ledger = account.ledger
            self._outbox.put(lambda: account)
        if self._unseen_costs:
            self._check_costs(info, over)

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
        has_stored_policy = self._spec.out and RunFolder(self._spec.out).policy.exists()
        if has_stored_policy or not (self._demonstrator or self._fallback):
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

    def _check_costs(self, info: object, over: bool) -> None:
        """Refuse to go on past an episode's end with a limit on a cost that was never given."""
        costs = zip(self._unseen_costs, costs_in(info, self._unseen_costs), strict=True)
        self._unseen_costs = [key for key, cost in costs if math.isnan(cost)]
        if over and self._unseen_costs:
            raise unseen(self._unseen_costs[0])

    def _act_without_policy(self, observation: object, action_masks: object) -> Any:
        if self._demonstrator:
            return self._demonstrate(self._demonstrator, observation, action_masks)
        if not self._fallback:
            raise InputError("there is no policy yet: use `with fednpg.connect(...) as site`")
        spaces = self._spec.spaces
        masks = spaces.masks_for(observation, action_masks)
        numbers = self._fallback.act(observation, masks, self._between_episodes, proposed=None)
        assert numbers is not None
        return spaces.as_action(numbers)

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
            _log.warning("the site has stopped learning: %s", message)
            self._error = message

    def _send(self) -> None:
        """Assemble whatever comes into the outbox, and send it to the learner."""
        with suppress(OSError):
            for assemble in iter(self._outbox.get, None):
                self._learner.connection.send(assemble())
