"""Kernels to machine code, through a per-user cache of object files."""

import contextlib
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from .isa import Isa
from .tracer import Tracer
from .values import Value

_LLVM = threading.Lock()
# Code is never unloaded: a worker thread may still be on its way out of it.
_LOADED: dict[tuple[Isa, "Variant"], tuple[int, Any]] = {}


@dataclass(frozen=True)
class Bundle:
    """The kind of an argument that the kernel receives as `shape(*members, **constants)`."""

    shape: Callable[..., object]
    kinds: "tuple[Kind, ...]"
    constants: tuple[tuple[str, Hashable], ...] = ()


Kind = str | Bundle  # "int", "float", "none", or the element type of a pointer


@dataclass(frozen=True)
class Variant:
    """A kernel for one set of argument types and compile-time constants.

    The kernel is `function(k, item, *arguments, **constants)`, and does the work numbered `item`.
    Natively it takes the address of its arguments, a 64-bit word each, and the item.
    """

    function: Callable[..., None]
    kinds: tuple[Kind, ...]
    constants: tuple[tuple[str, Hashable], ...] = ()

    @property
    def name(self) -> str:
        return f"snugllm_{self.function.__name__}"

    def trace(self, isa: Isa) -> str:
        k = Tracer(self.name, isa)
        address, item = k.parameters
        words = (k.pointer(address, "int64")[index] for index in itertools.count())
        arguments = [_argument(k, words, kind) for kind in self.kinds]
        self.function(k, item, *arguments, **dict(self.constants))
        return k.finish()


def _argument(k: Tracer, words: Iterator[Value], kind: Kind) -> object:
    if isinstance(kind, Bundle):
        return kind.shape(*(_argument(k, words, member) for member in kind.kinds), **dict(kind.constants))
    word = next(words)
    if kind == "none":
        return None
    if kind == "float":
        return k.narrow(word).from_bits()
    return word if kind == "int" else k.pointer(word, kind)


def target_machine(isa: Isa) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(isa.triple).create_target_machine(isa.cpu, isa.features, jit=True)


def optimised(variant: Variant, isa: Isa, machine: Any) -> Any:
    module = llvm.parse_assembly(variant.trace(isa))
    module.data_layout = str(machine.target_data)
    module.verify()
    # The kernels state their own vectors and unrolling.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


@cache
def _source_digest() -> bytes:
    here = Path(__file__).parents[1]
    sources = [*sorted(here.rglob("*.py")), here.parent / "interface.py", here.parent / "layouts.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


@dataclass(frozen=True)
class Compiler:
    isa: Isa
    cache_folder: Path
    on_compile: Callable[[str], None]

    def address(self, variant: Variant) -> int:
        key = (self.isa, variant)
        if key not in _LOADED:
            with _LLVM:
                _LOADED.setdefault(key, self._load(variant))
        return _LOADED[key][0]

    def _load(self, variant: Variant) -> tuple[int, Any]:
        identity = repr((llvmlite.__version__, self.isa, variant.name, variant.kinds, variant.constants))
        digest = hashlib.sha256(_source_digest() + identity.encode()).hexdigest()
        path = self.cache_folder / f"{variant.function.__name__}-{digest[:24]}.o"
        machine = target_machine(self.isa)
        code = _read_intact(path)
        if code is None:
            self.on_compile(variant.function.__name__)
            code = machine.emit_object(optimised(variant, self.isa, machine))
            _write_atomically(path, code)
        linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        linker.finalize_object()
        return linker.get_function_address(variant.name), linker


def _read_intact(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:32], stored[32:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write_atomically(path: Path, code: bytes) -> None:
    # A read-only or full disk costs only a compile at the next start.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        partial.replace(path)
