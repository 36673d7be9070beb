from typing import Annotated, Any

import typer

import fednpg
from fednpg.cli.options import Config, EnvArgs, Out, Preset, given, parse_env_args, setting_flags
from fednpg.cli.summary import print_summary


@setting_flags()
def train(
    env: Annotated[
        str | None, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:Name-v0.")
    ] = None,
    out: Out = None,
    config: Config = None,
    preset: Preset = None,
    env_arg: EnvArgs = None,
    **flags: Any,
) -> None:
    """Train one policy with a federation of agents."""
    settings = given(flags | {"env_args": parse_env_args(env_arg) or None})
    print_summary(fednpg.train(env, out=out, config=config, preset=preset, **settings))
