import json
import logging
import sys
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fednpg.cli.options import EnvArgs, parse_env_args
from fednpg.engines.process_setup import prepare_this_process
from fednpg.errors import AgentError, describe, require
from fednpg.experience.environments import Source, recipe
from fednpg.runs.watchers import LOG_SECONDS


def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The server.")],
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:Name-v0.")],
    certs: Annotated[Path, typer.Option(metavar="DIR", help="This site's folder of certificates.")],
    env_arg: EnvArgs = None,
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
    source = Source(recipe(env), parse_env_args(env_arg))
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    shown = time.monotonic()

    def record(kind: str, size: int) -> None:
        nonlocal shown
        counts[kind] += 1
        sizes[kind] += size
        if file:
            print(
                json.dumps({"time": round(time.time(), 3), "kind": kind, "bytes": size}),
                file=file,
                flush=True,
            )
        if time.monotonic() - shown >= LOG_SECONDS:
            shown = time.monotonic()
            logging.getLogger(__name__).info(
                "sent %d reports, and %s bytes in all", counts["Report"], f"{sizes.total():,}"
            )

    try:
        with ExitStack() as stack, redirect_stdout(sys.stderr):
            file = stack.enter_context(log.open("a")) if log else None
            try:
                task = stack.enter_context(source.make())
            except Exception as error:
                raise AgentError(f"cannot make {env}: {describe(error)}") from error
            site.Site(task, record).run(address, identity, patience)
    finally:
        if counts:
            print(f"{'sent':<10}{'messages':>10}{'bytes':>16}")
        for kind, count in counts.items():
            print(f"{kind:<10}{count:>10,}{sizes[kind]:>16,}")
