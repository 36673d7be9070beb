"""Presets, the order in which settings override each other, and the choice of those left unset.

A preset is a TOML file. Its `[all]` table always applies, then `[algo.NAME]` for the algorithm,
`[env.NAME]` for the task, whatever its version, and `[env.NAME.algo.NAME]` for the two together.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fednpg.aggregation.privacy import privacy_of
from fednpg.algorithms.catalogue import ALGORITHMS, Kind, found, idle_options, kind_of, with_options
from fednpg.algorithms.private_lean import implied_settings, method_class
from fednpg.arguments import Arguments, merged
from fednpg.combinations import (
    check_combination,
    cohort_size,
    lockstep,
)
from fednpg.config import (
    ARGUMENTS,
    CLASSES,
    MAX_KRONECKER_WIDTH,
    NETWORKS,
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
CURVATURE_SAMPLES, FEWEST_CURVATURE_SAMPLES = 1024, 64  # of an iteration, and of each agent

log = logging.getLogger(__name__)

Tasks = Sequence[str | None]  # each agent's id, where it is known


@dataclass(frozen=True, repr=False)
class Request:
    """What the user asked for."""

    chosen: Arguments
    preset: str | None
    typed: frozenset[str]  # the settings that a person wrote, and so expects to count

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
        """What was chosen, over the preset, over the algorithm's defaults.

        `tasks` is what the environments turned out to be, for those that no id names. It imports
        the classes that were named.
        """
        implied = implied_settings(self.chosen)
        classes = with_classes(implied | self.chosen)
        kind = kind_of(classes["algo"])
        values = dict(method_class(self.chosen | classes).defaults)
        if self.preset is not None:
            tables, env = _read(self.preset), self.chosen.get("env")
            task = tables["env"].get(self._task(tasks))
            if task is None and isinstance(env, str) and re.search(r"^[^:]*$|-v\d+$", env):
                covered = ", ".join(tables["env"])
                raise InputError(f"the {self.preset} preset covers {covered}, not {env}")
            values |= _for_algorithm(tables, kind)
            if task is not None:
                values |= _for_algorithm({"algo": task.pop("algo", {}), "all": task}, kind)
        settings = with_options(Settings, values | implied | self.chosen | classes)
        check_combination(settings)
        return settings

    def why_no_task_settings(self, tasks: Tasks = ()) -> str | None:
        """Why the preset's settings for a task do not apply, if they do not."""
        if self.preset is None or self._task(tasks) in (covered := _read(self.preset)["env"]):
            return None
        return (
            f"only the general settings of the {self.preset} preset apply: those for a task need "
            f"all agents to be known to run the same one of {', '.join(covered)}"
        )

    def _task(self, tasks: Tasks) -> str | None:
        env = self.chosen.get("env") or tasks
        ids = env if isinstance(env, list | tuple) else [env]
        names = {re.sub(r"^.*:|-v\d+$", "", str(one)) for one in ids}
        return names.pop() if len(names) == 1 else None


def with_classes(values: Mapping[str, object]) -> Arguments:
    """The settings `algo` and `network`, each with its class if that is the user's."""
    given = validated(Settings, {key: values[key] for key in CLASSES if key in values})
    own = given.network not in (None, *NETWORKS)
    network = named(given.network or "", "network") if own else given.network
    return {"algo": found(given.algo), "network": network}


def resolve(
    overrides: Mapping[str, object], config: str | Path | None = None, preset: str | None = None
) -> Settings:
    return Request.of(overrides, config, preset).settings()


def with_defaults(
    settings: Settings, discount: float, spaces: Spaces, served: bool = False
) -> Settings:
    """Fill in what was left unset, now that the tasks are known. `discount` is what suits them."""
    kind = kind_of(settings.algo)
    long = not settings.episodes and min(settings.steps) >= kind.own_critic_steps
    inputs = History.of(spaces, settings.history).width
    too_wide = max((inputs, *settings.critic_hidden)) > MAX_KRONECKER_WIDTH
    critic = "own" if long or too_wide else "shared"
    unset: dict[str, object] = {
        "gamma": discount,
        "gae_lambda": 0.95,
        # The user's algorithm gets the true gradient, and a θ that only its own steps change.
        "std_rate": 0.7 if issubclass(kind, tuple(ALGORITHMS.values())) else 1.0,
        "keep_outputs": settings.algo in ALGORITHMS,
        # The bonus would undo some of what a given policy or a clone knows.
        "entropy": 0.0 if settings.init_policy or settings.demos else 0.5,
        "bits": kind.usual_bits,
        "thinning": _thinning(settings),
        **_for_actions(spaces.action_map),
        "critic": critic if method_class(settings.values()).uses_critic else None,
        "network": "cnn" if has_pictures(spaces.observation) and not kind.needs_layers else "mlp",
        "secure": served and not settings.robust,
        "own_pace": not lockstep(settings) if served else None,
    }
    chosen = dict(settings)
    return settings.model_copy(
        update={key: it for key, it in unset.items() if chosen.get(key) is None}
    )


def _thinning(settings: Settings) -> int:
    """Neighbouring steps are alike, so curvature needs few of them, however large the batch."""
    if settings.episodes or settings.personal:  # of unknown length, or solved on by its agent alone
        return 1
    drawn = sum(map(settings.steps_of, range(settings.agents))) * cohort_size(settings)
    spare = drawn // (settings.agents * CURVATURE_SAMPLES)
    return max(1, min(spare, min(settings.steps) // FEWEST_CURVATURE_SAMPLES))


def _for_actions(actions: ActionMap) -> dict[str, float]:
    """Each continuous action adds its own noise to a return, and its own share to a step's KL."""
    draws = actions.outputs - sum(actions.groups)
    return {
        # The noise's length is then about 1, however many actions share it.
        "log_std": round(min(max(-math.log(draws or 1) / 2, -1), -0.5), 2),
        "delta": min(max(draws / 80, 0.05 if actions.groups else 0.025), 0.1),
    }


def _read(name: str) -> Arguments:
    return read_toml(Path(__file__).with_name(f"{name}.toml"))


def _for_algorithm(tables: Arguments, kind: Kind) -> dict[str, object]:
    """A subclass of one of ours gets that one's values."""
    algo = next((name for name, ours in ALGORITHMS.items() if issubclass(kind, ours)), None)
    return dict(tables.get("all", {}) | tables.get("algo", {}).get(algo, {}))


_OF_OWN_CRITICS = ("critic_lr", "critic_epochs", "critic_batch", "critic_memory")
_OF_RAY = ("ray_address", "ray_cpus", "ray_gpus")
_OF_ENVS = ("eval_every", "eval_episodes", "wrapper", "demos", "env_python")
OF_OWN_AGENTS = ("engine", "workers", *_OF_ENVS, *_OF_RAY)


def unused(
    settings: Settings, served: bool = False, actions: ActionMap | None = None
) -> dict[str, str]:
    """Each such setting, and the circumstance that makes it so."""
    discrete = actions is not None and not actions.draw_bounds.size
    continuous = actions is not None and not actions.groups
    unbounded = actions is not None and bool(actions.unbounded.all())
    method = method_class(settings.values())
    shares_noise = privacy_of(settings).shares_noise
    cases = {
        f"with {settings.algo}": (*idle_options(settings), *kind_of(settings.algo).ignores),
        "with a network of your own": settings.network not in (None, *NETWORKS) and ("hidden",),
        "on a server": served and (*OF_OWN_AGENTS, *ARGUMENTS),
        "without sites": not served and ("own_pace",),
        "on the local engine": not served
        and settings.engine == "local"
        and (*_OF_RAY, "min_agents"),
        "with epsilon": not method.uses_critic and (*method.ignores, *_OF_OWN_CRITICS),
        "without both epsilon and secure aggregation": not shares_noise and ("honest",),
        "with a shared critic": settings.critic == "shared" and _OF_OWN_CRITICS,
        "without standardise": not settings.standardise and ("action_penalty", "entropy"),
        "without normalise": not settings.normalise and ("keep_outputs",),
        "with episodes": settings.episodes and ("steps",),
        "without eval_every": not settings.eval_every and ("eval_episodes",),
        "with init_policy": settings.init_policy
        and ("hidden", "activation", "history", "squash", "log_std", "demos"),
        "with discrete actions": discrete and ("squash", "log_std", "std_rate", "action_penalty"),
        "with continuous actions": continuous and ("entropy",),
        "with unbounded actions": unbounded and ("action_penalty",),
    }
    return {name: why for why, names in reversed(cases.items()) for name in names or ()}
