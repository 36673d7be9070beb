"""Comparisons and waits that many tests share."""

import time
from dataclasses import replace

from fednpg.runs.metrics import read_metrics


def outcome(path, **ignored):
    """All of a run that must repeat: its policy file, and its metrics without the clock."""
    history = read_metrics(path / "metrics.jsonl")
    policy = (path / "policy.safetensors").read_bytes()
    return policy, [replace(metrics, seconds=0, **ignored) for metrics in history]


def float64():
    import jax

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64()  # it has moved


def logged(path):
    return read_metrics(path / "metrics.jsonl")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def weights(policy):
    return b"".join(it.tobytes() for it in (policy.parameters, *policy.normaliser))
