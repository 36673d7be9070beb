"""One policy for four pendulums in different gravity, trained with batches of different sizes."""

import gymnasium as gym

import fednpg

GRAVITIES = (4.0, 7.0, 10.0, 12.0)

run = fednpg.train(
    [lambda g=gravity: gym.make("Pendulum-v1", g=g) for gravity in GRAVITIES],
    steps=[600, 800, 1200, 1400],
    iterations=80,
    algo="fednpg-lean",
)

first, last = run.metrics[0].agent_returns, run.metrics[-1].agent_returns
for gravity, before, after in zip(GRAVITIES, first, last, strict=True):
    print(f"gravity {gravity:4}: a return of {before:5.0f} at first, and {after:5.0f} at last")
