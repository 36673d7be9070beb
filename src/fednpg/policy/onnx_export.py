"""A policy as an ONNX graph, from raw observation to bounded action."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from numpy.typing import ArrayLike, DTypeLike

from fednpg.arrays import Array
from fednpg.errors import InputError, describe, require
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.cnn import CNN, Convolution
from fednpg.policy.features import CLIP, Features, Part
from fednpg.policy.history import History
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import Leaf, categories, leaves
from fednpg.storage.files import check_replaceable, write_atomically

if TYPE_CHECKING:  # it loads JAX
    from fednpg.policy.own_network import OwnNetwork

OPSET, IR_VERSION = 17, 8
PRODUCER = "fednpg"
LAYOUT_KEY = "fednpg.layout"  # in the model's metadata
MASKS = "action_masks"
STATE, START, NEXT_STATE = "state", "episode_start", "next_state"


class _Graph:
    """Nodes, added in order. An input is an earlier node's name, or a constant."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[object] = []
        self.constants: list[object] = []

    def add(self, operation: str, *inputs: ArrayLike, name: str = "", **attributes: object) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = name or f"{operation}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operation, names, [name], **attributes))
        return name

    def cast(self, value: str, dtype: DTypeLike, name: str = "") -> str:
        return self.add("Cast", value, name=name, to=self._type(dtype))

    def clip(self, value: str, low: ArrayLike, high: ArrayLike) -> str:
        return self.add("Min", self.add("Max", value, low), high)

    def columns(self, value: str, start: int, stop: int) -> str:
        return self.add("Slice", value, [start], [stop], [1])

    def one_hot(self, value: str, columns: Array, options: Array) -> str:
        """Whether each of these columns holds its option, as float64."""
        repeated = self.add("Gather", value, columns, axis=1)
        return self.cast(self.add("Equal", repeated, options.astype(float)), float)

    def splice(self, model: Any, inputs: list[str]) -> str:
        """All the nodes of another model, which has one output."""
        # The inliner skips a function whose versions of the operators are not the model's, and
        # jax2onnx gives a function's own domain two different versions.
        for function in model.functions:
            del function.opset_import[:]
            function.opset_import.extend(model.opset_import)
        flat = require("onnx.inliner", "onnx").inline_local_functions(model)
        inner = self.onnx.compose.add_prefix(flat, "network/").graph
        for port, value in zip(inner.input, inputs, strict=True):
            self.add("Identity", value, name=port.name)
        self.nodes += inner.node
        self.constants += inner.initializer
        return str(inner.output[0].name)

    def port(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> object:
        return self.onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *shape])

    def _type(self, dtype: DTypeLike) -> object:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def export_onnx(policy: Policy, path: Path, masked: bool) -> None:
    """The input is a batch in the space's shape and dtype; a Dict or Tuple comes flattened."""
    graph, network, spaces = _Graph(), policy.network, policy.spaces
    if masked and not network.groups:
        raise InputError(f"action masks need discrete actions, not {spaces.action}")
    check_replaceable(path, "an ONNX file", _is_ours)
    (port, flat), history = _features(graph, policy), network.history
    inputs = [port, *[graph.port(MASKS, bool, (sum(network.groups),))] * masked]
    rows = _rows(graph, history, flat) if history.length else flat
    choices = _choices(graph, policy, _outputs(graph, policy, rows), masked)
    actions = spaces.action_map
    value = graph.add("Add", graph.add("Mul", choices, actions.scale), actions.centre)
    value, outputs = graph.clip(value, actions.low, actions.high), []
    for at, part, span in spaces.action_parts:
        numbers = graph.columns(value, span.start, span.stop)
        if part.dtype.kind != "f":
            numbers = graph.add("Round", numbers)
        graph.cast(graph.add("Reshape", numbers, [-1, *part.shape]), part.dtype, name=_name(at))
        outputs.append(graph.port(_name(at), part.dtype, part.shape))
    if history.length:
        inputs += graph.port(STATE, float, (history.size,)), graph.port(START, bool, ())
        outputs.append(graph.port(_state(graph, history, rows, choices), float, (history.size,)))

    helper = graph.onnx.helper
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
    helper.set_model_props(model, {LAYOUT_KEY: json.dumps(_layout(policy, masked))})
    _try_out(model, policy)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model.SerializeToString())


def _try_out(model: Any, policy: Policy) -> None:
    """Refuse a graph that does not run. Only one with a converted network can be such."""
    if isinstance(policy.network.model, MLP | CNN):
        return
    onnx, runtime = require("onnx", "onnx"), require("onnxruntime", "jax2onnx")
    inputs = {}
    for port in model.graph.input:
        tensor = port.type.tensor_type
        shape = [axis.dim_value or 2 for axis in tensor.shape.dim]
        inputs[port.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    try:
        runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    except Exception as error:
        cause = describe(error, briefly=True)
        raise InputError(f"the exported graph does not run, so it was not kept: {cause}") from error


def _name(path: tuple[object, ...]) -> str:
    return ".".join(["action", *(str(it).replace(".", "..") for it in path)])


def _layout(policy: Policy, masked: bool) -> dict[str, object]:
    """Which numbers of the inputs, and which output, stand for each part of the spaces."""
    spaces, parts = policy.spaces, Features.of(policy.spaces.observation, pictures=False).parts
    seen = [
        {"path": at, "columns": part.span, "shape": leaf.shape, "dtype": leaf.dtype.name}
        | {"one_hot": isinstance(leaf, Discrete | MultiDiscrete)}
        for (at, leaf), part in zip(leaves(spaces.observation), parts, strict=True)
    ]
    flattened = isinstance(spaces.observation, Dict | Tuple)
    inputs: dict[str, object] = {"observation": {"flattened": flattened, "parts": seen}}
    if masked:
        inputs[MASKS] = {"groups": policy.network.groups}
    outputs = {
        _name(at): {"path": at, "shape": part.shape, "dtype": part.dtype.name}
        for at, part, _ in spaces.action_parts
    }
    return {"inputs": inputs, "outputs": outputs, "wrappers": policy.wrappers}


def _rows(graph: _Graph, history: History, flat: str) -> str:
    """As `History.rows`."""
    change = graph.add("Sub", flat, graph.columns(STATE, 0, history.features))
    past = graph.add("Concat", change, graph.columns(STATE, history.features, history.size), axis=1)
    past = graph.add("Where", graph.add("Unsqueeze", START, [1]), 0.0, _finite(graph, past))
    return graph.add("Concat", flat, past, axis=1)


def _state(graph: _Graph, history: History, rows: str, choices: str) -> str:
    """As `History.state`."""
    (columns, values), parts = history.options, [graph.columns(rows, 0, history.features)]
    if draws := len(history.low):
        parts.append(graph.clip(graph.columns(choices, 0, draws), history.low, history.high))
    if history.groups:
        parts.append(graph.one_hot(choices, columns, values))
    older = graph.columns(rows, history.features, history.width - history.size // history.length)
    return graph.add("Concat", *parts, older, axis=1, name=NEXT_STATE)


def _finite(graph: _Graph, value: str) -> str:
    """With zero for NaN and infinity, or one bad reading would stay in the history for good."""
    return graph.add("Where", graph.add("Less", graph.add("Abs", value), np.inf), value, 0.0)


def _outputs(graph: _Graph, policy: Policy, rows: str) -> str:
    """The model's."""
    model, parts = policy.network.model, policy.network.features.parts
    weights = model.unflatten(policy.parameters)
    columns = [_normalised(graph, policy, it, graph.columns(rows, *it.span)) for it in parts]
    if not isinstance(model, MLP | CNN):
        pairs = zip(columns, parts, strict=True)
        shaped = [graph.add("Reshape", value, [-1, *part.shape]) for value, part in pairs]
        return graph.splice(cast("OwnNetwork", model).converted(weights, OPSET), shaped)
    layers = iter(weights)
    for at, part in enumerate(parts):
        if isinstance(model, CNN) and part.frame:
            value = graph.add("Reshape", columns[at], [-1, *part.frame])
            value = graph.add("Transpose", value, perm=[0, 1, 4, 2, 3])
            value = graph.add("Reshape", value, [-1, part.channels, *part.frame[1:3]])
            for convolution in model.towers[at]:
                value = _convolved(graph, convolution, next(layers), value)
            columns[at] = graph.add("Flatten", graph.add("Transpose", value, perm=[0, 2, 3, 1]))
    value = graph.add("Concat", *columns, axis=1)
    for depth, layer in enumerate(layers):
        if depth:
            value = graph.add(model.activation.capitalize(), value)
        value = graph.add("Gemm", value, layer.weights, layer.bias)
    return value


def _normalised(graph: _Graph, policy: Policy, part: Part, value: str) -> str:
    (mean, scale, clip), parts = policy.normaliser, policy.network.features.parts
    entries = sorted(parts, key=lambda it: it.top > 0)  # in the normaliser's order
    start = sum(it.channels if it.top else it.size for it in entries[: entries.index(part)])
    if part.top and part.frame:
        own = start + np.arange(part.channels).reshape(part.frame[0], 1, 1, -1)
        at, top, clip = np.broadcast_to(own, part.frame).ravel(), part.top, np.array(CLIP)
    else:
        at, top = start + np.arange(part.size), 1.0
    scaled = graph.add("Div", graph.add("Sub", value, top * mean[at]), top * scale[at])
    return graph.cast(graph.clip(scaled, -clip, clip), np.float32)


def _convolved(graph: _Graph, convolution: Convolution, layer: Layer, value: str) -> str:
    strides, pads = [convolution.stride] * 2, [0, 0, *convolution.padding]
    kernel = convolution.kernel(layer)
    sums = graph.add("Conv", value, kernel, layer.bias, strides=strides, pads=pads)
    return graph.add("Relu", sums)


def _choices(graph: _Graph, policy: Policy, outputs: str, masked: bool) -> str:
    """The likeliest, as float64."""
    network, columns = policy.network, []
    if network.draws:
        mean = graph.columns(outputs, 0, network.draws)
        columns.append(graph.add("Tanh", mean) if network.squash else mean)
    for span in network.spans:
        logits = graph.columns(outputs, span.start, span.stop)
        if masked:
            legal = graph.columns(MASKS, span.start - network.draws, span.stop - network.draws)
            logits = graph.add("Where", legal, logits, np.float32(-np.inf))
        columns.append(graph.add("ArgMax", logits, axis=1))
    return graph.add("Concat", *(graph.cast(it, float) for it in columns), axis=1)


def _is_ours(path: Path) -> bool:
    """A model starts with its IR version and its producer."""
    model = require("onnx", "onnx").ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER)
    with path.open("rb") as file:
        return bool(file.read(model.ByteSize()) == model.SerializeToString())


def _features(graph: _Graph, policy: Policy) -> tuple[object, str]:
    """The graph's input, and its rows of float64 features."""
    space: Leaf = policy.spaces.observation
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
        rows = graph.one_hot(rows, np.repeat(np.arange(len(counts)), counts), values)
    return port, rows
