"""Federated reinforcement learning with natural policy gradients."""

from fednpg.errors import AgentError, FedNPGError, InputError
from fednpg.policy.saved import Policy, load
from fednpg.runs.loop import Run
from fednpg.runs.metrics import Metrics
from fednpg.runs.training import resume, train

__all__ = [
    "AgentError",
    "FedNPGError",
    "InputError",
    "Metrics",
    "Policy",
    "Run",
    "load",
    "resume",
    "train",
]
