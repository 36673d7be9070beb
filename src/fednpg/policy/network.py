"""A policy's network: any model, and the action distribution that its outputs stand for."""

import math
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
from fednpg.policy.distributions import Categorical, from_outputs
from fednpg.policy.features import Features
from fednpg.policy.history import History
from fednpg.policy.spaces import Spaces

if TYPE_CHECKING:
    from fednpg.policy.own_network import OwnNetwork

_BLOCK_ROWS = 64
_ALL_LEGAL = np.zeros((0, 0), bool)


class Parameters(NamedTuple):
    """The policy's parameters θ, as a tree."""

    weights: object  # the model's
    log_std: Array  # of the Gaussian draws


@dataclass(frozen=True)
class PolicyNetwork(Model[Parameters]):
    """A model whose outputs are a Gaussian's mean, and then each categorical group's logits.

    Its `size` is the paper's d. A *choice* is a draw from the Gaussian, or a pick in a group.
    """

    model: Model[Any]
    width: int  # of the outputs
    groups: tuple[int, ...] = ()  # the sizes of the categorical groups
    squash: bool = False  # whether the Gaussian's mean has a tanh on it
    features: Features = field(default_factory=Features)
    history: History = field(default_factory=History)

    @classmethod
    def build(cls, spaces: Spaces, learning: Learning) -> "PolicyNetwork":
        """Build the network that the settings ask for, to fit these spaces."""
        name = learning.network or "mlp"
        actions = spaces.action_map
        features = Features.of(spaces.observation, pictures=name != "mlp")
        history = History.of(spaces, learning.history)
        if history.length:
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
            model = CNN(
                features=features,
                hidden=learning.hidden,
                outputs=actions.outputs,
                activation=learning.activation,
                padded=learning.cnn_geometry.padded,
                coarse=learning.cnn_geometry.coarse,
            )
        else:
            from fednpg.policy.own_network import OwnNetwork  # it loads JAX

            assert isinstance(name, Named)  # whoever trusts the name has imported it
            model = OwnNetwork(name=name, features=features, outputs=actions.outputs)
        return cls(
            model=model,
            width=actions.outputs,
            groups=actions.groups,
            squash=learning.squash and actions.draws > 0,
            features=features,
            history=history,
        )

    def __hash__(self) -> int:
        """Hash cheaply, since JAX asks at every call."""
        return self.size

    @property
    def architecture(self) -> dict[str, object]:
        """The settings from which `build` makes this network again."""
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
        """Return the model as an MLP, or raise `InputError`. `user` names who needs its layers."""
        if not isinstance(self.model, MLP):
            raise InputError(
                f"{user} needs Kronecker factors, which the network "
                f"{self.architecture['network']} does not offer; use --network mlp, or "
                "--algo fednpg-admm, fednpg-cg or fedppo"
            )
        return self.model

    def first_rows(self, flat: Array) -> Array:
        """Return a batch's rows for flattened observations that each begin an episode."""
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
        return Parameters(weights=self.model.template, log_std=np.zeros(self.draws, np.float32))

    def init(self, random: np.random.Generator) -> Parameters:
        return self.template._replace(weights=self.model.init(random))

    def apply(self, weights: Parameters, inputs: Array, xp: ModuleType = np) -> Array:
        linear = self.model.apply(weights.weights, inputs, xp)
        if not self.squash:
            return linear
        mean = xp.tanh(linear[:, : self.draws])
        outputs: Array = xp.hstack([mean, linear[:, self.draws :]])
        return outputs

    @cached_property
    def spans(self) -> list[slice]:
        """Where each categorical group lies among the outputs."""
        edges = np.cumsum((self.draws, *self.groups)).tolist()
        return [slice(start, stop) for start, stop in pairwise(edges)]

    # The methods below take θ as a flat vector, and compute in NumPy.

    def outputs(self, parameters: Array, inputs: Array) -> Array:
        """Return the network's outputs for rows of normalised inputs, in NumPy."""
        return self.apply(self.unflatten(parameters), inputs)

    def outputs_in_blocks(self, parameters: Array, inputs: Array) -> Array:
        """Return `outputs`, from blocks of one shape, since the user's network compiles for each.

        The last block is filled up with the first rows again.
        """
        count = len(inputs)
        blocks = np.resize(np.arange(count), (math.ceil(count / _BLOCK_ROWS), _BLOCK_ROWS))
        weights = self.unflatten(parameters)
        return np.concatenate([self.apply(weights, inputs[rows]) for rows in blocks])[:count]

    def log_std(self, parameters: Array) -> Array:
        """Return the view of θ that holds the Gaussian's log standard deviations."""
        return parameters[self.model.size :]

    def kl(self, parameters: Array, moved: Array, inputs: Array) -> float:
        """Return the mean KL on the inputs from the policy at θ to a moved one, in float64."""
        old = self._distribution(parameters, self.outputs(parameters.astype(float), inputs))
        new = self._distribution(moved, self.outputs(moved.astype(float), inputs))
        return float(old.kl(new).mean())

    def log_probabilities(
        self, parameters: Array, outputs: Array, choices: Array, legal: Array
    ) -> Array:
        """Return the log probability of each row's choices, up to a constant, in float64."""
        return np.asarray(self._distribution(parameters, outputs, legal).log_probability(choices))

    def log_probabilities_of_picks(self, outputs: Array, choices: Array, legal: Array) -> Array:
        """Return the log probability of each row's discrete choices alone, in float64."""
        if not self.groups:
            return np.zeros(len(outputs))
        picks = Categorical.of(outputs.astype(float), self.spans, legal)
        return np.asarray(picks.log_probability(choices[:, self.draws :]))

    def noise(self, parameters: Array, count: int, random: np.random.Generator) -> Array:
        """Draw what to add to `count` rows of outputs, so that their modes follow the policy."""
        spread = np.exp(self.log_std(parameters))
        normal = random.standard_normal((count, self.draws), np.float32) * spread
        if not self.groups:
            return np.asarray(normal)
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        gumbel = random.gumbel(size=(count, sum(self.groups)))
        return np.hstack([normal, gumbel], dtype=np.float32)

    def forbid(self, noise: Array, legal: Array) -> None:
        """Change noise in place, so that no illegal option can be a mode."""
        noise[..., self.draws :][~legal] = -np.inf

    def mode(self, outputs: Array, xp: ModuleType = np) -> Array:
        """Return each row's likeliest choices: the Gaussian's mean, and each group's best pick."""
        if not self.groups:
            return outputs
        picks = [outputs[:, span].argmax(axis=1) for span in self.spans]
        choices: Array = xp.column_stack([outputs[:, : self.draws], *picks])
        return choices

    def _distribution(self, parameters: Array, outputs: Array, legal: Array = _ALL_LEGAL) -> Any:
        """Return the distribution that these outputs stand for, in NumPy's float64."""
        log_std = self.log_std(parameters).astype(float)
        return from_outputs(outputs.astype(float), log_std, self.spans, legal)
