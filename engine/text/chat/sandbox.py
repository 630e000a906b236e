"""Jinja's sandbox, with a deadline on a chat template's loops and function calls."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5.0  # of the rendering thread's CPU time, so that a busy machine causes no refusal
_METER = "the meter"  # the space keeps any template from naming it

T = TypeVar("T")


class TemplateTimeout(Exception):
    """A template has run past its deadline."""


class _Meter:
    def __init__(self) -> None:
        self._deadline, self._ticks = time.thread_time() + MAX_SECONDS, 0

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 32 == 0 and time.thread_time() > self._deadline:
            raise TemplateTimeout(f"it ran for more than {MAX_SECONDS:g} seconds")


@jinja2.pass_context
def _metered(context: Context, items: Iterable[T]) -> Iterator[T]:
    meter = context[_METER]
    for item in items:
        meter.tick()
        yield item


class Sandbox(ImmutableSandboxedEnvironment):
    def load(self, source: str) -> jinja2.Template:
        self.filters[_METER] = _metered
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, _METER, [], [], None, None, lineno=loop.lineno)
            loop.iter.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        context[_METER].tick()
        return super().call(context, function, *arguments, **named)


def render(template: jinja2.Template, values: Mapping[str, Any]) -> str:
    return template.render({**values, _METER: _Meter()})
