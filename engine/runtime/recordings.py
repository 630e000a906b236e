"""Recorded steps, kept for the next step of the same shape."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Recorded = TypeVar("_Recorded")
_MOST_SHAPES = 96


class Recordings(Generic[_Recorded]):
    def __init__(self, most_shapes: int = _MOST_SHAPES) -> None:
        self._most_shapes = most_shapes
        self._by_shape: OrderedDict[Hashable, _Recorded] = OrderedDict()

    def get(self, shape: Hashable, record: Callable[[], _Recorded]) -> _Recorded:
        if shape not in self._by_shape:
            self._by_shape[shape] = record()
            if len(self._by_shape) > self._most_shapes:
                self._by_shape.popitem(last=False)
        self._by_shape.move_to_end(shape)
        return self._by_shape[shape]
