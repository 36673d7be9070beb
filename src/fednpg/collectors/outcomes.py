"""What came of each logged action: its reward, and whether its trajectory ended there.

Cloning needs none of this. So `logs.py` keeps any error that is raised here, and raises it only
when the logs are asked for their experience.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.policy.spaces import Sample

# The other names under which people and libraries save each array.
SPELLINGS = {
    "rewards": ("reward", "rews"),
    "terminations": ("termination", "terminated", "terminals", "terminal", "is_terminal"),
    "truncations": ("truncation", "truncated", "timeouts"),
    "dones": ("done",),  # an end of either kind
    "next_observations": ("next_observation", "next_obs"),
}
OUR_SPELLING = {key: name for name, others in SPELLINGS.items() for key in (name, *others)}
UNKNOWN = -1  # in place of the index of a final observation


class Outcomes(NamedTuple):
    """The rewards and ends of logged steps. Each array but `finals` has a row for each step."""

    rewards: Array
    terminated: Array
    ends: Array  # True where the next row does not follow on, and so at the last row
    final_index: Array  # where `finals` has the observation after the step, or else `UNKNOWN`
    finals: list[Array]  # one for each part of the observation space

    @classmethod
    def joined(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        """Put the outcomes of several logs one after another."""
        offsets = np.cumsum([0, *(len(part.finals[0]) for part in parts[:-1])])
        indices = [
            np.where(part.final_index == UNKNOWN, UNKNOWN, part.final_index + offset)
            for part, offset in zip(parts, offsets, strict=True)
        ]
        by_leaf = zip(*(part.finals for part in parts), strict=True)
        return cls(
            rewards=np.concatenate([part.rewards for part in parts]),
            terminated=np.concatenate([part.terminated for part in parts]),
            ends=np.concatenate([part.ends for part in parts]),
            final_index=np.concatenate(indices),
            finals=[np.concatenate(arrays) for arrays in by_leaf],
        )

    def rows(self, chosen: Array | slice) -> "Outcomes":
        """Return the chosen steps. A trajectory ends wherever its next step is not chosen."""
        indices = np.arange(len(self.rewards))[chosen]
        is_cut = np.diff(indices, append=-1) != 1
        final_index = self.final_index[indices]
        has_final = final_index != UNKNOWN
        return Outcomes(
            rewards=self.rewards[indices],
            terminated=self.terminated[indices],
            ends=self.ends[indices] | is_cut,
            final_index=numbered(has_final),
            finals=[part[final_index[has_final]] for part in self.finals],
        )


class Following(NamedTuple):
    """The observation after each step, as far as the logs give it."""

    known: Array  # True for each step that has one
    parts: list[Array]  # one for each part of the space, with a row for every step


def numbered(has_final: Array) -> Array:
    """Return `Outcomes.final_index` for finals that are listed in the order of their steps."""
    return np.where(has_final, np.cumsum(has_final) - 1, UNKNOWN)


def respelt(arrays: Mapping[str, Sample]) -> dict[str, Sample]:
    """Return the arrays that tell of outcomes, each under the name that we have for it."""
    found: dict[str, Sample] = {}
    given_as: dict[str, str] = {}
    for key, values in arrays.items():
        kind, dot, part = str(key).partition(".")
        if kind not in OUR_SPELLING or values is None:
            continue
        name = OUR_SPELLING[kind] + dot + part
        if name in found and not np.array_equal(found[name], values):
            raise InputError(f"{given_as[name]!r} and {key!r} differ, and either may be the {name}")
        found[name] = values
        given_as[name] = key
    return found


def checked_outcomes(
    arrays: Mapping[str, Sample],
    observations: list[Array],
    starts: Array,
    following: Following | None,
) -> Outcomes:
    """Make outcomes from arrays in our spelling, or raise an `InputError` that names the fault.

    Args:
        arrays: The rewards, and any of the terminations, truncations and dones.
        observations: The observation at each step, with an array for each part of the space.
        starts: Where the logs say that an episode begins.
        following: The observation after each step, if the logs give any.
    """
    steps = len(starts)
    rewards = _column(arrays, "rewards", steps).astype(float)
    terminated = _flags(arrays, "terminations", steps)
    truncated = _flags(arrays, "truncations", steps)
    done = _flags(arrays, "dones", steps)
    if "truncations" in arrays and "terminations" not in arrays:
        terminated = done & ~truncated  # Stable-Baselines3's buffers are kept in this way.

    ends = terminated | truncated | done
    ends[:-1] |= starts[1:]
    ends[-1] = True
    if following is None:
        following = Following(known=np.zeros(steps, bool), parts=observations)
    else:
        ends[:-1] |= following.known[:-1] & _leads_elsewhere(observations, following)

    has_final = ends & ~terminated & following.known
    return Outcomes(
        rewards=rewards,
        terminated=terminated,
        ends=ends,
        final_index=numbered(has_final),
        finals=[part[has_final] for part in following.parts],
    )


def doubt_of(given: Container[str | None], outcomes: Outcomes) -> str:
    """Say what had to be assumed of the logs' ends, or return an empty string if nothing had.

    `given` has the names of the logs' arrays, in our spelling.
    """
    if "terminations" in given or "truncations" in given:
        return ""
    if "dones" in given or outcomes.ends[:-1].any():
        return (
            "nothing says which episodes terminated, so each end counts as a truncation; "
            "if some did terminate, add terminations"
        )
    return (
        "nothing marks an episode's end, so the rows count as one episode; "
        "if they are several, add terminations and truncations"
    )


def _leads_elsewhere(observations: list[Array], following: Following) -> Array:
    """Tell for each step but the last whether it led to another observation than the next row's."""
    differs = np.zeros(len(following.known) - 1, bool)
    for part, after in zip(observations, following.parts, strict=True):
        same = after[:-1] == part[1:]
        if part.dtype.kind == "f" and not same.all():  # One of the two may have been rounded.
            same = np.isclose(after[:-1], part[1:], rtol=1e-6, atol=0)
        differs |= ~same.all(axis=tuple(range(1, same.ndim)))
    return differs


def _column(arrays: Mapping[str, Sample], name: str, steps: int) -> Array:
    """Return an array that must have one finite number for each step."""
    try:
        values = np.asarray(arrays[name])
    except ValueError:
        raise InputError(f"the rows of {name} differ in their shapes") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {values.dtype}, and not numbers; try .astype(float)")
    if values.shape[:1] != (steps,) or values.size != steps:
        raise InputError(
            f"{name} has the shape {values.shape}, and needs one number for each of {steps:,} steps"
        )
    values = values.reshape(steps)
    finite = np.isfinite(values)
    if not finite.all():
        raise InputError(f"row {finite.argmin():,} of {name} holds NaN or infinity")
    return values


def _flags(arrays: Mapping[str, Sample], name: str, steps: int) -> Array:
    """Return an array of truth values, which is all false if the logs lack it."""
    if name not in arrays:
        return np.zeros(steps, bool)
    values = _column(arrays, name, steps)
    is_flag = (values == 0) | (values == 1)
    if not is_flag.all():
        row = is_flag.argmin()
        raise InputError(f"row {row:,} of {name} is {values[row]:g}, and needs true or false")
    return values.astype(bool)
