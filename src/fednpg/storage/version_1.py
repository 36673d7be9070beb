"""The migration from format version 1. It runs as a file is read, so nothing else knows of it."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.storage import version_2, version_3
from fednpg.storage.files import TomlFile

_CLIP = np.array(10.0)  # every policy clipped its inputs here, with a normaliser or without
_ZERO = np.array(0.0)
# As it behaved.
LATER_SETTINGS = {"critic": "own", "mean_gradient": False, "network": "mlp", "thinning": 1}
# Where ours differ, and of the algorithms' settings, which every run had.
DEFAULTS = {"rho": 0.1, "damping": 0.03, "std_rate": 0.3, "delta": 0.04, "cg_steps": 10}
DEFAULTS |= {"log_std": -0.5, "coordinates": 0.08, "momentum": 0.5}
DEFAULTS |= {"ppo_lr": 1e-3, "ppo_epochs": 10, "ppo_batch": 64, "ppo_clip": 0.2}
OF_ALGORITHMS = {"fednpg-lean": {"damping": 0.002}}
# Every config that it wrote has these, and nobody would type them all.
_WRITTEN = {"rho", "momentum", "ppo_lr", "critic_lr", "checkpoint_every", "ray_gpus"}


def checksum(leaves: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(leaves):
        digest.update(name.encode() + leaves[name].tobytes())
    return digest.hexdigest()


def is_from_a_run(config: TomlFile) -> bool:
    """Tell whether a run wrote this config. Before format 4, only its keys show that."""
    return config.format_version is not None or version_2.has_every_setting(config)


def migrated_config(config: TomlFile) -> Saved:
    """Return the settings of any release's config in today's form.

    A config of formats 1 to 3 states no version, and may have been copied out of its folder. So
    its format is told from its keys.
    """
    values = dict(config)
    if config.format_version is None:
        if values.keys() >= _WRITTEN and "mean_gradient" not in values:
            values = LATER_SETTINGS | values
        values = version_2.migrated_config(values)
    return version_3.without_retired(values)


def earlier_identities(
    identity: dict[str, object], settings: dict[str, object]
) -> Iterator[dict[str, object]]:
    """A sweep names a run by its `identity`: the settings that are not at their defaults."""
    yield (identity := version_3.earlier_identity(identity))
    yield (identity := version_2.earlier_identity(identity, str(settings["algo"])))
    then = DEFAULTS | OF_ALGORITHMS.get(str(settings["algo"]), {})
    rest = {key: it for key, it in identity.items() if key not in (*LATER_SETTINGS, *DEFAULTS)}
    # A value that is now a default may have been typed, or have been left to the default then too.
    for values in (settings, then | identity):
        changed = [key for key, it in DEFAULTS.items() if values.get(key) not in (None, it)]
        yield rest | {key: values[key] for key in changed}


def checkpoints_late(format_version: int) -> bool:
    """Whether a run of this format had no checkpoint until the first was due."""
    return format_version == 1


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    if kind == "policy":
        normaliser = tree["normaliser"] | {"clip": _CLIP}
        return tree | {"normaliser": normaliser}, details | {"iterations": 0}
    learning, features = details["learning"], tree["server"]["moments"].shape[-1]
    agents = {
        agent: _agent(saved, features, learning["algo"])
        for agent, saved in tree.get("engine", {}).items()
    }
    server = _server(tree["server"], features, learning["algo"])
    return {"server": server, "agents": agents}, details | {"learning": LATER_SETTINGS | learning}


def _server(saved: Saved, features: int, algo: str) -> Saved:
    """Its tables reduce to totals."""
    counts, (means, spreads) = saved["counts"], saved["moments"].transpose(1, 0, 2)
    shares = counts / max(counts.sum(), 1)
    mean = shares @ means
    moments = {
        "samples": counts.sum(),
        "mean": mean,
        "variance": shares @ (spreads**2 + (means - mean) ** 2),
        "active": np.ones(features),
    }
    state: Saved = {"moments": moments, "restart_due": np.array(False)}
    if algo == "fednpg-admm":
        ledger, last = saved["state"], saved["catch_up"]["last"]
        state["algorithm"] = {"total": ledger["samples"] @ ledger["duals"], "samples": _ZERO}
        state["restart_due"] = np.any(last < 0)  # a lost agent's dual was cleared in the ledger
    shared = _shared(saved, features, algo)
    return {"shared": shared, "state": state, "catch_up": saved["catch_up"]}


def _agent(saved: Saved, features: int, algo: str) -> Saved:
    streak = dict.fromkeys(("total", "batches", "episodes"), _ZERO)
    calibration = {"log_unit": _ZERO, "offset": _ZERO}
    increments = dict.fromkeys(("first", "second", "active"), np.zeros(features))
    return {
        "collector": saved.get("sampler", {}),
        "critic": saved["critic"] | {"adam": _adam(saved["critic"]["adam"])},
        "state": {
            "algorithm": _adam(saved["state"]) if algo == "fedppo" else saved.get("state", {}),
            "increments": increments | {"samples": _ZERO, "wild": _ZERO},
            "calibration": calibration | dict.fromkeys(("of_unit", "of_offset"), streak),
        },
        "replica": {"shared": _shared(saved, features, algo), "heard": version_2.packed([b""])},
    }


def _adam(saved: Saved) -> Saved:
    return {"count": saved["updates"], "mu": saved["first"], "nu": saved["second"]}


def _shared(saved: Saved, features: int, algo: str) -> Saved:
    """A snapshot was θ, the normaliser's mean and scale, and the algorithm's arrays, as bytes."""
    snapshot = saved["shared"]
    model = 4 * (features + features * (features + 1) // 2) if algo == "fednpg-lean" else 0
    directed = algo in ("fednpg-admm", "fednpg-lean")
    vector = (len(snapshot) - 16 * features - model) // (1 + directed)
    ends = np.cumsum([0, vector, 8 * features, 8 * features, directed * vector, model])
    parameters, mean, scale, direction, states = (snapshot[a:b].copy() for a, b in pairwise(ends))
    carried = {"direction": direction, "state_model": states}
    return {
        "iteration": saved["iteration"],
        "parameters": parameters.view("<f4"),
        "normaliser": {"mean": mean.view("<f8"), "scale": scale.view("<f8"), "clip": _CLIP},
        "carried": {name: part.view("<f4") for name, part in carried.items() if len(part)},
        "restarts": np.array(0),
    }
