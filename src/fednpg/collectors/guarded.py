"""The acting loop for one environment that has a fallback."""

from collections.abc import Iterator, Sequence

import numpy as np

from fednpg import trees
from fednpg.arrays import Array, Saved
from fednpg.collectors.base import Behaviour, Streams
from fednpg.collectors.fallback import Fallback
from fednpg.collectors.python_driver import PythonDriver
from fednpg.collectors.steps import Transitions
from fednpg.envs.groups import Outcome, Single
from fednpg.envs.interface import Measured
from fednpg.envs.naming import Env

_ACCOUNT = "account"  # the key of the fallback's state in a checkpoint


class Guarded(Single):
    """One environment, in which the controller's action replaces the policy's when that is due."""

    def __init__(self, env: Env, measured: Measured, fallback: Fallback) -> None:
        super().__init__(env, measured, needs_every_step=True)
        self._fallback = fallback
        self._starting = True
        self.replaying = False  # The actions are then those that were taken, and are not judged.

    def reset(self, seed: int | None) -> Array:
        self._starting = True
        return super().reset(seed)

    def step(self, actions: Array) -> Outcome:
        """Take one step. If the controller acts, its action is written into `actions`."""
        fallback = self._fallback
        masks = self._masks() if self._masks and self.spaces.masked else None
        starting = self._starting
        self._starting = False
        if self.replaying:
            fallback.controller.act(self.observation, masks, starting)  # It may have a state.
            return super().step(actions)

        own = fallback.act(self.observation, masks, starting, proposed=actions[0])
        if own is not None:
            actions[0] = own
        outcome = super().step(actions)
        if np.isfinite(outcome.rewards):  # The driver refuses any other.
            fallback.observe(float(outcome.rewards), outcome.infos[0], outcome.turnover is not None)
        action = None if own is None else self.spaces.as_action(own)
        return outcome.under_fallback(action, fallback.account.policy_has_acted)


class GuardedDriver(PythonDriver):
    """The driver of a `Guarded` environment, whose saved state holds the fallback's account."""

    def __init__(self, env: Env, measured: Measured, fallback: Fallback) -> None:
        self._guarded = Guarded(env, measured, fallback)
        super().__init__(self._guarded, measured, costs=fallback.keys)
        self._fallback = fallback
        self._account = fallback.account  # A shallow copy of the driver keeps this as it was.

    def _advance(
        self, policies: Sequence[Behaviour], count: int, streams: Streams, one_episode: bool
    ) -> Transitions:
        transitions = super()._advance(policies, count, streams, one_episode)
        self._account = self._fallback.account
        return transitions

    def save(self) -> Saved:
        return super().save() | {_ACCOUNT: trees.saved(self._account)}

    def restore(self, saved: Saved) -> Iterator[str | None]:
        if _ACCOUNT in saved:
            self._fallback.restore(saved[_ACCOUNT])
            self._account = self._fallback.account
        self._guarded.replaying = True
        yield from super().restore(saved)
        self._guarded.replaying = False
