"""Batches from a program that steps its own plant. The program and the learner are two processes.

The learner posts an `Order`. The program's `Recorder` acts on that order's policy, writes each
step into the same record as our own acting loop does, and hands the batch over when it is full.
"""

import math
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Behaviour
from fednpg.collectors.buffer import Buffer, Sampler, Segment
from fednpg.collectors.fallback import NO_SAFEGUARDS, Safeguards
from fednpg.collectors.steps import Batch, Transitions
from fednpg.config import MAX_STEPS
from fednpg.envs.groups import Outcome, ending
from fednpg.envs.interface import Measured, as_reward, costs_in, overrides_in
from fednpg.errors import InputError
from fednpg.policy.history import History
from fednpg.policy.spaces import Sample, Spaces

SEGMENT_SECONDS = 0.05  # At its own pace, a program hands its steps over this often.
_SEGMENTS_IN_A_BATCH = 4  # A batch is handed over in at least so many segments.


@dataclass(frozen=True)
class Order:
    """A policy for the program to act on, and what to record under it."""

    behaviour: Behaviour
    steps: int | None = 0  # None for one whole episode, and 0 for nothing
    measured: Measured = ()
    # Whether the program runs at its own pace, and gives segment after segment of at most `steps`.
    endless: bool = False


class Ordering(Sampler):
    """The learner's end. It gives its orders to `post`, and gets the results through `take`."""

    def __init__(self, post: Callable[[Order], None]) -> None:
        self.measured: Measured = ()
        self._post = post
        self._batches = SimpleQueue[Batch]()
        self._buffer: Buffer | None = None

    def take(self, delivered: Batch | Segment) -> None:
        """Accept what the program has recorded. The thread that listens to the program calls it."""
        if isinstance(delivered, Batch):
            self._batches.put(delivered)
        elif self._buffer:
            self._buffer.add(delivered)

    def feed(self, buffer: Buffer, behaviour: Behaviour) -> None:
        self._buffer = buffer
        steps = math.ceil(buffer.full / _SEGMENTS_IN_A_BATCH)
        self._post(Order(behaviour, steps=steps, measured=self.measured, endless=True))

    def collect(self, behaviour: Behaviour, steps: int | None, iteration: int) -> Batch:
        self._post(Order(behaviour, steps=steps, measured=self.measured))
        return self._batches.get()

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        while True:
            yield self.collect(behaviour, None, iteration)


@dataclass
class _Filling:
    """The steps that have been recorded for an order so far."""

    order: Order
    steps: list[Transitions] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    @property
    def due(self) -> bool:
        """Whether the steps are to be handed over now."""
        order = self.order
        if len(self.steps) == (order.steps or MAX_STEPS):
            return True
        if order.steps is None:
            return bool(self.steps[-1].over[0])
        return order.endless and time.monotonic() - self.began > SEGMENT_SECONDS

    def result(self) -> Batch | Segment:
        """Make the batch, or for an endless order the segment."""
        batch = Transitions.joined(self.steps).batch()
        return Segment.of(batch, self.order.behaviour) if self.order.endless else batch


class Recorder:
    """The program's end. Only steps that were drawn under an order's own policy go into its batch.

    `deliver` gets a function that makes the batch, which it is to call off the program's thread.
    """

    def __init__(
        self,
        spaces: Spaces,
        deliver: Callable[[Callable[[], Batch | Segment]], None],
        safeguards: Safeguards = NO_SAFEGUARDS,
    ) -> None:
        self.posted: Order | None = None  # another thread may replace it at any time
        self._spaces = spaces
        self._deliver = deliver
        self._random = np.random.default_rng()
        self._order: Order | None = None  # the last one that was taken up
        self._filling: _Filling | None = None
        self._pending: Transitions | None = None  # the step that awaits its `observe`
        # If that `observe` was refused, this says whether it ended the episode. Otherwise None.
        self._refused_was_over: bool | None = None
        self._acted_on: Order | None = None  # the order whose policy took the pending step
        self._history = History()  # of that policy
        self._past: Array | None = None  # the state of that history; None where it begins anew
        self._return = 0.0  # of the episode so far; NaN if one of its steps is missing
        self._between_episodes = True
        self._fallback = safeguards.fallback
        self._controllers_action: Sample = None  # of the pending step, if the controller took it
        self._costs = list(safeguards.limits)
        self._cost_totals = np.zeros(len(self._costs))  # of the episode so far

    @property
    def controller_acted(self) -> bool:
        """Whether the last action was the fallback's controller's."""
        return self._controllers_action is not None

    def act(self, observation: object, masks: object = None) -> Any:
        """Draw an action from the latest policy, or give the fallback's if that is due."""
        if self._refused_was_over is not None:
            self.truncate(over=self._refused_was_over)
        if self._pending is not None:
            raise InputError("act() came twice; call observe() after each action")
        try:
            features = self._features("act() got", observation)
            masks = self._spaces.masks_for(observation, masks)
            legal = True if masks is None else self._spaces.legal(masks)
        except InputError:
            self.truncate(over=self._between_episodes)
            raise
        order = self.posted
        assert order is not None
        behaviour = order.behaviour
        network = behaviour.network
        if network.history != self._history:
            self._history = network.history
            self._past = None
        step = Transitions.blank(
            1, features, network, masked=True, measured=order.measured, costs=len(self._costs)
        )
        step.observations[:] = network.features.packed(self._history.rows(features, self._past))
        step.legal[:] = legal
        self._take_up(order)

        noise = network.noise(behaviour.parameters, 1, self._random)
        network.forbid(noise, step.legal)
        outputs = network.outputs(behaviour.parameters, behaviour.inputs(step.observations))
        step.choices[:] = network.mode(outputs + noise)
        numbers = self._spaces.action_map(step.choices[0])
        own = None
        if self._fallback:
            own = self._fallback.act(observation, masks, self._between_episodes, proposed=numbers)
        action = self._spaces.as_action(numbers if own is None else own)
        self._controllers_action = None if own is None else deepcopy(action)
        self._pending = step
        self._acted_on = order
        return action

    def observe(
        self,
        reward: object,
        after: object,
        terminated: bool,
        truncated: bool,
        info: object,
        action: Sample = None,
    ) -> None:
        """Record what came of the last action.

        `after` is the observation that it led to. `action` is what was really done, if that may be
        something else. `info` can say so too.
        """
        step = self._pending
        order = self._acted_on
        if step is None or order is None:
            raise InputError("observe() came with no action; call act() first")
        over = bool(terminated or truncated)
        self._refused_was_over = over  # The step counts as refused until its checks have passed.
        paid = finite_reward(reward)
        costs = np.nan_to_num(costs_in(info, self._costs)) if self._costs else 0
        features = self._features("observe() got", after)
        outcome = Outcome(
            following=features,
            rewards=paid,
            infos=(info,),
            turnover=ending(terminated) if over else None,
            overrides=overrides_in((info,)) if action is None else {0: action},
        )
        if self._fallback:
            policy_took_part = self._fallback.account.policy_has_acted
            outcome = outcome.under_fallback(self._controllers_action, policy_took_part)
        now = slice(0, 1)
        if outcome.overrides:
            step.write_overrides(now, outcome, self._spaces)
        past = self._history.state(step.observations, step.taken) if self._history.length else None
        following = order.behaviour.network.features.packed(self._history.rows(features, past))
        step.write(now, following, outcome, order.measured, self._costs)
        if self._fallback:
            self._fallback.observe(paid, info, over)
        self._pending = None
        self._refused_was_over = None

        self._between_episodes = over
        self._past = past
        self._return += paid
        self._cost_totals += costs
        if over:
            step.returns[0] = self._return
            step.episode_costs[0] = self._cost_totals
            self._cost_totals[:] = 0
            self._past = None
            self._return = 0.0
        if self._filling is not None:
            self._filling.steps.append(step)
            if self._filling.due:
                self._hand_over(self._filling)

    def truncate(self, over: bool) -> None:
        """End the trajectory before a step that is missing. `over` is whether its episode ended."""
        filling = self._filling
        if filling and filling.order.steps is None:
            self._order = self._filling = None  # the next whole episode fills the order
        elif filling and filling.steps:
            filling.steps[-1].over[0] = True
        self._pending = None
        self._refused_was_over = None
        self._past = None
        self._return = 0.0 if over else math.nan
        self._cost_totals[:] = 0
        self._between_episodes = over

    def _take_up(self, order: Order) -> None:
        """Begin to fill an order if it is new. One for a whole episode waits for the next reset."""
        if order is self._order or (order.steps is None and not self._between_episodes):
            return
        if self._filling and self._filling.order.endless and self._filling.steps:
            self._hand_over(self._filling)
        self._order = order
        self._filling = None if order.steps == 0 else _Filling(order)

    def _hand_over(self, filling: _Filling) -> None:
        self._filling = _Filling(filling.order) if filling.order.endless else None
        self._deliver(filling.result)

    def _features(self, call: str, observation: object) -> Array:
        """Flatten one observation into a row. `call` says where it came from."""
        try:
            (features,) = self._spaces.flatten(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise self._spaces.misfit(call, observation, error) from None
        if not np.isfinite(features).all():
            raise InputError(f"{call} an observation with NaN or infinity")
        return np.array([features])  # a copy, since a program may reuse its buffer


def finite_reward(reward: object) -> float:
    """Convert the reward that `observe` was given, or raise an `InputError`."""
    paid = as_reward(reward, "observe() got")
    if not math.isfinite(paid):
        raise InputError(f"observe() got the reward {paid}, and needs one with no NaN or infinity")
    return paid
