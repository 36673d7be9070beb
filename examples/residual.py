"""A residual network in Flax. A module with a field `outputs` has all that fednpg needs.

fednpg train Pendulum-v1 --network residual:Residual --iterations 5 --out runs/residual
fednpg resume runs/residual --network residual:Residual --iterations 10
fednpg evaluate runs/residual --network residual:Residual
"""

import flax.linen as nn


class Residual(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, observations):
        values = nn.Dense(32)(observations)
        for _ in range(2):
            values += nn.Dense(32)(nn.tanh(nn.LayerNorm()(values)))
        # From zeros, the first policy is the same in every state, and explores.
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(nn.tanh(values))
