"""`torch.cuda` on the CPU, as strict as a GPU in the ways that the engine could get wrong.

- Work is queued on a stream, and runs only when something waits for it. With `early_copies`, the second
  stream's runs as soon as it may. Between them, any missing wait gives wrong numbers.
- A capture keeps the launches with their arguments and runs nothing. It refuses to wait or to allocate.
  It also refuses a matmul on a stream whose cuBLAS workspace was made outside any capture.
- Tensors are on one GPU or on the host, and an operation may not mix them.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .machine import Machine

aten = torch.ops.aten
_MATMULS = (aten.mm.out, aten.addmm.out, aten.mm.dtype_out, aten.bmm.out)
Work = Callable[[], object]


class FakeCuda:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.log: list[str] = []  # all that was put on a stream
        self.contexts: list[int] = []  # the GPUs that have one
        self.registered: dict[int, int] = {}  # the sizes of RAM that kernels may read, by address
        self._storages: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._thread, self._pins = threading.local(), 0

    @property
    def stream(self) -> "Stream":
        if not getattr(self._thread, "stream", None):
            raise RuntimeError("The GPU was used outside its stream.")
        return self._thread.stream

    @property
    def index(self) -> int:
        return self._thread.index

    def on_gpu(self, tensor: Tensor) -> bool:
        if (index := self._storages.get(tensor.untyped_storage())) not in (None, self.index):
            raise RuntimeError(f"A tensor of cuda:{index} was used on cuda:{self.index}.")
        return index is not None

    def is_registered(self, tensor: Tensor) -> bool:
        return any(0 <= tensor.data_ptr() - start < size for start, size in self.registered.items())

    def place(self, result: Any) -> Any:
        tensors = (value for value in tree_leaves(result) if isinstance(value, Tensor))
        self._storages.update({tensor.untyped_storage(): self.index for tensor in tensors})
        return result

    def count_pin(self) -> int:
        self._pins += 1
        return self._pins

    def used_bytes(self, index: int | None = None) -> int:
        """By default, on all GPUs."""
        gpus = [each for each in self.contexts if index in (None, each)]
        tensors = sum(storage.nbytes() for storage, on in list(self._storages.items()) if on in gpus)
        return self.machine.context_bytes * len(gpus) + tensors

    def free_bytes(self) -> int:
        gpu = self.machine.gpus[self.index]
        return (
            (gpu.total_bytes or 1 << 40) - gpu.reserved_bytes - gpu.used_bytes - self.used_bytes(self.index)
        )

    def _register(self, address: int, size_bytes: int, flags: int) -> int:
        if self.machine.fault == "register":
            return 2  # cudaErrorMemoryAllocation
        self.registered[address] = size_bytes
        return 0

    def _init(self) -> None:
        if self.machine.fault == "init":
            raise RuntimeError("CUDA unknown error - this may be due to an incorrectly set up environment.")

    def _properties(self, index: int) -> SimpleNamespace:
        gpu = self.machine.gpus[index]
        major, minor = gpu.capability
        uuid, processors = gpu.uuid.removeprefix("GPU-"), self.machine.processors
        return SimpleNamespace(uuid=uuid, major=major, minor=minor, multi_processor_count=processors)

    @contextmanager
    def _device(self, index: int) -> Iterator[None]:
        self.contexts += [index] * (index not in self.contexts)
        earlier, self._thread.index = getattr(self._thread, "index", None), index
        try:
            yield
        finally:
            self._thread.index = earlier

    @contextmanager
    def _on_stream(self, stream: "Stream") -> Iterator[None]:
        if stream.index != self.index:
            raise RuntimeError("A stream was used on another GPU.")
        earlier, self._thread.stream = getattr(self._thread, "stream", None), stream
        try:
            with ExitStack() as modes:
                for mode in () if earlier else (_Placement, _Queueing):
                    modes.enter_context(mode(self))
                yield
        finally:
            self._thread.stream = earlier

    def patches(self) -> ExitStack:
        """Those with `autospec` check their arguments against torch's own signatures."""
        stack = ExitStack()
        for name, function in {
            "init": self._init,
            "device_count": lambda: len(self.machine.gpus),
            "get_device_properties": self._properties,
            "graph_pool_handle": object,
            "empty_cache": lambda: None,
            "cudart": lambda: SimpleNamespace(
                cudaHostRegister=self._register, cudaHostUnregister=self.registered.pop
            ),
            "mem_get_info": lambda index: (
                self.free_bytes() + self.machine.cuda_offset_bytes,
                self.machine.gpus[index].total_bytes,
            ),
        }.items():
            stack.enter_context(patch.object(torch.cuda, name, autospec=True, side_effect=function))
        stack.enter_context(patch.object(torch.cuda, "device", self._device))
        stack.enter_context(patch.object(torch.cuda, "stream", self._on_stream))
        stack.enter_context(patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, create=True))
        for name, kind in (("Stream", Stream), ("CUDAGraph", Graph)):
            stack.enter_context(patch.object(torch.cuda, name, type(name, (kind,), {"cuda": self})))
        return stack


class Stream:
    cuda: FakeCuda

    def __init__(self, priority: int = 0) -> None:
        self.index, self._queue, self._done = self.cuda.index, deque[Work](), 0
        self._hurries = priority < 0 and self.cuda.machine.early_copies
        self.captured: list[Work] | None = None
        self._workspace_is_eager: bool | None = None  # it is made at the first matmul

    def use_workspace(self) -> None:
        if self._workspace_is_eager is None:
            self._workspace_is_eager = self.captured is None
        if self._workspace_is_eager and self.captured is not None:
            raise RuntimeError("A graph would hold a cuBLAS workspace that is outside its pool.")

    def put(self, name: str, work: Work) -> None:
        self.cuda.log.append(name)
        (self._queue if self.captured is None else self.captured).append(work)
        if self._hurries:
            self.synchronize()

    def wait_stream(self, other: "Stream") -> None:
        if self.captured is not None or other.captured is not None:
            raise RuntimeError("operation not permitted when stream is capturing: a wait for another")
        self._queue.append(partial(other._run_until, other._done + len(other._queue)))

    def synchronize(self, why: str = "a wait") -> None:
        if self.captured is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {why}")
        self.record_event().synchronize()

    def record_event(self) -> SimpleNamespace:
        def synchronize(count: int = self._done + len(self._queue)) -> None:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self._run_until(count)

        return SimpleNamespace(synchronize=synchronize)

    def _run_until(self, count: int) -> None:
        while self._done < count:
            self._done += 1
            self._queue.popleft()()


class Graph:
    cuda: FakeCuda

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        self._work = self.cuda.stream.captured = []

    def capture_end(self) -> None:
        self.cuda.stream.captured = None
        if self.cuda.machine.fault == "capture":
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self) -> None:
        self.cuda.stream.put("graph", lambda: [work() for work in self._work])

    def reset(self) -> None:
        del self._work


def _names_gpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Placement(TorchFunctionMode):
    """Tensors that are meant for the GPU are made on the CPU, and remembered."""

    def __init__(self, cuda: FakeCuda) -> None:
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        cuda, named = self._cuda, dict(named or {})
        if named.pop("pin_memory", None) and cuda.machine.fault == f"pin {cuda.count_pin()}":
            raise RuntimeError("CUDA error: out of memory")
        if function == Tensor.device.__get__ and cuda.on_gpu(arguments[0]):
            return torch.device("cuda", cuda.index)
        if function in (Tensor.cpu, Tensor.tolist, Tensor.numpy) and cuda.on_gpu(arguments[0]):
            if function is Tensor.numpy:
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            cuda.stream.synchronize("a read by the host")
            with _disable_current_modes():
                return function(arguments[0].clone())
        if function is Tensor.to and any(map(_names_gpu, (*arguments, named.get("device")))):
            dtypes = [value for value in (*arguments, *named.values()) if isinstance(value, torch.dtype)]
            dtypes += [arguments[0].dtype]
            cuda.stream.synchronize("an allocation")
            with _disable_current_modes():
                return cuda.place(arguments[0].to(dtypes[0], copy=not cuda.on_gpu(arguments[0])))
        if not _names_gpu(named.get("device")):
            return function(*arguments, **named)
        cuda.stream.synchronize("an allocation")
        if function is torch.zeros and named.get("dtype") == torch.uint8:
            if arguments[0] > cuda.free_bytes():
                raise torch.OutOfMemoryError("CUDA out of memory.")
            # The system gives a large block zeroed, and resident only once used.
            if arguments[0] > 64 << 20 or cuda.machine.triton == "compile":  # where no kernel runs
                function = torch.empty
        with _disable_current_modes():
            return cuda.place(function(*arguments, **named | {"device": "cpu"}))


class _Queueing(TorchDispatchMode):
    def __init__(self, cuda: FakeCuda) -> None:
        super().__init__()
        self._cuda = cuda

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing here is compiled by torch, and guarding against it imports its compiler."""
        return False

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        cuda, named = self._cuda, named or {}
        tensors = [value for value in tree_leaves((arguments, named)) if isinstance(value, Tensor)]
        places = [cuda.on_gpu(tensor) for tensor in tensors]
        if not any(places):
            return operation(*arguments, **named)
        if torch.is_inference_mode_enabled():  # there, operations such as `to` arrive whole
            with self:
                if (result := operation.decompose(*arguments, **named)) is not NotImplemented:
                    return result
        if operation.is_view:
            return operation(*arguments, **named)
        if operation is aten.copy_.default:
            name = {(True, True): "copy", (True, False): "copy in", (False, True): "copy out"}[tuple(places)]
            cuda.stream.put(name, lambda: operation(*arguments, **named))
            if name != "copy" and arguments[2:] != (True,):
                cuda.stream.synchronize("a blocking copy")
            return arguments[0]
        if any(tensor.dim() and not placed for tensor, placed in zip(tensors, places, strict=True)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        if operation in _MATMULS:
            cuda.stream.use_workspace()
            cuda.stream.put("matmul", lambda: self._multiply(operation, arguments, named["out"]))
            return named["out"]
        cuda.stream.synchronize(f"{operation}, which allocates, reads, or is unknown to the stand-in")
        cuda.log.append(str(operation))
        return cuda.place(operation(*arguments, **named))

    def _multiply(self, operation: Any, arguments: Any, out: Tensor) -> None:
        """As cuBLAS does it, with float32 sums. The CPU has no `mm` that widens its output."""
        *bias, left, right = (value for value in arguments if isinstance(value, Tensor))
        wanted = arguments[2] if operation is aten.mm.dtype_out else left.dtype
        if {t.dtype for t in (*bias, right)} != {left.dtype} or out.dtype != wanted:
            raise RuntimeError(f"Mismatched types in {operation}")
        if out.shape != (*left.shape[:-1], right.shape[-1]):
            raise RuntimeError(f"{operation} would resize its output")
        if any(1 not in tensor.stride()[-2:] for tensor in (left, right, out)):
            raise RuntimeError(f"{operation} would copy an operand whose strides cuBLAS cannot take")
        if self._cuda.machine.triton == "interpret":
            out.copy_(left.float() @ right.float() + sum(bias))
