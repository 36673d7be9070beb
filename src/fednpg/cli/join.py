import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, TextIO

import typer

from fednpg.cli.env_args import EnvArgs, parse_env_args
from fednpg.cli.stdout import prints_to_stderr
from fednpg.collectors.environments import Source, recipe
from fednpg.config import MAX_STEPS
from fednpg.engines.process_setup import prepare_this_process
from fednpg.errors import require
from fednpg.runs.watchers import LOG_SECONDS
from fednpg.storage.files import check_replaceable


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server.")],
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:Name-v0.")],
    certs: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder of certificates.")],
    env_arg: EnvArgs = None,
    seed: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Makes the site repeatable, so whoever knows or guesses it can replay the site. "
            "Unset: secret.",
        ),
    ] = None,
    min_steps: Annotated[
        int, typer.Option(min=2, max=MAX_STEPS, help="The smallest batch to report on.")
    ] = 64,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append a JSON line for each message sent.")
    ] = None,
    patience: Annotated[
        float, typer.Option(min=0, help="Seconds to keep dialling a server that is down.")
    ] = 3600,
) -> None:
    """Take part in a federation as one site. It ends by listing what it sent."""
    prepare_this_process()
    require("fednpg.engines.sites.hub", "sites")
    from fednpg.engines.sites import credentials, site, wire

    wire.split_address(address)
    identity = credentials.Credentials.read(certs)
    with _tally(log) as tally, prints_to_stderr():
        source = Source(recipe(env), parse_env_args(env_arg))
        with site.Site(source, site.Terms(min_steps, seed), tally.record) as ours:
            ours.run(address, identity, patience)


class _Tally:
    def __init__(self, file: TextIO | None) -> None:
        self._file, self._shown = file, time.monotonic()
        self.counts: Counter[str] = Counter()
        self.sizes: Counter[str] = Counter()

    def record(self, kind: str, size: int) -> None:
        self.counts[kind] += 1
        self.sizes[kind] += size
        if self._file:
            line = {"time": round(time.time(), 3), "kind": kind, "bytes": size}
            print(json.dumps(line), file=self._file, flush=True)
        if time.monotonic() - self._shown >= LOG_SECONDS:
            self._shown, total = time.monotonic(), f"{self.sizes.total():,}"
            text = "sent %d reports, and %s bytes in all"
            logging.getLogger(__name__).info(text, self.counts["Report"], total)


@contextmanager
def _tally(log: Path | None) -> Iterator[_Tally]:
    if log and log.is_file():
        check_replaceable(log, "a site's log", _is_log)
    with ExitStack() as stack:
        tally = _Tally(stack.enter_context(log.open("a")) if log else None)
        try:
            yield tally
        finally:
            if tally.counts:
                print(f"{'sent':<10}{'messages':>10}{'bytes':>16}")
            for kind, count in tally.counts.items():
                print(f"{kind:<10}{count:>10,}{tally.sizes[kind]:>16,}")


def _is_log(path: Path) -> bool:
    with path.open("rb") as file, suppress(ValueError, TypeError):
        return set(json.loads(file.readline(200))) == {"time", "kind", "bytes"}
    return False
