"""Byzantine-robust totals, and the reputation that names the agents who keep lying.

A total starts from a centre with a proved bound, taken over all agents: for a vector, a trimmed
mean after nearest-neighbour mixing (Allouah et al., 2023), and for a number the median. That wastes
honest data, so it then moves towards the trusted agents' mean, within a radius that no f agents can
inflate. So no bound rests on the reputation, which is there for lies that one iteration cannot
show, such as a flipped sign.

Throughout, `rows` has a row for each of n agents, with what that agent sent per step, and `f` is
the most agents that may lie.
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

# The clipping radius, in root mean squares of the n − f least distances from the centre.
RADIUS = 4.0
_LARGEST = 1e100  # Entries are clipped to this, so that no lie overflows when it is squared.

REASONS = (
    "its gradients keep going against the others'",
    "its gradients keep being the same as another agent's",
    "its gradients keep lying far from the others'",
    "its gains and KLs keep lying far from the others'",
    "its moments keep lying far from the others'",
)
# The row of `Reputation.far` for each of the reasons but the first.
_FAR_ROWS = {"copy": 0, "gradient": 1, "effect": 2, "moments": 3}

# What counts as far, in typical distances. Honest agents' moments can differ by the clip's square.
FAR = {"gradient": 2.0, "effect": 4.0, "moments": 1000.0}
# A gradient has this wider limit, unless most agents agree and its own agent does not.
FAR_IF_AGREEING = 10.0
# A gradient is a copy within this share of the usual gap from one's direction to the nearest other.
COPY_GAP = 0.05

# How much of each record an iteration keeps.
AGREEMENT_MEMORY = 0.97
FAR_MEMORY = 0.8

# Thresholds on an agent's mean agreement, in standard errors.
AGREEMENT_TO_DISTRUST = -2.5
AGREEMENT_TO_LEAVE_OUT = -1.0
AGREEMENT_TO_TRUST = 1.0

# Thresholds on the fading share of iterations in which an agent was far.
FAR_SHARE_TO_DISTRUST = 0.65
FAR_SHARE_TO_LEAVE_OUT = 0.3  # Two recent iterations make this share.
FAR_SHARE_TO_TRUST = 0.2


# Robust means.


def trimmed_mean(rows: Array, f: int) -> Array:
    """Average each column without its f smallest and f largest entries."""
    return np.asarray(np.sort(rows, axis=0)[f : len(rows) - f].mean(axis=0))


def mixed(rows: Array, f: int) -> Array:
    """Replace each row by the mean of the n − f nearest rows, itself included."""
    neighbours = len(rows) - f
    centred = rows - np.median(rows, axis=0)  # An offset would round the distances away.
    products = centred @ centred.T
    squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    ranks = squared_distances.argsort(axis=1, kind="stable").argsort(axis=1)
    nearest = ranks < neighbours
    return np.asarray(nearest @ rows / neighbours)


def centred_clipping(
    centre: Array, rows: Array, f: int, trust: Array, axis: int | tuple[()]
) -> Array:
    """Take a step of centred clipping (Karimireddy et al., 2021), with distances over `axis`.

    Each row gets the share `trust` of the radius, and with none is left out. A far row is only
    shortened: near an optimum, one agent's rare failure is all that there is to learn from.
    """
    offsets = rows - centre
    squares = np.square(offsets).sum(axis, keepdims=True)
    typical_distance = np.sqrt(np.sort(squares, axis=0)[: len(rows) - f].mean(axis=0))
    radii = RADIUS * trust[:, None] * typical_distance
    distances = np.sqrt(squares)
    shrinkage = np.divide(radii, distances, out=np.ones_like(radii), where=distances > radii)
    trusted = max((trust > 0).sum(), 1)
    return np.asarray(centre + (shrinkage * offsets).sum(axis=0) / trusted)


def robust_mean(rows: Array, slot: Slot, f: int, trust: Array) -> Array:
    """Estimate the honest rows' mean for one slot. `trust` has each row's share of the radius."""
    if slot.length is None or slot.unlike:
        # Each entry is taken by itself, and stays between two honest agents' values.
        mean = centred_clipping(np.median(rows, axis=0), rows, f, trust, axis=())
        ordered = np.sort(rows, axis=0)
        return np.asarray(mean.clip(ordered[f], ordered[-f - 1]))

    units = np.ones(1)
    if slot.exact:
        # Entries of many sizes that must stay consistent, as a Gram matrix's do, are compared in
        # units that no f agents can inflate.
        units = np.sort(np.abs(rows), axis=0)[-f - 1]
        smallest_units = np.maximum(np.abs(rows), 1) / _LARGEST
        rows = rows / np.maximum(units, smallest_units)
    centre = trimmed_mean(mixed(rows, f), f)
    return np.asarray(units * centred_clipping(centre, rows, f, trust, axis=1))


# Robust totals of a whole message.


def robust_totals(
    slot_rows: Sequence[Array], slots: Sequence[Slot], steps: Array, f: int, trust: Array
) -> list[Array]:
    """Give each slot's total, as if every agent had sent the robust mean for each of its steps.

    Args:
        slot_rows: The rows of each slot. There must be more than 2f rows.
        slots: The message's slots.
        steps: How many steps each agent's batch has.
        f: The most agents that may lie.
        trust: Each agent's share of the clipping radius.
    """
    totals: dict[int, Array] = {}
    means: dict[int, Array] = {}
    for index, (rows, slot) in enumerate(zip(slot_rows, slots, strict=True)):
        if slot.paired:
            pairs = rows.T.reshape(-1, 2, len(rows))
            paired = [_paired_total(counts, sums, f) for counts, sums in pairs]
            totals[index] = np.concatenate(paired)
            continue

        counter = _counter_of(slots, index)
        counts = np.ones(len(rows)) if counter is None else slot_rows[counter][:, 0]
        centre: Array | float = 0.0
        if slot.squares:
            # Squares are taken about the mean. Otherwise a lie that is small beside the mean's
            # square would be the whole variance.
            centre = means[index - 1]
            rows = rows - 2 * centre * slot_rows[index - 1] + centre**2 * counts[:, None]

        if counter is None:
            count = steps.sum()
            means[index] = robust_mean(rows, slot, f, trust)
        else:
            count, means[index] = _count_and_mean(counts, rows, steps, are_moments=slot.unlike)
            totals[counter] = np.array([count])
        totals[index] = count * (means[index] + centre**2)

    return [totals[index].reshape(slot.shape) for index, slot in enumerate(slots)]


def _counter_of(slots: Sequence[Slot], index: int) -> int | None:
    """Give the index of the slot that counts what slot `index` sums, or None if none does."""
    name = slots[index].counted_by
    if name is None:
        return None
    # Joined messages can repeat a name, and the nearest slot is of the same message.
    return max(earlier for earlier in range(index) if slots[earlier].name == name)


def _count_and_mean(
    counts: Array, sums: Array, steps: Array, are_moments: bool
) -> tuple[float, Array]:
    """Give the total of a count, and the mean of what it counts, over the agents that have any."""
    present = counts > 0
    if not present.any():
        return 0.0, np.zeros(sums.shape[1:])
    count = max(1, round(np.median(counts[present]) * steps[present].sum()))
    means = (sums[present].T / counts[present]).T
    median = _smaller_median(means) if are_moments else np.median(means, axis=0)
    return float(count), median


def _smaller_median(rows: Array) -> Array:
    """Take the middle entry that is nearer to zero, so that a tie cannot upset the normaliser."""
    ordered = np.sort(rows, axis=0)
    low = ordered[(len(rows) - 1) // 2]
    high = ordered[len(rows) // 2]
    return np.asarray(np.where(np.abs(low) < np.abs(high), low, high))


def _paired_total(counts: Array, sums: Array, f: int) -> Array:
    """Give how many agents have a value, and the total as if each had the median.

    Both are zero until 2f + 1 have it, since the median of fewer could be a lie.
    """
    present = counts > 0
    if present.sum() <= 2 * f:
        return np.zeros(2)
    median = np.median(sums[present] / counts[present])
    return np.asarray(present.sum() * np.array([1, median]))


# The reputation.


class Reputation(NamedTuple):
    """The server's record of how each agent's terms have compared with the others'.

    Each array has a column for each agent.

    Attributes:
        agreement: The fading sum of the cosines between its gradients and the others'.
        squares: The fading sum of the squares of those cosines.
        far: For each of `REASONS` but the first, the fading share of iterations that show it.
        distrusted: For each of `REASONS`, whether the agent is distrusted for it.
    """

    agreement: Array
    squares: Array
    far: Array
    distrusted: Array

    @classmethod
    def none(cls, agents: int) -> "Reputation":
        """Make the record of so many agents, of whom nothing is known yet."""
        return cls(
            agreement=np.zeros(agents),
            squares=np.zeros(agents),
            far=np.zeros((len(_FAR_ROWS), agents)),
            distrusted=np.zeros((len(REASONS), agents), bool),
        )

    @property
    def z_scores(self) -> Array:
        """Each agent's mean agreement, in standard errors."""
        return np.asarray(self.agreement / np.sqrt(np.where(self.squares > 0, self.squares, 1)))

    def below(self, z_score: float) -> Array:
        """Mark the agents whose agreement is below `z_score`, provided that most agents agree.

        At the optimum of agents that differ, most do not.
        """
        most_agree = np.median(self.z_scores) > AGREEMENT_TO_TRUST
        return np.asarray((self.z_scores < z_score) & most_agree)

    def remembered(self, before: float, after: float, f: int) -> float:
        """Say for how many samples the pooled moments count, once grown from `before` to `after`.

        They are all that is kept for good, and only more than f liars can have spoilt them. Then
        they fade: a jump of the normaliser would wreck the policy that has grown used to it.
        """
        lied_about_moments = self.distrusted[-1]
        if lied_about_moments.sum() > f and after > before:
            return (after - before) / 3
        return after

    def named(self) -> dict[int, str]:
        """Give each distrusted agent's number, with the first reason that holds for it."""
        agents = np.flatnonzero(self.distrusted.any(axis=0)).tolist()
        return {agent: REASONS[self.distrusted[:, agent].argmax()] for agent in agents}


def changes(before: Mapping[int, str], after: Mapping[int, str]) -> dict[int, str]:
    """Give a notice for each agent that differs between two results of `Reputation.named`."""
    notices = {}
    for agent, reason in after.items():
        if agent not in before:
            notices[agent] = f"it is distrusted: {reason}"
    for agent in before:
        if agent not in after:
            notices[agent] = "it is trusted again"
    return notices


# The stage.


class RobustSum(Stage):
    """The stage that takes robust totals for one attempt at an iteration, and watches for lies."""

    linear = False

    def __init__(self, learning: Learning, past: Reputation | Nothing) -> None:
        self._f = byzantine(learning)
        self._steps_of = learning.steps_of
        self._before = past if isinstance(past, Reputation) else Reputation.none(learning.agents)
        # These two hold what this iteration has shown, with NaN where it has shown nothing.
        self._cosines = np.full(self._before.agreement.shape, np.nan)
        self._far = np.full(self._before.far.shape, np.nan)

    def receive(self, terms: Incoming) -> Incoming:
        slots = terms.slots
        agents = np.array(list(terms.terms))
        if len(agents) <= 2 * self._f:  # With so few agents, the iteration does not count.
            return replace(terms, total=[np.zeros(slot.shape) for slot in slots])

        steps = np.array([self._steps_of(agent) for agent in terms.terms], float)
        sent = [np.array(arrays, float) for arrays in zip(*terms.terms.values(), strict=True)]
        slot_rows = [
            arrays.reshape(len(agents), -1).clip(-_LARGEST, _LARGEST) / steps[:, None]
            for arrays in sent
        ]
        for rows, slot in zip(slot_rows, slots, strict=True):
            if slot.watched and rows.size:
                self._watch(slot.watched, agents, rows, steps)

        total = robust_totals(slot_rows, slots, steps, self._f, self._trust()[agents])
        for index, slot in enumerate(slots):
            if slot.plain:
                total[index] = np.asarray(sent[index].sum(axis=0))
        return replace(terms, total=total)

    def reputation(self) -> Reputation:
        """Give the reputation after this iteration. It never distrusts half of the agents."""
        before = self._before
        agreement = AGREEMENT_MEMORY * before.agreement + self._cosines
        squares = AGREEMENT_MEMORY**2 * before.squares + self._cosines**2
        far = FAR_MEMORY * before.far + (1 - FAR_MEMORY) * self._far
        absent = np.isnan(self._cosines)
        after = before._replace(
            agreement=np.where(absent, before.agreement, agreement),
            squares=np.where(absent, before.squares, squares),
            far=np.where(np.isnan(self._far), before.far, far),
        )

        accused = np.vstack([after.below(AGREEMENT_TO_DISTRUST), after.far > FAR_SHARE_TO_DISTRUST])
        cleared = np.vstack([after.z_scores > AGREEMENT_TO_TRUST, after.far < FAR_SHARE_TO_TRUST])
        distrusted = np.where(before.distrusted, ~cleared, accused)
        if 2 * distrusted.any(axis=0).sum() >= len(agreement):
            distrusted &= before.distrusted
        return after._replace(distrusted=distrusted)

    def _trust(self) -> Array:
        """Give each agent's share of the clipping radius, which is zero to leave it out."""
        before = self._before
        # Leaving an agent out is safe, so it takes less evidence than naming one.
        doubts = [
            before.distrusted,
            before.below(AGREEMENT_TO_LEAVE_OUT),
            before.far > FAR_SHARE_TO_LEAVE_OUT,
            self._far[_FAR_ROWS["copy"]] == 1,
        ]
        left_out = np.vstack(doubts).any(axis=0)
        shares = np.where(before.below(AGREEMENT_TO_TRUST), 1 / RADIUS, 1)
        return np.where(left_out, 0.0, shares)

    def _watch(self, kind: str, agents: Array, rows: Array, steps: Array) -> None:
        """Note which of the agents' rows lie far from the rest, in a slot that holds `kind`."""
        limits = np.full(len(agents), FAR[kind])
        if kind == "gradient":
            # Only the iteration's first such vector is sure to be a gradient.
            if not np.isnan(self._cosines).all():
                return
            self._compare_directions(agents, rows)
            disagreeing = self._before.below(AGREEMENT_TO_TRUST)[agents]
            limits[~disagreeing] = FAR_IF_AGREEING

        centre = np.median(rows, axis=0)
        noise = np.sqrt(np.maximum(np.median(steps) / steps, 1))  # A small batch is noisier.
        distances = np.linalg.norm(rows - centre, axis=1) / noise
        typical_distance = max(np.median(distances), np.linalg.norm(centre))
        far = distances > limits * typical_distance
        row = _FAR_ROWS[kind]
        self._far[row, agents] = np.fmax(self._far[row, agents], far)

    def _compare_directions(self, agents: Array, gradients: Array) -> None:
        """Note how well each agent's gradient agrees with the others', and whether it is a copy."""
        cosines = _cosines(gradients)
        # The mean is trimmed, so that no f agents can vouch for another or frame it.
        trimmed = min(self._f, (len(gradients) - 2) // 2)
        self._cosines[agents] = trimmed_mean(cosines.T, trimmed)
        gaps = np.sqrt(np.maximum(1 - cosines.max(axis=1), 1e-12))
        self._far[_FAR_ROWS["copy"], agents] = gaps < COPY_GAP * np.median(gaps)


def _cosines(rows: Array) -> Array:
    """Give the cosine of each row with each of the others, in an array of n × (n − 1)."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    directions = rows / np.where(lengths > 0, lengths, 1)
    others = ~np.eye(len(rows), dtype=bool)
    return np.asarray((directions @ directions.T)[others].reshape(len(rows), -1))
