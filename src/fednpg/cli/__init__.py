"""The fednpg command. Results go to stdout; progress and errors go to stderr."""

import logging
import signal
import sys
from typing import NoReturn

from fednpg.errors import FedNPGError, InputError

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


def _run() -> int | None:
    """The slow imports come only now, when Ctrl-C is handled."""
    from fednpg.cli.app import application

    arguments = sys.argv[1:] or ["--help"]

    try:
        code: int | None = application(arguments)(arguments, "fednpg", standalone_mode=False)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Click's errors, which Typer may have a copy of
            raise
        raise InputError(error.format_message()) from None
    return code


def _fail(cause: str, code: int) -> NoReturn:
    print("fednpg:", *cause.split(), file=sys.stderr)
    sys.exit(code)
