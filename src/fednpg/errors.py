"""The errors that a user is meant to read. The command prints each as one line."""

import difflib
import re
import traceback
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

TRACEBACK = "\nTraceback of the simulator (most recent call last):\n"  # may follow a message
_LIBRARY_FILE = r"-packages/|/fednpg/|^<"
_LONGEST_BRIEF_MESSAGE = 300  # characters


class FedNPGError(Exception):
    """The base of every error that fednpg raises on purpose."""


class InputError(FedNPGError, ValueError):
    """A setting, file or environment was refused."""


class AgentError(FedNPGError, RuntimeError):
    """An agent failed during a run."""


def as_printed(message: str) -> str:
    """Format an error for the terminal: any simulator's traceback, and then one line."""
    cause, heading, trace = message.partition(TRACEBACK)
    line = " ".join(["fednpg:", *cause.split()])
    return (heading + trace).lstrip() + line


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `known`, with the nearest that is."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.0)
    return InputError(f"unknown {kind} {name!r}; the nearest is {by_lower[nearest[0]]!r}")


def describe(error: BaseException, briefly: bool = False) -> str:
    """Describe an error in one line. Unless it is one of ours, say where it was raised.

    With `briefly`, leave out libraries' frames and their advice, which would bury the cause.
    """
    if isinstance(error, FedNPGError):
        return str(error)
    frames = list(traceback.extract_tb(error.__traceback__))
    if briefly:
        frames = [frame for frame in frames if not re.search(_LIBRARY_FILE, frame.filename)]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    if isinstance(error, SystemExit):
        return f"the environment called sys.exit({error.code!r}){where}"
    # Gymnasium adds all the arguments, with their values, to any TypeError of a constructor.
    text = str(error).partition(" was raised from the environment creator for ")[0]
    if briefly:
        first_line = text.strip().partition("\n")[0]
        text = first_line[:_LONGEST_BRIEF_MESSAGE]
    return f"{type(error).__name__}: {text}{where}"


def require(module: str, extra: str) -> ModuleType:
    """Import a module that only an extra installs, or say how to install that extra."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{error.name or module} is not installed; "
            f"in a checkout of fednpg, run: pip install '.[{extra}]'"
        ) from error
