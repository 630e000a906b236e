"""From what a request asks for to the `OutputProcessor` that reads its tokens."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import BadRequest
from ..installation import reinstall
from ..sampling import Sampling
from .chat.request import Chat, Schema, Tool, Unquoted
from .detokenizer import Detokenizer, StopStrings
from .output import OutputProcessor, TextOutputProcessor
from .parsers.formats import Expected
from .parsers.markers import MarkerTokens
from .parsers.reply_parser import ReplyParser
from .prompts import Prompt
from .structured.grammar import reply_grammar
from .tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from .structured.compiler import GrammarCompiler

NewProcessor = Callable[[], OutputProcessor]


class OutputFactory:
    """Whatever can be refused is refused here, and not when the reply is made."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def chat(self, chat: Chat, prompt: Prompt, sampling: Sampling) -> NewProcessor:
        conversation, stage = prompt.conversation, prompt.stage
        named = chat.tool_choice.name if isinstance(chat.tool_choice, Tool) else None
        must_call = bool(named) or chat.tool_choice == "required"
        expected = Expected(
            thinking=None if stage == "answering" else self._tokenizer.thinking,
            in_thought=stage == "thinking",
            call_format=self._tokenizer.call_format if conversation.tools else None,
            tools=[tool for tool in conversation.tools if named in (None, tool.name)],
            parallel=chat.parallel_calls and not named,
            must_call=must_call,
            only_json=chat.schema is not None,
            continues=bool(conversation.begun),
            trimmed=not (chat.schema is None or isinstance(chat.schema, Unquoted) or conversation.begun),
        )
        begun = conversation.begun if chat.schema is not None and not must_call else ""
        if (thinking := self._tokenizer.thinking) and begun.lstrip().startswith(thinking.opener):
            begun = begun.partition(thinking.closer)[2]
        return self._maker(expected, chat.schema, sampling, begun)

    def completion(self, schema: Schema | None, sampling: Sampling) -> NewProcessor:
        return self._maker(Expected(continues=True), schema, sampling, "")

    def _maker(
        self, expected: Expected, schema: Schema | None, sampling: Sampling, begun: str
    ) -> NewProcessor:
        tokenizer, marks = self._tokenizer, MarkerTokens(expected.markers, self._tokenizer)
        parameter = "tools" if schema is None or expected.must_call else "response_format"
        if grammar := reply_grammar(expected, schema, marks):
            compiler = self._grammar_compiler()
            compiler.check(grammar, begun, parameter)

        def make() -> OutputProcessor:
            return TextOutputProcessor(
                Detokenizer(drop_leading_space=tokenizer.adds_leading_space and not expected.continues),
                StopStrings(sampling.stop),
                tokenizer.shown_bytes_of,
                frozenset() if sampling.ignore_eos and not grammar else self._end_ids,
                compiler.matcher(grammar, begun, parameter) if grammar else None,
                ReplyParser(expected, marks) if expected.markers or expected.trimmed else None,
                marks.of_token,
            )

        return make

    def _grammar_compiler(self) -> "GrammarCompiler":
        """At the first need: it takes time and memory that other requests need not pay."""
        try:
            from .structured.compiler import GrammarCompiler
        except ImportError as error:
            found = f"A schema or a required call needs llguidance, which cannot be imported ({error})."
            raise BadRequest(found, reinstall("llguidance")) from None
        with self._lock:
            if not self._compiler:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size, self._end_ids)
            return self._compiler
