"""Policy gradient whose momentum is corrected with importance weights.

This is FedSVRPG-M (Wang, He, Zhang, Miao and Anderson, ICML 2024) with one local step, which is
IS-MBPG (Huang, Gao, Pei and Huang, ICML 2020) over the agents' mean:

    u ← g(θ) + (1 − β) · (u − w · g(θ_old))

Both gradients are of the same batch, and w is the ratio of the chances of an episode's actions so
far under θ_old and θ.

fednpg train CartPole-v1 --algo variance_reduced:VarianceReduced --beta 0.6 --iterations 5
"""

import numpy as np
from pydantic import Field

import fednpg


class VarianceReduced(fednpg.Algorithm):
    class Options(fednpg.Options):
        beta: float = Field(0.5, gt=0, le=1)
        """The weight of the fresh gradient. With 1 this is plain policy gradient."""
        max_weight: float = Field(2.0, ge=1)
        """Where an importance weight is cut off."""

    def __init__(self, learning, network):
        super().__init__(learning, network)
        self.zeros = np.zeros(self.size, np.float32)
        self.server_state = self.zeros  # u
        self.carried = {"old": self.zeros, "known": False}  # what everyone holds

    def uplink(self, iteration):
        return fednpg.like({"gradient": self.zeros, "weight": 0.0})

    def contribute(self, state, shared, problem, agent):
        if not shared.carried["known"]:
            return state, {"gradient": problem.gradient, "weight": 1.0}
        old = shared.carried["old"]
        episodes = np.split(problem.log_ratios(old), np.flatnonzero(problem.ends)[:-1] + 1)
        logs = np.concatenate([np.cumsum(episode) for episode in episodes])
        weights = np.exp(np.minimum(logs, np.log(self.options.max_weight)))
        stale = problem.gradient_at(old, weights * problem.advantages)
        gradient = problem.gradient - (1 - self.options.beta) * stale
        return state, {"gradient": gradient, "weight": weights.mean()}

    def combine(self, state, shared, terms, ask):
        estimate = terms.mean["gradient"] + (1 - self.options.beta) * state
        metrics = {"importance_weight": terms.mean["weight"]}
        return estimate, fednpg.Proposal(estimate, estimate @ estimate, metrics)

    def direction(self, shared, broadcast):
        return broadcast, {"old": shared.parameters, "known": True}
