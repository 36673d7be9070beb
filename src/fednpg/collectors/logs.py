"""Logs of a controller: reading them, checking them, and comparing them with live steps."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from fednpg.arrays import Array
from fednpg.errors import InputError
from fednpg.policy.history import History
from fednpg.policy.spaces import Leaf, Path, Sample, Spaces, assembled, categories, leaves, part_at
from fednpg.storage.files import as_path

_ARRAYS = ("observations", "actions", "action_masks", "episode_starts")
_TOLERANCE = 1e-3  # the share of its range by which a logged action may pass a bound
_OTHER_UNIT = 15.0  # the ratio of a feature's logged and live sizes that no plant is taken to show

Given = Mapping[str, Array] | Sequence[Sample]  # a file's arrays, or those of `_ARRAYS` in turn


class Logs(NamedTuple):
    choices: Array
    legal: Array  # no columns if the logs have no action masks
    starts: Array  # where an episode begins, as far as the logs say; only a history needs that
    observations: list[Array]  # of each part of the space; flat rows could be far larger
    live: bool = False  # whether they were taken in the agent's own environment, and so its units

    @classmethod
    def joined(cls, parts: Sequence["Logs"]) -> "Logs":
        by_leaf = zip(*(part.observations for part in parts), strict=True)
        return cls(
            np.concatenate([part.choices for part in parts]),
            np.concatenate([part.legal for part in parts]),
            np.concatenate([part.starts for part in parts]),
            [np.concatenate(arrays) for arrays in by_leaf],
        )

    def rows(self, chosen: Array | slice) -> "Logs":
        parts = [it[chosen] for it in self.observations]
        return Logs(self.choices[chosen], self.legal[chosen], self.starts[chosen], parts, self.live)

    def seen(self, chosen: Array, spaces: Spaces, history: History) -> Array:
        """The flattened observations of some rows, each with the history of the rows before it."""
        state = None
        for back in range(history.length, -1, -1):
            then = self.rows(at := np.maximum(chosen - back, 0))
            flat = spaces.flatten(assembled(spaces.observation, iter(then.observations)))
            rows = history.rows(flat, state, then.starts | (at == 0))
            state = history.state(rows, then.choices)
        return rows


def read_logs(name: str, spaces: Spaces) -> Logs:
    """From a .npz file. It reads only the arrays that it knows, or that may be misspelt ones."""

    def is_wanted(key: str) -> bool:
        return key.partition(".")[0] in _ARRAYS or bool(_near(key, _ARRAYS[2:]))

    try:
        with as_path(name).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            given = {key: file[key] if is_wanted(key) else np.empty(0) for key in file}
    except Exception as error:  # the system, zipfile, zlib and NumPy each have their own
        raise InputError(
            f"{name} cannot be read as a .npz file: {error}; write one with numpy.savez(file, "
            "observations=..., actions=...), from numbers only (in pandas, .to_numpy(float))"
        ) from None
    return checked_logs(name, given, spaces)


def checked_logs(name: str, given: Given, spaces: Spaces, one: bool = False) -> Logs:
    """Logs from arrays with a row for each step, or from lists of those, one for each episode.

    With `one`, they are the values of a single step. An `InputError` names what does not fit.
    """
    arrays = given if isinstance(given, Mapping) else dict(zip(_ARRAYS, given, strict=False))
    try:
        if one or not _is_by_episode(arrays, spaces):
            return _checked(arrays, spaces, one)
        return Logs.joined(_episodes(arrays, spaces))
    except InputError as error:
        raise InputError(f"in the demos {name}, {error}") from None


def check_units(logged: Array, live: Array) -> None:
    """Refuse logs in which a feature plainly has another unit than in the first live batch.

    Both have a row of features for each step. A factor shows in the sizes, and a shift, as
    between kelvins and degrees Celsius, in the gap between the two ranges.
    """
    sizes = [np.quantile(np.abs(rows), [0.9, 1], axis=0) for rows in (logged, live)]
    scaled = np.zeros(live.shape[1], bool)
    for large, small in (sizes, sizes[::-1]):
        scaled |= ((large > _OTHER_UNIT * small) & (small > 0)).all(axis=0)
    lows = np.array([logged.min(axis=0), live.min(axis=0)])
    highs = np.array([logged.max(axis=0), live.max(axis=0)])
    gaps = lows.max(axis=0) - highs.min(axis=0)
    shifted = gaps > 2 * _OTHER_UNIT * np.maximum(logged.std(axis=0), live.std(axis=0))
    varying = (highs > lows).all(axis=0)
    for feature in np.flatnonzero(varying & (scaled | shifted)):
        low, high = lows[:, feature], highs[:, feature]
        raise InputError(
            f"feature {feature} runs from {low[0]:.3g} to {high[0]:.3g} in the demos, but from "
            f"{low[1]:.3g} to {high[1]:.3g} in the environment; check the logs' units and the "
            "order of their columns. If they are right, start from the run's start.safetensors "
            "with --init-policy"
        )


def _near(key: str, names: Sequence[str]) -> list[str]:
    return get_close_matches(key, names, cutoff=0.85)


def _part(arrays: Mapping[str, Sample], kind: str, path: Path) -> Array:
    """One part of a space, from an array of its own or from within that of its kind."""
    key = ".".join(map(str, (kind, *path)))
    if key not in arrays and kind not in arrays:
        raise InputError(f"there is no array {key!r}, only {list(arrays)}")
    try:
        return np.asarray(arrays[key] if key in arrays else part_at(path, arrays[kind]))
    except (LookupError, TypeError):
        raise InputError(f"there is no array {key!r}: {kind} is not nested as its space") from None
    except ValueError:
        raise InputError(f"the rows of {key} differ in their shapes") from None


def _has_rows(values: Array, leaf: Leaf) -> bool:
    """Whether it is a batch of this part of a space. Axes of length one may come or go."""
    given, wanted = ([n for n in shape if n != 1] for shape in (values.shape[1:], leaf.shape))
    return values.ndim > 0 and given == wanted


def _is_by_episode(arrays: Mapping[str, Sample], spaces: Spaces) -> bool:
    """Whether the observations are no batch, but their first entry is one."""
    path, leaf = leaves(spaces.observation)[0]

    def is_batch(of: Mapping[str, Sample]) -> bool:
        try:
            values = _part(of, "observations", path)
        except InputError:
            return False
        return values.dtype != object and _has_rows(values, leaf)

    listed = isinstance(arrays.get("observations"), list | tuple)
    if not listed or not arrays["observations"] or is_batch(arrays):
        return False
    return is_batch({"observations": arrays["observations"][0]})


def _episodes(arrays: Mapping[str, Sample], spaces: Spaces) -> list[Logs]:
    counts = {kind: len(episodes) for kind, episodes in arrays.items() if kind in _ARRAYS}
    if len({*counts.values()}) > 1:
        raise InputError(f"the lists differ in their numbers of episodes: {counts}")
    episodes = []
    for number in range(counts["observations"]):
        try:
            episode = _checked({kind: arrays[kind][number] for kind in counts}, spaces, whole=True)
        except InputError as error:
            raise InputError(f"in episode {number}, {error}") from None
        episodes.append(episode._replace(starts=np.arange(len(episode.starts)) == 0))
    return episodes


def _checked(
    arrays: Mapping[str, Sample], spaces: Spaces, one: bool = False, whole: bool = False
) -> Logs:
    """A `whole` episode may end with the observation that its last action led to."""
    counts: dict[str, int] = {}

    def part(kind: str, path: Path, leaf: Leaf) -> Array:
        key, values = ".".join(map(str, (kind, *path))), _part(arrays, kind, path)
        if kind == "episode_starts" and values.dtype.kind in "iuf" and (values > 1).any():
            raise InputError(f"{key} needs true or false for each row, and not indices")
        # Many environments pass the bounds that they declare for their observations.
        bounded = kind != "observations"
        values = _fitted(key, values[None].copy() if one else values, leaf, bounded)
        counts[key] = len(values)
        return values

    seen = [part("observations", *it) for it in leaves(spaces.observation)]
    in_order = sorted(spaces.action_parts, key=lambda it: it[2].start)
    taken = [part("actions", path, leaf) for path, leaf, _ in in_order]
    steps, mapping = len(taken[0]), spaces.action_map
    if whole and all(len(rows) == steps + 1 for rows in seen):
        seen = [rows[:-1] for rows in seen]
        counts = {key: count for key, count in counts.items() if key.startswith("actions")}
    _check_spelling(arrays, steps)
    starts = np.zeros(steps, bool)
    if "episode_starts" in arrays:
        starts = part("episode_starts", (), Box(0, 1, (), np.int8)).astype(bool)
    legal = np.empty((steps, 0), bool)
    if "action_masks" in arrays:
        legal = part("action_masks", (), Box(0, 1, (sum(mapping.groups),), np.int8)).astype(bool)
    if len({*counts.values()}) > 1:
        raise InputError(f"the arrays differ in their numbers of rows: {counts}")
    if spaces.observes_masks and not legal.size:
        legal = spaces.options(spaces.masks_for(assembled(spaces.observation, iter(seen))), steps)
        legal[~legal.any(axis=1)] = True  # as for a player that waits for its turn
    choices = np.hstack([it.reshape(len(it), -1) for it in taken]) - mapping.centre
    choices /= np.where(mapping.scale > 0, mapping.scale, 1)
    if legal.size:
        picks = choices[:, -len(mapping.groups) :] + np.cumsum((0, *mapping.groups[:-1]))
        _require(np.take_along_axis(legal, picks.astype(int), 1), "actions", "is masked out")
    return Logs(choices.astype(np.float32), legal, starts, seen)


def _check_spelling(arrays: Mapping[str, Sample], steps: int) -> None:
    """An optional array that is misspelt would go unnoticed. It has truth values for each step."""
    for name in set(_ARRAYS[2:]) - arrays.keys():
        for key in _near(name, list(arrays)):
            values = np.asarray(arrays[key])
            if values.shape[:1] == (steps,) and np.isin(values, (0, 1)).all():
                raise InputError(f"the array {key!r} is not read; name it {name!r}")


def _fitted(key: str, values: Array, leaf: Leaf, bounded: bool) -> Array:
    """Rows of one part of a space. Unless `bounded`, numbers that are not whole may pass it."""
    if values.shape[:1] == (0,):
        raise InputError(f"{key} is empty")
    if not _has_rows(values, leaf):
        raise InputError(f"{key} has the shape {values.shape}, and needs rows of {leaf.shape}")
    if values.dtype.kind not in "biuf":
        raise InputError(f"{key} holds {values.dtype}, and not numbers; try .astype(float)")
    rows, whole = values.reshape(len(values), -1), leaf.dtype.kind != "f"
    _require(np.isfinite(rows), key, "holds NaN or infinity")
    if isinstance(leaf, Box):
        low, high = np.array([leaf.low.ravel(), leaf.high.ravel()], float).clip(-1e30, 1e30)
    else:
        counts, low = categories(leaf)
        high = low + counts - 1
    span = np.where(high - low < 1e30, high - low, 1)  # many write the largest float for no bound
    rounding = 1e-6 * np.minimum(np.abs(low), np.abs(high))  # of a float32 bound
    slack = 0 if whole else _TOLERANCE * span + rounding
    outside = (rows < low - slack) | (rows > high + slack)
    if outside.any() and not (bounded or whole):
        outside &= _stands_apart(rows)
    if outside.any():
        row, at = np.unravel_index(outside.argmax(), outside.shape)
        raise InputError(
            f"row {row:,} of {key} is out of the bounds: feature {at} is {rows[row, at]:g}, and "
            f"the space has {low[at]:g} to {high[at]:g}; check the units and the columns' order"
        )
    if key.startswith("actions") and not whole:
        rows = rows.clip(low, high)
    if whole and rows.dtype.kind == "f":
        _require(rows % 1 == 0, key, "is not whole")
    return rows.reshape(len(values), *leaf.shape)


def _stands_apart(rows: Array) -> Array:
    """Where a value is far larger than any other of its column, as a mark for a gap is."""
    sizes = np.abs(rows)
    largest = sizes == sizes.max(axis=0)
    runner_up = np.where(largest, 0, sizes).max(axis=0)
    return np.asarray(largest & (sizes > _OTHER_UNIT * runner_up) & (runner_up > 0))


def _require(sound: Array, key: str, fault: str) -> None:
    if not sound.all():
        raise InputError(f"row {sound.all(axis=1).argmin():,} of {key} {fault}")
