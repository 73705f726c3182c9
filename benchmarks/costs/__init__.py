"""What the strategy costs in time and memory, piece by piece: `python -m benchmarks.costs --help`."""
