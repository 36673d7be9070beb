"""The calls that use a trained policy: `evaluate` and `export`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fednpg import limits
from fednpg.arguments import merged
from fednpg.config import CLASSES, MAX_EPISODE_STEPS, Settings, validated
from fednpg.envs.episodes import Trial
from fednpg.envs.making import Envs, Source, sources
from fednpg.envs.naming import Recipe, own_name
from fednpg.errors import InputError
from fednpg.policy import earlier
from fednpg.policy.onnx_export import export_onnx
from fednpg.policy.saved import Policy, load, owner_of, personal_file
from fednpg.runs.evaluation import FIRST_SEED, Evaluation, Evaluator, baselines_of
from fednpg.runs.fingerprint import fingerprint
from fednpg.runs.folder import RunFolder
from fednpg.runs.trust import Trust, check_wrappers
from fednpg.runs.video import recording
from fednpg.storage.files import as_path

MAX_EPISODES = 1_000_000

log = logging.getLogger(__name__)


def evaluate(
    path: str | Path | Policy,
    *,
    episodes: int = 10,
    deterministic: bool = True,
    sampled: bool = False,
    env: Envs | None = None,
    env_args: Mapping[str, object] | None = None,
    env_python: str | Path | None = None,
    wrapper: str | type | Sequence[str | type] | None = None,
    info: str | Sequence[str] | None = None,
    video: str | Path | None = None,
    seed: int = FIRST_SEED,
    max_steps: int | None = None,
    timeout: float | None = None,
    network: str | type | None = None,
    agent: int | None = None,
    iteration: int | None = None,
    baseline: object = (),
) -> Evaluation:
    """Run a policy for some episodes, and return their returns and lengths.

    In a run with `personal`, each agent runs its own policy.

    Args:
        path: A run folder, a policy file or a `Policy`.
        episodes: How many episodes to run. More are run if more agents differ.
        deterministic: Whether to take the likeliest action, rather than draw one.
        sampled: Whether to draw each action. It overrides `deterministic`.
        env: An environment, or one for each agent, instead of the stored one. If it is the run's
            own, it keeps the run's arguments.
        env_args: Arguments of the environment. They override the run's, and its `eval_env_args`.
        env_python: The simulator's own Python, or virtual environment. The run's is never taken.
        wrapper: Gymnasium wrappers, each a class or module:Class. Unset: the run's.
        info: The entries of `info` to report at episodes' ends. Unset: the run's.
        video: An .mp4 or .gif file to record to.
        seed: The seed of the first episode.
        max_steps: The cap on an episode's steps. Unset: its time limit, or 10,000.
        timeout: The seconds that one step may take. Unset: the run's.
        network: Your copy of the network, as a class or module:Class, if it is not one of ours.
        agent: In a run with `personal`, the only agent to evaluate.
        iteration: The earlier iteration whose policy to evaluate. Unset: the latest.
        baseline: Controllers to run in the same episodes: a controller as `demos` takes one, its
            module:function, or "nothing" for actions of zero.
    """
    if not 1 <= episodes <= MAX_EPISODES or seed < 0 or (max_steps is not None and max_steps < 1):
        raise InputError(
            f"episodes must be 1 to {MAX_EPISODES:,}, seed 0 or more, and max_steps 1 or more"
        )
    baselines = baselines_of(baseline)
    path = _at_iteration(path, iteration)
    if not isinstance(path, Policy) and agent is None:
        path, agent = owner_of(path)  # A personal policy meets its own agent's environment.
    policy = _loaded(path, network, agent)

    given = {"wrapper": wrapper, "info": info, "timeout": timeout, "env_python": env_python}
    changes: dict[str, object] = {name: value for name, value in given.items() if value is not None}
    if env is not None:
        changes.setdefault("env_python", None)  # The run's interpreter is for its own environment.
    settings, made = _environments(path, env, changes)
    made_by_name = all(source.name for source in made.values())
    check_wrappers(policy, settings, chosen=wrapper is not None or not made_by_name)
    if policy.wrappers or settings.wrapper:
        log.warning("evaluating under the wrappers: %s", ", ".join(settings.wrapper) or "none")

    own = {}
    if agent is not None:
        if agent not in made:
            raise InputError(f"env is another agent's environment than that of agent {agent}")
        made = {agent: made[agent]}
    elif not isinstance(path, Policy):
        own = _personal(path, made, network)
        if settings.personal and len(made) > 1 and not own:
            log.warning("%s has no personal policies, so the common one is evaluated", path)

    extra = dict(env_args or {})
    if video:
        extra["render_mode"] = "rgb_array"
    settings = settings.model_copy(update={"eval_env_args": merged(settings.eval_env_args, extra)})
    trial = Trial(
        policy,
        seeds=range(seed, seed + episodes),
        deterministic=deterministic and not sampled,
        max_steps=max_steps,
        measured=settings.measured,
        costs=list(limits.parsed(settings.limit)),
    )
    with (
        recording(as_path(video)) if video else nullcontext() as film,
        Evaluator(list(made.values()), settings) as evaluator,
    ):
        if evaluator.players and not isinstance(path, Policy):  # In a world, every agent plays.
            own = _personal(path, range(evaluator.players), network)
        of_baselines = evaluator.run_baselines(baselines, like=trial)
        result = replace(evaluator.run(trial, film, own, agent), baselines=of_baselines)
    if result.capped:
        text = "%d of %d episodes were stopped at the cap of %d steps"
        log.warning(text, result.capped, len(result.returns), max_steps or MAX_EPISODE_STEPS)
    return result


def export(
    path: str | Path | Policy,
    onnx: str | Path,
    *,
    action_masks: bool | None = None,
    network: str | type | None = None,
    agent: int | None = None,
    iteration: int | None = None,
) -> Path:
    """Write a policy as ONNX, with its normaliser and action bounds, and return the file's path.

    Args:
        path: A run folder, a policy file or a `Policy`.
        onnx: The ONNX file to write.
        action_masks: Whether action masks are an input. Unset: if the policy's task had them.
        network: Your copy of the network, as a class or module:Class, if it is not one of ours.
        agent: In a run with `personal`, the agent whose policy to export.
        iteration: The earlier iteration whose policy to export. Unset: the latest.
    """
    path = _at_iteration(path, iteration)
    file = as_path(onnx)
    if file.suffix in (".safetensors", ".toml", ".jsonl", ".json"):
        raise InputError(f"{file} is named like a file of a run; name it *.onnx")
    policy = _loaded(path, network, agent)
    if agent is None and not isinstance(path, Policy) and personal_file(path, 0).exists():
        log.warning("this is the common policy; --agent K exports an agent's own")
    # A file of format 3 or earlier does not name its wrappers.
    if policy.wrappers is None and not isinstance(path, Policy):
        policy = replace(policy, wrappers=_wrappers_of_run(path))
    if policy.wrappers:
        text = "the policy was trained under the wrappers %s, which the graph does not apply"
        log.warning(text, ", ".join(policy.wrappers))
    export_onnx(policy, file, policy.spaces.masked if action_masks is None else action_masks)
    return file


def _at_iteration(path: str | Path | Policy, iteration: int | None) -> str | Path | Policy:
    if iteration is None:
        return path
    if isinstance(path, Policy):
        raise InputError("a Policy is one iteration's already; give the run's folder")
    return earlier.kept_file(as_path(path), iteration)


def _folder_of(path: str | Path) -> RunFolder:
    """Return the folder itself, or that of the run which holds a policy file."""
    path = as_path(path)
    if path.is_dir():
        return RunFolder(path)
    return RunFolder(path.parents[1] if path.parent.name == earlier.FOLDER else path.parent)


def _wrappers_of_run(path: str | Path) -> tuple[str, ...] | None:
    folder = _folder_of(path)
    is_run = folder.config.exists() and folder.record.exists()
    return folder.read_settings().wrapper if is_run else None


def _loaded(path: str | Path | Policy, network: str | type | None, agent: int | None) -> Policy:
    if isinstance(path, Policy) and agent is not None:
        raise InputError("a Policy is one agent's already; with agent, give the run's folder")
    return path if isinstance(path, Policy) else load(path, network, agent)


def _personal(
    path: str | Path, agents: Iterable[int], network: str | type | None
) -> dict[int, Policy]:
    """Load the personal policies that exist, each under its agent's place among `agents`."""
    files = (personal_file(path, agent) for agent in agents)
    return {place: load(file, network) for place, file in enumerate(files) if file.exists()}


def _environments(
    path: str | Path | Policy, env: Envs | None, changes: Mapping[str, object]
) -> tuple[Settings, dict[int, Source]]:
    """Return the settings to evaluate under, and the source of each agent's environment.

    Any environment gets the run's wrappers, but only the run's own gets its arguments.
    """
    stored, factory = _stored_settings(path, env, changes)
    if env is None:
        if stored.env is None:
            raise InputError(f"{path} does not name its environment; give one with --env")
        return stored, dict(enumerate(sources(stored)))

    count = len(env) if isinstance(env, list | tuple) else 1
    bare = stored.model_copy(update={"agents": count, "env_args": {}, "agent_env_args": ()})
    made = sources(bare, env)
    if stored.has_arguments and count in (1, stored.agents):
        agents = _agents_trained_in(made, stored, factory)
        if agents and count in (1, len(agents)):
            with_arguments = sources(stored, env)
            return stored, {agent: with_arguments[agent] for agent in agents}

    if stored.personal and count == 1:  # Each personal policy meets the one other environment.
        made = made * stored.agents
    return bare.model_copy(update={"eval_env_args": {}}), dict(enumerate(made))


def _stored_settings(
    path: str | Path | Policy, env: Envs | None, changes: Mapping[str, object]
) -> tuple[Settings, str | None]:
    """Return the changed settings of the policy's run, and the fingerprint of its factories.

    A policy that lies in no run gets the default settings.
    """
    defaults = validated(Settings, changes)
    if isinstance(path, Policy):
        return defaults, None
    folder = _folder_of(path)
    in_a_run = folder.config.exists() and (env is None or folder.record.exists())
    if not in_a_run:
        return defaults, None
    stored = folder.read_settings(**changes)
    typed = {*changes, *CLASSES}
    if env is not None:
        typed.add("env")
    Trust(folder).check_code(stored, typed)
    return stored, folder.read_record().factory


def _agents_trained_in(made: Sequence[Source], stored: Settings, factory: str | None) -> list[int]:
    """Return the run's agents for which `made` has the environment that they trained in."""
    agents = range(stored.agents)
    if stored.env is not None:
        names = (stored.env,) if isinstance(stored.env, str) else stored.env
        return [
            agent
            for agent in agents
            if _is_named(made[agent % len(made)], names[agent % len(names)])
        ]
    # A factory's code may have changed since the run, so any factory stands for the run's own.
    if not all(source.name for source in made):
        return list(agents)
    classes = [replace(source, recipe=_class_of(source)) for source in made]
    return list(agents) if factory in (fingerprint(made), fingerprint(classes)) else []


def _class_of(source: Source) -> Recipe:
    """Return the class behind an id, since a class's name may stand for its registered id."""
    entry = getattr(source.recipe, "entry_point", None)
    return entry if callable(entry) else source.recipe


def _is_named(source: Source, name: str) -> bool:
    """Tell whether a stored name stands for the source, with no import of what it names."""
    env_id = name.rpartition(":")[2]
    if isinstance(source.recipe, EnvSpec):
        return source.recipe.id == env_id
    spec = gym.registry.get(env_id)
    stored_forms = (name, spec.entry_point if spec else name)
    given_forms = (source.name, source.recipe, own_name(source.recipe))
    return any(form in stored_forms for form in given_forms)
