"""Was joining worth it? Each agent alone, federated in three ways, and under any baselines."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import cloudpickle
import numpy as np

from fednpg.collectors.demos import Share, holds_logs
from fednpg.combinations import CLASHES
from fednpg.config import Settings
from fednpg.engines.processes import cores
from fednpg.envs.episodes import Baseline, Trial
from fednpg.envs.making import Envs, Source
from fednpg.errors import AgentError, FedNPGError, InputError
from fednpg.federation.step_size import radius
from fednpg.importing import imported, is_controller
from fednpg.policy.saved import load
from fednpg.runs.evaluation import Evaluation, Evaluator, usual_trial
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import read_metrics
from fednpg.runs.training import requested
from fednpg.storage.files import as_path, make_subfolder
from fednpg.studies.figures import draw_choices
from fednpg.studies.grid import MAX_RUNS
from fednpg.studies.page import Cell, Row, Section, check_page, write_page
from fednpg.studies.statistics import beats, interval, probability_of_improvement
from fednpg.studies.sweeping import run_sweep

CHOICES = {
    "alone": "Alone",
    "federated": "Federated",
    "personal": "Federated, with a personal part",
    "tuned": "Federated, then tuned alone",
}
NOTHING = "nothing"  # the baseline whose every action is zero, or as near as is allowed
_TIMED = 4  # iterations, from which the time is estimated

Scores = Mapping[str, Sequence[Evaluation]]  # one agent's: for each choice, one per seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    rows: Sequence[Row]  # one per agent, for `pandas.DataFrame`
    page: Path
    choices: Sequence[str]  # a row has each one's mean, and its NAME_low, NAME_high and NAME_seeds
    info: Sequence[str] = ()  # the entries that episodes had; a row has each one as NAME_info_KEY


def compare(
    env: Envs | None = None,
    *,
    out: str | Path,
    seeds: int = 3,
    tuning: float = 0.2,
    baseline: object = (),
    config: str | Path | None = None,
    preset: str | None = None,
    jobs: int | None = None,
    **settings: object,
) -> Comparison:
    """Find out whether each agent does better alone or federated. Call it again to carry on.

    Every choice gets the same number of an agent's own batches, and its score is the mean of
    `eval_episodes` episodes. The result has a row for each agent, whose `best` is None unless one
    choice beats every other beyond the noise.

    Args:
        env: A Gymnasium id, module:Name-v0, a factory or its module:function, or a list with one
            for each agent.
        out: Where the runs and the report go.
        seeds: How many seeds to run, counting up from `seed`.
        tuning: The share of the iterations, at the end, for which a tuned agent is alone.
        baseline: Controllers to score as one more column each: a controller as `demos` takes one,
            its module:function, or "nothing" for actions of zero.
        config: A TOML file of settings. Those that are given directly override it.
        preset: Ready-made settings, "paper" or "tuned". The config overrides them.
        jobs: How many runs go on at a time. Unset: one per core.
        settings: Any setting of `train`, such as `agents=8`.
    """
    request, made = requested(env, config, preset, settings)
    whole, folder = request.settings(), as_path(out)
    _check(whole, seeds, tuning)
    check_page(folder)
    # Agents that are alike would only repeat each other's runs.
    kinds = [(id(it), whole.steps_of(at), whole.demos_of(at)) for at, it in enumerate(made)]
    like = [kinds.index(kind) for kind in kinds]
    distinct = sorted(set(like))
    controllers = _controllers(baseline)
    # Before any training, which a fault in one of these, or in `eval_env_args`, would waste.
    fixed = {agent: _baselines(controllers, made[agent], whole) for agent in distinct}
    paths = _train(whole, made, distinct, seeds, tuning, folder, jobs)
    results = {
        agent: {**_evaluate(paths[agent], agent, made[agent], whole), **fixed[agent]}
        for agent in distinct
    }
    every = (it for own in results.values() for runs in own.values() for it in runs)
    info = sorted({key for it in every for key in it.info})
    rows = [{"agent": agent, **_row(results[first], info)} for agent, first in enumerate(like)]
    scores = {
        CHOICES.get(name, name): np.transpose(
            [[it.return_mean for it in results[agent][name]] for agent in distinct]
        )
        for name in results[0]
    }
    title = whole.env if isinstance(whole.env, str) else ""
    figure = {"compare": draw_choices(title, [f"Agent {it}" for it in distinct], scores)}
    text = (
        f"Each choice has {whole.iterations:,} of the agent's own batches. A return is the mean "
        f"of {whole.eval_episodes} episodes with deterministic actions, over {seeds} seeds. "
        "A tick is one seed. From two seeds on, a bar is Student's 95% interval. A choice beats "
        "another only if their intervals are apart and its lead holds over the episodes. The best "
        "beats every other. The last column is the probability that the federated and then tuned "
        "policy ends above one trained alone. Agents that are alike share the first one's "
        "results, and are drawn once."
    )
    section = Section("compare", "Each agent's return", text, figure, rows)
    page = write_page(folder, "fednpg: was joining worth it?", [section])
    return Comparison(rows, page, tuple(results[0]), info)


def _check(whole: Settings, seeds: int, tuning: float) -> None:
    if min(whole.agents, whole.iterations) < 2:
        raise InputError("compare needs two agents or more, and two iterations")
    if not 0 < 2 * seeds * whole.agents <= MAX_RUNS:
        raise InputError(f"seeds must be 1 or more, for at most {MAX_RUNS:,} runs")
    if not 0 < tuning < 1:
        raise InputError("tuning must lie between 0 and 1")
    if whole.participation < 1 or whole.target_return is not None or whole.byte_budget:
        raise InputError("compare takes no participation, target_return or byte_budget")


def _controllers(given: object) -> dict[str, Baseline]:
    """By the name of each one's column."""
    controllers: dict[str, Baseline] = {}
    for one in given if isinstance(given, list | tuple) else [given]:
        function = imported(one) if isinstance(one, str) and ":" in one else one
        if one != NOTHING and not is_controller(function):
            raise InputError(f"a baseline is module:function or {NOTHING}, not {one!r:.200}")
        name = one if isinstance(one, str) else getattr(one, "__name__", type(one).__name__)
        if name in (*CHOICES, *controllers, "agent", "best", "beaten"):
            raise InputError(f"a column is named {name} already, so no baseline can be")
        try:
            controllers[name] = Baseline(None if one == NOTHING else cloudpickle.dumps(function))
        except Exception as error:
            raise InputError(f"the baseline {name} cannot be sent to a worker: {error}") from None
    return controllers


def _baselines(controllers: Mapping[str, Baseline], source: Source, whole: Settings) -> Scores:
    scores = {}
    with Evaluator([source], whole) as evaluator:
        if evaluator.players:
            raise InputError("compare trains each agent alone, and a world's players cannot be")
        evaluator.check(Baseline(None))
        for name, controller in controllers.items():
            trial = usual_trial(controller, whole.eval_episodes, whole.measured)
            try:
                scores[name] = [evaluator.run(trial)]
            except FedNPGError as error:
                raise InputError(f"with the baseline {name}, {error}") from None
    return scores


def _train(
    whole: Settings,
    made: Sequence[Source],
    agents: Sequence[int],
    seeds: int,
    tuning: float,
    out: Path,
    jobs: int | None,
) -> dict[int, dict[str, Sequence[Path]]]:
    """For each of the agents and each choice, a run folder per seed."""

    def sweep(name: str, runs: list[Settings], own: Sequence[Source]) -> Sequence[Path]:
        env = [source.name or source.recipe for source in own]
        tally = run_sweep(runs, make_subfolder(out / name), jobs, env=env)
        for path, cause in tally.failed.items():
            raise AgentError(f"{path} failed: {cause}")
        return tally.paths

    length = whole.iterations
    handover = length - min(length - 1, max(1, round(tuning * length)))
    shared = [
        whole.model_copy(update={"seed": whole.seed + at, "personal": False}) for at in range(seeds)
    ]
    personal = [it.model_copy(update={"personal": True}) for it in shared]
    personal = [it for it in personal if not any(clash.holds(it) for clash in CLASHES)]
    out.mkdir(parents=True, exist_ok=True)
    if not (first := out / f"federated-{handover}").exists():  # later, each sweep has its own clock
        brief, began = {"iterations": min(_TIMED, handover)}, time.monotonic()
        (path,) = sweep(first.name, [shared[0].model_copy(update=brief)], made)
        clock = [0, *(it.seconds for it in read_metrics(RunFolder(path).metrics))]
        start, each = time.monotonic() - began - clock[-1], np.median(np.diff(clock))
        federations = 1 + bool(personal)
        runs = 1 + federations + 2 * len(agents)
        work = length * (federations + (1 + tuning) * len(agents) / whole.agents)
        seconds = round((runs * start + work * each) * seeds / min(jobs or cores(), seeds))
        log.info("the %d runs will take about %s", runs * seeds, timedelta(seconds=seconds))
    # The federation stops where the tuning starts, and a copy of it then goes on.
    early = [it.model_copy(update={"iterations": handover}) for it in shared]
    starts = sweep(first.name, early, made)
    later = make_subfolder(out / f"federated-{length}")
    for path in starts:
        RunFolder(path).copy_to(later / path.name)
    joined = {"federated": sweep(later.name, shared, made)}
    if personal:
        joined["personal"] = sweep("personal", personal, made)
    halflife = whole.delta_halflife and whole.delta_halflife + handover
    schedule = {"iterations": length - handover, "delta_halflife": halflife}
    total = sum(map(whole.steps_of, range(whole.agents)))
    reached = radius(RunFolder(starts[0]).read_settings(), handover + 1) / whole.eta**2
    paths = {}
    for agent in agents:
        # A gradient's noise grows as its batch shrinks, and long steps would undo the policy.
        schedule["delta"] = reached * whole.steps_of(agent) / total
        alone = [_alone(it, agent, made[agent]) for it in shared]
        tuned = [
            it.model_copy(update=schedule | {"init_policy": str(start)})
            for it, start in zip(alone, starts, strict=True)
        ]
        both = sweep(f"agent-{agent}", alone + tuned, [made[agent]])
        paths[agent] = {"alone": both[:seeds], **joined, "tuned": both[seeds:]}
    return paths


def _alone(run: Settings, agent: int, source: Source) -> Settings:
    own = {"env": source.name, "env_args": source.arguments, "agent_env_args": ()}
    single = {"agents": 1, "steps": (run.steps_of(agent),), "secure": None, "min_agents": None}
    demos = run.demos_of(agent)
    if len(run.demos) == 1 and holds_logs(demos[0]):
        demos = (Share(demos[0], agent, run.agents).name,)
    single |= {"robust": False, "honest": None, "demos": demos}
    return run.model_copy(update=own | single)


def _evaluate(
    runs: Mapping[str, Sequence[Path]], agent: int, source: Source, whole: Settings
) -> Scores:
    def trial(choice: str, path: Path) -> Trial:
        policy = load(path, whole.network, agent if choice == "personal" else None)
        return usual_trial(policy, whole.eval_episodes, whole.measured)

    with Evaluator([source], whole) as evaluator:
        return {it: [evaluator.run(trial(it, path)) for path in runs[it]] for it in runs}


def _row(results: Scores, info: Sequence[str]) -> Row:
    # A baseline is not trained, so every seed would give it the same returns.
    seeds = max(map(len, results.values()))
    returns = {
        name: np.resize([it.returns for it in own], (seeds, len(own[0].returns)))
        for name, own in results.items()
    }
    scores = {name: it.mean(axis=1) for name, it in returns.items()}
    beaten = {name: {it for it in returns if beats(returns[name], returns[it])} for name in returns}
    row: dict[str, Cell] = {name: float(it.mean()) for name, it in scores.items()}
    row["best"] = next((name for name in returns if beaten[name] == returns.keys() - {name}), None)
    row["beaten"] = " ".join(name for name in returns if any(name in it for it in beaten.values()))
    for name, values in scores.items():
        row[f"{name}_seeds"] = " ".join(f"{it:.5g}" for it in values)
        row[f"{name}_low"], row[f"{name}_high"] = interval(values, fewest=2).tolist()
        for key in info:
            found = [it.info[key] for it in results[name] if key in it.info]
            row[f"{name}_info_{key}"] = float(np.mean(found)) if found else math.nan
    chance = float(probability_of_improvement(scores["tuned"], scores["alone"]))
    return row | {"tuned_beats_alone": chance if len(scores["tuned"]) > 1 else math.nan}
