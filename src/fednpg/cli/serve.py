from pathlib import Path
from typing import Annotated, Any

import typer

from fednpg.cli.options import Config, Out, Preset, given, setting_flags
from fednpg.cli.summary import print_summary
from fednpg.presets import Request
from fednpg.relevance import OF_OWN_AGENTS
from fednpg.runs.folder import Port, RunFolder
from fednpg.runs.launch import begin


@setting_flags(without=OF_OWN_AGENTS)
def serve(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="The address to listen on.")],
    certs: Annotated[
        Path, typer.Option(metavar="DIR", help="The server's folder of certificates.")
    ],
    out: Out = None,
    config: Config = None,
    preset: Preset = None,
    task: Annotated[
        str | None, typer.Option(metavar="ENV", help="Which task's settings the preset gives.")
    ] = None,
    **flags: Any,
) -> None:
    """Be the server of a federation of sites. It needs no environment."""
    request = Request.of(given(flags | {"env": task}), config, preset)
    folder = RunFolder.for_new_run(out, request.settings())
    print_summary(begin(folder, request, Port(listen, str(certs.absolute()))))
