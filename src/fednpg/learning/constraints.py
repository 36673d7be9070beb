"""Keeping an agent's costs within its limits, and its actions clear of an interlock.

Each cost has a critic of the agent's own, and a Lagrange multiplier λ. The policy then learns from

    Â − Σ λ Â_cost

where each Â_cost is standardised, as Â is. The step's line search so judges the penalised gain.
The critic, the multiplier and the limit all stay at the agent, whose terms are as without them
(Jin et al., arXiv 2405.03236).

An override is one more cost, whose multiplier is fixed.
"""

import logging
import math
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.algorithms.base import SharedState
from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.config import MAX_EPISODE_STEPS, Learning
from fednpg.learning.advantages import trace_shares
from fednpg.learning.calibration import Normalisation
from fednpg.learning.critics import Adjustments, Critic
from fednpg.learning.own_critic import OwnCritic
from fednpg.learning.replay import ReplayCritic
from fednpg.limits import Limits, unseen
from fednpg.policy.network import PolicyNetwork

# A multiplier is set by a PI controller, on the cost's relative excess (Stooke et al., 2020).
PROPORTIONAL_GAIN = 2.0
INTEGRAL_GAIN = 0.05
MARGIN = 0.2  # It aims this share under the limit, since a cost hovers around its aim.
LARGEST_EXCESS = 4.0  # A cost far over its limit must not wind the integral up at once.
LARGEST_MULTIPLIER = 100.0  # At this size, the rewards have no say any more.

OVERRIDE_MULTIPLIER = 2.0  # With this, avoiding an override outweighs all that the reward can say.
# The overrides' advantages are never magnified beyond this scale, or rounding would drown rewards.
LEAST_OVERRIDE_SCALE = 0.25
CLEAR_OVERRIDE = 0.1  # An action is clearly another if it is so many standard deviations away.

RECENT_EPISODES = 20  # A cost is shown, and judged, as the mean of so many episodes.
_BATCH_WEIGHT = 0.1  # Each batch has this weight in a running mean.
_OVERRIDES = "overrides"  # the key of their penalty in a checkpoint

UNMET_NOTICE = (
    "agent %d: its limit on %r cannot be met. The mean is %.4g, against %.4g, though the "
    "policy has long heeded that cost before all else"
)
ALL_OVERRIDDEN_NOTICE = (
    "agent %d: every action of a batch was overridden; check that the applied action is in the "
    "units of the action space"
)

log = logging.getLogger(__name__)


class Multiplier(NamedTuple):
    """An agent's record of one cost, and its price. Checkpoints store it by its fields' names.

    Attributes:
        recent: The costs of the latest episodes.
        worst: The highest cost of any episode so far.
        excess: By how much the latest batch's episodes passed the aim, as a share of the limit.
        backlog: The excess that has yet to enter the integral.
        integral: The integral part of the multiplier.
        steps_unseen: How many steps have passed without the cost in `info`, or −1 once it was.
    """

    recent: Array = np.zeros(0)
    worst: float = -math.inf
    excess: float = 0.0
    backlog: float = 0.0
    integral: float = 0.0
    steps_unseen: int = 0

    @property
    def value(self) -> float:
        """λ, in standard deviations of the advantage for each of the cost's."""
        proportional = PROPORTIONAL_GAIN * self.excess * max(self.integral, 1)
        return float(np.clip(self.integral + proportional, 0, LARGEST_MULTIPLIER))

    def after(self, episodes: Array, limit: float) -> "Multiplier":
        """Take in the costs of the episodes that ended in a batch, if any did."""
        if not len(episodes):
            return self
        mean = float(episodes.mean())
        aim = limit - MARGIN * abs(limit)
        excess = (mean - aim) / (abs(limit) or abs(mean) or 1)
        # What one rare costly episode has beyond the largest excess counts in the next batches.
        is_lasting = self.excess == LARGEST_EXCESS and excess >= LARGEST_EXCESS
        owed = LARGEST_EXCESS if is_lasting else self.backlog + excess
        # The integral grows in proportion to itself, since one agent may have to outweigh many.
        growth = INTEGRAL_GAIN * min(owed, LARGEST_EXCESS) * (1 + self.integral)
        return self._replace(
            recent=np.append(self.recent, episodes)[-RECENT_EPISODES:],
            worst=max(self.worst, float(episodes.max())),
            excess=min(excess, LARGEST_EXCESS),
            backlog=max(owed - LARGEST_EXCESS, 0.0),
            integral=float(np.clip(self.integral + growth, 0, LARGEST_MULTIPLIER)),
        )


class Penalty:
    """One cost's critic, and the running scale of its advantages."""

    def __init__(self, critic: Critic, learning: Learning, least_scale: float = 0.0) -> None:
        self.critic = critic
        self._learning = learning
        self._least_scale = least_scale
        self._variance = 0.0

    def __copy__(self) -> "Penalty":
        twin = Penalty(copy(self.critic), self._learning, self._least_scale)
        twin._variance = self._variance
        return twin

    def advantages(
        self, shared: SharedState, costs: Batch, samples: Batch, adjustments: Adjustments
    ) -> Array:
        """Give the standardised advantage of the cost for each of the surrogate's `samples`.

        `costs` is the agent's normalised batch, with the costs in place of its rewards.
        """
        estimates = self.critic.advantages_of(samples, shared, costs, adjustments)
        variance = float(estimates.var())
        weight = _BATCH_WEIGHT if self._variance else 1.0
        self._variance += weight * (variance - self._variance)
        scale = max(math.sqrt(self._variance), self._least_scale)
        normalisation = Normalisation(centre=float(estimates.mean()), scale=scale)
        return normalisation.applied(estimates, trace_shares(samples, self._learning))

    def save(self, since: int) -> Saved:
        """Give its part of a checkpoint, as `Critic.save` does."""
        return {"critic": self.critic.save(since), "variance": self._variance}

    def restore(self, saved: Saved) -> None:
        """Take up what `save` gave."""
        self.critic.restore(saved["critic"])
        self._variance = float(saved["variance"])


class Constraints:
    """An agent's limits and overrides, with what it has learned of each.

    Args:
        limits: The most that each cost's mean may be, in the order of a batch's columns.
        network: The policy's network.
        learning: The run's settings.
        agent: The agent's index.
        seed: The seed of the critics' draws, or None for secret ones.

    Attributes:
        multipliers: The record and the price of each limited cost.
        overridden: The share of the policy's steps that were overridden, in its latest batch that
            had any steps of the policy. It is None until some step has been.
    """

    def __init__(
        self,
        limits: Limits,
        network: PolicyNetwork,
        learning: Learning,
        agent: int,
        seed: int | None,
    ) -> None:
        self.limits = limits
        self.multipliers = {key: Multiplier() for key in limits}
        self.overridden: float | None = None
        self._network = network
        self._learning = learning.model_copy(
            update={"critic": "own", "personal": False, "standardise": True}
        )
        self._agent = agent
        self._seed = seed
        self._penalties = [self._new_penalty() for _ in limits]
        self._overrides: Penalty | None = None  # It is made at the first override.
        self._unmet = frozenset[str]()  # The agent has said that it cannot meet these.

    def __copy__(self) -> "Constraints":
        twin = object.__new__(Constraints)
        vars(twin).update(vars(self))
        twin._penalties = list(map(copy, self._penalties))
        twin._overrides = copy(self._overrides)
        return twin

    def remember(self, batch: Batch, log_std: Array, iteration: int, stream: int) -> None:
        """Take note of a new batch in raw units, which was drawn with this `log_std`."""
        self.multipliers = {
            key: self._multiplier_after(batch, column, key)
            for column, key in enumerate(self.limits)
        }
        for penalty, costs in zip(self._penalties, self._cost_batches(batch), strict=False):
            penalty.critic.remember(costs, iteration, stream)

        if self._overrides is None and not batch.overridden.any():
            return
        is_clear = self._gaps(batch, log_std) > CLEAR_OVERRIDE
        if self._overrides is None and is_clear.any():
            self._overrides = self._new_penalty(LEAST_OVERRIDE_SCALE)
        if self._overrides is not None:
            self._overrides.critic.remember(self._override_batch(batch, log_std), iteration, stream)
            if batch.policy_steps:
                self._note_overrides(float(is_clear.sum() / batch.policy_steps))

    def penalties(
        self, shared: SharedState, batch: Batch, samples: Batch, adjustments: Adjustments
    ) -> Array | None:
        """Give Σ λ Â_cost for each of the surrogate's `samples`, or None if there is no cost.

        `batch` is the normalised batch. The critics learn from it, even while λ is zero.
        """
        if not self.limits and self._overrides is None:
            return None
        adjustments = adjustments._replace(unit=1.0, offset=0.0, code=None)
        total = np.zeros(len(samples), np.float32)
        priced = zip(self._penalties, self.multipliers.values(), strict=True)
        for (penalty, multiplier), costs in zip(priced, self._cost_batches(batch), strict=False):
            total += multiplier.value * penalty.advantages(shared, costs, samples, adjustments)
        if self._overrides is not None:
            log_std = self._network.log_std(adjustments.acting(shared.parameters))
            costs = self._override_batch(batch, log_std)
            total += OVERRIDE_MULTIPLIER * self._overrides.advantages(
                shared, costs, samples, adjustments
            )
        return total

    def save(self, since: int) -> Saved:
        """Give the multipliers and the critics, as `Critic.save` does."""
        saved = {
            str(column): penalty.save(since) | {"multiplier": trees.saved(self.multipliers[key])}
            for column, (key, penalty) in enumerate(zip(self.limits, self._penalties, strict=True))
        }
        if self._overrides is not None:
            saved[_OVERRIDES] = self._overrides.save(since) | {"share": self.overridden or 0.0}
        return saved

    def restore(self, saved: Saved) -> None:
        """Take up what `save` gave."""
        for column, (key, penalty) in enumerate(zip(self.limits, self._penalties, strict=True)):
            if str(column) in saved:
                penalty.restore(saved[str(column)])
                self.multipliers[key] = trees.restored(
                    Multiplier(), saved[str(column)]["multiplier"]
                )
        if _OVERRIDES in saved:
            self._overrides = self._new_penalty(LEAST_OVERRIDE_SCALE)
            self._overrides.restore(saved[_OVERRIDES])
            self.overridden = float(saved[_OVERRIDES]["share"])

    def _new_penalty(self, least_scale: float = 0.0) -> Penalty:
        learning = self._learning
        critic: Critic
        if learning.replay:
            critic = ReplayCritic(self._network, learning, self._agent, self._seed)
        else:
            critic = OwnCritic(self._network.features, learning, self._agent, self._seed)
        return Penalty(critic, learning, least_scale)

    def _multiplier_after(self, batch: Batch, column: int, key: str) -> Multiplier:
        """Update one cost's multiplier. Refuse a key that `info` never has, which may be a typo."""
        limit = self.limits[key]
        multiplier = self.multipliers[key]
        if multiplier.steps_unseen >= 0:
            is_seen = np.isfinite(batch.costs[:, column]).any()
            steps = -1 if is_seen else multiplier.steps_unseen + batch.new_steps
            if not is_seen and (len(batch.returns) or steps > MAX_EPISODE_STEPS):
                raise unseen(key)
            multiplier = multiplier._replace(steps_unseen=steps)

        multiplier = multiplier.after(batch.episode_costs[:, column], limit)
        is_stuck = multiplier.integral == LARGEST_MULTIPLIER and multiplier.recent.mean() > limit
        if is_stuck and key not in self._unmet:
            self._unmet |= {key}
            log.warning(UNMET_NOTICE, self._agent, key, multiplier.recent.mean(), limit)
        return multiplier

    def _cost_batches(self, batch: Batch) -> list[Batch]:
        """Give the batch once for each cost that it has, with that cost in place of the rewards."""
        return [replace(batch, rewards=np.nan_to_num(costs)) for costs in batch.costs.T]

    def _note_overrides(self, share: float) -> None:
        if share == 1 and self.overridden is None:
            log.warning(ALL_OVERRIDDEN_NOTICE, self._agent)
        self.overridden = share

    def _gaps(self, batch: Batch, log_std: Array) -> Array:
        """Give how far each step was overridden: in standard deviations, and in other picks."""
        draws = self._network.draws
        gaps = np.where(batch.overridden[:, None], np.abs(batch.taken - batch.choices), 0)
        return np.asarray(gaps[:, :draws] @ np.exp(-log_std) + (gaps[:, draws:] > 0).sum(axis=1))

    def _override_batch(self, batch: Batch, log_std: Array) -> Batch:
        """Give the batch with each step's cost of being overridden in place of its reward.

        That cost follows from the action that was asked for, and so this batch has no applied
        action but the controller's. It grows with the gap, which shows a policy the way back even
        if all its draws are overridden.
        """
        gaps = self._gaps(batch, log_std)
        costs = (gaps > CLEAR_OVERRIDE) + np.log1p(gaps)
        applied = batch.applied
        if applied.size:
            applied = np.where(batch.overridden[:, None], np.float32(np.nan), applied)
        return replace(batch, rewards=costs.astype(float), applied=applied)
