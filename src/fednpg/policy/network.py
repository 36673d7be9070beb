"""A policy's network: any model, and the action distribution that its outputs stand for."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from gymnasium.spaces import Box

from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError
from fednpg.importing import Named
from fednpg.models.base import Model
from fednpg.models.mlp import MLP
from fednpg.policy.cnn import CNN
from fednpg.policy.features import Features
from fednpg.policy.history import History
from fednpg.policy.spaces import Spaces

if TYPE_CHECKING:
    from fednpg.policy.own_network import OwnNetwork

_BLOCK = 64  # rows


class Parameters(NamedTuple):
    """θ."""

    weights: object  # the model's
    log_std: Array  # of the Gaussian draws


@dataclass(frozen=True)
class PolicyNetwork(Model[Parameters]):
    """Its outputs are a Gaussian's mean, and then each group's logits. Its `size` is d."""

    model: Model[Any]
    width: int  # of the outputs
    groups: tuple[int, ...] = ()
    squash: bool = False
    features: Features = field(default_factory=Features)
    history: History = field(default_factory=History)

    @classmethod
    def build(cls, spaces: Spaces, learning: Learning) -> "PolicyNetwork":
        actions, name = spaces.action_map, learning.network or "mlp"
        features = Features.of(spaces.observation, pictures=name != "mlp")
        if (history := History.of(spaces, learning.history)).length:
            if features.pixels or name == "cnn":
                raise InputError(
                    "--history takes no pictures; stack them with Gymnasium's "
                    "FrameStackObservation, or treat pixels as numbers with --network mlp"
                )
            features = Features.of(Box(-np.inf, np.inf, (history.width,)), pictures=False)
        model: Model[Any]
        if name == "mlp":
            model = MLP((history.width, *learning.hidden, actions.outputs), learning.activation)
        elif name == "cnn":
            head = learning.hidden, actions.outputs, learning.activation
            geometry = learning.cnn_geometry
            model = CNN(features, *head, padded=geometry.padded, coarse=geometry.coarse)
        else:
            from fednpg.policy.own_network import OwnNetwork  # it loads JAX

            assert isinstance(name, Named)  # whoever trusts the name has imported it
            model = OwnNetwork(name, features, actions.outputs)
        squash = learning.squash and actions.outputs > sum(actions.groups)
        return cls(model, actions.outputs, actions.groups, squash, features, history)

    def __hash__(self) -> int:
        """JAX asks at every call."""
        return self.size

    @property
    def architecture(self) -> dict[str, object]:
        """The settings that it is built from."""
        model = self.model
        own: dict[str, object]
        if isinstance(model, MLP):
            own = {"network": "mlp", "hidden": model.widths[1:-1], "activation": model.activation}
        elif isinstance(model, CNN):
            own = {"network": "cnn", "hidden": model.hidden, "activation": model.activation}
            own["cnn_geometry"] = {"padded": model.padded, "coarse": model.coarse}
        else:
            own = {"network": cast("OwnNetwork", model).name}
        return own | {"squash": self.squash, "history": self.history.length}

    def mlp(self, user: str) -> MLP:
        """The model, for a user that needs its layers."""
        if not isinstance(self.model, MLP):
            raise InputError(
                f"{user} needs Kronecker factors, which the network "
                f"{self.architecture['network']} does not offer; use --network mlp, or "
                "--algo fednpg-admm, fednpg-cg or fedppo"
            )
        return self.model

    def first_rows(self, flat: Array) -> Array:
        """A batch's rows, for flattened observations that each begin an episode."""
        return self.features.packed(self.history.rows(flat))

    @property
    def draws(self) -> int:
        """How many outputs are a Gaussian's."""
        return self.width - sum(self.groups)

    @property
    def breadth(self) -> int:
        return self.model.breadth

    @property
    def template(self) -> Parameters:
        return Parameters(self.model.template, np.zeros(self.draws, "f"))

    def init(self, random: np.random.Generator) -> Parameters:
        return self.template._replace(weights=self.model.init(random))

    def apply(self, weights: Parameters, inputs: Array, xp: ModuleType = np) -> Array:
        linear = self.model.apply(weights.weights, inputs, xp)
        if not self.squash:
            return linear
        return xp.hstack([xp.tanh(linear[:, : self.draws]), linear[:, self.draws :]])  # type: ignore[no-any-return]

    @cached_property
    def spans(self) -> list[slice]:
        """Where each categorical group lies among the outputs."""
        edges = np.cumsum((self.draws, *self.groups)).tolist()
        return [slice(start, stop) for start, stop in pairwise(edges)]

    # These take θ as a flat vector.

    def outputs(self, parameters: Array, inputs: Array) -> Array:
        return self.apply(self.unflatten(parameters), inputs)

    def outputs_in_blocks(self, parameters: Array, inputs: Array) -> Array:
        """As `outputs`, for any number of rows. The user's network compiles for each shape."""
        blocks = np.resize(np.arange(len(inputs)), (-(-len(inputs) // _BLOCK), _BLOCK))
        weights = self.unflatten(parameters)
        return np.concatenate([self.apply(weights, inputs[rows]) for rows in blocks])[: len(inputs)]

    def log_std(self, parameters: Array) -> Array:
        return parameters[self.model.size :]

    def kl(self, parameters: Array, moved: Array, inputs: Array) -> float:
        """From the policy at θ to a moved one, in float64, as a mean over the inputs."""
        old, new = (self.outputs(it.astype(float), inputs) for it in (parameters, moved))
        before, after = map(self.log_std, (parameters, moved))
        shift = (new - old)[:, : self.draws] * np.exp(-after)
        kls = np.sum(shift**2 + np.expm1(2 * (before - after)) - 2 * (before - after), axis=1) / 2
        for span in self.spans:
            p, q = (
                it[:, span] - np.logaddexp.reduce(it[:, span], 1, keepdims=True)
                for it in (old, new)
            )
            kls += np.sum(np.exp(p) * (p - q), axis=1)
        return float(kls.mean())

    def log_probabilities(
        self, parameters: Array, outputs: Array, choices: Array, legal: Array
    ) -> Array:
        """Of each row's choices, up to a constant."""
        log_std = self.log_std(parameters)
        scores = (choices[:, : self.draws] - outputs[:, : self.draws]) * np.exp(-log_std)
        of_draws = -0.5 * np.sum(scores**2, axis=1, dtype=float) - log_std.sum()
        return np.asarray(of_draws + self.log_probabilities_of_picks(outputs, choices, legal))

    def log_probabilities_of_picks(self, outputs: Array, choices: Array, legal: Array) -> Array:
        """Of each row's discrete choices alone."""
        logits = outputs.astype(float)
        total = np.zeros(len(logits))
        if legal.size:
            self.forbid(logits, legal)
        for span, picks in zip(self.spans, choices[:, self.draws :].T.astype(int), strict=True):
            group = logits[:, span]
            total += group[np.arange(len(picks)), picks] - np.logaddexp.reduce(group, axis=1)
        return np.asarray(total)

    def noise(self, parameters: Array, count: int, random: np.random.Generator) -> Array:
        """What to add to `count` rows of outputs so that their modes are draws from the policy."""
        spread = np.exp(self.log_std(parameters))
        normal = random.standard_normal((count, self.draws), np.float32) * spread
        if not self.groups:
            return np.asarray(normal)
        return np.hstack([normal, random.gumbel(size=(count, sum(self.groups)))], dtype=np.float32)

    def forbid(self, noise: Array, legal: Array) -> None:
        """Change noise in place, so that no illegal option can be a mode."""
        noise[..., self.draws :][~legal] = -np.inf

    def mode(self, outputs: Array) -> Array:
        if not self.groups:
            return outputs
        picks = [outputs[:, span].argmax(axis=1) for span in self.spans]
        return np.column_stack([outputs[:, : self.draws], *picks])
