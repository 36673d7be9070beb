"""A sweep file: settings at the top, and one or more grids of lists laid over them."""

import hashlib
import itertools
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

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

Grid = dict[str, list[Any]]  # the values of each setting that varies

log = logging.getLogger(__name__)


def read_sweep(study: str | Path | Mapping[str, object], env: Envs | None = None) -> list[Settings]:
    """Check a sweep file, or the same as a dict, and return the settings of each of its runs.

    `env` stands in for any environment that the study names.
    """
    fixed: Arguments = dict(study) if isinstance(study, Mapping) else read_toml(study)
    path = "the sweep" if isinstance(study, Mapping) else study
    origin = Origin.USER if isinstance(study, Mapping) else Origin.FILE
    grids = _pop_grids(fixed, path)
    keys = set(fixed).union(*grids)
    default_algo = fixed.get("algo", Settings.model_fields["algo"].default)
    options = _options_of_all(grids, default_algo)
    known = [*Settings.model_fields, *OUR_OPTIONS, *options, "preset", *RETIRED]
    for key in keys.difference(known):
        raise unknown("key", key, [*known, "grid"])
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    if count > MAX_RUNS:
        raise InputError(f"{path} has {count:,} runs; the limit is {MAX_RUNS:,}")

    runs = []
    used = {"preset"}
    notices = []
    for point in _points(grids):
        chosen = without_retired(_laid_over(fixed, point))
        preset = chosen.pop("preset", None)
        own_options = _options(chosen.get("algo", default_algo))
        for key in options - OUR_OPTIONS.keys() - own_options:
            chosen.pop(key, None)  # The option is another algorithm's.
        if env is not None:
            chosen["env"] = env if isinstance(env, str) else None
        request = Request.of(chosen, None, preset)
        run = request.settings()
        sources(run, env, origin)  # This refuses an unknown environment.
        runs.append(run)
        used |= chosen.keys() - unused(run).keys()
        notices.append(request.why_no_task_settings())

    notices += [f"{name} has no effect on any run of {path}" for name in sorted(keys - used)]
    for notice in dict.fromkeys(filter(None, notices)):
        log.warning("%s", notice)
    return runs


def by_folder(runs: Iterable[Settings]) -> dict[str, Settings]:
    """Return each distinct run under its folder's name. Of two lengths, the longer stays."""
    return {folder_name(run): run for run in sorted(runs, key=lambda run: run.iterations)}


def folder_name(run: Settings, identity: Mapping[str, object] | None = None) -> str:
    """Name a run's folder, in the same way in any sweep, so a file can grow and keep its results.

    `identity` is the settings that an earlier release made the name from.
    """
    text = json.dumps(_identity(run) if identity is None else identity, sort_keys=True)
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    task = re.sub(r"[^\w-]+", "-", run.env if isinstance(run.env, str) else "mixed")[:60]
    return f"{task}-{class_name(run.algo)}-n{run.agents}-seed{run.seed}-{digest}"


def stored_name(run: Settings, out: Path) -> str:
    """Return the name of the folder that holds the run in `out`, whichever release made it."""
    name = folder_name(run)
    if (out / name).exists():
        return name
    identity = _identity(run)
    asked = dict(run)
    for earlier in earlier_identities(identity, asked):
        earlier_name = folder_name(run, earlier)
        with suppress(InputError):  # There is no such run.
            stored = dict(RunFolder(out / earlier_name).read_settings())
            # A name that omits a setting may be that of a run with another value of it.
            omitted = identity.keys() - earlier.keys()
            if all(stored.get(key) == asked[key] for key in omitted):
                return earlier_name
    return name


def _identity(run: Settings) -> dict[str, object]:
    """Return the settings that make it a run of its own, without those at their defaults."""
    fields = kind_of(run.algo).Options.model_fields
    defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    at_default = {key for key, value in run.options.items() if value == defaults.get(key)}
    return run.model_dump(mode="json", exclude={*INCIDENTAL, *at_default}, exclude_defaults=True)


def _pop_grids(study: Arguments, path: str | Path) -> list[Grid]:
    """Take the grids out of a study, and check them."""
    grids = study.pop("grid", None) or [{}]
    if not isinstance(grids, list):
        grids = [grids]
    if grids == [{}]:
        for misspelt in get_close_matches("grid", study):
            raise unknown("key", misspelt, ["grid"])
    for grid in grids:
        _check_grid(path, grid)
    return list(grids)


def _points(grids: Sequence[Grid]) -> Iterator[Arguments]:
    """Yield every combination of each grid's values."""
    for grid in grids:
        for values in itertools.product(*grid.values()):
            yield dict(zip(grid, values, strict=True))


def _laid_over(fixed: Arguments, point: Arguments) -> Arguments:
    """Lay a grid's point over the fixed settings. Tables merge, and so do each agent's own."""
    chosen = merged(fixed, point)
    lists = [layer.get("agent_env_args") for layer in (fixed, point)]
    # Where the two lists do not pair up, the grid's stands, or is refused later.
    with suppress(TypeError, ValueError, AttributeError):
        chosen["agent_env_args"] = [merged(*pair) for pair in zip(*lists, strict=True)]
    return chosen


def _options_of_all(grids: Sequence[Grid], default_algo: object) -> set[str]:
    """Return the names of the options of every algorithm in the study."""
    algos = [algo for grid in grids for algo in grid.get("algo", [default_algo])]
    return {key for algo in algos if isinstance(algo, str | type) for key in _options(algo)}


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
