"""The migration from format version 3. Files of earlier versions pass through it too."""

import numpy as np

from fednpg.arrays import Saved
from fednpg.storage.version_2 import packed

# Each setting that has gone, and what a user is told of it.
RETIRED = {
    "polyak": "polyak has gone; for polyak = 0, set hold_solved to false",
    "clipped_gradient": "clipped_gradient has gone; action_penalty is in its place",
    "damping_boost": "damping_boost has gone, and nothing is needed in its place",
}
# A run that had turned a rule off, as the paper's preset does, goes without its successors.
_SUCCESSORS: dict[tuple[str, object], Saved] = {
    ("polyak", 0): {"hold_solved": False, "keep_outputs": False},
    ("clipped_gradient", False): {"action_penalty": 0.0, "entropy": 0.0},
}


def without_retired(values: Saved) -> Saved:
    """The settings without those that have gone."""
    kept = {name: value for name, value in values.items() if name not in RETIRED}
    for (name, off), successors in _SUCCESSORS.items():
        if values.get(name) == off:
            kept = successors | kept
    return kept


def earlier_identity(identity: dict[str, object]) -> dict[str, object]:
    """A sweep's name for a run, in the settings of that time."""
    identity = {key: value for key, value in identity.items() if (key, value) != ("std_rate", 0.7)}
    for (name, off), successors in _SUCCESSORS.items():
        if successors.items() <= identity.items():
            identity = {key: value for key, value in identity.items() if key not in successors}
            identity[name] = 0.0 if name == "polyak" else off
    return identity


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    if kind == "policy":
        return tree, details
    if kind == "personal part":
        return _code(tree), details
    if kind == "agents' state":
        return _agents(tree), details
    # The server's log is of messages in an old form, so each agent is sent the state whole.
    last = tree["server"]["catch_up"]["last"]
    tree["server"]["catch_up"] = {"last": np.full_like(last, -1), "log": packed([])}
    _with_flag(tree["server"]["shared"])
    # A feature that was mostly zero had a wider scale, from which the normaliser must not jump.
    seen = tree["server"]["state"]["moments"]
    active = seen.pop("active")
    seen["variance"] = np.divide(seen["variance"], active, np.zeros(len(active)), where=active > 0)
    balance = tree["server"]["state"].get("algorithm")
    if isinstance(balance, dict):
        balance |= dict.fromkeys(("suspect", "replaced"), np.array(False))
    _agents(tree.get("agents", {}))
    return tree, details | {"learning": without_retired(details["learning"])}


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
    """ADMM's direction was never replaced. Another algorithm does not read the entry."""
    if isinstance(shared.get("carried"), dict):
        shared["carried"]["replaced"] = np.array(0.0)


def _calibration(old: Saved) -> Saved:
    """An agent compares its unit of reward anew. Its offset was in that unit, and is kept."""
    zero = np.array(0.0)
    return {
        "unit": {"log_size": old["log_unit"], "comparisons": zero},
        "offset": {"value": old["offset"], "corrections": zero, "batches": zero, "episodes": zero},
        "rewards": {
            "best": old["best"],
            "varied": np.minimum(old["rewarded"], 1.0),
            "log_spread": old["log_spread"],
        },
    }


def _code(part: Saved) -> Saved:
    """A residual on all the weights stays whole, though only a code's weights move from now on."""
    weights = {"policy": part["residual"], "critic": np.zeros(0, np.float32)}
    zero = np.array(0.0)
    return weights | {"trend": np.zeros_like(part["residual"]), "agreement": zero, "batches": zero}
