import sys
from pathlib import Path
from typing import Annotated

import typer

import fednpg
from fednpg.cli.options import Jobs
from fednpg.cli.sweep import conclude


def reproduce(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the runs and the report go.")],
    tier: Annotated[
        str, typer.Option(metavar="quick|standard|full", help="How much to run.")
    ] = "quick",
    jobs: Jobs = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Print the cost, and stop.")] = False,
) -> None:
    cost = fednpg.reproduce(out, tier=tier, jobs=jobs, estimate=True).cost
    print(cost, file=sys.stdout if estimate else sys.stderr)
    if not estimate and (done := fednpg.reproduce(out, tier=tier, jobs=jobs)).tally:
        print(done.page)
        conclude(done.tally)
