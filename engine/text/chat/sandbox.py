"""Jinja's sandbox, which also bounds the time and the memory that a template may take."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5.0  # of the rendering thread's own time, so a busy machine refuses nothing
MAX_CHARACTERS = 1 << 25
_METER = "the meter"  # no template can name it

T = TypeVar("T")


class Runaway(Exception):
    """The argument says which bound was passed."""


class _Meter:
    def __init__(self) -> None:
        self._deadline, self._ticks = time.thread_time() + MAX_SECONDS, 0

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 32 == 0 and time.thread_time() > self._deadline:
            raise Runaway(f"it ran for more than {MAX_SECONDS:g} seconds")


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise Runaway(f"it made a value of more than {MAX_CHARACTERS:,} characters")


def _bounded(value: T) -> T:
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@jinja2.pass_context
def _metered(context: Context, items: Iterable[T]) -> Iterator[T]:
    meter = context[_METER]
    for item in items:
        meter.tick()
        yield item


def _concat(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        _check_size(size := size + len(piece))
        kept.append(piece)
    return "".join(kept)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))
    concat = staticmethod(_concat)

    def load(self, source: str) -> jinja2.Template:
        self.filters |= {"the meter": _metered, "the bound": _bounded}
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = self._through("the meter", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = self._through("the bound", assignment.node)
        return self.from_string(tree)

    def _through(self, name: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=self)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        context[_METER].tick()
        return _bounded(super().call(context, function, *map(_bounded, arguments), **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 4096:
                raise Runaway("it made a number of more than 4,096 bits")
        for items, count in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(count, int):
                _check_size(len(items) * count)
        return super().call_binop(context, operator, left, right)


def render(template: jinja2.Template, values: Mapping[str, Any]) -> str:
    return template.render({**values, _METER: _Meter()})
