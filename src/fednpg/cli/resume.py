from typing import Annotated

import typer

import fednpg
from fednpg.cli.options import RunPath
from fednpg.cli.summary import print_summary


def resume(
    path: RunPath,
    iterations: Annotated[int | None, typer.Option(help="A new total, to extend the run.")] = None,
    workers: Annotated[int | None, typer.Option(help="A new number of workers.")] = None,
) -> None:
    """Carry a run on from its last checkpoint."""
    print_summary(fednpg.resume(path, iterations=iterations, workers=workers))
