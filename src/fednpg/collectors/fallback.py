"""The fallback: a site's own controller, which acts whenever the policy is not trusted.

This is the site's own decision. It rests on the site's own rewards and costs, so no server can
overrule it. `ledger.py` has the rules, and this file applies them step by step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.arrays import Array, Saved
from fednpg.collectors.ledger import Ledger, Turn
from fednpg.config import NO_DEMOS
from fednpg.envs.interface import costs_in, spaces_of
from fednpg.envs.making import loaded_in, time_limit
from fednpg.envs.naming import Env
from fednpg.errors import InputError
from fednpg.limits import Limits
from fednpg.policy.controllers import Controller, checked_controller
from fednpg.policy.spaces import Sample, Spaces

LONGEST_TURN = 1000  # A turn ends after so many steps, in a task with no time limit.


class Account(NamedTuple):
    """All of a fallback's state. It is replaced and never changed, so any thread may read it."""

    ledger: Ledger
    turn: Turn
    policy_has_acted: bool = False  # in the episode in progress


class FallbackRecord:
    """All that is known of a fallback, without its controller, so that it can be pickled.

    Attributes:
        name: What the controller is called.
        limits: The site's limits on its costs.
        shadow: Whether the controller is to act always.
        account: The state of its account.
    """

    def __init__(self, name: str, limits: Limits, shadow: bool = False) -> None:
        self.name = str(name)
        self.limits = limits
        self.shadow = shadow
        ledger = Ledger.empty(list(limits.values()))
        self._enter(Account(ledger, Turn.new(len(ledger.balance))))

    def restore(self, saved: Saved) -> None:
        """Take up an account that `trees.saved` has stored. The limits may have changed since."""
        account = trees.restored(self.account, saved)
        ledger = account.ledger._replace(limits=self.account.ledger.limits)
        self._enter(account._replace(ledger=ledger))

    def _enter(self, account: Account) -> None:
        """Take an account with a new ledger, and work out once what each step will ask of that."""
        self._pace = account.ledger.pace
        self._allowed_drawdowns = account.ledger.allowed_drawdowns
        self.account = account


class Fallback(FallbackRecord):
    """A controller, and the account that says when the policy may act in its place.

    `time_limit` is the most steps that an episode can have, if that is known.
    """

    def __init__(
        self,
        name: str,
        controller: Controller,
        spaces: Spaces,
        limits: Limits,
        time_limit: int | None,
        shadow: bool = False,
    ) -> None:
        super().__init__(name, limits, shadow)
        self.controller = controller
        self.keys: Sequence[str] = list(limits)
        self._spaces = spaces
        self._longest_turn = time_limit or LONGEST_TURN

    def act(
        self, observation: Sample, masks: Sample, starting: bool, proposed: Array | None
    ) -> Array | None:
        """Give the numbers of the controller's action, or None if the policy's is to be taken.

        The controller sees every observation, so that it can take over at any step.

        Args:
            observation: What the environment shows.
            masks: Its action masks, if it has any.
            starting: Whether an episode begins here.
            proposed: The numbers of the policy's action, or None if there is no policy yet.
        """
        action = self.controller.act(observation, masks, starting)
        if starting:
            self.begin_episode()
        ledger, turn, policy_has_acted = self.account
        if not turn.steps:
            is_offered = proposed is not None and not self.shadow
            turn = turn._replace(is_policys=is_offered and ledger.policy_is_due)
        if turn.policy_acts and (proposed is None or not np.isfinite(proposed).all()):
            turn = turn._replace(taken_back=True)
        self.account = Account(ledger, turn, policy_has_acted or turn.policy_acts)
        if turn.policy_acts:
            return None
        return self._spaces.numbers_of(action, "the controller gave")

    def begin_episode(self) -> None:
        """Note that an episode begins, and close any turn that never came to its end."""
        ledger, turn, _ = self.account
        if turn.steps:
            self._enter(Account(ledger.after_abandoning(turn), Turn.new(len(turn.scores))))
        self.account = self.account._replace(policy_has_acted=False)

    def observe(self, reward: float, info: object, over: bool) -> None:
        """Enter what came of a step. Unless `act` has said otherwise, it was the controller's."""
        ledger, turn, policy_has_acted = self.account
        scores = np.array([reward, *np.nan_to_num(np.negative(costs_in(info, self.keys)))])
        turn = turn.extended(scores, self._pace, self._allowed_drawdowns)
        if over or turn.steps >= self._longest_turn:
            self._enter(Account(ledger.after(turn), Turn.new(len(scores)), policy_has_acted))
        else:
            self.account = Account(ledger, turn, policy_has_acted)


class Safeguards(NamedTuple):
    """What an agent's owner has set to keep its plant safe. None of it leaves the agent."""

    limits: Limits = {}  # noqa: RUF012
    fallback: Fallback | None = None

    @classmethod
    def in_env(cls, env: Env, limits: Limits, name: str) -> "Safeguards":
        """Make those of an agent with an environment. `name` is its entry of `fallback`."""
        if name == NO_DEMOS:
            return cls(limits)
        spaces = spaces_of(env)
        controller = Controller(checked_controller(name, loaded_in(env, name)), spaces)
        return cls(limits, Fallback(name, controller, spaces, limits, time_limit(env)))


NO_SAFEGUARDS = Safeguards()


def check_shadow(shadow: bool, has_fallback: bool) -> None:
    """Refuse a site that is to be in shadow, and has no controller."""
    if shadow and not has_fallback:
        raise InputError("in shadow a controller always acts, so give one as the fallback")
