"""Runs one operation on both backends, and compares all that it was given."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...interface import Resources, Unavailable
from ...reference import ReferenceBackend
from ...registry import open_backend
from ...self_test import REPORT, SelfTest
from ...torch_backend import torch_dtype

# As a share of the largest value in a row: two roundings of a 16-bit type.
TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2e-5}


def poison(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(shape, torch.nan if dtype.is_floating_point else -1).to(dtype)


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if is_dataclass(value):
        return type(value)(*(_mapped(getattr(value, f.name), change) for f in fields(value)))  # type: ignore[misc]
    if isinstance(value, list):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, Tensor) else value


def _error(found: Tensor, expected: Tensor) -> float:
    """Infinite if ids differ, or if NaN is anywhere but where it was left."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else torch.inf
    found, expected = found.float(), expected.float()
    if not torch.equal(found.isnan(), expected.isnan()):
        return torch.inf
    found, expected = found.nan_to_num(), expected.nan_to_num()
    return float(((found - expected).abs() / expected.abs().amax(-1, keepdim=True).clamp(min=1e-3)).max())


def _require_within(operation: str, error: float, tolerance: float) -> None:
    if error > tolerance:
        how_far = f" by {error:.2g} of a row's largest value" * (error < torch.inf)
        raise Unavailable(f"The {operation} kernel differs from the reference{how_far}.", REPORT)


def require_close(operation: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """For what a fused operation leaves in its scratch."""
    _require_within(operation, _error(found, expected), tolerance)


class Comparer:
    def __init__(self, self_test: SelfTest) -> None:
        self.self_test, self.dtype = self_test, torch_dtype(self_test.dtype)
        self.norm_dtype = torch_dtype(self_test.norm_dtype or self_test.dtype)
        self.tolerance = TOLERANCES[self.dtype]
        self.generator = torch.Generator().manual_seed(0)
        resources = Resources(min(4, torch.get_num_threads()), Path(), lambda _: None)
        self.reference = ReferenceBackend(resources)
        on_gpu = replace(resources, device=self_test.device, uuid=self_test.uuid)
        self.backend: Any = open_backend("cuda", on_gpu)
        self.close = self.backend.close
        self.worst: dict[str, float] = {}  # by operation, as a share of its tolerance
        # The latest operation's tensors: each on the host, as it was at first, and on the GPU.
        self._twins: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(dtype or self.dtype)

    def found(self, tensor: Tensor) -> Tensor:
        """The GPU's copy of an argument, after the latest operation."""
        with self.backend.gpu.active():
            return self._twins[id(tensor)][2].cpu()

    def _upload(self, tensor: Tensor) -> Tensor:
        if tensor.device.type == "cuda":
            return tensor
        twins = (tensor, tensor.clone(), tensor.to(self.backend.gpu.device))
        return self._twins.setdefault(id(tensor), twins)[2]

    def compare(
        self, operation: str, tolerance: float, oracle: Callable[[], object] | None = None, **arguments: Any
    ) -> None:
        """Every tensor is compared afterwards, so a stray write shows. The oracle writes to `arguments`."""
        backend, self._twins = self.backend, {}

        def call() -> None:
            getattr(backend, operation)(**moved)

        def error() -> float:
            kept = (tensor for tensor, *_ in self._twins.values() if tensor is not arguments.get("scratch"))
            return max(_error(self.found(tensor), tensor) for tensor in kept)

        with backend.gpu.active():
            moved = {name: _mapped(value, self._upload) for name, value in arguments.items()}
        backend.replay(call)
        oracle() if oracle else getattr(self.reference, operation)(**arguments)
        _require_within(operation, found := error(), tolerance)
        self.worst[operation] = max(self.worst.get(operation, 0), found / tolerance)
        if self.self_test.graphs:
            graph = backend.capture(call)
            for _, before, moved_tensor in self._twins.values():
                backend.copy(before, out=moved_tensor)
            backend.replay(graph)
            if error() > tolerance:
                cause = f"The {operation} kernel gives another answer in a CUDA graph."
                raise Unavailable(cause, "--enforce-eager skips the attempt.", "graphs")
