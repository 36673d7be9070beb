"""A water tank whose control loop is its own program, taking part as a site.

Make certificates, and then use four terminals:

fednpg certs --out certs --host localhost north south west
fednpg serve --listen localhost:7070 --certs certs/server --agents 3 --gamma 0.8 --iterations 30
python own_loop.py localhost:7070 certs/north
python own_loop.py localhost:7070 certs/south
python own_loop.py localhost:7070 certs/west
"""

import random
import sys
import time

import numpy as np
from gymnasium.spaces import Box

import fednpg

address, certs = sys.argv[1:]
readings, valve = Box(0, 2, (2,), np.float64), Box(0, 1, (1,))
level, demand, errors = 1.0, 0.5, []

with fednpg.connect(address, readings, valve, certs=certs, out=f"{certs}-policy") as site:
    while site.running:
        (opening,) = site.act([level, demand])
        time.sleep(0.001)  # the plant's own pace
        level = min(max(level + 0.5 * (opening - demand * level), 0), 2)
        if random.random() < 0.05:
            demand = random.uniform(0.1, 0.9)
        errors.append(abs(level - 1))
        shift_is_over = len(errors) % 200 == 0
        site.observe(-errors[-1], [level, demand], False, shift_is_over)

first, *_, last = map(np.mean, np.array_split(errors, 10))
print(f"mean error: {first:.3f} at first, {last:.3f} at last")
