"""Compiles structured output grammars with llguidance, and computes each step's token bitmask."""

import hashlib
import re
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import llguidance

from ...errors import BadRequest, EngineFailure
from ..tokenizer.interface import Tokenizer
from . import cost_check
from .pool import LARGE_BYTES, LARGE_POOL_BYTES, ORDINARY_POOL_BYTES, Compiled, GrammarPool, charge_bytes

# A grammar that is short and has none of these is cheap to compile.
_SHORT_CHARACTERS = 1 << 14
_COSTLY = re.compile(r'"(pattern|patternProperties|allOf|oneOf|multipleOf|\$ref)":')
_REMEMBERED_COSTS = 256
# Compiled bytes for a character of a grammar that was not measured: an enum takes 30, and properties 125.
_BYTES_PER_CHARACTER = 128
_SLOW_SECONDS = 0.01  # of CPU time, for one mask or one token
_QUICK_CALLS = 64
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
        # One compilation at a time, since the plan has memory for one beyond the pools. One thread does them
        # all, since malloc gives a thread's freed memory to no other.
        self._compiling = ThreadPoolExecutor(1, "snugllm-grammars")
        self._measuring = threading.Lock()
        self._costs = OrderedDict[bytes, int]()
        self.pools = {False: GrammarPool(ORDINARY_POOL_BYTES), True: GrammarPool(LARGE_POOL_BYTES)}

    def grammar(self, text: str, prefix: str, parameter: str) -> "Grammar":
        return Grammar(self, text, prefix, parameter)

    def measure(self, text: str, parameter: str) -> int:
        """The bytes that compiling takes, or 0 if unknown. It refuses a grammar that is too costly."""
        key = hashlib.sha256(text.encode()).digest()
        with self._measuring:
            if key not in self._costs:
                self._costs[key] = _check_cost_in_subprocess(text, parameter)
                if len(self._costs) > _REMEMBERED_COSTS:
                    self._costs.popitem(last=False)
            return self._costs[key]

    def matcher(self, grammar: "Grammar") -> "GrammarMatcher":
        compiled = grammar.pool.find(grammar.text, grammar.size_bytes)
        start = compiled.start or self._compiling.submit(self._compile, grammar.text, compiled).result()
        inner, prefix = start.deep_copy(), self._tokenizer.greedy_tokenize(grammar.prefix)
        # A token at a time, since llguidance keeps the GIL meanwhile.
        if not inner.is_error() and not all(inner.consume_token(token) for token in prefix):
            found = "The message to continue is not the start of JSON that matches the schema."
            raise BadRequest(found, "Begin it on one line, with the keys in the schema's order.", "messages")
        return GrammarMatcher(inner, grammar, compiled, self._mask_bytes)

    def _compile(self, text: str, compiled: Compiled) -> llguidance.LLMatcher:
        compiled.start = compiled.start or llguidance.LLMatcher(
            self._tokenizer, text, log_level=0, limits=_LIMITS
        )
        return compiled.start


@dataclass
class Grammar:
    """What a request enforces. In the queue it holds only text. Its sizes are known once it is checked."""

    compiler: GrammarCompiler
    text: str
    prefix: str  # the start of the reply, which the prompt already holds
    parameter: str
    compiled_bytes: int = field(default=0, compare=False)
    size_bytes: int = field(default=0, compare=False)  # what it is charged

    @property
    def may_be_costly(self) -> bool:
        return len(self.text) > _SHORT_CHARACTERS or bool(_COSTLY.search(self.text))

    @property
    def checked(self) -> bool:
        return self.size_bytes > 0

    @property
    def large(self) -> bool:
        return self.size_bytes > LARGE_BYTES

    @property
    def pool(self) -> GrammarPool:
        return self.compiler.pools[self.large]

    def check(self) -> None:
        measured = self.compiler.measure(self.text, self.parameter) if self.may_be_costly else 0
        self.compiled_bytes = measured or len(self.text) * _BYTES_PER_CHARACTER
        self.size_bytes = charge_bytes(self.text, self.compiled_bytes)
        self.matcher()

    def reserve(self) -> bool:
        return self.pool.reserve(self.text, self.size_bytes)

    def release(self) -> None:
        self.pool.release(self.text)

    def matcher(self) -> "GrammarMatcher":
        """With its first mask computed."""
        matcher = self.compiler.matcher(self)
        matcher.allowed()
        return matcher


class GrammarMatcher:
    """For one thread at a time."""

    def __init__(
        self, inner: llguidance.LLMatcher, grammar: Grammar, compiled: Compiled, mask_bytes: int
    ) -> None:
        self._inner, self._grammar, self._compiled, self._mask_bytes = inner, grammar, compiled, mask_bytes
        self._mask: bytes | None = None
        self._ahead = False

    @property
    def slow(self) -> bool:
        """Whether its next token or mask may take long enough to hold up a step."""
        return self._grammar.compiled_bytes > LARGE_BYTES or self._compiled.slow_for > 0

    def allowed(self) -> memoryview:
        if self._mask is None:
            self._compute_mask()
        self._check()
        return memoryview(self._mask or b"")[: self._mask_bytes]  # llguidance keeps a bit past the last token

    def allowed_after(self, tokens: Sequence[int]) -> Iterator[memoryview]:
        """Works on a copy: errors are permanent, and one that a draft token meets must not end the reply."""
        inner = None
        for token in tokens:
            if self.slow:
                return
            inner = inner or self._inner.deep_copy()
            with self._timed():
                if not inner.consume_token(token) or inner.is_stopped():
                    return
                mask = inner.compute_bitmask()
            if inner.is_error():
                return
            yield memoryview(mask)[: self._mask_bytes]

    def advance(self, token: int) -> bool:
        """Consumes a token, and returns whether the text is now complete, so that nothing could follow."""
        if not self._ahead:
            self._consume(token)
        self._ahead = False
        if self._mask is None:  # or else an error is the mask's, and `allowed` raises it
            self._check()
            return self._inner.is_stopped()
        return False

    def work_ahead(self, token: int) -> None:
        """Does the work of `advance` with this token and of `allowed` after it, which then take no time."""
        self._consume(token)
        self._ahead = True
        if not self._inner.is_stopped():
            self._compute_mask()

    def _consume(self, token: int) -> None:
        self._mask = None
        with self._timed():
            self._inner.consume_token(token)

    def _compute_mask(self) -> None:
        with self._timed():
            self._mask = self._inner.compute_bitmask()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began, compiled = time.thread_time(), self._compiled
        yield
        slow = time.thread_time() - began > _SLOW_SECONDS
        compiled.slow_for = _QUICK_CALLS if slow else max(0, compiled.slow_for - 1)

    def _check(self) -> None:
        if self._inner.is_error():
            self._compiled.failed = True
            found = f"The schema cannot be enforced: {_cause(self._inner.get_error())}."
            raise BadRequest(found, "Correct or simplify it.", self._grammar.parameter)


def _check_cost_in_subprocess(grammar: str, parameter: str) -> int:
    command = [sys.executable, "-I", "-S", cost_check.__file__, str(Path(llguidance.__file__).parents[1])]
    try:
        done = subprocess.run(command, input=grammar.encode(), capture_output=True)
        if not done.stdout.startswith(cost_check.STARTED):
            raise OSError(f"it ended with {done.returncode}")
    except OSError as error:
        found = f"Cannot start {sys.executable} to try this schema out ({error})."
        raise EngineFailure(found, "Check that this process may start Python.") from None
    if done.returncode:
        found = "The schema is too costly to enforce: compiling it takes too much time or memory."
        raise BadRequest(found, "Use fewer patterns, references and optional properties.", parameter)
    return int(done.stdout.removeprefix(cost_check.STARTED))


def _cause(error: str) -> str:
    """llguidance's error, without the lines that quote our grammar."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error)
    return " ".join(re.split(r"\n +\d+ \| |\n<|Enable 'coerce", error)[0].split())[:200].rstrip(". ")
