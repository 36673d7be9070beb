"""The command `fednpg export`."""

from typing import Any

import fednpg
from fednpg.cli.flags import POLICY_ARGUMENT, Flag, flags_of


@flags_of(fednpg.export, path=POLICY_ARGUMENT, onnx=Flag(metavar="FILE"))
def export(**arguments: Any) -> None:
    """Export a policy, and print the path of the file."""
    print(fednpg.export(**arguments))
