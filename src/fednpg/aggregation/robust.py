"""Byzantine-robust totals, and the reputation that names the agents who keep lying.

A total starts from a centre with a proved bound, taken over all agents: for a vector, a trimmed
mean after nearest-neighbour mixing (Allouah et al., 2023), and for a number the median. That wastes
honest data, so it then moves towards the trusted agents' mean, within a radius that no f agents can
inflate. So no bound rests on the reputation, which is there for lies that one iteration cannot
show, such as a flipped sign. `rows` has what each agent sent, per step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fednpg.aggregation.base import Incoming, Stage
from fednpg.aggregation.layout import Nothing, Slot
from fednpg.arrays import Array
from fednpg.combinations import byzantine
from fednpg.config import Learning

RADIUS = 4.0  # times the root mean square of the n − f least distances from the centre
REASONS = (
    "its gradients keep going against the others'",
    "its gradients keep being the same as another agent's",
    "its gradients keep lying far from the others'",
    "its gains and KLs keep lying far from the others'",
    "its moments keep lying far from the others'",
)
# What counts as far, in typical distances. Honest agents' moments can differ by the clip's square.
FAR = {"gradient": 2.0, "effect": 4.0, "moments": 1000.0}
LONG = 10.0  # the same, for a gradient, unless most agents agree and its own does not
ALIKE = 0.05  # of the usual distance from a gradient's direction to the nearest other
AGREEMENT_MEMORY, FAR_MEMORY = 0.97, 0.8  # how much of each an iteration keeps
TWICE = 0.3  # the fading share of iterations that two recent ones make
EVIDENCE, SUSPICION, ACQUITTAL = 2.5, 1.0, 1.0  # in standard errors
_LARGEST = 1e100  # so that no lie overflows when it is squared


def trimmed_mean(rows: Array, f: int) -> Array:
    """Of each column, without its f smallest and f largest entries."""
    return np.asarray(np.sort(rows, axis=0)[f : len(rows) - f].mean(axis=0))


def mixed(rows: Array, f: int) -> Array:
    """Nearest-neighbour mixing: each row becomes the mean of the n − f nearest, itself included."""
    centred = rows - np.median(rows, axis=0)  # or an offset would round the distances away
    products = centred @ centred.T
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    nearest = squares.argsort(axis=1, kind="stable").argsort(axis=1) < len(rows) - f
    return np.asarray(nearest @ rows / (len(rows) - f))


def refined(centre: Array, rows: Array, f: int, trust: Array, axis: int | tuple[()]) -> Array:
    """A step of centred clipping (Karimireddy et al., 2021), with distances over `axis`.

    Each row gets the share `trust` of the radius, and with none is left out. A far row is only
    shortened: near an optimum, one agent's rare failure is all that there is to learn from.
    """
    squares = np.square(rows - centre).sum(axis, keepdims=True)
    radii = RADIUS * trust[:, None] * np.sqrt(np.sort(squares, axis=0)[: len(rows) - f].mean(0))
    distances = np.sqrt(squares)
    weights = np.divide(radii, distances, np.ones_like(radii), where=distances > radii)
    return np.asarray(centre + (weights * (rows - centre)).sum(axis=0) / max((trust > 0).sum(), 1))


def robust_mean(rows: Array, slot: Slot, f: int, trust: Array) -> Array:
    if slot.length is None or slot.unlike:  # each entry stays between two honest agents' values
        mean = refined(np.median(rows, axis=0), rows, f, trust, axis=())
        return np.asarray(mean.clip(*np.sort(rows, axis=0)[[f, -f - 1]]))
    units = np.ones(1)
    if slot.exact:
        # Entries of many sizes that must stay consistent, as a Gram matrix's do, are compared in
        # units that no f agents can inflate.
        units = np.sort(np.abs(rows), axis=0)[-f - 1]
        rows = rows / np.maximum(units, np.maximum(np.abs(rows), 1) / _LARGEST)
    return np.asarray(units * refined(trimmed_mean(mixed(rows, f), f), rows, f, trust, axis=1))


def _smaller_median(rows: Array) -> Array:
    """Of two middle entries the nearer to zero, so that a tie does not throw the normaliser off."""
    ordered = np.sort(rows, axis=0)
    low, high = ordered[(len(rows) - 1) // 2], ordered[len(rows) // 2]
    return np.asarray(np.where(np.abs(low) < np.abs(high), low, high))


def _counted(
    counts: Array, sums: Array, weights: Array, moments: bool = False
) -> tuple[float, Array]:
    """The total of a count, and the mean of what it counts, over the agents that have any."""
    if not (some := counts > 0).any():
        return 0.0, np.zeros(sums.shape[1:])
    count = max(1, round(np.median(counts[some]) * weights[some].sum()))
    means = (sums[some].T / counts[some]).T
    return float(count), _smaller_median(means) if moments else np.median(means, axis=0)


def _of_agents(counts: Array, sums: Array, f: int) -> Array:
    """How many agents have a value, and the total as if each had the median.

    Both are zero until 2f + 1 have it, since the median of fewer could be a lie.
    """
    some = counts > 0
    if some.sum() <= 2 * f:
        return np.zeros(2)
    return np.asarray(some.sum() * np.array([1, np.median(sums[some] / counts[some])]))


def _counter_of(slots: Sequence[Slot], index: int) -> int | None:
    """Return the index of the slot that counts what slot `index` sums, or None if none does."""
    name = slots[index].counted_by
    if name is None:
        return None
    # Joined messages can repeat a name, and the nearest slot is of the same message.
    return max(earlier for earlier in range(index) if slots[earlier].name == name)


def robust_totals(
    columns: Sequence[Array], slots: Sequence[Slot], weights: Array, f: int, trust: Array
) -> list[Array]:
    """`columns` has the rows of each slot. There must be more than 2f rows."""
    totals: dict[int, Array] = {}
    means: dict[int, Array] = {}
    for at, (rows, slot) in enumerate(zip(columns, slots, strict=True)):
        counter = _counter_of(slots, at)
        counts = np.ones(len(rows)) if counter is None else columns[counter][:, 0]
        centre = means[at - 1] if slot.squares else 0.0
        if slot.squares:  # about the mean, or a lie that is small beside its square is the variance
            rows = rows - 2 * centre * columns[at - 1] + centre**2 * counts[:, None]
        if slot.paired:
            pairs = rows.T.reshape(-1, 2, len(rows))
            totals[at] = np.concatenate([_of_agents(counts, sums, f) for counts, sums in pairs])
            continue
        if counter is not None:
            count, means[at] = _counted(counts, rows, weights, slot.unlike)
            totals[counter] = np.array([count])
        else:
            count, means[at] = weights.sum(), robust_mean(rows, slot, f, trust)
        totals.setdefault(at, count * (means[at] + centre**2))
    return [totals[at] if it.length is not None else totals[at][0] for at, it in enumerate(slots)]


class Reputation(NamedTuple):
    """Each array has a column for each agent."""

    agreement: Array  # the fading sum of its gradients' cosines with the others'
    squares: Array  # of those cosines
    far: Array  # for each of `REASONS` but the first, the fading share of iterations that show it
    distrusted: Array  # for each of `REASONS`

    @classmethod
    def none(cls, agents: int) -> "Reputation":
        zeros = np.zeros((len(REASONS) + 1, agents))
        return cls(zeros[0], zeros[1], zeros[2:], np.zeros((len(REASONS), agents), bool))

    @property
    def standing(self) -> Array:
        """The mean agreement, in standard errors."""
        return np.asarray(self.agreement / np.sqrt(np.where(self.squares > 0, self.squares, 1)))

    def below(self, standing: float) -> Array:
        """Who stands so low while most agree. At the optimum of agents that differ, most do not."""
        return np.asarray((self.standing < standing) & (np.median(self.standing) > ACQUITTAL))

    def remembered(self, before: float, after: float, f: int) -> float:
        """For how many samples the pooled moments are to count, having grown from `before`.

        They are all that is kept for good, and only more than f liars can have spoilt them. Then
        they fade: a jump of the normaliser would wreck the policy that has grown used to it.
        """
        spoilt = self.distrusted[-1].sum() > f
        return (after - before) / 3 if spoilt and after > before else after

    def named(self) -> dict[int, str]:
        agents = np.flatnonzero(self.distrusted.any(axis=0)).tolist()
        return {agent: REASONS[self.distrusted[:, agent].argmax()] for agent in agents}


class RobustSum(Stage):
    """For one attempt at an iteration, as if every agent had sent the robust mean for each step."""

    linear = False

    def __init__(self, learning: Learning, past: Reputation | Nothing) -> None:
        self._f, self._steps_of = byzantine(learning), learning.steps_of
        self._before = past if isinstance(past, Reputation) else Reputation.none(learning.agents)
        self._cosines = np.full(self._before.agreement.shape, np.nan)
        self._far = np.full(self._before.far.shape, np.nan)

    def receive(self, terms: Incoming) -> Incoming:
        agents, slots = np.array(list(terms.terms)), terms.slots
        if len(agents) <= 2 * self._f:  # the iteration does not count
            return replace(terms, total=[np.zeros(slot.shape) for slot in slots])
        steps = np.array([self._steps_of(it) for it in terms.terms], float)
        sent = [np.array(it, float) for it in zip(*terms.terms.values(), strict=True)]
        columns = [
            it.reshape(len(agents), -1).clip(-_LARGEST, _LARGEST) / steps[:, None] for it in sent
        ]
        for rows, slot in zip(columns, slots, strict=True):
            if slot.watched and rows.size:
                self._watch(slot.watched, agents, rows, steps)
        # Leaving an agent out is safe, so it takes less evidence than naming one.
        before, alike = self._before, self._far[0] == 1
        doubts = before.distrusted, before.below(-SUSPICION), before.far > TWICE, alike
        trust = np.where(before.below(ACQUITTAL), 1 / RADIUS, 1) * ~np.vstack(doubts).any(axis=0)
        robust = robust_totals(columns, slots, steps, self._f, trust[agents])
        triples = zip(slots, sent, robust, strict=True)
        total = [each.sum(axis=0) if slot.plain else it for slot, each, it in triples]
        return replace(terms, total=list(map(np.asarray, total)))

    def reputation(self) -> Reputation:
        """After this iteration. It never distrusts half of the agents."""
        (agreement, squares, far, before), absent = self._before, np.isnan(self._cosines)
        after = Reputation(
            np.where(absent, agreement, AGREEMENT_MEMORY * agreement + self._cosines),
            np.where(absent, squares, AGREEMENT_MEMORY**2 * squares + self._cosines**2),
            np.where(np.isnan(self._far), far, FAR_MEMORY * far + (1 - FAR_MEMORY) * self._far),
            before,
        )
        accused = np.vstack([after.below(-EVIDENCE), after.far > 0.65])
        cleared = np.vstack([after.standing > ACQUITTAL, after.far < 0.2])
        distrusted = np.where(before, ~cleared, accused)
        if 2 * distrusted.any(axis=0).sum() >= len(agreement):
            distrusted &= before
        return after._replace(distrusted=distrusted)

    def _watch(self, kind: str, agents: Array, rows: Array, steps: Array) -> None:
        at, centre = 1 + list(FAR).index(kind), np.median(rows, axis=0)
        limits = np.full(len(agents), FAR[kind])
        if kind == "gradient":
            if not np.isnan(self._cosines).all():  # only the iteration's first is one for sure
                return
            cosines = _cosines(rows)
            # Trimmed, so that no f agents can vouch for another or frame it.
            self._cosines[agents] = trimmed_mean(cosines.T, min(self._f, (len(rows) - 2) // 2))
            gaps = np.sqrt(np.maximum(1 - cosines.max(axis=1), 1e-12))
            self._far[0, agents] = gaps < ALIKE * np.median(gaps)
            limits[~self._before.below(ACQUITTAL)[agents]] = LONG
        # A small batch is noisier.
        noise = np.sqrt(np.maximum(np.median(steps) / steps, 1))
        distances = np.linalg.norm(rows - centre, axis=1) / noise
        far = distances > limits * max(np.median(distances), np.linalg.norm(centre))
        self._far[at, agents] = np.fmax(self._far[at, agents], far)


def _cosines(rows: Array) -> Array:
    """Of each row, with each of the others."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions, others = rows / np.where(lengths > 0, lengths, 1), ~np.eye(len(rows), dtype=bool)
    return np.asarray((directions @ directions.T)[others].reshape(len(rows), -1))


def changes(before: Mapping[int, str], after: Mapping[int, str]) -> dict[int, str]:
    """What is to be said of each agent whose reputation has changed."""
    fresh = {
        agent: f"it is distrusted: {why}" for agent, why in after.items() if agent not in before
    }
    return fresh | {agent: "it is trusted again" for agent in before if agent not in after}
