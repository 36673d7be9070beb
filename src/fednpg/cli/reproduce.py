"""The command `fednpg reproduce`."""

import sys
from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of
from fednpg.cli.sweep import conclude


@flags_of(fednpg.reproduce, tier=Flag(metavar="quick|standard|full"))
def reproduce(estimate: bool, **arguments: Any) -> None:
    """Print what the experiments will cost, and then run them unless only that was asked for."""
    cost = fednpg.reproduce(**arguments, estimate=True).cost
    if estimate:
        print(cost)
        return
    print(cost, file=sys.stderr)
    reproduction = fednpg.reproduce(**arguments)
    if reproduction.tally:
        print(reproduction.page)
        conclude(reproduction.tally)
