"""The algorithms, one file each."""

import pkgutil

from fednpg.algorithms.base import AnyAlgorithm
from fednpg.config import ALGORITHMS, Learning, check_algorithm
from fednpg.policy.network import PolicyNetwork


def build(learning: Learning, network: PolicyNetwork) -> AnyAlgorithm:
    check_algorithm(learning.algo)
    # Imported on demand: FedPPO needs JAX, which a server otherwise never loads.
    kind: type[AnyAlgorithm] = pkgutil.resolve_name(f"{__name__}.{ALGORITHMS[learning.algo]}")
    return kind(learning, network)
