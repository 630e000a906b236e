"""The parts of scripts/gpu_check.py, and the stand-in for a GPU that the tests use too."""
