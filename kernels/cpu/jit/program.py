"""Launches of kernels, encoded as the words that the thread pool runs."""

import struct
from array import array
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...layouts import DTYPE_BYTES
from .compiler import Bundle, Compiler, Kind, Variant
from .thread_pool import HEADER_WORDS

Array = NDArray[Any]
Kernel = Callable[..., None]

# numpy has no bfloat16 or fp8. It only ever slices these arrays, so any spare type of that size will do.
TYPES = {name: np.dtype({"bfloat16": "uint16", "fp8": "int8"}.get(name, name)) for name in DTYPE_BYTES}
TYPE_NAMES = {kind: name for name, kind in TYPES.items()}


class Together:
    """Arguments that reach the kernel as one, `shape(*members, **constants)`."""

    def __init__(self, shape: Callable[..., object], *members: "Argument", **constants: Hashable) -> None:
        self.shape, self.members, self.constants = shape, members, constants


Argument = Array | Together | int | float | None


class Program:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self.words = array("q")
        # The words hold bare addresses, so the program keeps what they point into alive.
        self._arrays: dict[int, Array] = {}

    def launch(self, kernel: Kernel, items: int, *arguments: Argument, **constants: Hashable) -> None:
        words: list[int] = []
        kinds = tuple(self._encode(argument, words) for argument in arguments)
        address = self._compiler.address(Variant(kernel, kinds, tuple(constants.items())))
        self.words.extend((HEADER_WORDS + len(words), address, items, *words))

    def _encode(self, argument: Argument, words: list[int]) -> Kind:
        if isinstance(argument, Together):
            kinds = tuple(self._encode(member, words) for member in argument.members)
            return Bundle(argument.shape, kinds, tuple(argument.constants.items()))
        if argument is None:
            kind, word = "none", 0
        elif isinstance(argument, int):
            kind, word = "int", argument
        elif isinstance(argument, float):
            kind, word = "float", struct.unpack("i", struct.pack("f", argument))[0]
        elif argument.flags.c_contiguous:
            self._arrays[id(argument)] = argument
            kind, word = TYPE_NAMES[argument.dtype], argument.ctypes.data
        else:
            raise ValueError("The CPU kernels take contiguous arrays.")
        words.append(word)
        return kind
