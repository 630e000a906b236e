"""Plans with the stages that a test names, whatever the solver would choose."""

from contextlib import closing, contextmanager
from dataclasses import replace
from unittest.mock import patch

from snugllm import Settings
from snugllm.engine.planning import solver
from snugllm.engine.service.startup import prepare


@contextmanager
def placed(*stages, **changes):
    """Every plan has these stages, and these changes to its capacity."""
    resident = solver._resident

    def capacity(problem):
        return replace(resident(problem, [problem.device.label]), stages=stages, **changes)

    with patch.object(solver, "best_capacity", capacity):
        yield


@contextmanager
def started(folder, *stages, **options):
    with placed(*stages), closing(prepare(Settings(folder, **options), "serve").load()) as service:
        yield service
