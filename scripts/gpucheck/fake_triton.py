"""Triton's launches on the stand-in: interpreted with every address checked, or noted for compiling."""

import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver, interpreter
from triton.runtime.jit import KernelInterface

from .fake_cuda import FakeCuda
from .hasten import remember_types
from .inline_ptx import run_inline
from .races import refusing_races


@dataclass(eq=False)
class Build:
    """A variant that Triton has asked for, by its own rules. Calling `make` compiles it."""

    name: str
    make: Callable[[], Any]


# With the constants of the launch that first asked for each.
builds: dict[Build, dict[str, int]] = {}
_allowed: list[tuple[int, int]] = []
_prepared: set[str] = set()


def launches(cuda: FakeCuda) -> ExitStack:
    stack, machine = ExitStack(), cuda.machine

    def launcher(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **constants: int) -> None:
            tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
            if not all(
                (cuda.on_gpu(tensor) or cuda.is_registered(tensor)) and _is_dense(tensor)
                for tensor in tensors
            ):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if min(grid) < 1 or max(grid[1:], default=1) > 65_535:
                raise RuntimeError("Triton Error [CUDA]: invalid argument")
            if machine.fault == f"abort {kernel.__name__}":
                os.abort()
            if machine.triton == "compile":
                builds.setdefault(kernel.run(*arguments, grid=grid, warmup=True, **constants), constants)
            elif machine.fault != f"skip {kernel.__name__}":
                cuda.stream.put(kernel.__name__, lambda: interpret(arguments, constants))

        def interpret(arguments: tuple[Any, ...], constants: dict[str, int]) -> None:
            named = dict(zip(kernel.arg_names, arguments, strict=False))
            with refusing_races(kernel.__name__, named) if machine.finds_races else nullcontext():
                _interpret(kernel, grid, arguments, constants)

        return launch

    if machine.triton == "real":  # so that it gets as far as building its launcher
        stack.enter_context(patch.object(CudaDriver, "is_active", return_value=True))
    else:
        stack.enter_context(patch.object(KernelInterface, "__getitem__", launcher))
    if machine.triton == "compile":
        build = triton.compiler.compile

        def put_off(source: Any, **options: Any) -> Build:
            return Build(source.name, lambda: build(source, **options))

        stack.enter_context(patch.object(triton.compiler, "compile", put_off))
        major, minor = machine.gpus[0].capability
        target = GPUTarget("cuda", 10 * major + minor, 32)
        driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
            )
        )
    if machine.triton == "interpret":
        _mend_interpreter(stack)
        _hasten_interpreter(stack)
        remember_types(stack)
    return stack


def _is_dense(tensor: torch.Tensor) -> bool:
    """Only a stack in an expert cache may have gaps, between its matrices."""
    return tensor.is_contiguous() or (tensor.dim() == 3 and tensor[0].is_contiguous())


def _spanned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor
    return tensor.as_strided(((len(tensor) - 1) * tensor.stride(0) + tensor[0].numel(),), (1,))


def _interpret(kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: Any) -> None:
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    _allowed[:] = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in map(_spanned, tensors)]
    _prepared.clear()
    with np.errstate(all="ignore"):
        kernel.run(*arguments, grid=grid, warmup=False, **constants)


def _check_bounds(pointers: Any, mask: Any) -> None:
    kept, shape = mask.data.astype(bool, copy=False), pointers.data.shape
    used = pointers.data[kept if kept.shape == shape else np.broadcast_to(kept, shape)]
    if used.size:
        first, last = int(used.min()), int(used.max())
        if not any(start <= first and last < end for start, end in _allowed):
            raise RuntimeError("an illegal memory access was encountered")


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar.name != "bf16":
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _mend_interpreter(stack: ExitStack) -> None:
    """As it comes, it computes on bfloat16's bits as integers, and cuts rather than rounds to that type."""
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    dot, cast, binary = builder.create_dot, builder.cast_impl, builder.binary_op

    def converted(source: Any, kind: Any) -> Any:
        if kind.scalar.name != "bf16":
            return cast(_widened(source), kind)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def combined(left: Any, right: Any, operation: Any) -> Any:
        result = binary(_widened(left), _widened(right), operation)
        if result.data.dtype == bool:  # 3.9 gives a comparison its operands' type, which a broadcast adopts
            return interpreter.TensorHandle(result.data, tl.int1)
        return converted(result, tl.bfloat16) if left.dtype.scalar.name == "bf16" else result

    for name, function in {
        "create_masked_load": lambda at, mask, *rest: _check_bounds(at, mask) or load(at, mask, *rest),
        "create_masked_store": lambda at, x, mask, *rest: (
            _check_bounds(at, mask) or store(at, x, mask, *rest)
        ),
        "create_dot": lambda left, right, *rest: dot(_widened(left), _widened(right), *rest),
        "create_inline_asm": run_inline,
        "cast_impl": converted,
        "binary_op": combined,
        "get_bf16": lambda value: converted(builder.get_fp32(value), tl.bfloat16),
    }.items():
        stack.enter_context(patch.object(builder, name, function, create=name == "get_bf16"))


def _hasten_interpreter(stack: ExitStack) -> None:
    """It prepares the language again at every call, and works out overflow checks that it never applies."""
    prepare, builder = interpreter._patch_lang, interpreter.interpreter_builder

    def prepare_once(function: Any) -> Any:
        if function.__module__ in _prepared:
            return None
        _prepared.add(function.__module__)
        scope = prepare(function)
        # Triton 3.6 reads a loop's bounds in a way that numpy 2.5 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scope

    stack.enter_context(patch.object(interpreter, "_patch_lang", prepare_once))
    stack.enter_context(patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)))
