import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fednpg.cli.sweep import Jobs, conclude
from fednpg.engines.process_setup import cores
from fednpg.storage.files import make_subfolder
from fednpg.studies.grid import by_folder
from fednpg.studies.page import check_page
from fednpg.studies.sweep import run_sweep, samples
from fednpg.studies.tiers import START_SECONDS, iteration_seconds, plan


def reproduce(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the runs and the report go.")],
    tier: Annotated[
        str, typer.Option(metavar="quick|standard|full", help="How much to run.")
    ] = "quick",
    jobs: Jobs = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Print the cost, and stop.")] = False,
) -> None:
    """Run the paper's experiments and draw its figures. Run it again to carry on."""
    experiments, jobs = plan(tier), jobs or cores()
    runs = by_folder(run for wanted in experiments.values() for run in wanted).values()
    seconds = [START_SECONDS + run.iterations * iteration_seconds(run) for run in runs]
    steps = sum(run.iterations * samples(run) for run in runs)
    wait = timedelta(seconds=round(max(sum(seconds) / jobs, *seconds)))
    print(
        f"{tier}: {len(runs)} runs, {steps:,.0f} steps, about {wait} on {jobs} cores",
        file=sys.stdout if estimate else sys.stderr,
    )
    if estimate:
        return
    check_page(out)
    out.mkdir(parents=True, exist_ok=True)
    tally = run_sweep(runs, make_subfolder(out / "runs"), jobs, iteration_seconds)
    from fednpg.studies.paper import write_paper  # Matplotlib is slow to import

    print(write_paper(experiments, out / "runs", out, tier))
    conclude(tally)
