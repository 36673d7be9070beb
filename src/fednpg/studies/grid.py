"""A sweep file: settings at the top, and one or more grids of lists laid over them."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from fednpg.algorithms.catalogue import OUR_OPTIONS, found, kind_of
from fednpg.arguments import Arguments, merged
from fednpg.config import INCIDENTAL, Settings, read_toml
from fednpg.envs.making import Envs, sources
from fednpg.envs.naming import Origin
from fednpg.errors import InputError, unknown
from fednpg.importing import class_name
from fednpg.presets import Request, unused
from fednpg.runs.folder import RunFolder
from fednpg.storage import RETIRED, earlier_identities, without_retired

MAX_RUNS = 10_000

log = logging.getLogger(__name__)


def read_sweep(study: str | Path | Mapping[str, object], env: Envs | None = None) -> list[Settings]:
    """Every run of a file, or of the same as a dict, checked. `env` stands in for any in it."""
    fixed: Arguments = dict(study) if isinstance(study, Mapping) else read_toml(study)
    path = "the sweep" if isinstance(study, Mapping) else study
    origin = Origin.USER if isinstance(study, Mapping) else Origin.FILE
    grids = fixed.pop("grid", None) or [{}]
    grids = grids if isinstance(grids, list) else [grids]
    if grids == [{}] and (near := get_close_matches("grid", fixed)):
        raise unknown("key", near[0], ["grid"])
    for grid in grids:
        _check_grid(path, grid)
    default = fixed.get("algo", Settings.model_fields["algo"].default)
    algos = [it for grid in grids for it in grid.get("algo", [default])]
    declared = {key for algo in algos if isinstance(algo, str | type) for key in _options(algo)}
    known = [*Settings.model_fields, *OUR_OPTIONS, *declared, "preset", *RETIRED]
    for key in set(fixed).union(*grids).difference(known):
        raise unknown("key", key, [*known, "grid"])
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_RUNS:
        raise InputError(f"{path} has {count:,} runs; the limit is {MAX_RUNS:,}")
    runs, used = [], set[str]()
    notices: dict[str | None, None] = {}
    for grid in grids:
        for values in itertools.product(*grid.values()):
            chosen = _laid_over(fixed, dict(zip(grid, values, strict=True)))
            chosen = without_retired(chosen)
            preset = chosen.pop("preset", None)
            for key in declared - OUR_OPTIONS.keys() - _options(chosen.get("algo", default)):
                chosen.pop(key, None)  # it is another algorithm's
            if env is not None:
                chosen["env"] = env if isinstance(env, str) else None
            request = Request.of(chosen, None, preset)
            runs.append(request.settings())
            sources(runs[-1], env, origin)  # refuses an unknown environment
            used |= chosen.keys() - unused(runs[-1]).keys()
            notices[request.why_no_task_settings()] = None
    for name in sorted(set(fixed).union(*grids) - used - {"preset"}):
        notices[f"{name} has no effect on any run of {path}"] = None
    for notice in filter(None, notices):
        log.warning("%s", notice)
    return runs


def by_folder(runs: Iterable[Settings]) -> dict[str, Settings]:
    """Each distinct run under its folder's name. Of two that differ in length, the longer stays."""
    return {folder_name(run): run for run in sorted(runs, key=lambda run: run.iterations)}


def folder_name(run: Settings, identity: Mapping[str, object] | None = None) -> str:
    """The same for the same run in any sweep, so that a file can grow and keep its results."""
    text = json.dumps(_identity(run) if identity is None else identity, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    task = re.sub(r"[^\w-]+", "-", run.env if isinstance(run.env, str) else "mixed")[:60]
    return f"{task}-{class_name(run.algo)}-n{run.agents}-seed{run.seed}-{digest}"


def stored_name(run: Settings, out: Path) -> str:
    """The folder that holds the run in `out`, whichever release made it."""
    name, identity, asked = folder_name(run), _identity(run), dict(run)
    for earlier in () if (out / name).exists() else earlier_identities(identity, asked):
        with suppress(InputError):  # there is no such run
            stored = dict(RunFolder(out / folder_name(run, earlier)).read_settings())
            # A name that omits a setting may be that of a run with another value of it.
            if all(stored.get(key) == asked[key] for key in identity.keys() - earlier.keys()):
                return folder_name(run, earlier)
    return name


def _identity(run: Settings) -> dict[str, object]:
    """The settings that make it a run of its own, without those at their defaults."""
    fields = kind_of(run.algo).Options.model_fields
    defaults = {key: it.get_default(call_default_factory=True) for key, it in fields.items()}
    usual = {key for key, it in run.options.items() if it == defaults.get(key)}
    return run.model_dump(mode="json", exclude={*INCIDENTAL, *usual}, exclude_defaults=True)


def _laid_over(fixed: Arguments, point: Arguments) -> Arguments:
    """Tables merge, and so do the agents' own, one by one."""
    chosen = merged(fixed, point)
    lists = [layer.get("agent_env_args") for layer in (fixed, point)]
    with suppress(TypeError, ValueError, AttributeError):  # then the grid's stand, or are refused
        chosen["agent_env_args"] = [merged(*pair) for pair in zip(*lists, strict=True)]
    return chosen


def _options(algo: str | type) -> set[str]:
    return set(kind_of(found(algo)).Options.model_fields)


def _check_grid(path: str | Path, grid: object) -> None:
    if not isinstance(grid, dict) or not grid:
        raise InputError(f"{path} has an empty grid; add [grid] and a list, such as seed = [0, 1]")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"{key} in the grid of {path} must be a list of one or more values")
        if len(set(map(repr, values))) < len(values):
            raise InputError(
                f"{key} in the grid of {path} repeats a value; a setting that is itself a list "
                "needs two levels, as in hidden = [[64, 64]]"
            )
