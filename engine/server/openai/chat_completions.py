"""OpenAI's chat completions."""

# ruff: noqa: RUF012  (pydantic copies a default)

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from ....kernels.layouts import MAX_TOP_LOGPROBS
from ...errors import BadRequest
from ...service.service import Service
from ...text.chat.conversation import MAX_TOOLS
from ...text.chat.request import Chat, Schema, Tool
from ..bodies import Fields, Items
from ..fields import (
    BY_TYPE,
    NO_LIMIT,
    Effort,
    Function,
    Object,
    Reasoning,
    ToolMode,
    call_message,
    functions_among,
    named_tool,
    shorthand,
    thinking_values,
    typed_by_default,
)
from ..outputs import Part, Reply
from ..wire import Json
from .choices import ChoicesBody, ChoicesEndpoint


class FunctionTool(Fields):
    type: Literal["function"] = "function"
    function: Function


_FUNCTIONS = BeforeValidator(
    lambda tools: functions_among(tools, lambda tool: tool.get("type") in (None, "function"))
)


class Mode(Fields):
    type: Literal["auto", "none", "required", "any"]  # the last is Mistral's word for required


class AllowedTools(Fields):
    mode: ToolMode = "auto"
    tools: Items[FunctionTool]


class Subset(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Mode | FunctionTool | Subset,
    BY_TYPE,
    typed_by_default("function"),
    shorthand(lambda mode: {"type": mode}),
]


class Conversation(Fields):
    """The fields that make the prompt."""

    unsupported: ClassVar = {
        **dict.fromkeys(("functions", "documents"), ([],)),
        "function_call": ("none", "auto"),
        "chat_template": (),
    }

    messages: list[Any]
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS), _FUNCTIONS] = []
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = None
    reasoning: Reasoning = Field(default_factory=Reasoning)  # as OpenRouter spells it
    chat_template_kwargs: Object = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, schema: Schema | None = None) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            found = "add_generation_prompt and continue_final_message are both true."
            raise BadRequest(found, "Leave one of them out.", "add_generation_prompt")
        tools = [each.function.tool() for each in self.tools]
        choice: ToolMode | Tool = "auto"
        match self.tool_choice:
            case Mode(type=mode):
                choice = "required" if mode == "any" else mode
            case FunctionTool(function=function):
                choice = named_tool(tools, function.name)
            case Subset(allowed_tools=subset):
                tools, choice = [named_tool(tools, each.function.name) for each in subset.tools], subset.mode
        values = thinking_values(self.reasoning_effort or self.reasoning.effort, self.chat_template_kwargs)
        return Chat(
            self.messages,
            tools,
            choice,
            self.parallel_tool_calls,
            schema,
            values,
            self.continue_final_message,
            closed=self.add_generation_prompt is False and not self.continue_final_message,
        )


class ChatBody(Conversation, ChoicesBody):
    unsupported: ClassVar = {
        **Conversation.unsupported,
        **ChoicesBody.unsupported,
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
        **dict.fromkeys(("echo", "add_special_tokens"), (False,)),
        "modalities": (["text"],),
    }

    max_tokens: Annotated[int | None, NO_LIMIT] = None
    max_completion_tokens: Annotated[PositiveInt | None, NO_LIMIT] = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    include_reasoning: bool = True


class ChatCompletionsEndpoint(ChoicesEndpoint):
    body_type, takes_pictures = ChatBody, True
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, model: str, body: ChatBody) -> None:
        super().__init__(service, model, body)
        if body.top_logprobs and not body.logprobs:
            found = "top_logprobs is set, but logprobs is not."
            raise BadRequest(found, "Set logprobs to true.", "top_logprobs")
        self._shows_reasoning, chat = body.include_reasoning, body.chat(body.to_match())
        body.check_stop_conditions(service, constrained=bool(chat.tools) or chat.schema is not None)
        max_tokens = body.max_completion_tokens or body.max_tokens
        sampling = body.sampling(max_tokens, body.top_logprobs if body.logprobs else None)
        self.ask_choices(self.chat_request(chat, sampling), body)

    def whole(self, replies: Sequence[Reply]) -> Json:
        return super().whole(replies) | self._prompt_ids()

    def opening(self) -> Iterator[Json]:
        # The role has a chunk to itself: OpenAI's client counts a first chunk's logprobs twice.
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        for index in range(len(self.requests)):
            yield self.chunk({"index": index, **role}) | ({} if index else self._prompt_ids())

    def content(self, index: int, reply: Reply, text: str, *, first: bool) -> Json:
        calls = [self._call(part) for part in reply.parts if part.kind == "call"]
        message: Json = {"content": text if text or not calls else None}
        if self._shows_reasoning and (reasoning := reply.joined("reasoning")):
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients read one or the other
        if calls:
            message["tool_calls"] = calls
        logprobs = {"content": starmap(self._step, reply.logprobs)} if reply.logprobs else None
        if self.stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"role": "assistant", **message}, "logprobs": logprobs}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.requests[0].prompt} if self.returns_ids else {}

    def _call(self, part: Part) -> Json:
        continued = {"function": {"arguments": part.text}}
        call = call_message(part.id, part.name, part.text) if part.id else continued
        return {"index": part.index, **call} if self.stream else call

    def _step(self, token: int, logprob: float, top: dict[int, float]) -> Json:
        return self._entry(token, logprob) | {"top_logprobs": [self._entry(*other) for other in top.items()]}

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self.service.prompts.tokenizer.bytes_of(token)
        return {"token": self.token_str(token), "logprob": logprob, "bytes": list(piece)}
