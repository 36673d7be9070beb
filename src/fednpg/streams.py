"""Random streams. Each is a pure function of the seed, a purpose and a few indices.

No generator outlives its iteration, so a checkpoint holds no random state, and no result depends
on which process runs an agent. A seed of None stands for a secret: the stream then starts from the
system's entropy, and nobody can repeat it.
"""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The purpose of a stream. The numbers enter the seeds, so they must never change."""

    POLICY = 0
    CRITIC = 1
    SELECTION = 2
    EPISODES = 3
    ACTIONS = 4
    MINIBATCHES = 5
    LOCAL_UPDATE = 6
    CODEC = 7
    SYNTHETIC_STATES = 8
    CONSTRUCTION = 9
    DITHER = 10
    DEMOS = 16
    REPLAY = 17

    def generator(self, seed: int | None, *indices: int) -> np.random.Generator:
        """Return this stream's generator for a seed, and indices such as agent and iteration."""
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self, *indices)))
