"""A conversation, with all that a client may ask of its next turn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .messages import Messages

Schema = Mapping[str, Any]


class Unquoted(dict[str, Any]):
    """A schema with an `enum` of strings. The reply is one of them as it stands, rather than as JSON."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False  # its arguments must match even where the model is free not to call it


@dataclass(frozen=True)
class Chat:
    messages: Messages  # in the shape of OpenAI's chat, unchecked
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_calls: bool = True
    schema: Schema | None = None  # which the reply's text must match
    template_values: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # the reply goes on from the last message, which is the assistant's
    closed: bool = False  # the prompt ends with the last message's own end, and opens no reply
