"""The migration from format version 1. It runs as a file is read, so nothing else knows of it."""

import hashlib
from collections.abc import Iterator

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.storage import version_2, version_3
from fednpg.storage.files import TomlFile

_CLIP = np.array(10.0)  # every policy clipped its inputs here, with a normaliser or without
_ZERO = np.array(0.0)
# These settings came later. With these values, a run behaves as it did in format 1.
_LATER_SETTINGS = {"critic": "own", "mean_gradient": False, "network": "mlp", "thinning": 1}
# These are format 1's defaults where today's differ, and those of the algorithms' settings, which
# every run had.
_DEFAULTS = {
    "rho": 0.1,
    "damping": 0.03,
    "std_rate": 0.3,
    "delta": 0.04,
    "cg_steps": 10,
    "log_std": -0.5,
    "coordinates": 0.08,
    "momentum": 0.5,
    "ppo_lr": 1e-3,
    "ppo_epochs": 10,
    "ppo_batch": 64,
    "ppo_clip": 0.2,
}
_DEFAULTS_BY_ALGORITHM = {"fednpg-lean": {"damping": 0.002}}
# Every config that a run of format 1 wrote has these, and nobody would type them all.
_WRITTEN = {"rho", "momentum", "ppo_lr", "critic_lr", "checkpoint_every", "ray_gpus"}


def checksum(leaves: dict[str, Array]) -> str:
    """Hash the arrays as format 1 did, which left out the header."""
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
            values = _LATER_SETTINGS | values
        values = version_2.migrated_config(values)
    return version_3.without_retired(values)


def earlier_identities(
    identity: dict[str, object], settings: dict[str, object]
) -> Iterator[dict[str, object]]:
    """Yield each identity that a run with these `settings` may have had in an earlier format.

    A sweep names a run's folder by its identity: the settings that are not at their defaults.
    """
    algo = str(settings["algo"])
    identity = version_3.earlier_identity(identity)
    yield identity
    yield identity | {"polyak": 0.0}  # The paper's preset had turned that rule off.
    identity = version_2.earlier_identity(identity, algo)
    yield identity

    old_defaults = _DEFAULTS | _DEFAULTS_BY_ALGORITHM.get(algo, {})
    unaffected = {
        key: value
        for key, value in identity.items()
        if key not in _LATER_SETTINGS and key not in _DEFAULTS
    }
    # A value that is now a default may have been typed, or have been left to the default then too.
    for values in (settings, old_defaults | identity):
        changed = [key for key, usual in _DEFAULTS.items() if values.get(key) not in (None, usual)]
        yield unaffected | {key: values[key] for key in changed}


def checkpoints_late(format_version: int) -> bool:
    """Tell whether a run of this format had no checkpoint until the first was due."""
    return format_version == 1


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    """Turn the arrays and details of a policy or a checkpoint into those of format 2."""
    if kind == "policy":
        normaliser = tree["normaliser"] | {"clip": _CLIP}
        return tree | {"normaliser": normaliser}, details | {"iterations": 0}
    algo = details["learning"]["algo"]
    features = tree["server"]["moments"].shape[-1]
    agents = {
        agent: _agent(saved, features, algo) for agent, saved in tree.get("engine", {}).items()
    }
    server = _server(tree["server"], features, algo)
    learning = _LATER_SETTINGS | details["learning"]
    return {"server": server, "agents": agents}, details | {"learning": learning}


def _server(saved: Saved, features: int, algo: str) -> Saved:
    """Reduce the server's tables, which had a row for each agent, to totals."""
    counts = saved["counts"]
    means, spreads = saved["moments"].transpose(1, 0, 2)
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
        ledger = saved["state"]
        state["algorithm"] = {"total": ledger["samples"] @ ledger["duals"], "samples": _ZERO}
        # A lost agent's dual was cleared in the ledger.
        state["restart_due"] = np.any(saved["catch_up"]["last"] < 0)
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
    """Split a snapshot's bytes: θ, the normaliser's mean and scale, and the algorithm's arrays."""
    snapshot = saved["shared"]
    single = np.dtype("<f4")
    double = np.dtype("<f8")

    moment_bytes = double.itemsize * features
    model_bytes = 0
    if algo == "fednpg-lean":  # its model of the states is a mean and a triangle of a covariance
        model_bytes = single.itemsize * (features + features * (features + 1) // 2)
    vector_bytes = len(snapshot) - 2 * moment_bytes - model_bytes
    direction_bytes = 0
    if algo in ("fednpg-admm", "fednpg-lean"):  # they carry a direction as long as θ
        vector_bytes //= 2
        direction_bytes = vector_bytes

    ends = np.cumsum([vector_bytes, moment_bytes, moment_bytes, direction_bytes])
    parameters, mean, scale, direction, state_model = map(np.copy, np.split(snapshot, ends))
    carried = {"direction": direction, "state_model": state_model}
    return {
        "iteration": saved["iteration"],
        "parameters": parameters.view(single),
        "normaliser": {"mean": mean.view(double), "scale": scale.view(double), "clip": _CLIP},
        "carried": {name: part.view(single) for name, part in carried.items() if len(part)},
        "restarts": np.array(0),
    }
