"""A run's metrics as columns, which take far less memory than its lines."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fednpg.arrays import Array
from fednpg.runs.metrics import TABLES, Metrics

TRAINING, EVALUATION = "return_mean", "eval_return"
COUNTS = ("iteration", "episodes", "env_steps", "bytes_up", "bytes_down")
_COLUMNS = (*COUNTS, TRAINING, EVALUATION, "kl", "gain", "seconds")


@dataclass(frozen=True, eq=False)
class Series:
    """NaN stands for no value. An entry of a table of metrics is TABLE/KEY, as in info/KEY."""

    columns: dict[str, Array]

    @classmethod
    def of(cls, history: Sequence[Metrics]) -> "Series":
        columns = {name: [getattr(it, name) for it in history] for name in _COLUMNS}
        for kind in TABLES:
            tables = [getattr(it, kind) for it in history]
            for key in dict.fromkeys(key for table in tables for key in table):
                columns[f"{kind}/{key}"] = [table.get(key) for table in tables]
        return cls({name: np.array(values, float) for name, values in columns.items()})

    def __len__(self) -> int:
        return len(self.columns["iteration"])

    def __getitem__(self, name: str) -> Array:
        return self.columns[name] if name in self.columns else np.full(len(self), np.nan)

    def cut(self, length: int) -> "Series":
        return Series({name: values[:length] for name, values in self.columns.items()})

    def starts(self, longer: "Series") -> bool:
        """Whether it is a copy of that run, or of its beginning."""
        names = self.columns.keys() - {"seconds"}
        return all(
            np.array_equal(self[it], longer[it][: len(self)], equal_nan=True) for it in names
        )

    @property
    def seconds(self) -> Array:
        """Without start-up: the first iteration counts for no more than a typical one."""
        spans = np.diff(self["seconds"], prepend=0)
        return self["seconds"] - (max(0, spans[0] - np.median(spans[1:])) if len(spans) > 1 else 0)
