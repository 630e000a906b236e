"""With this folder on PYTHONPATH, every Python process sees the stand-in that the environment describes."""

from gpucheck.stand_in import StandIn

StandIn.from_environment().install_for_good()
