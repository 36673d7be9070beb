"""What stands between a run and the user's algorithm.

The user's code gets copies or read-only views of what others share, and an error in it is reported
with its class and method. Each state comes back as it would from a checkpoint: a tree of NumPy
arrays, with the first state's structure. So a resumed run computes with the same types as one that
was left alone.

The rules in `contract.py` are checked only while the algorithm is on trial.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from fednpg import trees
from fednpg.aggregation.layout import Layout
from fednpg.algorithms.base import AnyAlgorithm, Ask, Pooled, Proposal, Sent, SharedState
from fednpg.algorithms.contract import Broken, Checked, pickled_attributes, structure
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.errors import InputError, describe
from fednpg.importing import Named
from fednpg.policy.network import PolicyNetwork

if TYPE_CHECKING:
    from fednpg.learning.surrogate import Surrogate

T = TypeVar("T")

_STATES = ("agent_state", "server_state", "carried")


class Guarded(AnyAlgorithm):
    """The user's algorithm, as a run sees it.

    Attributes:
        inner: The instance of the user's class.
        checking: Whether each result is held to the contract.
    """

    def __init__(self, learning: Learning, network: PolicyNetwork) -> None:
        assert isinstance(learning.algo, Named)
        self.learning = learning
        self.network = network
        self.checking = False
        self._name = learning.algo
        # An error that `ask` raised is the federation's, so it passes through `combine` as it is.
        self._error_of_ask: Exception | None = None

        try:
            self.inner: AnyAlgorithm = learning.algo.kind(learning, network)
        except Exception as error:
            raise InputError(self._failure("__init__", error)) from error
        if "options" not in vars(self.inner):
            raise InputError(f"{self._name}.__init__ must call super().__init__(learning, network)")

        self._checked = Checked(self.inner, declared=self)
        for name in _STATES:
            first = getattr(self.inner, name)
            setattr(self, name, first)
            try:
                self._checked.state(name, first)
            except Broken as error:
                raise InputError(str(error)) from None
            setattr(self, name, _copied(first))

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """Hold the algorithm to the contract within a block, and raise `InputError` if it fails."""
        before = pickled_attributes(self.inner)
        was_checking = self.checking
        self.checking = True
        try:
            yield
        except Broken as error:
            raise InputError(str(error)) from error
        finally:
            self.checking = was_checking
        for name, value in pickled_attributes(self.inner).items():
            if before.get(name) != value:
                raise InputError(
                    f"{self._name} changes self.{name} as it runs, which cannot be saved; "
                    "keep that in the state that its methods are given and return"
                )

    def uplink(self, iteration: int) -> Layout[object]:
        with self._calling("uplink") as uplink:
            return cast(Layout[object], uplink(iteration))

    def downlink(self, iteration: int) -> Layout[object]:
        with self._calling("downlink") as downlink:
            return cast(Layout[object], downlink(iteration))

    def largest_uplink(self) -> Layout[object]:
        with self._calling("largest_uplink") as largest_uplink:
            return cast(Layout[object], largest_uplink())

    def direction(self, shared: SharedState, broadcast: object) -> tuple[Array, object]:
        with self._calling("direction") as direction_of:
            direction, carried = direction_of(_isolated(shared), _copied(broadcast))
            direction = np.array(direction).astype(np.float32)
            carried = _with_dtypes_of(self.carried, carried)
        if not np.isfinite(direction).all():
            raise InputError("the direction is not finite")
        return direction, carried

    # The agent half.

    def contribute(
        self, state: object, shared: SharedState, problem: "Surrogate", agent: int
    ) -> tuple[object, object]:
        # The problem's θ is the shared state's own array. `answer` gets the same problem later.
        problem.parameters = _read_only(problem.parameters)
        with self._calling("contribute") as contribute:
            state, term = contribute(_copied(state), _isolated(shared), problem, agent)
            return _stored_like(self.agent_state, state), _in_numpy(term)

    def local_step(
        self, state: object, shared: SharedState, problem: "Surrogate", agent: int
    ) -> tuple[object, Array]:
        """Call that method of a `LocalAlgorithm`, as `contribute` calls its own."""
        problem.parameters = _read_only(problem.parameters)
        try:
            inner: Any = self.inner
            state, change = inner.local_step(_copied(state), _isolated(shared), problem, agent)
            return _stored_like(self.agent_state, state), np.reshape(change, self.network.size)
        except Exception as error:
            raise Broken(self._failure("local_step", error)) from error

    def answer(
        self, state: object, shared: SharedState, problem: "Surrogate", question: Array
    ) -> Array:
        with self._calling("answer") as answer:
            return np.array(answer(_copied(state), _isolated(shared), problem, question.copy()))

    @property
    def answers(self) -> bool:
        return self.inner.answers

    def settle(self, state: object, sent: Sent[object], broadcast: object) -> object:
        with self._calling("settle") as settle:
            return _stored_like(self.agent_state, settle(_copied(state), sent, _copied(broadcast)))

    def restarted(self, state: object) -> object:
        with self._calling("restarted") as restarted:
            return _stored_like(self.agent_state, restarted(_copied(state)))

    # The server half.

    def combine(
        self, state: object, shared: SharedState, terms: Pooled[object], ask: Ask
    ) -> tuple[object, Proposal[object]]:
        def guarded_ask(vector: Array, fisher: bool = False) -> Pooled[Array]:
            question = np.array(vector)
            try:
                return self._narrowed(ask(question, fisher))
            except Exception as error:
                self._error_of_ask = error
                raise

        with self._calling("combine") as combine:
            state, proposal = combine(
                _copied(state), _isolated(shared), self._narrowed(terms), guarded_ask
            )
            return _stored_like(self.server_state, state), _plain_proposal(proposal)

    def measured(self, state: object, excess: float) -> object:
        with self._calling("measured") as measured:
            return _stored_like(self.server_state, measured(_copied(state), excess))

    @contextmanager
    def _calling(self, method: str) -> Iterator[Callable[..., Any]]:
        """Give a method of the user's, and report any error within the block as that method's."""
        try:
            yield getattr(self._checked if self.checking else self.inner, method)
        except Exception as error:
            if isinstance(error, Broken) or error is self._error_of_ask:
                raise
            raise Broken(self._failure(method, error)) from error

    def _failure(self, method: str, error: Exception) -> str:
        return f"{self._name}.{method} failed with {describe(error, briefly=True)}"

    def _narrowed(self, pooled: Pooled[T]) -> Pooled[T]:
        """Give a mean's arrays in float32: JAX has no float64 by default, and optax warns of it."""
        if type(self.inner).combine.__module__.startswith("fednpg."):
            return pooled  # A `combine` that is inherited from one of ours needs float64.
        leaves = trees.leaves(pooled.mean)
        arrays = [np.asarray(leaf, np.float32 if np.ndim(leaf) else float) for leaf in leaves]
        return replace(pooled, mean=trees.rebuilt(pooled.mean, arrays))


def _isolated(shared: SharedState) -> SharedState:
    """Protect the shared state. A worker's agents hold the original, so all would see a change."""
    return replace(
        shared,
        parameters=shared.parameters.copy(),
        carried=_copied(shared.carried),
        normaliser=_read_only(shared.normaliser),
        critic=_read_only(shared.critic),
    )


def _read_only(tree: T) -> T:
    """Give a tree with a view of each array, through which it cannot be changed."""
    leaves, nesting = trees.flattened(tree)
    views = []
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            leaf = leaf.view()
            leaf.flags.writeable = False
        views.append(leaf)
    return cast(T, nesting.unflatten(views))


def _copied(tree: object) -> object:
    """Copy a tree's arrays into NumPy. Its plain numbers stay plain."""
    return trees.rebuilt(tree, map(np.array, trees.leaves(tree)))


def _in_numpy(message: object) -> object:
    """Copy each leaf of a message, even a plain number, into a NumPy array."""
    leaves, nesting = trees.flattened(message)
    return nesting.unflatten([np.array(leaf) for leaf in leaves])


def _stored_like(first: object, state: object) -> object:
    """Copy a state into the form in which a checkpoint would restore it."""
    _require_structure(first, state)
    return trees.rebuilt(first, map(np.array, trees.leaves(state)))


def _with_dtypes_of(first: object, carried: object) -> object:
    """Copy a carried state into the dtypes of the first, since its bytes are compared and sent."""
    _require_structure(first, carried)
    pairs = zip(map(np.array, trees.leaves(carried)), trees.leaves(first), strict=True)
    return trees.rebuilt(first, [np.asarray(new, np.asarray(old).dtype) for new, old in pairs])


def _require_structure(first: object, state: object) -> None:
    """Refuse a state whose leaves would be stored under the wrong names."""
    if structure(state) != structure(first):
        raise ValueError("it gave a state whose structure is not the first one's")


def _plain_proposal(proposal: Proposal[object]) -> Proposal[object]:
    """Convert a proposal to NumPy arrays and floats, and drop the metrics that are not finite."""
    curvature = None if proposal.curvature is None else float(proposal.curvature)
    metrics = {str(key): float(value) for key, value in proposal.metrics.items()}
    finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
    return Proposal(_in_numpy(proposal.broadcast), curvature, finite)
