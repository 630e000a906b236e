"""The tools of a Responses request, and the changes that its items make to them."""

# ruff: noqa: RUF012  (pydantic copies a default)

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import Field

from ...errors import BadRequest, brief
from ...text.chat.request import Tool
from ..bodies import Fields, Items
from ..fields import Function, Object, warn_once

# A custom tool takes free text. The model sees it as a function with this one argument.
CUSTOM_ARGUMENT = "input"
SEARCH = "tool_search"  # a type of tool, and the name of the function that stands for it


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Named(Fields):
    name: str
    namespace: str = ""

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


class Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class InnerTool(Function):
    type: str
    name: str = ""
    format: Grammar = Field(default_factory=Grammar)
    defer_loading: bool = False
    execution: str = "server"  # of a tool search

    def tool_named(self, name: str) -> Tool:
        if self.type != "custom":
            return replace(self.tool(), name=name)
        text: Object = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return Tool(name, self.description, parameters)


class OuterTool(InnerTool):
    tools: Items[InnerTool] = []  # of a namespace


class Reference(Named):
    type: str
    name: str = ""


class Entry(Fields):
    definition: OuterTool | None = None
    reference: Reference | None = None


class ToolUpdate(Fields):
    add: Items[Entry] = []
    remove: Items[Reference] = []
    replace: Items[Entry] | None = None


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    name: str
    namespace: str
    type: str


def flattened(given: Sequence[OuterTool]) -> Iterator[tuple[Tool, Offered, bool]]:
    """The tools that the client runs, and whether each is deferred."""
    for outer in given:
        namespace = outer.name if outer.type == "namespace" else ""
        for each in outer.tools if outer.type == "namespace" else [outer]:
            if each.type in ("function", "custom") or (each.type, each.execution) == (SEARCH, "client"):
                tool = each.tool_named(SEARCH if each.type == SEARCH else flat_name(namespace, each.name))
                yield (
                    tool,
                    Offered(each.name, namespace, each.type),
                    each.defer_loading or outer.defer_loading,
                )
            else:  # not a refusal: Codex offers web_search with every request
                warn_once(f"Tools of type {brief(each.type)} run only at OpenAI, so they are left out.")


class Toolset:
    """Every tool that has been defined, and which of them are on offer."""

    def __init__(self, declared: Sequence[OuterTool]) -> None:
        self.known: dict[str, Offered] = {}
        self._tools: dict[str, Tool] = {}
        self._namespaces: dict[str, set[str]] = {}
        self._offered: set[str] = set()
        # OpenAI's own search cannot run here, so the model is shown all that it could have found.
        shows_all = any((each.type, each.execution) == (SEARCH, "server") for each in declared)
        for tool, offered, deferred in flattened(declared):
            if tool.name in self.known:
                found = f"Two tools are named {brief(tool.name)}."
                raise BadRequest(found, "Give each tool a name of its own.", "tools")
            self._keep(tool, offered)
            if shows_all or not deferred:
                self.load(tool.name)

    def tools(self) -> list[Tool]:
        return [tool for name, tool in self._tools.items() if name in self._offered]

    def load(self, name: str) -> None:
        self._offered.add(name)

    def define(self, given: Sequence[OuterTool]) -> None:
        """Offers these tools. Two searches may well find the same one, and then the later holds."""
        for tool, offered, _ in flattened(given):
            self._keep(tool, offered)
            self.load(tool.name)

    def update(self, update: ToolUpdate) -> None:
        if update.replace is not None:
            self._offered.clear()
        for reference in update.remove:
            self._offered -= self._named(reference)
        for entry in (*(update.replace or ()), *update.add):
            if entry.definition:
                self.define([entry.definition])
            elif entry.reference:
                self._offered |= self._named(entry.reference)

    def _keep(self, tool: Tool, offered: Offered) -> None:
        self._tools[tool.name], self.known[tool.name] = tool, offered
        self._namespaces.setdefault(offered.namespace, set()).add(tool.name)

    def _named(self, reference: Reference) -> set[str]:
        if reference.type == "namespace":
            return self._namespaces.get(reference.name, set())
        return {reference.flat_name if reference.type in ("function", "custom") else reference.type}
