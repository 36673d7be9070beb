"""The command `fednpg certs`."""

from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of


@flags_of(
    fednpg.certs,
    sites=Flag(positional=True, metavar="SITE..."),
    host=Flag(metavar="NAME"),
    sign=Flag(metavar="FILE"),
)
def certs(**arguments: Any) -> None:
    """Write or revoke certificates, and print each path that was written."""
    print(*fednpg.certs(**arguments), sep="\n")
