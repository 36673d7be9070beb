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
# This maps each setting of ours to an algorithm that has it. Any run may hold it, to no effect.
OUR_OPTIONS = {
    name: kind for kind in reversed(ALGORITHMS.values()) for name in kind.Options.model_fields
}
# No setting may be named as an argument of a function that takes settings, or as a command's flag.
_TAKEN = {
    *("out", "config", "preset", "callback", "progress", "grid", "help", "env_arg", "path"),
    *("listen", "certs", "task", "spaces", "seeds", "tuning", "jobs"),
}
_SIGNATURES = {
    "contribute": "contribute(self, state, shared, problem, agent)",
    "local_step": "local_step(self, state, shared, problem, agent)",
    "combine": "combine(self, state, shared, terms, ask)",
}


def found(algo: str | type) -> str:
    """Check an algorithm's name or class, and give the name under which a run stores it.

    The name of a user's algorithm carries its class. A name such as module:Class is imported.
    """
    if isinstance(algo, str) and ":" not in algo:
        if algo not in ALGORITHMS:
            raise InputError(f"{unknown('algorithm', algo, ALGORITHMS)}; your own is module:Class")
        return algo
    name = named(algo, "algorithm")
    if not issubclass(name.kind, Algorithm):
        raise InputError(f"{name} is no algorithm; make it a subclass of fednpg.Algorithm")
    _check_declarations(name, name.kind)
    for our_name, kind in ALGORITHMS.items():
        if kind is name.kind:
            return our_name
    return name


def kind_of(algo: str) -> Kind:
    """Give the class behind a name that `found` gave."""
    return algo.kind if isinstance(algo, Named) else ALGORITHMS[algo]


def build(learning: Learning, network: PolicyNetwork) -> AnyAlgorithm:
    """Build a run's algorithm. A user's comes inside a guard."""
    kind = Guarded if isinstance(learning.algo, Named) else ALGORITHMS[learning.algo]
    return kind(learning, network)


def with_options(model: type[Some], values: Mapping[str, Any]) -> Some:
    """Validate settings as `model`, with the defaults of the algorithm's own filled in."""
    kind = kind_of(values.get("algo", model.model_fields["algo"].default))
    own = kind.Options.model_fields
    options = validated(kind.Options, {key: values[key] for key in own if key in values})
    checked = options.model_dump(mode="json")
    for key in values.keys() - model.model_fields.keys() - own.keys():
        if key in RETIRED:
            raise InputError(RETIRED[key])
        if key not in OUR_OPTIONS:
            raise unknown("key", key, [*model.model_fields, *own, *OUR_OPTIONS])
        of_another_algorithm = validated(OUR_OPTIONS[key].Options, {key: values[key]})
        checked[key] = getattr(of_another_algorithm, key)
    return validated(model, {**values, **dict(sorted(checked.items()))})


def idle_options(learning: Learning) -> set[str]:
    """Name the settings that a run holds for algorithms other than its own.

    None are known if the algorithm is a user's, and its class has not been imported.
    """
    if not (learning.algo in ALGORITHMS or isinstance(learning.algo, Named)):
        return set()
    return learning.options.keys() - kind_of(learning.algo).Options.model_fields.keys()


def _check_declarations(name: str, kind: Kind) -> None:
    """Raise an `InputError` if a class lacks a method, or declares settings that cannot work."""
    if inspect.isabstract(kind):
        missing = min(kind.__abstractmethods__)
        raise InputError(f"{name} lacks a method; give it {_SIGNATURES.get(missing, missing)}")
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
        allows_none = type(None) in getattr(field.annotation, "__args__", ())
        if allows_none and field.default is not None:
            raise InputError(f"the setting {key} of {name} may be None only if that is its default")
    for key in kind.defaults:
        if key not in Settings.model_fields:
            raise InputError(f"{name}.defaults has an {unknown('key', key, Settings.model_fields)}")
