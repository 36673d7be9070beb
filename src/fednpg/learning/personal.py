"""A site's code: its private part of the policy and of the shared critic, under `--personal`.

A network that is told its site by a one-hot input has, in effect, a private bias in its first
layer. A code widens that to every bias and to the last layer, so that it can also reverse an
action. The agent adds its code to the common weights, and never sends it.

These coordinates are left out of the consensus (Boyd et al., 2011, section 7.2). Once the common
direction is known, each agent solves for them by itself, and one step then moves both.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from fednpg import trees
from fednpg.arrays import Array
from fednpg.learning.critic_targets import Targets
from fednpg.learning.shared_critic import Fit
from fednpg.learning.surrogate import Surrogate
from fednpg.policy.network import PolicyNetwork

DAMPING = 0.2
LAST_LAYER_DAMPING = 1.6  # That layer has many more weights than outputs, and so more noise.
CRITIC_DAMPING = 0.1
CG_STEPS = 10
LARGEST_KL = 0.1  # It bounds a code's step, even under an algorithm that bounds no step.
FULL_AGREEMENT = 1 / 6  # This mean cosine between successive directions earns a full step.
# With each batch, the trend and the agreement keep these shares of their past.
TREND_MEMORY = 0.5
AGREEMENT_MEMORY = 0.8


class Code(NamedTuple):
    """What an agent adds to the common weights, and the evidence that it needs to.

    Lengths and cosines are those of the Fisher metric. Checkpoints store the fields by their names.

    Attributes:
        policy: What is added to the policy's flat weights.
        critic: What is added to the shared critic's. It is empty until it is first fitted.
        trend: A decaying mean of the code's latest directions, each of unit length.
        agreement: A decaying sum of each direction's product with the trend before it.
        batches: A decaying count of those products.
    """

    policy: Array
    critic: Array
    trend: Array
    agreement: float = 0.0
    batches: float = 0.0

    @classmethod
    def zero(cls, size: int) -> "Code":
        """Give the code with which an agent acts on the common policy, of `size` weights."""
        zeros = np.zeros(size, np.float32)
        return cls(policy=zeros, critic=np.zeros(0, np.float32), trend=zeros)

    def directed(self, problem: Surrogate, common: Array, size: float) -> tuple["Code", Array]:
        """Give the code with this batch's evidence, and its part of the step's direction.

        That part is the natural gradient of what the `common` direction leaves undone. Where agents
        are alike it is only noise, which does not recur from batch to batch. So it is shrunk by how
        little it agrees with the latest ones. `size` is about the size that the step will have.
        """
        gradient = leftover(problem, common)
        direction = problem.solve(gradient, DAMPING, CG_STEPS, _scales(problem.network))
        square = float(gradient @ direction)
        if not 0 < square < math.inf:
            return self, np.zeros_like(common)

        # The gradient is about H times the direction, so a product with it is in the Fisher metric.
        length = math.sqrt(square)
        agreement = AGREEMENT_MEMORY * self.agreement + float(gradient @ self.trend) / length
        batches = AGREEMENT_MEMORY * self.batches + 1
        trend = TREND_MEMORY * self.trend + (1 - TREND_MEMORY) * direction / length
        code = self._replace(trend=trend.astype(np.float32), agreement=agreement, batches=batches)

        share = min(max(agreement / batches / FULL_AGREEMENT, 0.0), 1.0)
        kl = (share * size * length) ** 2 / 2
        if kl > LARGEST_KL:
            share = math.sqrt(2 * LARGEST_KL) / (size * length)
        return code, (share * direction).astype(np.float32)

    def fitted(self, fit: Fit, targets: Targets) -> "Code":
        """Give the code after a damped Gauss-Newton step on the critic's error at this agent."""
        linearised = targets.linearised(fit)
        hidden_slopes = linearised.slopes[:-1]
        # The columns are the values' derivatives by each hidden bias, and then by the last layer.
        jacobian = np.hstack([*hidden_slopes, linearised.inputs[-1]], dtype=float)
        samples, width = jacobian.shape
        curvature = jacobian.T @ jacobian / samples + CRITIC_DAMPING * np.eye(width)
        step = np.linalg.solve(curvature, jacobian.T @ targets.residuals(fit) / samples)

        critic = self.critic.copy() if self.critic.size else np.zeros(fit.mlp.size, np.float32)
        *hidden_layers, last_layer = fit.mlp.matrices(critic)
        for layer in hidden_layers:
            biases, step = np.split(step, [layer.shape[1]])
            layer[-1] += biases
        last_layer[:, 0] += step * fit.state.scale.scale  # It is kept in units of reward.
        return self._replace(critic=critic)


def leftover(problem: Surrogate, common: Array) -> Array:
    """Give g − αHy, the gradient that is left once the agent has gone as far along y as suits it.

    Algorithms scale their `common` direction y differently, so α is the agent's own: gᵀy / yᵀHy, or
    zero if that is negative. The advantages are centred on the agent's own batch, since what the
    federation's centre leaves of their mean is only noise.
    """
    weights = problem.importance
    centred = problem.advantages - weights * problem.advantages.sum() / (weights.sum() or 1)
    gradient = problem.gradient_at(problem.parameters, centred).astype(float)
    product = problem.fisher(common)
    gain = float(gradient @ common)
    curvature = float(product.astype(float) @ common)
    if gain > 0 and curvature > 0:
        gradient -= gain / curvature * product
    return gradient


@cache
def _scales(network: PolicyNetwork) -> Array:
    """Give the scales with which `Surrogate.solve` keeps to a code's coordinates.

    They are 1 for a bias or a log σ, less for the last layer's weights, and otherwise 0. In a
    network of the user's, the last layer is every array that is as wide as the outputs.
    """
    scales = []
    for leaf in trees.leaves(network.template):
        if leaf.ndim <= 1:
            scale = 1.0
        elif leaf.shape[-1] == network.width:
            scale = math.sqrt(DAMPING / LAST_LAYER_DAMPING)
        else:
            scale = 0.0
        scales.append(np.full(leaf.size, scale, np.float32))
    return np.concatenate(scales)
