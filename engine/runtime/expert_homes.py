"""Where an expert cache is filled from: pinned RAM for a GPU, and a file for the CPU.

Experts are kept there as the kernels read them, so a miss is a plain copy. They get there through the cache's
own slots, a layer at a time.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...kernels.expert_cache import ExpertCache, StoredExperts
from ...kernels.interface import Array
from ..errors import DiskFull, StepFailure
from ..home import experts_folder
from ..planning.plan import Part


class PinnedExperts:
    def __init__(self, part: Part, backend: Any) -> None:
        arena = backend.gpu.pin(part.arena_bytes["weights"])
        self.buffers = {
            b.name: backend.view(arena[part.offsets[b.name]], b.dtype, b.shape) for b in part.buffers
        }

    def of(self, layer: int) -> Array:
        return self.buffers[f"{layer}.experts"]

    def zero(self, array: Array, backend: Any) -> None:
        with backend.active():
            array.zero_()

    def store(self, layer: int, cache: ExpertCache, backend: Any) -> None:
        """One at a time: torch would gather the slots on the GPU first, outside the plan."""
        home = self.of(layer)
        for expert in range(len(home)):
            backend.copy(cache.slots[expert, : home.shape[1]], out=home[expert])

    def finish(self) -> None:
        return

    def failed(self) -> None:
        return

    def close(self) -> None:
        self.buffers.clear()


class ExpertFile:
    """The experts, and then their checksums. Later starts use it, until another model replaces it."""

    def __init__(self, part: Part, stage_buffers: dict[str, Array]) -> None:
        self._descriptor, self._checksums = (
            stage_buffers["expert_descriptor"],
            stage_buffers["expert_checksums"],
        )
        self._descriptor[0], self._end = -1, part.arena_bytes["weights"]
        self._layers = {
            buffer.name: StoredExperts(
                self._descriptor, part.offsets[buffer.name].start, buffer.shape[1], sums[: buffer.shape[0]]
            )
            for buffer, sums in zip(part.buffers, self._checksums, strict=False)
        }
        self._path: Path | None = None
        self._unfinished: Path | None = None

    @property
    def is_being_written(self) -> bool:
        return self._unfinished is not None

    def of(self, layer: int) -> StoredExperts:
        return self._layers[f"{layer}.experts"]

    def open(self, identity: object) -> bool:
        """Whether it holds the experts already. `identity` is all that their bytes depend on."""
        folder = experts_folder()
        self._path = path = folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.experts"
        with self._writing():
            if path.exists() and path.stat().st_size == self._end + self._checksums.nbytes:
                self._descriptor[0] = os.open(path, os.O_RDONLY)
                os.preadv(self._descriptor[0], [self._checksums], self._end)
                return True
            folder.mkdir(parents=True, exist_ok=True)
            for other in folder.iterdir():  # a process that has one open goes on reading it
                other.unlink(missing_ok=True)
            self._descriptor[0], name = tempfile.mkstemp(".partial", dir=folder)
            self._unfinished = Path(name)
        return False

    def zero(self, array: Array, backend: Any) -> None:
        array[...] = 0

    def store(self, layer: int, cache: ExpertCache, backend: Any) -> None:
        stored = self.of(layer)
        backend.sum_experts(cache, stored)
        with self._writing(), open(self._descriptor[0], "wb", closefd=False) as file:
            file.seek(stored.offset)
            file.writelines(slot[: stored.expert_bytes] for slot in cache.slots[: len(stored.checksums)])

    def finish(self) -> None:
        if self._unfinished and self._path:
            with self._writing(), open(self._descriptor[0], "wb", closefd=False) as file:
                file.seek(self._end)
                file.write(self._checksums)
            with suppress(FileNotFoundError):  # another start has removed it
                self._unfinished.replace(self._path)
            self._unfinished = None

    def failed(self) -> None:
        """Before it is opened every read fails, in steps that only measure memory."""
        if self._path:
            with suppress(OSError):
                if os.path.samestat(self._path.stat(), os.fstat(self._descriptor[0])):  # not another start's
                    self._path.unlink()
            raise StepFailure(
                f"The experts in {self._path} can no longer be read as they were written.",
                "Start again, which writes them afresh. If this goes on, check the disk.",
            )

    def close(self) -> None:
        if self._descriptor[0] >= 0:
            os.close(self._descriptor[0])
            self._descriptor[0] = -1
        if self._unfinished:
            self._unfinished.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskFull(
                f"The experts could not be kept in {experts_folder()} ({error.strerror}).",
                "Free some space there, or set SNUGLLM_HOME to a folder on another disk.",
            ) from None


ExpertHome = PinnedExperts | ExpertFile
