"""Federated averaging of policy gradients: PAvg (Jin, Peng, Yang, Wang and Zhang, AISTATS 2022).

Each agent takes K steps of gradient ascent under its own θ, and the server averages the results.

fednpg train CartPole-v1 --algo fedavg:FedAvgPG --local-steps 4 --iterations 5
"""

from pydantic import Field

import fednpg


class FedAvgPG(fednpg.LocalAlgorithm):
    class Options(fednpg.Options):
        local_lr: float = Field(0.1, gt=0)
        """The size of a local step."""

    def local_step(self, state, shared, problem, agent):
        return state, self.options.local_lr * problem.gradient
