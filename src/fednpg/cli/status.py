"""The command `fednpg status`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import fednpg
from fednpg.cli.flags import Flag, flags_of
from fednpg.federation.standing import Standing
from fednpg.runs.status import Status

Column = Callable[[Standing], str | None]  # It gives an agent's cell, or None if that is unknown.


@flags_of(
    fednpg.status,
    path=Flag(positional=True, metavar="DIR"),
    extra={"as_json": Flag(spelling="--json", kind=bool, help="Print JSON instead of a table.")},
)
def status(as_json: bool = False, **arguments: Any) -> None:
    """Print how a run or a site is doing, as a table with a row for each agent, or as JSON."""
    found = fednpg.status(**arguments)
    if as_json:
        print(json.dumps(asdict(found)))
        return
    print(_headline(found))
    _print_table(found.agents, _columns(found))
    for agent in found.agents:
        for notice in agent.notices():
            name = f"agent {agent.name}" if found.kind == "run" else agent.name
            print(_printable(f"{name}: {notice}"))


def _headline(found: Status) -> str:
    state = "running" if found.running else "not running"
    progress = f"{found.iteration:,} batches"
    if found.kind != "site":
        total = f" of {found.iterations:,}" if found.iterations else ""
        progress = f"iteration {found.iteration:,}{total}"
    if found.went_back_to is not None:
        progress += f", gone back to the policy of iteration {found.went_back_to}"
    mean = "" if found.return_mean is None else f", return {found.return_mean:.5g}"
    return f"{found.kind}, {state}: {progress}{mean}"


def _columns(found: Status) -> dict[str, Column]:
    columns: dict[str, Column] = {
        "agent": lambda agent: agent.name,
        "connected": lambda agent: ("yes" if agent.connected else "no") if found.running else None,
        "return": lambda agent: _number(agent.return_mean),
        "controller": lambda agent: _number(agent.controller_return),
        "ahead": _ahead,
        "fallbacks": lambda agent: _share(agent.fallback_share),
        "taken back": lambda agent: _share(agent.taken_back or None),
        "overridden": lambda agent: _share(agent.overridden),
    }
    for key in dict.fromkeys(key for agent in found.agents for key in agent.costs):
        titles = {"mean": key, "limit": f"{key} limit", "worst": f"{key} worst"}
        columns |= {title: partial(_cost, key, part) for part, title in titles.items()}
    return columns


def _print_table(agents: Sequence[Standing], columns: dict[str, Column]) -> None:
    """Print the columns that have something to say of some agent."""
    table: list[list[str]] = []
    for title, column in columns.items():
        cells = [column(agent) for agent in agents]
        if any(cells):
            texts = [_printable(text or "-") for text in (title, *cells)]
            width = max(map(len, texts))
            table.append([text.rjust(width) if table else text.ljust(width) for text in texts])
    for row in zip(*table, strict=True):
        print(*row, sep="  ")


def _ahead(agent: Standing) -> str | None:
    return {True: "yes", False: "not yet", None: None}[agent.is_ahead]


def _cost(key: str, part: str, agent: Standing) -> str | None:
    return _number(getattr(agent.costs[key], part)) if key in agent.costs else None


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.5g}"


def _share(value: float | None) -> str | None:
    return None if value is None else f"{value:.0%}"


def _printable(text: str) -> str:
    """Keep a name from a file or a remote site from steering the terminal."""
    return text if text.isprintable() else repr(text)
