"""A model's share of a process that has others, as its start-up needs to know it."""

from dataclasses import dataclass, replace

from ..hardware.device import Device
from ..planning.joint import Sizes, confined
from ..planning.problem import Problem


@dataclass(frozen=True)
class Share:
    planned: Sizes  # what its plan totals
    most: Sizes  # what it may grow to, if its overhead measures more than was estimated
    paid: Sizes  # the libraries or the CUDA context, where an earlier model has brought them in already
    resident_bytes: int  # the process's, before this start

    def as_planned(self, problem: Problem) -> Problem:
        """A budget of the model's own is in its plan already."""
        return confined(problem, self.most if problem.options.budget_bytes else self.planned)

    def widened(self, device: Device) -> Device:
        """`device` is as it is now. A GPU's use is measured from its free memory, so the context is added."""
        most_bytes = max(self.most.get(device.label, 0), self.planned.get(device.label, 0))
        if device.kind != "cuda" or device.unified:
            return replace(device, free_bytes=most_bytes, spare_bytes=most_bytes)
        free_bytes = device.free_bytes + self.paid.get(device.label, 0)
        return replace(device, free_bytes=free_bytes, spare_bytes=min(most_bytes, free_bytes))

    @property
    def others_bytes(self) -> int:
        """What a measurement of the process's RAM has in it that belongs to other models."""
        return max(0, self.resident_bytes - self.paid["cpu"]) if "cpu" in self.paid else 0
