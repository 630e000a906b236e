"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from ...checkpoint.config import Config
from ...checkpoint.sources.source import Folder, read_config
from ...decoding import decode_text
from ...errors import BadCheckpoint, BadRequest, Error, brief
from ..parsers.formats import ANALYSIS
from ..pictures.parts import MARK
from . import sandbox
from .adapting import TemplateRefusal
from .conversation import CheckedChat, tool_object
from .messages import ChatMessage

MAX_TEMPLATE_BYTES = 1 << 20
# The template variables that a request's chat_template_kwargs may not set.
_INPUTS = ("messages", "tools", "custom_tools", "chat_template")
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_TOKEN_NAMES = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
RESERVED_NAMES = (*_INPUTS, *_SWITCHES, *_TOKEN_NAMES)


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
    def __init__(
        self, source: str, name: str = "The model's chat template", broken: type[Error] = BadCheckpoint
    ) -> None:
        if len(source.encode(errors="replace")) > MAX_TEMPLATE_BYTES:
            raise broken(f"{name} is larger than 1 MiB.", "Check that it is a chat template.")
        self.source, self.is_harmony = source, ANALYSIS.sign in source
        extensions = [loopcontrols, _GenerationTag]
        environment = sandbox.Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = environment.load(source)
        except jinja2.TemplateSyntaxError as error:
            found = f"{name} is broken at line {error.lineno}: {error.message}"
            raise broken(found, "Correct it, or download it again.") from None
        except (RecursionError, SyntaxError):
            raise broken(f"{name} is nested too deeply.", "Correct it, or download it again.") from None

    def render(self, conversation: CheckedChat, special_tokens: Mapping[str, str], reasoning_key: str) -> str:
        """`reasoning_key` is where the template looks for a message's reasoning, beside the usual places."""
        for key in conversation.template_kwargs:
            if key in (*_INPUTS, *_SWITCHES, *_TOKEN_NAMES, *special_tokens, *self._template.globals):
                found = f"chat_template_kwargs sets {brief(key)}, which is not the request's to set there."
                raise BadRequest(found, "Leave it out.", "chat_template_kwargs")
        reasoning_keys = ("reasoning_content", "reasoning", reasoning_key)
        messages = [_message_object(message, reasoning_keys) for message in conversation.messages]
        for message in messages if conversation.pictures else ():
            message["content"] = _with_pictures(message, conversation)
        values = {
            "documents": None,
            **conversation.template_kwargs,
            **special_tokens,
            "messages": messages,
            "tools": [tool_object(tool) for tool in conversation.tools] or None,
            "add_generation_prompt": not (conversation.continues or conversation.closed),
        }
        try:
            return self._rendered(values)
        except TemplateRefusal:
            # A few templates fail without a list of tools, or without each answer's reasoning, however empty.
            filled = [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]
            with suppress(TemplateRefusal):
                return self._rendered(values | {"messages": filled, "tools": values["tools"] or []})
            raise

    def _rendered(self, values: dict[str, Any]) -> str:
        try:
            return sandbox.render(self._template, values)
        except sandbox.TemplateTimeout as error:
            fix = "Shorten the conversation, or give another template with --chat-template."
            raise BadRequest(f"The model's chat template was stopped: {error}.", fix, "messages") from None
        except Exception as error:  # a template is someone else's code, and may fail in any way
            found = f"The model's chat template refused these messages: {str(error)[:300]}"
            raise TemplateRefusal(found, "Change them to suit it.", "messages") from None


def _message_object(message: ChatMessage, reasoning_keys: tuple[str, ...]) -> dict[str, Any]:
    """Templates test whether a key is there, so an empty one is left out."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.call_id}
    optional |= dict.fromkeys(reasoning_keys, message.reasoning)
    if optional.get("content"):  # Mistral's templates take it as a part of the content
        said = [{"type": "text", "text": message.content}] if message.content else []
        optional["content"] = [{"type": "thinking", "thinking": message.reasoning}, *said]
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _with_pictures(message: dict[str, Any], conversation: CheckedChat) -> object:
    content = message["content"]
    if not isinstance(content, str) or MARK not in content:
        return content
    if not (conversation.as_parts and message["role"] == "user"):
        return content.replace(MARK, conversation.placeholder)
    pieces = filter(None, re.split(f"({MARK})", content))
    return [{"type": "image"} if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def template_sources(folder: Folder, tokenizer_config: Config) -> dict[str, str]:
    """The checkpoint's chat templates by name. A chat uses `default`, or `tool_use` if it has tools."""
    if (file := "chat_template.jinja") in folder.files:
        try:
            return {"default": decode_text(folder.read(file, MAX_TEMPLATE_BYTES + 4)[0]).text}
        except UnicodeError:
            raise BadCheckpoint(f"{folder.describe(file)} is not UTF-8 text.", "Download it again.") from None
    for config in (tokenizer_config, read_config(folder, "chat_template.json")):
        match config.values.get("chat_template"):
            case str(source) if source:
                return {"default": source}
            case [*named]:
                entries = (entry for entry in named if isinstance(entry, dict))
                return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
    return {}


def named_tokens(folder: Folder, tokenizer_config: Config) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates refer to."""
    tokens = {}
    for config in (read_config(folder, "special_tokens_map.json"), tokenizer_config):
        for key, value in config.values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens
