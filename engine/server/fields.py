"""What the protocols' bodies have in common. The engine checks ranges and messages, for every caller."""

# ruff: noqa: RUF012  (pydantic copies a default)

import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from ..errors import BadRequest, brief
from ..sampling import Sampling
from ..text.chat import request
from ..text.chat.request import Schema, Tool
from .bodies import Body, Fields

# PHP and Lua write an empty object as [].
Object = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value == [] else value)]
ToolMode = Literal["auto", "none", "required"]


def shorthand(expand: Callable[[str], object]) -> BeforeValidator:
    """For a field that takes a string in place of its full form."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, str) else value)


def typed_by_default(kind: str) -> BeforeValidator:
    """For a union in which one member's type may be left out."""
    return BeforeValidator(
        lambda value: value | {"type": kind} if isinstance(value, dict) and not value.get("type") else value
    )


def open_ended(union: object) -> BeforeValidator:
    """Makes `Unknown` of any type outside `union`. A refusal would fail every later turn too."""
    known = {kind for member in get_args(union) for kind in get_args(member.model_fields["type"].annotation)}

    def tagged(value: object) -> object:
        if isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind not in known:
            return {"type": "unknown", "kind": kind, "given": value}
        return value

    return BeforeValidator(tagged)


class Unknown(Fields):
    """A block or an item of a type that has no class here."""

    type: Literal["unknown"]
    kind: str
    given: Object


@lru_cache(32)
def warn_once(message: str) -> None:
    logging.getLogger("snugllm").warning("%s", message)


def _known_effort(given: object) -> object:
    if not isinstance(given, str):
        return given
    if given.lower() in tuple(request.Effort):
        return given.lower()
    warn_once(f"The reasoning effort {brief(given)} is unknown here, so the model's default is used.")
    return None


def functions_among(tools: Any, is_function: Callable[[dict[str, Any]], bool]) -> object:
    """Leaves out the tools that only a provider can run.

    If there are no others they stay, to be refused: a request made for a search would get an invented result.
    """
    if not isinstance(tools, list):
        return tools
    kept = [tool for tool in tools if not isinstance(tool, dict) or is_function(tool)]
    for tool in tools if kept else ():
        if isinstance(tool, dict) and not is_function(tool):
            warn_once(f"Tools of type {brief(tool.get('type'))} cannot run here, so they are left out.")
    return kept or tools


Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None, BeforeValidator(_known_effort)
]
BY_TYPE = Field(discriminator="type")
# Clients of llama.cpp and Ollama send -1 for no limit.
NO_LIMIT = BeforeValidator(lambda count: None if count == -1 else count)

# Fields of chat completions that neither Responses nor Messages has, and that would change the answer.
CHATS_OWN: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("max_completion_tokens", "guided_json", "guided_choice", "guided_regex"), ()),
    **dict.fromkeys(("logit_bias", "structured_outputs"), ({},)),
    **dict.fromkeys(("stop", "stop_token_ids"), ([],)),
    "response_format": ({"type": "text"},),
    "min_tokens": (0,),
    "n": (1,),
}


class Sampled(Body):
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False

    def sampling_with(self, **others: Any) -> Sampling:
        alike = Sampled.model_fields.keys() - {"model", "stream"}
        values = {name: getattr(self, name) for name in alike}
        if self.seed == -1:  # vLLM's word for none
            values["seed"] = None
        return Sampling(**values, **others)


class Function(Fields):
    name: str
    description: str = ""
    parameters: Object = {}
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class Reasoning(Fields):
    effort: Effort = None


class PlainFormat(Fields):
    type: Literal["text", "json_object"]
    rules: Annotated[Object, Field(alias="schema")] = {}  # where llama.cpp's clients put it

    def to_match(self) -> Schema | None:
        return (self.rules or {"type": "object"}) if self.type == "json_object" else None


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    rules: Annotated[Object, Field(alias="schema")]

    def to_match(self) -> Schema:
        return self.rules


def named_tool(tools: Sequence[Tool], name: str) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    found = f"tool_choice names {brief(name)}, which is not among the tools."
    raise BadRequest(found, "Name one of them.", "tool_choice")


def thinking_values(effort: str | None, given: Object) -> Object:
    """Chat templates read one name or the other. The client's own chat_template_kwargs win."""
    if effort is None:
        return given
    return {"enable_thinking": effort != "none", "reasoning_effort": request.Effort(effort)} | given


def as_content(parts: Sequence[str | Object]) -> str | list[str | Object]:
    """A chat message's content, from its texts and pictures."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else list(parts)


def call_message(call_id: str, name: str, arguments: object) -> Object:
    """An entry of `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
