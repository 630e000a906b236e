"""The turns of a Messages request, their content blocks, and the tools that they define."""

# ruff: noqa: RUF012  (pydantic copies a default)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from ...errors import BadRequest, brief
from ...text.chat.messages import UNSEEN
from ...text.chat.request import Tool
from ...text.json_values import to_json
from ..bodies import Fields, Items
from ..fields import (
    BY_TYPE,
    Effort,
    Object,
    SchemaFormat,
    Unknown,
    as_content,
    functions_among,
    open_ended,
    shorthand,
)

AS_BLOCKS = shorthand(lambda text: [{"type": "text", "text": text}])
_HOSTED_SEARCH = "tool_search_tool"
_ATTACHMENTS = ("document", "container_upload")


class ClientTool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Object = {}
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_hosted_search(self) -> bool:
        return self.type.startswith(_HOSTED_SEARCH)

    def tool(self) -> Tool:
        if self.type != "custom":
            found = f"The tool type {brief(self.type)} is defined by Anthropic, and unknown here."
            raise BadRequest(found, "Give tools that have an input_schema.", "tools")
        return Tool(self.name, self.description, self.input_schema, self.strict)


def _is_usable(tool: Object) -> bool:
    kind = str(tool.get("type") or "custom")
    return kind == "custom" or kind.startswith(_HOSTED_SEARCH)


USABLE_TOOLS = BeforeValidator(lambda tools: functions_among(tools, _is_usable))


class Text(Fields):
    type: Literal["text"]
    text: str


class Image(Fields):
    type: Literal["image"]
    source: Object = {}

    def part(self) -> Object:
        return {"type": "image", "source": self.source}


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Object = {}


class ResultBlock(Fields):
    """A block of any type, which keeps its other keys."""

    model_config = ConfigDict(extra="allow")
    type: str = ""
    text: str = ""


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[ResultBlock], AS_BLOCKS] = []
    is_error: bool = False
    hosted: bool = False  # the tool ran at Anthropic, and so its result is in the assistant's turn

    def references(self) -> list[str]:
        """The tools that this result loads."""
        return [name for block in self._blocks() for name in _references(block)]

    def message(self) -> Object:
        content = as_content([*map(self._part, self._blocks())])
        if self.is_error:
            content = f"Error: {content}" if isinstance(content, str) else ["Error:", *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}

    def _blocks(self) -> list[Object]:
        return [block.model_dump(exclude_unset=True) for block in self.content]

    def _part(self, block: Object) -> str | Object:
        if block.get("type") == "image":
            return {"type": "image", "source": block.get("source")}
        if (text := _readable(block)) or block.get("type") == "text":
            return text
        return to_json(_legible(block)) if self.hosted else UNSEEN


class ChangedTool(Fields):
    type: str
    name: str = ""
    definition: ClientTool | None = None


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Compaction(Fields):
    """A summary that stands for all the turns before it. It has no content if compacting failed."""

    type: Literal["compaction"]
    content: str = ""
    tool_changes: Items[ToolChange] = []


def _references(block: Any) -> list[str]:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [name]
        case {"tool_references": list(references)}:
            return [name for each in references for name in _references(each)]
    return []


def _readable(block: Any) -> str:
    """A block's text, if it has any."""
    if names := _references(block):
        return "\n".join(f"The tool {name} is now available." for name in names)
    match block:
        case {"text": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": body} | {"content": body}}:
            heading = [block.get("title"), block.get("context")]
        case {"type": "search_result", "content": body}:
            heading = [block.get("title"), block.get("source")]
        case _:
            return ""
    lines = [*heading, *(map(_readable, body) if isinstance(body, list) else [body])]
    return "\n".join(line for line in lines if line and isinstance(line, str))


def _legible(value: Any) -> Any:
    """A hosted tool's result, without what is encrypted or binary."""
    if isinstance(value, list):
        return [_legible(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return UNSEEN
    return {key: _legible(each) for key, each in value.items() if not key.startswith("encrypted")}


def _plainer(block: Any) -> object:
    """Rewrites the blocks that are text or a tool's result under another name."""
    kind = block.get("type") if isinstance(block, dict) else None
    if isinstance(kind, str) and kind.endswith("_tool_result"):
        content = [block["content"]] if isinstance(block.get("content"), dict) else block.get("content")
        return block | {"type": "tool_result", "content": content, "hosted": True}
    if kind in ("document", "search_result") and (text := _readable(block)):
        return {"type": "text", "text": text}
    if kind in _ATTACHMENTS:
        found = f"A message has a block of type {brief(kind)}, and this server takes only text and pictures."
        raise BadRequest(found, "Leave it out, or give its text.", "messages")
    return block


_KNOWN = Text | Image | Thinking | ToolUse | ToolResult | ToolChange | Compaction
Block = Annotated[_KNOWN | Unknown, BY_TYPE, open_ended(_KNOWN), BeforeValidator(_plainer)]


class OutputConfig(Fields):
    effort: Effort = None
    format: SchemaFormat | None = None


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], AS_BLOCKS] = []
    # Only for the system's turns.
    clear_at: str = "never"
    output_config: OutputConfig = Field(default_factory=OutputConfig)
