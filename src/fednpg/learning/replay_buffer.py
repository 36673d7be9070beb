"""The steps that an agent keeps under `--replay`, as n-step transitions in raw units.

Adding a batch, drawing a sample and saving all take a time that does not depend on how many steps
the buffer holds.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array, Saved
from fednpg.collectors.steps import Batch
from fednpg.storage.chunks import CHUNKS, KEPT

RETURN_STEPS = 3  # This is the n of the n-step returns.
CHUNK_ROWS = 1024  # The buffer is saved, and forgets, so many rows at a time.
MAX_BYTES = 1 << 30  # A buffer of wide observations holds fewer steps, so as to stay within this.
# A reward is a glitch if it is so many times as large as any before it, and as most of its batch.
GLITCH_RATIO = 1e5


class Experience(NamedTuple):
    """Some n-step transitions. Each field has a row for each, and checkpoints store its name.

    Attributes:
        observations: The state in which the action was taken, as a batch has it.
        legal: That state's action mask, with no columns if no action is discrete.
        choices: The action that was carried out, as a policy's draws and picks.
        rewards: The discounted sum of the next n rewards, or of fewer where a trajectory ends.
        discounts: The factor on the value that follows those: γⁿ, or 0 after a termination.
        following: The state that has that value.
        following_legal: Its action mask.
    """

    observations: Array
    legal: Array
    choices: Array
    rewards: Array
    discounts: Array
    following: Array
    following_legal: Array

    @classmethod
    def of(cls, batch: Batch, gamma: float) -> "Experience":
        """Make a transition of each step of a batch that no earlier batch has had.

        The batch must have a row of masks for each step.
        """
        steps = len(batch)
        legal = batch.legal
        truncated = np.zeros(steps, bool)
        truncated[batch.truncations] = True
        after = np.roll(batch.observations, -1, axis=0)
        after[batch.truncations] = batch.final_observations.reshape(-1, after.shape[1])

        # The mask of a final observation is unknown. So with masks, a truncated trajectory's last
        # step only serves as the state that follows the others.
        usable = np.ones(steps, bool) if legal.all() else ~truncated
        is_last = batch.ends | ~np.roll(usable, -1)
        starts = np.flatnonzero(usable[batch.reused :]) + batch.reused

        lasts = starts
        rewards = batch.rewards[starts].astype(float)
        discounts = np.full(len(starts), gamma)
        for _ in range(RETURN_STEPS - 1):
            goes_on = ~is_last[lasts]
            lasts = lasts + goes_on
            rewards += goes_on * discounts * batch.rewards[lasts]
            discounts *= np.where(goes_on, gamma, 1)
        discounts[batch.ends[lasts] & ~truncated[lasts]] = 0

        return cls(
            observations=batch.observations[starts],
            legal=legal[starts],
            choices=batch.taken[starts].astype(np.float32),
            rewards=rewards,
            discounts=discounts,
            following=after[lasts],
            following_legal=legal[(lasts + 1) % steps],
        )

    def taken(self, rows: Array | slice) -> "Experience":
        """Give the transitions in these rows."""
        return Experience(*(column[rows] for column in self))


class RewardLevel(NamedTuple):
    """The constant value that best explains all of an agent's transitions, and what it leaves.

    A constant value c leaves a transition the TD error R − c (1 − d), where R is its rewards and d
    its discount. The level is the c for which those errors sum to zero. A critic learns only the
    difference from that level, so a constant in the rewards costs it nothing (Naik et al., 2024).

    Attributes:
        value: The level.
        transitions: How many transitions there have been.
        shares: The sum of their 1 − d.
        square_shares: The sum of the squares of those.
        products: The sum of the TD errors times 1 − d.
        square_errors: The sum of the squared TD errors.
    """

    value: float = 0.0
    transitions: float = 0.0
    shares: float = 0.0
    square_shares: float = 0.0
    products: float = 0.0
    square_errors: float = 0.0

    @property
    def mean_square(self) -> float:
        """The mean of the squared TD errors, or zero if they are only rounding."""
        mean_square = self.square_errors / (self.transitions or 1)
        return mean_square if mean_square > (1e-12 * self.value) ** 2 else 0.0

    def errors(self, experience: Experience) -> Array:
        """Give the TD error that the level leaves in each transition."""
        return np.asarray(experience.rewards - self.value * (1 - experience.discounts))

    def extended(self, new: Experience) -> "RewardLevel":
        """Add some transitions. The sums move with the level, so that no large ones cancel."""
        new_shares = 1 - new.discounts
        shares = self.shares + float(new_shares.sum())
        move = float(self.errors(new).sum()) / shares if shares else 0.0
        moved = self._replace(value=self.value + move)
        errors = moved.errors(new)
        square_errors = self.square_errors - 2 * move * self.products + move**2 * self.square_shares
        return moved._replace(
            transitions=self.transitions + len(errors),
            shares=shares,
            square_shares=self.square_shares + float(new_shares @ new_shares),
            products=self.products - move * self.square_shares + float(errors @ new_shares),
            square_errors=square_errors + float(errors @ errors),
        )


@dataclass(frozen=True)
class ReplayBuffer:
    """An agent's latest transitions. They are numbered from the agent's very first.

    `extended` gives a new buffer that shares this one's arrays, and writes only rows that this one
    does not hold. So the state from before an iteration can still be saved after it has begun.

    Attributes:
        capacity: The most transitions that it holds.
        first: The number of the oldest one that it holds, which begins a chunk.
        stop: The number that the next one will get.
        level: The level of the rewards of all the transitions so far.
        largest_reward: The largest magnitude of any reward so far.
        ring: The arrays, in which a transition's row is its number modulo their length.
        filled_in: For each whole chunk that it holds, the iteration that filled it.
    """

    capacity: int
    first: int = 0
    stop: int = 0
    level: RewardLevel = field(default_factory=RewardLevel)
    largest_reward: float = 0.0
    ring: Experience | None = None
    filled_in: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.stop - self.first

    def extended(self, batch: Batch, gamma: float, iteration: int) -> "ReplayBuffer":
        """Give the buffer with a batch's new steps, and without the oldest if it is then full."""
        rewards = _without_glitches(batch.rewards, self.largest_reward)
        new = Experience.of(replace(batch, rewards=rewards), gamma)
        if not len(new.rewards):
            return self
        largest_reward = max(self.largest_reward, float(np.abs(rewards).max()))
        grown = replace(self, level=self.level.extended(new), largest_reward=largest_reward)
        return grown._appended(new, iteration)

    def sample(self, count: int, random: np.random.Generator) -> Experience:
        """Draw `count` transitions, with replacement."""
        return self._numbered(random.integers(self.first, self.stop, count))

    def latest(self, count: int) -> Experience:
        """Give the latest `count` transitions, or all if there are fewer."""
        return self._numbered(self._latest_numbers(count))

    def latest_rewards(self, count: int) -> tuple[Array, Array]:
        """Give only the rewards and the discounts of `latest`, which spares copying the states."""
        assert self.ring is not None
        rows = self._latest_numbers(count) % len(self.ring.rewards)
        return self.ring.rewards[rows], self.ring.discounts[rows]

    def save(self, since: int) -> Saved:
        """Give the buffer's state, with only those whole chunks that were filled since then."""
        if self.ring is None:
            return {}
        first_chunk = self.first // CHUNK_ROWS
        chunks = {}
        for chunk, iteration in enumerate(self.filled_in, first_chunk):
            if iteration >= since:
                numbers = np.arange(chunk * CHUNK_ROWS, (chunk + 1) * CHUNK_ROWS)
                chunks[str(chunk)] = self._numbered(numbers)._asdict()
        return {
            KEPT: np.array([first_chunk, self.stop // CHUNK_ROWS]),
            CHUNKS: chunks,
            "rest": self.latest(self.stop % CHUNK_ROWS)._asdict(),
            "level": self.level._asdict(),
            "largest_reward": self.largest_reward,
        }

    def restored(self, saved: Saved) -> "ReplayBuffer":
        """Give the buffer that `save` described, from a state that has all its chunks."""
        if not saved:
            return self
        first_chunk, stop_chunk = saved[KEPT].tolist()
        parts = [saved[CHUNKS][str(chunk)] for chunk in range(first_chunk, stop_chunk)]
        parts.append(saved["rest"])
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        empty = ReplayBuffer(
            capacity=self.capacity,
            first=first_chunk * CHUNK_ROWS,
            stop=first_chunk * CHUNK_ROWS,
            level=RewardLevel(**{name: float(value) for name, value in saved["level"].items()}),
            largest_reward=float(saved["largest_reward"]),
        )
        return empty._appended(Experience(**columns), iteration=-1)  # They are all on the disk.

    def _latest_numbers(self, count: int) -> Array:
        return np.arange(max(self.first, self.stop - count), self.stop)

    def _numbered(self, numbers: Array) -> Experience:
        assert self.ring is not None
        return self.ring.taken(numbers % len(self.ring.rewards))

    def _appended(self, new: Experience, iteration: int) -> "ReplayBuffer":
        row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in new)
        capacity = max(min(self.capacity, MAX_BYTES // row_bytes), 2 * CHUNK_ROWS)
        stop = self.stop + len(new.rewards)
        first = max(self.first, math.ceil((stop - capacity) / CHUNK_ROWS) * CHUNK_ROWS)
        if first > self.stop:  # The new transitions alone are more than it holds.
            skipped = replace(self, first=first, stop=first, ring=None, filled_in=())
            return skipped._appended(new.taken(slice(first - self.stop, None)), iteration)

        ring = self._with_room(stop - self.first, capacity, like=new)
        rows = np.arange(stop - len(new.rewards), stop) % len(ring.rewards)
        for column, values in zip(ring, new, strict=True):
            column[rows] = values

        filled = stop // CHUNK_ROWS - self.stop // CHUNK_ROWS
        forgotten = (first - self.first) // CHUNK_ROWS
        filled_in = (*self.filled_in, *[iteration] * filled)[forgotten:]
        return replace(self, first=first, stop=stop, ring=ring, filled_in=filled_in)

    def _with_room(self, rows: int, capacity: int, like: Experience) -> Experience:
        """Give arrays of at least so many rows, which hold this buffer's transitions."""
        if self.ring is not None and rows <= len(self.ring.rewards):
            return self.ring
        # The length doubles, so that copying costs each step a constant time.
        length = max(rows, CHUNK_ROWS, min(2 * rows, capacity + 2 * CHUNK_ROWS))
        ring = Experience(*(np.zeros((length, *column.shape[1:]), column.dtype) for column in like))
        if self.ring is not None:
            numbers = np.arange(self.first, self.stop)
            for column, old in zip(ring, self.ring, strict=True):
                column[numbers % length] = old[numbers % len(old)]
        return ring


def _without_glitches(rewards: Array, largest_before: float) -> Array:
    """Put the median in place of each glitch, which would otherwise spoil the critic for good."""
    sizes = np.abs(rewards)
    usual = max(largest_before, float(np.quantile(sizes, 0.9, method="lower")))
    if not usual:
        return rewards
    return np.where(sizes > GLITCH_RATIO * usual, np.median(rewards), rewards)
