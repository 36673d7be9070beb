"""Judging a policy by whole episodes, in a worker process of its own."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import numpy as np

from fednpg import limits
from fednpg.arguments import merged
from fednpg.config import Settings
from fednpg.engines.local import LocalEngine
from fednpg.envs.episodes import Baseline, Episode, Frame, Trial, mean_info
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError
from fednpg.importing import Named, is_controller
from fednpg.policy.saved import Policy

FIRST_SEED = 10_000
NOTHING = "nothing"  # the baseline whose every action is zero, or as near as is allowed

Film = Callable[[Frame], None]  # It adds a frame to a video.


@dataclass(frozen=True)
class Evaluation:
    """The results of a policy's episodes."""

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    capped: int  # the episodes that had not ended at the cap on steps
    agent_returns: tuple[float, ...]  # agents with the same environment share their episodes
    environments: int  # how many of the agents' differ
    info: dict[str, float]  # each of the task's measures, as a mean over the agents that had it
    costs: dict[str, float] = field(default_factory=dict)  # each limited cost, in the same way
    agent_costs: tuple[dict[str, float], ...] = ()  # each agent's means over its episodes
    # What each controller of `evaluate`'s `baseline` does in the same episodes, by its name.
    baselines: "dict[str, Evaluation]" = field(default_factory=dict)

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], by_agent: Sequence[Sequence[Episode]], environments: int
    ) -> Self:
        """Sum up the episodes. `by_agent` has those that stand for each agent."""
        agent_info = [mean_info([episode.info for episode in own]) for own in by_agent]
        agent_costs = tuple(_mean_costs(own) for own in by_agent)
        return cls(
            costs=mean_info(agent_costs),
            agent_costs=agent_costs,
            returns=tuple(episode.total for episode in episodes),
            lengths=tuple(episode.length for episode in episodes),
            capped=sum(episode.capped for episode in episodes),
            agent_returns=tuple(map(_mean_return, by_agent)),
            environments=environments,
            info=mean_info(agent_info),
        )

    @property
    def return_mean(self) -> float:
        """The mean over the agents, each of which counts once however many episodes it had."""
        return float(np.nanmean(self.agent_returns))

    def keeps_limits(self, settings: Settings) -> bool:
        """Tell whether each agent kept its limits."""
        numbered = enumerate(self.agent_costs)
        return not any(limits.broken(costs, settings.limits_of(agent)) for agent, costs in numbered)

    def summary(self) -> dict[str, float]:
        """Return the statistics of the episodes' returns and lengths, by name."""
        return {
            "episodes": len(self.returns),
            "return_mean": self.return_mean,
            "return_std": float(np.std(self.returns)),
            "return_min": min(self.returns),
            "return_max": max(self.returns),
            "length_mean": float(np.mean(self.lengths)),
            "length_std": float(np.std(self.lengths)),
            "length_min": min(self.lengths),
            "length_max": max(self.lengths),
            "capped": self.capped,
        }


class Evaluator:
    """Plays episodes in a worker of its own, which closes at the end of a `with` block.

    Its environments can neither disturb those that train, nor hang or end this process.
    Of the settings it uses `eval_env_args`, the environments' seed, and the timeout.
    """

    def __init__(self, sources: Sequence[Source], settings: Settings) -> None:
        one_worker = settings.model_copy(update={"agents": len(sources), "workers": 1})
        held_out = {
            id(source): replace(source, arguments=merged(source.arguments, settings.eval_env_args))
            for source in sources
        }
        self._pool = LocalEngine(one_worker, [held_out[id(source)] for source in sources])
        # Each agent is represented by the first that has the same environment.
        first_with: dict[bytes, int] = {}
        self._representatives = [
            first_with.setdefault(pickled, agent) for agent, pickled in self._pool.sources.items()
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close(finished=True)

    @cached_property
    def players(self) -> int:
        """The number of players in a PettingZoo world, or 0 for any other environment."""
        with _in_evaluation():
            return self._pool.players()

    def check(self, policy: Policy | Baseline) -> None:
        """Make and reset each environment, so that one that cannot be made fails at the start."""
        self.run(Trial(policy, [FIRST_SEED], max_steps=0))

    def run(
        self,
        trial: Trial,
        film: Film | None = None,
        own: Mapping[int, Policy] | None = None,
        player: int | None = None,
    ) -> Evaluation:
        """Play the trial's episodes, and return their results.

        Args:
            trial: The policy, and a seed for each episode.
            film: A function that is given each frame.
            own: The agents' personal policies. With those, no two agents are alike.
            player: In a world, the only player whose results count.
        """
        trial = replace(trial, filmed=bool(film))
        if self.players:
            return self._run_in_world(replace(trial, own=own or {}), film, player)
        return self._run_in_turns(trial, film, own or {})

    def run_baselines(
        self, baselines: Mapping[str, Baseline], like: Trial
    ) -> dict[str, Evaluation]:
        """Have each baseline play the episodes of a trial, and return the results by name."""
        if baselines and self.players:
            raise InputError("a baseline controls one environment, and not a world's players")
        results = {}
        for name, baseline in baselines.items():
            try:
                results[name] = self.run(replace(like, policy=baseline))
            except FedNPGError as error:
                raise InputError(f"with the baseline {name}, {error}") from None
        return results

    def _run_in_world(self, trial: Trial, film: Film | None, player: int | None) -> Evaluation:
        """Have all the players play in every episode."""
        episodes = self._play(0, trial, film)

        def parts_of(player: int) -> list[Episode]:
            return [episode.players[player] for episode in episodes if player in episode.players]

        if player is None:
            by_player = [parts_of(index) for index in range(self.players)]
            return Evaluation.of(episodes, by_player, environments=self.players)
        parts = parts_of(player)
        if not parts:
            raise InputError(f"player {player} had no part in these episodes")
        return Evaluation.of(parts, [parts], environments=1)

    def _run_in_turns(
        self, trial: Trial, film: Film | None, own: Mapping[int, Policy]
    ) -> Evaluation:
        """Have the agents take turns, and play one episode each."""
        representatives = range(len(self._representatives)) if own else self._representatives
        played = {}
        for agent, seeds in _share_seeds(trial.seeds, representatives).items():
            turn = replace(trial, policy=own.get(agent, trial.policy), seeds=seeds)
            played[agent] = self._play(agent, turn, film)
        episodes = [episode for share in played.values() for episode in share]
        episodes.sort(key=lambda episode: episode.seed)
        by_agent = [played[agent] for agent in representatives]
        return Evaluation.of(episodes, by_agent, environments=len(played))

    def _play(self, agent: int, trial: Trial, film: Film | None) -> list[Episode]:
        episodes = []
        with _in_evaluation():
            for result in self._pool.play(agent, trial):
                if isinstance(result, Episode):
                    episodes.append(result)
                elif film:
                    film(result)
        return episodes


def _share_seeds(seeds: Sequence[int], agents: Sequence[int]) -> dict[int, list[int]]:
    """Deal the seeds to the agents in turn. One that would get none gets an extra seed."""
    shares: dict[int, list[int]] = {}
    for index, seed in enumerate(seeds):
        shares.setdefault(agents[index % len(agents)], []).append(seed)
    for offset, agent in enumerate(sorted(set(agents) - shares.keys()), 1):
        shares[agent] = [seeds[-1] + offset]
    return shares


@contextmanager
def _in_evaluation() -> Iterator[None]:
    try:
        yield
    except FedNPGError as error:
        raise type(error)(f"in evaluation, {error}") from None


def _mean_return(episodes: Sequence[Episode]) -> float:
    """Return the episodes' mean return, or NaN for a player that never took part."""
    if not episodes:
        return np.nan
    return float(np.mean([episode.total for episode in episodes]))


def _mean_costs(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return each cost's mean over the episodes. One that an episode never had was zero there."""
    keys = dict.fromkeys(key for episode in episodes for key in episode.costs)
    return {key: fmean(episode.costs.get(key, 0) for episode in episodes) for key in keys}


def usual_trial(policy: Policy | Baseline, settings: Settings) -> Trial:
    """Return a trial with the usual seeds, so that every policy meets the same episodes."""
    seeds = range(FIRST_SEED, FIRST_SEED + settings.eval_episodes)
    costs = list(limits.parsed(settings.limit))
    return Trial(policy, seeds, measured=settings.measured, costs=costs)


def baselines_of(given: object, taken: Collection[str] = ()) -> dict[str, Baseline]:
    """Check the baselines that the user gave, and return each under its name.

    `taken` has the names that no baseline may have.
    """
    baselines: dict[str, Baseline] = {}
    entries: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for one in entries:
        is_name = isinstance(one, str) and (":" in one or one == NOTHING)
        if not (is_name or is_controller(one)):
            raise InputError(f"a baseline is module:function or {NOTHING}, not {one!r:.200}")
        name = one if is_name else getattr(one, "__name__", type(one).__name__)
        if name in (*taken, *baselines):
            raise InputError(f"a column is named {name} already, so no baseline can be")
        if is_name:
            baselines[name] = Baseline(None if one == NOTHING else one)
        else:
            baselines[name] = Baseline(Named.of(one, name))
    return baselines
