"""The rules that a user's algorithm must keep, as checks on what its methods give.

They run in the trial before a run, and in `check_algorithm`. The run itself does without them.
"""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import cloudpickle
import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout
from fednpg.algorithms.base import AnyAlgorithm, Ask, Pooled, Proposal, Sent, SharedState
from fednpg.arrays import Array
from fednpg.errors import FedNPGError

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

MAX_METRICS = 64


class Broken(FedNPGError):
    """The user's algorithm raised an error, or broke the contract."""


class Checked:
    """A stand-in for the user's algorithm, which raises `Broken` if a result breaks a rule.

    Each method calls the user's, and gives back the result unchanged.
    """

    def __init__(self, inner: AnyAlgorithm, declared: AnyAlgorithm) -> None:
        """`inner` is the user's. Its results are held to the states and layouts of `declared`."""
        self._inner = inner
        self._declared = declared

    def uplink(self, iteration: int) -> Layout[object]:
        return self._layout("uplink", self._inner.uplink(iteration))

    def downlink(self, iteration: int) -> Layout[object]:
        return self._layout("downlink", self._inner.downlink(iteration))

    def largest_uplink(self) -> Layout[object]:
        return self._layout("largest_uplink", self._inner.largest_uplink())

    def direction(self, shared: SharedState, broadcast: object) -> tuple[object, object]:
        result = self._inner.direction(shared, broadcast)
        direction, carried = self._pair("direction", "(direction, carried)", result)
        self._check_shapes("direction's first result", direction, shared.parameters)
        self._check_shapes("the carried state", carried, self._declared.carried)
        return direction, carried

    def contribute(
        self, state: object, shared: SharedState, problem: "Surrogate", agent: int
    ) -> tuple[object, object]:
        result = self._inner.contribute(state, shared, problem, agent)
        state, term = self._pair("contribute", "(state, term)", result)
        example = _zeros(self._declared.uplink(shared.iteration))
        self._check_shapes("contribute's term", term, example, declared_in="uplink")
        return self.state("agent_state", state), term

    def answer(
        self, state: object, shared: SharedState, problem: "Surrogate", question: Array
    ) -> Array:
        answer = self._inner.answer(state, shared, problem, question)
        self._check_shapes("answer's result", answer, shared.parameters)
        return answer

    def settle(self, state: object, sent: Sent[object], broadcast: object) -> object:
        return self.state("agent_state", self._inner.settle(state, sent, broadcast))

    def restarted(self, state: object) -> object:
        return self.state("agent_state", self._inner.restarted(state))

    def combine(
        self, state: object, shared: SharedState, terms: Pooled[object], ask: Ask
    ) -> tuple[object, Proposal[object]]:
        def checked_ask(vector: Array, fisher: bool = False) -> Pooled[Array]:
            if not (fisher or self._inner.answers):
                raise self._broken("combine calls ask, so give the class a method answer")
            self._check_shapes("what combine asks", vector, shared.parameters)
            return ask(vector, fisher)

        result = self._inner.combine(state, shared, terms, checked_ask)
        state, proposal = self._pair("combine", "(state, Proposal)", result)
        if not isinstance(proposal, Proposal):
            raise self._broken("combine must give (state, fednpg.Proposal(broadcast))")
        example = _zeros(self._declared.downlink(shared.iteration))
        self._check_shapes(
            "combine's broadcast", proposal.broadcast, example, declared_in="downlink"
        )
        self._check_numbers(proposal)
        return self.state("server_state", state), proposal

    def measured(self, state: object, excess: float) -> object:
        return self.state("server_state", self._inner.measured(state, excess))

    def state(self, name: str, state: object) -> object:
        """Give back a state if it can be saved, and has the structure of the attribute `name`."""
        first = getattr(self._declared, name)
        self._check_leaves(name, state)
        if structure(state) != structure(first):
            raise self._broken(
                f"{name} starts as {_sketch(first)} and became {_sketch(state)}, which cannot be "
                f"restored; each method that is given the state must return it, and self.{name} "
                "must start with the same structure"
            )
        return state

    def _layout(self, method: str, result: object) -> Layout[object]:
        if not isinstance(result, Layout):
            raise self._broken(f"{method} must give fednpg.like(an example of the message)")
        return result

    def _pair(self, method: str, wanted: str, result: object) -> tuple[object, object]:
        if type(result) is not tuple or len(result) != 2:
            raise self._broken(f"{method} must give a pair {wanted}, not {_sketch(result)}")
        return result

    def _check_numbers(self, proposal: Proposal[object]) -> None:
        try:
            numbers = list(proposal.metrics.values())
            if proposal.curvature is not None:
                numbers.append(proposal.curvature)
            for number in numbers:
                float(number)
        except (TypeError, ValueError, AttributeError):
            raise self._broken(
                "a Proposal's curvature and metrics must be single numbers"
            ) from None
        if len(proposal.metrics) > MAX_METRICS:
            raise self._broken(f"a Proposal may have at most {MAX_METRICS} metrics")

    def _check_shapes(
        self, what: str, tree: object, example: object, declared_in: str = ""
    ) -> None:
        """Refuse a tree unless it has the structure and the shapes of `example`."""
        self._check_leaves(what, tree)
        if _shapes(tree) == _shapes(example) and structure(tree) == structure(example):
            return
        fault = f"{what} is {_sketch(tree)}, and must be {_sketch(example)}"
        if declared_in:
            fault += f"; change it, or declare it in {declared_in}"
        raise self._broken(fault)

    def _check_leaves(self, what: str, tree: object) -> None:
        """Refuse a tree that holds anything but arrays and numbers."""
        for index, leaf in enumerate(trees.leaves(tree)):
            if not _is_numeric(leaf):
                kind = getattr(leaf, "dtype", type(leaf).__name__)
                path = "/".join(trees.paths(tree)[index])
                raise self._broken(
                    f"{what} holds a {kind} at {path!r}, which cannot "
                    "be saved or sent; use only arrays and numbers, in tuples, lists and dicts"
                )

    def _broken(self, fault: str) -> Broken:
        return Broken(f"{self._declared.learning.algo}: {fault}")


def pickled_attributes(algorithm: AnyAlgorithm) -> dict[str, bytes]:
    """Pickle each attribute of an instance and its class that could hold a state."""
    kind = type(algorithm)
    pickles = {}
    for name, value in {**vars(kind), **vars(algorithm)}.items():
        is_cache = isinstance(getattr(kind, name, None), cached_property)
        if is_cache or callable(value) or name.startswith("__") or name == "network":
            continue
        with suppress(Exception):
            pickles[name] = cloudpickle.dumps(value)
    return pickles


def structure(tree: object) -> object:
    """Give a value that is equal for trees that differ only in their leaves."""
    _, nesting = trees.flattened(tree)
    return nesting


def _shapes(tree: object) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in trees.leaves(tree)]


def _is_numeric(leaf: object) -> bool:
    """Say whether a leaf holds truth values, integers or floats."""
    if isinstance(leaf, int | float):
        leaf = np.asarray(leaf)
    dtype = getattr(leaf, "dtype", None)
    return getattr(dtype, "kind", "O") in "biuf"  # The dtype of a JAX key has no kind.


def _zeros(layout: Layout[object]) -> object:
    """Build a message of zeros, which takes no memory."""
    zero = np.float32(0)
    return layout.build(*(np.broadcast_to(zero, slot.shape) for slot in layout.slots))


class _Unquoted(str):
    __repr__ = str.__str__


def _sketch(tree: object) -> str:
    """Describe a tree for an error message, by its structure and the shape of each leaf."""
    leaves, nesting = trees.flattened(tree)
    shapes = [f"array{leaf.shape}" if getattr(leaf, "ndim", 0) else "a number" for leaf in leaves]
    return f"{nesting.unflatten([_Unquoted(shape) for shape in shapes])!r:.150}"
