"""A site's account of its controller and its policy, which decides whose turn it is.

A *turn* is an episode, or a stretch of one that is very long. Its *scores* are its return, and then
each limited cost with its sign turned, so that more is always better. Each score has a *floor*: a
little under the controller's mean, or the limit if that is lower still.

The *balance* is by how much all the turns so far have beaten the floors. The controller's turns pay
into it, and a worse policy's draw on it. The policy gets a turn only if the balance can bear that,
as in conservative bandits (Wu et al., 2016).
"""

from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array

# A floor lies this share under the controller's mean. The promise is twice that, since the mean is
# an estimate, and a turn that is taken back has lost something by then.
TOLERANCE = 0.05

FIRST_TURNS = 5  # The controller takes so many turns before the policy has its first.
FIRST_SHARE = 1 / 4  # The policy's share of the turns starts here.
GROWTH = 1.5  # It grows by this factor with each turn that is not clearly worse.
LARGEST_SHARE = 15 / 16  # The controller keeps the rest, so that its record follows the plant.

CONTROLLER_WINDOW = 32  # The controller is judged by so many of its latest turns.
POLICY_WINDOW = 5  # The policy changes, so it is judged by fewer.
SHARE_WINDOW = 100  # The share of fallbacks is shown for so many turns.
STANDARD_ERRORS = 2.0  # A policy is clearly worse only by more than so many of these.
LARGEST_LOSS = 2.0  # No one turn may draw more than so many times a floor's size from the balance.


class Turn(NamedTuple):
    """The turn in progress.

    Attributes:
        scores: Its scores so far.
        drawdowns: The furthest that each score has lagged behind the controller's mean pace.
        steps: How many steps it has had.
        is_policys: Whether it was given to the policy.
        taken_back: Whether the controller has since taken it over.
    """

    scores: Array
    drawdowns: Array
    steps: int = 0
    is_policys: bool = False
    taken_back: bool = False

    @classmethod
    def new(cls, columns: int) -> "Turn":
        """Make a turn of the controller's that has had no step."""
        return cls(scores=np.zeros(columns), drawdowns=np.zeros(columns))

    @property
    def policy_acts(self) -> bool:
        """Whether the next action is the policy's."""
        return bool(self.is_policys and not self.taken_back)

    def extended(self, scores: Array, pace: Array, allowed: Array) -> "Turn":
        """Add one step's scores. The turn is taken back if it lags by more than is `allowed`."""
        steps = self.steps + 1
        totals = self.scores + scores
        drawdowns = np.maximum(self.drawdowns, pace * steps - totals)
        taken_back = self.taken_back or (self.is_policys and bool((drawdowns > allowed).any()))
        return Turn(totals, drawdowns, steps, is_policys=self.is_policys, taken_back=taken_back)


class Ledger(NamedTuple):
    """The account of the turns that have ended. Files store it by its fields' names.

    Attributes:
        limits: The least that each score may be by its limit. The return has none, so it is +inf.
        balance: By how much the turns so far have beaten the floors.
        controller: The scores of the controller's latest turns, with a row for each.
        lengths: The steps of those turns.
        drawdowns: Their drawdowns.
        policy: The scores of the policy's latest turns.
        taken_back: For each of those, whether the controller had to finish it.
        fallbacks: For each of the latest turns, whether the controller acted in it.
        trust: The share of the turns that the policy has earned.
        credit: The sum of the policy's share over the turns, less the turns that it has had.
    """

    limits: Array
    balance: Array
    controller: Array
    lengths: Array
    drawdowns: Array
    policy: Array
    taken_back: Array
    fallbacks: Array
    trust: float = FIRST_SHARE
    credit: float = 1.0

    @classmethod
    def empty(cls, limits: list[float]) -> "Ledger":
        """Make the ledger of a site that has had no turn, and has these limits on its costs."""
        no_turns = np.zeros((0, 1 + len(limits)))
        return cls(
            limits=np.array([np.inf, *np.negative(limits)]),
            balance=np.zeros(1 + len(limits)),
            controller=no_turns,
            lengths=np.zeros(0),
            drawdowns=no_turns,
            policy=no_turns,
            taken_back=np.zeros(0, bool),
            fallbacks=np.zeros(0, bool),
        )

    @property
    def usual(self) -> Array:
        """The controller's mean scores. They are zero before its first turn has ended."""
        return np.asarray(self.controller.sum(axis=0) / max(len(self.controller), 1))

    @property
    def pace(self) -> Array:
        """The controller's mean scores for one step."""
        return np.asarray(self.controller.sum(axis=0) / max(self.lengths.sum(), 1))

    @property
    def floors(self) -> Array:
        """The least that the site's mean scores may be.

        If the controller itself breaks a limit, the policy need only be about as good as it.
        """
        return np.minimum(self.usual - TOLERANCE * np.abs(self.usual), self.limits)

    @property
    def slack(self) -> Array:
        """What each of the controller's turns pays into the balance."""
        return np.asarray(self.usual - self.floors)

    @property
    def allowed_drawdowns(self) -> Array:
        """How far a policy's turn may lag: as far as the controller's have, and what is spare."""
        spare = np.minimum(self.balance + self.slack, LARGEST_LOSS * np.abs(self.floors))
        return np.asarray(self.drawdowns.max(axis=0, initial=0) + spare)

    @property
    def clear_losses(self) -> Array:
        """By how much the policy trails the controller, less what chance may explain."""
        if not len(self.policy):
            return np.zeros_like(self.balance)
        counts = 1 / len(self.policy) + 1 / len(self.controller)
        standard_errors = self.controller.std(axis=0, ddof=1) * np.sqrt(counts)
        return np.asarray(self.usual - self.policy.mean(axis=0) - STANDARD_ERRORS * standard_errors)

    @property
    def failing(self) -> Array:
        """For each score, whether the policy's is clearly under its floor."""
        return np.asarray(self.clear_losses > self.slack)

    @property
    def overdrawn(self) -> Array:
        """For each score, whether the balance could not bear another turn like the policy's."""
        expected = self.policy.mean(axis=0) if len(self.policy) else self.usual
        return np.asarray(self.balance + expected - self.floors < 0)

    @property
    def share(self) -> float:
        """The share of the turns that is due to the policy.

        A failing policy gets only as many as the controller's turns pay for, so that it can still
        learn, and can show that it has.
        """
        if len(self.controller) < FIRST_TURNS or self.overdrawn.any():
            return 0.0
        failing = self.failing
        affordable = self.slack[failing] / self.clear_losses[failing]
        return float(min([self.trust, *affordable]))

    @property
    def policy_is_due(self) -> bool:
        """Whether the next turn is the policy's."""
        return self.credit >= 1 and self.share > 0

    def after(self, turn: Turn) -> "Ledger":
        """Enter a turn that has ended."""
        ledger = self._after_policy(turn) if turn.is_policys else self._after_controller(turn)
        fallbacks = np.append(self.fallbacks, not turn.policy_acts)[-SHARE_WINDOW:]
        # A turn that was due to the policy, and went to the controller, is not made up for later.
        credit = self.credit - (self.credit >= 1) + ledger.share
        if len(ledger.controller) <= FIRST_TURNS and not len(ledger.policy):
            credit = 1.0
        return ledger._replace(fallbacks=fallbacks, credit=credit)

    def after_abandoning(self, turn: Turn) -> "Ledger":
        """Enter a turn that was broken off. A policy answers for how far it had got behind."""
        if not turn.is_policys:
            return self
        lag = np.maximum(self.pace * turn.steps - turn.scores, 0)
        return self.after(turn._replace(scores=self.usual - lag))

    def _after_controller(self, turn: Turn) -> "Ledger":
        def with_latest(rows: Array, row: Array | int) -> Array:
            return np.concatenate([rows, np.array([row])])[-CONTROLLER_WINDOW:]

        # The first turn had no pace to lag behind.
        drawdowns = turn.drawdowns if len(self.controller) else np.zeros_like(turn.drawdowns)
        ledger = self._replace(
            controller=with_latest(self.controller, turn.scores),
            lengths=with_latest(self.lengths, turn.steps),
            drawdowns=with_latest(self.drawdowns, drawdowns),
        )
        return ledger._replace(balance=self.balance + ledger.slack)

    def _after_policy(self, turn: Turn) -> "Ledger":
        ledger = self._replace(
            policy=np.vstack([self.policy, turn.scores])[-POLICY_WINDOW:],
            taken_back=np.append(self.taken_back, turn.taken_back)[-POLICY_WINDOW:],
            balance=self.balance + turn.scores - self.floors,
        )
        if ledger.failing.any():
            return ledger._replace(trust=FIRST_SHARE)
        return ledger._replace(trust=min(GROWTH * self.trust, LARGEST_SHARE))
