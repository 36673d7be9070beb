"""The call that makes, signs and revokes a federation's certificates."""

from collections.abc import Sequence
from pathlib import Path

from fednpg.errors import InputError, require
from fednpg.storage.files import as_path

MAX_DAYS = 3650


def certs(
    sites: str | Sequence[str] = (),
    *,
    out: str | Path,
    host: str | Sequence[str] = (),
    days: int = 365,
    revoke: bool = False,
    request: bool = False,
    sign: str | Path | None = None,
) -> list[Path]:
    """Write folders of certificates for a server and its sites, and return the paths written.

    Args:
        sites: The sites' names.
        out: Where the folders go.
        host: The server's name or address, as sites dial it. It may have several.
        days: How long the certificates last.
        revoke: Revoke these sites' certificates, instead of writing any.
        request: At a site, make its key and a signing request for the authority.
        sign: At the authority, sign this request, which is from the one site that is named.
    """
    require("cryptography", "sites")
    from fednpg.sites import authority

    names = _as_list(sites)
    hosts = _as_list(host)
    actions = [action for action in (revoke, request, sign) if action]
    if len(actions) > 1:
        raise InputError("give only one of --revoke, --request and --sign")
    if not names and (actions or not hosts):
        raise InputError("name at least one site")
    if not 1 <= days <= MAX_DAYS:
        raise InputError(f"days must be 1 to {MAX_DAYS:,}, not {days}")

    if sign:
        if len(names) > 1:
            raise InputError("--sign takes the name of one site")
        return [authority.sign(as_path(out), names[0], as_path(sign), days)]
    if revoke:
        return [authority.revoke(as_path(out), names)]
    if request:
        return authority.request(as_path(out), names)
    return authority.issue(as_path(out), hosts, names, days)


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
