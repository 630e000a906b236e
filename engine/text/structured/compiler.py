"""Compiles structured output grammars with llguidance, and computes each step's token bitmask."""

import hashlib
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import llguidance

from ...errors import BadRequest, EngineFailure
from ..tokenizer.interface import Tokenizer
from . import cost_check

_KEPT_GRAMMARS = 4
# A grammar that is short and has none of these is cheap to compile.
_SHORT_CHARACTERS = 1 << 14
_COSTLY = re.compile(r'"(pattern|patternProperties|allOf|oneOf|multipleOf|\$ref)":')
_LIMITS = llguidance.LLParserLimits(max_items_in_row=10_000, max_lexer_states=50_000, verbose_errors=False)


class _Vocabulary:
    """What llguidance asks of a tokenizer. Only tokens that are text can match text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: list[int]) -> None:
        self.tokens = [tokenizer.shown_bytes_of(token) for token in range(size)]
        controls = {*tokenizer.control_ids.values(), *eos_ids}
        # llguidance marks its special tokens with the byte 0xFF, which no UTF-8 holds.
        self.special_token_ids = [
            token for token, text in enumerate(self.tokens) if token in controls or text[:1] in (b"", b"\xff")
        ]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token
        self.eos_token_id = eos_ids[0]
        self._of_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        ends = sorted(token for token in eos_ids if token < vocab_size) or [vocab_size - 1]
        words = _Vocabulary(tokenizer, vocab_size, ends)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(words), eos_token=ends)
        self._mask_bytes = -(-vocab_size // 32) * 4
        words.tokens.clear()  # llguidance has its own copy
        self._lock = threading.Lock()  # one compilation at a time, since the plan budgets memory for one
        self._tried = deque[bytes](maxlen=256)
        # A request in the queue holds only its grammar's text.
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def check(self, grammar: str, prefix: str, parameter: str) -> None:
        key = hashlib.sha256(grammar.encode()).digest()
        with self._lock:
            if key not in self._tried and (len(grammar) > _SHORT_CHARACTERS or _COSTLY.search(grammar)):
                _check_cost_in_subprocess(grammar, parameter)
                self._tried.append(key)
            self.matcher(grammar, prefix, parameter).allowed()

    def matcher(self, grammar: str, prefix: str, parameter: str) -> "GrammarMatcher":
        """`prefix` is the start of the reply, which the prompt already holds."""
        inner = self._compiled(grammar).deep_copy()
        if not inner.is_error() and not inner.consume_tokens(self._tokenizer.greedy_tokenize(prefix)):
            found = "The message to continue is not the start of JSON that matches the schema."
            raise BadRequest(found, "Begin it on one line, with the keys in the schema's order.", "messages")
        return GrammarMatcher(inner, parameter, self._mask_bytes)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)


class GrammarMatcher:
    def __init__(self, inner: llguidance.LLMatcher, parameter: str, mask_bytes: int) -> None:
        self._inner, self._parameter, self._mask_bytes = inner, parameter, mask_bytes

    def allowed(self) -> memoryview:
        mask = self._inner.compute_bitmask()
        self._check()
        return memoryview(mask)[: self._mask_bytes]  # llguidance keeps a bit past the last token

    def allowed_after(self, tokens: Sequence[int]) -> Iterator[memoryview]:
        """Works on a copy: errors are permanent, and one that a draft token meets must not end the reply."""
        inner = self._inner.deep_copy()
        for token in tokens:
            if not inner.consume_token(token) or inner.is_stopped():
                return
            mask = inner.compute_bitmask()
            if inner.is_error():
                return
            yield memoryview(mask)[: self._mask_bytes]

    def advance(self, token: int) -> bool:
        """Consumes a token, and returns whether the text is now complete, so that nothing could follow."""
        self._inner.consume_token(token)
        self._check()
        return self._inner.is_stopped()

    def _check(self) -> None:
        if self._inner.is_error():
            found = f"The schema cannot be enforced: {_cause(self._inner.get_error())}."
            raise BadRequest(found, "Correct or simplify it.", self._parameter)


def _check_cost_in_subprocess(grammar: str, parameter: str) -> None:
    command = [sys.executable, "-I", "-S", cost_check.__file__, str(Path(llguidance.__file__).parents[1])]
    try:
        done = subprocess.run(command, input=grammar.encode(), capture_output=True)
        if done.stdout != cost_check.STARTED:
            raise OSError(f"it ended with {done.returncode}")
    except OSError as error:
        found = f"Cannot start {sys.executable} to try this schema out ({error})."
        raise EngineFailure(found, "Check that this process may start Python.") from None
    if done.returncode:
        found = "The schema is too costly to enforce: compiling it takes too much time or memory."
        raise BadRequest(found, "Use fewer patterns, references and optional properties.", parameter)


def _cause(error: str) -> str:
    """llguidance's error, without the lines that quote our grammar."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return " ".join(re.split(r"\n +\d+ \| |\n<|Enable 'coerce", error)[0].split())[:200].rstrip(". ")
