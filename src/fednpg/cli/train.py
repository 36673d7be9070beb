"""The command `fednpg train`."""

from typing import Any

import fednpg
from fednpg.cli.flags import ENV_ARGUMENT, flags_of
from fednpg.cli.options import ENV_ARG_FLAGS, setting_flags
from fednpg.cli.output import print_summary, prints_to_stderr


@flags_of(
    fednpg.train,
    without=["callback", "progress"],
    env=ENV_ARGUMENT,
    extra=ENV_ARG_FLAGS | setting_flags(),
)
def train(**arguments: Any) -> None:
    """Train a policy, and print the run's summary."""
    with prints_to_stderr():
        run = fednpg.train(**arguments)
    print_summary(run)
