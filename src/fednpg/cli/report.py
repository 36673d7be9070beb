"""The command `fednpg report`."""

from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of


@flags_of(
    fednpg.report,
    folders=Flag(positional=True, metavar="DIR..."),
    out=Flag(metavar="FOLDER"),
    x=Flag(metavar="SETTING"),
)
def report(**arguments: Any) -> None:
    """Write a report, and print the path of its page."""
    print(fednpg.report(**arguments))
