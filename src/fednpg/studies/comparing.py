"""Was joining worth it? Each agent alone, federated in three ways, and under any baselines."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np

from fednpg import limits
from fednpg.arrays import Array
from fednpg.collectors.demos import Share, fallbacks_of, holds_logs
from fednpg.combinations import CLASHES
from fednpg.config import Settings
from fednpg.engines.processes import cores
from fednpg.envs.episodes import Baseline, Trial, mean_info
from fednpg.envs.making import Envs, Source
from fednpg.errors import AgentError, InputError
from fednpg.federation.step_size import radius
from fednpg.policy.saved import load
from fednpg.runs.evaluation import Evaluation, Evaluator, baselines_of, usual_trial
from fednpg.runs.folder import RunFolder
from fednpg.runs.metrics import read_metrics
from fednpg.runs.training import requested
from fednpg.storage.files import as_path, make_subfolder
from fednpg.studies.figures import Drawing, draw_choices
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
_VERDICT_COLUMNS = ("agent", "best", "beaten", "over_a_limit")
_TIMED_ITERATIONS = 4  # from which the time of the whole is estimated

Scores = Mapping[str, Sequence[Evaluation]]  # one agent's: for each choice, one per seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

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
    whole = request.settings()
    folder = as_path(out)
    _check(whole, seeds, tuning)
    check_page(folder)
    representatives = _representatives(whole, made)
    distinct = sorted(set(representatives))
    # The baselines go first: a fault in one, or in `eval_env_args`, would waste the training.
    controllers = baselines_of(baseline, taken=(*CHOICES, *_VERDICT_COLUMNS))
    baselines = {agent: _baselines(controllers, made[agent], whole) for agent in distinct}
    paths = _train(_Study(whole, made, seeds, tuning, folder, jobs), distinct)
    results = {
        agent: {**_evaluate(paths[agent], agent, made[agent], whole), **baselines[agent]}
        for agent in distinct
    }

    info = _info_keys(results.values())
    rows = [
        {"agent": agent, **_row(results[representative], info, whole.limits_of(agent))}
        for agent, representative in enumerate(representatives)
    ]
    section = Section(
        name="compare",
        title="Each agent's return",
        text=_caption(whole, seeds),
        figures={"compare": _figure(whole, results)},
        rows=rows,
    )
    page = write_page(folder, "fednpg: was joining worth it?", [section])
    return Comparison(rows, page, choices=tuple(results[0]), info=info)


def _representatives(whole: Settings, made: Sequence[Source]) -> list[int]:
    """Return, for each agent, the first that is like it. The rest would only repeat its runs."""
    fallbacks = fallbacks_of(whole)
    kinds = [
        (
            id(source),
            whole.steps_of(agent),
            whole.demos_of(agent),
            whole.limits_of(agent),
            fallbacks[agent % len(fallbacks)],
        )
        for agent, source in enumerate(made)
    ]
    return [kinds.index(kind) for kind in kinds]


def _info_keys(results: Iterable[Scores]) -> list[str]:
    keys: set[str] = set()
    for scores in results:
        for evaluations in scores.values():
            keys.update(*map(_measures, evaluations))
    return sorted(keys)


def _measures(evaluation: Evaluation) -> dict[str, float]:
    return evaluation.info | evaluation.costs


def _figure(whole: Settings, results: Mapping[int, Scores]) -> Drawing:
    choices = {}
    for name in results[0]:
        by_agent = [
            [evaluation.return_mean for evaluation in scores[name]] for scores in results.values()
        ]
        choices[CHOICES.get(name, name)] = np.transpose(by_agent)
    title = whole.env if isinstance(whole.env, str) else ""
    return draw_choices(title, [f"Agent {agent}" for agent in results], choices)


def _caption(whole: Settings, seeds: int) -> str:
    return (
        f"Each choice has {whole.iterations:,} of the agent's own batches. A return is the mean "
        f"of {whole.eval_episodes} episodes with deterministic actions, over {seeds} seeds. "
        "A tick is one seed. From two seeds on, a bar is Student's 95% interval. A choice beats "
        "another only if their intervals are apart and its lead holds over the episodes. The best "
        "beats every other. The last column is the probability that the federated and then tuned "
        "policy ends above one trained alone. Agents that are alike share the first one's "
        "results, and are drawn once."
    )


def _check(whole: Settings, seeds: int, tuning: float) -> None:
    if min(whole.agents, whole.iterations) < 2:
        raise InputError("compare needs two agents or more, and two iterations")
    if not 0 < 2 * seeds * whole.agents <= MAX_RUNS:
        raise InputError(f"seeds must be 1 or more, for at most {MAX_RUNS:,} runs")
    if not 0 < tuning < 1:
        raise InputError("tuning must lie between 0 and 1")
    if whole.participation < 1 or whole.target_return is not None or whole.byte_budget:
        raise InputError("compare takes no participation, target_return or byte_budget")
    if whole.delta_schedule:
        raise InputError("compare sets the radius of its tuning itself, so delta must be a number")


def _baselines(controllers: Mapping[str, Baseline], source: Source, whole: Settings) -> Scores:
    """Evaluate each baseline in one agent's environment."""
    with Evaluator([source], whole) as evaluator:
        if evaluator.players:
            raise InputError("compare trains each agent alone, and a world's players cannot be")
        evaluator.check(Baseline(None))
        results = evaluator.run_baselines(controllers, like=usual_trial(Baseline(None), whole))
    return {name: [result] for name, result in results.items()}


@dataclass(frozen=True)
class _Study:
    """The runs behind a comparison. Each method that trains returns a folder for each seed."""

    whole: Settings  # of the whole federation
    made: Sequence[Source]
    seeds: int
    tuning: float
    out: Path
    jobs: int | None

    @property
    def handover(self) -> int:
        """The iterations that a tuned agent spends in the federation."""
        length = self.whole.iterations
        alone = min(length - 1, max(1, round(self.tuning * length)))
        return length - alone

    def shared_runs(self, **changes: object) -> list[Settings]:
        """Return the settings of each seed's federation on one policy, with these changes."""
        first = self.whole.seed
        return [
            self.whole.model_copy(update={"seed": seed, "personal": False, **changes})
            for seed in range(first, first + self.seeds)
        ]

    def personal_runs(self) -> list[Settings]:
        """Return the settings with a personal part, or none if the other settings refuse it."""
        runs = self.shared_runs(personal=True)
        return [run for run in runs if not any(clash.holds(run) for clash in CLASHES)]

    def sweep(self, name: str, runs: Sequence[Settings], made: Sequence[Source]) -> Sequence[Path]:
        """Carry out the runs in the subfolder `name`. Any failure ends the comparison."""
        env = [source.name or source.recipe for source in made]
        tally = run_sweep(runs, make_subfolder(self.out / name), self.jobs, env=env)
        for path, cause in tally.failed.items():
            raise AgentError(f"{path} failed: {cause}")
        return tally.paths

    def announce_time(self, name: str, distinct_agents: int) -> None:
        """Time the start of the first run in the subfolder `name`, and log an estimate for all."""
        first = self.shared_runs(iterations=min(_TIMED_ITERATIONS, self.handover))[0]
        began = time.monotonic()
        (path,) = self.sweep(name, [first], self.made)
        clock = [0, *(metrics.seconds for metrics in read_metrics(RunFolder(path).metrics))]
        start_up = time.monotonic() - began - clock[-1]
        iteration_seconds = np.median(np.diff(clock))

        # The counts are for one seed. Work is counted in iterations of the whole federation.
        federations = 2 if self.personal_runs() else 1
        runs = 1 + federations + 2 * distinct_agents
        lone_work = (1 + self.tuning) * distinct_agents / self.whole.agents
        work = self.whole.iterations * (federations + lone_work)
        at_once = min(self.jobs or cores(), self.seeds)
        seconds = round((runs * start_up + work * iteration_seconds) * self.seeds / at_once)
        log.info("the %d runs will take about %s", runs * self.seeds, timedelta(seconds=seconds))

    def finish_federations(self, starts: Sequence[Path]) -> Sequence[Path]:
        """Copy the federations that stopped at the handover, and train the copies to the end."""
        folder = make_subfolder(self.out / f"federated-{self.whole.iterations}")
        for path in starts:
            RunFolder(path).copy_to(folder / path.name)
        return self.sweep(folder.name, self.shared_runs(), self.made)

    def tuning_schedule(self, agent: int, start: Path) -> dict[str, object]:
        """Return the length and radius with which an agent goes on alone from a federation."""
        whole = self.whole
        reached = radius(RunFolder(start).read_settings(), self.handover + 1) / whole.eta**2
        total_steps = sum(map(whole.steps_of, range(whole.agents)))
        halflife = whole.delta_halflife
        if halflife:
            halflife += self.handover
        return {
            "iterations": whole.iterations - self.handover,
            "delta_halflife": halflife,
            # A gradient's noise grows as its batch shrinks, and long steps would undo the policy.
            "delta": reached * whole.steps_of(agent) / total_steps,
        }


def _train(study: _Study, agents: Sequence[int]) -> dict[int, dict[str, Sequence[Path]]]:
    """Train every choice. Return, for each of the agents and each choice, a folder per seed."""
    study.out.mkdir(parents=True, exist_ok=True)
    early = f"federated-{study.handover}"
    if not (study.out / early).exists():  # On a later call, each sweep shows its own time.
        study.announce_time(early, len(agents))
    # The federation stops where the tuning starts, and a copy of it then goes on.
    starts = study.sweep(early, study.shared_runs(iterations=study.handover), study.made)
    joined = {"federated": study.finish_federations(starts)}
    personal = study.personal_runs()
    if personal:
        joined["personal"] = study.sweep("personal", personal, study.made)

    paths = {}
    for agent in agents:
        source = study.made[agent]
        schedule = study.tuning_schedule(agent, starts[0])
        alone = [_alone(run, agent, source) for run in study.shared_runs()]
        tuned = [
            run.model_copy(update=schedule | {"init_policy": str(start)})
            for run, start in zip(alone, starts, strict=True)
        ]
        both = study.sweep(f"agent-{agent}", alone + tuned, [source])
        paths[agent] = {"alone": both[: study.seeds], **joined, "tuned": both[study.seeds :]}
    return paths


def _alone(run: Settings, agent: int, source: Source) -> Settings:
    """Return the settings with which one agent of a federation trains by itself."""
    demos = run.demos_of(agent)
    if len(run.demos) == 1 and holds_logs(demos[0]):
        demos = (Share(demos[0], agent, run.agents).name,)
    changes = {
        "env": source.name,
        "env_args": source.arguments,
        "agent_env_args": (),
        "agents": 1,
        "steps": (run.steps_of(agent),),
        "secure": None,
        "min_agents": None,
        "robust": False,
        "honest": None,
        "demos": demos,
        "fallback": run.fallback[agent : agent + 1] or run.fallback,
        "limit": limits.as_entries(run.limits_of(agent)),
    }
    return run.model_copy(update=changes)


def _evaluate(
    runs: Mapping[str, Sequence[Path]], agent: int, source: Source, whole: Settings
) -> Scores:
    """Evaluate the runs of each choice in one agent's environment."""

    def trial(choice: str, path: Path) -> Trial:
        policy = load(path, whole.network, agent if choice == "personal" else None)
        return usual_trial(policy, whole)

    with Evaluator([source], whole) as evaluator:
        return {
            choice: [evaluator.run(trial(choice, path)) for path in paths]
            for choice, paths in runs.items()
        }


def _row(results: Scores, info: Sequence[str], own_limits: limits.Limits) -> Row:
    """Return an agent's row of the table: each choice's mean, the verdict, and then the details."""
    seeds = max(map(len, results.values()))
    returns = {}
    for name, evaluations in results.items():
        by_seed = [evaluation.returns for evaluation in evaluations]
        # A baseline is not trained, so every seed would give it the same returns.
        returns[name] = np.resize(by_seed, (seeds, len(by_seed[0])))
    scores = {name: episodes.mean(axis=1) for name, episodes in returns.items()}

    row: dict[str, Cell] = {name: float(values.mean()) for name, values in scores.items()}
    # A choice that breaks a limit, in the mean over the seeds, has no part in the verdict.
    costs = {name: mean_info([one.costs for one in each]) for name, each in results.items()}
    over = [name for name in results if limits.broken(costs[name], own_limits)]
    row |= _verdict({name: returns[name] for name in returns if name not in over})
    if own_limits:
        row["over_a_limit"] = " ".join(over)
    for name, values in scores.items():
        row[f"{name}_seeds"] = " ".join(f"{value:.5g}" for value in values)
        row[f"{name}_low"], row[f"{name}_high"] = interval(values, fewest=2).tolist()
        for key in info:
            found = [table[key] for table in map(_measures, results[name]) if key in table]
            row[f"{name}_info_{key}"] = float(np.mean(found)) if found else math.nan
    chance = float(probability_of_improvement(scores["tuned"], scores["alone"]))
    row["tuned_beats_alone"] = chance if seeds > 1 else math.nan
    return row


def _verdict(returns: Mapping[str, Array]) -> dict[str, Cell]:
    """Name the choice that beats every other, if any, and each that some other beats."""
    best = None
    beaten: set[str] = set()
    for name in returns:
        losers = {rival for rival in returns if beats(returns[name], returns[rival])}
        beaten |= losers
        if losers == returns.keys() - {name}:
            best = name
    return {"best": best, "beaten": " ".join(name for name in returns if name in beaten)}
