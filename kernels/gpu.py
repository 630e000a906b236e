"""One NVIDIA GPU, through torch. Every call to `torch.cuda` is here."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from .host_memory import map_arena
from .interface import HostMirror, Unavailable, first_line

_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_FOR_ALL_GPUS = 3  # cudaHostRegisterPortable and cudaHostRegisterMapped


class Gpu:
    """All work goes to one stream of its own: a graph cannot be captured on the default stream, and cuBLAS
    keeps a workspace for each stream that it has seen. Only copies of experts go `aside`, to a second.
    """

    def __init__(self, device: str, uuid: str) -> None:
        self._arenas: list[Tensor] = []
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pinned: list[Tensor] = []
        try:
            with _memory_errors(), warnings.catch_warnings(action="ignore"):  # they repeat the error
                torch.cuda.init()
                gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
                known = (i for i, gpu in enumerate(gpus) if str(gpu.uuid) == uuid.removeprefix("GPU-"))
                self._index = next(known, int(device.partition(":")[2]))
                gpu = gpus[self._index]
                self.capability = gpu.major, gpu.minor
                self.processors: int = gpu.multi_processor_count
                self.device = torch.device("cuda", self._index)
                with torch.cuda.device(self._index):
                    self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
                    self._side = torch.cuda.Stream(priority=-1)
                with self.active():  # fails if this torch has no code for the GPU
                    torch.ones(1, device=self.device).add_(1).item()
        except MemoryError:
            raise
        except Exception as error:
            cause = f"torch could not start on {device} ({first_line(error)})."
            fix = "Check that `nvidia-smi` works, and that this build of torch supports the GPU."
            raise Unavailable(cause, fix, "device") from error

    @contextmanager
    def active(self) -> Iterator[None]:
        """The current device and stream belong to the thread, which may be the calling program's."""
        with _memory_errors(), torch.cuda.device(self._index), torch.cuda.stream(self._stream):
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work that follows all that is queued, and runs beside what is queued next, until `join`."""
        self._side.wait_stream(self._stream)
        with torch.cuda.stream(self._side):
            yield

    def join(self) -> None:
        self._stream.wait_stream(self._side)

    def pin(self, size_bytes: int) -> Tensor:
        """RAM that any GPU's kernels may read. torch's own allocator would round it to a power of two."""
        with torch.inference_mode(False):
            memory = torch.frombuffer(map_arena(size_bytes, sparse=False), dtype=torch.uint8)
        with self.active():
            if code := int(
                torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), size_bytes, _FOR_ALL_GPUS)
            ):
                with suppress(RuntimeError):  # the next launch would report it again
                    torch.ones(1, device=self.device)
                cause = f"The RAM for the experts could not be pinned (CUDA error {code})."
                raise Unavailable(cause, "", "pinning")
        self._pinned.append(memory)
        return memory

    def allocate(self, size_bytes: int) -> Tensor:
        with self.active():
            self._arenas.append(torch.zeros(size_bytes, dtype=torch.uint8, device=self.device))
        return self._arenas[-1]

    def mirror(self, raw: Tensor) -> HostMirror:
        try:
            with self.active():
                pinned = torch.zeros(len(raw), dtype=torch.uint8, device="cpu", pin_memory=True)
        except MemoryError as error:  # CUDA uses the same words as for the GPU's own memory
            raise MemoryError("it could not be pinned for the GPU") from error
        return _Mirror(self, raw, pinned)

    def wait(self) -> None:
        self._stream.synchronize()

    def mark(self) -> Callable[[], None]:
        """What waits for the work that is queued now."""
        with self.active():
            event: torch.cuda.Event = self._stream.record_event()
        return event.synchronize

    def trim(self) -> None:
        with self.active():
            self.wait()
            torch.cuda.empty_cache()

    def capture(self, operations: Callable[[], None]) -> Callable[[], None]:
        try:
            with self.active():
                self.wait()
                graph = torch.cuda.CUDAGraph()
                # Other threads of the calling program may go on using the GPU meanwhile.
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                try:
                    operations()
                    graph.capture_end()
                except BaseException:
                    self._abandon(graph)
                    raise
        except Exception as error:
            cause = f"A CUDA graph could not be captured ({first_line(error)})."
            raise Unavailable(cause, "--enforce-eager skips the attempt.", "graphs") from error
        self._graphs.append(graph)
        return graph.replay

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        with suppress(RuntimeError):  # it would only say that there was an earlier error
            graph.capture_end()
        # When that fails, torch 2.11 goes on believing in the capture, and `empty_cache` frees nothing.
        with suppress(RuntimeError, AttributeError):
            torch._C._cuda_endAllocateToPool(self._index, self._pool)

    def close(self) -> None:
        # After an error in a kernel every call fails, and the first error is the one to report.
        with suppress(RuntimeError, MemoryError), self.active():
            self.join()
            self.wait()
            while self._pinned:
                torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())
            while self._graphs:
                self._graphs.pop().reset()
            while self._arenas:  # even if a traceback still holds a view of it
                self._arenas.pop().untyped_storage().resize_(0)
            torch.cuda.empty_cache()


class _Mirror(HostMirror):
    """An arena on the GPU, and its copy in pinned host memory."""

    def __init__(self, gpu: Gpu, raw: Tensor, pinned: Tensor) -> None:
        super().__init__(pinned.numpy().data)
        self._gpu, self._raw, self._pinned = gpu, raw, pinned

    def send(self, size_bytes: int) -> None:
        with self._gpu.active():
            self._raw[:size_bytes].copy_(self._pinned[:size_bytes], non_blocking=True)

    def receive(self) -> None:
        self.receive_first(len(self._raw))

    def receive_first(self, size_bytes: int) -> None:
        with self._gpu.active():
            self._pinned[:size_bytes].copy_(self._raw[:size_bytes], non_blocking=True)
        self.wait()

    def receive_later(self) -> Callable[[], None]:
        with self._gpu.active():
            self._pinned.copy_(self._raw, non_blocking=True)
        return self._gpu.mark()

    def wait(self) -> None:
        self._gpu.wait()


@contextmanager
def _memory_errors() -> Iterator[None]:
    """torch's allocator, CUDA and cuBLAS each report running out in other words. All become MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            raise MemoryError("the GPU is out of memory") from error
        raise
