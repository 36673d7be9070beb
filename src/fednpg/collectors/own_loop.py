"""Batches from a program that steps its own plant. The program and the learner are two processes.

The learner posts an `Order`. The program's `Recorder` acts on its policy, and fills it.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.collectors.base import Batch, Behaviour, Ends, tallied
from fednpg.collectors.buffer import Buffer, Sampler, Segment
from fednpg.config import MAX_STEPS
from fednpg.envs.interface import Measured, as_reward, measures
from fednpg.errors import InputError
from fednpg.policy.history import History
from fednpg.policy.spaces import Spaces

SEGMENT_SECONDS = 0.05  # at its own pace, a program hands its steps over this often


@dataclass(frozen=True)
class Order:
    behaviour: Behaviour
    steps: int | None = 0  # None for one whole episode, and 0 for a policy alone
    measured: Measured = ()
    endless: bool = False  # at its own pace: segment after segment, each of at most `steps`


class Ordering(Sampler):
    """The learner's end."""

    def __init__(self, post: Callable[[Order], None]) -> None:
        self._post, self._batches = post, SimpleQueue[Batch]()
        self._buffer: Buffer | None = None
        self.measured: Measured = ()

    def take(self, delivered: Batch | Segment) -> None:
        """From the thread that listens to the program."""
        if isinstance(delivered, Batch):
            self._batches.put(delivered)
        elif self._buffer:
            self._buffer.add(delivered)

    def feed(self, buffer: Buffer, behaviour: Behaviour) -> None:
        self._buffer = buffer
        self._post(Order(behaviour, -(-buffer.full // 4), self.measured, endless=True))

    def collect(self, behaviour: Behaviour, steps: int | None, iteration: int) -> Batch:
        self._post(Order(behaviour, steps, self.measured))
        return self._batches.get()

    def episodes(self, behaviour: Behaviour, iteration: int) -> Iterator[Batch]:
        while True:
            yield self.collect(behaviour, None, iteration)


class _Step(NamedTuple):
    observation: Array  # as a row of a batch
    legal: Array
    choice: Array


@dataclass
class _Rows:
    steps: list[_Step] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ends: dict[int, tuple[bool, Array]] = field(default_factory=dict)  # as in `Ends`
    returns: list[float] = field(default_factory=list)
    infos: list[dict[str, float]] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)

    def made_for(self, order: Order) -> Batch | Segment:
        observations, legal, choices = map(np.array, zip(*self.steps, strict=True))
        ends = Ends(list(self.ends), *zip(*self.ends.values(), strict=True))
        rows = observations, choices.astype(np.float32), np.array(self.rewards), legal
        batch = Batch.of(*rows, ends, self.returns, tallied(self.infos, order.measured))
        return Segment.of(batch, order.behaviour) if order.endless else batch


class Recorder:
    """Only steps that were drawn under an order's own policy go into its batch."""

    def __init__(
        self, spaces: Spaces, deliver: Callable[[Callable[[], Batch | Segment]], None]
    ) -> None:
        """`deliver` gets the making of a batch, to be done off the program's thread."""
        self._spaces, self._deliver = spaces, deliver
        self.posted: Order | None = None  # another thread may replace it at any time
        self._order: Order | None = None  # that the last action followed
        self._rows: _Rows | None = None  # None if no batch is being filled
        self._pending: _Step | None = None  # the action that awaits its `observe`
        self._refused: bool | None = None  # if that was refused, whether it ended the episode
        self._following = np.zeros(0)  # the features that the last whole step led to
        self._history = History()  # of the policy that the last action followed
        self._state: Array | None = None  # of that history; None where it begins anew
        self._random = np.random.default_rng()
        self._return, self._between_episodes = 0.0, True

    def act(self, observation: object, masks: object = None) -> Any:
        if self._refused is not None:
            self.truncate(over=self._refused)
        if self._pending is not None:
            raise InputError("act() came twice; call observe() after each action")
        try:
            features = self._features("act() got", observation)
            masks = self._spaces.masks_for(observation, masks)
            options = sum(self._spaces.action_map.groups)
            (legal,) = np.ones((1, options), bool) if masks is None else self._spaces.legal(masks)
        except InputError:
            self.truncate(over=self._between_episodes)
            raise
        order = self.posted
        assert order is not None
        if (history := order.behaviour.network.history) != self._history:
            self._history, self._state = history, None
        row = order.behaviour.network.features.packed(history.rows(features, self._state)[None])
        if order is not self._order and (order.steps is not None or self._between_episodes):
            if self._order and self._order.endless and self._rows and self._rows.steps:
                self._hand_over(self._order, self._rows)
            self._order, self._rows = order, None if order.steps == 0 else _Rows()
        network, parameters = order.behaviour.network, order.behaviour.parameters
        noise = network.noise(parameters, 1, self._random)
        network.forbid(noise[0], legal)
        choice = network.mode(network.outputs(parameters, order.behaviour.inputs(row)) + noise)[0]
        self._pending = _Step(row[0], legal, choice)
        return self._spaces.as_action(self._spaces.action_map(choice))

    def observe(
        self, reward: object, after: object, terminated: bool, truncated: bool, info: object
    ) -> None:
        if self._pending is None:
            raise InputError("observe() came with no action; call act() first")
        order, rows, over = self._order, self._rows, bool(terminated or truncated)
        self._refused = over  # until the checks have passed
        paid, following = _reward(reward), self._features("observe() got", after)
        found = measures(info, order.measured) if order and over else {}
        step, total = self._pending, self._return + paid
        self._pending = self._refused = None
        state = self._history.state(step.observation, step.choice)
        self._following, self._state = self._history.rows(following, state), None if over else state
        self._return, self._between_episodes = 0.0 if over else total, over
        if order is None or rows is None:
            return
        rows.steps.append(step)
        rows.rewards.append(paid)
        full = len(rows.steps) == (order.steps or MAX_STEPS) or (over and order.steps is None)
        if over:
            self._end(order, rows, bool(terminated))
        if over and not math.isnan(total):
            rows.returns.append(total)
            rows.infos.append(found)
        if full or (order.endless and time.monotonic() - rows.began > SEGMENT_SECONDS):
            self._hand_over(order, rows)

    def _hand_over(self, order: Order, rows: _Rows) -> None:
        self._end(order, rows, terminated=False)
        self._rows = _Rows() if order.endless else None
        self._deliver(lambda: rows.made_for(order))

    def truncate(self, over: bool) -> None:
        """A step is missing, so the trajectory ends before it, and the return stays unknown."""
        order, rows = self._order, self._rows
        if order and rows and order.steps is None:
            self._order = self._rows = None  # the next whole episode fills the order
        elif order and rows and rows.steps:
            self._end(order, rows, terminated=False)
        self._pending = self._refused = self._state = None
        self._return, self._between_episodes = 0.0 if over else math.nan, over

    def _end(self, order: Order, rows: _Rows, terminated: bool) -> None:
        """After its last step, unless an episode has ended there."""
        following = order.behaviour.network.features.packed(self._following[None])[0]
        rows.ends.setdefault(len(rows.steps) - 1, (terminated, following))

    def _features(self, call: str, observation: object) -> Array:
        try:
            (features,) = self._spaces.flatten(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise self._spaces.misfit(call, observation, error) from None
        if not np.isfinite(features).all():
            raise InputError(f"{call} an observation with NaN or infinity")
        return np.array(features)  # a program may reuse its buffer


def _reward(reward: object) -> float:
    if not math.isfinite(paid := as_reward(reward, "observe() got")):
        raise InputError(f"observe() got the reward {paid}, and needs one with no NaN or infinity")
    return paid
