"""A run from start to end: its folder, metrics, checkpoints and evaluation."""
