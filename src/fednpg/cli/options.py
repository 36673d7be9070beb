"""A flag for every setting, made from the settings' model, and `--env-arg` as people type it."""

import argparse
import ast
import inspect
import re
import tomllib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from fednpg.algorithms.catalogue import ALGORITHMS, OUR_OPTIONS, found, kind_of
from fednpg.arguments import Arguments, merged, restored
from fednpg.cli.output import prints_to_stderr
from fednpg.config import ARGUMENTS, Settings
from fednpg.errors import InputError
from fednpg.presets import Request
from fednpg.runs.trust import stored_run

EnvArgs = Annotated[
    list[str] | None,
    typer.Option(
        "--env-arg", metavar="KEY=VALUE", help="An argument of the environment. May be repeated."
    ),
]
EvalEnvArgs = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="The same, for evaluation alone: held-out data."),
]

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_AMBIGUOUS = {
    r"(?s)[\[({\"'].*": "starts like a list, a table or a quotation, but is not one",
    rf"{_NUMBER}(\s*,\s*{_NUMBER})+,?": "could be one number or several; for several use brackets",
    r"[-+]?0\d+": "could be a number or text; for a number drop the leading zeros",
}


def parse_env_args(pairs: list[str] | None) -> Arguments:
    """A dotted key reaches into a table."""
    layers = []
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not all(key.split(".")):
            raise InputError("--env-arg takes KEY=VALUE, with no space around the sign")
        value = _value(key, text)
        for name in reversed(key.split(".")):
            value = {name: value}
        layers.append(restored(value, "env_args"))
    return merged(*layers)


def _value(key: str, text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    enclosed = text.startswith(tuple("[({\"'"))
    # Both languages would drop what follows a # or a line break.
    if enclosed or not re.search(r"[#\n]", text):
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return tomllib.loads(f"value = {text}")["value"]
    if enclosed or re.fullmatch(_NUMBER, text):
        with (
            suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.literal_eval(_Words().visit(ast.parse(text, mode="eval")))
    for pattern, why in _AMBIGUOUS.items():
        if re.fullmatch(pattern, text):
            raise InputError(f"""the value of --env-arg {key} {why}. For text, write {key}='"…"'""")
    return text


class _Words(ast.NodeTransformer):
    """Lets a Python literal hold JSON's true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node


Command = Callable[..., None]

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
EnvPython = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="The simulator's own Python, or virtual environment."),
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
Algo = Annotated[
    str | None,
    typer.Option(metavar="module:Class", help="Your copy of the algorithm, if it is not ours."),
]
Network = Annotated[
    str | None,
    typer.Option(metavar="module:Class", help="Your copy of the network, if it is not ours."),
]
AgentNumber = Annotated[
    int | None, typer.Option(metavar="K", help="With --personal, the agent whose policy it is.")
]
ENV_HELP = "A Gymnasium id, module:Name-v0, a factory as module:function, or a PettingZoo module."
EnvName = Annotated[str | None, typer.Argument(metavar="ENV", help=ENV_HELP)]

REPEATED = ("wrapper", "info", "demos")
WITHOUT_FLAG = ("env", *ARGUMENTS)


def setting_flags(
    without: Iterable[str] = (), defaults: bool = True
) -> Callable[[Command], Command]:
    """Give a command that takes `**flags` one option per setting. The model parses their text."""

    def decorate(command: Command) -> Command:
        own = list(inspect.signature(command).parameters.values())[:-1]
        fields = Settings.user_fields().items()
        added = [
            _flag(name, field, _help(field, defaults))
            for name, field in fields
            if name not in (*WITHOUT_FLAG, *without)
        ]
        return _signed(command, own + added)

    return decorate


def with_algorithm_flags(command: Command, arguments: Sequence[str]) -> Command:
    """Add the settings of the algorithm that the arguments choose, and those of ours."""
    own = kind_of(_algorithm(arguments)).Options.model_fields
    flags = [_flag(name, field, _help(field, True)) for name, field in own.items()]
    for name, kind in OUR_OPTIONS.items():
        if name not in own:
            users = [algo for algo, it in ALGORITHMS.items() if name in it.Options.model_fields]
            field = kind.Options.model_fields[name]
            flags.append(_flag(name, field, f"Of {', '.join(users)}. {field.description}"))
    parameters = inspect.signature(command).parameters.values()
    return _signed(lambda **given: command(**given), [*parameters, *flags])


def _algorithm(arguments: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--algo")
    parser.add_argument("--config")
    algo = config = None
    with suppress(argparse.ArgumentError):  # Typer then says what is wrong
        known, _ = parser.parse_known_args(arguments)
        algo, config = known.algo, known.config
    if algo is None and config is not None:
        algo = Request.of({}, config, None).chosen.get("algo")
        stored_run(config, ("env", "wrapper", "network", "demos", "env_python"))
    with prints_to_stderr():
        return found(algo or Settings.model_fields["algo"].default)


def _help(field: FieldInfo, with_default: bool) -> str:
    default = default_text(field.get_default(call_default_factory=True)) if with_default else ""
    return f"{field.description or ''} {f'Default: {default}.' * bool(default)}".strip()


def _flag(name: str, field: FieldInfo, text: str) -> inspect.Parameter:
    kind: object = bool | None if field.annotation in (bool, bool | None) else str | None
    if name in REPEATED:
        kind, text = list[str] | None, f"{text} May be repeated."
    option = typer.Option(None, help=text, metavar="VALUE", show_default=False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


def _signed(command: Command, parameters: list[inspect.Parameter]) -> Command:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {it.name: it.annotation for it in parameters}
    return command


def default_text(default: object) -> str:
    shown = ",".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
    return "" if default is None else shown


def given(flags: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
