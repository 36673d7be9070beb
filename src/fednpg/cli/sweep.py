from pathlib import Path
from typing import Annotated

import typer

from fednpg.cli.stdout import prints_to_stderr
from fednpg.errors import AgentError
from fednpg.studies.grid import read_sweep
from fednpg.studies.sweep import Tally, run_sweep

Jobs = Annotated[int | None, typer.Option(min=1, help="Runs at a time. Unset: one per core.")]


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="Settings, and a [grid].")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the run folders go.")],
    jobs: Jobs = None,
) -> None:
    """Run a grid of settings and seeds. Run it again to carry on after an interruption."""
    with prints_to_stderr():
        runs = read_sweep(file)
    conclude(run_sweep(runs, out, jobs))


def conclude(tally: Tally) -> None:
    print(f"{tally.finished} finished, {tally.skipped} done before, {len(tally.failed)} failed")
    for path, cause in tally.failed.items():
        print(f"{path}: {cause}")
    if tally.failed:
        raise AgentError("some runs failed; each has a log.txt")
