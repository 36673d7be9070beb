"""A trained policy. It lives in one file, and with one of our networks it acts in NumPy alone."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fednpg import trees
from fednpg.arrays import Array
from fednpg.config import NETWORKS, Learning
from fednpg.errors import InputError
from fednpg.importing import class_name, named
from fednpg.policy import earlier
from fednpg.policy.action_normaliser import ActionNormaliser
from fednpg.policy.features import Normaliser
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import Sample, Spaces
from fednpg.storage.files import as_path, check_replaceable
from fednpg.storage.tensors import kind_of, load_tree, save_tree

POLICY_FILE = "policy.safetensors"
_BARE_CALLS = 5  # so many calls in a row with no state and no episode_start are a mistake

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A network with its weights, normaliser and spaces: all that it takes to act."""

    spaces: Spaces
    network: PolicyNetwork
    parameters: Array
    normaliser: Normaliser
    samples: float  # how many observations the normaliser stands for
    iterations: int = 0  # that its run had done
    wrappers: tuple[str, ...] | None = None  # that its environment had; None if that is unknown
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    # The units in which its run learned, so that another can go on in them. Acting needs none.
    action_normaliser: ActionNormaliser | None = None

    def __repr__(self) -> str:
        return f"Policy({self.network.size:,} parameters, {self.spaces})"

    def predict(
        self,
        observation: Sample,
        state: object = None,
        episode_start: object = None,
        deterministic: bool = True,
        action_masks: object = None,
    ) -> tuple[Sample, Array | None]:
        """Return the action for one observation, or those for a batch, as in Stable-Baselines3.

        A policy with a history also gives a state, which the next call needs. With no `state`, or
        where `episode_start` is true, an episode begins. Other policies ignore both.

        `action_masks` is what the environment's method of that name gives, or a row of that for
        each observation. A policy that was trained with masks needs it, unless the observation
        has the entry `action_mask`. With both, an action is legal only if both allow it.
        """
        if self.spaces.masked and action_masks is None and not self.spaces.observes_masks:
            raise InputError(
                "the policy was trained with action masks, and never learned to avoid an illegal "
                "action; give predict() action_masks=, all true if every action is legal"
            )
        try:
            flat = self.spaces.flatten(observation)
            is_batch = self.spaces.is_batch(observation)
        except (ValueError, TypeError, LookupError) as error:
            raise self.spaces.misfit("predict() got", observation, error) from None
        if not np.isfinite(flat).all():
            raise InputError("the observation holds NaN or infinity")

        history = self.network.history
        action_masks = self.spaces.masks_for(observation, action_masks, len(flat))
        rows = self._rows(flat, state, episode_start) if history.length else flat
        choices = self._choose(rows, deterministic, action_masks)
        numbers = self.spaces.action_map(choices)
        action = self.spaces.as_action(numbers if is_batch else numbers[0])
        return action, history.state(rows, choices)

    def overridden(self, state: Array | None, action: Sample) -> Array | None:
        """Return the state from `predict`, with the action that was applied in place of its own.

        A policy with a history was trained on what was really done, so tell it of each override.
        """
        if state is None:
            return None
        numbers = self.spaces.numbers_of(action, "the applied action is")
        return self.network.history.with_choices(state, self.spaces.action_map.inverse(numbers))

    def code_of(self, own: "Policy") -> Array:
        """Return the code that makes an agent's own policy of this common one."""
        actions = self.action_normaliser or ActionNormaliser.identity(0)
        common = actions.unfolded(self.network, self.parameters)
        return np.asarray(actions.unfolded(self.network, own.parameters) - common)

    def with_code(self, code: Array) -> "Policy":
        """Return an agent's own policy, which is this common one with the agent's code."""
        actions = self.action_normaliser or ActionNormaliser.identity(0)
        own = actions.unfolded(self.network, self.parameters) + code
        return replace(self, parameters=actions.folded(self.network, own))

    def _choose(self, rows: Array, deterministic: bool, action_masks: object) -> Array:
        network = self.network
        count = len(rows)
        inputs = network.features.normalised(network.features.packed(rows), self.normaliser)
        if deterministic:
            noise = np.zeros((count, network.width), np.float32)
        else:
            noise = network.noise(self.parameters, count, self.random)
        if action_masks is not None:
            network.forbid(noise, self.spaces.legal(action_masks, count))
        return network.mode(network.outputs(self.parameters, inputs) + noise)

    def _rows(self, flat: Array, state: object, episode_start: object) -> Array:
        """Join flattened observations to the history that `predict` was given."""
        history = self.network.history
        count = len(flat)
        start = np.asarray(False if episode_start is None else episode_start).ravel()
        if start.size not in (1, count) or start.dtype.kind not in "biuf":
            raise InputError(f"episode_start must be {count} truth values, or one for all")

        # With no state an episode begins, unless the caller says that it goes on. A single call
        # that says neither may be an episode's first, so only a run of them shows the mistake.
        is_bare = state is None and episode_start is None
        attributes = vars(self)  # the class is frozen
        attributes["_bare"] = attributes.get("_bare", 0) + 1 if is_bare else 0
        said_to_go_on = episode_start is not None and not start.all()
        if attributes["_bare"] >= _BARE_CALLS or (state is None and said_to_go_on):
            raise InputError(
                "the policy has a history, but predict() got no state within an episode; write "
                "action, state = policy.predict(observation, state, episode_start), and to begin "
                "an episode give episode_start=True"
            )

        past = None if state is None else np.asarray(state)
        shape = (count, history.size)
        if past is not None and not (past.shape == shape and np.isfinite(past).all()):
            raise InputError(f"state must be None, or the array of shape {shape} from predict()")
        return history.rows(flat, past, start != 0)

    def save(self, path: str | Path) -> None:
        """Write the policy to a file. It may replace an earlier policy, but no other file."""
        check_replaceable(as_path(path), "a policy", lambda file: kind_of(file) == "policy")
        self.write(as_path(path))

    def write(self, path: Path) -> None:
        """Write the policy to a path that the caller owns, whatever is there."""
        arrays = {
            "parameters": self.parameters,
            "normaliser": self.normaliser._asdict(),
            "samples": float(self.samples),
        }
        if self.action_normaliser and not self.action_normaliser.is_identity:
            arrays["action_normaliser"] = self.action_normaliser._asdict()
        details = {
            "spaces": self.spaces.describe(),
            "architecture": self.network.architecture,
            "weights": _outline(self.network),
            "iterations": self.iterations,
            "wrappers": self.wrappers,
        }
        save_tree(path, "policy", arrays, details)


@dataclass(frozen=True, eq=False)
class StoredPolicy:
    """What a policy file holds. Reading it needs no network's class."""

    file: Path
    spaces: Spaces
    architecture: Learning
    outline: str | None  # of the weights' tree
    parameters: Array
    normaliser: Normaliser
    samples: float
    iterations: int
    wrappers: tuple[str, ...] | None
    action_normaliser: ActionNormaliser | None

    @classmethod
    def read(cls, path: str | Path) -> "StoredPolicy":
        """Read a policy file, or the latest policy of a run folder."""
        path = as_path(path)
        file = path / POLICY_FILE if path.is_dir() else path
        arrays, details = load_tree(file, "policy")
        try:
            wrappers = details.get("wrappers")
            actions = arrays.get("action_normaliser")
            return cls(
                file=file,
                spaces=Spaces.from_description(details["spaces"]),
                architecture=Learning(**details["architecture"]),
                outline=details.get("weights"),
                parameters=arrays["parameters"],
                normaliser=Normaliser(**arrays["normaliser"]),
                samples=float(arrays["samples"]),
                iterations=int(details["iterations"]),
                wrappers=None if wrappers is None else tuple(map(str, wrappers)),
                action_normaliser=ActionNormaliser(**actions) if actions else None,
            )
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(file) from error

    @property
    def needs_class(self) -> bool:
        """Whether the network is the user's, so that the policy cannot act without its class."""
        return self.architecture.network not in (None, *NETWORKS)

    @property
    def digest(self) -> str:
        """A short hash of the weights, whichever file and release they came from."""
        arrays = (self.parameters, *self.normaliser)
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:8]

    def policy(self, own: str | type | None) -> Policy:
        """Build the policy. `own` is the user's network, which counts only if it needs one."""
        architecture = self.architecture
        stored = str(architecture.network)
        if self.needs_class:
            if own is None or own in NETWORKS:
                raise InputError(
                    f"{self.file} has the network {stored!r:.200}, and no file makes fednpg import "
                    "one; if you trust it, name it with --network, or as network= in Python"
                )
            architecture = architecture.model_copy(update={"network": named(own, "network")})
        network = PolicyNetwork.build(self.spaces, architecture)
        if self.needs_class and self.outline != _outline(network):
            raise InputError(
                f"{architecture.network} has other weights than {stored!r:.200} had, "
                f"with which {self.file} was trained"
            )
        if class_name(str(architecture.network)) != class_name(stored):
            log.warning(
                "%s was trained with %.200r, not %s", self.file, stored, architecture.network
            )
        if not self._fits(network):
            raise _damaged(self.file)
        return Policy(
            spaces=self.spaces,
            network=network,
            parameters=self.parameters,
            normaliser=self.normaliser,
            samples=self.samples,
            iterations=self.iterations,
            wrappers=self.wrappers,
            action_normaliser=self.action_normaliser,
        )

    def _fits(self, network: PolicyNetwork) -> bool:
        """Tell whether the arrays have the shapes that this network needs."""
        normaliser = self.normaliser
        return (
            self.parameters.shape == (network.size,)
            and normaliser.mean.shape == normaliser.scale.shape == (network.features.width,)
            and normaliser.clip.shape == ()
            and all(part.shape == (network.draws,) for part in self.action_normaliser or ())
        )


def load(
    path: str | Path,
    network: str | type | None = None,
    agent: int | None = None,
    iteration: int | None = None,
) -> Policy:
    """Load a policy file, or a policy from the folder of a run or a site.

    Args:
        path: The file or the folder.
        network: The class that it was trained with, or its module:Class, if that is your own.
        agent: In a run with `personal`, the one whose own policy it is. Unset: the common policy.
        iteration: The iteration after which the run had this policy. Unset: the latest.
    """
    if iteration is not None:
        path = earlier.kept_file(as_path(path), iteration)
    if agent is not None and not personal_file(path, agent).exists():
        raise _no_such_agent(path, agent)
    stored = StoredPolicy.read(path if agent is None else personal_file(path, agent))
    kind = stored.architecture.network or "mlp"
    if not stored.needs_class and network not in (None, kind):
        raise InputError(f"{stored.file} has our network {kind}, so leave the network out")
    return stored.policy(network)


def personal_file(path: str | Path, agent: int | str) -> Path:
    """Return where a run keeps an agent's own counterpart of a policy file or a run's policy."""
    path = as_path(path)
    common = path / POLICY_FILE if path.is_dir() else path
    if common.parent.name == earlier.FOLDER:
        return common.parents[1] / "private" / f"earlier-{common.stem}-{agent}{common.suffix}"
    return common.parent / "private" / f"{common.stem}-{agent}{common.suffix}"


def owner_of(path: str | Path) -> tuple[str | Path, int | None]:
    """Return the common file and the agent for a path that `personal_file` gave.

    Any other path is no agent's, and comes back as it is, with None.
    """
    file = as_path(path).absolute()
    stem, _, agent = file.stem.rpartition("-")
    if file.parent.name == "private":
        common = file.parent.with_name(stem + file.suffix)
        if agent.isdecimal() and common.exists():
            return common, int(agent)
    return path, None


def _no_such_agent(path: str | Path, agent: int) -> InputError:
    pattern = personal_file(path, "*")
    count = len(list(pattern.parent.glob(pattern.name)))
    if count:
        return InputError(
            f"{path} has the policies of agents 0 to {count - 1}, and none of agent {agent!r}"
        )
    return InputError(
        f"{path} has no policy of agent {agent!r}: only a run with --personal keeps "
        "those, in private/. Leave the agent out for the common policy, or for a site's folder"
    )


def _outline(network: PolicyNetwork) -> str:
    """Return a hash that tells apart networks whose weights differ in their names or shapes."""
    template = network.model.template
    shapes = [leaf.shape for leaf in trees.leaves(template)]
    return hashlib.sha256(repr([trees.paths(template), shapes]).encode()).hexdigest()[:16]


def _damaged(file: Path) -> InputError:
    return InputError(f"{file} is damaged: its header does not fit its arrays")
