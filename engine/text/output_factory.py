"""Builds a request's `OutputProcessor`: detokenizer, stop strings, parsers and structured output."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import BadRequest
from ..installation import reinstall
from ..sampling import Sampling
from .chat.request import Chat, ChoiceSchema, Schema, Tool
from .detokenizer import Detokenizer, StopStrings
from .output import OutputProcessor, TextOutputProcessor
from .parsers.formats import ANALYSIS, HARMONY, Expected
from .parsers.harmony import HarmonyParser
from .parsers.markers import MarkerTokens
from .parsers.reply_parser import ReplyParser
from .prompts import ChatPrompt
from .structured.deferred_checks import check_or_defer
from .structured.grammar import reply_grammar
from .tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from .structured.compiler import Grammar, GrammarCompiler


@dataclass(frozen=True)
class NewProcessor:
    """Makes one for each reply. With a grammar that may take long, and needs the grammar's memory."""

    make: Callable[[], OutputProcessor]
    grammar: "Grammar | None"

    def __call__(self) -> OutputProcessor:
        return self.make()


class OutputFactory:
    """Checks a request at once, so that creating its processor later cannot refuse it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, eos_ids
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def chat(self, chat: Chat, prompt: ChatPrompt, sampling: Sampling) -> NewProcessor:
        tools, prefix = prompt.conversation.tools, prompt.conversation.reply_prefix
        named = chat.tool_choice.name if isinstance(chat.tool_choice, Tool) else None
        must_call = bool(named) or chat.tool_choice == "required"
        analysis = prompt.thinking == ANALYSIS
        thinking = None if analysis else prompt.thinking
        expected = Expected(
            thinking=None if prompt.stage == "answering" else thinking,
            in_reasoning=prompt.stage == "thinking",
            call_format=self._tokenizer.call_format if tools else None,
            tools=[tool for tool in tools if named in (None, tool.name)],
            parallel=chat.parallel_tool_calls and not named,
            must_call=must_call,
            only_json=chat.schema is not None,
            continues=bool(prefix),
            trimmed=not (chat.schema is None or isinstance(chat.schema, ChoiceSchema) or prefix),
            harmony=analysis or self._tokenizer.call_format == HARMONY,
            analysis=analysis,
            in_final=prompt.conversation.continues,
        )
        if chat.schema is None or must_call:
            prefix = ""  # the grammar does not cover it
        elif thinking and prefix.lstrip().startswith(thinking.opener):
            prefix = prefix.partition(thinking.closer)[2]
        return self._prepare(expected, chat.schema, sampling, prefix)

    def completion(self, schema: Schema | None, sampling: Sampling) -> NewProcessor:
        return self._prepare(Expected(continues=True), schema, sampling, "")

    def _prepare(
        self, expected: Expected, schema: Schema | None, sampling: Sampling, prefix: str
    ) -> NewProcessor:
        tokenizer, markers = self._tokenizer, MarkerTokens(expected.markers, self._tokenizer)
        parameter = "tools" if schema is None or expected.must_call else "response_format"
        grammar = None
        if text := reply_grammar(expected, schema, markers):
            grammar = check_or_defer(self._grammar_compiler().grammar(text, prefix, parameter))

        parser = HarmonyParser if expected.harmony else ReplyParser

        def make() -> OutputProcessor:
            return TextOutputProcessor(
                Detokenizer(drop_leading_space=tokenizer.adds_leading_space and not expected.continues),
                StopStrings(sampling.stop),
                tokenizer.shown_bytes_of,
                frozenset() if sampling.ignore_eos and not grammar else self._end_ids,
                grammar.matcher() if grammar else None,
                parser(expected, markers) if expected.markers or expected.trimmed else None,
                markers.of_token,
            )

        return NewProcessor(make, grammar)

    def _grammar_compiler(self) -> "GrammarCompiler":
        """Created on first use, since it costs time and memory that only structured output needs."""
        try:
            from .structured.compiler import GrammarCompiler
        except ImportError as error:
            found = f"A schema or a required tool call needs llguidance, which cannot be imported ({error})."
            raise BadRequest(found, reinstall("llguidance")) from None
        with self._lock:
            if not self._compiler:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size, self._end_ids)
            return self._compiler
