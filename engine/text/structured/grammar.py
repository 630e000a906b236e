"""Writes the structured output grammar for a schema or for tool calls, in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from ...errors import BadRequest
from ..chat.request import ChoiceSchema, Schema, Tool
from ..json_values import plain_object
from ..parsers.formats import (
    ARGS,
    CALL_ID,
    CHANNEL,
    CONSTRAIN,
    END,
    FUNCTIONS,
    HARMONY,
    MESSAGE,
    START,
    TO,
    Expected,
    ToolFormat,
)
from ..parsers.markers import MarkerTokens
from ..parsers.tool_calls import FUNCTION
from .schemas import enforceable, of_arguments

MAX_SCHEMA_BYTES = 256 << 10  # of all that one request enforces

# JSON comes on one line. Where blank space is free, a model that is unsure can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = r"/(?s:.*)/"


def reply_grammar(expected: Expected, schema: Schema | None, markers: MarkerTokens) -> str | None:
    """The grammar that the reply must match, or None if it is unconstrained."""
    if schema is None and not expected.must_call and not any(tool.strict for tool in expected.tools):
        return None
    return _Writer(expected, markers).grammar(schema)


def _string(text: str) -> str:
    """Lark's strings are JSON's, but may not hold a raw DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class _Writer:
    def __init__(self, expected: Expected, markers: MarkerTokens) -> None:
        self._expected, self._markers, self._schema_bytes = expected, markers, 0
        # Without forcing, the model cuts fixed text into tokens as it likes, and no tokenizer is needed.
        self._lines = ['%llguidance {"no_forcing": true}', r"SPACE: /[ \n]{1,2}/"]

    def grammar(self, schema: Schema | None) -> str:
        expected, call_format = self._expected, self._expected.call_format
        answers = []
        if schema is not None and not expected.must_call:
            answers.append(self._answer(schema))
        free = not answers and not expected.must_call
        if call_format and call_format != HARMONY:
            answers.append(self._calls(call_format, free=free))
        space = "" if isinstance(schema, ChoiceSchema) and not expected.must_call else "SPACE?"
        if expected.harmony:
            final = f"{space} ({' | '.join(answers)})" if answers else _ANY_TEXT * free
            answers, space = [self._messages(final, free=free)], ""
        answer = self._rule(" | ".join(answers))
        start = f"{space} {answer}"
        if thinking := expected.thinking:
            thought = f"{self._text_through(thinking.closer)} SPACE? {answer}"
            opener = self._literal(thinking.opener)
            start = thought if expected.in_reasoning else f"{space} ({opener} {thought} | {answer})"
        return "\n".join((*self._lines, f"start: {start}"))

    def _answer(self, schema: Schema) -> str:
        plain = plain_object(schema, "response_format")
        if not isinstance(schema, ChoiceSchema):
            return self._json(plain, "response_format")
        texts = " | ".join(map(_string, plain["enum"]))
        self._lines.append(f"CHOICE: {self._counted(texts, 'response_format')}")
        return "CHOICE"

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        """Split as JSON is, since the lexer never backs up: a tool call and an answer may both begin `{"`."""
        ids = self._markers.ids
        lexemes = (*map(re.escape, ids), r'"(?:[^"\\]|\\.)*"', "[,:] ", r"</?\w+>", r"\[/?\w+\]")
        parts = filter(None, re.split(f"({'|'.join(lexemes)})", text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else _string(part) for part in parts)

    def _text_through(self, marker: str, text: str = _ANY_TEXT) -> str:
        if marker in self._markers.ids:
            return f"{text} {self._literal(marker)}"
        return self._rule(f"{text} {json.dumps(marker)}", "[lazy]")

    def _calls(self, call_format: ToolFormat, *, free: bool) -> str:
        """With `free`, the model may write text before its tool calls, or make none.

        Models of the XML and GLM formats write JSON here, since a schema cannot be enforced on bare text.
        """
        each = (self._call(call_format, tool, free=free) for tool in self._expected.tools)
        calls = call = self._rule(" | ".join(each))
        if self._expected.parallel:
            calls = f"{call} ({self._literal(call_format.between)} {call})*"
        opener = self._literal(call_format.opener)
        if call_format.bare:
            calls = f"({opener})? {calls}" if call_format.opener in self._markers.ids else calls
            return calls + (r" | /[^{\s](?s:.*)/" if free else "")
        before = self._literal(call_format.before.removeprefix(call_format.opener))
        # SentencePiece puts a space after a control token.
        calls = f'" "? {before} {calls} {self._literal(call_format.after)}'
        if not free:
            return f"{opener} {calls}"
        no_xml = f" & ~/(?s:.*){FUNCTION}(?s:.*)/" if call_format.syntax == "xml" else ""
        self._lines.append(f"TEXT: {_ANY_TEXT}{no_xml}")
        return f"{self._text_through(call_format.opener, 'TEXT')} {calls} | TEXT"

    def _messages(self, final: str, *, free: bool) -> str:
        """Harmony's messages. They end in a call, or in a final message whose body is `final`, if any."""
        expected, literal = self._expected, self._literal
        channel, message, start = map(literal, (CHANNEL, MESSAGE, f"{START}assistant"))
        body = self._rule(f'(" "? ({literal(CONSTRAIN)})? "json")? {message}')
        last = [f'{channel} "final" {body} {final}'] if final and not expected.in_final else []
        for tool in expected.tools if expected.call_format == HARMONY else ():
            to = _string(f" {TO}{FUNCTIONS}{tool.name}")
            header = f'{to} {channel} "commentary" | {channel} ("commentary" | "analysis") {to}'
            last.append(f"({header}) {body} {self._arguments(tool, free=free)}")
        if not last:
            return final
        # Where the ending is bound there is one analysis: a model that may not answer could go on for ever.
        names = '("analysis" | "commentary")' if free else '"analysis"'
        earlier = f"({channel} {names} {message} {self._text_through(END)} {start}){'*' if free else '?'}"
        messages = f"{earlier if free or expected.analysis else ''} ({' | '.join(last)})"
        if not expected.in_final:
            return f"({start})? {messages}"  # the prompt lacks it if add_generation_prompt is off
        ended = self._text_through(END) if free else literal(END)
        return " | ".join(filter(None, (final, f"{ended} {start} {messages}")))

    def _arguments(self, tool: Tool, *, free: bool) -> str:
        return self._json(of_arguments(tool.parameters if tool.strict or not free else {}), "tools")

    def _call(self, call_format: ToolFormat, tool: Tool, *, free: bool) -> str:
        arguments = self._arguments(tool, free=free)
        head, tail = map(self._literal, call_format.around_json(tool.name))
        if call_format.syntax == "named" and CALL_ID in self._markers.ids:
            name, call_id, args = map(self._literal, (tool.name, CALL_ID, ARGS))
            head = f"{name} ({call_id} /[A-Za-z0-9]{{9}}/)? {args}"
        return f"{head} {arguments} {tail}"

    def _json(self, schema: dict[str, Any], parameter: str) -> str:
        text = json.dumps(enforceable(schema, parameter) | {"x-guidance": _LAYOUT}, ensure_ascii=False)
        return self._rule(f"%json {self._counted(text, parameter)}")

    def _counted(self, text: str, parameter: str) -> str:
        self._schema_bytes += len(text.encode())
        if self._schema_bytes > MAX_SCHEMA_BYTES:
            found = f"The schemas to enforce are larger than {MAX_SCHEMA_BYTES >> 10} KiB in all."
            raise BadRequest(found, "Make them smaller, or name one tool in tool_choice.", parameter)
        return text
