"""The user's algorithm, held to the contract at every call.

Each state comes back as it would from a checkpoint: a tree of NumPy arrays, with the first state's
structure. So a resumed run computes with the same types as one that was left alone.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout
from fednpg.algorithms.base import AnyAlgorithm, Ask, Pooled, Proposal, Sent, Shared
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import FedNPGError, InputError, describe
from fednpg.importing import Named
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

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

    def uplink(self, iteration: int) -> Layout[Any]:
        return self._layout("uplink", iteration)

    def downlink(self, iteration: int) -> Layout[Any]:
        return self._layout("downlink", iteration)

    def largest_uplink(self) -> Layout[Any]:
        return self._layout("largest_uplink")

    def direction(self, shared: Shared[Any], broadcast: Any) -> tuple[Array, Any]:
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
        self, state: Any, shared: Shared[Any], problem: "Surrogate", agent: int
    ) -> tuple[Any, Any]:
        state, term = self._pair(
            "contribute", "(state, term)", _copied(state), self._copy(shared), problem, agent
        )
        term = self._shaped("contribute's term", _blank(self.uplink(shared.iteration)), term)
        return self._stored("agent_state", self.agent_state, state), term

    def answer(self, state: Any, shared: Shared[Any], problem: "Surrogate", question: Array) -> Any:
        answer = self._call("answer", _copied(state), self._copy(shared), problem, question.copy())
        return self._shaped("answer's result", shared.parameters, answer)

    @property
    def answers(self) -> bool:
        return self.inner.answers

    def settle(self, state: Any, sent: Sent[Any], broadcast: Any) -> Any:
        state = self._call("settle", _copied(state), sent, _copied(broadcast))
        return self._stored("agent_state", self.agent_state, state)

    def restarted(self, state: Any) -> Any:
        return self._stored(
            "agent_state", self.agent_state, self._call("restarted", _copied(state))
        )

    def combine(
        self, state: Any, shared: Shared[Any], terms: Pooled[Any], ask: Ask
    ) -> tuple[Any, Proposal[Any]]:
        def asked(vector: Array) -> Pooled[Array]:
            try:
                if not self.answers:
                    raise self._broken("combine calls ask, so give the class a method answer")
                return self._narrow(
                    ask(self._shaped("what combine asks", shared.parameters, vector))
                )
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

    def _narrow(self, pooled: Pooled[Any]) -> Pooled[Any]:
        """JAX has no float64 by default, and optax warns of each one. Our `combine` needs it."""
        if type(self.inner).combine.__module__.startswith("fednpg."):
            return pooled
        arrays = (
            np.asarray(it, np.float32 if np.ndim(it) else float) for it in trees.leaves(pooled.mean)
        )
        return replace(pooled, mean=trees.rebuilt(pooled.mean, arrays))

    def _layout(self, method: str, *arguments: int) -> Layout[Any]:
        if not isinstance(layout := self._call(method, *arguments), Layout):
            raise self._broken(f"{method} must give fednpg.like(an example of the message)")
        return layout

    def _copy(self, shared: Shared[Any]) -> Shared[Any]:
        """A worker's agents share the original, so what one changed in place all would see."""
        return replace(shared, parameters=shared.parameters.copy(), carried=_copied(shared.carried))

    def _pair(self, method: str, wanted: str, *arguments: Any) -> tuple[Any, Any]:
        result = self._call(method, *arguments)
        if type(result) is not tuple or len(result) != 2:
            raise self._broken(f"{method} must give a pair {wanted}, not {_sketch(result)}")
        return result

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._tried(method, getattr(self.inner, method), *arguments)

    def _tried(self, method: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            if error is self._passing:
                raise
            kind = InputError if method == "__init__" else Broken
            cause = describe(error, briefly=True)
            raise kind(f"{self._name}.{method} failed with {cause}") from error

    def _stored(self, name: str, first: Any, state: Any) -> Any:
        arrays = self._arrays(name, state)
        if trees.flattened(state)[1] != trees.flattened(first)[1]:
            raise self._broken(
                f"{name} starts as {_sketch(first)} and became {_sketch(state)}, which cannot be "
                f"restored; set self.{name} to a first state of the same structure"
            )
        return trees.rebuilt(first, arrays)

    def _shaped(self, what: str, like: Any, tree: Any) -> Any:
        """`tree` in NumPy, if it has the structure and shapes of `like`."""
        arrays, (olds, structure) = self._arrays(what, tree), trees.flattened(like)
        shapes = [it.shape for it in arrays] == [np.shape(it) for it in olds]
        if not (shapes and trees.flattened(tree)[1] == structure):
            source = "uplink" if "term" in what else "downlink" if "broadcast" in what else ""
            raise self._broken(
                f"{what} is {_sketch(tree)}, and must be {_sketch(like)}"
                + f"; change it, or declare it in {source}" * bool(source)
            )
        return structure.unflatten(arrays)

    def _arrays(self, what: str, tree: Any) -> list[Array]:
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


def _copied(tree: Any) -> Any:
    return trees.rebuilt(tree, map(np.array, trees.leaves(tree)))


def _blank(layout: Layout[Any]) -> Any:
    zero = np.float32(0)
    shapes = (() if it.length is None else (it.length,) for it in layout.slots)
    return layout.build(*(np.broadcast_to(zero, it) for it in shapes))


class _Text(str):
    __repr__ = str.__str__


def _sketch(tree: Any) -> str:
    """Its structure, with a shape for each leaf."""
    leaves, structure = trees.flattened(tree)
    shapes = [f"array{it.shape}" if getattr(it, "ndim", 0) else "a number" for it in leaves]
    return f"{structure.unflatten(list(map(_Text, shapes)))!r:.150}"
