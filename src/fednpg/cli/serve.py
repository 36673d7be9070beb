"""The command `fednpg serve`."""

from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of
from fednpg.cli.options import setting_flags
from fednpg.cli.output import print_summary, prints_to_stderr
from fednpg.presets import OF_OWN_AGENTS


@flags_of(
    fednpg.serve,
    without=["callback", "progress"],
    task=Flag(metavar="ENV"),
    spaces=Flag(metavar="ENV", help="An environment with the spaces that sites must have."),
    extra=setting_flags(without=OF_OWN_AGENTS),
)
def serve(**arguments: Any) -> None:
    """Serve a federation of sites until its run ends, and print the run's summary."""
    with prints_to_stderr():
        run = fednpg.serve(**arguments)
    print_summary(run)
