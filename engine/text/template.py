"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..checkpoint.config import MAX_JSON_BYTES, Config
from ..checkpoint.source import Folder, read_config
from ..errors import BadCheckpoint, BadRequest


class _GenerationTag(Extension):
    """`{% generation %}` marks what to train on, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except jinja2.TemplateSyntaxError as error:
            raise BadCheckpoint(
                f"The model's chat template is broken at line {error.lineno}: {error.message}",
                "Correct it, or download the model's files again.",
            ) from None

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is foreign code, and may fail in any way
            raise BadRequest(
                f"The model's chat template refused these messages: {error}",
                "Change them to suit it.",
                "messages",
            ) from None


def template_source(folder: Folder, tokenizer_config: Config) -> str | None:
    if "chat_template.jinja" in folder.files:
        return folder.read("chat_template.jinja", MAX_JSON_BYTES)[0].decode("utf-8-sig", "replace")
    for config in (tokenizer_config, read_config(folder, "chat_template.json")):
        match config.values.get("chat_template"):
            case str(source):
                return source
            case [*named]:
                for entry in named:
                    if isinstance(entry, dict) and entry.get("name") == "default":
                        return str(entry.get("template"))
    return None


def named_tokens(folder: Folder, tokenizer_config: Config) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates refer to."""
    tokens = {}
    for config in (read_config(folder, "special_tokens_map.json"), tokenizer_config):
        for key, value in config.values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens
