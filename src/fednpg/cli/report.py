from pathlib import Path
from typing import Annotated

import typer

from fednpg.studies.groups import find_records


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders of runs.")
    ],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the report goes.")],
    target: Annotated[
        float | None,
        typer.Option(help="The return whose cost is tabulated. Unset: 90% of the way to the best."),
    ] = None,
) -> None:
    """Compare runs in one page, with figures as PNG and the table as CSV."""
    records = find_records(folders)
    from fednpg.studies.comparison import write_report  # Matplotlib is slow to import

    print(write_report(records, out, target))
