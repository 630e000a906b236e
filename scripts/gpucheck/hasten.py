"""Most of the interpreter's time goes on describing the same few types again. This remembers them.

Every answer is still Triton's own: the first of each kind is worked out by its code.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter


def _remembered(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    answers: dict[Hashable, Any] = {}

    def recall(*arguments: Any) -> Any:
        if (name := key(*arguments)) not in answers:
            answers[name] = function(*arguments)
        return answers[name]

    return recall


def remember_types(stack: ExitStack) -> None:
    """A type's name says all there is to it, its shape included."""
    block, semantic = tl.block_type, type(interpreter.interpreter_semantic)
    make_block, make_tensor, broadcast = block.__init__, tl.tensor.__init__, semantic.broadcast_impl_value
    blocks: dict[Hashable, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def new_block(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = tuple([getattr(size, "value", size) for size in getattr(shape, "values", shape)])
        if (element_ty.name, sizes) not in blocks:
            make_block(self, element_ty, shape)
            blocks[element_ty.name, sizes] = vars(self) | {"sizes": sizes}
        self.__dict__.update(blocks[element_ty.name, sizes])

    def new_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__.update(tensors[type.name], handle=handle)

    def broadcast_unless_alike(self: Any, left: Any, right: Any) -> Any:
        if getattr(left.type, "sizes", ()) == getattr(right.type, "sizes", ()):
            return left, right
        return broadcast(self, left, right)

    for owner, name, function in (
        (block, "__init__", new_block),
        (tl.tensor, "__init__", new_tensor),
        (semantic, "broadcast_impl_value", broadcast_unless_alike),
        (block, "to_ir", _remembered(block.to_ir, lambda self, _: self.name)),
        (block, "with_element_ty", _remembered(block.with_element_ty, lambda a, b: (a.sizes, b.name))),
        (interpreter, "_get_np_dtype", _remembered(interpreter._get_np_dtype, lambda kind: kind.name)),
    ):
        stack.enter_context(patch.object(owner, name, function))
