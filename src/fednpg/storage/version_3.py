"""The migration from format version 3. Files of earlier versions pass through it too."""

import numpy as np

from fednpg.arrays import Saved
from fednpg.storage.version_2 import packed

# These settings have gone. A user who gives one is told this of it.
RETIRED = {
    "polyak": "polyak has gone, and nothing is needed in its place",
    "clipped_gradient": "clipped_gradient has gone; action_penalty is in its place",
    "damping_boost": "damping_boost has gone, and nothing is needed in its place",
    "cnn_padding": "cnn_padding has gone; a stored network keeps its geometry by itself",
    "cnn_coarse": "cnn_coarse has gone; a stored network keeps its geometry by itself",
}
# The values of these retired settings are now these fields of `cnn_geometry`.
_GEOMETRY = {"cnn_padding": "padded", "cnn_coarse": "coarse"}
# A run that had turned a rule off, as the paper's preset does, goes without its successors.
_SUCCESSORS: dict[tuple[str, object], Saved] = {
    ("clipped_gradient", False): {"action_penalty": 0.0, "entropy": 0.0},
}
_DEFAULT_STD_RATE = 0.7


def without_retired(values: Saved) -> Saved:
    """Replace the settings that have gone with those that keep their meaning."""
    kept = {name: value for name, value in values.items() if name not in RETIRED}
    for (name, off), successors in _SUCCESSORS.items():
        if values.get(name) == off:
            kept = successors | kept
    geometry = {field: values[name] for name, field in _GEOMETRY.items() if name in values}
    if geometry:
        kept["cnn_geometry"] = geometry
    return kept


def earlier_identity(identity: Saved) -> Saved:
    """Translate the settings by which a sweep names a run into those of format 3."""
    identity = dict(identity)
    if identity.get("std_rate") == _DEFAULT_STD_RATE:
        del identity["std_rate"]
    geometry = identity.pop("cnn_geometry", {})
    identity |= {name: geometry[field] for name, field in _GEOMETRY.items() if field in geometry}
    for (name, off), successors in _SUCCESSORS.items():
        if successors.items() <= identity.items():
            identity = {key: value for key, value in identity.items() if key not in successors}
            identity[name] = off
    return identity


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    """Turn a file's arrays and details into those of format 4."""
    if kind == "policy":
        return tree, details | {"architecture": without_retired(details["architecture"])}
    if kind == "personal part":
        return _code(tree), details
    if kind == "agents' state":
        return _agents(tree), details
    # What is left is a checkpoint.
    _server(tree["server"])
    _agents(tree.get("agents", {}))
    return tree, details | {"learning": without_retired(details["learning"])}


def _server(saved: Saved) -> None:
    # The server's log is of messages in an old form, so each agent is sent the state whole.
    last = saved["catch_up"]["last"]
    saved["catch_up"] = {"last": np.full_like(last, -1), "log": packed([])}
    _with_flag(saved["shared"])

    # A feature that was mostly zero had a wider scale, from which the normaliser must not jump.
    moments = saved["state"]["moments"]
    active = moments.pop("active")
    zeros = np.zeros(len(active))
    moments["variance"] = np.divide(moments["variance"], active, out=zeros, where=active > 0)

    algorithm = saved["state"].get("algorithm")
    if isinstance(algorithm, dict):
        algorithm |= dict.fromkeys(("suspect", "replaced"), np.array(False))


def _agents(saved: Saved) -> Saved:
    for agent in saved.values():
        state = agent["state"]
        state |= _calibration(state.pop("calibration"))
        unreported = state.pop("figures")
        latest = np.zeros_like(unreported)
        state["episodes"] = {"unreported": unreported, "latest": latest, "steps": np.array(0.0)}
        if "personal" in state:
            state["code"] = _code(state.pop("personal"))
        _with_flag(agent["replica"]["shared"])
        agent["replica"]["heard"] = packed([b""])
    return saved


def _with_flag(shared: Saved) -> None:
    """Record that ADMM's direction was never replaced. No other algorithm reads the entry."""
    if isinstance(shared.get("carried"), dict):
        shared["carried"]["replaced"] = np.array(0.0)


def _calibration(old: Saved) -> Saved:
    """Have an agent compare its unit of reward anew. Keep its offset, which was in that unit."""
    zero = np.array(0.0)
    return {
        "unit": {"log_size": old["log_unit"], "comparisons": zero},
        "offset": {"value": old["offset"], "corrections": zero, "batches": zero, "episodes": zero},
        "rewards": {
            "varied": np.minimum(old["rewarded"], 1.0),
            "log_spread": old["log_spread"],
        },
    }


def _code(part: Saved) -> Saved:
    """Keep a residual on all the weights whole, though only a code's weights move from now on."""
    weights = {"policy": part["residual"], "critic": np.zeros(0, np.float32)}
    zero = np.array(0.0)
    return weights | {"trend": np.zeros_like(part["residual"]), "agreement": zero, "batches": zero}
