"""The terms that an agent sends under every algorithm, and what makes one impossible."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fednpg.aggregation.layout import Nothing, numbers
from fednpg.errors import InputError
from fednpg.learning.calibration import Sizes
from fednpg.learning.moments import Increments

T = TypeVar("T")


class Reply(NamedTuple, Generic[T]):
    asked: T
    critic: object  # its term for the shared critic's stage, which rides along


class Episodes(NamedTuple):
    """Those that ended in a batch."""

    ended: float
    returns: float

    @property
    def mean_return(self) -> float | None:
        return float(self.returns / self.ended) if self.ended else None


class Summary(NamedTuple):
    """Of a fresh batch."""

    episodes: Episodes
    sizes: Sizes | Nothing  # without `standardise`, nothing
    increments: Increments | Nothing  # only when the normaliser is due to move

    def check(self, steps: int, iteration: int) -> None:
        ended, returns = self.episodes
        if not (0 <= ended <= steps and ended % 1 == 0 and (ended or not returns)):
            raise InputError("a report's episodes do not fit its samples and return")
        if isinstance(sizes := self.sizes, Sizes) and not (
            sizes.squares >= 0 and sizes.changing in (0, 1)
        ):
            raise InputError("a report's advantages are impossible")
        if isinstance(seen := self.increments, Increments):
            if not steps <= seen.samples <= steps * iteration:
                raise InputError(f"a report claims {seen.samples:,.0f} samples")
            if np.min([seen.second, seen.active]) < 0 or seen.active.max() > 1.001 * seen.samples:
                raise InputError("the observations' moments are impossible")


class Trial(NamedTuple):
    """Of a step of the policy."""

    gain: float
    kl: float

    def check(self) -> None:
        if self.kl < 0:
            raise InputError("a KL is negative")


EPISODES = numbers(Episodes, 32, 32)
SIZES = numbers(Sizes, 64, 64, 32, 32)
TRIAL = numbers(Trial, 32, 32)
