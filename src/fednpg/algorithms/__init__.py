"""The algorithms, one file each, and what is needed to write one."""

from fednpg.aggregation.layout import Layout, like
from fednpg.algorithms.base import Algorithm, Ask, LocalAlgorithm, Pooled, Proposal, Sent, Shared
from fednpg.config import Options

__all__ = [
    "Algorithm",
    "Ask",
    "Layout",
    "LocalAlgorithm",
    "Options",
    "Pooled",
    "Proposal",
    "Sent",
    "Shared",
    "like",
]
