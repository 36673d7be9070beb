import json
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fednpg.cli.options import EnvArgs, parse_env_args
from fednpg.errors import InputError
from fednpg.experience.environments import Source, recipe, sources
from fednpg.policy.saved import load
from fednpg.runs.evaluation import FIRST_SEED, MAX_EPISODE_STEPS, run_episodes
from fednpg.runs.folder import RunFolder
from fednpg.runs.video import recording


def evaluate(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a policy file.")],
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000)] = 10,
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
        int, typer.Option(min=1, help="The cap on an episode.")
    ] = MAX_EPISODE_STEPS,
) -> None:
    """Run a policy for some episodes, and report their returns and lengths."""
    policy = load(path)
    # An environment's own prints must not mix with the JSON.
    with redirect_stdout(sys.stderr), recording(video) if video else nullcontext() as watch:
        extra = parse_env_args(env_arg) | ({"render_mode": "rgb_array"} if video else {})
        result = run_episodes(
            policy,
            [Source(one.recipe, one.arguments | extra) for one in _sources(path, env)],
            episodes,
            deterministic=deterministic,
            seed=seed,
            max_steps=max_steps,
            watch=watch,
        )
    if result.capped:
        print(
            f"{result.capped} of {episodes} episodes were stopped at the cap of {max_steps} steps",
            file=sys.stderr,
        )
    summary = result.summary()
    if as_json:
        print(json.dumps(summary | {"deterministic": deterministic} | vars(result)))
        return
    print(f"{episodes} episodes, {'deterministic' if deterministic else 'sampled'} actions")
    columns = ("mean", "std", "min", "max")
    print(" " * 6, *(f"{column:>10}" for column in columns))
    for row in ("return", "length"):
        print(row, *(f"{summary[f'{row}_{column}']:>10.5g}" for column in columns))


def _sources(path: Path, env: str | None) -> list[Source]:
    if env is not None:
        return [Source(recipe(env), {})]
    folder = RunFolder(path if path.is_dir() else path.parent)
    if not folder.config.exists() or (settings := folder.read_settings()).env is None:
        raise InputError(f"{path} does not name its environment; give one with --env")
    return sources(settings)
