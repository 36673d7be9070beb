"""Each learning rule, how to turn it off, and the tasks of the suite on which it has most to do.

A rule with no setting is turned off by replacing a name in the library, for the length of a run.
"""

import math
from typing import NamedTuple

LEARNING = "fednpg.learning"


class Ablation(NamedTuple):
    tasks: tuple[str, ...]
    settings: dict | None = None
    replaced: dict | None = None  # dotted names, and what stands in for each


def _first(first, *rest):
    return first


def _second(first, second, *rest):
    return second


ABLATIONS = {
    "damping": Ablation(("Hopper", "HalfCheetah", "free mass"), {"damping": 0.005}),
    "mean gradient": Ablation(("Hopper", "HalfCheetah", "rooms"), {"mean_gradient": False}),
    "pooled solve": Ablation(
        ("pendulums", "constant features"), replaced={"fednpg.algorithms.admm.POOR": math.inf}
    ),
    "true curvature": Ablation(("Hopper", "Taxi", "HalfCheetah"), {"true_curvature": False}),
    "falling radius": Ablation(("trip", "deadline", "free mass", "homes"), {"delta_halflife": 0}),
    "action penalty": Ablation(("dose", "homes", "HalfCheetah"), {"action_penalty": 0}),
    "entropy": Ablation(("Taxi", "tic-tac-toe", "late reward"), {"entropy": 0}),
    "discount by time limit": Ablation(("Hopper", "HalfCheetah"), {"gamma": 0.99}),
    "noise and radius by actions": Ablation(
        ("HalfCheetah", "Hopper", "free mass"), {"log_std": -0.5, "delta": 0.05}
    ),
    "slow noise": Ablation(("HalfCheetah", "Hopper", "homes"), {"std_rate": 1.0}),
    "units": Ablation(
        ("units", "day and night"), replaced={f"{LEARNING}.calibration.UNIT_RATIO": math.inf}
    ),
    "offsets": Ablation(("revenues",), replaced={f"{LEARNING}.calibration.OFFSET_GAP": math.inf}),
    "first values": Ablation(
        ("one trip", "revenues"), replaced={f"{LEARNING}.value_scale.ValueScale.begun": _first}
    ),
    # These two are of `--replay`, so give them `--budget 0.1`.
    "price on actions": Ablation(
        ("HalfCheetah", "Pendulum"), {"replay": True}, {f"{LEARNING}.exploration.REPLAY_PRICE": 0}
    ),
    "slow fading": Ablation(
        ("CartPole", "late reward"),
        {"replay": True},
        {f"{LEARNING}.exploration.REPLAY_SLOWNESS": 1},
    ),
    "clipped targets": Ablation(
        ("glitch", "free mass"),
        replaced={
            f"{LEARNING}.value_scale.ValueScale.bounded": _second,
            f"{LEARNING}.value_scale.ValueScale.without_glitches": _second,
        },
    ),
}
