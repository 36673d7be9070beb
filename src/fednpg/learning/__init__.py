"""What is computed from a batch: advantages, critics, the surrogate, and solvers."""
