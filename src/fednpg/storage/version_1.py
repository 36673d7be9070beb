"""The migration from format version 1. It runs as a file is read, so nothing else knows of it."""

import hashlib
from itertools import pairwise
from typing import Any

import numpy as np

from fednpg.arrays import Array, Saved

_CLIP = np.array(10.0)  # every policy clipped its inputs here, with a normaliser or without


def checksum(leaves: dict[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(leaves):
        digest.update(name.encode() + leaves[name].tobytes())
    return digest.hexdigest()


def migrated(kind: str, tree: Saved, details: Any) -> tuple[Saved, Any]:
    if kind == "policy":
        normaliser = tree["normaliser"] | {"clip": _CLIP}
        return tree | {"normaliser": normaliser}, details | {"iterations": 0}
    features, algo = tree["server"]["moments"].shape[-1], details["learning"]["algo"]

    def party(saved: Saved) -> Saved:
        rest = {name: value for name, value in saved.items() if name != "iteration"}
        return rest | {"shared": _shared(saved["iteration"], saved["shared"], features, algo)}

    def own(saved: Saved) -> Saved:
        critic = saved["critic"] | {"adam": _adam(saved["critic"]["adam"])}
        state = _adam(saved["state"]) if algo == "fedppo" else saved.get("state", {})
        return party(saved) | {"critic": critic, "state": state}

    agents = {agent: own(saved) for agent, saved in tree.get("engine", {}).items()}
    return {"server": party(tree["server"]), "agents": agents}, details


def _adam(saved: Saved) -> Saved:
    return {"count": saved["updates"], "mu": saved["first"], "nu": saved["second"]}


def _shared(iteration: Array, snapshot: Array, features: int, algo: str) -> Saved:
    """A snapshot was θ, the normaliser's mean and scale, and the algorithm's arrays, as bytes."""
    model = 4 * (features + features * (features + 1) // 2) if algo == "fednpg-lean" else 0
    directed = algo in ("fednpg-admm", "fednpg-lean")
    vector = (len(snapshot) - 16 * features - model) // (1 + directed)
    ends = np.cumsum([0, vector, 8 * features, 8 * features, directed * vector, model])
    parameters, mean, scale, direction, states = (snapshot[a:b].copy() for a, b in pairwise(ends))
    carried = {"direction": direction, "state_model": states}
    return {
        "iteration": iteration,
        "parameters": parameters.view("<f4"),
        "normaliser": {"mean": mean.view("<f8"), "scale": scale.view("<f8"), "clip": _CLIP},
        "carried": {name: part.view("<f4") for name, part in carried.items() if len(part)},
    }
