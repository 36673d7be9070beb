"""Presets, and the order in which settings override each other.

A preset is a TOML file. Its `[all]` table always applies, then `[algo.NAME]` for the algorithm,
`[env.NAME]` for the task, whatever its version, and `[env.NAME.algo.NAME]` for the two together.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fednpg.config import Settings, read_toml, validated
from fednpg.errors import InputError, unknown

PRESETS = ("paper", "tuned")


def resolve(
    overrides: Mapping[str, Any], config: str | Path | None = None, preset: str | None = None
) -> Settings:
    """Lay the overrides over the config file, over the preset, over the algorithm's defaults."""
    chosen = read_toml(Path(config)) if config is not None else {}
    in_file = chosen.pop("preset", None)
    preset = preset or in_file
    if isinstance(chosen.get("env_args"), dict) and isinstance(overrides.get("env_args"), dict):
        overrides = {**overrides, "env_args": chosen["env_args"] | overrides["env_args"]}
    chosen.update(overrides)
    algo = str(chosen.get("algo", Settings.model_fields["algo"].default))
    values = _layers("defaults", algo, None)
    if preset is not None:
        if preset not in PRESETS:
            raise unknown("preset", str(preset), PRESETS)
        values |= _layers(preset, algo, chosen.get("env"))
    return validated(Settings, values | chosen)


def _layers(name: str, algo: str, env: object) -> dict[str, Any]:
    tables = read_toml(Path(__file__).with_name(f"{name}.toml"))
    values: dict[str, Any] = tables.get("all", {}) | tables.get("algo", {}).get(algo, {})
    if isinstance(env, str):
        task = tables["env"].get(re.sub(r"-v\d+$", "", env))
        if task is None:
            raise InputError(f"the {name} preset covers {', '.join(tables['env'])}, not {env}")
        for_both = task.pop("algo", {}).get(algo, {})
        values |= task | for_both
    return values
