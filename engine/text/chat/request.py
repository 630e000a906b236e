"""A chat request: its messages, tools, tool choice and structured output schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from .messages import Messages

Schema = Mapping[str, Any]


class ChoiceSchema(dict[str, Any]):
    """vLLM's guided choice: a schema with an `enum` of strings. The reply is one of them, unquoted."""


class Effort(StrEnum):
    """The protocols' reasoning efforts, from the least to the most.

    As `reasoning_effort` in `template_kwargs`, one of these becomes the nearest that the model takes. A plain
    string goes to the template as it is.
    """

    NONE = "none"
    MINIMAL = "minimal"
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"
    XHIGH = "xhigh"
    MAX = "max"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False  # the schema is enforced even where the model is free not to call the tool


@dataclass(frozen=True)
class Chat:
    messages: Messages  # in the shape of OpenAI's chat, unchecked
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    schema: Schema | None = None  # which the reply's text must match
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # continue_final_message: the reply extends the assistant's last message
    closed: bool = False  # add_generation_prompt is off: the prompt opens no reply
