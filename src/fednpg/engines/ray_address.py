"""Which Ray cluster a run means, and whether it is there. This needs no Ray."""

import os
import socket

from fednpg.config import Settings

LOCAL = "local"  # Ray's name for a new cluster on this machine


def chosen_address(settings: Settings) -> str:
    return settings.ray_address or os.environ.get("RAY_ADDRESS") or LOCAL


def why_unreachable(address: str) -> str | None:
    """Ray itself would retry for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError, ValueError) as error:
        return str(error)
    return None
