"""The fednpg command. Results go to stdout; progress and errors go to stderr."""

import logging
import signal
import sys

import typer

from fednpg.cli import certs, evaluate, export, join, report, reproduce, resume, serve, sweep, train
from fednpg.errors import FedNPGError, InputError

app = typer.Typer(
    help="Federated reinforcement learning with natural policy gradients.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    resume.resume,
    evaluate.evaluate,
    export.export,
    sweep.sweep,
    reproduce.reproduce,
    report.report,
    certs.certs,
    serve.serve,
    join.join,
):
    app.command()(command)


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(ending, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    logger = logging.getLogger("fednpg")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        code = app(args=sys.argv[1:] or ["--help"], prog_name="fednpg", standalone_mode=False)
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except (FedNPGError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    else:
        if code == 130:  # typer's code for an interrupt
            _fail("interrupted; what was saved can be resumed", code)
        sys.exit(code)


def _fail(cause: str, code: int) -> None:
    print("fednpg:", *cause.split(), file=sys.stderr)
    sys.exit(code)
