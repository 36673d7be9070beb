"""The command `fednpg join`."""

from typing import Any

import fednpg
from fednpg.cli.flags import ENV_ARGUMENT, Flag, flags_of
from fednpg.cli.options import ENV_ARG
from fednpg.cli.output import prints_to_stderr
from fednpg.engines.processes import prepare_this_process
from fednpg.sites.record import Joined


@flags_of(
    fednpg.join,
    without=["ended"],
    address=Flag(positional=True, metavar="HOST:PORT"),
    env=ENV_ARGUMENT,
    env_args=ENV_ARG,
    demos=Flag(metavar="FILE|minari:ID|module:function"),
    columns=Flag(metavar="NAME=A,B", kind=list[str]),
    limit=Flag(metavar="KEY=VALUE", kind=list[str]),
    fallback=Flag(metavar="module:function|none"),
    log=Flag(metavar="FILE"),
)
def join(**arguments: Any) -> None:
    """Take part as a site, and list what it sent, even if an error or Ctrl-C ended it."""
    prepare_this_process()
    results: list[Joined] = []
    try:
        with prints_to_stderr():
            fednpg.join(**arguments, ended=results.append)
    finally:
        for joined in results:
            _print_sent(joined)


def _print_sent(joined: Joined) -> None:
    if joined.messages:
        print(f"{'sent':<14}{'messages':>10}{'bytes':>16}")
    for kind, count in joined.messages.items():
        print(f"{kind:<14}{count:>10,}{joined.sizes[kind]:>16,}")
    if joined.saved:
        print(f"saved {joined.path} ({', '.join(joined.saved)})")
