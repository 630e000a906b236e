"""The benchmarks, one to a file. `scripts/bench.py` runs them, and `sides` is how they all compare."""
