"""The migration from format version 2. A file of version 1 passes through it too."""

import msgpack
import numpy as np

from fednpg.arrays import Array, Saved

# Every config that a run of formats 1 to 3 wrote has these, and nobody would type them all.
_WRITTEN = {"critic_lr", "critic_batch", "checkpoint_every", "eval_episodes", "ray_gpus"}
# No config of those formats has all these. One that does has merely lost its `format_version`.
_OF_FORMAT_4 = {"history", "hold_solved", "action_penalty"}
_NAMES = {"lanes": "states", "cuts": "truncations", "cut_observations": "final_observations"}
_UNCLIPPED = {"clipped_gradient": False}
_THEN_DEFAULTS = {"bits": 32, "thinning": 1, "critic_epochs": 10, "polyak": 0} | _UNCLIPPED
_THEN_DAMPING = {"fednpg-admm": 0.005, "fednpg-lean": 0.002}
_CONVOLUTIONS = {"cnn_padding": False, "cnn_coarse": 48}
_SURVEY = 3  # under ε, the iterations that set the normaliser, and took no step
_MOST_CORRELATED = 16


def has_every_setting(values: Saved) -> bool:
    """Tell a config that a run wrote from one that a person typed, by its keys alone."""
    return values.keys() >= _WRITTEN


def migrated_config(values: Saved) -> Saved:
    """Add to the config of an earlier run the later settings that keep it as it behaved."""
    if not has_every_setting(values) or values.keys() >= _OF_FORMAT_4:
        return values
    values = _UNCLIPPED | values
    if not values.get("true_curvature", True):  # a run with the paper's step size keeps it
        values = {"polyak": 0} | values
    return _settings(values)


def earlier_identity(identity: dict[str, object], algo: str) -> dict[str, object]:
    """A sweep's name for a run left out the values that were then defaults."""
    then = _THEN_DEFAULTS | {"damping": _THEN_DAMPING.get(algo, 0.03)}
    return {key: it for key, it in identity.items() if (key, it) not in then.items()}


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    if kind == "policy":
        return tree, details | {"architecture": _settings(details["architecture"])}
    if kind == "agents' state":
        return _agents(tree), details
    # A checkpoint. Only one of version 1 has the agents in the same file.
    learning = _UNCLIPPED | _settings(details["learning"])
    tree = {"server": _server(tree["server"], learning), "agents": _agents(tree.get("agents", {}))}
    return tree, details | {"learning": learning}


def _settings(values: Saved) -> Saved:
    """Convolutions were of another form. With a network of the user's, an own critic has some."""
    return values if values.get("network", "mlp") == "mlp" else _CONVOLUTIONS | values


def _server(saved: Saved, learning: Saved) -> Saved:
    if "history" in saved["state"]:
        saved["state"]["reputation"] = _reputation(saved["state"].pop("history"))
    saved["state"]["guesses"] = np.zeros(0, np.uint8)
    _extended(saved["shared"])
    if learning.get("epsilon"):
        saved["shared"] = _private(saved["shared"], learning["normalise"])
    return saved


def _agents(saved: Saved) -> Saved:
    for agent in saved.values():
        agent |= {it: _renamed(agent[it]) for it in ("collector", "critic") if it in agent}
        state, shared = agent["state"], agent["replica"]["shared"]
        state["figures"] = np.zeros((1, 2))
        state["increments"]["omitted"] = np.zeros_like(state["increments"]["first"])
        state["calibration"] |= dict.fromkeys(
            ("rewarded", "log_spread", "best", "mortal"), np.array(0.0)
        )
        if "measures" in shared.get("carried", {}):  # under ε
            shared = _private(shared, False)
        agent["replica"] = {"shared": _extended(shared), "heard": packed([b""])}
    return saved


def _extended(shared: Saved) -> Saved:
    """The shared critic remembered two steps."""
    if critic := shared.get("critic"):
        critic["steps"] = np.pad(critic["steps"], [(0, 2), (0, 0)])
    return shared


def _renamed(tree: Saved) -> Saved:
    return {
        _NAMES.get(name, name): _renamed(it) if isinstance(it, dict) else it
        for name, it in tree.items()
    }


def _private(shared: Saved, normalise: bool) -> Saved:
    """Its running guesses may have diverged, so they are sought anew.

    So are the features' units, unless a step has been taken and the policy relies on them.
    """
    carried, features = shared["carried"], len(shared["normaliser"]["mean"])
    steps = max(0, int(shared["iteration"]) - 1 - _SURVEY * normalise)
    moments = features * (features + 1) // 2 if features <= _MOST_CORRELATED else features
    search = {
        "centre": np.zeros(3 + features),
        "spread": np.ones(3 + features),
        "reach": 9.0 * np.r_[np.ones(3), np.full(features, normalise and not steps)],
        "pool": _pool(2, 3 + features),
        "moves": np.array(0.0),
    }
    estimates = {
        "search": search,
        "measures": {"centre": np.zeros(3), "spread": np.ones(3), "floor": np.zeros(3)},
        "log_norm": np.array(0.0),
        "readings": _pool(7),
        "misfit": _pool(features + moments),
        "state_model": carried["state_model"],
        "steps": np.array(float(steps)),
    }
    direction = carried["direction"]
    carried = {"direction": direction, "gradient": _pool(len(direction)), "estimates": estimates}
    return shared | {"carried": carried}


def _pool(*shape: int) -> Saved:
    return {"mean": np.zeros(shape), "precision": np.array(0.0)}


def packed(value: list[bytes]) -> Array:
    return np.frombuffer(msgpack.packb(value), np.uint8)


def _reputation(history: Saved) -> Saved:
    """Whoever was distrusted stays so, for the nearest of today's reasons."""
    against, unrelated, far, copied, trials, moments = history["distrusted"].astype(bool)
    distrusted = np.array([against, copied, unrelated | far, trials, moments])
    return {
        "agreement": history["scores"][0],
        "squares": history["squares"][0],
        "far": distrusted[1:].astype(float),
        "distrusted": distrusted,
    }
