"""A request to Anthropic's Messages API, as a `Chat`."""

# ruff: noqa: RUF012  (pydantic copies a default)

import json
from itertools import chain
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from ...errors import BadRequest, brief
from ...text.chat.conversation import MAX_TOOLS
from ...text.chat.request import Chat, Effort, Tool
from ..bodies import Body, Fields, Items
from ..fields import (
    CHATS_OWN,
    NO_LIMIT,
    Object,
    Sampled,
    SchemaFormat,
    ToolMode,
    Unknown,
    as_content,
    call_message,
    named_tool,
    warn_once,
)
from .blocks import (
    AS_BLOCKS,
    USABLE_TOOLS,
    ChangedTool,
    ClientTool,
    Compaction,
    Image,
    OutputConfig,
    Text,
    Thinking,
    ToolChange,
    ToolResult,
    ToolUse,
    Turn,
)

# Claude Code puts this first, and changes it with every request, which would defeat prefix caching.
_BILLING = "x-anthropic-billing-header:"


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


class CountBody(Body):
    unsupported: ClassVar = dict.fromkeys(("container", "mcp_servers"), ([],))

    messages: Items[Turn] = Field(min_length=1)
    system: Annotated[Items[Text], AS_BLOCKS] = []
    tools: Annotated[Items[ClientTool], Field(max_length=MAX_TOOLS), USABLE_TOOLS] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: SchemaFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: Object = {}

    def chat(self) -> Chat:
        tools, messages = self._tools(), self._messages()
        values: Object = {"enable_thinking": self.thinking.type != "disabled"}
        for config in (self.output_config, *(turn.output_config for turn in self.messages)):
            if config.effort:
                values["reasoning_effort"] = Effort(config.effort)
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

    def _tools(self) -> list[Tool]:
        """The tools on offer after the last turn. A deferred one is on offer once something has loaded it."""
        defined = {each.name: each.tool() for each in self.tools if not each.is_hosted_search}
        if len(defined) < sum(not each.is_hosted_search for each in self.tools):
            raise BadRequest("Two tools have the same name.", "Give each a name of its own.", "tools")
        # Anthropic's search cannot run here, so the model is shown all that it could have found.
        shows_all = any(each.is_hosted_search for each in self.tools)
        offered = {each.name for each in self.tools if shows_all or not each.defer_loading}
        offered.add(self.tool_choice.name)
        blocks = (block for turn in self.messages for block in turn.content)
        changes = (block.tool_changes if isinstance(block, Compaction) else [block] for block in blocks)
        for block in chain.from_iterable(changes):
            match block:
                case ToolResult():
                    offered.update(block.references())
                case ToolChange(type="tool_addition", tool=ChangedTool(definition=ClientTool() as new)):
                    if new.type == "custom":
                        defined[new.name] = new.tool()
                        offered.add(new.name)
                    else:
                        warn_once(f"Tools of type {brief(new.type)} cannot run here, so they are left out.")
                case ToolChange(tool=ChangedTool(type="tool_reference", name=name)):
                    (offered.add if block.type == "tool_addition" else offered.discard)(name)
        return [tool for name, tool in defined.items() if name in offered]

    def _messages(self) -> list[Object]:
        messages: list[Object] = []
        for text in (block.text for block in self.system):
            _add_text(messages, "system", text.partition("\n")[2] if text.startswith(_BILLING) else text)
        asked = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            if turn.role != "system" and "content" not in turn.model_fields_set:
                where = f"messages[{index}].content"
                raise BadRequest(f"{where} is missing.", "Give it.", where)
            if not (turn.role == "system" and turn.clear_at == "next_user_message" and index < asked):
                _add_turn(messages, turn, f"messages[{index}]")
        for message in messages:
            for key in ("content", "reasoning_content"):
                if isinstance(message.get(key), list):
                    message[key] = as_content(message[key])
        return messages


class MessageBody(CountBody, Sampled):
    unsupported: ClassVar = {**CountBody.unsupported, **CHATS_OWN}

    max_tokens: Annotated[NonNegativeInt | None, NO_LIMIT] = None  # 0 only fills the prefix cache
    stop_sequences: Items[str] = []


def _add_turn(messages: list[Object], turn: Turn, where: str) -> None:
    # A later system message stays in its place, as the user's: moving it would change the prefix.
    late = turn.role == "system" and messages and messages[-1]["role"] != "system"
    role = "user" if late else turn.role
    for block in turn.content:
        match role, block:
            case _, Text():
                _add_text(messages, role, block.text)
            case "user", Image():
                _last(messages, role)["content"].append(block.part())
            case "assistant", Thinking():
                if block.thinking:
                    _last(messages, role).setdefault("reasoning_content", []).append(block.thinking)
            case "assistant", ToolUse():
                call = call_message(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
                _last(messages, role).setdefault("tool_calls", []).append(call)
            case _, ToolResult() if role == "user" or block.hosted:
                messages.append(block.message())
            case _, Compaction() if block.content:
                del messages[bool(messages) and messages[0]["role"] == "system" :]
                _add_text(messages, "user", block.content)
            case _, Compaction() | ToolChange():
                pass
            case _, Unknown():
                warn_once(f"Blocks of type {brief(block.kind)} mean nothing here, so they are left out.")
            case _:
                found = f"{where} is the {turn.role}'s, but has a block of type {block.type}."
                raise BadRequest(found, "Move it to the other role's turn.", where)


def _last(messages: list[Object], role: str) -> Object:
    """Neighbouring turns of one role are one turn."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": []})
    return messages[-1]


def _add_text(messages: list[Object], role: str, text: str) -> None:
    if text or role != "system":
        _last(messages, role)["content"] += [text] if text else []
