"""The input items of a Responses request, as chat messages."""

# ruff: noqa: RUF012  (pydantic copies a default)

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ...errors import BadRequest, brief
from ...text.chat.messages import UNSEEN
from ...text.json_values import to_json
from ..bodies import Fields, Items
from ..fields import (
    BY_TYPE,
    Object,
    PlainFormat,
    Reasoning,
    SchemaFormat,
    Unknown,
    as_content,
    call_message,
    open_ended,
    shorthand,
    typed_by_default,
    warn_once,
)
from .responses_tools import CUSTOM_ARGUMENT, SEARCH, Named, OuterTool, ToolUpdate, flattened

_AS_PARTS = shorthand(lambda text: [{"type": "input_text", "text": text}])
_BOOKKEEPING = ("type", "id", "call_id", "status", "caller")
_PICTURES = ("input_image", "computer_screenshot")
_REFUSED = {
    "item_reference": ("stores nothing", "Send the item itself, as clients do when store is false."),
    "compaction_trigger": ("does not compact conversations", "Ask the model for a summary instead."),
}


class Text(Fields):
    type: Literal["input_text", "output_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""

    def part(self) -> str:
        return self.text or self.refusal


class Image(Fields):
    type: Literal["input_image"]
    image_url: Any = None
    file_id: Any = None

    def part(self) -> Object:
        return dict(self)


class OutputPiece(Fields):
    """A part of any type."""

    type: Any = None
    text: str = UNSEEN
    image_url: Any = None
    file_id: Any = None

    def part(self) -> str | Object:
        if self.type not in _PICTURES:
            return self.text
        return Image(type="input_image", image_url=self.image_url, file_id=self.file_id).part()


class Message(Fields):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Annotated[Items[Annotated[Text | Image, BY_TYPE]], _AS_PARTS] = []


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
        arguments = self.arguments if self.type == "function_call" else to_json({CUSTOM_ARGUMENT: self.input})
        return call_message(self.call_id, self.flat_name, arguments)


class Output(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Annotated[Items[OutputPiece], _AS_PARTS] = []


class MoreTools(Fields):
    type: Literal["additional_tools"]
    tools: Items[OuterTool]


class SearchCall(Fields):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = None


class SearchOutput(Fields):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[OuterTool] = []

    def text(self) -> str:
        found = (f"The tool {tool.name} is now available." for tool, _, _ in flattened(self.tools))
        return "\n".join(found) or "No tool was found."


class TextConfig(Fields):
    format: Annotated[PlainFormat | SchemaFormat, BY_TYPE] | None = None


class Update(Fields):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextConfig = Field(default_factory=TextConfig)
    tools: ToolUpdate = Field(default_factory=ToolUpdate)


class TimeReminder(Fields):
    type: Literal["current_time_reminder"]
    current_time: str


def _not_refused(item: object) -> object:
    if isinstance(item, dict) and (kind := str(item.get("type"))) in _REFUSED:
        reason, fix = _REFUSED[kind]
        raise BadRequest(f"This server {reason}, so it does not support {kind}.", fix, "input")
    return item


_KNOWN = Message | Thought | Call | Output | MoreTools | SearchCall | SearchOutput | Update | TimeReminder
Item = Annotated[
    _KNOWN | Unknown, BY_TYPE, open_ended(_KNOWN), typed_by_default("message"), BeforeValidator(_not_refused)
]


def as_messages(instructions: str, items: Sequence[Item]) -> list[Object]:
    """A turn of the assistant's comes as several items: its reasoning, its text and its calls."""
    messages: list[Object] = [{"role": "system", "content": instructions}] if instructions else []

    def turn(*, unless: str = "") -> Object:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def result(call_id: str, content: object) -> None:
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    for item in _understood(items):
        match item:
            case Message():
                content = as_content([each.part() for each in item.content])
                if item.role != "assistant":
                    messages.append({"role": item.role, "content": content})
                elif content:
                    turn(unless="content")["content"] = content
            case Thought() if text := "\n".join(part.text for part in item.content or item.summary):
                turn(unless="reasoning_content")["reasoning_content"] = text
            case Call():
                turn().setdefault("tool_calls", []).append(item.entry())
            case SearchCall():
                arguments = item.arguments if isinstance(item.arguments, str) else to_json(item.arguments)
                turn().setdefault("tool_calls", []).append(call_message(item.call_id, SEARCH, arguments))
            case Output():
                result(item.call_id, as_content([each.part() for each in item.output]))
            case SearchOutput():
                result(item.call_id, item.text())
            case TimeReminder():
                messages.append({"role": "system", "content": f"The time is {item.current_time}."})
    return messages


def _understood(items: Sequence[Item]) -> Iterator[Item]:
    """The use of a tool that OpenAI defines, such as its shell, is read as a function's call and output."""
    others = [item for item in items if isinstance(item, Unknown)]
    types = {(item.kind, _call_id(item)) for item in others}
    for item in items:
        if not isinstance(item, Unknown):
            yield item
            continue
        kind, call_id, given = item.kind, _call_id(item), item.given
        details = {key: value for key, value in given.items() if key not in _BOOKKEEPING}
        if (f"{kind}_output", call_id) in types:
            yield _call(call_id, kind.removesuffix("_call"), details)
        elif kind.endswith("_output") and (kind.removesuffix("_output"), call_id) in types:
            yield _output(call_id, details.get("output") or details)
        elif kind == "mcp_call":
            yield _call(call_id, str(given.get("name")), given.get("arguments"))
            yield _output(call_id, given.get("output") or given.get("error") or "")
        else:
            warn_once(f"Items of type {brief(kind)} mean nothing here, so they are left out.")


def _call_id(item: Unknown) -> str:
    return str(item.given.get("call_id") or item.given.get("id") or "")


def _call(call_id: str, name: str, arguments: object) -> Call:
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return Call(type="function_call", call_id=call_id, name=name or "tool", arguments=text)


def _output(call_id: str, output: object) -> Output:
    if isinstance(output, dict) and output.get("type") in _PICTURES:
        piece = OutputPiece(
            type=output["type"], image_url=output.get("image_url"), file_id=output.get("file_id")
        )
    else:
        text = output if isinstance(output, str) else to_json(output)
        pictured = not isinstance(output, str) and ('"image_url"' in text or '"file_id"' in text)
        piece = OutputPiece(text=UNSEEN if pictured else text)
    return Output(type="function_call_output", call_id=call_id, output=[piece])
