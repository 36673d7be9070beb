"""The command `fednpg evaluate`."""

import json
import math
from dataclasses import asdict
from typing import Any

import fednpg
from fednpg.cli.flags import BASELINE, POLICY_ARGUMENT, Flag, flags_of
from fednpg.cli.options import ENV_ARG
from fednpg.cli.output import prints_to_stderr

_ROWS = ("return", "length")
_COLUMNS = ("mean", "std", "min", "max")


@flags_of(
    fednpg.evaluate,
    without=["sampled"],
    path=POLICY_ARGUMENT,
    deterministic=Flag(
        spelling="--deterministic/--sampled", help="Take the likeliest action, or draw one."
    ),
    env_args=ENV_ARG,
    video=Flag(metavar="FILE"),
    baseline=BASELINE,
    extra={"as_json": Flag(spelling="--json", kind=bool, help="Print JSON instead of a table.")},
)
def evaluate(as_json: bool = False, **arguments: Any) -> None:
    """Evaluate a policy, and print the result as a table or as JSON."""
    with prints_to_stderr():
        result = fednpg.evaluate(**arguments)
    deterministic = arguments["deterministic"]
    if as_json:
        print(json.dumps(result.summary() | {"deterministic": deterministic} | asdict(result)))
    else:
        _print_table(result, deterministic)


def _print_table(result: "fednpg.Evaluation", deterministic: bool) -> None:
    summary = result.summary()
    manner = "deterministic" if deterministic else "sampled"
    print(f"{len(result.returns)} episodes, {manner} actions")
    print(" " * len("return"), *(f"{column:>10}" for column in _COLUMNS))
    for row in _ROWS:
        values = [summary[f"{row}_{column}"] for column in _COLUMNS]
        print(row, *(f"{value:>10.5g}" for value in values))
    if result.baselines:
        _print_beside_baselines(result)
        return
    for key, value in (result.info | result.costs).items():
        print(f"{key}: {value:.5g}")
    if result.environments > 1:
        for agent, value in enumerate(result.agent_returns):
            print(f"agent {agent}: return {value:.5g}")


def _print_beside_baselines(result: "fednpg.Evaluation") -> None:
    """Print a column of means for the policy, and one for each baseline."""
    columns = {"policy": _means(result)}
    columns |= {name: _means(baseline) for name, baseline in result.baselines.items()}
    rows = dict.fromkeys(row for means in columns.values() for row in means)
    margin = max(map(len, rows))
    print("\n" + " " * margin, *(f"{name:>10}" for name in columns))
    for row in rows:
        cells = [
            f"{means.get(row, math.nan):>{max(len(name), 10)}.5g}"
            for name, means in columns.items()
        ]
        print(row.ljust(margin), *cells)


def _means(result: "fednpg.Evaluation") -> dict[str, float]:
    means = {"return": result.return_mean} | result.info | result.costs
    if result.environments > 1:
        means |= {f"agent {agent}": value for agent, value in enumerate(result.agent_returns)}
    return means
