"""The call that runs the paper's experiments."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from fednpg.engines.process_setup import cores
from fednpg.storage.files import as_path, make_subfolder
from fednpg.studies.grid import by_folder
from fednpg.studies.page import check_page
from fednpg.studies.sweeping import Tally, run_sweep, samples
from fednpg.studies.tiers import START_SECONDS, iteration_seconds, plan


@dataclass(frozen=True)
class Reproduction:
    cost: str  # an estimate, in words
    page: Path | None = None  # these two are None for an estimate alone
    tally: Tally | None = None


def reproduce(
    out: str | Path, *, tier: str = "quick", jobs: int | None = None, estimate: bool = False
) -> Reproduction:
    """Run the paper's experiments, and draw its figures. Call it again to carry on.

    Args:
        out: Where the runs and the report go.
        tier: "quick", "standard" or "full".
        jobs: Runs at a time. Unset: one per core.
        estimate: Give the cost, and run nothing.
    """
    experiments, jobs, folder = plan(tier), jobs or cores(), as_path(out)
    runs = by_folder(run for wanted in experiments.values() for run in wanted).values()
    seconds = [START_SECONDS + run.iterations * iteration_seconds(run) for run in runs]
    steps = sum(run.iterations * samples(run) for run in runs)
    wait = timedelta(seconds=round(max(sum(seconds) / jobs, *seconds)))
    cost = f"{tier}: {len(runs)} runs, {steps:,.0f} steps, about {wait} on {jobs} cores"
    if estimate:
        return Reproduction(cost)
    check_page(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tally = run_sweep(runs, make_subfolder(folder / "runs"), jobs, iteration_seconds)
    from fednpg.studies.paper import write_paper  # Matplotlib is slow to import

    return Reproduction(cost, write_paper(experiments, folder / "runs", folder, tier), tally)
