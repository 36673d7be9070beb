"""A trained policy: it acts with NumPy alone, and lives in one file."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser
from fednpg.policy.spaces import Spaces
from fednpg.storage.files import as_path, check_replaceable
from fednpg.storage.tensors import kind_of, load_tree, save_tree

POLICY_FILE = "policy.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    spaces: Spaces
    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser
    samples: float  # how many observations the normaliser stands for
    iterations: int = 0  # that its run had done
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def __repr__(self) -> str:
        return f"Policy({self.network.size:,} parameters, {self.spaces})"

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[Any, None]:
        """The action for one observation, or the actions for a batch, as in Stable-Baselines3.

        The policy has no memory, so `state` and `episode_start` are ignored.
        """
        try:
            batch, features = self.spaces.is_batch(observation), self.spaces.flatten(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise self.spaces.misfit("predict() got", observation, error) from None
        if not np.isfinite(features).all():
            raise InputError("the observation holds NaN or infinity")
        outputs = self.network.outputs(self.parameters, self.normaliser(features))
        if not deterministic:
            outputs = outputs + self.network.noise(self.parameters, len(outputs), self.random)
        numbers = self.spaces.action_map(self.network.mode(outputs))
        return self.spaces.as_action(numbers if batch else numbers[0]), None

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that fix the network's shape."""
        mlp = self.network.mlp("a policy file")
        return {
            "hidden": mlp.widths[1:-1],
            "activation": mlp.activation,
            "squash": self.network.squash,
        }

    @property
    def digest(self) -> str:
        """The same for the same weights, whichever file and release they came from."""
        arrays = (self.parameters, *self.normaliser)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:8]

    def save(self, path: str | Path) -> None:
        """It replaces an earlier policy, and no other file."""
        check_replaceable(as_path(path), "a policy", lambda file: kind_of(file) == "policy")
        self.write(as_path(path))

    def write(self, path: Path) -> None:
        """As `save`, for a file that the caller owns."""
        arrays = {
            "parameters": self.parameters,
            "normaliser": self.normaliser._asdict(),
            "samples": float(self.samples),
        }
        details = {
            "spaces": self.spaces.describe(),
            "architecture": self.architecture,
            "iterations": self.iterations,
        }
        save_tree(path, "policy", arrays, details)


def load(path: str | Path) -> Policy:
    """Load a policy file, or the latest policy of a run folder."""
    path = as_path(path)
    file = path / POLICY_FILE if path.is_dir() else path
    arrays, details = load_tree(file, "policy")
    try:
        spaces = Spaces.from_description(details["spaces"])
        network = PolicyNetwork.build(spaces, Learning(**details["architecture"]))
        saved = arrays["normaliser"]
        mean, scale = (saved[name].reshape(spaces.features) for name in ("mean", "scale"))
        normaliser = Normaliser(mean, scale, saved["clip"].reshape(()))
        parameters = arrays["parameters"].reshape(network.size)
        samples, iterations = float(arrays["samples"]), int(details["iterations"])
        return Policy(spaces, network, parameters, normaliser, samples, iterations)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: its header does not fit its arrays") from error
