"""Validates OpenAI-style chat messages, and normalises them to one shape."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ...errors import BadRequest, brief
from ..json_values import plain_object, plain_text
from ..pictures.parts import MARK, PICTURE_TYPES, Attached, attached, is_elsewhere, is_picture

Messages = Sequence[Mapping[str, Any]]

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
# Stands in for an attachment that a tool returned. Refusing it would end an agent's whole session.
UNSEEN = "[The tool returned an attachment, which this model cannot see.]"
_ATTACHMENTS = (*PICTURE_TYPES, "input_audio", "file")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ContentPart:
    text: str
    thinking: bool = False
    closed: bool = True


@dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str
    name: str = ""  # of the speaker, or of the tool whose result this is
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # of the tool call whose result this is
    parts: tuple[ContentPart, ...] = ()  # the content again, if it is a system prompt that shows a thought


def plain_messages(
    messages: object, pictures: list[Attached] | BadRequest | None = None
) -> list[ChatMessage]:
    """Pictures are added to `pictures`, and leave a MARK. For a model that sees none, it is the refusal."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        fix = "Give a list of at least one message."
        raise BadRequest(f"messages is {brief(messages)}.", fix, "messages")
    return _paired(
        [_message(message, f"messages[{index}]", pictures) for index, message in enumerate(messages)]
    )


def _message(message: object, where: str, pictures: list[Attached] | BadRequest | None) -> ChatMessage:
    if not isinstance(message, Mapping):
        raise BadRequest(f"{where} is {brief(message)}.", "Give an object with a role and content.", where)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        fix = f"Choose from {', '.join(_ROLES)}."
        raise BadRequest(f"{where}.role is {brief(role)}.", fix, f"{where}.role")
    role = _ROLES[role]

    def text(key: str) -> str:
        return plain_text(message.get(key), f"{where}.{key}")

    if content is None and role in ("assistant", "tool"):
        content = ""
    thought = ""
    has_picture = isinstance(content, list | tuple) and any(map(is_picture, content))
    if has_picture and isinstance(pictures, list):
        if role not in ("user", "tool"):
            raise BadRequest(f"{where} has a picture.", "Only the user and tools may show one.", where)
        marked = _marked(content, f"{where}.content", pictures, is_tools=role == "tool")
        return ChatMessage(role, marked, text("name"), call_id=text("tool_call_id") * (role == "tool"))
    if has_picture and isinstance(pictures, BadRequest) and role != "tool":
        raise BadRequest(pictures.message, pictures.fix, f"{where}.content")
    if isinstance(content, list | tuple) and role == "tool":
        content = [UNSEEN if _type(part) in _ATTACHMENTS else part for part in content]
    elif isinstance(content, list | tuple) and role == "assistant":
        thoughts = (part.get("thinking") for part in content if _type(part) == "thinking")
        thought = "\n".join(_content(each, f"{where}.content") for each in thoughts)
        content = [part for part in content if _type(part) != "thinking"]
    elif isinstance(content, list | tuple) and role == "system" and "thinking" in map(_type, content):
        parts = tuple(_part(part, f"{where}.content") for part in content)
        return ChatMessage(role, "\n".join(part.text for part in parts), parts=parts)
    plain = ChatMessage(role, _content(content, f"{where}.content"), text("name"))
    if role == "assistant":
        reasoning = text("reasoning") or text("reasoning_content") or thought
        return replace(plain, reasoning=reasoning, calls=_calls(message, f"{where}.tool_calls"))
    if message.get("tool_calls"):
        raise BadRequest(f"{where} has tool_calls.", "Only the assistant's messages may.", where)
    return replace(plain, call_id=text("tool_call_id")) if role == "tool" else plain


def _marked(parts: Any, where: str, pictures: list[Attached], *, is_tools: bool) -> str:
    def is_seen(part: Any) -> bool:
        return is_picture(part) and not (is_tools and is_elsewhere(part))

    marked = ""
    for are_pictures, run in groupby(enumerate(parts), lambda each: is_seen(each[1])):
        if are_pictures:
            found = [attached(part, f"{where}[{index}]") for index, part in run]
            pictures += found
            marked += MARK * len(found)
        else:
            marked += _content(
                [UNSEEN if is_tools and _type(part) in _ATTACHMENTS else part for _, part in run], where
            )
    return marked


def _type(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _part(part: Any, where: str) -> ContentPart:
    if _type(part) != "thinking":
        return ContentPart(_content([part], where))
    return ContentPart(_content(part.get("thinking"), where), True, part.get("closed") is not False)


def _content(content: object, where: str) -> str:
    if isinstance(content, list | tuple):
        content = "\n".join(_text_part(part, where) for part in content)
    if not isinstance(content, str):
        raise BadRequest(f"{where} is {brief(content)}.", "Give a string, or a list of text parts.", where)
    return plain_text(content, where).replace(MARK, "\ufffd")


def _text_part(part: object, where: str) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    fix = "Give parts of type text, or image_url for a model that sees."
    raise BadRequest(f"{where} has the part {brief(part)}.", fix, where)


def _calls(message: Mapping[str, Any], where: str) -> tuple[ToolCall, ...]:
    calls, older = message.get("tool_calls"), message.get("function_call")
    if not calls:
        calls = [{"function": older}] if older else []
    if not isinstance(calls, list | tuple):
        raise BadRequest(f"{where} is {brief(calls)}.", "Give a list of calls.", where)
    return tuple(_call(call, f"{where}[{index}]") for index, call in enumerate(calls))


def _call(call: Any, where: str) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function} if name:
            arguments = _arguments(function.get("arguments"), f"{where}.function.arguments")
            return ToolCall(plain_text(call.get("id"), f"{where}.id"), plain_text(name, where), arguments)
    raise BadRequest(f"{where} is {brief(call)}.", "Give a function with a name and arguments.", where)


def _arguments(given: object, where: str) -> dict[str, Any]:
    if not isinstance(given, str):
        return plain_object({} if given in (None, []) else given, where)
    if given.strip() in ("", "null", "[]"):
        return {}
    try:
        return plain_object(json.loads(given), where)
    except (ValueError, RecursionError):  # a tool call that was cut off must not fail every later turn
        return {"invalid_json": plain_text(given, where)}


def _paired(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Gives every tool call an id, and every tool result the id and name of its call."""
    paired, names, unanswered = [], dict[str, str](), deque[str]()
    for index, message in enumerate(messages):
        if message.calls:
            numbered = enumerate(message.calls)
            calls = tuple(replace(call, id=call.id or f"call_{index}_{place}") for place, call in numbered)
            message, unanswered = replace(message, calls=calls), deque(call.id for call in calls)
            names |= {call.id: call.name for call in calls}
        elif message.role == "tool":
            next_id = unanswered.popleft() if unanswered else f"call_{index}"
            call_id = message.call_id or next_id
            message = replace(message, call_id=call_id, name=message.name or names.get(call_id, ""))
        paired.append(message)
    return paired
