import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fednpg.arguments import merged
from fednpg.cli.env_args import EnvArgs, parse_env_args
from fednpg.cli.options import given
from fednpg.cli.stdout import prints_to_stderr
from fednpg.collectors.environments import Source, sources
from fednpg.collectors.episodes import MAX_EPISODE_STEPS, Trial
from fednpg.config import Settings, validated
from fednpg.errors import InputError
from fednpg.policy.saved import load
from fednpg.runs.evaluation import FIRST_SEED, Evaluation, Evaluator
from fednpg.runs.folder import RunFolder
from fednpg.runs.trust import Trust
from fednpg.runs.video import recording


def evaluate(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a policy file.")],
    episodes: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="More are run if more agents differ.")
    ] = 10,
    deterministic: Annotated[
        bool,
        typer.Option("--deterministic/--sampled", help="Take the likeliest action, or draw one."),
    ] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record to an .mp4 or .gif file.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(help="An environment, instead of the run's own.")
    ] = None,
    env_arg: EnvArgs = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the first episode.")] = FIRST_SEED,
    max_steps: Annotated[
        int | None,
        typer.Option(
            min=1, help=f"The cap on an episode. Unset: its time limit, or {MAX_EPISODE_STEPS:,}."
        ),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="Seconds that one step may take. Unset: the run's.")
    ] = None,
) -> None:
    """Run a policy for some episodes, and report their returns and lengths."""
    trial = Trial(load(path), range(seed, seed + episodes), deterministic, max_steps)
    settings = _settings(path, env, given({"timeout": timeout}))
    extra = parse_env_args(env_arg) | ({"render_mode": "rgb_array"} if video else {})
    with prints_to_stderr(), recording(video) if video else nullcontext() as film:
        chosen = [Source(one.recipe, merged(one.arguments, extra)) for one in sources(settings)]
        with Evaluator(chosen, settings) as evaluator:
            result = evaluator.run(trial, film)
    if result.capped:
        cap = max_steps or MAX_EPISODE_STEPS
        count = f"{result.capped} of {len(result.returns)}"
        print(f"{count} episodes were stopped at the cap of {cap} steps", file=sys.stderr)
    if as_json:
        print(json.dumps(result.summary() | {"deterministic": deterministic} | vars(result)))
    else:
        _print_table(result, deterministic, by_agent=any(it != chosen[0] for it in chosen))


def _settings(path: Path, env: str | None, changes: dict[str, float]) -> Settings:
    if env is not None:
        return validated(Settings, {"env": env, "agents": 1} | changes)
    folder = RunFolder(path if path.is_dir() else path.parent)
    if not folder.config.exists() or (settings := folder.read_settings(**changes)).env is None:
        raise InputError(f"{path} does not name its environment; give one with --env")
    Trust(folder).check_code(settings)
    return settings


def _print_table(result: Evaluation, deterministic: bool, by_agent: bool) -> None:
    summary, columns = result.summary(), ("mean", "std", "min", "max")
    print(
        f"{len(result.returns)} episodes, {'deterministic' if deterministic else 'sampled'} actions"
    )
    print(" " * 6, *(f"{column:>10}" for column in columns))
    for row in ("return", "length"):
        print(row, *(f"{summary[f'{row}_{column}']:>10.5g}" for column in columns))
    for agent, value in enumerate(result.agent_returns if by_agent else ()):
        print(f"agent {agent}: return {value:.5g}")
