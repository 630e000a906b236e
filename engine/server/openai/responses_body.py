"""A request to OpenAI's Responses API, as a `Chat`."""

# ruff: noqa: RUF012  (pydantic copies a default)

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...errors import BadRequest, brief
from ...text.chat.conversation import MAX_TOOLS
from ...text.chat.messages import UNSEEN
from ...text.chat.request import Chat, Tool
from ..bodies import Fields, Items
from ..fields import (
    BY_TYPE,
    CHATS_OWN,
    Function,
    Object,
    PlainFormat,
    Reasoning,
    Sampled,
    SchemaFormat,
    ToolMode,
    call_message,
    named_tool,
    shorthand,
    thinking_values,
    typed_by_default,
)

# A custom tool takes free text. The model sees it as a function with this one argument.
CUSTOM_ARGUMENT = "input"
_AS_PARTS = shorthand(lambda text: [{"type": "input_text", "text": text}])


class Text(Fields):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""


class OutputPiece(Fields):
    text: str = UNSEEN


class Grammar(Fields):
    syntax: str = ""
    definition: str = ""


class InnerTool(Function):
    type: str
    name: str = ""
    format: Grammar = Field(default_factory=Grammar)

    def tool_named(self, name: str) -> Tool:
        if self.type == "function":
            return replace(self.tool(), name=name)
        text: Object = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return Tool(name, self.description, parameters)


class OuterTool(InnerTool):
    tools: Items[InnerTool] = []  # of a namespace


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it."""

    name: str
    namespace: str
    custom: bool


class Named(Fields):
    name: str
    namespace: str = ""


class Message(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[Items[Text], _AS_PARTS] = []


class Thought(Fields):
    type: Literal["reasoning"]
    content: Items[OutputPiece] = []
    summary: Items[OutputPiece] = []


class Call(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: str = ""
    input: str = ""

    def entry(self) -> Object:
        custom = json.dumps({CUSTOM_ARGUMENT: self.input}, ensure_ascii=False)
        arguments = self.arguments if self.type == "function_call" else custom
        return call_message(self.call_id, _flat_name(self.namespace, self.name), arguments)


class Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Items[OutputPiece], _AS_PARTS] = []


class MoreTools(Fields):
    type: Literal["additional_tools"]
    tools: Items[OuterTool]


class Search(Fields):
    """From a session begun elsewhere. It holds no results."""

    type: Literal["web_search_call"]


class Mode(Fields):
    type: ToolMode


class Chosen(Named):
    type: Literal["function", "custom"]


class Subset(Fields):
    type: Literal["allowed_tools"]
    mode: ToolMode = "auto"
    tools: Items[Chosen]


class TextConfig(Fields):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] | None = None


def _not_stored(item: object) -> object:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        fix = "Send the item itself, as clients do when store is false."
        raise BadRequest("This server stores nothing, so it does not support item_reference.", fix, "input")
    return item


Item = Annotated[
    Message | Thought | Call | Output | MoreTools | Search,
    BY_TYPE,
    typed_by_default("message"),
    BeforeValidator(_not_stored),
]
ToolChoice = Annotated[Mode | Chosen | Subset, BY_TYPE, shorthand(lambda mode: {"type": mode})]


class ResponseBody(Sampled):
    unsupported: ClassVar = {
        **CHATS_OWN,
        **dict.fromkeys(("prompt", "moderation", "max_tokens"), ()),
        "context_management": ([],),
        "background": (False,),
        "top_logprobs": (0,),
    }

    input: Annotated[Items[Item], shorthand(lambda text: [{"role": "user", "content": text}])]
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[OuterTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    include: Items[str] = []
    metadata: Object = {}
    chat_template_kwargs: Object = {}
    previous_response_id: Any = None
    conversation: Any = None

    def chat(self) -> Chat:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                found = f"This server stores nothing, so it does not support {name}."
                raise BadRequest(found, "Send the whole conversation as input.", name)
        if "message.output_text.logprobs" in self.include:
            raise BadRequest("This route has no logprobs.", "Use /v1/chat/completions.", "include")
        tools = [tool for tool, _ in self.offered()]
        choice: ToolMode | Tool = "auto"
        match self.tool_choice:
            case Mode(type=mode):
                choice = mode
            case Chosen(namespace=namespace, name=name):
                choice = named_tool(tools, _flat_name(namespace, name))
            case Subset(mode=choice, tools=subset):
                tools = [named_tool(tools, _flat_name(each.namespace, each.name)) for each in subset]
        schema = self.text.format.to_match() if self.text.format else None
        values = thinking_values(self.reasoning.effort, self.chat_template_kwargs)
        return Chat(self._messages(), tools, choice, self.parallel_tool_calls, schema, values)

    def offered(self) -> Iterator[tuple[Tool, Offered]]:
        added = (tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools)
        for outer in (*self.tools, *added):
            namespace = outer.name if outer.type == "namespace" else ""
            for each in outer.tools if outer.type == "namespace" else [outer]:
                if each.type in ("function", "custom"):
                    tool = each.tool_named(_flat_name(namespace, each.name))
                    yield tool, Offered(each.name, namespace, custom=each.type == "custom")
                else:
                    _warn_of(brief(each.type))

    def _messages(self) -> list[Object]:
        """A turn of the assistant's comes as several items: its reasoning, its text and its calls."""
        messages: list[Object] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )

        def turn(*, unless: str = "") -> Object:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless):
                messages.append({"role": "assistant", "content": ""})
            return messages[-1]

        for item in self.input:
            match item:
                case Message():
                    text = "\n".join(part.text or part.refusal for part in item.content)
                    if item.role != "assistant":
                        messages.append({"role": item.role, "content": text})
                    elif text:
                        turn(unless="content")["content"] = text
                case Thought() if text := "\n".join(part.text for part in item.content or item.summary):
                    turn(unless="reasoning_content")["reasoning_content"] = text
                case Call():
                    turn().setdefault("tool_calls", []).append(item.entry())
                case Output():
                    text = "\n".join(part.text for part in item.output)
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        return messages


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


@lru_cache(32)
def _warn_of(kind: str) -> None:
    """Once, and not a refusal: Codex offers web_search with every request."""
    logging.getLogger("snugllm").warning("Tools of type %s run only at OpenAI, so they are left out.", kind)
