"""The fednpg command. Results go to stdout; progress and errors go to stderr.

Each command is a thin call of a public function. Only the one that is run is imported.
"""

import logging
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING, NoReturn

from fednpg.errors import FedNPGError, InputError, as_printed

if TYPE_CHECKING:
    import typer

COMMANDS = {
    "train": "Train one policy with a federation of agents.",
    "resume": "Carry a run on from its last checkpoint. What no flag changes stays as it was.",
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
_TRAINING = ("train", "serve", "compare")  # they have a flag for each of an algorithm's settings
_INTERRUPTED = 130  # as Typer gives it too


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(ending, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    logger = logging.getLogger("fednpg")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        code = _run()
    except KeyboardInterrupt:
        code = _INTERRUPTED
    except (FedNPGError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    if code == _INTERRUPTED:
        _fail("interrupted; what was saved can be resumed", _INTERRUPTED)
    sys.exit(code)


def application(arguments: list[str]) -> "typer.Typer":
    """The slow imports come only now, when Ctrl-C is handled."""
    import typer

    app = typer.Typer(
        help="Federated reinforcement learning with natural policy gradients.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, text in COMMANDS.items():
        command = _listed
        if name == next((it for it in arguments if it != "--"), None):
            command = getattr(import_module(f"fednpg.cli.{name}"), name)
            if name in _TRAINING:
                from fednpg.cli.options import with_algorithm_flags

                command = with_algorithm_flags(command, arguments)
        app.command(name, help=text)(command)
    return app


def _run() -> int | None:
    app = application(arguments := sys.argv[1:] or ["--help"])
    try:
        code: int | None = app(arguments, "fednpg", standalone_mode=False)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Click's errors, which Typer may have a copy of
            raise
        from fednpg.storage import RETIRED

        flag = getattr(error, "option_name", "").removeprefix("--").removeprefix("no-")
        raise InputError(RETIRED.get(flag.replace("-", "_"), error.format_message())) from None
    return code


def _listed() -> None:
    """It stands in the list of commands for one that is not being run."""


def _fail(cause: str, code: int) -> NoReturn:
    print(as_printed(cause), file=sys.stderr)
    sys.exit(code)
