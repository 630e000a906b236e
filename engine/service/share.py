"""A model's share of a process that has others, as its start-up needs to know it."""

from dataclasses import dataclass, replace

from ..hardware.device import Device
from ..planning.joint import Sizes, confined
from ..planning.problem import Problem


@dataclass(frozen=True)
class Share:
    planned: Sizes  # what its plan totals
    most: Sizes  # what it may grow to, if its overhead measures more than was estimated
    resting: Sizes  # the process's overhead on the devices where an earlier model has already paid it
    resident_bytes: int  # the process's, before this start

    def as_planned(self, problem: Problem) -> Problem:
        """A budget of the model's own is in its plan already."""
        return confined(problem, self.most if problem.options.budget_bytes else self.planned)

    def widened(self, problem: Problem, device: Device) -> Device:
        """`device` is as it is now. A GPU's use is measured from its free memory, so the context is added."""
        most_bytes = max(self.most.get(device.label, 0), self.planned.get(device.label, 0))
        if device.kind != "cuda" or device.unified:
            return replace(device, free_bytes=most_bytes, spare_bytes=most_bytes)
        free_bytes = device.free_bytes + self._paid_bytes(problem, device)
        return replace(device, free_bytes=free_bytes, spare_bytes=min(most_bytes, free_bytes))

    def others_bytes(self, problem: Problem) -> int:
        """What a measurement of the process's RAM has in it that belongs to other models."""
        paid_bytes = self._paid_bytes(problem, problem.device)
        return max(0, self.resident_bytes - paid_bytes) if paid_bytes else 0

    def _paid_bytes(self, problem: Problem, device: Device) -> int:
        estimator = replace(problem.estimator, device=device)
        return estimator.idle_process_bytes() if device.label in self.resting else 0
