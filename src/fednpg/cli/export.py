from pathlib import Path
from typing import Annotated

import typer

from fednpg.errors import InputError
from fednpg.policy.onnx_export import export_onnx
from fednpg.policy.saved import load


def export(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a policy file.")],
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
) -> None:
    """Export a policy, with its normaliser and action bounds."""
    if onnx.suffix in (".safetensors", ".toml", ".jsonl", ".json"):
        raise InputError(f"{onnx} is named like a file of a run; name it *.onnx")
    export_onnx(load(path), onnx)
    print(onnx)
