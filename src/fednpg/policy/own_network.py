"""The user's network: a class with `init` and `apply`, in JAX. It is checked as it is made."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import jax
import numpy as np

from fednpg import trees
from fednpg.arrays import Array
from fednpg.errors import InputError, describe, require
from fednpg.importing import Named
from fednpg.models.base import MAX_PARAMETERS, Model
from fednpg.policy.features import Features
from fednpg.policy.spaces import assembled

_METHODS = {"init": "init(self, key, observations)", "apply": "apply(self, weights, observations)"}
_ROWS = 3  # of the made-up observations on which the network is tried


@dataclass(frozen=True, eq=False)
class OwnNetwork(Model[object]):
    """The user's class as a model. An error in its code becomes one line that says what to do."""

    name: Named
    features: Features
    outputs: int

    def __post_init__(self) -> None:
        for method, signature in _METHODS.items():
            if not callable(getattr(self.name.kind, method, None)):
                raise InputError(f"the network {self.name} lacks a method; give it {signature}")
        if not 0 < self.size <= MAX_PARAMETERS:
            raise InputError(
                f"{self.name}.init gives {self.size:,} weights; the limits are 1 and "
                f"{MAX_PARAMETERS:,}"
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnNetwork) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, object]:
        """Leave the cached properties out of a pickle."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def template(self) -> object:
        """The weights' shapes. No weight is made, so too large a network is refused quickly."""
        with self._explained("init"):
            shapes = jax.eval_shape(self._instance.init, jax.random.PRNGKey(0), self._example(1))
        for path, leaf in zip(trees.paths(shapes), trees.leaves(shapes), strict=True):
            if not jax.numpy.issubdtype(leaf.dtype, np.floating):
                raise InputError(
                    f"{self.name}.init gives {leaf.dtype} at {'/'.join(path)!r}; every leaf is "
                    "trained, so give only floats, and keep the rest in the class"
                )
        return jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), leaf.shape), shapes)

    @property
    def breadth(self) -> int:
        """How many numbers the network holds for one row, as far as its weights show."""
        inputs = sum(part.size for part in self.features.parts)
        layers = [leaf for leaf in trees.leaves(self.template) if leaf.ndim > 1]
        return inputs + sum(layer.shape[-1] for layer in layers)

    def init(self, random: np.random.Generator) -> object:
        key = jax.random.PRNGKey(random.integers(2**31))
        with self._explained("init"):
            weights = jax.jit(self._instance.init)(key, self._example(1))
        return jax.tree.map(lambda leaf: np.array(leaf, np.float32), weights)

    def apply(self, weights: object, inputs: Array, xp: ModuleType = np) -> Array:
        if xp is np:
            return np.asarray(_compiled(self, weights, inputs))
        observations = assembled(self.features.space, iter(self.features.split(inputs, xp)))
        outputs: Array = self._instance.apply(weights, observations)
        return outputs

    def check(self, weights: object) -> None:
        """Check that `apply` gives a row for each observation, and that training can derive it."""
        example = self._example(_ROWS)
        with self._explained("apply"):
            found = jax.eval_shape(self._instance.apply, weights, example)
        shape = getattr(found, "shape", type(found).__name__)
        if shape != (_ROWS, self.outputs):
            raise InputError(
                f"{self.name}.apply gives {shape} for {_ROWS} observations, and must give an "
                f"array of shape {(_ROWS, self.outputs)}; a constructor's argument `outputs` "
                "gets that width"
            )

        def in_a_batch_and_alone(weights: object) -> tuple[Array, Array]:
            apply = self._instance.apply
            in_batch, _ = jax.jvp(lambda moved: apply(moved, example), (weights,), (weights,))
            first = jax.tree.map(lambda part: part[:1], example)
            return in_batch, apply(weights, first)

        with self._explained("apply"):
            # A last layer of zeros would hide what the others do.
            nudged = jax.tree.map(lambda leaf: leaf + 1e-3, weights)
            in_batch, alone = jax.jit(in_a_batch_and_alone)(nudged)
        if not np.isfinite(in_batch).all():
            raise InputError(f"{self.name} gives NaN or infinity with its first weights")
        is_one_row = np.shape(alone) == (1, self.outputs)
        if not (is_one_row and np.allclose(alone, in_batch[:1], rtol=1e-2, atol=1e-4)):
            raise InputError(
                f"{self.name}.apply gives other outputs for an observation alone than in a batch; "
                "treat each row by itself, with no batch normalisation or squeeze"
            )

    def converted(self, weights: object, opset: int) -> object:
        """Convert the network to an ONNX model, with an input for each part of the observation."""
        converter = require("jax2onnx", "jax2onnx")
        runtime = require("onnxruntime", "jax2onnx")

        def outputs(*parts: Array) -> object:
            return self._instance.apply(weights, assembled(self.features.space, iter(parts)))

        # The converter replaces JAX's functions with its own as it traces, so its result is tried.
        example = self._random_parts(_ROWS)
        wanted = np.asarray(outputs(*example))
        names = [f"part_{index}" for index in range(len(example))]
        shapes = [("batch", *part.shape) for part in self.features.parts]
        try:
            model = converter.to_onnx(outputs, shapes, opset=opset, input_names=names)
            session = runtime.InferenceSession(model.SerializeToString())
            (found,) = session.run(None, dict(zip(names, example, strict=True)))
        except Exception as error:
            cause = describe(error, briefly=True)
            raise InputError(f"jax2onnx cannot convert {self.name}: {cause}") from error
        if found.shape != wanted.shape or not np.allclose(found, wanted, rtol=1e-3, atol=1e-4):
            raise InputError(f"jax2onnx converts {self.name} to a graph with other outputs")
        return model

    @cached_property
    def _instance(self) -> Any:
        kind = self.name.kind
        takes_outputs = "outputs" in inspect.signature(kind).parameters
        with self._explained("__init__"):
            return kind(outputs=self.outputs) if takes_outputs else kind()

    @property
    def _identity(self) -> tuple[object, ...]:
        return self.name.kind, self.features, self.outputs

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def _random_parts(self, rows: int) -> list[Array]:
        random = np.random.default_rng(0)
        shapes = [(rows, *part.shape) for part in self.features.parts]
        return [random.standard_normal(shape, np.float32) for shape in shapes]

    def _example(self, rows: int) -> object:
        """Make up a batch of observations, nested as the space is."""
        return assembled(self.features.space, map(jax.numpy.asarray, self._random_parts(rows)))

    @contextmanager
    def _explained(self, method: str) -> Iterator[None]:
        """Turn an error in this method of the user's class into an `InputError`."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if method in _METHODS:
                wanted = f"{_METHODS[method]}, in jax.numpy"
            else:
                wanted = "a constructor that takes `outputs`, or nothing"
            cause = describe(error, briefly=True)
            raise InputError(f"{self.name}.{method} failed with {cause}; write {wanted}") from error


@partial(jax.jit, static_argnums=0)
def _compiled(network: OwnNetwork, weights: object, inputs: Array) -> Array:
    return network.apply(weights, inputs, jax.numpy)
