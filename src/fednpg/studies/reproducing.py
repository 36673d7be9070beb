"""The experiments of Lan et al. (NeurIPS 2023), cut to a tier's lengths, and their figures."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import scipy  # It imports `scipy.stats`, which is slow, only when that is first used.

from fednpg.config import Settings, read_toml
from fednpg.engines.processes import cores
from fednpg.errors import unknown
from fednpg.storage.files import as_path, make_subfolder
from fednpg.studies.figures import Panel, draw_returns, draw_scaling
from fednpg.studies.grid import by_folder, read_sweep
from fednpg.studies.groups import Group, StoredRun, grouped, read_if_begun
from fednpg.studies.page import Row, Section, check_page, write_page
from fednpg.studies.reporting import curves_caption, summary_rows, table_caption
from fednpg.studies.statistics import Curves, mean
from fednpg.studies.sweeping import Tally, run_sweep, samples

NAMES = {
    "fednpg": "FedNPG",
    "fednpg-cg": "FedNPG",
    "fednpg-admm": "FedNPG-ADMM",
    "fedppo": "FedPPO",
    "fednpg-lean": "fednpg-lean",
}
_START_SECONDS = 6.0  # imports and compilation, per run
_FLOAT32_BYTES = 4.0
_TIERS = read_toml(Path(__file__).with_name("tiers.toml"))
_EXPERIMENTS = Path(__file__).with_name("experiments")


@dataclass(frozen=True)
class Reproduction:
    """What `reproduce` returns. With `estimate`, it has no page and no tally."""

    cost: str  # an estimate, in words
    page: Path | None = None
    tally: Tally | None = None


def reproduce(
    out: str | Path, *, tier: str = "quick", jobs: int | None = None, estimate: bool = False
) -> Reproduction:
    """Run the paper's experiments, and draw its figures. Call it again to carry on.

    Args:
        out: Where the runs and the report go.
        tier: How much to run: "quick", "standard" or "full".
        jobs: How many runs go on at a time. Unset: one per core.
        estimate: Only estimate the cost, and run nothing.
    """
    experiments = plan(tier)
    jobs = jobs or cores()
    folder = as_path(out)
    asked = [(name, run) for name, runs in experiments.items() for run in runs]
    runs = [run for _, run in asked]
    cost = f"{tier}: {_estimated_cost(runs, jobs)}"
    if estimate:
        return Reproduction(cost)

    check_page(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tally = run_sweep(runs, make_subfolder(folder / "runs"), jobs, iteration_seconds)
    done: dict[str, list[StoredRun]] = {name: [] for name in experiments}
    for (name, run), path in zip(asked, tally.paths, strict=True):
        stored = read_if_begun(path)
        if stored:
            done[name].append(stored.as_asked(run))
    return Reproduction(cost, page=write_paper(done, folder, tier), tally=tally)


def _estimated_cost(asked: Sequence[Settings], jobs: int) -> str:
    runs = by_folder(asked).values()  # Experiments share runs.
    steps = sum(run.iterations * samples(run) for run in runs)
    seconds = [_START_SECONDS + run.iterations * iteration_seconds(run) for run in runs]
    # However many cores there are, the wait is at least that for the longest run.
    wait = timedelta(seconds=round(max(sum(seconds) / jobs, *seconds)))
    return f"{len(runs)} runs, {steps:,.0f} steps, about {wait} on {jobs} cores"


def plan(tier: str) -> dict[str, list[Settings]]:
    """Return the runs of each of a tier's experiments, cut to the tier's seeds and lengths."""
    if tier not in _TIERS["tier"]:
        raise unknown("tier", tier, _TIERS["tier"])
    limits = _TIERS["tier"][tier]
    experiments: dict[str, list[Settings]] = {}
    for name in limits["experiments"]:
        experiments[name] = []
        for run in read_sweep(_EXPERIMENTS / f"{name}.toml"):
            if run.seed >= limits["seeds"][run.env]:
                continue
            iterations = run.iterations
            if name != "full-length":
                iterations = min(iterations, limits["iterations"][run.env])
            experiments[name].append(run.model_copy(update={"iterations": iterations}))
    return experiments


def iteration_seconds(run: Settings) -> float:
    """Estimate the time of one iteration on one core."""
    return float(_TIERS["microseconds"][run.env]) * 1e-6 * samples(run)


def write_paper(experiments: Mapping[str, Sequence[StoredRun]], out: Path, tier: str) -> Path:
    """Write the report, and return its page. An experiment with no runs is left out."""
    sections = [_SECTIONS[name](grouped(runs)) for name, runs in experiments.items() if runs]
    return write_page(out, f"FedNPG-ADMM reproduced: the {tier} tier", sections)


def _agents(groups: Sequence[Group]) -> Section:
    """Show the learning curves for each number of agents, in a panel per task and algorithm."""
    lines: dict[str, dict[str, Curves]] = {}
    for group in groups:
        panel = lines.setdefault(f"{group.task}, {NAMES[group.settings.algo]}", {})
        panel[f"N = {group.settings.agents}"] = Curves.of(group.runs)
    panels = [Panel(title=title, axis="iterations", lines=lines[title]) for title in lines]
    text = f"FedNPG's steps come from fednpg-cg. {curves_caption(groups)} {table_caption(groups)}"
    return Section(
        name="agents",
        title="Return against the number of agents",
        text=text,
        figures={"agents": draw_returns(panels)},
        rows=_table(groups, "algo", "agents"),
    )


def _algorithms(groups: Sequence[Group]) -> Section:
    """Compare the algorithms' learning curves, against iterations and against bytes."""
    lines: dict[str, dict[str, Curves]] = {}
    for group in groups:
        algo = group.settings.algo
        curves = Curves.of(group.runs)
        of_task = lines.setdefault(group.task, {})
        if algo == "fednpg-cg":
            of_task["FedNPG, bytes computed"] = _as_dense(curves, group.runs[0])
        else:
            of_task[NAMES[algo]] = curves
    axes = ("iterations", "bytes_up", "bytes")
    panels = [Panel(title=task, axis=axis, lines=lines[task]) for axis in axes for task in lines]
    text = (
        "FedNPG's steps come from fednpg-cg. In the figure its bytes are computed, as "
        "d(d + 1)/2 + d float32 numbers up and d down per agent and iteration; the next experiment "
        "but one measures them where the matrix fits. The table has measured bytes only. "
        + curves_caption(groups)
    )
    return Section(
        name="algorithms",
        title="Return and traffic with 8 agents",
        text=text,
        figures={"algorithms": draw_returns(panels, columns=len(lines))},
        rows=_table(groups, "algo"),
    )


def _as_dense(curves: Curves, run: StoredRun) -> Curves:
    """Replace the measured bytes by those of sending half of the Fisher matrix, and a gradient."""
    size = run.record.parameters
    messages = run.settings.agents * curves.costs["iterations"]
    up = _FLOAT32_BYTES * (size * (size + 1) // 2 + size) * messages
    down = _FLOAT32_BYTES * size * messages
    return replace(curves, costs=curves.costs | {"bytes_up": up, "bytes": up + down})


def _selection(groups: Sequence[Group]) -> Section:
    """Show the learning curves when each iteration draws only a share of the agents."""
    lines = {f"{group.settings.participation:.0%} drawn": Curves.of(group.runs) for group in groups}
    task = groups[0].task
    panels = [Panel(title=task, axis=axis, lines=lines) for axis in ("iterations", "bytes")]
    return Section(
        name="selection",
        title="FedNPG-ADMM with a share of 8 agents",
        text=curves_caption(groups),
        figures={"selection": draw_returns(panels)},
        rows=_table(groups, "participation"),
    )


def _uplink(groups: Sequence[Group]) -> Section:
    """Show how the bytes that an agent sends grow with the number of parameters."""
    points: dict[str, dict[int, float]] = {}
    for group in groups:
        (run,) = group.runs
        sizes = points.setdefault(NAMES[run.settings.algo], {})
        sizes[run.record.parameters] = run.history["bytes_up"][0]
    lines, rows = _power_laws(points, "d", "bytes_up")
    figure = draw_scaling(
        groups[0].task, "Parameters, d", "Bytes up per agent and iteration", lines
    )
    text = "Measured, with real matrices in FedNPG's messages. The paper expects slopes of 2 and 1."
    return Section(
        name="uplink",
        title="Uplink against d",
        text=text,
        figures={"uplink": figure},
        rows=rows,
    )


def _split(groups: Sequence[Group]) -> Section:
    """Show how the samples that each agent needs fall as more agents split one batch."""
    task = groups[0].task
    method = NAMES[groups[0].settings.algo]
    by_agents = {group.settings.agents: Curves.of(group.runs) for group in groups}
    peaks = [np.fmax.reduce(mean(curves.returns)[: curves.common]) for curves in by_agents.values()]
    target = min(peaks)
    costs = {agents: curves.cost_to_reach(target) for agents, curves in by_agents.items()}
    points = {agents: cost["samples_per_agent"] for agents, cost in costs.items() if cost}
    lines, rows = _power_laws({method: points}, "agents", "samples_per_agent")
    rows = [{"task": task, "method": method, "target": target, **row} for row in rows]
    title = f"{task}, to a return of {target:.4g}"
    figure = draw_scaling(title, "Agents, N", "Samples per agent (steps)", lines)
    text = (
        "The agents split one batch of fixed size, as in the paper's bound. The target is the "
        "highest return that every mean curve of the task reaches. The paper expects a slope of −1."
    )
    return Section(
        name="samples",
        title="Samples per agent against N",
        text=text,
        figures={"samples": figure},
        rows=rows,
    )


def _full_length(groups: Sequence[Group]) -> Section:
    """Show the learning curve of each task, over as many iterations as the paper has."""
    panels = [
        Panel(title=group.task, axis="iterations", lines={"FedNPG-ADMM": Curves.of(group.runs)})
        for group in groups
    ]
    return Section(
        name="full-length",
        title="FedNPG-ADMM with 8 agents, at the paper's length",
        text=curves_caption(groups),
        figures={"full-length": draw_returns(panels)},
        rows=_table(groups),
    )


def _table(groups: Sequence[Group], *columns: str) -> list[Row]:
    """Return the usual table with only these settings. The rest follow from task and algorithm."""
    narrowed = [
        replace(group, differing={name: str(getattr(group.settings, name)) for name in columns})
        for group in groups
    ]
    rows = summary_rows(narrowed)
    return [{name: cell for name, cell in row.items() if name != "label"} for row in rows]


def _power_laws(
    methods: Mapping[str, dict[int, float]], x: str, y: str
) -> tuple[dict[str, dict[int, float]], list[Row]]:
    """Return each method's points, labelled with the exponent that fits best, and as a table."""
    lines = {}
    rows: list[Row] = []
    for method, points in methods.items():
        slope = math.nan
        if len(points) > 1:
            log_sizes = np.log(list(points))
            log_costs = np.log(list(points.values()))
            slope = scipy.stats.linregress(log_sizes, log_costs).slope
        lines[f"{method}, slope {slope:.2f}"] = points
        for size, cost in points.items():
            rows.append({"method": method, x: size, y: cost, "slope": slope})
    return lines, rows


_SECTIONS = {
    "agents": _agents,
    "algorithms": _algorithms,
    "selection": _selection,
    "uplink": _uplink,
    "split": _split,
    "full-length": _full_length,
}
