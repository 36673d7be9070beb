"""A trained policy: it acts with NumPy alone, and lives in one file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fednpg.arrays import Array, load_tree, save_tree
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.normaliser import Normaliser
from fednpg.policy.spaces import Spaces

POLICY_FILE = "policy.safetensors"


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    spaces: Spaces
    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser
    samples: float  # how many observations the normaliser stands for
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
        batch = self.spaces.is_batch(observation)
        features = self.spaces.flatten(observation)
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
        network = self.network
        return {
            "hidden": network.widths[1:-1],
            "activation": network.activation,
            "squash": network.squash,
        }

    def save(self, path: str | Path) -> None:
        arrays = {
            "parameters": self.parameters,
            "normaliser": vars(self.normaliser),
            "samples": float(self.samples),
        }
        details = {"spaces": self.spaces.describe(), "architecture": self.architecture}
        save_tree(Path(path), "policy", arrays, details)


def load(path: str | Path) -> Policy:
    """Load a policy file, or the latest policy of a run folder."""
    file = Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)
    arrays, details = load_tree(file, "policy")
    try:
        spaces = Spaces.from_description(details["spaces"])
        network = PolicyNetwork.build(spaces, Learning(**details["architecture"]))
        normaliser = Normaliser(
            *(arrays["normaliser"][name].reshape(spaces.features) for name in ("mean", "scale"))
        )
        parameters = arrays["parameters"].reshape(network.size)
        return Policy(spaces, network, parameters, normaliser, float(arrays["samples"]))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: its header does not fit its arrays") from error
