from pathlib import Path
from typing import Annotated, Any

import typer

from fednpg.cli.options import Config, Out, Preset, given, setting_flags
from fednpg.cli.summary import print_summary
from fednpg.errors import InputError
from fednpg.presets import resolve
from fednpg.runs.folder import RunFolder
from fednpg.runs.training import Port, begin

_OWN_AGENTS_ONLY = (
    "engine",
    "workers",
    "eval_every",
    "eval_episodes",
    "ray_address",
    "ray_cpus",
    "ray_gpus",
)


@setting_flags(without=_OWN_AGENTS_ONLY)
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
    settings = resolve(given(flags | {"env": task}), config, preset)
    if settings.eval_every:
        raise InputError("a server has no environment to evaluate in; leave eval_every out")
    folder = RunFolder.for_new_run(out, settings)
    print_summary(begin(folder, settings, Port(listen, str(certs.absolute()))))
