"""The calls that start and resume a run."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium import Space

from fednpg.algorithms.catalogue import with_options
from fednpg.config import RESUMABLE, Settings
from fednpg.engines.local import LocalEngine
from fednpg.engines.pool import chosen_address, why_unreachable
from fednpg.envs.making import Envs, Source, sources, stored_names
from fednpg.envs.naming import EnvLike, Origin
from fednpg.errors import InputError
from fednpg.importing import Named, imported
from fednpg.policy.spaces import Spaces
from fednpg.presets import OF_OWN_AGENTS, Request, unused, with_classes
from fednpg.runs.folder import Port, RunFolder
from fednpg.runs.launch import begin, carry_on
from fednpg.runs.loop import Callback, Run
from fednpg.runs.trust import Trust, stored_run
from fednpg.storage.files import as_path

log = logging.getLogger(__name__)


def train(
    env: Envs | None = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: object,
) -> Run:
    """Train one policy with a federation of agents, and return the run when it has ended.

    Args:
        env: A Gymnasium id, module:Name-v0, a factory or its module:function, or a list with one
            for each agent. With a PettingZoo ParallelEnv's class, factory or module, each player
            is an agent.
        out: The run folder. Unset: a new one under runs/.
        config: A TOML file of settings. Those that are given directly override it.
        preset: Ready-made settings, "paper" or "tuned". The config overrides them.
        callback: A function that is called with each iteration's `Metrics`. If it returns False,
            the run stops.
        progress: Whether to show progress on stderr.
        settings: Any setting, such as `agents=8`.
    """
    request, made = requested(env, config, preset, settings)
    with RunFolder.for_new_run(out, request.settings()) as folder:
        return begin(folder, request, made, callback, progress)


def serve(
    listen: str,
    certs: str | Path,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    preset: str | None = None,
    task: str | None = None,
    spaces: EnvLike | tuple[Space[Any], Space[Any]] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: object,
) -> Run:
    """Be the server of a federation of sites, and return the run when it has ended.

    Args:
        listen: The address to listen on, as HOST:PORT.
        certs: The server's folder of certificates.
        out: The run folder. Unset: a new one under runs/.
        config: A TOML file of settings. Those that are given directly override it.
        preset: Ready-made settings, "paper" or "tuned". The config overrides them.
        task: The environment whose settings the preset gives.
        spaces: An environment with the spaces that sites must have, or the pair of an observation
            space and an action space.
        callback: A function that is called with each iteration's `Metrics`. If it returns False,
            the run stops.
        progress: Whether to show progress on stderr.
        settings: Any setting, such as `agents=8`.
    """
    named_task = {"env": task} if task else {}
    request = replace(Request.of(settings | named_task, config, preset), served=True)
    stored_run(config, {*settings, "env", *OF_OWN_AGENTS})
    port = Port(listen, str(as_path(certs).absolute()))
    stated = None if spaces is None else _stated_spaces(spaces)
    with RunFolder.for_new_run(out, request.settings()) as folder:
        return begin(folder, request, port, callback, progress, stated)


def _stated_spaces(spaces: EnvLike | tuple[Space[Any], Space[Any]]) -> Spaces:
    """Return the spaces that were given, or make the environment in a worker to see its own."""
    if isinstance(spaces, tuple):
        return Spaces(*spaces)
    alone = Settings(agents=1)
    with LocalEngine(alone, sources(alone, spaces)) as engine:
        return engine.open(None)[0].spaces


def requested(
    env: Envs | None, config: str | Path | None, preset: str | None, settings: dict[str, object]
) -> tuple[Request, list[Source]]:
    """Check the arguments of `train`, and return them with the source of each agent's task."""
    typed = set(settings)
    if env is not None:
        typed.add("env")
    if isinstance(env, Sequence) and not isinstance(env, str):
        names = tuple(env) if all(isinstance(one, str) for one in env) else None
        settings = {"agents": len(env)} | settings | {"env": names}
    elif env is not None:
        settings = settings | {"env": env if isinstance(env, str) else None}
    request = Request.of(settings, config, preset)
    origin = Origin.FILE
    folder = stored_run(config, typed)
    if folder:
        origin = Origin.RUN
        request.chosen.update(_placement(folder, request.settings(), settings))
    if request.chosen.get("env_python") and "env_python" not in request.typed:
        raise InputError(f"{config} is a run's, and chooses no interpreter; give --env-python")
    made = sources(request.settings(), env, origin)
    request.chosen["env"] = stored_names(made)
    return request, made


def resume(
    path: str | Path,
    *,
    env: Envs | None = None,
    listen: str | None = None,
    certs: str | Path | None = None,
    from_iteration: int | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: object,
) -> Run:
    """Carry a run on from its last checkpoint, exactly as if it had never stopped.

    Args:
        path: A run folder.
        env: An environment, instead of the stored one. A run that was started with factories
            needs them again.
        listen: A served run's address, as HOST:PORT. Unset: the stored one.
        certs: A served run's folder of certificates. Unset: the stored one.
        from_iteration: Go back to the policy that the run had after this iteration. Nothing is
            deleted, and the count of iterations goes on from where it is.
        callback: A function that is called with each iteration's `Metrics`. If it returns False,
            the run stops.
        progress: Whether to show progress on stderr.
        settings: `iterations`, to extend the run; `delta`, `limit`; or any setting that
            says how it is carried out, such as `workers`, `timeout` or `engine`.
            Also `network`, if that is your own, and
            `algo` and `fallback`, if those cannot be imported.
    """
    folder = RunFolder(path)
    changes = {name: value for name, value in settings.items() if value is not None}
    fixed = sorted(changes.keys() - RESUMABLE)
    if fixed:
        raise InputError(f"a resume cannot change {fixed[0]}, only {', '.join(sorted(RESUMABLE))}")
    if "delta" in changes:
        changes["delta_schedule"] = None
    stored = folder.read_settings(**changes)
    _check_same_costs(folder.read_settings(), stored)
    if stored.delta_schedule and not isinstance(stored.delta_schedule, Named):
        raise InputError(
            f"{path} had a function as delta, which is never saved: give it again as delta=, or "
            "give a number"
        )
    record = folder.read_record()
    if record.site:
        raise InputError(f"{path} is a site's folder: join with it again, or use --init-policy")

    typed = set(changes)
    if env is not None:
        typed.add("env")
    if record.serve:  # A server makes no environment, so it runs no code that these settings name.
        typed |= {"env", *OF_OWN_AGENTS}
    Trust(folder).check_code(stored, typed)
    _check_importable(stored.algo)
    stored = with_options(Settings, stored.values() | with_classes(stored.values()))

    idle = unused(stored, served=bool(record.serve))
    for name in changes.keys() & {"delta", "delta_halflife"} & idle.keys():
        raise InputError(f"{name} has no effect {idle[name]}, so a resume does not change it")

    if record.serve:
        certs_folder = record.serve.certs if certs is None else str(as_path(certs).absolute())
        port = Port(listen or record.serve.listen, certs_folder)
        if not (listen and certs):
            Trust(folder).check_port(record.serve)
        return carry_on(folder, stored, port, callback, progress, from_iteration=from_iteration)
    if listen or certs:
        raise InputError(f"{path} was not served, so it takes no address or certificates")
    if env is None and stored.env is None:
        raise InputError(
            f"{path} was started with a factory, which is never saved: give it again, with "
            "--env module:function or fednpg.resume(path, env=factory)"
        )
    placed = stored.model_copy(update=_placement(folder, stored, changes))
    fallbacks = stored.fallback if "fallback" in changes else Trust(folder).controllers()
    return carry_on(
        folder, placed, sources(placed, env), callback, progress, fallbacks, from_iteration
    )


def _check_same_costs(before: Settings, now: Settings) -> None:
    """Refuse limits on other costs than a run had, since each has a critic in its checkpoint."""
    for agent in range(before.agents if before.limit != now.limit else 0):
        if list(before.limits_of(agent)) != list(now.limits_of(agent)):
            raise InputError(
                "a resume can change the limits' values, but not their keys or their order; for "
                "others, start a new run with --init-policy"
            )


def _check_importable(algo: str) -> None:
    """Refuse a class that a script or a function defined, unless the user has given it again."""
    in_a_script = "<" in algo or (algo.startswith("__main__:") and imported(algo) is None)
    if in_a_script and not isinstance(algo, Named):
        raise InputError(
            f"the run's algorithm {algo} cannot be imported: give it again, with "
            "--algo module:Class or fednpg.resume(path, algo=Class)"
        )


def _placement(folder: RunFolder, stored: Settings, typed: dict[str, object]) -> dict[str, object]:
    """Return the changes to where a stored run goes on. The policy is the same on every engine."""
    if typed.get("ray_address"):
        return {"engine": typed.get("engine", "ray")}
    trusted = Trust(folder).chose_ray(stored)
    if stored.engine != "ray":
        return {} if trusted else {"ray_address": None}
    address = os.environ.get("RAY_ADDRESS")
    if address:
        return {"ray_address": address}
    if not trusted and "engine" in typed:
        return {"ray_address": None}
    where = chosen_address(stored)
    why = why_unreachable(where) if trusted else "nothing shows that you chose it"
    if why is None:
        return {}
    log.warning(
        "the run goes on in local processes, and not on the Ray cluster %r: %s. "
        "For a cluster, give --ray-address",
        where,
        why,
    )
    return {"engine": "local", "ray_address": None, "workers": typed.get("workers")}
