"""Make a command's flags from the signature and the docstring of the public function that it calls.

A parameter gives its flag a name, a type and a default, and its entry under `Args:` gives the help.
So a new parameter needs no change to its command. A `Flag` holds whatever else there is to say.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import typer
from docstring_parser import google

Command = Callable[..., None]


@dataclass(frozen=True, kw_only=True)
class Flag:
    """How a parameter is given on the command line. What is left unset follows from the parameter.

    Attributes:
        positional: Whether the value is given by its position, with no flag before it.
        spelling: The flag as it is typed, if that is not the parameter's name with hyphens.
        metavar: What stands for the value in the help.
        kind: The type to which Typer converts the text. The flag of a list may be repeated.
        parse: A function that turns Typer's value into the function's argument.
        help: The help, if the docstring describes values that only Python can give.
    """

    positional: bool = False
    spelling: str | None = None
    metavar: str | None = None
    kind: object = None
    parse: Callable[[Any], object] | None = None
    help: str | None = None


ENV_ARGUMENT = Flag(
    positional=True,
    metavar="ENV",
    kind=str,
    help="A Gymnasium id, module:Name-v0, a factory as module:function, or a PettingZoo module.",
)
POLICY_ARGUMENT = Flag(positional=True, metavar="DIR", help="A run folder, or a policy file.")
BASELINE = Flag(
    metavar="module:function",
    kind=list[str],
    help="A controller, or 'nothing', as one more column.",
)

# A parameter with one of these names is given in the same way to every command that has it.
_COMMON_FLAGS = {
    "agent": Flag(metavar="K"),
    "algo": Flag(metavar="module:Class"),
    "certs": Flag(metavar="DIR"),
    "config": Flag(metavar="FILE.toml"),
    "env": Flag(metavar="ENV", kind=str, help="An environment, instead of the stored one."),
    "env_python": Flag(metavar="PATH", kind=str),  # A Path would drop the dot of ./python.
    "info": Flag(metavar="KEY"),
    "iteration": Flag(metavar="K"),
    "listen": Flag(metavar="HOST:PORT"),
    "network": Flag(metavar="module:Class"),
    "out": Flag(metavar="DIR"),
    "preset": Flag(metavar="paper|tuned"),
    "wrapper": Flag(metavar="module:Class", kind=list[str]),
}

# The types that Typer reads from text. Of those that a parameter takes, its flag has the first.
_SCALARS = (Path, float, int, bool, str)


def flags_of(
    function: Callable[..., object],
    /,
    *,
    without: Iterable[str] = (),
    extra: Mapping[str, Flag] | None = None,
    **special: Flag,
) -> Callable[[Command], Command]:
    """Make a decorator that gives a command one flag for each named parameter of `function`.

    The command is called with keyword arguments. A flag that was not typed and has no default is
    left out of them, so they can be passed straight to `function`.

    Args:
        function: The public function that the command calls.
        without: The parameters that get no flag, such as callbacks.
        extra: More flags, which `function` takes as `**settings` or the command keeps for itself.
        special: By its name, each parameter whose flag does not follow from the function alone.
    """
    parameters = {
        name: parameter
        for name, parameter in signature(function).parameters.items()
        if name not in without and parameter.kind is not Parameter.VAR_KEYWORD
    }
    unknown = special.keys() - parameters.keys()
    if unknown:
        raise TypeError(f"{function.__name__} has no parameter {', '.join(sorted(unknown))}")

    flags = {name: special.get(name, _COMMON_FLAGS.get(name, Flag())) for name in parameters}
    flags |= extra or {}
    descriptions = _descriptions(function)
    defaults = {}
    for name, parameter in parameters.items():
        flag = flags[name]
        flags[name] = replace(
            flag,
            kind=flag.kind or _kind(parameter.annotation),
            help=flag.help or _with_flags_spelled(descriptions.get(name, ""), name, flags),
        )
        defaults[name] = parameter.default
    return lambda command: with_flags(command, flags, defaults)


def with_flags(
    command: Command, flags: Mapping[str, Flag], defaults: Mapping[str, object]
) -> Command:
    """Wrap `command` in a function whose signature has `flags`, after any that it had already.

    Each flag must have its `kind` and `help`. One with no entry in `defaults` may be left out.
    """

    def run(**values: object) -> None:
        arguments = {name: value for name, value in values.items() if value is not None}
        for name, flag in flags.items():
            if flag.parse and name in arguments:
                arguments[name] = flag.parse(arguments[name])
        command(**arguments)

    parameters = [
        parameter
        for parameter in signature(command).parameters.values()
        if isinstance(parameter.default, typer.models.ParameterInfo)
    ]
    for name, flag in flags.items():
        parameters.append(_typer_parameter(name, flag, defaults.get(name)))
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _typer_parameter(name: str, flag: Flag, default: object) -> Parameter:
    """Describe one flag in the form in which Typer reads it from a signature."""
    if default is Parameter.empty:
        default = ...  # This is Typer's mark of a required value.
    elif default == ():
        default = None

    if flag.positional:
        declared = typer.Argument(default, metavar=flag.metavar, help=flag.help)
    else:
        text = flag.help
        if get_origin(flag.kind) is list:
            text = f"{text} May be repeated."
        # Typer adds --no-name to a switch with no spelling, but one that is off needs no opposite.
        spellings = [_spelling(name, flag)] if flag.spelling or default is False else []
        declared = typer.Option(default, *spellings, metavar=flag.metavar, help=text)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=flag.kind)


def _spelling(name: str, flag: Flag) -> str:
    return flag.spelling or f"--{name.replace('_', '-')}"


def _kind(annotation: object) -> object:
    """Choose a flag's type: a list if the parameter takes several values, or else a scalar."""
    members = _union_members(annotation)
    for member in members:
        if get_origin(member) in (Sequence, Iterable, list):
            (element,) = get_args(member)
            return list[_kind(element)]  # type: ignore[misc]
    return next((scalar for scalar in _SCALARS if scalar in members), str)


def _union_members(annotation: object) -> tuple[object, ...]:
    if get_origin(annotation) in (Union, UnionType):
        return get_args(annotation)
    return (annotation,)


def _descriptions(function: Callable[..., object]) -> dict[str, str]:
    """Read each parameter's description from `Args:`, where one entry may name several."""
    descriptions = {}
    for entry in google.parse(function.__doc__ or "").params:
        text = " ".join((entry.description or "").split())
        for name in entry.arg_name.split(","):
            descriptions[name.strip().lstrip("*")] = text
    return descriptions


def _with_flags_spelled(description: str, described: str, flags: Mapping[str, Flag]) -> str:
    """Write a mention of another parameter as its flag, so `env_python` becomes --env-python."""

    def spelled(mention: re.Match[str]) -> str:
        name = mention[1]
        if name == described or name not in flags or flags[name].positional:
            return mention[0]
        return _spelling(name, flags[name])

    return re.sub(r"`(\w+)`", spelled, description)
