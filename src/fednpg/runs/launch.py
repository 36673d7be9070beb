"""Bringing a run up on any engine. All input is checked before a file is written."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from threadpoolctl import threadpool_limits

from fednpg.aggregation.privacy import privacy_of
from fednpg.config import CLASSES, RESUMABLE, Settings, validated
from fednpg.engines.base import Engine, common_spaces
from fednpg.engines.local import LocalEngine
from fednpg.engines.processes import cores, memory
from fednpg.envs.checking import EnvCheck
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError, require
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.importing import Named, class_name
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy, StoredPolicy, load
from fednpg.policy.spaces import Spaces
from fednpg.presets import Request, unused, with_defaults
from fednpg.runs import trust
from fednpg.runs.checkpoint import Checkpoint, CheckpointWriter
from fednpg.runs.evaluation import Evaluator
from fednpg.runs.fingerprint import fingerprint, source_digest
from fednpg.runs.folder import Port, RunFolder, RunRecord, write_guarantee
from fednpg.runs.loop import Callback, Loop, Run, reason_to_stop
from fednpg.runs.metrics import Metrics, read_metrics
from fednpg.runs.watchers import draw_curve
from fednpg.storage import checkpoints_late
from fednpg.storage.tensors import FORMAT_VERSION

Agents = Sequence[Source] | Port  # the owner's own environments, or other owners' sites
_OF_THE_RADIUS = {"delta", "delta_halflife", "true_curvature", "line_search"}

log = logging.getLogger(__name__)


def begin(
    folder: RunFolder,
    request: Request,
    agents: Agents,
    callback: Callback | None = None,
    progress: bool = True,
    stated: Spaces | None = None,
) -> Run:
    """`stated` is the spaces that a server's owner expects."""
    settings, port = request.settings(), agents if isinstance(agents, Port) else None
    start = None if settings.init_policy is None else load(settings.init_policy, settings.network)
    expected = start.spaces if start else stated
    with ExitStack() as stack:
        engine, evaluator = _bring_up(stack, folder, settings, agents)
        checks = engine.open(expected)
        if checks[0].players and "agents" not in request.typed:
            request.chosen["agents"] = checks[0].players
        settings = request.settings([check.task for check in checks])
        if start is not None:
            frozen = privacy_of(settings).settings_for_given_policy()
            settings = validated(Settings, settings.values() | start.network.architecture | frozen)
        asked = settings
        settings, spec = _specified(asked, checks, expected, engine.remote, request.typed)
        if progress:
            _announce_choices(asked, settings, spec.spaces)
        _warn_of_unused(request, settings, checks, served=port is not None)
        may_clone = start is None and privacy_of(settings).allows_demos
        cloning = may_clone and engine.open_demos(spec.spaces)
        engine.start(spec, {})
        server = Server(settings, spec, engine, start)
        _check_evaluator(evaluator, server.policy())

        stack.enter_context(folder.locked())
        folder.check_unused()
        folder.sites.unlink(missing_ok=True)  # of a start that was cut short
        if cloning:  # before the folder holds a run, so that no resume finds it half done
            with threadpool_limits(1):
                start = server.clone(settings.log_std if "log_std" in request.typed else None)
        seals = trust.seals_of_code(settings) + trust.seals_of_places(settings, port)
        notes = {} if settings.env or isinstance(agents, Port) else _of_factories(agents, checks)
        notes["source"] = source_digest(settings)
        folder.write_record(RunRecord.new(spec.network.size, serve=port, seals=seals, **notes))
        write_guarantee(folder.guarantee, settings)
        if start is not None:
            start.write(folder.start)
        writer = CheckpointWriter(folder, spec.learning, engine, server)
        writer.checkpoint()
        folder.write_settings(settings)
        loop = Loop(folder, settings, engine, server, writer, evaluator, [])
        return _drawn(loop.run(callback, progress))


def carry_on(
    folder: RunFolder, settings: Settings, agents: Agents, callback: Callback | None, progress: bool
) -> Run:
    port = agents if isinstance(agents, Port) else None
    with folder.locked(), ExitStack() as stack:
        saved, history = _read_past(folder, settings)
        if port and saved and (stopped_by := reason_to_stop(settings, history)):
            # No site would come for a run that has ended.
            policy = load(folder.policy, settings.network)
            if policy.iterations in (saved.done, 0):
                folder.rewrite_metrics(history)
                return _drawn(Run(folder.path, settings, policy, tuple(history), stopped_by))
        afresh = settings.init_policy is not None and not saved
        start = load(folder.start, settings.network) if afresh else None
        if isinstance(settings.network, Named) and folder.policy.exists():
            StoredPolicy.read(folder.policy).policy(settings.network)  # it must have these weights
        expected = saved.spaces if saved else start.spaces if start else None
        engine, evaluator = _bring_up(stack, folder, settings, agents)
        settings, spec = _specified(settings, engine.open(expected), expected, engine.remote)
        server = Server(settings, spec, engine, start)
        if saved:
            server.restore(saved.server)
        engine.start(spec, saved.agents if saved else {})
        if saved and not (saved.agents or port):
            lost = ", without their personal parts" * settings.personal
            log.warning("%s is missing, so the agents start afresh%s", folder.private, lost)
        _check_evaluator(evaluator, server.policy())

        writer = CheckpointWriter(folder, spec.learning, engine, server)
        folder.write_settings(settings)
        writer.checkpoint()  # in today's format, before the record says so
        record = folder.read_record()
        seals = sorted({*record.seals, *trust.seals_of_places(settings, port)})
        news = {"format_version": FORMAT_VERSION, "serve": port, "seals": tuple(seals)}
        folder.write_record(record.model_copy(update=news | _of_source(record, settings)))
        loop = Loop(folder, settings, engine, server, writer, evaluator, history)
        return _drawn(loop.run(callback, progress))


def _bring_up(
    stack: ExitStack, folder: RunFolder, settings: Settings, agents: Agents
) -> tuple[Engine, Evaluator | None]:
    privacy_of(settings).check_installed()
    if settings.tensorboard:
        require("tensorboardX", "tensorboard")
    engine: Engine
    if isinstance(agents, Port):
        if settings.eval_every:
            raise InputError("a server has no environment to evaluate in; leave eval_every out")
        sites = require("fednpg.engines.grpc.engine", "sites")
        certs, resumed = Path(agents.certs), folder.config.exists()
        engine = sites.SitesEngine(settings, agents.listen, certs, folder.sites, resumed)
        return stack.enter_context(engine), None
    if settings.engine == "ray":
        engine = require("fednpg.engines.ray_cluster", "ray").RayEngine(settings, agents)
    else:
        check_memory(settings)
        engine = LocalEngine(settings, agents)
    stack.enter_context(engine)
    return engine, stack.enter_context(Evaluator(agents, settings)) if settings.eval_every else None


def _specified(
    settings: Settings,
    checks: Sequence[EnvCheck],
    expected: Spaces | None,
    served: bool,
    typed: frozenset[str] = frozenset(),
) -> tuple[Settings, Spec]:
    if (players := checks[0].players) not in (0, settings.agents):
        raise InputError(
            f"the world has {players} players, one an agent, but agents is {settings.agents}"
        )
    spaces = common_spaces(checks)
    if expected is not None and spaces != expected:
        raise InputError(f"the saved policy has {expected}, but the environment has {spaces}")
    discounts = [check.discount for check in checks]
    settings = with_defaults(
        settings, (median if settings.robust else max)(discounts), spaces, served
    )
    spec = Spec(settings.learning, spaces)
    if settings.engine == "local" and not served:
        check_memory(settings, spec.network)
    if isinstance(settings.algo, Named):
        from fednpg.federation.dry_run import try_out  # it loads JAX

        if not try_out(spec):
            for name in sorted(typed & _OF_THE_RADIUS):
                log.warning(
                    "%s has no effect with %s, which gives no curvature", name, settings.algo
                )
    return settings, spec


def _of_source(record: RunRecord, settings: Settings) -> dict[str, str]:
    """A run that goes on with other code is a run of neither."""
    now = source_digest(settings)
    if now is None or (record.source or "").endswith(now):
        return {}
    if record.comparable_source is None:
        return {"source": now}
    log.warning("the source of the algorithm or network has changed since this run last went on")
    return {"source": f"{record.source}+{now}"}


def _of_factories(sources: Sequence[Source], checks: Sequence[EnvCheck]) -> dict[str, str | None]:
    tasks = {it.task for it in checks}
    if None in tasks:
        tasks = {getattr(it.recipe, "__name__", "<").partition("<")[0] or None for it in sources}
    return {"factory": fingerprint(sources), "task": tasks.pop() if len(tasks) == 1 else None}


def _announce_choices(asked: Settings, settings: Settings, spaces: Spaces) -> None:
    """Show each setting that was left unset, with the value that the run has chosen for it."""
    idle = unused(settings, actions=spaces.action_map)
    chosen = [
        f"{name} = {value:g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in settings
        if getattr(asked, name) is None
        and value is not None
        and value is not False
        and name not in idle
    ]
    if chosen:
        print("chosen for this task:", ", ".join(chosen), file=sys.stderr)


def _warn_of_unused(
    request: Request, settings: Settings, checks: Sequence[EnvCheck], served: bool
) -> None:
    if shortfall := request.why_no_task_settings([check.task for check in checks]):
        log.warning("%s%s", shortfall, "; name it with --task" * served)
    idle = unused(settings, served, checks[0].spaces.action_map)
    idle |= {"workers": "in a world, which runs in one process"} if checks[0].players else {}
    for name in sorted(request.typed & idle.keys()):
        log.warning("%s has no effect %s", name, idle[name])


def _check_evaluator(evaluator: Evaluator | None, policy: Policy) -> None:
    try:
        if evaluator is not None:
            evaluator.check(policy)
    except FedNPGError as error:
        raise type(error)(f"eval_every needs a second copy of the environment: {error}") from None


def _read_past(folder: RunFolder, settings: Settings) -> tuple[Checkpoint | None, list[Metrics]]:
    history = read_metrics(folder.metrics)
    if not folder.checkpoint.exists():
        if _has_yet_to_checkpoint(folder, history):
            return None, []
        raise InputError(
            f"{folder.checkpoint} is missing, so the run cannot be resumed; to carry its policy "
            f"on in a new run, use fednpg train --init-policy {folder.path}"
        )
    saved = Checkpoint.read(folder)
    changeable = {"own_pace", "secure"}.difference(privacy_of(settings).fixed_settings)
    for name, value in saved.learning:
        now = getattr(settings, name, value)
        if name in CLASSES and value and now:
            now, value = class_name(now), class_name(value)
        if value is not None and name not in changeable and now != value:
            raise InputError(
                f"{'the resume' if name in RESUMABLE else folder.config} changes {name}, "
                f"but the checkpoint was made with {value}"
            )
    if settings.iterations < saved.done:
        raise InputError(
            f"the run has done {saved.done} iterations already, more than {settings.iterations}"
        )
    if len(history) < saved.done:
        raise InputError(
            f"{folder.metrics} has {len(history)} lines, but the checkpoint is at {saved.done}"
        )
    if len(history) > saved.done:
        text = "the last checkpoint is from iteration %d, so the %d after it are run again"
        log.warning(text, saved.done, len(history) - saved.done)
    return saved, history[: saved.done]


def _has_yet_to_checkpoint(folder: RunFolder, history: Sequence[Metrics]) -> bool:
    """An old run that stopped before its first checkpoint starts over."""
    stored = folder.read_settings()
    due = len(history) >= stored.checkpoint_every or reason_to_stop(stored, history)
    late = checkpoints_late(folder.read_record().format_version)
    return late and not due and not folder.curve.exists()


def _drawn(run: Run) -> Run:
    draw_curve(run.metrics, RunFolder(run.path).curve)
    return run


def check_memory(settings: Settings, network: PolicyNetwork | None = None) -> None:
    """By a low estimate. With no network, it is for the smallest task that there can be."""
    sizes = [settings.episodes or settings.steps_of(it) for it in range(settings.agents)]
    row, work = 50.0, 0  # the bytes that a step holds, and that a worker needs for one
    if network is not None:
        row += network.features.pixels + 4 * (network.features.width + 2 * network.width)
        work = 8 * network.breadth
    if settings.critic == "shared":
        row += 8 * sum(settings.critic_hidden) / (settings.thinning or 1)
    workers = min(settings.workers or cores(), settings.agents)
    if (needed := sum(sizes) * row + workers * max(sizes) * work) > memory():
        raise InputError(
            f"the batches would take {needed / 1e9:,.1f} GB or more, and this machine has "
            f"{memory() / 1e9:,.1f} GB; lower --steps or --agents"
        )
