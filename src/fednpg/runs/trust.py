"""What a stored run may make us do. Its folder may have come from anyone.

It may name installed code, or the user's own, but never brings any. An address in it is obeyed
only if this user chose it, which a seal shows.

A seal is an HMAC under a key that never leaves the user's account, so a folder from someone else
cannot carry one that holds here.
"""

import hmac
import ipaddress
import logging
import os
import secrets
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import platformdirs

from fednpg.config import NETWORKS, NO_DEMOS, Settings, read_toml, validated
from fednpg.errors import InputError
from fednpg.importing import Named, imported, is_installed
from fednpg.policy.saved import Policy
from fednpg.runs.folder import RECORD_FILE, Port, RunFolder
from fednpg.storage.files import as_path

_KEY_BYTES = 32

log = logging.getLogger(__name__)


def seal(claims: Iterable[str]) -> list[str]:
    """Return a seal for each claim.

    With no home to keep a key in there are no seals, and the user repeats the value instead.
    """
    with suppress(OSError):
        key = _key()
        if len(key) == _KEY_BYTES:
            return [hmac.digest(key, claim.encode(), "sha256").hex() for claim in claims]
    return []


def is_sealed(claim: str, seals: Iterable[str]) -> bool:
    """Tell whether one of the seals is this user's seal of the claim."""
    return not set(seal([claim])).isdisjoint(seals)


def _key() -> bytes:
    path = Path(platformdirs.user_state_dir("fednpg", ensure_exists=True), "seal.key")
    if not path.exists():
        # Linking is atomic and never replaces, so runs that start together agree on one key.
        draft = path.with_name(secrets.token_hex(8))
        draft.touch(0o600)
        draft.write_bytes(secrets.token_bytes(_KEY_BYTES))
        with suppress(FileExistsError):
            path.hardlink_to(draft)
        draft.unlink()
    return path.read_bytes()


def seals_of_code(settings: Settings) -> list[str]:
    """Return a seal for each module that the settings name."""
    return seal(_importing(module) for module in _modules(settings))


def seals_of_controllers(names: Iterable[str]) -> list[str]:
    """Return a seal for each controller that a run calls."""
    return seal(map(_calling, names))


def seals_of_places(settings: Settings, port: Port | None) -> list[str]:
    """Return the seal of the address where a run listens, or of its Ray cluster, if it has one."""
    if port is not None:
        return seal([_serving(port)])
    return seal([_joining(settings)] if settings.engine == "ray" else [])


@dataclass(frozen=True)
class Trust:
    """The checks of what one stored run names."""

    folder: RunFolder

    def check_code(self, settings: Settings, typed: Collection[str] = ()) -> None:
        """Raise `InputError` if the settings name code that a stored run may not have us run.

        `typed` is the settings that the user has given in place of the stored ones.
        """
        if settings.network not in (None, *NETWORKS) and "network" not in typed:
            raise InputError(
                f"{self.folder.config} has the network {settings.network!r}, and no stored run "
                "makes fednpg import one; if you trust it, name it with --network"
            )
        if settings.env_python and "env_python" not in typed:
            raise InputError(
                f"{self.folder.config} has its environment in {settings.env_python!r}, and no "
                "stored run chooses an interpreter; name yours with --env-python"
            )
        replaced = {"env", "wrapper", "algo"}.intersection(typed)
        stored = settings.model_copy(update=dict.fromkeys(replaced, ""))
        for module in _modules(stored):
            why = self._why_refused(module, bridged=bool(settings.env_python))
            if why:
                raise InputError(
                    f"{self.folder.config} names the module {module!r}, which {why}. A stored run "
                    "brings no code; if you trust this module, name it with --env, --wrapper "
                    "or --algo"
                )

    def controllers(self) -> tuple[str, ...]:
        """Return the run's fallbacks, or raise `InputError` if the user must give them again."""
        found: list[str] = []
        for name in self.folder.read_record().fallback:
            is_known = name == NO_DEMOS or (name[0] != "<" and self._sealed(_calling(name)))
            if is_known and name.startswith("__main__:"):  # A worker cannot import a script.
                controller = imported(name)
                is_known = controller is not None
                name = Named.of(cast(type, controller), name)
            if not is_known:
                raise InputError(
                    f"the run has the fallback {name!r:.200}, which a resume cannot load; "
                    "give it again with --fallback or fallback=, or go on with --fallback none"
                )
            found.append(name)
        return tuple(found)

    def check_port(self, port: Port) -> None:
        """Raise `InputError` unless this user chose the port, or it is harmless.

        A harmless one is beyond the reach of other machines, and has the user's own certificates.
        """
        harmless = _is_loopback(port.listen) and not self._holds(Path(port.certs))
        if not (harmless or self._sealed(_serving(port))):
            raise InputError(
                f"{self.folder.record} says to listen on {port.listen!r} with {port.certs!r}, and "
                "nothing shows that you chose that; give both --listen and --certs"
            )

    def chose_ray(self, settings: Settings) -> bool:
        """Tell whether this user chose the Ray cluster that the settings name."""
        return self._sealed(_joining(settings))

    def _why_refused(self, module: str, bridged: bool) -> str | None:
        """Return why the module may not be imported, or None if it may."""
        package, *submodules = module.split(".")
        if package in sys.stdlib_module_names or "__main__" in submodules:
            return "is not an environment's or an algorithm's"
        for root in _roots(package, bridged):
            if self._holds(root):
                return "is in the run's folder"
            for depth in range(len(submodules) + 1):
                if root.joinpath(*submodules[:depth], RECORD_FILE).exists():
                    return "is in a run's folder"
            # An archive can hold a run and, around it, a package.
            around = self.folder.path.resolve().is_relative_to(root.resolve())
            if around and not self._sealed(_importing(module)):
                return "is in a folder around the run's"
        return None

    def _holds(self, path: Path) -> bool:
        """Tell whether the path is in the folder, or is reached through a link that is."""
        home = self.folder.path.resolve()
        return any(step.resolve().is_relative_to(home) for step in (path, *path.absolute().parents))

    def _sealed(self, claim: str) -> bool:
        return is_sealed(claim, self.folder.read_record().seals)


def stored_run(config: str | Path | None, typed: Collection[str]) -> RunFolder | None:
    """Return the run whose config this is, if any, after checking all that it names.

    `typed` is the settings that the user has given in place of the stored ones.
    """
    if config is None:
        return None
    folder = RunFolder(as_path(config).parent)
    if as_path(config) != folder.config or not folder.record.exists():
        return None
    stored = validated(Settings, read_toml(config))
    Trust(folder).check_code(stored, typed)
    if stored.demos and "demos" not in typed:
        raise InputError(
            f"{config} has demos, and no stored run makes fednpg read a file or import a "
            "function; name them with --demos, or give --demos none"
        )
    if stored.delta_schedule:
        raise InputError(
            f"{config} had a function as delta, which is never saved; delete that line"
        )
    if set(stored.fallback) - {NO_DEMOS} and "fallback" not in typed:
        raise InputError(
            f"{config} has a fallback, and no stored run makes fednpg import a function; "
            "name it with --fallback, or give --fallback none"
        )
    return folder


def _modules(settings: Settings) -> set[str]:
    ids = (settings.env,) if isinstance(settings.env, str) else settings.env or ()
    names = (*ids, *settings.wrapper, settings.algo)
    return {name.rpartition(":")[0] for name in names} - {"", "__main__"}


def _roots(package: str, bridged: bool) -> Iterator[Path]:
    """Yield the file or folders that importing a package could run. Finding them runs nothing."""
    specs = []
    with suppress(ValueError):  # A module that was made in memory has no spec.
        specs.append(find_spec(package))
    if bridged or not is_installed(package):  # Another interpreter may lack what ours has.
        specs.append(PathFinder.find_spec(package, [os.getcwd()]))
    for spec in filter(None, specs):
        if spec.submodule_search_locations:
            yield from map(Path, spec.submodule_search_locations)
        elif spec.origin:
            yield Path(spec.origin)


# The next four functions word the claims. Stored seals hold only while that wording stays.
def _importing(module: str) -> str:
    return f"import {module}"


def _calling(controller: str) -> str:
    return f"call {controller}"


def _serving(port: Port) -> str:
    return f"serve {port.listen!r} {port.certs!r}"


def _joining(settings: Settings) -> str:
    return f"ray {settings.ray_address!r}"


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_wrappers(policy: Policy, settings: Settings, chosen: bool) -> None:
    """Refuse to use a policy without the wrappers that it was trained under, unless that is meant.

    `chosen` is whether the user has named the wrappers, or has a factory that may apply them.
    """
    if not policy.wrappers or policy.wrappers == settings.wrapper:
        return
    if not settings.wrapper and not chosen:
        flags = " ".join(f"--wrapper {name}" for name in policy.wrappers)
        raise InputError(
            f"the policy was trained under wrappers, and no file makes fednpg import one; "
            f"if you trust them, give {flags:.500}, or else give a factory as the environment"
        )
    log.warning("the policy was trained under the wrappers %.500s", ", ".join(policy.wrappers))
