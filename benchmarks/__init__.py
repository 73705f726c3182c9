"""Benchmarks: `python -m benchmarks.speed --help`, and likewise accuracy, balance, costs and nodes."""
