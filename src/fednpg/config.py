"""Every setting, with its limits. The flags and the reference page are made from these models."""

import hashlib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_origin

import cloudpickle
import numpy as np
import tomli_w
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from fednpg import arguments, limits
from fednpg.columns import as_entries, parsed
from fednpg.errors import InputError, unknown
from fednpg.importing import Named, is_controller, refuse_torch
from fednpg.storage.files import TomlFile, as_path
from fednpg.storage.tensors import FORMAT_VERSION, check_version

NETWORKS = ("mlp", "cnn")
BITS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32)
MAX_AGENTS = 10_000
MAX_ENVS = 65_536
MAX_STEPS = 1_000_000
MAX_EPISODE_STEPS = 10_000  # in an environment with no time limit
MIN_SITES = 3  # each of two sites could work out the other's terms from their sum
MIN_STEPS = 64  # in a site's batch, since a report on fewer would give them away
REPLY_AFTER = 5.0  # seconds, for which a site holds its term back under ε
MAX_FILE_BYTES = 1 << 20
MAX_KRONECKER_WIDTH = 1024  # an eigendecomposition's cost is cubic in a layer's width
MAX_OPTIONS = 64  # settings that one algorithm may declare
REPLAY_STATES = 256  # at which an agent takes its advantages under replay
REPLAY_ACTIONS = 4  # that it draws for each of those, in mirrored pairs
SUCCESS = "is_success"  # the entry of `info` that is always logged
NO_DEMOS = "none"  # the entry of an agent that has none
DEMOS_FORMS = (
    "demos are a file, minari:ID, a controller, or one tuple (observations, actions) of arrays "
    "with a row for each step, and a list has one of those for each agent. For a list of pairs, "
    "one for each step or each episode, give tuple(zip(*pairs))"
)
# These settings hold an environment's keyword arguments, which may be secret.
ARGUMENTS = ("env_args", "agent_env_args", "eval_env_args")
# These change how a run is carried out and watched, or how far it goes, but not its path.
INCIDENTAL = frozenset(
    {"iterations", "workers", "checkpoint_every", "timeout", "tensorboard", "engine"}
    | {"ray_address", "ray_cpus", "ray_gpus", "label", "env_python"}
)
CLASSES = ("algo", "network")  # the settings that can name a class of the user's
# A resume may be given these settings.
RESUMABLE = INCIDENTAL | {"min_agents", "secure", "own_pace", "wrapper", "fallback", *CLASSES}
RESUMABLE |= {"delta", "delta_halflife", "limit"}

# Text in these lists is never split at its commas. Their flags are repeated.
_NOT_SPLIT = ("info", "wrapper", "demos", "columns", "fallback", "limit", *ARGUMENTS)
_DERIVED = ("cnn_geometry", "local_rule", "delta_schedule")  # These fields have no flag.
_SCIENTIFIC = r"\d+(\.\d+)?[eE]\+?\d\d?"  # as in 1e6
_THOUSANDS = r",0\d|^\d,\d{3}$"  # as in 1,024
_SHORTEST_PADDED_EPISODES = 64  # steps, in a batch of whole episodes

Steps = Annotated[int, Field(ge=2, le=MAX_STEPS)]
Layers = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(max_length=8)]
Key = Annotated[str, Field(min_length=1, max_length=100)]
Model = TypeVar("Model", bound=BaseModel)


class Options(BaseModel):
    """Settings, each with a type, a default and a docstring. They are read as people type them."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: object, info: ValidationInfo) -> object:
        """Accept 1e6 for a whole number, and one value or text with commas for a list."""
        name = str(info.field_name)
        kind = cls.model_fields[name].annotation

        # Pydantic would take true for the number 1.
        parts = value if isinstance(value, list | tuple) else (value,)
        has_truth_value = any(isinstance(part, bool | np.bool_) for part in parts)
        if has_truth_value and kind not in (bool, bool | None):
            raise ValueError(f"{name} does not take true or false")

        takes_whole_numbers = kind in (int, int | None) or name == "steps"
        if takes_whole_numbers and isinstance(value, str) and re.fullmatch(_SCIENTIFIC, value):
            value = float(value)

        if get_origin(kind) in (tuple, list) and name not in _NOT_SPLIT:
            return _as_list(name, value)
        return value


def _as_list(name: str, value: object) -> object:
    if not isinstance(value, str):
        return value if hasattr(value, "__len__") else (value,)
    if re.search(_THOUSANDS, value):
        raise ValueError(
            f"{name} = {value!r:.60} could be one number or a list; "
            "write a number with no comma, or put a space after a list's commas"
        )
    return value.split(",") if value else ()


class CnnGeometry(BaseModel, frozen=True, extra="forbid"):
    """How convolutions cover a picture.

    Every new network has the defaults. One that format 2 or 3 stored may have other values, which
    travel with the settings so that each agent and site builds that network again.
    """

    # Whether zeros pad a picture, so that strided convolutions reach its last rows and columns.
    padded: bool = True
    # From this side on, a picture gets 8 × 8 windows at a stride of 4, and not 4 × 4 at 2.
    coarse: int = Field(32, ge=13)


class LocalRule(BaseModel, frozen=True, extra="forbid"):
    """How long a step is. Agents must know that only if they take local steps."""

    delta: float = Field(gt=0, le=10)
    delta_halflife: float = Field(ge=0)
    true_curvature: bool
    line_search: bool


class Learning(Options):
    """The settings that agents need. They are plain numbers and choices, safe to send to a site.

    Any key beyond these fields is a setting that an algorithm declares, and checks by itself.
    """

    model_config = ConfigDict(extra="allow")

    algo: str = Field("fednpg-admm", max_length=500)
    """The algorithm: fednpg-admm, fednpg-lean, fednpg, fednpg-cg, fedppo or module:Class."""
    network: str | None = Field(None, max_length=500)
    """The policy's network: mlp, cnn or module:Class. Unset: cnn for pictures, or else mlp."""
    agents: int = Field(8, ge=1, le=MAX_AGENTS)
    """N, the number of agents."""
    steps: tuple[Steps, ...] = Field((512,), min_length=1)
    """T, the steps per agent and iteration: one number, or one each. Under replay: 16 to 64."""
    envs: int = Field(1, ge=1, le=MAX_ENVS)
    """The environments that each agent steps together. They share its steps."""
    episodes: int | None = Field(None, ge=1, le=MAX_STEPS)
    """K, the whole episodes per agent and iteration, in place of steps."""
    local_steps: int = Field(1, ge=1, le=1000)
    """The steps that an agent takes under its own θ, each on a fresh batch, in an iteration."""
    local_rule: LocalRule | None = Field(None, repr=False)
    """This is no setting of the user's. It repeats some of those for the agents."""
    info: tuple[Key, ...] = Field((), max_length=64)
    """Entries of the environment's info to log at episodes' ends. is_success always is."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of every random stream."""
    hidden: Layers = (64, 64)
    """The widths of the policy's hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """The activation of the hidden layers, in the policy and the critics."""
    history: int = Field(0, ge=0, le=256)
    """The policy also sees so many of its last observations and actions. Try 2."""
    cnn_geometry: CnnGeometry = Field(CnnGeometry(), repr=False)
    """This is no setting of the user's. It comes from a stored policy or run."""
    squash: bool = False
    """Put a tanh on the mean of a Gaussian policy."""
    log_std: float | None = Field(None, ge=-10, le=3)
    """The initial log standard deviation, with actions scaled to [-1, 1]. Unset: -0.5 to -1."""
    std_rate: float | None = Field(None, ge=0, le=1)
    """A factor on the gradient of log σ, so noise fades later. Unset: 0.7, or 1 for your algo."""
    action_penalty: float = Field(0.1, ge=0, le=100)
    """What a draw's advantage at first loses for each standard deviation beyond its bound."""
    entropy: float | None = Field(None, ge=0, le=100)
    """The first weight of discrete actions' entropy bonus. Unset: 0.5, or 0 from a given policy."""
    noise_bonus: float | None = Field(None, ge=0, le=100)
    """The same for continuous actions. Unset: 0, but 0.2 for a clone, or 1 under replay."""
    normalise: bool = True
    """Keep the shared observation normaliser up to date."""
    standardise: bool = True
    """Standardise the federation's advantages, so that any scale or unit of reward works."""
    gamma: float | None = Field(None, ge=0, le=1)
    """γ, the discount. Unset: 1 − 2 / the longest time limit, from 0.99 to 0.995."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """λ of GAE. Unset: 0.95."""
    thinning: int | None = Field(None, ge=1, le=MAX_STEPS)
    """Take one sample in so many for the Fisher matrix and the KL. Unset: about 1,024 in all."""
    bits: int | None = None
    """Bits per number in vectors: 1 to 8, 16 or 32. Unset: 16 for ADMM, 3 for lean, or else 32."""
    secure: bool | None = None
    """Use secure aggregation, so that the server learns only sums. Unset: on for serve alone."""
    epsilon: float | None = Field(None, ge=0.01, le=50)
    """Give each episode (ε, 1e-5)-differential privacy, over the whole run."""
    honest: int | None = Field(None, ge=1, le=MAX_AGENTS)
    """With secure aggregation and ε, how many agents keep their noise secret. Unset: all but 1."""
    robust: bool = False
    """Survive lies from under a third of the agents. The server then reads each one's terms."""
    personal: bool = False
    """Let each agent keep a part of the policy to itself, for agents that differ."""
    replay: bool = False
    """Let each agent keep its steps and learn from them again. It changes some defaults."""
    own_pace: bool | None = None
    """Let sites sample at their own pace, and wait for no slow one. Unset: on, if it can be."""
    critic: Literal["shared", "own"] | None = None
    """One critic, fitted through sums, or one per agent. Unset: shared, but see the method."""
    critic_hidden: Layers = (64, 64)
    """The widths of each critic's hidden layers. Under replay: 128, 128."""
    critic_lr: float = Field(2e-3, gt=0, le=1)
    """The Adam learning rate of an own critic, and of any under replay, where it is 0.001."""
    critic_epochs: int | None = Field(None, ge=1, le=100)
    """An own critic's passes over each batch. Unset: 10, or 4 with convolutions."""
    critic_batch: int = Field(64, ge=2)
    """The smallest minibatch of an own critic, and the minibatch of any under replay."""
    critic_memory: int = Field(2048, ge=0, le=MAX_STEPS)
    """How many recent steps an own critic learns from, in whole batches and at least one."""
    replay_size: int = Field(1_000_000, ge=2048, le=100_000_000)
    """The most steps that an agent keeps under replay. It never keeps over 1 GiB of them."""
    replay_updates: int = Field(64, ge=1, le=4096)
    """The critic's Adam steps at each agent in an iteration, under replay."""

    @classmethod
    def user_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields that a user may set, which have flags and are documented."""
        return {name: field for name, field in cls.model_fields.items() if name not in _DERIVED}

    @property
    def options(self) -> dict[str, Any]:
        """The settings that algorithms declare, by name."""
        return self.model_extra or {}

    def values(self) -> dict[str, Any]:
        """Return each setting as it is held. Unlike in `model_dump`, a name keeps its class."""
        return dict(self)

    def steps_of(self, agent: int) -> int:
        """Return the steps that this agent takes in an iteration."""
        return self.steps[agent % len(self.steps)]

    def samples_of(self, agent: int) -> int:
        """Return the samples in this agent's surrogate, which under replay are not its steps."""
        return REPLAY_STATES * REPLAY_ACTIONS if self.replay else self.steps_of(agent)

    def padded_length(self, agent: int, steps: int) -> int:
        """Return the length to which the agent pads a batch of `steps` steps.

        JAX compiles anew for each shape. So batches whose lengths vary are padded to the usual
        length, doubled as often as it takes.
        """
        usual = _SHORTEST_PADDED_EPISODES if self.episodes else self.steps_of(agent)
        doublings = ((steps - 1) // usual).bit_length()
        return usual << doublings

    @property
    def measured(self) -> tuple[str, ...]:
        """The entries of an environment's `info` that are logged at episodes' ends."""
        return tuple(dict.fromkeys((SUCCESS, *self.info)))

    @field_validator("info", mode="before")
    @classmethod
    def _one_or_more(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator(*CLASSES, mode="wrap")
    @classmethod
    def _with_its_class(
        cls, value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        """Give a class a name that carries it, and check a name that is mere text."""
        refuse_torch(value.kind if isinstance(value, Named) else value)
        if isinstance(value, Named):
            return value
        if isinstance(value, type):
            return Named.of(value)
        if not isinstance(value, str | None):
            raise ValueError(f"{info.field_name} takes a name or a class, not {value!r:.60}")
        if info.field_name == "network" and value and ":" not in value and value not in NETWORKS:
            raise ValueError(f"{unknown('network', value, NETWORKS)}; your own is module:Class")
        return handler(value)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.episodes:
            return self
        for steps in self.steps:
            if steps % self.envs:
                nearest = max(1, round(steps / self.envs)) * self.envs
                raise ValueError(
                    f"{self.envs:,} envs cannot share {steps:,} steps evenly; try --steps {nearest}"
                )
        return self

    @model_validator(mode="after")
    def _plain_options(self) -> Self:
        options = self.options
        if len(options) > MAX_OPTIONS:
            raise ValueError(f"an algorithm may have at most {MAX_OPTIONS} settings")
        for name, value in options.items():
            if value is None:
                continue
            if isinstance(value, list):
                options[name] = tuple(value)
            parts = value if isinstance(value, list | tuple) else (value,)
            if not all(isinstance(part, int | float | str) for part in parts):
                raise ValueError(
                    f"the setting {name!r:.60} must be a number, a truth value or text, or a list "
                    "of those"
                )
        return self

    @field_validator("bits")
    @classmethod
    def _supported_bits(cls, bits: int | None) -> int | None:
        if bits not in (None, *BITS):
            raise ValueError(f"bits must be 1 to 8, 16 or 32, not {bits}")
        return bits


class Settings(Learning):
    """All the settings of a run."""

    env: str | tuple[str, ...] | None = None
    """A Gymnasium id, module:Name-v0 or module:function: one, or one per agent."""
    env_python: str | None = Field(None, min_length=1)
    """The Python, or the virtual environment, in which the environment runs. Unset: this one."""
    env_args: arguments.Arguments = Field({}, repr=False)
    """Keyword arguments of every agent's environment."""
    agent_env_args: tuple[arguments.Arguments, ...] = Field((), repr=False)
    """One table per agent, laid over env_args."""
    eval_env_args: arguments.Arguments = Field({}, repr=False)
    """Laid over each agent's arguments for evaluation, as for held-out data."""
    wrapper: tuple[str, ...] = Field((), max_length=64)
    """Gymnasium wrappers, as module:Class, for every environment. The first is innermost."""
    label: str | None = Field(None, min_length=1, max_length=500)
    """The run's name in reports."""
    iterations: int = Field(250, ge=1, le=10_000_000)
    """The number of iterations. Under replay: 800."""
    participation: float = Field(1.0, gt=0, le=1)
    """The share of the agents drawn each iteration."""
    delta: float | None = Field(None, gt=0, le=10)
    """δ, the first step's KL radius, or a function of the iteration. Unset: 0.025 to 0.1."""
    delta_schedule: str | None = Field(None, repr=False)
    """The name of a function that was given as delta, which carries it until it is stored."""
    delta_halflife: float = Field(100, ge=0)
    """The radius after k iterations is δ / (1 + k / this). 0 keeps it at δ."""
    eta: float = Field(1.0, gt=0, le=10)
    """η, a factor on the length of each step."""
    true_curvature: bool = True
    """Scale each step by its measured KL, so that it meets the radius."""
    line_search: bool = True
    """Shorten a step until it gains and its KL is within the radius."""
    init_policy: str | None = None
    """A saved policy or run folder to start from. It sets the network and its shape."""
    demos: tuple[str, ...] = ()
    """Logs (.npz, .csv, .parquet, minari:ID) or a module:function to clone: one, or one each."""
    fallback: tuple[str, ...] = ()
    """A module:function that acts while the policy is not trusted, or none. Unset: the demos'."""
    limit: tuple[str, ...] = ()
    """KEY=VALUE: the mean over episodes of the sum of info[KEY] stays within VALUE, or one each."""
    columns: tuple[str, ...] = ()
    """NAME=A,B: a table's columns for observations, actions, rewards or episodes, in the demos."""
    target_return: float | None = None
    """Stop when the agents' mean training return, over 20 episodes or more, reaches this."""
    byte_budget: int | None = Field(None, ge=1)
    """Stop after the iteration in which the bytes, up and down together, reach this."""
    eval_every: int = Field(0, ge=0)
    """Evaluate every so many iterations, and keep the best policy. 0 never does."""
    eval_episodes: int = Field(10, ge=1, le=10_000)
    """Episodes per evaluation during training."""
    tensorboard: bool = False
    """Write TensorBoard logs to the run folder."""
    checkpoint_every: int = Field(20, ge=1)
    """The most iterations between checkpoints. One is also written every minute."""
    timeout: float = Field(300, gt=0, le=1_000_000)
    """Seconds that an agent has for each reply. For sites, this is the deadline."""
    engine: Literal["local", "ray"] = "local"
    """Where the agents run."""
    workers: int | None = Field(None, ge=1, le=MAX_AGENTS)
    """Worker processes or Ray actors. Unset: one per core, and at most one per agent."""
    min_agents: int | None = Field(None, ge=1)
    """The fewest agents that an iteration goes on with. Unset: most sites, or one Ray agent."""
    ray_address: str | None = None
    """The Ray cluster to join. Unset: RAY_ADDRESS, or else a new local cluster."""
    ray_cpus: float = Field(1.0, ge=0)
    """CPUs that each Ray worker reserves."""
    ray_gpus: float = Field(0.0, ge=0)
    """GPUs that each Ray worker reserves."""

    @property
    def learning(self) -> Learning:
        """The part of the settings that agents need."""
        fields = {name: getattr(self, name) for name in Learning.model_fields}
        if self.local_steps > 1 and self.delta:
            rule = {name: getattr(self, name) for name in LocalRule.model_fields}
            fields["local_rule"] = LocalRule(**rule)
        return Learning(**fields, **self.options)

    @property
    def has_arguments(self) -> bool:
        """Whether any environment has arguments, which only the run's owner should read."""
        return bool(self.env_args or any(self.agent_env_args) or self.eval_env_args)

    @property
    def drawn(self) -> int:
        """How many agents an iteration asks for, by `participation`."""
        return max(1, int(self.participation * self.agents + 0.5))

    def demos_of(self, agent: int) -> tuple[str, ...]:
        """Return this agent's own entry of `demos`, or the one that all agents share."""
        if agent < len(self.demos):
            return (self.demos[agent],)
        return self.demos

    def limits_of(self, agent: int) -> dict[str, float]:
        """Return the most that each of this agent's costs may be."""
        return limits.of_agent(self.limit, agent)

    def to_toml(self) -> str:
        """Return the text of a run's config.toml, which states its format version."""
        values = self.model_dump(exclude_none=True)
        if self.cnn_geometry == CnnGeometry():
            del values["cnn_geometry"]
        if len(self.steps) == 1:
            values["steps"] = self.steps[0]
        values["env_args"] = arguments.stored(self.env_args)
        values["eval_env_args"] = arguments.stored(self.eval_env_args)
        values["agent_env_args"] = arguments.stored(list(self.agent_env_args))
        return tomli_w.dumps({"format_version": FORMAT_VERSION} | values)

    @field_validator("wrapper", mode="before")
    @classmethod
    def _wrappers_as_names(cls, value: object) -> object:
        wrappers = value if isinstance(value, list | tuple) else [value]
        return [_wrapper_name(wrapper) for wrapper in wrappers]

    @field_validator("init_policy", "env_python", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("demos", mode="wrap")
    @classmethod
    def _demos_as_names(cls, value: object, _: ValidatorFunctionWrapHandler) -> object:
        """Name each agent's demos. Pydantic's own check is skipped, as it would drop `Named`."""
        if isinstance(value, list):
            entries = value
        elif isinstance(value, tuple) and all(isinstance(one, str | os.PathLike) for one in value):
            entries = list(value)
        else:  # any other tuple is one set of logs
            entries = [value]
        names = tuple(map(_demos_name, entries))
        if all(name == NO_DEMOS for name in names):
            return ()
        return names

    @model_validator(mode="before")
    @classmethod
    def _with_schedule(cls, values: Any) -> Any:
        """Keep a function that is given as `delta` apart, since that field holds a number."""
        schedule = values.get("delta") if isinstance(values, dict) else None
        if callable(schedule):
            return values | {"delta": None, "delta_schedule": _carrying(schedule, "schedule")}
        return values

    @field_validator("delta_schedule", mode="wrap")
    @classmethod
    def _with_its_function(cls, value: object, handler: ValidatorFunctionWrapHandler) -> object:
        return value if isinstance(value, Named) else handler(value)

    @field_validator("fallback", mode="wrap")
    @classmethod
    def _controllers_as_names(cls, value: object, _: ValidatorFunctionWrapHandler) -> object:
        if value is None:
            return ()
        entries = value if isinstance(value, list | tuple) else [value]
        for entry in entries:
            is_name = isinstance(entry, str) and (entry == NO_DEMOS or {":", "<"} & set(entry))
            if not (is_name or entry is None or entry is False or is_controller(entry)):
                raise ValueError(f"fallback takes module:function or none, not {entry!r:.60}")
        return tuple(_demos_name(None if entry is False else entry) for entry in entries)

    @field_validator("limit", mode="wrap")
    @classmethod
    def _limits_as_entries(cls, value: object, handler: ValidatorFunctionWrapHandler) -> object:
        entries = handler(limits.as_entries(value))
        limits.parsed(entries)  # This refuses a malformed entry.
        return entries

    @field_validator("columns", mode="wrap")
    @classmethod
    def _columns_as_entries(cls, value: object, handler: ValidatorFunctionWrapHandler) -> object:
        entries = handler(as_entries(value))
        parsed(entries)  # This refuses a malformed entry before any file is read.
        return entries

    @field_validator(*ARGUMENTS)
    @classmethod
    def _storable(cls, value: object, info: ValidationInfo) -> object:
        return arguments.restored(value, str(info.field_name))

    @model_validator(mode="after")
    def _one_per_agent(self) -> Self:
        for name in ("steps", "env", "agent_env_args", "demos", "fallback"):
            value = getattr(self, name)
            if isinstance(value, tuple) and len(value) > 1 and len(value) != self.agents:
                hint = f"; {DEMOS_FORMS}" if name == "demos" else ""
                raise ValueError(f"{name} has {len(value)} entries for {self.agents} agents{hint}")
        for key, values in limits.parsed(self.limit).items():
            if len(values) not in (1, self.agents):
                raise ValueError(
                    f"the limit on {key!r} has {len(values)} values for {self.agents} agents"
                )
        if (self.min_agents or 1) > self.agents:
            raise ValueError(f"min_agents is {self.min_agents}, but agents is {self.agents}")
        return self


def _wrapper_name(wrapper: Any) -> object:
    if not callable(wrapper):
        return wrapper
    name = getattr(wrapper, "__qualname__", None)
    if name is None or "<" in name:  # as in <lambda> and <locals>
        raise ValueError("a wrapper must be a class that can be imported; or use a factory")
    return f"{wrapper.__module__}:{name}"


def _demos_name(demos: object) -> str:
    """Give a function or arrays a name that carries them. A run stores only the name."""
    if isinstance(demos, Named):
        return demos
    if isinstance(demos, str | os.PathLike | None):
        return os.fspath(demos or NO_DEMOS)
    are_logs = isinstance(demos, Mapping) or (isinstance(demos, tuple) and len(demos) in (2, 3))
    if not (are_logs or is_controller(demos)):
        raise ValueError(DEMOS_FORMS)
    return _carrying(demos, "logs")


def _carrying(given: object, kind: str) -> Named:
    """Give a function or arrays a name that carries them, and tells them from others."""
    label = getattr(given, "__name__", kind)
    try:
        digest = hashlib.sha256(cloudpickle.dumps(given)).hexdigest()[:8]
    except Exception as error:
        raise ValueError(f"{label} cannot be sent to a worker: {error}") from None
    return Named.of(cast(type, given), f"<{label} {digest}>")


def validated(model: type[Model], values: Mapping[str, object]) -> Model:
    """Build `model` from the values, or raise `InputError` with the first fault in one line."""
    if model.model_config.get("extra") != "allow":
        for key in values:
            if key not in model.model_fields:
                raise unknown("key", key, model.model_fields)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":
            raise InputError(str(first["ctx"]["error"])) from None
        name = first["loc"][0]
        # An environment's arguments may hold passwords, so their values are never shown.
        shown = "" if name in ARGUMENTS else f" = {first['input']!r:.60}"
        raise InputError(f"{name}{shown}: {first['msg']}") from None


def read_toml(path: str | Path) -> TomlFile:
    """Read a config, a sweep or a preset. Raise `InputError` if it is of a newer format."""
    path = as_path(path)
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of 1 MiB")
    try:
        file = TomlFile(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if "format_version" in file:
        file.format_version = file.pop("format_version")
        check_version(path, file.format_version)
    return file
