"""The command `fednpg resume`."""

from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of
from fednpg.cli.options import setting_flags
from fednpg.cli.output import print_summary, prints_to_stderr
from fednpg.config import RESUMABLE, Settings


@flags_of(
    fednpg.resume,
    without=["callback", "progress"],
    path=Flag(positional=True, metavar="DIR"),
    from_iteration=Flag(metavar="K"),
    extra=setting_flags(without=Settings.model_fields.keys() - RESUMABLE, show_defaults=False),
)
def resume(**arguments: Any) -> None:
    """Carry a run on, and print its summary."""
    with prints_to_stderr():
        run = fednpg.resume(**arguments)
    print_summary(run)
