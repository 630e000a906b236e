"""A request to Anthropic's Messages API, as a `Chat`."""

# ruff: noqa: RUF012  (pydantic copies a default)

import json
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...errors import BadRequest, brief
from ...text.chat.conversation import MAX_TOOLS
from ...text.chat.messages import UNSEEN
from ...text.chat.request import Chat, Tool
from ..bodies import Body, Fields, Items
from ..fields import (
    BY_TYPE,
    CHATS_OWN,
    Effort,
    Object,
    Sampled,
    SchemaFormat,
    ToolMode,
    call_message,
    named_tool,
    shorthand,
)

# Claude Code puts this first, and changes it with every request, which would defeat prefix caching.
_BILLING = "x-anthropic-billing-header:"
_AS_BLOCKS = shorthand(lambda text: [{"type": "text", "text": text}])


class Text(Fields):
    type: Literal["text"]
    text: str


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Object = {}


class Returned(Fields):
    type: str
    text: str = UNSEEN


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Returned], _AS_BLOCKS] = []
    is_error: bool = False

    def message(self) -> Object:
        text = "Error: " * self.is_error + "\n".join(block.text for block in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Annotated[Text | Thinking | ToolUse | ToolResult, BY_TYPE]], _AS_BLOCKS]


class ClientTool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Object = {}
    strict: bool = False

    def tool(self) -> Tool:
        if self.type != "custom":
            found = f"The tool type {brief(self.type)} is defined by Anthropic, and unknown here."
            raise BadRequest(found, "Give tools that have an input_schema.", "tools")
        return Tool(self.name, self.description, self.input_schema, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def among(self, tools: list[Tool]) -> ToolMode | Tool:
        if self.type == "tool":
            return named_tool(tools, self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Fields):
    type: str = "disabled"


class OutputConfig(Fields):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class CountBody(Body):
    unsupported: ClassVar = dict.fromkeys(("container", "mcp_servers"), ([],))

    messages: Items[Turn] = Field(min_length=1)
    system: Annotated[Items[Text], _AS_BLOCKS] = []
    tools: Items[ClientTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: SchemaFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: Object = {}

    def chat(self) -> Chat:
        tools, messages = [each.tool() for each in self.tools], self._messages()
        values: Object = {"enable_thinking": self.thinking.type != "disabled"}
        if self.output_config.effort:
            values["reasoning_effort"] = self.output_config.effort
        # Assistant prefill: a last turn that is the assistant's is the start of the reply.
        begun = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if begun and not messages[-1]["content"]:
            messages, begun = messages[:-1], False
        output = self.output_config.format or self.output_format
        return Chat(
            messages,
            tools,
            self.tool_choice.among(tools),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            schema=output.to_match() if output else None,
            template_kwargs=values | self.chat_template_kwargs,
            continues=begun,
        )

    def _messages(self) -> list[Object]:
        messages: list[Object] = []
        for text in (block.text for block in self.system):
            _add_text(messages, "system", text.partition("\n")[2] if text.startswith(_BILLING) else text)
        for index, turn in enumerate(self.messages):
            # A later system message stays in its place, as the user's: moving it would change the prefix.
            late = turn.role == "system" and messages and messages[-1]["role"] != "system"
            role = "user" if late else turn.role
            for block in turn.content:
                match role, block:
                    case _, Text():
                        _add_text(messages, role, block.text)
                    case "assistant", Thinking():
                        if block.thinking:
                            _last(messages, role).setdefault("reasoning_content", []).append(block.thinking)
                    case "assistant", ToolUse():
                        call = call_message(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                        _last(messages, role).setdefault("tool_calls", []).append(call)
                    case "user", ToolResult():
                        messages.append(block.message())
                    case _:
                        where = f"messages[{index}]"
                        found = f"{where} is the {turn.role}'s, but has a block of type {block.type}."
                        raise BadRequest(found, "Move it to the other role's turn.", where)
        for message in messages:
            for key in ("content", "reasoning_content"):
                if isinstance(message.get(key), list):
                    message[key] = "\n".join(message[key])
        return messages


class MessageBody(CountBody, Sampled):
    unsupported: ClassVar = {**CountBody.unsupported, **CHATS_OWN}

    max_tokens: int | None = Field(None, ge=0)  # 0 only fills the prefix cache
    stop_sequences: Items[str] = []


def _last(messages: list[Object], role: str) -> Object:
    """Neighbouring turns of one role are one turn."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]


def _add_text(messages: list[Object], role: str, text: str) -> None:
    if text or role != "system":
        _last(messages, role)["content"] += [text] if text else []
