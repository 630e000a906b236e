"""Mistral's tokenizers, Tekken and SentencePiece. mistral-common encodes a chat, with no Jinja template."""

import re
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct import messages
from mistral_common.protocol.instruct.chunk import TextChunk, ThinkChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import FunctionCall, Tool, ToolCall
from mistral_common.tokens.tokenizers import mistral as library
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy, TokenizerVersion
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from ....kernels.interface import first_line
from ...checkpoint.sources.source import Folder
from ...decoding import decode_text
from ...errors import BadCheckpoint, BadRequest
from ..chat.adapting import TemplateCapabilities, TemplateRefusal, first_accepted
from ..chat.conversation import CheckedChat, EncodedChat, tool_object
from ..chat.messages import ChatMessage, ContentPart
from ..json_values import to_json
from ..options import TextOptions
from ..parsers.formats import HERMES, MISTRAL_LIST, MISTRAL_NAMED, MISTRAL_THINK

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SYSTEM_PROMPT, _MOST_PROMPT_BYTES = "SYSTEM_PROMPT.txt", 1 << 16


class MistralTokenizer:
    def __init__(self, folder: Folder, file: str, vocab_size: int, options: TextOptions) -> None:
        name = folder.describe(file)
        self._chat = _load(folder, file)
        self._inner = inner = self._chat.instruct_tokenizer.tokenizer
        if inner.n_words > vocab_size:
            found = f"{name} has {inner.n_words:,} tokens, but the model has only {vocab_size:,}."
            raise BadCheckpoint(found, "Use the tokenizer that came with these weights.")
        # A bare tokenizer.model is taken for the first version, which had no control tokens for turns.
        if inner.version == TokenizerVersion.v1 and inner.is_special("[INST]"):
            raise BadCheckpoint(
                f"{name} is later than version 1, but its name does not say which version it is.",
                "Download the file whose name ends in the version, such as tokenizer.model.v3.",
            )
        self.eos_id: int | None = inner.eos_id
        self.adds_leading_space = not isinstance(inner, Tekkenizer)
        self._hidden_ids = frozenset((*inner.special_ids, inner.unk_id))
        self._lock = threading.Lock()  # one text at a time, since the plan budgets memory for one
        self.control_ids = {str(inner.id_to_piece(token)): token for token in inner.special_ids}
        self.thinking = options.thinking(self.control_ids.__contains__)
        self._shows_reasoning = MISTRAL_THINK.closer in self.control_ids
        self._instruction = _instruction_to_think(folder) if self._shows_reasoning else None
        self._version = version = int(inner.version.value.removeprefix("v"))
        own = MISTRAL_NAMED if version >= 11 else MISTRAL_LIST if version >= 2 else None
        self.call_format = options.call_format(own or HERMES)
        native = self.call_format == own
        self._capabilities = TemplateCapabilities(
            several_system=True,
            tools=native,
            calls=native,
            results=native,
            parallel_tool_calls=version > 2,
            call_ids=version > 2,
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """No text encodes as a control token."""
        try:
            with self._lock:
                ids: list[int] = self._inner.encode(text, bos=add_special_tokens, eos=False)
        except ValueError as error:
            raise _untokenisable(error, "prompt") from None
        return ids

    def encode_chat(self, conversation: CheckedChat, admit: Callable[[str], None]) -> EncodedChat:
        if conversation.messages[-1].role == "assistant" and not conversation.continues:
            found = "The last message is the assistant's, and Mistral's models reply only to a user."
            raise BadRequest(found, "End with a message from the user.", "messages")
        if conversation.continues and not conversation.reply_prefix:  # the assistant's turn has no header
            earlier = conversation.messages[:-1] or [ChatMessage("user", "")]
            conversation = replace(conversation, messages=earlier, continues=False)
        thinks = conversation.template_kwargs.get("enable_thinking") is not False
        if thinks and self._instruction and conversation.messages[0].role != "system":
            conversation = replace(conversation, messages=[self._instruction, *conversation.messages])

        def encode(adapted: CheckedChat) -> list[int]:
            thoughts = [message.reasoning for message in adapted.messages if self._shows_reasoning]
            admit("\n\n".join(filter(None, adapted.texts() + thoughts)))
            return self._encode_turns(adapted)

        ids = first_accepted(encode, conversation, list(self._capabilities.plainer()), self.call_format)
        return ids, ("undecided" if self.thinking and not conversation.continues else "answering")

    def _encode_turns(self, conversation: CheckedChat) -> list[int]:
        turns = [self._turn(message) for message in conversation.messages]
        if conversation.continues:
            turns[-1].prefix = True
        tools = [Tool(**tool_object(tool)) for tool in conversation.tools]
        try:
            with self._lock:
                request = ChatCompletionRequest(messages=turns, tools=tools or None)
                ids: list[int] = self._chat.encode_chat_completion(request).tokens
        except Exception as error:  # it parses each result as JSON, which can fail in many ways
            if isinstance(error, ValueError) and "regex" in str(error).lower():
                raise _untokenisable(error, "messages") from None
            found = f"Mistral's tokenizer refused these messages: {first_line(error)}."
            raise TemplateRefusal(found, "Change them to suit it.", "messages") from None
        return ids

    def _turn(self, message: ChatMessage) -> Any:
        if message.role == "tool":
            return messages.ToolMessage(
                content=message.content, tool_call_id=message.call_id, name=message.name or None
            )
        if message.parts and self._shows_reasoning:
            return messages.SystemMessage(content=[_chunk(part) for part in message.parts if part.text])
        if message.role != "assistant":
            kind = messages.UserMessage if message.role == "user" else messages.SystemMessage
            return kind(content=message.content)
        calls = [
            ToolCall(id=call.id, function=FunctionCall(name=call.name, arguments=to_json(call.arguments)))
            for call in message.calls
        ]
        # Before version 7, a turn holds either content or tool calls.
        content: Any = None if calls and self._version < 7 else message.content
        if message.reasoning and self._shows_reasoning:
            answer = [TextChunk(text=content)] if content else []
            content = [ThinkChunk(thinking=message.reasoning), *answer]
        return messages.AssistantMessage(content=content, tool_calls=calls or None)

    def bytes_of(self, token: int) -> bytes:
        if token >= self._inner.n_words:
            return b""
        if isinstance(self._inner, Tekkenizer):
            return self._inner.id_to_byte_piece(token, SpecialTokenPolicy.KEEP)
        piece: str = self._inner.id_to_piece(token)
        byte = _BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def shown_bytes_of(self, token: int) -> bytes:
        return b"" if token in self._hidden_ids else self.bytes_of(token)


def _chunk(part: ContentPart) -> Any:
    return ThinkChunk(thinking=part.text, closed=part.closed) if part.thinking else TextChunk(text=part.text)


def _instruction_to_think(folder: Folder) -> ChatMessage | None:
    """Mistral's reasoning models think only under the system prompt that is published beside them."""
    if _SYSTEM_PROMPT not in folder.files:
        return None
    text = folder.read(_SYSTEM_PROMPT, _MOST_PROMPT_BYTES)[0].decode("utf-8-sig", errors="replace")
    before, _, rest = text.partition(MISTRAL_THINK.opener)
    thought, closer, after = rest.partition(MISTRAL_THINK.closer)
    parts = (ContentPart(before), ContentPart(thought, thinking=True), ContentPart(after))
    return ChatMessage("system", before + thought + after, parts=parts) if closer else None


def _untokenisable(error: ValueError, parameter: str) -> BadRequest:
    """Tekken's regular expression runs out of stack on about a million blanks in a row."""
    found = f"Mistral's tokenizer cannot encode this text ({first_line(error)})."
    return BadRequest(found, "Shorten any very long run of one character.", parameter)


def _load(folder: Folder, file: str) -> Any:
    start = folder.read(file, 4)[0] if file.endswith(".json") else b""
    try:
        if decode_text(start).text.encode() == start:
            return library.MistralTokenizer.from_file(folder.path / file)
        with tempfile.TemporaryDirectory() as scratch:  # the library takes only a path, and no BOM
            plain = Path(scratch, file)
            plain.write_text(decode_text((folder.path / file).read_bytes()).text, "utf-8")
            return library.MistralTokenizer.from_file(plain)
    except Exception as error:  # it checks a file with assertions and bare look-ups
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        fix = "Download it again. If it is of a new version, upgrade mistral-common."
        raise BadCheckpoint(f"Cannot read the tokenizer {folder.describe(file)} ({cause}).", fix) from None
