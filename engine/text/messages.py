"""Messages as clients send them, checked and reduced to a role and a text."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from ..errors import BadRequest, brief, check_unicode

Messages = Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def plain_messages(messages: object) -> list[dict[str, str]]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise BadRequest(
            f"messages is {brief(messages)}.", "Give a list of at least one message.", "messages"
        )
    checked = (_message(message, f"messages[{index}]") for index, message in enumerate(messages))
    return [{"role": role, "content": content} for role, content in checked]


def _message(message: object, where: str) -> tuple[str, str]:
    if not isinstance(message, Mapping):
        raise BadRequest(f"{where} is {brief(message)}.", "Give an object with a role and content.", where)
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function") or message.get("tool_calls"):
        raise BadRequest(
            f"{where} is part of a tool call, and this version has no tools.", "Send it as text.", where
        )
    if not isinstance(role, str) or role not in _ROLES:
        raise BadRequest(
            f"{where}.role is {brief(role)}.", f"Choose from {', '.join(_ROLES)}.", f"{where}.role"
        )
    where = f"{where}.content"
    if content is None and role == "assistant":
        content = ""
    if isinstance(content, list | tuple):
        content = "\n".join(_text_part(part, where) for part in content)
    if not isinstance(content, str):
        raise BadRequest(f"{where} is {brief(content)}.", "Give a string, or a list of text parts.", where)
    return _ROLES[role], check_unicode(content, where)


def _text_part(part: object, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise BadRequest(
        f"{where} has the part {brief(part)}.", "This model takes only parts of type text.", where
    )


def one_system_message(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """The leading ones joined, as many templates take only one."""
    leading = [message["content"] for message in takewhile(lambda m: m["role"] == "system", messages)]
    joined = [{"role": "system", "content": "\n\n".join(leading)}] if leading else []
    return joined + messages[len(leading) :]


def alternating(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """For templates that take nothing but user and assistant in turn."""
    merged: list[dict[str, str]] = []
    for message in messages:
        role = "user" if message["role"] == "system" else message["role"]
        if merged and merged[-1]["role"] == role:
            merged[-1]["content"] += f"\n\n{message['content']}"
        else:
            merged.append({"role": role, "content": message["content"]})
    return merged
