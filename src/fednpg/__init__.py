"""Federated reinforcement learning with natural policy gradients.

A name is imported when it is first used, so that `load` needs nothing that only training does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Each module, and the public names that it defines. The imports below tell type checkers the same.
_HOMES = {
    "algorithms": ("Algorithm", "LocalAlgorithm", "Options", "Proposal", "like"),
    "errors": ("AgentError", "FedNPGError", "InputError"),
    "policy.saved": ("Policy", "load"),
    "sites.certifying": ("certs",),
    "sites.connecting": ("connect",),
    "runs.evaluation": ("Evaluation",),
    "sites.joining": ("join",),
    "runs.loop": ("Run",),
    "runs.metrics": ("Metrics",),
    "runs.status": ("status",),
    "runs.trained": ("evaluate", "export"),
    "runs.training": ("resume", "serve", "train"),
    "studies.comparing": ("compare",),
    "testing": ("check_algorithm",),
    "studies.groups": ("curves",),
    "studies.reporting": ("report",),
    "studies.reproducing": ("reproduce",),
    "studies.sweeping": ("sweep",),
}

if TYPE_CHECKING:
    from fednpg.algorithms import Algorithm as Algorithm
    from fednpg.algorithms import LocalAlgorithm as LocalAlgorithm
    from fednpg.algorithms import Options as Options
    from fednpg.algorithms import Proposal as Proposal
    from fednpg.algorithms import like as like
    from fednpg.errors import AgentError as AgentError
    from fednpg.errors import FedNPGError as FedNPGError
    from fednpg.errors import InputError as InputError
    from fednpg.policy.saved import Policy as Policy
    from fednpg.policy.saved import load as load
    from fednpg.runs.evaluation import Evaluation as Evaluation
    from fednpg.runs.loop import Run as Run
    from fednpg.runs.metrics import Metrics as Metrics
    from fednpg.runs.status import status as status
    from fednpg.runs.trained import evaluate as evaluate
    from fednpg.runs.trained import export as export
    from fednpg.runs.training import resume as resume
    from fednpg.runs.training import serve as serve
    from fednpg.runs.training import train as train
    from fednpg.sites.certifying import certs as certs
    from fednpg.sites.connecting import connect as connect
    from fednpg.sites.joining import join as join
    from fednpg.studies.comparing import compare as compare
    from fednpg.studies.groups import curves as curves
    from fednpg.studies.reporting import report as report
    from fednpg.studies.reproducing import reproduce as reproduce
    from fednpg.studies.sweeping import sweep as sweep
    from fednpg.testing import check_algorithm as check_algorithm
else:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
