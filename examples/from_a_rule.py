"""A water tank that runs on its owner's rule, and then on a better policy that starts from it.

Make certificates, and then use four terminals:

fednpg certs --out certs --host localhost north south west
fednpg serve --listen localhost:7070 --certs certs/server --agents 3 --gamma 0.8 --log-std -2 --iterations 30
python from_a_rule.py localhost:7070 certs/north
python from_a_rule.py localhost:7070 certs/south
python from_a_rule.py localhost:7070 certs/west
"""  # noqa: E501

import random
import sys
import time

import numpy as np
from gymnasium.spaces import Box

import fednpg


def rule(reading):
    """Open the valve as the level falls. It ignores the demand, so it misses the mark."""
    level, _ = reading
    return np.clip([0.5 + 0.5 * (1 - level)], 0, 1)


address, certs = sys.argv[1:]
readings, valve = Box(0, 2, (2,), np.float64), Box(0, 1, (1,))
level, demand, by_rule, by_policy = 1.0, 0.5, [], []

with fednpg.connect(address, readings, valve, certs=certs, demos=rule) as site:
    while site.running:
        errors = by_policy if site.policy else by_rule
        (opening,) = site.act([level, demand])
        time.sleep(0.001)  # the plant's own pace
        level = min(max(level + 0.5 * (opening - demand * level), 0), 2)
        if random.random() < 0.05:
            demand = random.uniform(0.1, 0.9)
        errors.append(abs(level - 1))
        shift_is_over = len(errors) % 200 == 0
        site.observe(-errors[-1], [level, demand], False, shift_is_over)

first, *_, last = map(np.mean, np.array_split(by_policy, 10))
print(f"mean error: {np.mean(by_rule):.3f} by the rule, {first:.3f} at first, {last:.3f} at last")
