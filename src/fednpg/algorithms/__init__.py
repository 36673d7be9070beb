"""The algorithms, one file each."""

import pkgutil

from fednpg.algorithms.base import Algorithm
from fednpg.config import ALGORITHMS, Learning
from fednpg.policy.network import PolicyNetwork


def build(learning: Learning, network: PolicyNetwork) -> Algorithm:
    # Imported on demand: FedPPO needs JAX, which a server otherwise never loads.
    kind: type[Algorithm] = pkgutil.resolve_name(f"{__name__}.{ALGORITHMS[learning.algo]}")
    return kind(learning, network)
