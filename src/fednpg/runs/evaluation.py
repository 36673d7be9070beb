"""Judging a policy by whole episodes, in a worker process of its own, and filming them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fednpg.arguments import merged
from fednpg.config import SUCCESS, Settings
from fednpg.engines.local import LocalEngine
from fednpg.envs.episodes import Baseline, Episode, Frame, Trial, mean_info
from fednpg.envs.making import Source
from fednpg.errors import FedNPGError, InputError, require
from fednpg.policy.saved import Policy
from fednpg.storage.files import check_replaceable, replacing

FIRST_SEED = 10_000


@dataclass(frozen=True)
class Evaluation:
    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    capped: int  # the episodes that had not ended at the cap on steps
    agent_returns: tuple[float, ...]  # agents with the same environment share their episodes
    environments: int  # how many of the agents' differ
    info: dict[str, float]  # each of the task's measures, as a mean over the agents that had it

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], by_agent: Sequence[Sequence[Episode]], environments: int
    ) -> Self:
        """`by_agent` has the episodes that stand for each agent."""
        return cls(
            returns=tuple(episode.total for episode in episodes),
            lengths=tuple(episode.length for episode in episodes),
            capped=sum(episode.capped for episode in episodes),
            agent_returns=tuple(map(_mean_return, by_agent)),
            environments=environments,
            info=mean_info([mean_info([episode.info for episode in own]) for own in by_agent]),
        )

    @property
    def return_mean(self) -> float:
        """The mean over the agents, each of which counts once however many episodes it had."""
        return float(np.nanmean(self.agent_returns))

    def summary(self) -> dict[str, float]:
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
    """Its environments can neither disturb those that train, nor hang or end this process."""

    def __init__(self, sources: Sequence[Source], settings: Settings) -> None:
        """Of the settings it takes `eval_env_args`, the environments' seed, and the timeout."""
        alone = settings.model_copy(update={"agents": len(sources), "workers": 1})
        held_out = {
            id(it): replace(it, arguments=merged(it.arguments, settings.eval_env_args))
            for it in sources
        }
        self._pool = LocalEngine(alone, [held_out[id(it)] for it in sources])
        first: dict[bytes, int] = {}
        # For each agent, the first that has the same environment.
        self._like = [first.setdefault(it, agent) for agent, it in self._pool.sources.items()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close(finished=True)

    @cached_property
    def players(self) -> int:
        """Of a PettingZoo world, or else 0."""
        with _in_evaluation():
            return self._pool.players()

    def check(self, policy: Policy | Baseline) -> None:
        """Make and reset each environment, so that one that cannot be made fails at the start."""
        self.run(Trial(policy, [FIRST_SEED], max_steps=0))

    def run(
        self,
        trial: Trial,
        film: Callable[[Frame], None] | None = None,
        own: Mapping[int, Policy] | None = None,
        player: int | None = None,
    ) -> Evaluation:
        """The agents take turns. An environment that would get no turn gets one more episode.

        `own` has the agents' personal policies. With those, no two agents are alike. In a world
        all play in every episode, and `player` is the only one whose results count.
        """
        if self.players:
            episodes = self._play(0, replace(trial, own=own or {}, filmed=bool(film)), film)
            counted = range(self.players) if player is None else [player]
            parts = [[it.players[at] for it in episodes if at in it.players] for at in counted]
            if player is not None and not (episodes := parts[0]):
                raise InputError(f"player {player} had no part in these episodes")
            return Evaluation.of(episodes, parts, len(parts))
        like, own = range(len(self._like)) if own else self._like, own or {}
        turns = [like[at % len(like)] for at in range(len(trial.seeds))]
        extra = sorted(set(like) - set(turns))
        seeds = [*trial.seeds, *(trial.seeds[-1] + 1 + at for at in range(len(extra)))]
        shares: dict[int, list[int]] = {}
        for agent, seed in zip(turns + extra, seeds, strict=True):
            shares.setdefault(agent, []).append(seed)
        played = {}
        for agent, share in shares.items():
            turn = replace(trial, policy=own.get(agent, trial.policy), seeds=share)
            played[agent] = self._play(agent, replace(turn, filmed=bool(film)), film)
        episodes = sorted((it for its in played.values() for it in its), key=lambda it: it.seed)
        return Evaluation.of(episodes, [played[agent] for agent in like], len(played))

    def _play(
        self, agent: int, trial: Trial, film: Callable[[Frame], None] | None
    ) -> list[Episode]:
        episodes = []
        with _in_evaluation():
            for result in self._pool.play(agent, trial):
                if isinstance(result, Episode):
                    episodes.append(result)
                elif film:
                    film(result)
        return episodes


@contextmanager
def _in_evaluation() -> Iterator[None]:
    try:
        yield
    except FedNPGError as error:
        raise type(error)(f"in evaluation, {error}") from None


def _mean_return(episodes: Sequence[Episode]) -> float:
    """NaN for a player that never took part."""
    return float(np.mean([it.total for it in episodes] or np.nan))


def usual_trial(
    policy: Policy | Baseline, episodes: int, measured: Sequence[str] = (SUCCESS,)
) -> Trial:
    """Every policy meets the same episodes."""
    return Trial(policy, range(FIRST_SEED, FIRST_SEED + episodes), measured=measured)


_MARK = b"made by fednpg"


@dataclass(frozen=True)
class _Format:
    codec: str
    pixels: str
    # What ends a video of ours, in place of the last `dropped` bytes. Players skip it.
    ending: bytes
    dropped: int


_FORMATS = {
    ".mp4": _Format("libx264", "yuv420p", (8 + len(_MARK)).to_bytes(4) + b"free" + _MARK, 0),
    ".gif": _Format("gif", "rgb8", b"!\xfe" + bytes([len(_MARK)]) + _MARK + b"\0;", 1),
}


@contextmanager
def recording(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Gives a function that adds a frame to the video."""
    ffmpeg = require("imageio_ffmpeg", "video")
    if (form := _FORMATS.get(path.suffix.lower())) is None:
        raise InputError(f"a video is an .mp4 or a .gif file, not {path}")
    check_replaceable(path, "a video", _is_ours)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = None

    def add(frame: Frame) -> None:
        nonlocal writer
        if writer is None:
            writer = ffmpeg.write_frames(
                str(partial.absolute()),
                frame.pixels.shape[1::-1],
                fps=frame.rate,
                codec=form.codec,
                pix_fmt_out=form.pixels,
                macro_block_size=2,
                ffmpeg_log_level="error",
                output_params=["-f", path.suffix.lower()[1:]],
            )
            stack.enter_context(closing(writer)).send(None)
        writer.send(frame.pixels)

    with replacing(path) as partial:
        with ExitStack() as stack:
            yield add
        with partial.open("r+b") as file:
            file.seek(-form.dropped, 2)
            file.write(form.ending)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2 * len(_MARK)))
        return _MARK in file.read()
