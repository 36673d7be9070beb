from pathlib import Path
from typing import Annotated

import typer

import fednpg


def certs(
    sites: Annotated[
        list[str] | None, typer.Argument(metavar="SITE...", help="The sites' names.")
    ] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the folders go.")],
    host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The server's name or address, as sites dial it. May be repeated."
        ),
    ] = None,
    days: Annotated[int, typer.Option(help="How long the certificates last.")] = 365,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Revoke these sites' certificates.")
    ] = False,
    request: Annotated[
        bool, typer.Option("--request", help="At a site: make its key, and a signing request.")
    ] = False,
    sign: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Sign the named site's request.")
    ] = None,
) -> None:
    written = fednpg.certs(
        sites or (), out=out, host=host or (), days=days, revoke=revoke, request=request, sign=sign
    )
    print(*written, sep="\n")
