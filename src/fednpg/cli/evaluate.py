"""The command `fednpg evaluate`."""

import json
from typing import Any

import fednpg
from fednpg.cli.flags import POLICY_ARGUMENT, Flag, flags_of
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
    extra={"as_json": Flag(spelling="--json", kind=bool, help="Print JSON instead of a table.")},
)
def evaluate(as_json: bool = False, **arguments: Any) -> None:
    """Evaluate a policy, and print the result as a table or as JSON."""
    with prints_to_stderr():
        result = fednpg.evaluate(**arguments)
    deterministic = arguments["deterministic"]
    if as_json:
        print(json.dumps(result.summary() | {"deterministic": deterministic} | vars(result)))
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
    for key, value in result.info.items():
        print(f"{key}: {value:.5g}")
    if result.environments > 1:
        for agent, value in enumerate(result.agent_returns):
            print(f"agent {agent}: return {value:.5g}")
