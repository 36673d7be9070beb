"""A flag for every setting, made from the settings' model."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from fednpg.config import Settings

Command = Callable[..., None]

RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Unset: a new one under runs/.")
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Settings, which flags override.")
]
Preset = Annotated[
    str | None, typer.Option(metavar="paper|tuned", help="Settings, which the config overrides.")
]

Jobs = Annotated[int | None, typer.Option(help="Runs at a time. Unset: one per core.")]
OtherEnv = Annotated[
    str | None,
    typer.Option("--env", metavar="ENV", help="An environment, instead of the stored one."),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option("--wrapper", metavar="module:Class", help="A Gymnasium wrapper. May be repeated."),
]
Info = Annotated[
    list[str] | None,
    typer.Option(
        "--info",
        metavar="KEY",
        help="An entry of info to report at episodes' ends. May be repeated.",
    ),
]
ENV_HELP = "A Gymnasium id, module:Name-v0, or a factory as module:function."
EnvName = Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_HELP)]

REPEATED = ("wrapper", "info")
WITHOUT_FLAG = ("env", "env_args", "agent_env_args")


def setting_flags(
    without: Iterable[str] = (), defaults: bool = True
) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one option per setting. The model parses their text."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        added = []
        for name, field in Settings.model_fields.items():
            if name not in (*WITHOUT_FLAG, *without):
                default = default_text(field.default) if defaults else ""
                text = f"{field.description} Default: {default}." if default else field.description
                option = typer.Option(None, help=text, metavar="VALUE", show_default=False)
                kind: Any = bool | None if field.annotation in (bool, bool | None) else str | None
                if name in REPEATED:
                    kind, option.help = list[str] | None, f"{text} May be repeated."
                added.append(
                    inspect.Parameter(
                        name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind
                    )
                )
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in own + added
        }
        return command

    return decorate


def default_text(default: Any) -> str:
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
    return "" if default is None else shown


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
