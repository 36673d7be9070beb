"""Under `--robust`: totals that no minority can move far, and whom the server distrusts.

One iteration bounds what a lie can do. It cannot show a flipped sign, because honest gradients are
mostly noise. A history can (Karimireddy, He and Jaggi, 2021). An agent that is distrusted goes on
sending its terms, which count for nothing until its history has mended.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fednpg import trees
from fednpg.aggregation import robust
from fednpg.aggregation.base import Total
from fednpg.aggregation.layout import Layout, Nothing, Slot
from fednpg.arrays import Array
from fednpg.config import Learning
from fednpg.federation.terms import Episodes, Reply, Summary, Trial
from fednpg.learning.moments import Increments

MEMORY = 0.97  # how much of a history an iteration keeps
EVIDENCE, ACQUITTAL = 2.5, 1.0  # in standard errors
GROSS = 0.02  # a weight below this is of a term seven times the radius out
FAINT = 0.2  # of the usual size of a cosine
REASONS = (
    "its gradients keep going against the others'",
    "its gradients keep having nothing in common with the others'",
    "its vectors keep lying far from the others'",
    "its vectors keep being the same as another agent's",
    "its gains and KLs keep lying far from the others'",
    "its moments keep being impossible beside the others'",
)
_AGAINST, _UNRELATED, _FAR, _COPIED, _TRIALS, _MOMENTS = range(len(REASONS))


class History(NamedTuple):
    """Fading sums, with a column for each agent and a row for each reason."""

    scores: Array  # low ones speak against an agent
    squares: Array
    distrusted: Array

    @classmethod
    def none(cls, agents: int) -> "History":
        shape = len(REASONS), agents
        return cls(np.zeros(shape), np.zeros(shape), np.zeros(shape, bool))

    @property
    def standing(self) -> Array:
        """Each mean score, in standard errors."""
        return np.asarray(self.scores / np.sqrt(np.where(self.squares > 0, self.squares, 1)))

    def named(self) -> dict[int, str]:
        agents = np.flatnonzero(self.distrusted.any(axis=0)).tolist()
        return {agent: REASONS[self.distrusted[:, agent].argmax()] for agent in agents}


class Vetting:
    """Of one attempt at an iteration."""

    def __init__(self, learning: Learning, history: History) -> None:
        self._learning, self._history = learning, history
        self._scores = np.full(history.scores.shape, np.nan)
        self._agents: list[int] = []  # of the total in hand
        self._sizes: Array = np.empty(0)
        self._trusted: Array = np.empty(0)

    def total(
        self, plain: Total[Reply[Any]], asked: Layout[Any], stage: Layout[Any]
    ) -> Total[Reply[Any]]:
        """As if every agent had sent the weighted mean."""
        self._agents = sorted(plain.terms)
        self._sizes = np.array([self._learning.steps_of(it) for it in self._agents], float)
        self._trusted = np.where(self._history.distrusted[:, self._agents].any(axis=0), 0.0, 1.0)
        if 2 * self._trusted.sum() <= len(self._agents):  # this few cannot be the honest majority
            self._trusted[:] = 1
        terms, critics = zip(*(plain.terms[it] for it in self._agents), strict=True)
        if isinstance(terms[0], Summary):
            summed: Any = self._summary(terms)
        else:
            rows = self._rows(terms)
            weights = self._weights(rows, asked.slots)
            if isinstance(terms[0], Trial):
                self._score(_TRIALS, _verdicts(weights < 0.5))
            elif vectors := [
                it for it, slot in zip(rows, asked.slots, strict=True) if it.size and not slot.exact
            ]:
                weights = weights / self._vectors(vectors[0], weights)
            summed = self._sum(terms, weights)
        critic = self._sum(critics, self._weights(self._rows(critics), stage.slots))
        return Total(Reply(summed, critic), plain.refused, plain.terms)

    def judged(self) -> History:
        """The history after this iteration. It never distrusts half of the agents."""
        (scores, squares, before), seen = self._history, ~np.isnan(self._scores)
        scores = np.where(seen, MEMORY * scores + self._scores, scores)
        squares = np.where(seen, MEMORY**2 * squares + self._scores**2, squares)
        standing = History(scores, squares, before).standing
        # Agents that differ pull against each other at their optimum, where none has a majority.
        agreed = np.median(standing, axis=1, keepdims=True) > EVIDENCE
        distrusted = np.where(before, standing < ACQUITTAL, (standing < -EVIDENCE) & agreed)
        if 2 * distrusted.any(axis=0).sum() >= distrusted.shape[1]:
            distrusted = before & distrusted
        return History(scores, squares, distrusted)

    def _vectors(self, rows: Array, weights: Array) -> Array:
        """Score the first vector of a term. It gives how many agents sent each."""
        copies = robust.copies(rows)
        if np.isnan(self._scores[_AGAINST]).all():  # the algorithm's term, and not an answer
            cosines = robust.agreement(rows, self._trusted * weights / copies)
            self._score(_AGAINST, cosines)
            # Even the noise of honest gradients lies in a few directions that all have in common.
            self._score(_UNRELATED, _verdicts(np.abs(cosines) < FAINT * np.median(np.abs(cosines))))
            self._score(_COPIED, _verdicts(copies > 1))
        # An honest agent's gradients can be longer than the rest, but then they tend to agree.
        agrees = self._history.standing[_AGAINST, self._agents] > ACQUITTAL
        self._score(_FAR, _verdicts(weights < np.where(agrees, GROSS, 0.5)))
        return copies

    def _summary(self, terms: tuple[Summary, ...]) -> Summary:
        episodes, sizes, seen = zip(*terms, strict=True)
        weights = robust.number_weights(np.hstack(self._rows(sizes) or [np.ones((len(terms), 1))]))
        moments: Increments | Nothing = Nothing()
        if isinstance(seen[0], Increments):
            counts, _, *rest = self._rows(seen)
            first, second, active = (it / counts for it in rest)
            # A feature's mean is measured against its size, and one that is mostly zero against 1.
            least = np.maximum(np.median(second, axis=0), 1)
            parts = (first, np.sqrt(least)), (np.sqrt(second), np.sqrt(least)), (active, 1.0)
            own = np.min([robust.number_weights(*it) for it in parts], axis=0)
            self._score(_MOMENTS, _verdicts(own < GROSS**2))
            moments = self._sum(seen, own * robust.number_weights(counts))
        return Summary(self._episodes(episodes), self._sum(sizes, weights), moments)

    def _episodes(self, terms: tuple[Episodes, ...]) -> Episodes:
        """They are only logged. The return is the median of the trusted agents' means."""
        trusted = [it for it, counts in zip(terms, self._trusted, strict=True) if counts]
        means = [it.returns / it.ended for it in trusted if it.ended]
        ended, steps = sum(it.ended for it in trusted), terms[0].steps
        if not isinstance(steps, Nothing):
            steps = float(np.median([it.steps for it in trusted])) * len(terms)
        measures = np.sum([it.measures for it in trusted], axis=0)
        return Episodes(ended, ended * float(np.median(means or [0])), steps, measures)

    def _rows(self, terms: tuple[Any, ...]) -> list[Array]:
        """For each leaf, what each agent sent per sample."""
        columns = zip(*map(trees.leaves, terms), strict=True)
        return [
            np.array(it, float).reshape(len(terms), -1) / self._sizes[:, None] for it in columns
        ]

    def _weights(self, rows: list[Array], slots: tuple[Slot, ...]) -> Array:
        """A term counts as little as its worst part."""
        parts = [
            (robust.number_weights if slot.exact else robust.vector_weights)(it)
            for it, slot in zip(rows, slots, strict=True)
            if it.size
        ]
        return np.asarray(np.min([np.ones(len(self._agents)), *parts], axis=0))

    def _sum(self, terms: tuple[Any, ...], weights: Array) -> Any:
        weights = np.maximum(weights, 1e-300) * self._trusted
        weights = weights / weights.max()
        weights = weights * self._sizes.sum() / (weights @ self._sizes)
        columns = zip(*map(trees.leaves, terms), strict=True)
        sums = [np.tensordot(weights, np.array(it, float), 1)[()] for it in columns]
        return trees.flattened(terms[0])[1].unflatten(sums)

    def _score(self, reason: int, scores: Array) -> None:
        """An iteration's worst counts."""
        self._scores[reason, self._agents] = np.fmin(self._scores[reason, self._agents], scores)


def _verdicts(suspect: Array) -> Array:
    return np.where(suspect, -1.0, 1.0)


def changes(before: Mapping[int, str], after: Mapping[int, str]) -> dict[int, str]:
    """What is to be said of each agent whose standing has changed."""
    fresh = {
        agent: f"it is distrusted: {why}" for agent, why in after.items() if agent not in before
    }
    return fresh | {agent: "it is trusted again" for agent in before if agent not in after}
