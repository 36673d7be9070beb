"""The migration from format version 2. A file of version 1 passes through it too."""

import msgpack
import numpy as np

from fednpg.arrays import Array, Saved

# Every config that a run of formats 1 to 3 wrote has these, and nobody would type them all.
_WRITTEN = {"critic_lr", "critic_batch", "checkpoint_every", "eval_episodes", "ray_gpus"}
# No config of those formats has all these. One that does has merely lost its `format_version`.
_OF_FORMAT_4 = {"history", "action_penalty"}
_RENAMED = {"lanes": "states", "cuts": "truncations", "cut_observations": "final_observations"}
_UNCLIPPED = {"clipped_gradient": False}
_THEN_DEFAULTS = {"bits": 32, "thinning": 1, "critic_epochs": 10, "polyak": 0} | _UNCLIPPED
_THEN_DAMPING = {"fednpg-admm": 0.005, "fednpg-lean": 0.002}
_CNN_GEOMETRY = {"cnn_padding": False, "cnn_coarse": 48}
_SURVEY_ITERATIONS = 3  # under ε, the iterations that set the normaliser, and took no step
_MOST_CORRELATED = 16  # features; with more, the model of the states has only variances


def has_every_setting(values: Saved) -> bool:
    """Tell a config that a run wrote from one that a person typed, by its keys alone."""
    return values.keys() >= _WRITTEN


def migrated_config(values: Saved) -> Saved:
    """Add to the config of an earlier run the later settings that keep it as it behaved."""
    if not has_every_setting(values) or values.keys() >= _OF_FORMAT_4:
        return values
    return _with_geometry(_UNCLIPPED | values)


def earlier_identity(identity: dict[str, object], algo: str) -> dict[str, object]:
    """Leave out of a sweep's name for a run the values that were defaults in format 2."""
    defaults = _THEN_DEFAULTS | {"damping": _THEN_DAMPING.get(algo, 0.03)}
    return {key: value for key, value in identity.items() if (key, value) not in defaults.items()}


def migrated(kind: str, tree: Saved, details: Saved) -> tuple[Saved, Saved]:
    """Turn a file's arrays and details into those of format 3."""
    if kind == "policy":
        return tree, details | {"architecture": _with_geometry(details["architecture"])}
    if kind == "agents' state":
        return _agents(tree), details
    # What is left is a checkpoint. Only one of version 1 has the agents in the same file.
    learning = _UNCLIPPED | _with_geometry(details["learning"])
    server = _server(tree["server"], learning)
    agents = _agents(tree.get("agents", {}))
    return {"server": server, "agents": agents}, details | {"learning": learning}


def _with_geometry(values: Saved) -> Saved:
    """Add the convolutions' geometry. With the user's network, an own critic may still need it."""
    if values.get("network", "mlp") == "mlp":
        return values
    return _CNN_GEOMETRY | values


def _server(saved: Saved, learning: Saved) -> Saved:
    if "history" in saved["state"]:
        saved["state"]["reputation"] = _reputation(saved["state"].pop("history"))
    saved["state"]["guesses"] = np.zeros(0, np.uint8)
    _extend_critic(saved["shared"])
    if learning.get("epsilon"):
        saved["shared"] = _private(saved["shared"], learning["normalise"])
    return saved


def _agents(saved: Saved) -> Saved:
    for agent in saved.values():
        for part in ("collector", "critic"):
            if part in agent:
                agent[part] = _renamed(agent[part])

        state = agent["state"]
        state["figures"] = np.zeros((1, 2))
        state["increments"]["omitted"] = np.zeros_like(state["increments"]["first"])
        state["calibration"] |= dict.fromkeys(
            ("rewarded", "log_spread", "best", "mortal"), np.array(0.0)
        )

        shared = agent["replica"]["shared"]
        if "measures" in shared.get("carried", {}):  # only a run under ε has them
            shared = _private(shared, normalise=False)
        _extend_critic(shared)
        agent["replica"] = {"shared": shared, "heard": packed([b""])}
    return saved


def _extend_critic(shared: Saved) -> None:
    """Make room for two more of the shared critic's past steps, of which it remembered two."""
    critic = shared.get("critic")
    if critic:
        critic["steps"] = np.pad(critic["steps"], [(0, 2), (0, 0)])


def _renamed(tree: Saved) -> Saved:
    return {
        _RENAMED.get(name, name): _renamed(value) if isinstance(value, dict) else value
        for name, value in tree.items()
    }


def _private(shared: Saved, normalise: bool) -> Saved:
    """Migrate the shared state of a run under ε.

    Its running estimates may have diverged, so they are sought anew. So are the features' units,
    unless a step has been taken and the policy relies on them.
    """
    carried = shared["carried"]
    features = len(shared["normaliser"]["mean"])
    surveyed = _SURVEY_ITERATIONS if normalise else 0
    steps = max(0, int(shared["iteration"]) - 1 - surveyed)
    seeks_units = normalise and not steps
    moments = features * (features + 1) // 2 if features <= _MOST_CORRELATED else features
    # The search is for the three measures, and then for each feature.
    search = {
        "centre": np.zeros(3 + features),
        "spread": np.ones(3 + features),
        "reach": 9.0 * np.r_[np.ones(3), np.full(features, seeks_units)],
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
    """Return a list of messages as a checkpoint holds it: MessagePack, in an array of bytes."""
    return np.frombuffer(msgpack.packb(value), np.uint8)


def _reputation(history: Saved) -> Saved:
    """Keep whoever was distrusted so, for the nearest of today's reasons."""
    against, unrelated, far, copied, trials, moments = history["distrusted"].astype(bool)
    distrusted = np.array([against, copied, unrelated | far, trials, moments])
    return {
        "agreement": history["scores"][0],
        "squares": history["squares"][0],
        "far": distrusted[1:].astype(float),
        "distrusted": distrusted,
    }
