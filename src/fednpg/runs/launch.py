"""Bringing a run up on any engine. All input is checked before a file is written."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

from threadpoolctl import threadpool_limits

from fednpg.aggregation.privacy import privacy_of
from fednpg.collectors.demos import fallbacks_of, names_controller
from fednpg.config import CLASSES, NO_DEMOS, RESUMABLE, Settings, validated
from fednpg.engines.base import Engine, common_spaces
from fednpg.engines.local import LocalEngine
from fednpg.engines.processes import cores, memory
from fednpg.envs.checking import EnvCheck
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError, require
from fednpg.federation.server import Server
from fednpg.federation.spec import Spec
from fednpg.federation.standing import Standing
from fednpg.importing import Named, class_name, importable_name
from fednpg.policy.earlier import kept_file
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.saved import Policy, StoredPolicy, load
from fednpg.policy.spaces import Spaces
from fednpg.presets import Request, unused, with_defaults
from fednpg.runs import trust
from fednpg.runs.checkpoint import Checkpoint, CheckpointWriter, go_back
from fednpg.runs.evaluation import Evaluator
from fednpg.runs.fingerprint import fingerprint, source_digest
from fednpg.runs.folder import Port, RunFolder, RunRecord, write_guarantee
from fednpg.runs.loop import Callback, Loop, Run, reason_to_stop
from fednpg.runs.metrics import Metrics, read_metrics
from fednpg.runs.status import StatusWriter
from fednpg.runs.watchers import draw_curve
from fednpg.storage import checkpoints_late
from fednpg.storage.tensors import FORMAT_VERSION

Agents = Sequence[Source] | Port  # the owner's own environments, or other owners' sites
# These settings act only on an algorithm that gives a curvature.
_RADIUS_SETTINGS = {"delta", "delta_halflife", "true_curvature", "line_search"}
_STEP_BYTES = 50.0  # the least that one step of a batch holds, apart from its features

log = logging.getLogger(__name__)


def begin(
    folder: RunFolder,
    request: Request,
    agents: Agents,
    callback: Callback | None = None,
    progress: bool = True,
    stated: Spaces | None = None,
) -> Run:
    """Start a new run in the folder, and train until it ends.

    `stated` is the spaces that a server's owner expects.
    """
    settings = request.settings()
    port = agents if isinstance(agents, Port) else None
    start = None if settings.init_policy is None else load(settings.init_policy, settings.network)
    if start is not None:
        made_by_name = not isinstance(agents, Port) and all(source.name for source in agents)
        trust.check_wrappers(start, settings, chosen="wrapper" in request.typed or not made_by_name)
    expected = start.spaces if start else stated
    with ExitStack() as stack:
        fallbacks = fallbacks_of(settings)
        engine, evaluator = _bring_up(stack, folder, settings, agents, fallbacks)
        checks = engine.open(expected)
        asked = _settings_for_tasks(request, checks, start)
        cloning = start is None and privacy_of(asked).allows_demos and engine.has_demos
        settings, spec = _specified(asked, checks, expected, engine.remote, request.typed, cloning)
        if progress:
            _announce_choices(asked, settings, spec.spaces)
        _warn_of_unused(request, settings, checks, served=port is not None)
        if cloning:
            engine.open_demos(spec.spaces)
        engine.start(spec, {})
        server = Server(settings, spec, engine, start)
        _check_evaluator(evaluator, server.policy())

        stack.enter_context(folder.locked())
        folder.check_unused()
        folder.sites.unlink(missing_ok=True)  # A start that was cut short may have left it.
        # Cloning comes before the folder holds a run, so that no resume finds it half done.
        if cloning:
            with threadpool_limits(1):
                start = server.clone(settings.log_std if "log_std" in request.typed else None)
        folder.write_record(_with_fallbacks(_new_record(settings, spec, agents, checks), fallbacks))
        write_guarantee(folder.guarantee, settings)
        if start is not None:
            start.write(folder.start)
        writer = CheckpointWriter(folder, spec.learning, engine, server)
        writer.checkpoint()
        folder.write_settings(settings)
        loop = Loop(folder, settings, engine, server, writer, evaluator, history=[])
        return _drawn(loop.run(callback, progress))


def carry_on(
    folder: RunFolder,
    settings: Settings,
    agents: Agents,
    callback: Callback | None,
    progress: bool,
    fallbacks: tuple[str, ...] = (),
    from_iteration: int | None = None,
) -> Run:
    """Resume the folder's run from its checkpoint, and train until it ends.

    `fallbacks` names the agents' controllers, which whoever calls this must trust. With
    `from_iteration`, the run first takes up the policy that it had then.
    """
    port = agents if isinstance(agents, Port) else None
    with folder.locked(), ExitStack() as stack:
        saved, history = _read_past(folder, settings)
        if from_iteration is not None:
            _check_way_back(folder, settings, from_iteration)
        elif port and saved:  # No site would come for a run that has ended.
            ended = _ended_run(folder, settings, saved, history)
            if ended:
                return _drawn(ended)

        start = None
        expected = saved.spaces if saved else None
        if settings.init_policy is not None and not saved:
            start = load(folder.start, settings.network)
            expected = start.spaces
        if isinstance(settings.network, Named) and folder.policy.exists():
            # This refuses a network that does not have the stored weights.
            StoredPolicy.read(folder.policy).policy(settings.network)

        engine, evaluator = _bring_up(stack, folder, settings, agents, fallbacks)
        settings, spec = _specified(settings, engine.open(expected), expected, engine.remote)
        server = Server(settings, spec, engine, start)
        went_back_to = saved.went_back_to if saved else None
        if saved:
            server.restore(saved.server)
            if from_iteration is not None:
                go_back(folder, server, saved.agents, from_iteration, settings.network)
                went_back_to = from_iteration
                log.info("the run has gone back to its policy of iteration %d", from_iteration)
        engine.start(spec, saved.agents if saved else {})
        if saved and not (saved.agents or port):
            lost = ", without their personal parts" if settings.personal else ""
            log.warning("%s is missing, so the agents start afresh%s", folder.private, lost)
        _check_evaluator(evaluator, server.policy())

        writer = CheckpointWriter(folder, spec.learning, engine, server, went_back_to)
        changed = _replaced_values(folder.read_settings(), settings, len(history))
        folder.write_settings(settings)
        writer.checkpoint()  # It must be in today's format before the record says so.
        record = _resumed_record(folder.read_record(), settings, port, changed)
        folder.write_record(_with_fallbacks(record, fallbacks))
        loop = Loop(folder, settings, engine, server, writer, evaluator, history)
        return _drawn(loop.run(callback, progress))


def _bring_up(
    stack: ExitStack,
    folder: RunFolder,
    settings: Settings,
    agents: Agents,
    fallbacks: tuple[str, ...],
) -> tuple[Engine, Evaluator | None]:
    """Start the engine, and an evaluator if the run needs one. The stack closes both."""
    privacy_of(settings).check_installed()
    if settings.tensorboard:
        require("tensorboardX", "tensorboard")
    engine: Engine
    if isinstance(agents, Port):
        if settings.eval_every:
            raise InputError("a server has no environment to evaluate in; leave eval_every out")
        sites = require("fednpg.engines.grpc.engine", "sites")
        certs = Path(agents.certs)
        resumed = folder.config.exists()
        engine = sites.SitesEngine(settings, agents.listen, certs, folder.sites, resumed)
        stack.enter_context(engine)
        stack.enter_context(StatusWriter(folder.status, partial(_sites_in, folder, engine)))
        return engine, None
    settings = settings.model_copy(update={"fallback": fallbacks})
    if settings.engine == "ray":
        engine = require("fednpg.engines.ray_cluster", "ray").RayEngine(settings, agents)
    else:
        check_memory(settings)
        engine = LocalEngine(settings, agents)
    stack.enter_context(engine)
    evaluator = stack.enter_context(Evaluator(agents, settings)) if settings.eval_every else None
    return engine, evaluator


def _sites_in(folder: RunFolder, engine: Engine) -> list[Standing]:
    """Return a server's sites. Once it has any, it needs its folder, to show who they are."""
    standings = engine.standings()
    if standings:
        with suppress(OSError):
            folder.path.mkdir(parents=True, exist_ok=True)
    return standings


def _check_way_back(folder: RunFolder, settings: Settings, iteration: int) -> None:
    """Refuse to go back to an iteration whose policy is not kept, or in a run that cannot."""
    kept_file(folder.path, iteration)
    if not privacy_of(settings).allows_demos:
        raise InputError(
            "under --epsilon a run cannot go back, since all its later iterations have shaped its "
            f"state; to use that policy, give evaluate, export or load the iteration {iteration}"
        )


def _with_fallbacks(record: RunRecord, fallbacks: Sequence[str]) -> RunRecord:
    """Add the names of the run's controllers to its record, so that a resume finds them."""
    names = tuple(map(importable_name, fallbacks))
    if set(names) <= {NO_DEMOS}:
        names = ()
    seals = {*record.seals, *trust.seals_of_controllers(names)}
    return record.model_copy(update={"fallback": names, "seals": tuple(sorted(seals))})


def _settings_for_tasks(
    request: Request, checks: Sequence[EnvCheck], start: Policy | None
) -> Settings:
    """Return the request's settings, now that the agents' tasks and the first policy are known."""
    if checks[0].players and "agents" not in request.typed:
        request.chosen["agents"] = checks[0].players
    settings = request.settings([check.task for check in checks])
    if start is None:
        return settings
    frozen = privacy_of(settings).settings_for_given_policy()
    return validated(Settings, settings.values() | start.network.architecture | frozen)


def _specified(
    settings: Settings,
    checks: Sequence[EnvCheck],
    expected: Spaces | None,
    served: bool,
    typed: frozenset[str] = frozenset(),
    cloned: bool = False,
) -> tuple[Settings, Spec]:
    """Check the agents' environments, choose the unset settings, and return the run's spec too."""
    players = checks[0].players
    if players not in (0, settings.agents):
        raise InputError(
            f"the world has {players} players, one an agent, but agents is {settings.agents}"
        )
    spaces = common_spaces(checks)
    if expected is not None and spaces != expected:
        raise InputError(f"the saved policy has {expected}, but the environment has {spaces}")
    discounts = [check.discount for check in checks]
    discount = median(discounts) if settings.robust else max(discounts)
    settings = with_defaults(settings, discount, spaces, served, cloned)
    spec = Spec(settings.learning, spaces)
    if settings.engine == "local" and not served:
        check_memory(settings, spec.network)
    if isinstance(settings.algo, Named):
        from fednpg.federation.dry_run import try_out  # It loads JAX.

        gives_curvature = try_out(spec)
        if not gives_curvature:
            for name in sorted(typed & _RADIUS_SETTINGS):
                log.warning(
                    "%s has no effect with %s, which gives no curvature", name, settings.algo
                )
    return settings, spec


def _new_record(
    settings: Settings, spec: Spec, agents: Agents, checks: Sequence[EnvCheck]
) -> RunRecord:
    port = agents if isinstance(agents, Port) else None
    factory = task = None
    if not settings.env and not isinstance(agents, Port):
        factory = fingerprint(agents)
        task = _task_of_factories(agents, checks)
    return RunRecord.new(
        spec.network.size,
        serve=port,
        factory=factory,
        task=task,
        source=source_digest(settings),
        seals=trust.seals_of_code(settings) + trust.seals_of_places(settings, port),
    )


def _task_of_factories(sources: Sequence[Source], checks: Sequence[EnvCheck]) -> str | None:
    """Return the id that all the environments share, or else the name that their factories do."""
    tasks = {check.task for check in checks}
    if None in tasks:
        names = (getattr(source.recipe, "__name__", "") for source in sources)
        tasks = {name.partition("<")[0] or None for name in names}  # "<lambda>" is no name.
    return tasks.pop() if len(tasks) == 1 else None


def _replaced_values(before: Settings, now: Settings, done: int) -> tuple[str, ...]:
    """Describe each setting of learning that a resume changes, so that a report can tell."""
    return tuple(
        f"{name} was {getattr(before, name)} until iteration {done}"
        for name in ("delta", "delta_schedule", "delta_halflife", "limit")
        if done and getattr(before, name) not in (None, getattr(now, name))
    )


def _resumed_record(
    record: RunRecord, settings: Settings, port: Port | None, changed: tuple[str, ...]
) -> RunRecord:
    seals = {*record.seals, *trust.seals_of_places(settings, port)}
    changes = {
        "format_version": FORMAT_VERSION,
        "serve": port,
        "changed": record.changed + changed,
        "seals": tuple(sorted(seals)),
        "source": _resumed_source(record, settings),
    }
    return record.model_copy(update=changes)


def _resumed_source(record: RunRecord, settings: Settings) -> str | None:
    """Return the run's digest of source. One that goes on with other code is a run of neither."""
    now = source_digest(settings)
    if now is None or (record.source or "").endswith(now):
        return record.source
    if record.comparable_source is None:
        return now
    log.warning("the source of the algorithm or network has changed since this run last went on")
    return f"{record.source}+{now}"


def _announce_choices(asked: Settings, settings: Settings, spaces: Spaces) -> None:
    """Show each setting that was left unset, with the value that the run has chosen for it."""
    idle = unused(settings, actions=spaces.action_map)
    chosen = []
    for name, value in settings:
        was_unset = getattr(asked, name) is None
        is_on = value is not None and value is not False and (name, value) != ("noise_bonus", 0)
        if was_unset and is_on and name not in idle:
            chosen.append(
                f"{name} = {value:g}" if isinstance(value, float) else f"{name} = {value}"
            )
    if chosen:
        print("chosen for this task:", ", ".join(chosen), file=sys.stderr)


def _warn_of_unused(
    request: Request, settings: Settings, checks: Sequence[EnvCheck], served: bool
) -> None:
    """Warn if the preset has nothing for the task, and of each given setting that does nothing."""
    why = request.why_no_task_settings([check.task for check in checks])
    if why:
        log.warning("%s%s", why, "; name it with --task" if served else "")
    idle = unused(settings, served, checks[0].spaces.action_map)
    if any(map(names_controller, settings.demos)) and not (served or settings.fallback):
        idle.pop("demos", None)  # A controller is the fallback, even where it is not cloned.
        if settings.envs > 1:
            log.warning("with --envs the controller is only cloned, and is no fallback")
    if checks[0].players:
        idle["workers"] = "in a world, which runs in one process"
    for name in sorted(request.typed & idle.keys()):
        log.warning("%s has no effect %s", name, idle[name])


def _check_evaluator(evaluator: Evaluator | None, policy: Policy) -> None:
    if evaluator is None:
        return
    try:
        evaluator.check(policy)
    except FedNPGError as error:
        raise type(error)(f"eval_every needs a second copy of the environment: {error}") from None


def _read_past(folder: RunFolder, settings: Settings) -> tuple[Checkpoint | None, list[Metrics]]:
    """Return the checkpoint, and the metrics up to it, if the run can go on with these settings."""
    history = read_metrics(folder.metrics)
    if not folder.checkpoint.exists():
        if _has_yet_to_checkpoint(folder, history):
            return None, []
        raise InputError(
            f"{folder.checkpoint} is missing, so the run cannot be resumed; to carry its policy "
            f"on in a new run, use fednpg train --init-policy {folder.path}"
        )
    saved = Checkpoint.read(folder)
    _check_unchanged(folder, settings, saved)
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


def _check_unchanged(folder: RunFolder, settings: Settings, saved: Checkpoint) -> None:
    """Refuse settings of learning that differ from those that the checkpoint was made with."""
    changeable = {"own_pace", "secure", "local_rule"}.difference(
        privacy_of(settings).fixed_settings
    )
    for name, before in saved.learning:
        now = getattr(settings, name, before)
        if name in CLASSES and before and now:
            now = class_name(now)
            before = class_name(before)
        if before is not None and name not in changeable and now != before:
            culprit = "the resume" if name in RESUMABLE else folder.config
            raise InputError(f"{culprit} changes {name}, but the checkpoint was made with {before}")


def _has_yet_to_checkpoint(folder: RunFolder, history: Sequence[Metrics]) -> bool:
    """Tell whether a run of an old format stopped before its first checkpoint. It starts over."""
    stored = folder.read_settings()
    due = len(history) >= stored.checkpoint_every or reason_to_stop(stored, history)
    late = checkpoints_late(folder.read_record().format_version)
    return late and not due and not folder.curve.exists()


def _ended_run(
    folder: RunFolder, settings: Settings, saved: Checkpoint, history: Sequence[Metrics]
) -> Run | None:
    """Return the stored run if it has ended, and its policy file is that of its checkpoint."""
    stopped_by = reason_to_stop(settings, history)
    if not stopped_by:
        return None
    policy = load(folder.policy, settings.network)
    if policy.iterations not in (saved.done, 0):
        return None
    folder.rewrite_metrics(history)
    return Run(folder.path, settings, policy, metrics=tuple(history), stopped_by=stopped_by)


def _drawn(run: Run) -> Run:
    draw_curve(run.metrics, RunFolder(run.path).curve)
    return run


def check_memory(settings: Settings, network: PolicyNetwork | None = None) -> None:
    """Raise `InputError` if even a low estimate of the batches exceeds this machine's memory.

    With no network, the estimate is for the smallest task that there can be.
    """
    batch_sizes = [
        settings.episodes or settings.steps_of(agent) for agent in range(settings.agents)
    ]
    stored_bytes = _STEP_BYTES  # what a step holds
    working_bytes = 0  # what a worker needs while it computes on a step
    if network is not None:
        stored_bytes += network.features.pixels + 4 * (network.features.width + 2 * network.width)
        working_bytes = 8 * network.breadth
    if settings.critic == "shared":
        stored_bytes += 8 * sum(settings.critic_hidden) / (settings.thinning or 1)
    workers = min(settings.workers or cores(), settings.agents)
    needed = sum(batch_sizes) * stored_bytes + workers * max(batch_sizes) * working_bytes
    if needed > memory():
        raise InputError(
            f"the batches would take {needed / 1e9:,.1f} GB or more, and this machine has "
            f"{memory() / 1e9:,.1f} GB; lower --steps or --agents"
        )
