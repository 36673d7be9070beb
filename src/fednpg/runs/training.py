"""Starting and resuming runs. All input is checked before a file is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fednpg.arrays import Tree, load_tree
from fednpg.config import Learning, Settings, validated
from fednpg.engines.base import Engine
from fednpg.engines.local import LocalEngine
from fednpg.errors import InputError, require
from fednpg.experience.environments import EnvLike, Source, sources
from fednpg.federation.protocol import Protocol
from fednpg.federation.server import Server
from fednpg.policy.saved import load
from fednpg.policy.spaces import Spaces
from fednpg.presets import resolve
from fednpg.runs.curve import draw_curve
from fednpg.runs.folder import RunFolder
from fednpg.runs.loop import Callback, Loop, Run
from fednpg.runs.metrics import Metrics, read_metrics

Envs = EnvLike | Sequence[EnvLike]

MAX_TOTAL_PARAMETERS = 2 * 10**9  # agents × d


@dataclass(frozen=True)
class Port:
    """Where a server meets its sites, and its folder of certificates. It is kept in run.json."""

    listen: str
    certs: str


Agents = Sequence[Source] | Port  # the owner's own environments, or other owners' sites


def train(
    env: Envs | None = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Run:
    """Train one policy with a federation of agents.

    Args:
        env: A Gymnasium id or a factory, or a list with one of either per agent.
        out: The run folder. By default, a new one under `runs/`.
        config: A TOML file of settings.
        preset: "paper" or "tuned".
        callback: Called with each iteration's `Metrics`. Returning False stops the run.
        progress: Whether to show progress on stderr.
        settings: Any setting, such as `agents=8`. These override the config, and it the preset.
    """
    if isinstance(env, Sequence) and not isinstance(env, str):
        settings.setdefault("agents", len(env))
        settings["env"] = tuple(env) if all(isinstance(one, str) for one in env) else None
    elif env is not None:
        settings["env"] = env if isinstance(env, str) else None
    resolved = resolve(settings, config, preset)
    environments = sources(resolved, env)
    folder = RunFolder.for_new_run(out, resolved)
    return begin(folder, resolved, environments, callback, progress)


def resume(
    path: str | Path,
    *,
    iterations: int | None = None,
    env: Envs | None = None,
    workers: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Carry a run on from its last checkpoint, exactly as if it had never stopped.

    Args:
        path: The run folder.
        iterations: A new total, to extend the run.
        env: The factories again, if the run was started with some.
        workers: A new number of workers, which does not change the result.
    """
    folder = RunFolder(path)
    changes = {"iterations": iterations, "workers": workers}
    settings = folder.read_settings(
        **{name: value for name, value in changes.items() if value is not None}
    )
    if served := folder.read_record().get("serve"):
        return carry_on(folder, settings, Port(**served), callback, progress)
    if settings.env is None and env is None:
        raise InputError(
            f"{path} was started with a factory: call fednpg.resume(path, env=factory)"
        )
    return carry_on(folder, settings, sources(settings, env), callback, progress)


def begin(
    folder: RunFolder,
    settings: Settings,
    agents: Agents,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """A new run on any engine."""
    start = None
    if settings.init_policy is not None:
        start = load(settings.init_policy)
        settings = validated(Settings, settings.model_dump() | start.architecture)
    if settings.tensorboard:
        require("tensorboardX", "tensorboard")
    with _engine(folder, settings, agents) as engine:
        protocol = _protocol(settings, engine, start.spaces if start else None)
        engine.start(protocol, {})
        with folder.locked():
            folder.check_unused()
            if start is not None:
                start.save(folder.start)
            notes = {"serve": vars(agents)} if isinstance(agents, Port) else {}
            folder.create(settings, protocol.network.size, **notes)
            server = Server(settings, protocol, engine, start)
            run = Loop(folder, settings, engine, server, _own(agents), []).run(callback, progress)
    return _drawn(run)


def carry_on(
    folder: RunFolder, settings: Settings, agents: Agents, callback: Callback | None, progress: bool
) -> Run:
    """An existing run on any engine. With no checkpoint yet, it starts over."""
    with folder.locked():
        start = load(folder.start) if settings.init_policy is not None else None
        saved, spaces, history = _read_checkpoint(folder, settings)
        with _engine(folder, settings, agents) as engine:
            protocol = _protocol(settings, engine, spaces or (start.spaces if start else None))
            engine.start(protocol, saved.pop("engine", {}))
            server = Server(settings, protocol, engine, start)
            if saved:
                server.restore(saved.pop("server"))
            folder.write_settings(settings)
            loop = Loop(folder, settings, engine, server, _own(agents), history)
            run = loop.run(callback, progress)
    return _drawn(run)


def _own(agents: Agents) -> Sequence[Source]:
    return () if isinstance(agents, Port) else agents


def _engine(folder: RunFolder, settings: Settings, agents: Agents) -> Engine:
    engine: Engine
    if isinstance(agents, Port):
        sites = require("fednpg.engines.sites.engine", "sites")
        engine = sites.SitesEngine(settings, agents.listen, Path(agents.certs), folder.sites)
    elif settings.engine == "ray":
        engine = require("fednpg.engines.ray_cluster", "ray").RayEngine(settings, agents)
    else:
        engine = LocalEngine(settings, agents)
    return engine


def _protocol(settings: Settings, engine: Engine, expected: Spaces | None) -> Protocol:
    spaces = engine.open(expected)
    if expected is not None and spaces != expected:
        raise InputError(f"the saved policy has {expected}, but the environment has {spaces}")
    protocol = Protocol(settings.learning, spaces)
    if settings.agents * protocol.network.size > MAX_TOTAL_PARAMETERS:
        raise InputError(
            f"{settings.agents:,} agents with d = {protocol.network.size:,} pass the limit of "
            f"{MAX_TOTAL_PARAMETERS:,} for agents × d"
        )
    return protocol


def _read_checkpoint(
    folder: RunFolder, settings: Settings
) -> tuple[Tree, Spaces | None, list[Metrics]]:
    if not folder.checkpoint.exists():
        return {}, None, []
    saved, details = load_tree(folder.checkpoint, "checkpoint")
    for name, value in validated(Learning, details["learning"]):
        if getattr(settings, name) != value:
            raise InputError(
                f"{folder.config} changes {name}, but the checkpoint was made with {value}"
            )
    done = int(saved["server"]["iteration"]) - 1
    if settings.iterations < done:
        raise InputError(
            f"the run has done {done} iterations already, more than {settings.iterations}"
        )
    history = read_metrics(folder.metrics)[:done]
    if len(history) < done:
        raise InputError(
            f"{folder.metrics} has {len(history)} lines, but the checkpoint is at {done}"
        )
    return saved, Spaces.from_description(details["spaces"]), history


def _drawn(run: Run) -> Run:
    draw_curve(run.metrics, RunFolder(run.path).curve)
    return run
