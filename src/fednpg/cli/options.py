"""Make a flag for each setting and each of an algorithm's options, from their pydantic models."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic.fields import FieldInfo

from fednpg.algorithms.catalogue import ALGORITHMS, OUR_OPTIONS, found, kind_of
from fednpg.cli.env_args import parse_env_args
from fednpg.cli.flags import Command, Flag, with_flags
from fednpg.cli.output import prints_to_stderr
from fednpg.config import ARGUMENTS, Settings
from fednpg.presets import Request
from fednpg.runs.trust import stored_run

# `setting_flags` leaves these settings out, because a single VALUE cannot give them.
WITHOUT_FLAG = ("env", *ARGUMENTS)
_REPEATED = ("wrapper", "info", "demos", "columns", "fallback", "limit")

ENV_ARG = Flag(
    spelling="--env-arg",
    metavar="KEY=VALUE",
    kind=list[str],
    parse=parse_env_args,
    help="An argument of the environment.",
)
ENV_ARG_FLAGS = {
    "env_args": ENV_ARG,
    "eval_env_args": replace(
        ENV_ARG, spelling="--eval-env-arg", help="The same, for evaluation alone: held-out data."
    ),
}


def setting_flags(without: Iterable[str] = (), show_defaults: bool = True) -> dict[str, Flag]:
    """Make a flag for each setting that is not in `without`. `Settings` later parses their text."""
    left_out = {*WITHOUT_FLAG, *without}
    return {
        name: _flag(name, field, _help(field, show_defaults))
        for name, field in Settings.user_fields().items()
        if name not in left_out
    }


def with_algorithm_flags(command: Command, arguments: Sequence[str]) -> Command:
    """Give `command` the options of the algorithm that `arguments` choose, and those of ours."""
    chosen = kind_of(_chosen_algorithm(arguments))
    flags = {
        name: _flag(name, field, _help(field, show_default=True))
        for name, field in chosen.Options.model_fields.items()
    }
    for name, algorithm in OUR_OPTIONS.items():
        if name not in flags:
            field = algorithm.Options.model_fields[name]
            users = [algo for algo, kind in ALGORITHMS.items() if name in kind.Options.model_fields]
            flags[name] = _flag(name, field, f"Of {', '.join(users)}. {field.description}")
    return with_flags(command, flags, defaults={})


def default_text(default: object) -> str:
    """Write a setting's default as it would be typed. A default of None gives an empty string."""
    if default is None:
        return ""
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return str(default).lower()


def _chosen_algorithm(arguments: Sequence[str]) -> str:
    """Find the algorithm that --algo or the config names, before Typer parses `arguments`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--algo")
    parser.add_argument("--config")
    typed = argparse.Namespace(algo=None, config=None)
    with suppress(argparse.ArgumentError):  # Typer then says what is wrong.
        typed, _ = parser.parse_known_args(arguments)

    algo = typed.algo
    if algo is None and typed.config is not None:
        algo = Request.of({}, typed.config, None).chosen.get("algo")
        # A stored run must be trusted before its algorithm is imported. The rest of the code that
        # it names is checked later, once it is known which flags replace it.
        stored_run(typed.config, ("env", "wrapper", "network", "demos", "fallback", "env_python"))
    with prints_to_stderr():
        return found(algo or Settings.model_fields["algo"].default)


def _help(field: FieldInfo, show_default: bool) -> str:
    text = field.description or ""
    if show_default:
        default = default_text(field.get_default(call_default_factory=True))
        if default:
            text += f" Default: {default}."
    return text.strip()


def _flag(name: str, field: FieldInfo, text: str) -> Flag:
    kind: object = str
    if name in _REPEATED:
        kind = list[str]
    elif field.annotation in (bool, bool | None):
        kind = bool
    return Flag(metavar="VALUE", kind=kind, help=text)
