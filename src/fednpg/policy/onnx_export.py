"""A policy as an ONNX graph, from raw observation to bounded action."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

from fednpg.errors import require
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import categories
from fednpg.storage.files import check_replaceable, write_atomically

OPSET, IR_VERSION = 17, 8
PRODUCER = "fednpg"


class _Graph:
    """Nodes, added in order. An input is an earlier node's name, or a constant."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def add(self, operation: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"{operation}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operation, names, [name], **attributes))
        return name

    def cast(self, value: str, dtype: Any, name: str = "") -> str:
        return self.add("Cast", value, name=name, to=self._type(dtype))

    def clip(self, value: str, low: Any, high: Any) -> str:
        return self.add("Min", self.add("Max", value, low), high)

    def port(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *shape])

    def _type(self, dtype: Any) -> Any:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def export_onnx(policy: Policy, path: Path) -> None:
    """The input is a batch in the space's shape and dtype; a Dict or Tuple comes flattened."""
    graph = _Graph()
    check_replaceable(path, "an ONNX file", _is_ours)
    port, features = _features(graph, policy)
    centred = graph.add("Sub", features, policy.normaliser.mean)
    scaled = graph.add("Div", centred, policy.normaliser.scale)
    value = graph.cast(
        graph.clip(scaled, -policy.normaliser.clip, policy.normaliser.clip), np.float32
    )

    network, mlp = policy.network, policy.network.mlp("ONNX")
    for depth, layer in enumerate(mlp.unflatten(policy.parameters)):
        if depth:
            value = graph.add(mlp.activation.capitalize(), value)
        value = graph.add("Gemm", value, layer.weights, layer.bias)
    if network.squash:
        value = graph.add("Tanh", value)
    if network.groups:
        groups = [
            graph.add("Slice", value, [span.start], [span.stop], [1]) for span in network.spans
        ]
        value = graph.add(
            "Concat", *(graph.add("ArgMax", group, axis=1) for group in groups), axis=1
        )

    space: Any = policy.spaces.action
    actions = policy.spaces.action_map
    value = graph.add(
        "Add", graph.add("Mul", graph.cast(value, float), actions.scale), actions.centre
    )
    value = graph.clip(value, actions.low, actions.high)
    if space.dtype.kind != "f":
        value = graph.add("Round", value)
    graph.cast(graph.add("Reshape", value, [-1, *space.shape]), space.dtype, name="action")

    helper = graph.onnx.helper
    output = graph.port("action", space.dtype, space.shape)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", [port], [output], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model.SerializeToString())


def _is_ours(path: Path) -> bool:
    """A model starts with its IR version and its producer."""
    model = require("onnx", "onnx").ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER)
    with path.open("rb") as file:
        return bool(file.read(model.ByteSize()) == model.SerializeToString())


def _features(graph: _Graph, policy: Policy) -> tuple[Any, str]:
    """The graph's input, and its rows of float64 features."""
    space: Any = policy.spaces.observation
    if isinstance(space, Dict | Tuple):
        port = graph.port("observation", float, (policy.spaces.features,))
        return port, "observation"
    port = graph.port("observation", space.dtype, space.shape)
    rows = graph.add("Flatten", graph.cast("observation", float), axis=1)
    if isinstance(space, Discrete | MultiDiscrete):
        counts, start = categories(space)
        values = np.concatenate(
            [first + np.arange(n) for n, first in zip(counts, start, strict=True)]
        )
        repeated = graph.add("Gather", rows, np.repeat(np.arange(len(counts)), counts), axis=1)
        rows = graph.cast(graph.add("Equal", repeated, values.astype(float)), float)
    return port, rows
