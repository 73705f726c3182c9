"""Runs an epoch: which batch a worker trains next, and when the workers meet."""
