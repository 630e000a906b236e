"""Escapes special tokens, so that a client's text never encodes as a control token."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..chat.conversation import CheckedChat
from ..chat.messages import ChatMessage, ToolCall
from ..chat.request import Tool
from ..json_values import map_strings

# Unicode non-characters. Put inside a control token's text, they stop it from being recognised, and
# are deleted afterwards. Most tokens are looked for before the normaliser, which deletes the early
# break, so that their text is encoded just as if they did not exist. The rest are looked for after it,
# and the pre-tokenizer deletes the late one.
EARLY_BREAK, LATE_BREAK = "\ufdd0\ufdee\ufde3\ufdd7", "\ufdd1\ufdee\ufde3\ufdd7"
_ESCAPED = {ascii(each)[1:-1]: each for each in (EARLY_BREAK, LATE_BREAK)}


def unescaped(rendered: str) -> str:
    """Restores the breaks that a template escaped by printing a value as Python or as ASCII JSON."""
    for escaped, original in _ESCAPED.items():
        rendered = rendered.replace(escaped, original)
    return rendered


class SpecialTokenEscaper:
    def __init__(self, early: Iterable[str], late: Iterable[str]) -> None:
        breaks = dict.fromkeys(early, EARLY_BREAK) | dict.fromkeys(late, LATE_BREAK)
        self._breaks = breaks = {text: kind for text, kind in breaks.items() if len(text) > 1}
        self._lengths = sorted({len(text) for text in breaks})
        self._starts = {text[:end]: kind for text, kind in breaks.items() for end in range(1, len(text))}
        self._names = {text.strip("</>"): kind for text, kind in breaks.items() if text[0] == "<"}
        self._first = re.compile("|".join({re.escape(text[0]) for text in breaks}) or "(?!)")

    def text(self, text: str) -> str:
        for each in (*_ESCAPED, *_ESCAPED.values()):  # a client's own break could join a token up again
            text = text.replace(each, "\ufffd")
        end, longest = len(text.rstrip()), max(self._lengths, default=0)

        def broken(first: re.Match[str]) -> str:
            at = first.start()
            kinds = {self._breaks.get(text[at : at + length], "") for length in self._lengths}
            if end - at < longest:  # the template might write the rest of a token
                kinds.add(self._starts.get(text[at:end], ""))
            return first[0] + max(kinds)  # the late break serves for both kinds

        return self._first.sub(broken, text)

    def conversation(self, conversation: CheckedChat) -> CheckedChat:
        tools = [self._tool(tool) for tool in conversation.tools]
        kwargs = {key: self._value(value) for key, value in conversation.template_kwargs.items()}
        messages = [self._message(message) for message in conversation.messages]
        return replace(conversation, messages=messages, tools=tools, template_kwargs=kwargs)

    def _tool(self, tool: Tool) -> Tool:
        name, description = self.text(tool.name), self.text(tool.description)
        return replace(tool, name=name, description=description, parameters=self._value(tool.parameters))

    def _message(self, message: ChatMessage) -> ChatMessage:
        text = self.text
        calls = tuple(ToolCall(text(c.id), text(c.name), self._value(c.arguments)) for c in message.calls)
        texts = {key: text(getattr(message, key)) for key in ("content", "name", "reasoning", "call_id")}
        parts = tuple(replace(part, text=text(part.text)) for part in message.parts)
        return ChatMessage(message.role, calls=calls, parts=parts, **texts)

    def _value(self, value: Any) -> Any:
        return map_strings(value, self.text, self._key)

    def _key(self, key: str) -> str:
        """Some templates write a key as a tag, so that `think` would become `<think>`."""
        return self._names.get(key.partition(">")[0].lstrip("/"), "") + self.text(key)
