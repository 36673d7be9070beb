from pathlib import Path
from typing import Annotated, Any

import typer

import fednpg
from fednpg.cli.env_args import EnvArgs, parse_env_args
from fednpg.cli.options import Config, EnvName, Jobs, Preset, given, setting_flags
from fednpg.cli.stdout import prints_to_stderr


@setting_flags(without=("participation", "target_return", "byte_budget"))
def compare(
    env: EnvName = None,
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the runs and the report go.")],
    seeds: Annotated[int, typer.Option(help="How many, counting up from --seed.")] = 3,
    tuning: Annotated[
        float, typer.Option(help="The share of the iterations for which a tuned agent is alone.")
    ] = 0.2,
    config: Config = None,
    preset: Preset = None,
    env_arg: EnvArgs = None,
    jobs: Jobs = None,
    **flags: Any,
) -> None:
    settings = given(flags | {"env_args": parse_env_args(env_arg) or None})
    with prints_to_stderr():
        result = fednpg.compare(
            env,
            out=out,
            seeds=seeds,
            tuning=tuning,
            config=config,
            preset=preset,
            jobs=jobs,
            **settings,
        )
    columns = ("alone", "federated", "tuned")
    print("agent", *(f"{name:>10}" for name in columns), " best")
    for row in result.rows:
        print(f"{row['agent']:>5}", *(f"{row[name]:>10.5g}" for name in columns), "", row["best"])
    print(result.page)
