"""The fednpg command. Results go to stdout; progress and errors go to stderr.

Each command is a thin call of a public function, whose parameters give it its flags. Only the
command that is run is imported.
"""

import logging
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from fednpg.errors import FedNPGError, InputError, as_printed

if TYPE_CHECKING:
    import typer

    from fednpg.cli.flags import Command

COMMANDS = {
    "train": "Train one policy with a federation of agents.",
    "resume": "Carry a run on from its last checkpoint. What no flag changes stays as it was.",
    "status": "Show how a run or a site is doing, while it runs too.",
    "evaluate": "Run a policy for some episodes, and report their returns and lengths.",
    "export": "Export a policy, with its normaliser and action bounds.",
    "sweep": "Run a grid of settings and seeds. Run it again to carry on after an interruption.",
    "compare": "Should an agent join? Give its return alone, federated, and with a personal part.",
    "reproduce": "Run the paper's experiments and draw its figures. Run it again to carry on.",
    "report": "Compare runs in one page, with figures as PDF, SVG and PNG, and their data as CSV.",
    "certs": "Write certificates for a server and its sites, add sites, or revoke them.",
    "serve": "Be the server of a federation of sites. It needs no environment.",
    "join": "Take part in a federation as one site. It ends by listing what it sent.",
}

# These commands have a flag for each of an algorithm's options.
_TRAINING_COMMANDS = ("train", "serve", "compare")

# The exit codes. Typer gives the last one too, when it catches Ctrl-C itself.
_FAILED = 1
_BAD_INPUT = 2
_INTERRUPTED = 130


def main() -> None:
    """Run the command that `sys.argv` names, and exit. An error of ours is printed as one line."""
    _stop_tidily_on_signals()
    _log_to_stderr()
    try:
        code = _run(sys.argv[1:] or ["--help"])
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except InputError as error:
        _fail(str(error), _BAD_INPUT)
    except (FedNPGError, OSError) as error:
        _fail(str(error), _FAILED)
    if code == _INTERRUPTED:
        _fail("interrupted; what was saved can be resumed", _INTERRUPTED)
    sys.exit(code)


def application(arguments: list[str]) -> "typer.Typer":
    """Build an application that lists every command, and can run the one that `arguments` name."""
    import typer  # The slow imports come only now, when Ctrl-C is handled.

    app = typer.Typer(
        help="Federated reinforcement learning with natural policy gradients.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    chosen = next((argument for argument in arguments if argument != "--"), None)
    for name, text in COMMANDS.items():
        command = _load_command(name, arguments) if name == chosen else _placeholder
        app.command(name, help=text)(command)
    return app


def _load_command(name: str, arguments: list[str]) -> "Command":
    command: Command = getattr(import_module(f"fednpg.cli.{name}"), name)
    if name in _TRAINING_COMMANDS:
        from fednpg.cli.options import with_algorithm_flags

        command = with_algorithm_flags(command, arguments)
    return command


def _placeholder() -> None:
    """Stand in the list of commands for one that is not being run."""


def _stop_tidily_on_signals() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, unless they are ignored, as SIGHUP is under nohup."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def _log_to_stderr() -> None:
    logger = logging.getLogger("fednpg")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _run(arguments: list[str]) -> int | None:
    """Run a command and return its exit code. A mistake in its usage becomes an `InputError`."""
    app = application(arguments)
    try:
        code: int | None = app(arguments, "fednpg", standalone_mode=False)
    except Exception as error:
        # Click's errors are known by this method, because Typer may have its own copy of Click.
        if not hasattr(error, "format_message"):
            raise
        from fednpg.storage import RETIRED

        flag = getattr(error, "option_name", "")
        setting = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        raise InputError(RETIRED.get(setting, error.format_message())) from None
    return code


def _fail(cause: str, code: int) -> NoReturn:
    print(as_printed(cause), file=sys.stderr)
    sys.exit(code)
