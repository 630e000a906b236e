"""Lets a server check costly grammars after it has prepared a request, while it prepares the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .compiler import Grammar

_deferred: "ContextVar[list[Grammar]]" = ContextVar("deferred")


@contextmanager
def deferring_checks(unchecked: "list[Grammar]") -> Iterator[None]:
    """The caller must check what the list gains, before it runs the requests that were made meanwhile."""
    token = _deferred.set(unchecked)
    try:
        yield
    finally:
        _deferred.reset(token)


def check_or_defer(grammar: "Grammar") -> "Grammar":
    """Returns the one to use: the prompts of one request have equal grammars, which are checked once."""
    unchecked = _deferred.get(None)
    if unchecked is None or not grammar.may_be_costly:
        grammar.check()
    elif grammar in unchecked:
        return unchecked[unchecked.index(grammar)]
    else:
        unchecked.append(grammar)
    return grammar
