"""Presets, the order in which settings override each other, and the choice of those left unset.

A preset is a TOML file. Its `[all]` table always applies, then `[algo.NAME]` for the algorithm,
`[env.NAME]` for the task, whatever its version, and `[env.NAME.algo.NAME]` for the two together.
"""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fednpg.aggregation.privacy import privacy_of
from fednpg.algorithms.catalogue import ALGORITHMS, Kind, found, idle_options, kind_of, with_options
from fednpg.algorithms.private_lean import implied_settings, method_class
from fednpg.arguments import Arguments, merged
from fednpg.collectors.demos import holds_table
from fednpg.combinations import check_combination, cohort_size, lockstep
from fednpg.config import (
    ARGUMENTS,
    CLASSES,
    MAX_KRONECKER_WIDTH,
    MIN_STEPS,
    NETWORKS,
    REPLAY_ACTIONS,
    Settings,
    read_toml,
    validated,
)
from fednpg.errors import InputError, unknown
from fednpg.importing import named
from fednpg.policy.features import has_pictures
from fednpg.policy.history import History
from fednpg.policy.spaces import ActionMap, Spaces
from fednpg.storage import RETIRED, is_from_a_run, migrated_config
from fednpg.storage.files import TomlFile

PRESETS = ("paper", "tuned")
CURVATURE_SAMPLES = 1024  # from all agents together, in an iteration
FEWEST_CURVATURE_SAMPLES = 64  # from each agent
REPLAY_STEPS = 128  # from all agents together, in an iteration under replay
REPLAY_AGENT_STEPS = (16, 64)  # the fewest and the most from each agent
REPLAY_WIDE_INPUTS = 24  # With more, an agent would move over 100 kB an iteration at 16 bits.
REPLAY_RADIUS = 0.05  # for each action
REPLAY_DEFAULTS: Arguments = {
    "critic_hidden": (128, 128),
    "critic_lr": 1e-3,
    "iterations": 800,
    "std_rate": 0.2,
    "thinning": REPLAY_ACTIONS,  # The Fisher matrix then has each stored state once.
}
_ENV_ID = r"^[^:]*$|-v\d+$"  # which, unlike module:function, says what the task is

_OF_OWN_CRITICS = ("critic_lr", "critic_epochs", "critic_batch", "critic_memory")
_OF_RAY = ("ray_address", "ray_cpus", "ray_gpus")
_OF_ENVS = ("eval_every", "eval_episodes", "wrapper", "demos", "columns", "env_python")
_OF_PLANTS = ("fallback", "limit")
# These settings concern only agents that the run starts itself, and so no server of sites.
OF_OWN_AGENTS = ("engine", "workers", *_OF_ENVS, *_OF_PLANTS, *_OF_RAY)

log = logging.getLogger(__name__)

Tasks = Sequence[str | None]  # each agent's id, where it is known


@dataclass(frozen=True, repr=False)
class Request:
    """What the user asked for, before any preset or default is applied."""

    chosen: Arguments  # the config's settings, with the flags or arguments laid over them
    preset: str | None
    typed: frozenset[str]  # the settings that a person wrote, and so expects to count
    served: bool = False  # whether the agents are to be sites

    @classmethod
    def of(
        cls, overrides: Mapping[str, object], config: str | Path | None, preset: str | None
    ) -> "Request":
        """Lay the overrides over the config file. `preset` replaces any that the file names."""
        file = TomlFile() if config is None else read_toml(config)
        in_file = migrated_config(file)
        file_preset = in_file.pop("preset", None)
        preset = preset or file_preset
        if preset is not None and preset not in PRESETS:
            raise unknown("preset", str(preset), PRESETS)

        typed = frozenset(overrides)
        if not is_from_a_run(file):
            typed |= file.keys() & in_file.keys()
            for name in sorted(file.keys() & RETIRED.keys()):
                log.warning("%s: %s", config, RETIRED[name])

        chosen = merged(in_file, overrides)
        if isinstance(chosen.get("env"), list) and "agents" not in chosen:
            chosen["agents"] = len(chosen["env"])
        return cls(chosen=chosen, preset=preset, typed=typed)

    def settings(self, tasks: Tasks = ()) -> Settings:
        """Lay what was chosen over the preset, and that over the algorithm's defaults.

        `tasks` is what the environments turned out to be, for those that no id names. This
        imports the classes that the settings name.
        """
        implied = implied_settings(self.chosen)
        classes = with_classes(implied | self.chosen)
        kind = kind_of(classes["algo"])
        defaults = dict(method_class(self.chosen | classes).defaults)
        if self._asks_for_replay():
            defaults |= self._replay_defaults()
        from_preset = self._preset_values(kind, tasks)
        settings = with_options(Settings, defaults | from_preset | implied | self.chosen | classes)
        check_combination(settings)
        return settings

    def why_no_task_settings(self, tasks: Tasks = ()) -> str | None:
        """Return why the preset's settings for a task do not apply, or None if they do."""
        if self.preset is None:
            return None
        covered = _read(self.preset)["env"]
        if self._task(tasks) in covered:
            return None
        return (
            f"only the general settings of the {self.preset} preset apply: those for a task need "
            f"all agents to be known to run the same one of {', '.join(covered)}"
        )

    def _asks_for_replay(self) -> bool:
        return validated(Settings, {"replay": self.chosen.get("replay", False)}).replay

    def _replay_defaults(self) -> Arguments:
        """Return the defaults that follow `replay`: short batches, and a larger critic."""
        sizes = {name: self.chosen[name] for name in ("agents", "envs") if name in self.chosen}
        asked = validated(Settings, sizes | {"episodes": 1})
        fewest, most = REPLAY_AGENT_STEPS
        steps = min(max(REPLAY_STEPS // asked.agents, fewest), most)
        if self.served:  # Sites refuse shorter batches.
            steps = max(steps, MIN_STEPS)
        # Each environment takes a few steps in a row, which its n-step returns need.
        steps_of_each = max(math.ceil(steps / asked.envs), 4)
        return REPLAY_DEFAULTS | {"steps": steps_of_each * asked.envs}

    def _preset_values(self, kind: Kind, tasks: Tasks) -> Arguments:
        """Return the preset's values for this algorithm and task."""
        if self.preset is None:
            return {}
        tables = _read(self.preset)
        values = tables.get("all", {}) | _for_algorithm(tables, kind)
        task = tables["env"].get(self._task(tasks))
        if task is not None:
            for_any_algorithm = {key: value for key, value in task.items() if key != "algo"}
            return dict(values | for_any_algorithm | _for_algorithm(task, kind))
        env = self.chosen.get("env")
        if isinstance(env, str) and re.search(_ENV_ID, env):
            covered = ", ".join(tables["env"])
            raise InputError(f"the {self.preset} preset covers {covered}, not {env}")
        return dict(values)

    def _task(self, tasks: Tasks) -> str | None:
        """Return the task that all agents run, with no module or version. None if they differ."""
        env = self.chosen.get("env") or tasks
        ids = env if isinstance(env, list | tuple) else [env]
        names = {re.sub(r"^.*:|-v\d+$", "", str(one)) for one in ids}
        return names.pop() if len(names) == 1 else None


def with_classes(values: Mapping[str, object]) -> Arguments:
    """Return the settings `algo` and `network`, each with its class if that is the user's."""
    given = validated(Settings, {key: values[key] for key in CLASSES if key in values})
    network = given.network
    if network is not None and network not in NETWORKS:
        network = named(network, "network")
    return {"algo": found(given.algo), "network": network}


def resolve(
    overrides: Mapping[str, object], config: str | Path | None = None, preset: str | None = None
) -> Settings:
    """Return the settings that come of overrides, a config file and a preset, in that rank."""
    return Request.of(overrides, config, preset).settings()


def with_defaults(
    settings: Settings, discount: float, spaces: Spaces, served: bool = False, cloned: bool = False
) -> Settings:
    """Fill in the settings that were left unset, now that the tasks are known.

    `discount` is the γ that suits the tasks, and `served` is whether the agents are sites.
    `cloned` is whether the run is to start from a clone of the agents' demos.
    """
    kind = kind_of(settings.algo)
    convolves = has_pictures(spaces.observation) and not kind.needs_layers
    defaults: dict[str, object] = {
        "gamma": discount,
        "gae_lambda": 0.95,
        # The user's algorithm gets the true gradient.
        "std_rate": 0.7 if issubclass(kind, tuple(ALGORITHMS.values())) else 1.0,
        # The bonus would undo some of what a given policy or a clone knows.
        "entropy": 0.0 if settings.init_policy or cloned else 0.5,
        "noise_bonus": _default_noise_bonus(settings, cloned),
        "bits": _default_bits(settings, spaces),
        "thinning": _default_thinning(settings),
        "log_std": _default_log_std(spaces.action_map),
        "delta": None
        if settings.delta_schedule
        else _default_radius(spaces.action_map, settings.replay),
        "critic": _default_critic(settings, spaces),
        "network": "cnn" if convolves else "mlp",
        "secure": served and not settings.robust,
        "own_pace": not lockstep(settings) if served else None,
    }
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return settings.model_copy(update=unset)


def _default_critic(settings: Settings, spaces: Spaces) -> str | None:
    """Share the critic, unless batches are long or its layers too wide for Kronecker factors.

    The shared critic learns once an iteration, so local steps get own critics too.
    """
    inputs = History.of(spaces, settings.history).width
    if not method_class(settings.values()).uses_critic:
        return None
    if settings.replay:
        return "shared"
    enough_steps = kind_of(settings.algo).own_critic_steps
    long_batches = not settings.episodes and min(settings.steps) >= enough_steps
    too_wide = max((inputs, *settings.critic_hidden)) > MAX_KRONECKER_WIDTH
    return "own" if long_batches or too_wide or settings.local_steps > 1 else "shared"


def _default_bits(settings: Settings, spaces: Spaces) -> int:
    """Take the algorithm's usual bits, but fewer where a wide critic of replay takes many bytes."""
    usual = kind_of(settings.algo).usual_bits
    is_wide = History.of(spaces, settings.history).width > REPLAY_WIDE_INPUTS
    return 4 if settings.replay and is_wide and usual == 16 else usual


def _default_thinning(settings: Settings) -> int:
    """Thin a large batch, since neighbouring steps are alike and curvature needs few of them."""
    # A batch of episodes has an unknown length. A code and a local step are solved on one batch.
    if settings.episodes or settings.personal or settings.local_steps > 1:
        return 1
    all_steps = sum(map(settings.steps_of, range(settings.agents)))
    for_the_cohort = all_steps * cohort_size(settings) // (settings.agents * CURVATURE_SAMPLES)
    for_each_agent = min(settings.steps) // FEWEST_CURVATURE_SAMPLES
    return max(1, min(for_the_cohort, for_each_agent))


def _default_log_std(actions: ActionMap) -> float:
    """Keep the noise's length at about 1, since each continuous action adds noise to a return."""
    log_std = -math.log(actions.draws or 1) / 2
    return round(min(max(log_std, -1), -0.5), 2)


def _default_noise_bonus(settings: Settings, cloned: bool) -> float:
    """Let a clone's small noise grow. It takes more under replay, where log σ moves slowly."""
    if not cloned or settings.log_std is not None:
        return 0.0
    return 1.0 if settings.replay else 0.2


def _default_radius(actions: ActionMap, replay: bool) -> float:
    """Widen δ with the continuous actions, since each adds its own share to a step's KL."""
    if replay:  # Its advantages are far less noisy than a batch's, and bear longer steps.
        return REPLAY_RADIUS * (actions.draws + len(actions.groups))
    smallest = 0.05 if actions.groups else 0.025
    return min(max(actions.draws / 80, smallest), 0.1)


def _read(name: str) -> Arguments:
    return read_toml(Path(__file__).with_name(f"{name}.toml"))


def _for_algorithm(table: Arguments, kind: Kind) -> Arguments:
    """Return a table's values for an algorithm. A subclass of one of ours gets that one's."""
    for name, ours in ALGORITHMS.items():
        if issubclass(kind, ours):
            return dict(table.get("algo", {}).get(name, {}))
    return {}


def unused(
    settings: Settings, served: bool = False, actions: ActionMap | None = None
) -> dict[str, str]:
    """Return each setting that has no effect on a run, with the first circumstance that says why.

    `served` is whether the agents are sites. `actions` is the task's, once that is known.
    """
    circumstances: dict[str, str] = {}
    for circumstance, names in _without_effect(settings, served, actions):
        for name in names:
            circumstances.setdefault(name, circumstance)
    return circumstances


def _without_effect(
    settings: Settings, served: bool, actions: ActionMap | None
) -> Iterator[tuple[str, Sequence[str]]]:
    """Yield each circumstance that holds, with the settings that it leaves without effect."""
    yield f"with {settings.algo}", (*idle_options(settings), *kind_of(settings.algo).ignores)
    if settings.network not in (None, *NETWORKS):
        yield "with a network of your own", ("hidden",)

    if served:
        yield "on a server", (*OF_OWN_AGENTS, *ARGUMENTS)
    else:
        yield "without sites", ("own_pace",)
        if settings.engine == "local":
            yield "on the local engine", (*_OF_RAY, "min_agents")

    method = method_class(settings.values())
    if not method.uses_critic:
        yield "with epsilon", (*method.ignores, *_OF_OWN_CRITICS)
    if not privacy_of(settings).shares_noise:
        yield "without both epsilon and secure aggregation", ("honest",)

    if settings.replay:
        yield "with replay", ("gae_lambda", "critic_epochs", "critic_memory")
    else:
        yield "without replay", ("replay_size", "replay_updates")
        if settings.critic == "shared":
            yield "with a shared critic", _OF_OWN_CRITICS
    if not settings.standardise:
        yield "without standardise", ("action_penalty", "entropy", "noise_bonus")
    if settings.delta_schedule:
        yield "with a schedule for delta", ("delta_halflife",)
    if settings.episodes:
        yield "with episodes", ("steps",)
    if not settings.eval_every:
        yield "without eval_every", ("eval_episodes",)
    if not any(map(holds_table, settings.demos)):
        yield "without a table among the demos", ("columns",)
    if settings.init_policy:
        yield "with init_policy", ("hidden", "activation", "history", "squash", "log_std", "demos")

    if actions is None:
        return
    if not actions.draws:
        yield (
            "with discrete actions",
            ("squash", "log_std", "std_rate", "action_penalty", "noise_bonus"),
        )
    if not actions.groups:
        yield "with continuous actions", ("entropy",)
    if actions.unbounded.all():
        yield "with unbounded actions", ("action_penalty",)
