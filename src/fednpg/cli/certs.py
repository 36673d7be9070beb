from pathlib import Path
from typing import Annotated

import typer

from fednpg.errors import InputError, require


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
    days: Annotated[
        int, typer.Option(min=1, max=3650, help="How long the certificates last.")
    ] = 365,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Revoke these sites' certificates.")
    ] = False,
) -> None:
    """Write certificates for a server and its sites, add sites, or revoke them."""
    require("cryptography", "sites")
    from fednpg.engines.sites import authority

    if not sites and (revoke or not host):
        raise InputError("name at least one site")
    if revoke:
        print(authority.revoke(out, sites or []))
    else:
        print(*authority.issue(out, host or [], sites or [], days), sep="\n")
