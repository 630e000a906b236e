"""Validates a `Chat`, and keeps what its prompt must show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ...errors import BadRequest, brief
from ..json_values import plain_object, plain_text, to_json
from ..pictures.parts import Attached
from ..structured.schemas import as_meant
from .messages import ChatMessage, plain_messages
from .request import Chat, Effort, Tool

MAX_TOOLS = 512
MAX_NAME_CHARACTERS = 256

# Where a prompt leaves the model: free to start its reasoning, in the middle of it, or past it.
ThinkingStage = Literal["undecided", "thinking", "answering"]
EncodedChat = tuple[list[int], ThinkingStage]


@dataclass(frozen=True)
class CheckedChat:
    messages: Sequence[ChatMessage]
    tools: Sequence[Tool] = ()
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continues: bool = False
    closed: bool = False
    effort: Effort | None = None  # to be put in the template's own words
    pictures: Sequence[Attached] = ()  # one for each MARK in the messages
    placeholder: str = ""  # what stands for a picture in the prompt
    as_parts: bool = False  # the template is to write that itself, for the user's messages

    @property
    def reply_prefix(self) -> str:
        """The start of the reply, if the client gave one (assistant prefill)."""
        return self.messages[-1].content if self.continues else ""

    def texts(self) -> list[str]:
        """The texts that the prompt will surely hold. Not earlier reasoning: most templates drop it."""
        calls = (call.name + to_json(call.arguments) for message in self.messages for call in message.calls)
        tools = (tool.name + tool.description + to_json(tool.parameters) for tool in self.tools)
        return [*(message.content for message in self.messages), *calls, *tools]


def checked(chat: Chat, blindness: BadRequest | None = None) -> CheckedChat:
    """`blindness` is the refusal of a picture, if the model sees none."""
    pictures: list[Attached] = []
    messages, tools = plain_messages(chat.messages, blindness or pictures), _tools(chat.tools)
    if chat.continues and (messages[-1].role != "assistant" or messages[-1].calls):
        fix = "End with a message from the assistant that has no tool calls."
        raise BadRequest("There is no text of the assistant's to continue.", fix, "messages")
    _check_choice(chat.tool_choice, tools)
    values = plain_object(chat.template_kwargs, "chat_template_kwargs")
    effort = chat.template_kwargs.get("reasoning_effort")
    if isinstance(effort, Effort):
        del values["reasoning_effort"]
    else:
        effort = None
    # A model that sees tools writes tool calls, and with "none" these would be left in its text.
    shown = () if chat.tool_choice == "none" else tools
    return CheckedChat(messages, shown, values, chat.continues, chat.closed, effort, pictures)


def _tools(given: Sequence[Tool]) -> list[Tool]:
    if len(given) > MAX_TOOLS:
        raise BadRequest(f"There are {len(given):,} tools.", f"Give at most {MAX_TOOLS}.", "tools")
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(given):
        where = f"tools[{index}]"
        name = plain_text(tool.name, f"{where}.name")
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable() or name in tools:
            fix = f"Give each tool a name of its own, of 1 to {MAX_NAME_CHARACTERS} printable characters."
            raise BadRequest(f"{where} is named {brief(name)}.", fix, "tools")
        description = plain_text(tool.description, f"{where}.description")
        parameters = as_meant(plain_object(tool.parameters, f"{where}.parameters"))
        tools[name] = Tool(name, description, parameters or {"type": "object", "properties": {}}, tool.strict)
    return list(tools.values())


def _check_choice(choice: object, tools: Sequence[Tool]) -> None:
    if isinstance(choice, Tool):
        if all(tool.name != choice.name for tool in tools):
            found = f"tool_choice names {brief(choice.name)}, which is not among the tools."
            raise BadRequest(found, "Add it to tools.", "tool_choice")
    elif choice not in ("auto", "none", "required"):
        fix = "Choose from auto, none, required, or one of the tools."
        raise BadRequest(f"tool_choice is {brief(choice)}.", fix, "tool_choice")
    elif choice == "required" and not tools:
        raise BadRequest("tool_choice requires a call, but there are no tools.", "Give some.", "tool_choice")


def tool_object(tool: Tool) -> dict[str, Any]:
    """The tool in OpenAI's shape, which chat templates expect."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}
