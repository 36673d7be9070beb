"""From an algorithm's name to its class, and the settings that it declares."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from fednpg.algorithms.admm import ADMM
from fednpg.algorithms.base import Algorithm, AnyAlgorithm
from fednpg.algorithms.dense import Dense
from fednpg.algorithms.distributed_cg import DistributedCG
from fednpg.algorithms.guard import Guarded
from fednpg.algorithms.lean import Lean
from fednpg.algorithms.ppo import FedPPO
from fednpg.config import Learning, Options, Settings, validated
from fednpg.errors import InputError, unknown
from fednpg.importing import Named, named
from fednpg.policy.network import PolicyNetwork
from fednpg.storage import RETIRED

Kind = type[AnyAlgorithm]
Some = TypeVar("Some", bound=Learning)

_OURS = {
    "fednpg-admm": ADMM,
    "fednpg-lean": Lean,
    "fednpg": Dense,
    "fednpg-cg": DistributedCG,
    "fedppo": FedPPO,
}
ALGORITHMS = cast(dict[str, Kind], _OURS)
# Each setting of ours, and an algorithm that has it. Any run may hold it, to no effect.
OUR_OPTIONS = {
    name: kind for kind in reversed(ALGORITHMS.values()) for name in kind.Options.model_fields
}
# The arguments of the functions that take settings, and the commands' own flags.
_TAKEN = {"out", "config", "preset", "callback", "progress", "grid", "help", "env_arg", "path"}
_TAKEN |= {"listen", "certs", "task", "spaces", "seeds", "tuning", "jobs"}
_HALVES = {
    "contribute": "contribute(self, state, shared, problem, agent)",
    "combine": "combine(self, state, shared, terms, ask)",
}


def found(algo: str | type) -> str:
    """The name, with its class if that is the user's. It imports what the name says."""
    if isinstance(algo, str) and ":" not in algo:
        if algo not in ALGORITHMS:
            raise InputError(f"{unknown('algorithm', algo, ALGORITHMS)}; your own is module:Class")
        return algo
    name = named(algo, "algorithm")
    if not issubclass(name.kind, Algorithm):
        raise InputError(f"{name} is no algorithm; make it a subclass of fednpg.Algorithm")
    _check_declarations(name, name.kind)
    return next((ours for ours, kind in ALGORITHMS.items() if kind is name.kind), name)


def kind_of(algo: str) -> Kind:
    """Of a name that `found` gave."""
    return algo.kind if isinstance(algo, Named) else ALGORITHMS[algo]


def build(learning: Learning, network: PolicyNetwork) -> AnyAlgorithm:
    kind = Guarded if isinstance(learning.algo, Named) else ALGORITHMS[learning.algo]
    return kind(learning, network)


def with_options(model: type[Some], values: Mapping[str, Any]) -> Some:
    """Validated, with the algorithm's own settings filled in."""
    kind = kind_of(values.get("algo", model.model_fields["algo"].default))
    own = kind.Options.model_fields
    options = validated(kind.Options, {key: values[key] for key in own if key in values})
    checked = options.model_dump(mode="json")
    for key in values.keys() - model.model_fields.keys() - own.keys():
        if key in RETIRED:
            raise InputError(RETIRED[key])
        if key not in OUR_OPTIONS:
            raise unknown("key", key, [*model.model_fields, *own, *OUR_OPTIONS])
        checked[key] = getattr(validated(OUR_OPTIONS[key].Options, {key: values[key]}), key)
    return validated(model, {**values, **dict(sorted(checked.items()))})


def idle_options(learning: Learning) -> set[str]:
    """Those that it holds for another algorithm. With the user's as a mere name, none is known."""
    if not (learning.algo in ALGORITHMS or isinstance(learning.algo, Named)):
        return set()
    return learning.options.keys() - kind_of(learning.algo).Options.model_fields.keys()


def _check_declarations(name: str, kind: Kind) -> None:
    if inspect.isabstract(kind):
        missing = min(kind.__abstractmethods__)
        raise InputError(f"{name} lacks a method; give it {_HALVES.get(missing, missing)}")
    if not (isinstance(kind.Options, type) and issubclass(kind.Options, Options)):
        raise InputError(f"{name}.Options must be a subclass of fednpg.Options")
    for key, field in kind.Options.model_fields.items():
        if key in Settings.model_fields or key in _TAKEN or hasattr(Settings, key):
            raise InputError(
                f"{name} declares the setting {key}, which fednpg has already; rename it, or to "
                "change only the default, put that in the class's `defaults`"
            )
        if field.is_required():
            raise InputError(f"the setting {key} of {name} needs a default")
        if type(None) in getattr(field.annotation, "__args__", ()) and field.default is not None:
            raise InputError(f"the setting {key} of {name} may be None only if that is its default")
    for key in kind.defaults:
        if key not in Settings.model_fields:
            raise InputError(f"{name}.defaults has an {unknown('key', key, Settings.model_fields)}")
