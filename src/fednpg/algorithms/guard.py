"""The user's algorithm, held to the contract at every call.

Each state comes back as it would from a checkpoint: a tree of NumPy arrays, with the first state's
structure. So a resumed run computes with the same types as one that was left alone.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, cast

import cloudpickle
import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout
from fednpg.algorithms.base import AnyAlgorithm, Ask, Pooled, Proposal, Sent, SharedState
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import FedNPGError, InputError, describe
from fednpg.importing import Named
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

T = TypeVar("T")

MAX_METRICS = 64
STATES = ("agent_state", "server_state", "carried")


class Broken(FedNPGError):
    """The user's algorithm raised an error, or broke the contract."""


class Guarded(AnyAlgorithm):
    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        assert isinstance(learning.algo, Named)
        self.learning, self.network, self._name = learning, network, learning.algo
        self._passing: BaseException | None = None  # one of ours, on its way through `combine`
        self.inner: AnyAlgorithm = self._tried("__init__", learning.algo.kind, learning, network)
        if "options" not in vars(self.inner):
            raise InputError(f"{self._name}.__init__ must call super().__init__(learning, network)")
        try:
            for name in STATES:
                first = getattr(self.inner, name)
                setattr(self, name, self._stored(name, first, first))
        except Broken as error:
            raise InputError(str(error)) from None

    def uplink(self, iteration: int) -> Layout[object]:
        return self._layout("uplink", iteration)

    def downlink(self, iteration: int) -> Layout[object]:
        return self._layout("downlink", iteration)

    def largest_uplink(self) -> Layout[object]:
        return self._layout("largest_uplink")

    def direction(self, shared: SharedState, broadcast: object) -> tuple[Array, object]:
        direction, carried = self._pair(
            "direction", "(direction, carried)", self._copy(shared), _copied(broadcast)
        )
        direction = self._shaped("direction's first result", shared.parameters, direction)
        if not np.isfinite(direction := direction.astype(np.float32)).all():
            raise InputError("the direction is not finite")
        # Its bytes are compared and sent, so it keeps its first types too.
        pairs = zip(
            trees.leaves(self._shaped("the carried state", self.carried, carried)),
            trees.leaves(self.carried),
            strict=True,
        )
        arrays = (np.asarray(new, np.asarray(old).dtype) for new, old in pairs)
        return direction, trees.rebuilt(self.carried, arrays)

    def contribute(
        self, state: object, shared: SharedState, problem: "Surrogate", agent: int
    ) -> tuple[object, object]:
        state, term = self._pair(
            "contribute", "(state, term)", _copied(state), self._copy(shared), problem, agent
        )
        term = self._shaped("contribute's term", _blank(self.uplink(shared.iteration)), term)
        return self._stored("agent_state", self.agent_state, state), term

    def answer(
        self, state: object, shared: SharedState, problem: "Surrogate", question: Array
    ) -> Array:
        answer = self._call("answer", _copied(state), self._copy(shared), problem, question.copy())
        return self._shaped("answer's result", shared.parameters, answer)

    @property
    def answers(self) -> bool:
        return self.inner.answers

    def settle(self, state: object, sent: Sent[object], broadcast: object) -> object:
        state = self._call("settle", _copied(state), sent, _copied(broadcast))
        return self._stored("agent_state", self.agent_state, state)

    def restarted(self, state: object) -> object:
        return self._stored(
            "agent_state", self.agent_state, self._call("restarted", _copied(state))
        )

    def combine(
        self, state: object, shared: SharedState, terms: Pooled[object], ask: Ask
    ) -> tuple[object, Proposal[object]]:
        def asked(vector: Array, fisher: bool = False) -> Pooled[Array]:
            try:
                if not (fisher or self.answers):
                    raise self._broken("combine calls ask, so give the class a method answer")
                vector = self._shaped("what combine asks", shared.parameters, vector)
                return self._narrow(ask(vector, fisher))
            except Exception as error:
                self._passing = error
                raise

        state, proposal = self._pair(
            "combine",
            "(state, Proposal)",
            _copied(state),
            self._copy(shared),
            self._narrow(terms),
            asked,
        )
        if not isinstance(proposal, Proposal):
            raise self._broken("combine must give (state, fednpg.Proposal(broadcast))")
        blank = _blank(self.downlink(shared.iteration))
        broadcast = self._shaped("combine's broadcast", blank, proposal.broadcast)
        try:
            curvature = None if proposal.curvature is None else float(proposal.curvature)
            metrics = {str(key): float(it) for key, it in proposal.metrics.items()}
        except (TypeError, ValueError, AttributeError):
            raise self._broken(
                "a Proposal's curvature and metrics must be single numbers"
            ) from None
        if len(metrics) > MAX_METRICS:
            raise self._broken(f"a Proposal may have at most {MAX_METRICS} metrics")
        finite = {key: it for key, it in metrics.items() if math.isfinite(it)}
        state = self._stored("server_state", self.server_state, state)
        return state, Proposal(broadcast, curvature, finite)

    def measured(self, state: object, excess: float) -> object:
        state = self._call("measured", _copied(state), excess)
        return self._stored("server_state", self.server_state, state)

    def attributes(self) -> dict[str, bytes]:
        """A picture of all in the instance and its class that could hold a state."""
        kind, pictures = type(self.inner), {}
        for name, value in {**vars(kind), **vars(self.inner)}.items():
            cached = isinstance(getattr(kind, name, None), cached_property)
            if not (cached or callable(value) or name.startswith("__") or name == "network"):
                with suppress(Exception):
                    pictures[name] = cloudpickle.dumps(value)
        return pictures

    def _narrow(self, pooled: Pooled[T]) -> Pooled[T]:
        """JAX has no float64 by default, and optax warns of each one. Our `combine` needs it."""
        if type(self.inner).combine.__module__.startswith("fednpg."):
            return pooled
        arrays = (
            np.asarray(it, np.float32 if np.ndim(it) else float) for it in trees.leaves(pooled.mean)
        )
        return replace(pooled, mean=trees.rebuilt(pooled.mean, arrays))

    def _layout(self, method: str, *arguments: int) -> Layout[object]:
        if not isinstance(layout := self._call(method, *arguments), Layout):
            raise self._broken(f"{method} must give fednpg.like(an example of the message)")
        return layout

    def _copy(self, shared: SharedState) -> SharedState:
        """A worker's agents share the original, so what one changed in place all would see."""
        return replace(shared, parameters=shared.parameters.copy(), carried=_copied(shared.carried))

    def _pair(self, method: str, wanted: str, *arguments: object) -> tuple[object, object]:
        result = self._call(method, *arguments)
        if type(result) is not tuple or len(result) != 2:
            raise self._broken(f"{method} must give a pair {wanted}, not {_sketch(result)}")
        return result

    def _call(self, method: str, *arguments: object) -> object:
        return self._tried(method, getattr(self.inner, method), *arguments)

    def _tried(self, method: str, function: Callable[..., T], *arguments: object) -> T:
        try:
            return function(*arguments)
        except Exception as error:
            if error is self._passing:
                raise
            kind = InputError if method == "__init__" else Broken
            cause = describe(error, briefly=True)
            raise kind(f"{self._name}.{method} failed with {cause}") from error

    def _stored(self, name: str, first: object, state: object) -> object:
        arrays = self._arrays(name, state)
        if trees.flattened(state)[1] != trees.flattened(first)[1]:
            raise self._broken(
                f"{name} starts as {_sketch(first)} and became {_sketch(state)}, which cannot be "
                f"restored; each method that is given the state must return it, and self.{name} "
                "must start with the same structure"
            )
        return trees.rebuilt(first, arrays)

    def _shaped(self, what: str, like: T, tree: object) -> T:
        """`tree` in NumPy, if it has the structure and shapes of `like`."""
        arrays, (olds, structure) = self._arrays(what, tree), trees.flattened(like)
        shapes = [it.shape for it in arrays] == [np.shape(it) for it in olds]
        if not (shapes and trees.flattened(tree)[1] == structure):
            source = "uplink" if "term" in what else "downlink" if "broadcast" in what else ""
            raise self._broken(
                f"{what} is {_sketch(tree)}, and must be {_sketch(like)}"
                + f"; change it, or declare it in {source}" * bool(source)
            )
        return cast(T, structure.unflatten(arrays))

    def _arrays(self, what: str, tree: object) -> list[Array]:
        for at, leaf in enumerate(leaves := trees.leaves(tree)):
            dtype = np.asarray(leaf).dtype if isinstance(leaf, int | float) else None
            if getattr(getattr(leaf, "dtype", dtype), "kind", "O") not in "biuf":
                kind = getattr(leaf, "dtype", type(leaf).__name__)
                raise self._broken(
                    f"{what} holds a {kind} at {'/'.join(trees.paths(tree)[at])!r}, which cannot "
                    "be saved or sent; use only arrays and numbers, in tuples, lists and dicts"
                )
        return [np.array(it) for it in leaves]

    def _broken(self, fault: str) -> Broken:
        return Broken(f"{self._name}: {fault}")


def _copied(tree: object) -> object:
    return trees.rebuilt(tree, map(np.array, trees.leaves(tree)))


def _blank(layout: Layout[object]) -> object:
    zero = np.float32(0)
    return layout.build(*(np.broadcast_to(zero, it.shape) for it in layout.slots))


class _Text(str):
    __repr__ = str.__str__


def _sketch(tree: object) -> str:
    """Its structure, with a shape for each leaf."""
    leaves, structure = trees.flattened(tree)
    shapes = [f"array{it.shape}" if getattr(it, "ndim", 0) else "a number" for it in leaves]
    return f"{structure.unflatten(list(map(_Text, shapes)))!r:.150}"
