"""The one part of a plan that is not a list of buffers: the process itself.

Its size at rest is estimated until a start-up on this machine has measured it. To that come allowances
for what no start-up can see.
"""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from ...kernels.layouts import LAYOUTS
from ..families.spec import ModelSpec
from ..home import cache_folder, recall, remember
from ..units import GIB, MIB
from .plan import Capacity
from .torch_build import torch_build

# Python with numpy, LLVM and the server imported.
_LIBRARIES_BYTES = 150 * MIB
_TOKENIZER_BYTES_PER_ENTRY = 900
# Starts differ, mostly by whether kernels have to be compiled.
DRIFT_BYTES = 64 * MIB
# Requests in flight, and recorded steps.
_REQUESTS_BYTES = 96 * MIB
_TOKENISING_BYTES_PER_BYTE = 96
_BOOKKEEPING_BYTES_PER_PAGE = 400


@dataclass(frozen=True)
class RuntimeShare:
    resting_bytes: int
    measured: bool


def most_prompt_bytes(context_tokens: int) -> int:
    """Prose has four or five bytes a token, in any script that the tokenizer knows."""
    return 16 * context_tokens + (64 << 10)


def allowance_bytes(capacity: Capacity) -> int:
    """What serving requests may add to the process at rest."""
    return (
        _REQUESTS_BYTES
        + most_prompt_bytes(capacity.context_tokens) * _TOKENISING_BYTES_PER_BYTE
        + capacity.pages * _BOOKKEEPING_BYTES_PER_PAGE
    )


def _note(spec: ModelSpec, backend: str, purpose: str) -> Path:
    torch = LAYOUTS[backend].needs_torch and torch_build()
    identity = (sys.prefix, sys.version, torch, spec.architecture, spec.vocabulary, backend, purpose)
    return cache_folder() / "runtime" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"


def expected_share(spec: ModelSpec, backend: str, purpose: str) -> RuntimeShare:
    measured = recall(_note(spec, backend, purpose)).get("resting_bytes")
    if isinstance(measured, int) and MIB < measured < 8 * GIB:
        return RuntimeShare(measured, measured=True)
    estimate = _LIBRARIES_BYTES + spec.vocabulary * _TOKENIZER_BYTES_PER_ENTRY
    if LAYOUTS[backend].needs_torch:
        estimate += torch_build().resident_bytes
    return RuntimeShare(estimate, measured=False)


def remember_share(spec: ModelSpec, backend: str, purpose: str, resting_bytes: int) -> None:
    remember(_note(spec, backend, purpose), {"resting_bytes": resting_bytes})
