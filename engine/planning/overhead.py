"""Runtime overhead, the one figure in a plan that is no buffer: the process, or on a GPU its CUDA context.

Its size at rest is estimated until a start-up on this machine has measured it. To that come allowances
for what no start-up can see.
"""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ...kernels.layouts import Layout
from ..checkpoint.formats.mistral import MISTRAL
from ..hardware.device import Device
from ..hardware.torch_build import torch_build
from ..home import note_path, recall, remember
from ..models.model import Model
from ..units import GIB, MIB
from .options import PlanOptions
from .plan import Capacity

# Python with numpy, LLVM and the server imported.
_LIBRARIES_BYTES = 150 * MIB
_TOKENIZER_BYTES_PER_ENTRY = 900
_MISTRAL_COMMON_BYTES = 40 * MIB
_TRANSFORMERS_BYTES = 200 * MIB
# Requests in flight, and recorded steps.
_REQUESTS_BYTES = {"chat": 96 * MIB, "serve": 128 * MIB}
_GRAMMAR_BYTES_PER_ENTRY = 600  # llguidance's view of the vocabulary, made for the first schema
GRAMMARS_BYTES = 64 * MIB  # compiled grammars and their matchers; a reply waits until there is room
_TOKENISING_BYTES_PER_BYTE = 96
_BOOKKEEPING_BYTES_PER_PAGE = 400
_NGRAM_BYTES_PER_TOKEN = 8
PICTURES_BYTES = 384 * MIB  # to parse a body of pictures, decode the largest, and keep the latest scaled
AUDIO_DECODER_BYTES = 128 * MIB  # a child process's limit. One checks a file while another feeds the model
_UPLOAD_COPIES_BYTES = 96 * MIB  # the holes that audio uploads leave in the heap, and parsing one

# The context, cuBLAS with its workspace, and the allocator's rounding. A context reserves stacks for every
# thread that the GPU can hold, so it grows with the GPU.
_CONTEXT_BYTES = (320 * MIB, 800 * MIB)
_GRAPH_BYTES_PER_LAYER = 256 << 10
# The engine's thread gets its own cuBLAS workspace, and cuBLAS loads more code as it meets new sizes.
_LATE_CUBLAS_BYTES = 128 * MIB
# What the host's side of CUDA, cuBLAS and Triton adds to torch. It counts wherever RAM is planned.
_CUDA_LIBRARIES_BYTES = GIB


@dataclass(frozen=True)
class Overhead:
    resting_bytes: int
    measured: bool


def most_prompt_bytes(context_tokens: int) -> int:
    """Prose has four or five bytes a token, in any script that the tokenizer knows."""
    return 16 * context_tokens + (64 << 10)


def ngram_index_bytes(capacity: Capacity) -> int:
    """Only the sequences of a step that has rows to spare are indexed."""
    indexed = min(capacity.sequences, max(0, capacity.speculating_rows - 1))
    return indexed * (capacity.context_tokens + 1) * _NGRAM_BYTES_PER_TOKEN


def gpu_versions(device: Device) -> tuple[object, ...]:
    """What decides how a GPU behaves. Triton's version would be slow to look up; its file's date will do."""
    triton = find_spec("triton")
    installed = triton and triton.origin and Path(triton.origin).stat().st_mtime_ns
    return device.name, device.driver, torch_build(), installed


@dataclass(frozen=True)
class OverheadEstimator:
    """One kind of start, on one device."""

    model: Model
    options: PlanOptions
    device: Device
    backend: str
    layout: Layout
    purpose: str

    @property
    def drift_bytes(self) -> int:
        """Starts differ; on the CPU, mostly by whether kernels have to be compiled."""
        return (64 if self.device.in_ram else 32) * MIB

    def allowance_bytes(self, capacity: Capacity) -> int:
        """What serving requests may add to the runtime at rest."""
        in_ram = (
            _REQUESTS_BYTES[self.purpose]
            + (GRAMMARS_BYTES + self.model.spec.vocab_size * _GRAMMAR_BYTES_PER_ENTRY)
            * (self.purpose == "serve" and self.model.task == "generate")
            + most_prompt_bytes(capacity.context_tokens) * _TOKENISING_BYTES_PER_BYTE
            + (capacity.pages + capacity.window_pages) * _BOOKKEEPING_BYTES_PER_PAGE
            + ngram_index_bytes(capacity)
            + PICTURES_BYTES * bool(capacity.pictures)
            + (2 * AUDIO_DECODER_BYTES + _UPLOAD_COPIES_BYTES) * (self.model.task == "transcribe")
        )
        return in_ram * self.device.in_ram + _LATE_CUBLAS_BYTES * (self.device.kind != "cpu")

    def estimated_graph_bytes(self, graphs: int) -> int:
        return graphs * (2 * MIB + len(self.model.spec.layers) * _GRAPH_BYTES_PER_LAYER)

    def expected(self) -> Overhead:
        measured = None if self.device.absent else recall(self._note()).get("resting_bytes")
        if isinstance(measured, int) and self._plausible(measured):
            return Overhead(measured, measured=True)
        return self.estimated()

    def estimated(self) -> Overhead:
        tokenizer_bytes = self.model.spec.vocab_size * _TOKENIZER_BYTES_PER_ENTRY
        return Overhead(self.idle_process_bytes() + tokenizer_bytes * self.device.in_ram, measured=False)

    def process_bytes(self, *, beside_gpus: bool) -> int:
        """What several models in one process need only once."""
        in_ram = _REQUESTS_BYTES[self.purpose] + _CUDA_LIBRARIES_BYTES * beside_gpus
        return self.idle_process_bytes() + self.drift_bytes + in_ram * self.device.in_ram

    def idle_process_bytes(self) -> int:
        """The libraries, or the CUDA context."""
        estimate = 0
        if self.device.in_ram:
            estimate += _LIBRARIES_BYTES
            estimate += _MISTRAL_COMMON_BYTES * (self.model.checkpoint.selection.tokenizer is MISTRAL)
            estimate += _TRANSFORMERS_BYTES * bool(self.model.fallback)
            estimate += torch_build().resident_bytes if self.layout.needs_torch else 0
        if self.device.kind != "cpu":
            least, most = _CONTEXT_BYTES
            estimate += min(most, least + self.device.total_bytes // 64)
            estimate += _CUDA_LIBRARIES_BYTES * self.device.unified
        return estimate

    def beside_gpus(self, more_bytes: int) -> Overhead:
        """That of the host, in a process that drives GPUs."""
        return Overhead(self.estimated().resting_bytes + _CUDA_LIBRARIES_BYTES + more_bytes, measured=False)

    def remember(self, resting_bytes: int) -> None:
        if self._plausible(resting_bytes):
            remember(self._note(), {"resting_bytes": resting_bytes})

    def _plausible(self, resting_bytes: int) -> bool:
        """On a GPU the figure is a difference of two readings, so it takes in what other programs did."""
        return MIB < resting_bytes < (8 * GIB if self.device.in_ram else 2 * _CONTEXT_BYTES[1])

    def _note(self) -> Path:
        spec, options = self.model.spec, self.options
        identity: tuple[object, ...] = (
            sys.prefix,
            sys.version,
            self.backend,
            self.purpose,
            spec.architecture,
            self.model.checkpoint.selection.tokenizer.name,
            bool(self.model.fallback),
        )
        if self.device.kind == "cpu":
            return note_path("runtime", *identity, self.layout.needs_torch and torch_build(), spec.vocab_size)
        graphs: tuple[object, ...] = (
            options.cuda_graphs,
            options.max_num_seqs,
            options.draft_tokens,
            len(spec.layers),
        )
        graphs += (bool(self.model.draft), bool(self.model.mtp_weights))
        return note_path("runtime", *identity, gpu_versions(self.device), spec.hidden_size, graphs)
