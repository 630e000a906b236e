"""The parts of scripts/gpu_check.py, and the stand-in for a card that the tests use too."""
