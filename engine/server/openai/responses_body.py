"""A request to OpenAI's Responses API, as a `Chat`."""

# ruff: noqa: RUF012  (pydantic copies a default)

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from ...errors import BadRequest
from ...text.chat.conversation import MAX_TOOLS
from ...text.chat.request import Chat, Tool
from ..bodies import Fields, Items
from ..fields import (
    BY_TYPE,
    CHATS_OWN,
    NO_LIMIT,
    Object,
    Reasoning,
    Sampled,
    ToolMode,
    named_tool,
    shorthand,
    thinking_values,
)
from .responses_items import Item, MoreTools, SearchOutput, TextConfig, Update, as_messages
from .responses_tools import Named, OuterTool, Toolset


class Mode(Fields):
    type: ToolMode


class Chosen(Named):
    type: Literal["function", "custom"]


class Subset(Fields):
    type: Literal["allowed_tools"]
    mode: ToolMode = "auto"
    tools: Items[Chosen]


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
    max_output_tokens: Annotated[PositiveInt | None, NO_LIMIT] = None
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
        tools = self.toolset.tools()
        choice: ToolMode | Tool = "auto"
        match self.tool_choice:
            case Mode(type=mode):
                choice = mode
            case Chosen(flat_name=name):
                choice = named_tool(tools, name)
            case Subset(mode=choice, tools=subset):
                tools = [named_tool(tools, each.flat_name) for each in subset]
        effort, output = self.reasoning.effort, self.text.format
        for update in (item for item in self.input if isinstance(item, Update)):
            effort, output = update.reasoning.effort or effort, update.text.format or output
        schema = output.to_match() if output else None
        values = thinking_values(effort, self.chat_template_kwargs)
        messages = as_messages(self.instructions, self.input)
        return Chat(messages, tools, choice, self.parallel_tool_calls, schema, values)

    @cached_property
    def toolset(self) -> Toolset:
        """The tools as they stand after the last item."""
        toolset = Toolset(self.tools)
        for item in self.input:
            match item:
                case MoreTools() | SearchOutput():
                    toolset.define(item.tools)
                case Update():
                    toolset.update(item.tools)
        if isinstance(choice := self.tool_choice, Chosen | Subset):
            for each in choice.tools if isinstance(choice, Subset) else [choice]:
                toolset.load(each.flat_name)
        return toolset
