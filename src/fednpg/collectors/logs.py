"""Logs of a controller: reading them, and checking them against their spaces.

Logs come as arrays with a row for each step: `observations` and `actions`, and optionally
`action_masks` and `episode_starts`. If a space is a Dict or a Tuple, its array is nested as the
space is, or each part has an array of its own, with a key such as `observations.level`.

Logs that also have `rewards` are experience. `outcomes.py` reads those, and the episodes' ends.
"""

import logging
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from fednpg.arrays import Array
from fednpg.collectors.outcomes import (
    OUR_SPELLING,
    UNKNOWN,
    Following,
    Outcomes,
    checked_outcomes,
    doubt_of,
    respelt,
)
from fednpg.collectors.steps import Batch
from fednpg.config import DEMOS_FORMS
from fednpg.errors import InputError
from fednpg.policy.history import History
from fednpg.policy.network import PolicyNetwork
from fednpg.policy.spaces import (
    ActionMap,
    Leaf,
    Path,
    Sample,
    Spaces,
    assembled,
    categories,
    leaves,
    part_at,
)
from fednpg.storage.files import as_path

_OPTIONAL_ARRAYS = ("action_masks", "episode_starts")
_ARRAYS = ("observations", "actions", *_OPTIONAL_ARRAYS)
_TOLERANCE = 1e-3  # the share of its range by which a logged action may pass a bound
_NO_BOUND = 1e30  # Many people write the largest float for no bound, so this much stands for none.
OTHER_UNIT = 15.0  # the ratio of a feature's logged and live sizes that no plant is taken to show
# Loggers write such numbers, with either sign, where they have no reading.
_GAP_MARKS = (999, 999.9, 9999, 9999.9, 99_999, 999_999, 2**15 - 1, 2**15, 2**16 - 1, 2**32 - 1)
_PIECE = 1 << 20  # how many numbers are flattened at once, since a pixel then takes eight bytes

log = logging.getLogger(__name__)

Arrays = Mapping[str, Sample]  # by their keys, and not yet checked
Given = Arrays | Sequence[Sample]  # A sequence has the arrays in the order of `_ARRAYS`.


class RowError(InputError):
    """A fault in one row of an array, which a table can tell by its own number for that row."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(f"row {row:,} {fault}")
        self.row = row
        self.fault = fault


class Logs(NamedTuple):
    """Logs that fit their spaces. Each array has a row for each step."""

    choices: Array  # the actions, as the draws and picks that a policy would make for them
    legal: Array  # the action masks, with no columns if the logs have none
    starts: Array  # where an episode begins, as far as the logs say; only a history needs that
    observations: list[Array]  # one for each part of the space; flat rows could be far larger
    live: bool = False  # whether they were taken in the agent's own environment, and so its units
    outcomes: Outcomes | None = None  # the rewards and the ends, if the logs have usable rewards
    fault: str = ""  # why the rewards cannot be used, which does not stop cloning
    doubt: str = ""  # what had to be assumed of the ends

    @classmethod
    def joined(cls, parts: Sequence["Logs"]) -> "Logs":
        """Put several logs one after another."""
        by_leaf = zip(*(part.observations for part in parts), strict=True)
        outcomes = [part.outcomes for part in parts if part.outcomes is not None]
        return cls(
            choices=np.concatenate([part.choices for part in parts]),
            legal=np.concatenate([part.legal for part in parts]),
            starts=np.concatenate([part.starts for part in parts]),
            observations=[np.concatenate(arrays) for arrays in by_leaf],
            outcomes=Outcomes.joined(outcomes) if len(outcomes) == len(parts) else None,
            fault=next((part.fault for part in parts if part.fault), ""),
        )

    def rows(self, chosen: Array | slice) -> "Logs":
        """Return the logs of the chosen steps."""
        return self._replace(
            choices=self.choices[chosen],
            legal=self.legal[chosen],
            starts=self.starts[chosen],
            observations=[part[chosen] for part in self.observations],
            outcomes=None if self.outcomes is None else self.outcomes.rows(chosen),
        )

    def seen(self, chosen: Array, spaces: Spaces, history: History) -> Array:
        """Flatten the observations of the chosen steps, each with the history of those before."""
        steps = self._replace(outcomes=None)
        state = None
        for steps_back in range(history.length, -1, -1):
            indices = np.maximum(chosen - steps_back, 0)
            earlier = steps.rows(indices)
            flat = spaces.flatten(assembled(spaces.observation, iter(earlier.observations)))
            rows = history.rows(flat, state, earlier.starts | (indices == 0))
            state = history.state(rows, earlier.choices)
        return rows

    def experience(self, spaces: Spaces, network: PolicyNetwork) -> Batch | None:
        """Return the steps as an acting loop would have recorded them, or None with no rewards.

        If a trajectory did not terminate and the logs lack the observation after its last step,
        that step is left out, and its observation is the final one. This raises `InputError` if
        the rewards are unusable, or if no step is left.
        """
        if self.fault:
            raise InputError(self.fault)
        outcomes = self.outcomes
        if outcomes is None:
            return None
        if self.doubt:
            log.warning("%s", self.doubt)

        left_out = outcomes.ends & ~outcomes.terminated & (outcomes.final_index == UNKNOWN)
        kept = np.flatnonzero(~left_out)
        if not len(kept):
            raise InputError(
                "the demos have rewards, but no step whose next observation is known; give "
                "consecutive rows, or next_observations"
            )
        ends = (outcomes.ends | np.append(left_out[1:], False))[kept]
        truncations = np.flatnonzero(ends & ~outcomes.terminated[kept])

        rows = self._packed(kept, spaces, network)
        last_steps = kept[truncations]
        has_final = outcomes.ends[last_steps]
        finals = np.empty((len(last_steps), rows.shape[1]), rows.dtype)
        finals[~has_final] = self._packed(last_steps[~has_final] + 1, spaces, network)
        finals[has_final] = self._packed(last_steps[has_final], spaces, network, after=True)

        legal = np.ones((len(kept), sum(network.groups) if spaces.masked else 0), bool)
        if legal.size and self.legal.size:
            legal = self.legal[kept]
        return Batch(
            observations=rows,
            choices=self.choices[kept],
            rewards=outcomes.rewards[kept],
            legal=legal,
            ends=ends,
            truncations=truncations,
            final_observations=finals,
        )

    def _packed(
        self, chosen: Array, spaces: Spaces, network: PolicyNetwork, after: bool = False
    ) -> Array:
        """Return a batch's rows at the chosen steps, or `after` them if they end trajectories."""
        history = network.history
        like = network.first_rows(np.zeros((1, spaces.features)))
        packed = np.empty((len(chosen), like.shape[1]), like.dtype)
        length = max(1, _PIECE // like.shape[1])
        for start in range(0, len(chosen), length):
            steps = chosen[start : start + length]
            rows = self.seen(steps, spaces, history)
            if after:
                assert self.outcomes is not None
                parts = (part[self.outcomes.final_index[steps]] for part in self.outcomes.finals)
                flat = spaces.flatten(assembled(spaces.observation, parts))
                rows = history.rows(flat, history.state(rows, self.choices[steps]))
            packed[start : start + length] = network.features.packed(rows)
        return packed


def read_logs(name: str, spaces: Spaces) -> Logs:
    """Read and check a .npz file. Only arrays with our names, or near misses, are loaded."""

    def is_wanted(key: str) -> bool:
        return key.partition(".")[0] in _ARRAYS or bool(_near_misses(key, _OPTIONAL_ARRAYS))

    def loaded(file: Arrays, key: str) -> Sample:
        if is_wanted(key):
            return file[key]
        if key.partition(".")[0] not in OUR_SPELLING:
            return np.empty(0)
        try:
            return file[key]
        except Exception:  # It would have to be unpickled, or is damaged. Cloning can do without.
            return np.empty(0, object)

    try:
        with as_path(name).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            given = {key: loaded(file, key) for key in file}
    except Exception as error:  # The system, zipfile, zlib and NumPy each have their own errors.
        raise InputError(
            f"{name} cannot be read as a .npz file: {error}; write one with numpy.savez(file, "
            "observations=..., actions=...), from numbers only (in pandas, .to_numpy(float))"
        ) from None
    return checked_logs(name, given, spaces)


def checked_logs(name: str, given: Given, spaces: Spaces, one_step: bool = False) -> Logs:
    """Make logs from the user's arrays, or raise an `InputError` that says what does not fit.

    Args:
        name: What an error calls the logs.
        given: Arrays with a row for each step, or lists of those with an entry for each episode.
        spaces: The spaces that the observations and actions must fit.
        one_step: Whether `given` has the values of a single step, in place of arrays.
    """
    arrays = given if isinstance(given, Mapping) else dict(zip(_ARRAYS, given, strict=False))
    try:
        if one_step:
            return _checked(arrays, spaces, one_step=True)
        if not _is_by_episode(arrays, spaces):
            return checked_rows(name, arrays, spaces)
    except InputError as error:
        raise InputError(f"in the demos {name}, {error}") from None
    return checked_episodes(name, arrays, spaces)


def checked_rows(name: str, arrays: Arrays, spaces: Spaces) -> Logs:
    """Make logs from arrays with a row for each step. The caller adds `name` to any error."""
    logs = _checked(arrays, spaces)
    return _described(name, _with_outcomes(logs, arrays, spaces), arrays)


def checked_episodes(name: str, arrays: Arrays, spaces: Spaces) -> Logs:
    """Make logs from lists with an entry for each episode, or raise an `InputError`."""
    try:
        logs = Logs.joined(_episodes(arrays, spaces))
    except InputError as error:
        raise InputError(f"in the demos {name}, {error}") from None
    return _described(name, logs, arrays)


def checked_observation(observation: Sample, spaces: Spaces) -> list[Array]:
    """Check one observation that a step led to, and return a copy of each part as one row."""
    kind = "next_observations"
    return [
        _fitted(
            kind, array_key(kind, path), _part({kind: observation}, kind, path)[None], leaf
        ).copy()
        for path, leaf in leaves(spaces.observation)
    ]


# Logs that come as lists of episodes.


def _is_by_episode(arrays: Arrays, spaces: Spaces) -> bool:
    """Tell whether the observations are a list that is no batch, but whose first entry is one."""
    observations = arrays.get("observations")
    if not isinstance(observations, list | tuple) or not observations:
        return False
    first_episode = {"observations": observations[0]}
    return not _has_a_batch(arrays, spaces) and _has_a_batch(first_episode, spaces)


def _has_a_batch(arrays: Arrays, spaces: Spaces) -> bool:
    """Tell whether the first part of the observations has a row for each step."""
    path, leaf = leaves(spaces.observation)[0]
    try:
        values = _part(arrays, "observations", path)
    except InputError:
        return False
    return values.dtype != object and _has_rows(values, leaf)


def _episodes(arrays: Arrays, spaces: Spaces) -> list[Logs]:
    """Check each episode's logs, and mark its first step."""
    counts = {kind: len(episodes) for kind, episodes in arrays.items() if kind in _ARRAYS}
    if len(set(counts.values())) > 1:
        raise InputError(f"the lists differ in their numbers of episodes: {counts}")
    episodes = []
    for number in range(counts["observations"]):
        own_arrays = {kind: arrays[kind][number] for kind in counts}
        try:
            episode = _checked(own_arrays, spaces, is_episode=True)
        except InputError as error:
            raise InputError(f"in episode {number}, {error}") from None
        starts = np.arange(len(episode.starts)) == 0
        episode = episode._replace(starts=starts)
        try:
            own_arrays |= _outcomes_of_episode(arrays, number, len(starts))
        except InputError as error:
            episode = episode._replace(fault=str(error))
        episode = _with_outcomes(episode, own_arrays, spaces, is_episode=True)
        if episode.fault:
            episode = episode._replace(fault=f"in episode {number}, {episode.fault}")
        episodes.append(episode)
    return episodes


def _outcomes_of_episode(arrays: Arrays, number: int, steps: int) -> dict[str, Sample]:
    """Return one episode's rewards and ends. One truth value stands for that of its last step."""
    if not _has_rewards(arrays):
        return {}
    count = len(arrays["observations"])
    own = {}
    for key, episodes in arrays.items():
        if key not in OUR_SPELLING or episodes is None:
            continue
        is_list = isinstance(episodes, list | tuple) or getattr(episodes, "ndim", 0) > 0
        if not is_list or len(episodes) != count:
            raise InputError(f"{key} needs a list with an entry for each of {count:,} episodes")
        own[key] = episodes[number]
        if np.isscalar(own[key]) and OUR_SPELLING[key] in ("terminations", "truncations", "dones"):
            own[key] = np.append(np.zeros(steps - 1), own[key])
    return own


# The rewards and the ends. A fault in them is kept for `Logs.experience` to raise.


def _has_rewards(arrays: Arrays) -> bool:
    return any(OUR_SPELLING.get(key) == "rewards" and arrays[key] is not None for key in arrays)


def _with_outcomes(logs: Logs, arrays: Arrays, spaces: Spaces, is_episode: bool = False) -> Logs:
    """Give the logs their rewards and ends, or the reason that those cannot be used."""
    if not _has_rewards(arrays):
        return logs
    try:
        given = respelt(arrays)
        following = _following(logs, given, spaces)
        if following is None and is_episode:
            following = _following_in_episode(logs, arrays, spaces)
        outcomes = checked_outcomes(given, logs.observations, logs.starts, following)
        _refuse_gap_marks(outcomes)
    except InputError as error:
        return logs._replace(fault=str(error))
    starts = logs.starts | np.append(False, outcomes.ends[:-1])
    return logs._replace(starts=starts, outcomes=outcomes)


def _refuse_gap_marks(outcomes: Outcomes) -> None:
    """Refuse a reward that looks like a mark for a gap. At a termination it may be a penalty."""
    rewards = outcomes.rewards[:, None]
    is_mark = np.isclose(np.abs(rewards), _GAP_MARKS, rtol=1e-7).any(axis=1, keepdims=True)
    _require(
        ~(is_mark & _stands_apart(rewards)) | outcomes.terminated[:, None],
        "rewards",
        "looks like a logger's mark for a gap; take that row out, or in a table empty its cell. "
        "If it is a true reward, change its last digit",
    )


def _following(logs: Logs, given: Arrays, spaces: Spaces) -> Following | None:
    """Read `next_observations`, if the logs have them. A row with NaN stands for an unknown one."""
    kind = "next_observations"
    if not any(key.startswith(kind) for key in given):
        return None
    known = np.ones(len(logs.starts), bool)
    parts = []
    for (path, leaf), own in zip(leaves(spaces.observation), logs.observations, strict=True):
        key = array_key(kind, path)
        values = _part(given, kind, path)
        if values.shape[:1] != own.shape[:1] or not _has_rows(values, leaf):
            raise InputError(f"{key} has the shape {values.shape}, and needs {own.shape}")
        values = values.reshape(own.shape)
        if values.dtype.kind == "f":
            missing = np.isnan(values)
            known &= ~missing.reshape(len(values), -1).any(axis=1)
            values = np.where(missing, own, values)
        parts.append(_fitted(kind, key, values, leaf))
    return Following(known=known, parts=parts)


def _following_in_episode(logs: Logs, arrays: Arrays, spaces: Spaces) -> Following | None:
    """Return what each step led to, if the episode has the observation after its last action."""
    steps = len(logs.starts)
    parts = [
        _part(arrays, "observations", path)[1:].reshape(-1, *leaf.shape)
        for path, leaf in leaves(spaces.observation)
    ]
    return Following(known=np.ones(steps, bool), parts=parts) if len(parts[0]) == steps else None


def _described(name: str, logs: Logs, arrays: Arrays) -> Logs:
    """Name the logs in what they will say of their rewards and ends."""
    if logs.fault:
        return logs._replace(fault=f"the demos {name} cannot be replayed: {logs.fault}")
    if logs.outcomes is None:
        return logs
    given = {OUR_SPELLING.get(key) for key in arrays if arrays[key] is not None}
    doubt = doubt_of(given, logs.outcomes)
    return logs._replace(doubt=f"in the demos {name}, {doubt}") if doubt else logs


# Logs that come as arrays with a row for each step.


def _checked(
    arrays: Arrays, spaces: Spaces, one_step: bool = False, is_episode: bool = False
) -> Logs:
    """Make logs from arrays. An episode may also have the observation after its last action."""
    row_counts: dict[str, int] = {}

    def read(kind: str, path: Path, leaf: Leaf) -> Array:
        key = array_key(kind, path)
        values = _part(arrays, kind, path)
        if kind == "episode_starts" and values.dtype.kind in "iuf" and (values > 1).any():
            raise InputError(f"{key} needs true or false for each row, and not indices")
        if one_step:
            values = values[None].copy()  # An environment may reuse its array.
        values = _fitted(kind, key, values, leaf)
        row_counts[key] = len(values)
        return values

    observations = [read("observations", path, leaf) for path, leaf in leaves(spaces.observation)]
    in_order_of_choices = sorted(spaces.action_parts, key=lambda part: part.span.start)
    actions = [read("actions", part.path, part.leaf) for part in in_order_of_choices]
    steps = len(actions[0])
    if is_episode and all(len(part) == steps + 1 for part in observations):
        observations = [part[:-1] for part in observations]
        row_counts = {key: count for key, count in row_counts.items() if key.startswith("actions")}

    _check_spelling(arrays, steps)
    starts = np.zeros(steps, bool)
    if "episode_starts" in arrays:
        starts = read("episode_starts", (), Box(0, 1, (), np.int8)).astype(bool)
    legal = np.empty((steps, 0), bool)
    if "action_masks" in arrays:
        options = sum(spaces.action_map.groups)
        legal = read("action_masks", (), Box(0, 1, (options,), np.int8)).astype(bool)
    if len(set(row_counts.values())) > 1:
        raise InputError(f"the arrays differ in their numbers of rows: {row_counts}")

    if spaces.observes_masks and not legal.size:
        legal = _observed_masks(observations, spaces)
    choices = _as_choices(actions, spaces.action_map)
    if legal.size:
        _check_legal(choices, legal, spaces.action_map)
    return Logs(
        choices=choices.astype(np.float32), legal=legal, starts=starts, observations=observations
    )


def _observed_masks(observations: list[Array], spaces: Spaces) -> Array:
    """Return the action masks that the observations hold."""
    masks = spaces.masks_for(assembled(spaces.observation, iter(observations)))
    legal = spaces.options(masks, len(observations[0]))
    legal[~legal.any(axis=1)] = True  # A player that waits for its turn has no legal action.
    return legal


def _as_choices(actions: list[Array], mapping: ActionMap) -> Array:
    """Invert the action map. `actions` has an array for each part, in the order of the choices."""
    numbers = np.hstack([part.reshape(len(part), -1) for part in actions])
    return mapping.inverse(numbers)


def _check_legal(choices: Array, legal: Array, mapping: ActionMap) -> None:
    group_starts = np.cumsum((0, *mapping.groups[:-1]))
    options = (choices[:, mapping.draws :] + group_starts).astype(int)
    _require(np.take_along_axis(legal, options, axis=1), "actions", "is masked out")


def _check_spelling(arrays: Arrays, steps: int) -> None:
    """Refuse an array that looks like a misspelt optional one, which would go unnoticed.

    Such an array has a name that is near the right one, and truth values for each step.
    """
    for name in _OPTIONAL_ARRAYS:
        if name in arrays:
            continue
        for key in _near_misses(name, list(arrays)):
            values = np.asarray(arrays[key])
            if values.shape[:1] == (steps,) and np.isin(values, (0, 1)).all():
                raise InputError(f"the array {key!r} is not read; name it {name!r}")


def _near_misses(key: str, names: Sequence[str]) -> list[str]:
    return get_close_matches(key, names, cutoff=0.85)


# One part of a space. Its `kind` is one of `_ARRAYS`, and its `key` is as in `observations.level`.


def array_key(kind: str, path: Path) -> str:
    """Return the name of the array that holds one part of a space."""
    return ".".join(map(str, (kind, *path)))


def _part(arrays: Arrays, kind: str, path: Path) -> Array:
    """Return one part's values, from an array of its own or from within that of its kind."""
    key = array_key(kind, path)
    if key not in arrays and kind not in arrays:
        raise InputError(f"there is no array {key!r}, only {list(arrays)}")
    try:
        return np.asarray(arrays[key] if key in arrays else part_at(path, arrays[kind]))
    except (LookupError, TypeError):
        raise InputError(f"there is no array {key!r}: {kind} is not nested as its space") from None
    except ValueError:
        raise InputError(f"the rows of {key} differ in their shapes") from None


def _has_rows(values: Array, leaf: Leaf) -> bool:
    """Tell whether the values are a batch of this part. Axes of length one may come or go."""
    given = [length for length in values.shape[1:] if length != 1]
    wanted = [length for length in leaf.shape if length != 1]
    return values.ndim > 0 and given == wanted


def _fitted(kind: str, key: str, values: Array, leaf: Leaf) -> Array:
    """Check one part's values, and return them as rows with the shape of its space."""
    if values.shape[:1] == (0,):
        raise InputError(f"{key} is empty")
    if not _has_rows(values, leaf):
        misfit = f"{key} has the shape {values.shape}, and needs rows of {leaf.shape}"
        # A list with as many pairs as there are agents is read as each agent's logs.
        is_one_step = values.shape == leaf.shape
        raise InputError(f"{misfit}; {DEMOS_FORMS}" if is_one_step else misfit)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{key} holds {values.dtype}, and not numbers; try .astype(float)")
    rows = values.reshape(len(values), -1)
    _require(np.isfinite(rows), key, "holds NaN or infinity")

    is_continuous = leaf.dtype.kind == "f"
    low, high = _bounds(leaf)
    slack = _slack(low, high) if is_continuous else 0
    outside = (rows < low - slack) | (rows > high + slack)
    # Many environments pass the bounds that they declare for their observations.
    if kind.endswith("observations") and is_continuous and outside.any():
        outside &= _stands_apart(rows)
    if outside.any():
        row, column = np.unravel_index(outside.argmax(), outside.shape)
        raise RowError(
            int(row),
            f"of {key} is out of the bounds: feature {column} is "
            f"{rows[row, column]:g}, and the space has {low[column]:g} to {high[column]:g}; "
            "check the units and the columns' order",
        )

    if kind == "actions" and is_continuous:
        rows = rows.clip(low, high)
    if not is_continuous and rows.dtype.kind == "f":
        _require(rows % 1 == 0, key, "is not whole")
    return rows.reshape(len(values), *leaf.shape)


def _bounds(leaf: Leaf) -> tuple[Array, Array]:
    """Return the lowest and the highest value of each of a part's numbers."""
    if isinstance(leaf, Box):
        bounds = np.array([leaf.low.ravel(), leaf.high.ravel()], float)
        low, high = bounds.clip(-_NO_BOUND, _NO_BOUND)
        return low, high
    counts, first = categories(leaf)
    return first, first + counts - 1


def _slack(low: Array, high: Array) -> Array:
    """Return how far a continuous value may pass its bounds."""
    span = np.where(high - low < _NO_BOUND, high - low, 1)
    rounding = 1e-6 * np.minimum(np.abs(low), np.abs(high))  # A bound may be a float32.
    return np.asarray(_TOLERANCE * span + rounding)


def _stands_apart(rows: Array) -> Array:
    """Mark each value that is far larger than any other of its column, as -9999 for a gap is."""
    sizes = np.abs(rows)
    is_largest = sizes == sizes.max(axis=0)
    runner_up = np.where(is_largest, 0, sizes).max(axis=0)
    return np.asarray(is_largest & (sizes > OTHER_UNIT * runner_up) & (runner_up > 0))


def _require(sound: Array, key: str, fault: str) -> None:
    """Raise an `InputError` that names the first row in which `sound` is not all true."""
    if not sound.all():
        raise RowError(int(sound.all(axis=1).argmin()), f"of {key} {fault}")
