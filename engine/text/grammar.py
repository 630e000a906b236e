"""What a reply must match, as a grammar in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from ..errors import BadRequest, brief
from .chat import Schema, Tool
from .formats import ARGS, CALL_ID, CallFormat
from .marks import Marks
from .parsing import Expected
from .values import plain_object

MAX_SCHEMA_BYTES = 256 << 10  # of all that one request enforces

# JSON comes on one line. Where blank space is free, a model that is unsure can write it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ENFORCED_FORMATS = {
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
}
_DATA = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_OPENS_AN_OBJECT = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_ANY_TEXT = r"/(?s:.*)/"


def reply_grammar(expected: Expected, schema: Schema | None, marks: Marks) -> str | None:
    """None if the model is free."""
    if schema is None and not expected.must_call and not any(tool.strict for tool in expected.tools):
        return None
    return _Writer(expected, marks).grammar(schema)


class _Writer:
    def __init__(self, expected: Expected, marks: Marks) -> None:
        self._expected, self._marks, self._schema_bytes = expected, marks, 0
        # Without forcing, the model cuts fixed text into tokens as it likes, and no tokenizer is needed.
        self._lines = ['%llguidance {"no_forcing": true}', r"SPACE: /[ \n]{1,2}/"]

    def grammar(self, schema: Schema | None) -> str:
        expected, call_format = self._expected, self._expected.call_format
        answers = []
        if schema is not None and not expected.must_call:
            answers.append(self._json(plain_object(schema, "response_format"), "response_format"))
        if call_format:
            answers.append(self._calls(call_format, free=not answers and not expected.must_call))
        answer = self._rule(" | ".join(answers))
        start = f"SPACE? {answer}"
        if thinking := expected.thinking:
            thought = f"{self._text_through(thinking.closer)} {start}"
            opener = self._literal(thinking.opener)
            start = thought if expected.in_thought else f"SPACE? ({opener} {thought} | {answer})"
        return "\n".join((*self._lines, f"start: {start}"))

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        """Cut as JSON is, because the lexer never backs up: a call and an answer may both begin `{"`."""
        markers = (*map(re.escape, self._marks.ids), r'"(?:[^"\\]|\\.)*"', "[,:] ", r"</?\w+>", r"\[/?\w+\]")
        parts, ids = filter(None, re.split(f"({'|'.join(markers)})", text)), self._marks.ids
        return " ".join(
            f"<[{ids[part]}]>" if part in ids else json.dumps(part, ensure_ascii=False) for part in parts
        )

    def _text_through(self, marker: str) -> str:
        if marker in self._marks.ids:
            return f"{_ANY_TEXT} {self._literal(marker)}"
        return self._rule(f"{_ANY_TEXT} {json.dumps(marker)}", "[lazy]")

    def _calls(self, call_format: CallFormat, *, free: bool) -> str:
        """Models of the XML format write JSON here, since a schema cannot be enforced on bare text."""
        call = self._rule(
            " | ".join(self._call(call_format, tool, free=free) for tool in self._expected.tools)
        )
        more = f"({self._literal(call_format.between)} {call})*" if self._expected.parallel else ""
        rest = call_format.before.removeprefix(call_format.opener)
        # SentencePiece puts a space after a control token.
        body = f'" "? {self._literal(rest)} {call} {more} {self._literal(call_format.after)}'
        opener = self._literal(call_format.opener)
        if call_format.bare:
            calls = (
                f"({opener})? {call} {more}" if call_format.opener in self._marks.ids else f"{call} {more}"
            )
            return f"{calls} | /[^{{\\s](?s:.*)/" if free else calls
        return (
            f"{self._text_through(call_format.opener)} {body} | {_ANY_TEXT}" if free else f"{opener} {body}"
        )

    def _call(self, call_format: CallFormat, tool: Tool, *, free: bool) -> str:
        parameters = {"type": "object", **tool.parameters}
        if "properties" in parameters and not _OPENS_AN_OBJECT & parameters.keys():
            parameters["additionalProperties"] = False  # a function takes no arguments but its own
        arguments = self._json(parameters if tool.strict or not free else {"type": "object"}, "tools")
        head, tail = map(self._literal, call_format.around_json(tool.name))
        if call_format.syntax == "named" and CALL_ID in self._marks.ids:
            name, call_id, args = map(self._literal, (tool.name, CALL_ID, ARGS))
            head = f"{name} ({call_id} /[A-Za-z0-9]{{9}}/)? {args}"
        return f"{head} {arguments} {tail}"

    def _json(self, schema: dict[str, Any], parameter: str) -> str:
        text = json.dumps(_prepared(schema, parameter) | {"x-guidance": _LAYOUT}, ensure_ascii=False)
        self._schema_bytes += len(text.encode())
        if self._schema_bytes > MAX_SCHEMA_BYTES:
            found = f"The schemas to enforce are larger than {MAX_SCHEMA_BYTES >> 10} KiB in all."
            raise BadRequest(found, "Make them smaller, or name one tool in tool_choice.", parameter)
        return self._rule(f"%json {text}")


def _prepared(schema: Any, parameter: str) -> Any:
    """Without what only annotates: in JSON Schema, a format that is not known constrains nothing."""
    if isinstance(schema, list):
        return [_prepared(item, parameter) for item in schema]
    if not isinstance(schema, dict):
        return schema
    prepared = {}
    for key, value in schema.items():
        if key == "$ref" and not str(value).startswith("#"):
            found = f"The schema refers to {brief(value)}, and nothing is ever fetched."
            raise BadRequest(found, "Put that schema under $defs, and refer to #/$defs/NAME.", parameter)
        if key in _BY_NAME and isinstance(value, dict):
            prepared[key] = {name: _prepared(each, parameter) for name, each in value.items()}
        elif key != "description" and (key != "format" or str(value) in _ENFORCED_FORMATS):
            prepared[key] = value if key in _DATA else _prepared(value, parameter)
    return prepared
