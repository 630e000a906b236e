"""Lets a server check costly grammars after it has prepared a request, while it prepares the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compiler import Grammar

_deferred: "ContextVar[list[Grammar]]" = ContextVar("deferred")


@contextmanager
def deferring_checks(grammars: "list[Grammar]") -> Iterator[None]:
    """The list gains the grammars made meanwhile. The caller must check the unchecked before they run."""
    token = _deferred.set(grammars)
    try:
        yield
    finally:
        _deferred.reset(token)


def check_or_defer(grammar: "Grammar") -> "Grammar":
    """Returns the one to use: the prompts of one request have equal grammars, and share one."""
    grammars = _deferred.get(None)
    if grammars and grammar in grammars:
        return grammars[grammars.index(grammar)]
    if grammars is None or not grammar.may_be_costly:
        grammar.check()
    if grammars is not None:
        grammars.append(grammar)
    return grammar
