"""Policy gradient with momentum at the server, as in FedAvgM (Hsu, Qi and Brown, 2019).

fednpg train CartPole-v1 --algo momentum:Momentum --beta 0.8 --iterations 5
"""

import numpy as np
import optax

import fednpg


class Momentum(fednpg.Algorithm):
    """Agents send their gradients, and the server steps along a fading sum of the means."""

    class Options(fednpg.Options):
        beta: float = 0.5
        """How much of the last direction is kept."""
        nesterov: bool = False
        """Look one step ahead."""

    def __init__(self, learning, network):
        super().__init__(learning, network)
        self.optimiser = optax.trace(self.options.beta, self.options.nesterov)
        self.server_state = self.optimiser.init(np.zeros(self.size, np.float32))

    def contribute(self, state, shared, problem, agent):
        return state, problem.gradient

    def combine(self, state, shared, terms, ask):
        direction, state = self.optimiser.update(terms.mean, state)
        # With a guess at the curvature, the step is scaled until its measured KL meets --delta.
        curvature = direction @ direction
        metrics = {"gradient_norm": np.linalg.norm(terms.mean)}
        return state, fednpg.Proposal(direction, curvature, metrics)
