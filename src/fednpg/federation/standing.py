"""How one agent is doing, as its owner may know it. None of this is ever sent to a server."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fednpg import limits
from fednpg.collectors.ledger import FIRST_TURNS, Ledger
from fednpg.federation.returns import means

if TYPE_CHECKING:
    from fednpg.collectors.fallback import FallbackRecord
    from fednpg.federation.agent import Agent


@dataclass(frozen=True)
class Cost:
    """One limited cost, as a sum over an episode.

    Attributes:
        limit: The most that its mean may be.
        mean: Its mean over the policy's last 20 episodes.
        worst: The highest of any of the policy's episodes.
        controller: Its mean under the fallback's controller.
    """

    limit: float
    mean: float | None = None
    worst: float | None = None
    controller: float | None = None


@dataclass(frozen=True)
class Standing:
    """One agent's row in `fednpg status`. What is unknown is None.

    Attributes:
        name: The site's name, or else the agent's number.
        connected: Whether it takes part now.
        return_mean: The mean return of the policy's latest episodes.
        controller_return: That of its fallback's controller.
        fallback_share: The share of its last 100 episodes in which the controller acted.
        taken_back: The share of the policy's latest episodes that the controller had to finish.
            Those flatter its return and its costs.
        held_back: Why the policy gets few episodes or none, if that is so.
        overridden: The share of the policy's latest steps that were overridden.
        costs: Each limited cost, by its key.
    """

    name: str
    connected: bool = True
    return_mean: float | None = None
    controller_return: float | None = None
    fallback_share: float | None = None
    taken_back: float | None = None
    held_back: str | None = None
    overridden: float | None = None
    costs: dict[str, Cost] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, agent: "Agent | None", fallback: "FallbackRecord | None") -> "Standing":
        """Read the standing off an agent and its fallback. A site has no agent until it joins."""
        ledger = fallback.account.ledger if fallback else None
        measured = ledger is not None and len(ledger.controller) > 0
        usual = ledger.usual.tolist() if ledger is not None and measured else []

        return_mean = None
        taken_back = None
        if ledger is not None and len(ledger.policy):
            return_mean = float(ledger.policy[:, 0].mean())
            taken_back = float(ledger.taken_back.mean())
        elif agent:
            return_mean, _ = means(agent.state.episodes.latest)

        costs = {}
        for column, (key, limit) in enumerate(_limits(agent, fallback).items(), 1):
            multiplier = agent.constraints.multipliers[key] if agent else None
            known = multiplier is not None and math.isfinite(multiplier.worst)
            costs[key] = Cost(
                limit=limit,
                mean=float(multiplier.recent.mean()) if multiplier and known else None,
                worst=multiplier.worst if multiplier and known else None,
                controller=0.0 - usual[column] if usual else None,
            )
        return cls(
            name=name,
            return_mean=return_mean,
            controller_return=usual[0] if usual else None,
            fallback_share=float(ledger.fallbacks.mean()) if ledger and measured else None,
            taken_back=taken_back,
            held_back=_why_held_back(fallback, ledger) if fallback and ledger else None,
            overridden=agent.constraints.overridden if agent else None,
            costs=costs,
        )

    @property
    def is_ahead(self) -> bool | None:
        """Whether the policy earns more than the controller, unaided and within its limits."""
        if self.return_mean is None or self.controller_return is None:
            return None
        is_sound = not (self.taken_back or self.held_back or self.broken_limits)
        return is_sound and self.return_mean > self.controller_return

    @property
    def mean_costs(self) -> dict[str, float]:
        """The mean of each cost that is known."""
        return {key: cost.mean for key, cost in self.costs.items() if cost.mean is not None}

    @property
    def broken_limits(self) -> list[str]:
        """The keys of the costs whose mean is over its limit."""
        return limits.broken(self.mean_costs, {key: cost.limit for key, cost in self.costs.items()})

    def notices(self) -> list[str]:
        """Say what its owner must know when a run ends."""
        notices = [
            f"the policy breaks its limit on {key!r}, with {self.costs[key].mean:.4g} against "
            f"{self.costs[key].limit:.4g}"
            for key in self.broken_limits
        ]
        if self.held_back:
            notices.append(f"the policy is held back, since {self.held_back}")
        return notices


def _limits(agent: "Agent | None", fallback: "FallbackRecord | None") -> limits.Limits:
    if agent:
        return agent.constraints.limits
    return fallback.limits if fallback else {}


def _why_held_back(fallback: "FallbackRecord", ledger: Ledger) -> str | None:
    if fallback.shadow:
        return "the site is in shadow"
    if len(ledger.controller) < FIRST_TURNS:
        return "the controller is still being measured"
    worse, *costly = (ledger.failing | ledger.overdrawn).tolist()
    for key, is_broken in zip(fallback.limits, costly, strict=True):
        if is_broken:
            return f"the policy has broken the limit on {key!r}"
    return "the policy has done worse than the controller" if worse else None
