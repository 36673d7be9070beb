"""A policy as an ONNX graph, from raw observation to bounded action."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from numpy.typing import ArrayLike, DTypeLike

from fednpg.arrays import Array
from fednpg.errors import InputError, describe, require
from fednpg.models.mlp import MLP, Layer
from fednpg.policy.cnn import CNN, Convolution
from fednpg.policy.features import CLIP, Features, Part
from fednpg.policy.history import History
from fednpg.policy.saved import Policy
from fednpg.policy.spaces import MASK, Leaf, Spaces, categories, leaves, part_at
from fednpg.storage.files import check_replaceable, write_atomically

if TYPE_CHECKING:  # it loads JAX
    from fednpg.policy.own_network import OwnNetwork

OPSET = 17
IR_VERSION = 8
PRODUCER = "fednpg"
LAYOUT_KEY = "fednpg.layout"  # in the model's metadata

# These are the names of the graph's inputs and outputs, beside those of the action.
OBSERVATION = "observation"
MASKS = "action_masks"
STATE = "state"
START = "episode_start"
NEXT_STATE = "next_state"


class _Graph:
    """A graph to which nodes are added in order. A value is known by its node's name."""

    def __init__(self) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[object] = []
        self.constants: list[object] = []

    def add(self, operation: str, *inputs: ArrayLike, name: str = "", **attributes: object) -> str:
        """Add an operation, whose inputs are earlier nodes' names or constants."""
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
        """Compute whether each of these columns holds its option, as float64."""
        repeated = self.add("Gather", value, columns, axis=1)
        return self.cast(self.add("Equal", repeated, options.astype(float)), float)

    def splice(self, model: Any, inputs: list[str]) -> str:
        """Add all the nodes of another model, which has one output."""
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
        """Declare an input or an output, whose first axis is the batch."""
        return self.onnx.helper.make_tensor_value_info(name, self._type(dtype), ["batch", *shape])

    def _type(self, dtype: DTypeLike) -> object:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _constant(self, value: ArrayLike) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


def export_onnx(policy: Policy, path: Path, masked: bool) -> None:
    """Write a policy's deterministic actions as an ONNX model.

    The input is a batch in the space's shape and dtype, but a Dict or Tuple comes flattened. With
    `masked` the model also takes action masks, and with a history it takes and gives a state. A
    mask in the observation counts too, as it does in `Policy.predict`.
    """
    graph = _Graph()
    network = policy.network
    history = network.history
    if masked and not network.groups:
        raise InputError(f"action masks need discrete actions, not {policy.spaces.action}")
    check_replaceable(path, "an ONNX file", _is_ours)

    observation, flat = _features(graph, policy)
    rows = _rows(graph, history, flat) if history.length else flat
    choices = _choices(graph, policy, _outputs(graph, policy, rows), flat, masked)

    inputs = [observation]
    outputs = _actions(graph, policy, choices)
    if masked:
        inputs.append(graph.port(MASKS, bool, (sum(network.groups),)))
    if history.length:
        inputs.append(graph.port(STATE, float, (history.size,)))
        inputs.append(graph.port(START, bool, ()))
        next_state = _state(graph, history, rows, choices)
        outputs.append(graph.port(next_state, float, (history.size,)))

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


def _actions(graph: _Graph, policy: Policy, choices: str) -> list[object]:
    """Add the action map, and return an output for each part of the action."""
    actions = policy.spaces.action_map
    unclipped = graph.add("Add", graph.add("Mul", choices, actions.scale), actions.centre)
    clipped = graph.clip(unclipped, actions.low, actions.high)
    outputs = []
    for path, leaf, span in policy.spaces.action_parts:
        numbers = graph.columns(clipped, span.start, span.stop)
        if leaf.dtype.kind != "f":
            numbers = graph.add("Round", numbers)
        shaped = graph.add("Reshape", numbers, [-1, *leaf.shape])
        name = graph.cast(shaped, leaf.dtype, name=_output_name(path))
        outputs.append(graph.port(name, leaf.dtype, leaf.shape))
    return outputs


def _try_out(model: Any, policy: Policy) -> None:
    """Refuse a graph that does not run. Only one with a converted network can fail so."""
    if isinstance(policy.network.model, MLP | CNN):
        return
    onnx = require("onnx", "onnx")
    runtime = require("onnxruntime", "jax2onnx")
    inputs = {}
    for port in model.graph.input:
        tensor = port.type.tensor_type
        shape = [axis.dim_value or 2 for axis in tensor.shape.dim]  # the batch has no length
        inputs[port.name] = np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    try:
        runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    except Exception as error:
        cause = describe(error, briefly=True)
        raise InputError(f"the exported graph does not run, so it was not kept: {cause}") from error


def _output_name(path: tuple[object, ...]) -> str:
    """Name a part of the action. A dot within a key is doubled, since one dot parts two keys."""
    keys = [str(key).replace(".", "..") for key in path]
    return ".".join(["action", *keys])


def _layout(policy: Policy, masked: bool) -> dict[str, object]:
    """Describe which numbers of the inputs, and which output, stand for each part of the spaces."""
    space = policy.spaces.observation
    parts = Features.of(space, pictures=False).parts
    observed = [
        {
            "path": path,
            "columns": part.span,
            "shape": leaf.shape,
            "dtype": leaf.dtype.name,
            "one_hot": isinstance(leaf, Discrete | MultiDiscrete),
        }
        for (path, leaf), part in zip(leaves(space), parts, strict=True)
    ]
    flattened = isinstance(space, Dict | Tuple)
    inputs: dict[str, object] = {OBSERVATION: {"flattened": flattened, "parts": observed}}
    if masked:
        inputs[MASKS] = {"groups": policy.network.groups}
    outputs = {
        _output_name(path): {"path": path, "shape": leaf.shape, "dtype": leaf.dtype.name}
        for path, leaf, _ in policy.spaces.action_parts
    }
    return {"inputs": inputs, "outputs": outputs, "wrappers": policy.wrappers}


def _rows(graph: _Graph, history: History, flat: str) -> str:
    """Add the nodes that compute `History.rows`."""
    change = graph.add("Sub", flat, graph.columns(STATE, 0, history.features))
    past = graph.add("Concat", change, graph.columns(STATE, history.features, history.size), axis=1)
    past = graph.add("Where", graph.add("Unsqueeze", START, [1]), 0.0, _finite(graph, past))
    return graph.add("Concat", flat, past, axis=1)


def _state(graph: _Graph, history: History, rows: str, choices: str) -> str:
    """Add the nodes that compute `History.state`."""
    parts = [graph.columns(rows, 0, history.features)]
    if history.low:
        draws = graph.columns(choices, 0, len(history.low))
        parts.append(graph.clip(draws, history.low, history.high))
    if history.groups:
        parts.append(graph.one_hot(choices, *history.options))
    parts.append(graph.columns(rows, *history.kept))
    return graph.add("Concat", *parts, axis=1, name=NEXT_STATE)


def _finite(graph: _Graph, value: str) -> str:
    """Put zero for NaN and infinity, or one bad reading would stay in the history for good."""
    is_finite = graph.add("Less", graph.add("Abs", value), np.inf)
    return graph.add("Where", is_finite, value, 0.0)


def _outputs(graph: _Graph, policy: Policy, rows: str) -> str:
    """Add the normaliser and the model, and return the model's outputs."""
    model = policy.network.model
    parts = policy.network.features.parts
    weights = model.unflatten(policy.parameters)
    values = [_normalised(graph, policy, part, graph.columns(rows, *part.span)) for part in parts]
    if not isinstance(model, MLP | CNN):
        pairs = zip(values, parts, strict=True)
        shaped = [graph.add("Reshape", value, [-1, *part.shape]) for value, part in pairs]
        return graph.splice(cast("OwnNetwork", model).converted(weights, OPSET), shaped)

    layers = iter(weights)  # the towers take theirs, and leave the dense ones
    if isinstance(model, CNN):
        values = [
            _convolved(graph, part, tower, layers, value)
            for part, tower, value in zip(parts, model.towers, values, strict=True)
        ]
    value = graph.add("Concat", *values, axis=1)
    for depth, layer in enumerate(layers):
        if depth:
            value = graph.add(model.activation.capitalize(), value)
        value = graph.add("Gemm", value, layer.weights, layer.bias)
    return value


def _normalised(graph: _Graph, policy: Policy, part: Part, value: str) -> str:
    """Add the nodes that normalise one part's columns, and return them as float32."""
    normaliser = policy.normaliser
    # The normaliser has the entries of all other parts before those of the pictures.
    in_order = sorted(policy.network.features.parts, key=lambda other: other.top > 0)
    start = sum(earlier.entries for earlier in in_order[: in_order.index(part)])
    entries = start + np.arange(part.entries)
    if part.top and part.frame:  # each pixel takes its channel's entry
        by_channel = entries.reshape(part.frame.before, 1, 1, part.frame.after)
        entries = np.broadcast_to(by_channel, part.frame).ravel()
        top = part.top
        clip = np.array(CLIP)
    else:
        top = 1.0
        clip = normaliser.clip
    centred = graph.add("Sub", value, top * normaliser.mean[entries])
    scaled = graph.add("Div", centred, top * normaliser.scale[entries])
    return graph.cast(graph.clip(scaled, -clip, clip), np.float32)


def _convolved(
    graph: _Graph, part: Part, tower: list[Convolution], layers: Iterator[Layer], value: str
) -> str:
    """Add a part's convolutions, if it has any, and return their result as flat rows."""
    frame = part.frame
    if frame is None:
        return value
    # ONNX has the channels before the height and width, and our head takes them after.
    value = graph.add("Reshape", value, [-1, *frame])
    value = graph.add("Transpose", value, perm=[0, 1, 4, 2, 3])
    value = graph.add("Reshape", value, [-1, part.channels, frame.height, frame.width])
    for convolution in tower:
        layer = next(layers)
        strides = [convolution.stride, convolution.stride]
        pads = [0, 0, *convolution.padding]
        kernel = convolution.kernel(layer)
        sums = graph.add("Conv", value, kernel, layer.bias, strides=strides, pads=pads)
        value = graph.add("Relu", sums)
    return graph.add("Flatten", graph.add("Transpose", value, perm=[0, 2, 3, 1]))


def _choices(graph: _Graph, policy: Policy, outputs: str, flat: str, masked: bool) -> str:
    """Add the nodes that give the likeliest choices, as float64."""
    network = policy.network
    observed = _mask_columns(policy.spaces)
    columns = []
    if network.draws:
        mean = graph.columns(outputs, 0, network.draws)
        columns.append(graph.add("Tanh", mean) if network.squash else mean)
    for span in network.spans:
        logits = graph.columns(outputs, span.start, span.stop)
        start, stop = span.start - network.draws, span.stop - network.draws
        masks = [graph.columns(MASKS, start, stop)] if masked else []
        if observed:
            masks.append(_observed_mask(graph, flat, observed[start:stop]))
        for legal in masks:
            logits = graph.add("Where", legal, logits, np.float32(-np.inf))
        columns.append(graph.add("ArgMax", logits, axis=1))
    return graph.add("Concat", *(graph.cast(column, float) for column in columns), axis=1)


def _mask_columns(spaces: Spaces) -> list[int]:
    """Return the feature that says of each option whether it is legal, if each has one."""
    if not spaces.combines_masks:
        return []
    prefixes: list[tuple[object, ...]] = [(MASK,)]
    if isinstance(part_at((MASK,), spaces.observation), Dict):  # Its keys may have another order.
        discrete = [part for part in spaces.action_parts if not isinstance(part.leaf, Box)]
        prefixes = [(MASK, *part.path) for part in discrete]
    parts = Features.of(spaces.observation, pictures=False).parts
    columns: list[int] = []
    for prefix in prefixes:
        for (path, leaf), part in zip(leaves(spaces.observation), parts, strict=True):
            if path[: len(prefix)] != prefix:
                continue
            start, stop = part.span
            if isinstance(leaf, Discrete | MultiDiscrete):  # Each entry is one-hot, as 0 or 1.
                if (categories(leaf)[0] != 2).any():
                    return []
                columns += range(start + 1, stop, 2)
            else:
                columns += range(start, stop)
    return columns if len(columns) == sum(spaces.action_map.groups) else []


def _observed_mask(graph: _Graph, flat: str, columns: list[int]) -> str:
    """Add the nodes that read one group's mask. One that allows nothing forbids nothing."""
    mask = graph.add("Gather", flat, columns, axis=1)
    return graph.add("Equal", mask, graph.add("ReduceMax", mask, axes=[1]))


def _is_ours(path: Path) -> bool:
    """Recognise our own export: a model starts with its IR version and its producer."""
    model = require("onnx", "onnx").ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER)
    with path.open("rb") as file:
        return bool(file.read(model.ByteSize()) == model.SerializeToString())


def _features(graph: _Graph, policy: Policy) -> tuple[object, str]:
    """Return the graph's input for observations, and their rows of float64 features."""
    space: Leaf = policy.spaces.observation
    if isinstance(space, Dict | Tuple):
        return graph.port(OBSERVATION, float, (policy.spaces.features,)), OBSERVATION
    port = graph.port(OBSERVATION, space.dtype, space.shape)
    rows = graph.add("Flatten", graph.cast(OBSERVATION, float), axis=1)
    if isinstance(space, Discrete | MultiDiscrete):
        counts, start = categories(space)
        columns = np.repeat(np.arange(len(counts)), counts)
        values = [first + np.arange(count) for count, first in zip(counts, start, strict=True)]
        rows = graph.one_hot(rows, columns, np.concatenate(values))
    return port, rows
