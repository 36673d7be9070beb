"""The calls that use a trained policy: `evaluate` and `export`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from fednpg.arguments import merged
from fednpg.config import CLASSES, MAX_EPISODE_STEPS, Settings, validated
from fednpg.envs.episodes import Trial
from fednpg.envs.making import Envs, Source, sources
from fednpg.envs.naming import Recipe, own_name
from fednpg.errors import InputError
from fednpg.policy.onnx_export import export_onnx
from fednpg.policy.saved import Policy, load, owner_of, personal_file
from fednpg.runs.evaluation import FIRST_SEED, Evaluation, Evaluator, recording
from fednpg.runs.fingerprint import fingerprint
from fednpg.runs.folder import RunFolder
from fednpg.runs.trust import Trust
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
    """
    if not 1 <= episodes <= MAX_EPISODES or seed < 0 or (max_steps is not None and max_steps < 1):
        raise InputError(
            f"episodes must be 1 to {MAX_EPISODES:,}, seed 0 or more, and max_steps 1 or more"
        )
    if not isinstance(path, Policy) and agent is None:
        path, agent = owner_of(path)  # so that a personal policy meets its own agent's environment
    policy = _loaded(path, network, agent)
    given = {"wrapper": wrapper, "info": info, "timeout": timeout, "env_python": env_python}
    changes = {key: it for key, it in given.items() if it is not None}
    here = {} if env is None else {"env_python": None}
    settings, made = _environments(path, env, here | changes)
    made_by_name = all(source.name for source in made.values())
    _check_wrappers(policy, settings, chosen=wrapper is not None or not made_by_name)
    own = {}
    if agent is not None:
        if agent not in made:
            raise InputError(f"env is another agent's environment than that of agent {agent}")
        made = {agent: made[agent]}
    elif not isinstance(path, Policy):
        own = _personal(path, made, network)
        if settings.personal and len(made) > 1 and not own:
            log.warning("%s has no personal policies, so the common one is evaluated", path)
    extra = dict(env_args or {}) | ({"render_mode": "rgb_array"} if video else {})
    settings = settings.model_copy(update={"eval_env_args": merged(settings.eval_env_args, extra)})
    seeds = range(seed, seed + episodes)
    trial = Trial(
        policy, seeds, deterministic and not sampled, max_steps, measured=settings.measured
    )
    with (
        recording(as_path(video)) if video else nullcontext() as film,
        Evaluator(list(made.values()), settings) as evaluator,
    ):
        if evaluator.players and not isinstance(path, Policy):  # all of them play
            own = _personal(path, range(evaluator.players), network)
        result = evaluator.run(trial, film, own, agent)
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
) -> Path:
    """Write a policy as ONNX, with its normaliser and action bounds, and return the file's path.

    Args:
        path: A run folder, a policy file or a `Policy`.
        onnx: The ONNX file to write.
        action_masks: Whether action masks are an input. Unset: if the policy's task had them.
        network: Your copy of the network, as a class or module:Class, if it is not one of ours.
        agent: In a run with `personal`, the agent whose policy to export.
    """
    if (file := as_path(onnx)).suffix in (".safetensors", ".toml", ".jsonl", ".json"):
        raise InputError(f"{file} is named like a file of a run; name it *.onnx")
    policy = _loaded(path, network, agent)
    if agent is None and not isinstance(path, Policy) and personal_file(path, 0).exists():
        log.warning("this is the common policy; --agent K exports an agent's own")
    if policy.wrappers is None and not isinstance(path, Policy):  # a file of format 3 or earlier
        policy = replace(policy, wrappers=_wrappers_of_run(path))
    if policy.wrappers:
        text = "the policy was trained under the wrappers %s, which the graph does not apply"
        log.warning(text, ", ".join(policy.wrappers))
    export_onnx(policy, file, policy.spaces.masked if action_masks is None else action_masks)
    return file


def _check_wrappers(policy: Policy, settings: Settings, chosen: bool) -> None:
    """Say which wrappers an evaluation has. `chosen` is whether the user could have set them."""
    trained = ", ".join(policy.wrappers or ())
    if trained and not settings.wrapper and not chosen:
        flags = " ".join(f"--wrapper {name}" for name in policy.wrappers or ())
        raise InputError(
            f"the policy was trained under wrappers, and no file makes fednpg import one; "
            f"if you trust them, give {flags:.500}, or else give a factory as the environment"
        )
    if trained and policy.wrappers != settings.wrapper:
        log.warning("the policy was trained under the wrappers %.500s", trained)
    if trained or settings.wrapper:
        log.warning("evaluating under the wrappers: %s", ", ".join(settings.wrapper) or "none")


def _wrappers_of_run(path: str | Path) -> tuple[str, ...] | None:
    folder = RunFolder(path if as_path(path).is_dir() else as_path(path).parent)
    is_run = folder.config.exists() and folder.record.exists()
    return folder.read_settings().wrapper if is_run else None


def _loaded(path: str | Path | Policy, network: str | type | None, agent: int | None) -> Policy:
    if isinstance(path, Policy) and agent is not None:
        raise InputError("a Policy is one agent's already; with agent, give the run's folder")
    return path if isinstance(path, Policy) else load(path, network, agent)


def _personal(
    path: str | Path, agents: Iterable[int], network: str | type | None
) -> dict[int, Policy]:
    files = (personal_file(path, it) for it in agents)
    return {at: load(file, network) for at, file in enumerate(files) if file.exists()}


def _environments(
    path: str | Path | Policy, env: Envs | None, changes: Mapping[str, object]
) -> tuple[Settings, dict[int, Source]]:
    """By agent. Any environment gets the run's wrappers, but only its own gets its arguments."""
    stored, factory = validated(Settings, changes), None
    if not isinstance(path, Policy):
        folder = RunFolder(path if as_path(path).is_dir() else as_path(path).parent)
        if folder.config.exists() and (env is None or folder.record.exists()):
            stored, factory = folder.read_settings(**changes), folder.read_record().factory
            typed = {*changes, *CLASSES, *(["env"] if env is not None else [])}
            Trust(folder).check_code(stored, typed)
    if env is None:
        if stored.env is None:
            raise InputError(f"{path} does not name its environment; give one with --env")
        return stored, dict(enumerate(sources(stored)))
    count = len(env) if isinstance(env, list | tuple) else 1
    bare = stored.model_copy(update={"agents": count, "env_args": {}, "agent_env_args": ()})
    made = sources(bare, env)
    # Each personal policy meets a single other environment.
    repeats = stored.agents if stored.personal and count == 1 else 1
    other = bare.model_copy(update={"eval_env_args": {}}), dict(enumerate(made * repeats))
    if not stored.has_arguments or count not in (1, stored.agents):
        return other
    if stored.env is None:  # a factory's code may have changed, so any stands for the run's own
        classes = [replace(it, recipe=_class_of(it)) for it in made]
        again = not all(it.name for it in made) or factory in [*map(fingerprint, (made, classes))]
        own = list(range(stored.agents)) if again else []
    else:
        stored_as = (stored.env,) if isinstance(stored.env, str) else stored.env
        agents = range(stored.agents)
        own = [it for it in agents if _is_named(made[it % count], stored_as[it % len(stored_as)])]
    if not own or 1 < count != len(own):
        return other
    every = sources(stored, env)
    return stored, {it: every[it] for it in own}


def _class_of(source: Source) -> Recipe:
    """A class's name may stand for the id that it is registered under."""
    entry = getattr(source.recipe, "entry_point", None)
    return entry if callable(entry) else source.recipe


def _is_named(source: Source, name: str) -> bool:
    """Whether a stored name stands for it, with no import of what that names."""
    if isinstance(source.recipe, EnvSpec):
        return source.recipe.id == name.rpartition(":")[2]
    spec = gym.registry.get(name.rpartition(":")[2])
    named = (name, spec.entry_point if spec else name)
    return any(it in named for it in (source.name, source.recipe, own_name(source.recipe)))
