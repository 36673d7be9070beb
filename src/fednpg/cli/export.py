from pathlib import Path
from typing import Annotated

import typer

import fednpg


def export(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a policy file.")],
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
) -> None:
    """Export a policy, with its normaliser and action bounds."""
    print(fednpg.export(path, onnx))
