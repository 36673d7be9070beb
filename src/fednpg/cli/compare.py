"""The command `fednpg compare`."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import fednpg
from fednpg.cli.flags import BASELINE, ENV_ARGUMENT, flags_of
from fednpg.cli.options import ENV_ARG_FLAGS, setting_flags
from fednpg.cli.output import prints_to_stderr

if TYPE_CHECKING:
    from fednpg.studies.comparing import Comparison

_SETTING_FLAGS = setting_flags(
    without=("participation", "target_return", "byte_budget", "personal")
)


@flags_of(
    fednpg.compare,
    env=ENV_ARGUMENT,
    baseline=BASELINE,
    extra=ENV_ARG_FLAGS | _SETTING_FLAGS,
)
def compare(**arguments: Any) -> None:
    """Run the comparison, and print a table with a row for each agent."""
    with prints_to_stderr():
        comparison = fednpg.compare(**arguments)
    _print_table(comparison)
    if arguments["seeds"] > 1:
        print("± is a 95% interval over the seeds. A choice wins only beyond the intervals.")
    else:
        print("One seed cannot tell a gap from noise, so no choice wins; raise --seeds.")
    print(comparison.page)


def _print_table(comparison: "Comparison") -> None:
    choices = comparison.choices
    print("agent", *(f"{choice:>20}" for choice in choices), " best")
    for row in comparison.rows:
        cells = [_cell(row[choice], row[f"{choice}_high"]) for choice in choices]
        print(f"{row['agent']:>5}", *(f"{cell:>20}" for cell in cells), "", _verdict(row))
        for key in comparison.info:
            means = [row[f"{choice}_info_{key}"] for choice in choices]
            print(f"  {key}:\n     ", *(f"{mean:>20.5g}" for mean in means))


def _cell(mean: Any, high: Any) -> str:
    """Write a mean with its interval, whose upper end `high` is NaN if there was one seed."""
    if math.isnan(high):
        return f"{mean:.5g}"
    return f"{mean:.5g} ± {high - mean:.3g}"


def _verdict(row: Mapping[str, object]) -> str:
    if row.get("over_a_limit"):
        return f"{_winner(row)}; over a limit: {row['over_a_limit']}"
    return _winner(row)


def _winner(row: Mapping[str, object]) -> str:
    if row["best"]:
        return str(row["best"])
    if row["beaten"]:
        return f"none; behind another: {row['beaten']}"
    return "none"
