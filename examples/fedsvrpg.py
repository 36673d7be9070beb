"""FedSVRPG-M: Algorithm 1 of Wang, He, Zhang, Miao and Anderson (ICML 2024).

In round r, each of an agent's K local steps draws fresh trajectories τ under its own θ_k:

    u_k = β g(τ | θ_k) + (1 − β) [u_r + g(τ | θ_k) − w(τ) g(τ | θ_{r−1})]
    θ_{k+1} = θ_k + η u_k

w(τ) is a whole trajectory's probability under θ_{r−1} over that under θ_k. With the agents' mean
change Δ, the server sets u_{r+1} = Δ / (ηK) and θ_{r+1} = θ_r + λ u_{r+1}. Here λ is ηK times the
setting `eta`.

There are two departures. The paper takes u_0 from a batch of its own, and here the first round has
β = 1. The paper assumes that w has a bounded variance, and here it is cut off at `max_weight`.

fednpg train CartPole-v1 --algo fedsvrpg:FedSVRPGM --local-steps 4 --beta 0.6 --iterations 5
"""

import numpy as np
from pydantic import Field

import fednpg


class FedSVRPGM(fednpg.LocalAlgorithm):
    class Options(fednpg.Options):
        local_lr: float = Field(0.1, gt=0)
        """η, the size of a local step."""
        beta: float = Field(0.5, gt=0, le=1)
        """β, the weight of the fresh gradient. With 1 this is federated averaging."""
        max_weight: float = Field(2.0, ge=1)
        """Where an importance weight is cut off."""

    def __init__(self, learning, network):
        super().__init__(learning, network)
        zeros = np.zeros(self.size, np.float32)
        self.carried = {"estimate": zeros, "previous": zeros, "known": False}  # u_r and θ_{r−1}

    def local_step(self, state, shared, problem, agent):
        options, carried = self.options, shared.carried
        estimate = problem.gradient
        if carried["known"]:
            weights = self.trajectory_weights(problem, carried["previous"])
            stale = problem.gradient_at(carried["previous"], weights * problem.advantages)
            estimate = problem.gradient + (1 - options.beta) * (carried["estimate"] - stale)
        return state, options.local_lr * estimate

    def trajectory_weights(self, problem, parameters):
        """Give w(τ) at each step of each trajectory of the batch."""
        trajectory = np.cumsum(problem.ends) - problem.ends
        log_weights = np.bincount(trajectory, problem.log_ratios(parameters))
        return np.exp(np.minimum(log_weights, np.log(self.options.max_weight)))[trajectory]

    def direction(self, shared, broadcast):
        estimate = broadcast / (self.options.local_lr * self.learning.local_steps)
        return broadcast, {"estimate": estimate, "previous": shared.parameters, "known": True}
