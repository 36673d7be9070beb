"""The Fisher matrix: products with it, solves against it, and a cheap model of it."""
