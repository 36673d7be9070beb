"""The command `fednpg sweep`."""

from typing import TYPE_CHECKING, Any

import fednpg
from fednpg.cli.flags import Flag, flags_of
from fednpg.cli.output import prints_to_stderr
from fednpg.errors import AgentError

if TYPE_CHECKING:
    from fednpg.studies.sweeping import Tally


@flags_of(
    fednpg.sweep, study=Flag(positional=True, metavar="FILE.toml", help="Settings, and a [grid].")
)
def sweep(**arguments: Any) -> None:
    """Run a sweep, and print how its runs ended."""
    with prints_to_stderr():
        tally = fednpg.sweep(**arguments)
    conclude(tally)


def conclude(tally: "Tally") -> None:
    """Print how the runs of a sweep ended, and raise an `AgentError` if any of them failed."""
    print(f"{tally.finished} finished, {tally.skipped} done before, {len(tally.failed)} failed")
    for path, cause in tally.failed.items():
        print(f"{path}: {cause}")
    if tally.failed:
        raise AgentError("some runs failed; each has a log.txt")
