"""FedPPO: each agent runs PPO (Schulman et al., 2017) on its batch; the changes are averaged.

JAX is imported late, so that only a run of this algorithm makes a server load it.
"""

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fednpg import config, trees
from fednpg.aggregation.layout import Nothing
from fednpg.algorithms.base import LocalAlgorithm, Shared
from fednpg.arrays import Array
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.descent import Adam
    from fednpg.learning.surrogate import Surrogate


class FedPPO(LocalAlgorithm["Adam", Nothing, Nothing]):
    """Local PPO with an Adam state at each agent. A term is the change that it made to θ."""

    class Options(config.Options):
        ppo_lr: float = Field(1e-3, gt=0, le=1)
        """The Adam learning rate."""
        ppo_epochs: int = Field(10, ge=1, le=100)
        """The local passes over each batch."""
        ppo_batch: int = Field(64, ge=2)
        """The smallest minibatch."""
        ppo_clip: float = Field(0.2, gt=0, le=1)
        """How far a probability ratio may leave 1."""

    options: Options
    ignores = ("std_rate", *LocalAlgorithm.ignores)

    def __init__(self, learning: config.Learning, network: PolicyNetwork) -> None:
        from fednpg.learning.descent import initial_adam

        super().__init__(learning, network)
        self.agent_state = initial_adam(network.size)

    def local_step(
        self, state: "Adam", shared: Shared[Nothing], problem: "Surrogate", agent: int
    ) -> tuple["Adam", Array]:
        from fednpg.learning.descent import improve, minibatches

        options = self.options
        start = problem.parameters
        steps = len(problem.inputs)
        padded_steps = len(problem.samples.inputs)
        rows = minibatches(
            steps, padded_steps, options.ppo_batch, options.ppo_epochs, problem.random
        )
        parameters, adam = improve(
            self.network, start, state, problem.samples, rows, options.ppo_lr, options.ppo_clip
        )
        adam = trees.rebuilt(state, map(np.asarray, trees.leaves(adam)))
        return adam, np.asarray(parameters) - start
