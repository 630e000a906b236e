"""Whisper's sequential decoding: each window of 30 seconds starts where the last whole segment ended.

transformers' `generate` does the same, but holds the whole recording's features, and with the fallback below
every token's logits. Here memory does not grow with the audio.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperTimeStampLogitsProcessor

from ..checkpoint.config import Config
from ..errors import StepFailure
from ..models.whisper import WINDOW_POSITIONS
from .alignment import Alignment
from .audio import SAMPLING_RATE
from .network import Network
from .transcript import Options, Segment, Transcript, Word
from .vocabulary import Vocabulary

_POSITIONS_A_SECOND = 50  # of the encoder, and of timestamps
_POSITION_BYTES = 2 * SAMPLING_RATE // _POSITIONS_A_SECOND
# The thresholds of the Whisper paper, section 4.5.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_REPETITIVE_RATIO, _UNSURE_LOGPROB, _SILENT_PROBABILITY = 2.4, -1.0, 0.6
_DIGITAL_SILENCE = 1e-4  # in which Whisper hears "you"
_LEAST_POSITIONS = 5


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def is_silent(self) -> bool:
        return self.no_speech_prob > _SILENT_PROBABILITY and self.avg_logprob < _UNSURE_LOGPROB

    @property
    def is_sound(self) -> bool:
        return self.compression_ratio <= _REPETITIVE_RATIO and self.avg_logprob >= _UNSURE_LOGPROB


class Decoder:
    def __init__(
        self, network: Network, vocabulary: Vocabulary, generation: Config, context_tokens: int
    ) -> None:
        self.network, self.vocabulary, self._context_tokens = network, vocabulary, context_tokens
        controls = range(vocabulary.end + 1, vocabulary.first_timestamp)
        self._suppressed = torch.tensor([*generation.token_ids("suppress_tokens"), *controls])
        self.alignment_heads: Sequence[Sequence[int]] = generation.values.get("alignment_heads") or ()
        self._rules = SimpleNamespace(
            no_timestamps_token_id=vocabulary.no_timestamps,
            eos_token_id=vocabulary.end,
            bos_token_id=vocabulary.end,
            max_initial_timestamp_index=generation.integer("max_initial_timestamp_index", 50, least=0),
        )

    def transcribe(self, pieces: Iterator[bytes], seconds: float, options: Options) -> Transcript:
        generator, language = torch.Generator(), options.language if self.vocabulary.languages else "en"
        generator.manual_seed(generator.seed() if options.seed is None else options.seed)
        held, seek, segments, words = bytearray(), 0, list[Segment](), list[Word]()
        while True:
            while len(held) < WINDOW_POSITIONS * _POSITION_BYTES and (piece := next(pieces, b"")):
                held += piece
            if (positions := min(WINDOW_POSITIONS, len(held) // _POSITION_BYTES)) < _LEAST_POSITIONS:
                return Transcript(self.vocabulary.language_name(language or "en"), seconds, segments, words)
            samples = torch.frombuffer(held[: WINDOW_POSITIONS * _POSITION_BYTES], dtype=torch.int16) / 32768
            if samples.abs().max() > _DIGITAL_SILENCE:
                encoded = self.network.encode(samples)
                spoken = language or self._detect_language(encoded)
                attempt = self._best_attempt(encoded, spoken, options, generator)
                if not attempt.is_silent:
                    found, positions = self._segments(attempt, seek, positions)
                    language, segments = spoken, segments + found
                    if options.times_words and found:
                        words += self._words(encoded, found, spoken, seek)
            seek += positions
            del held[: positions * _POSITION_BYTES]

    def run_worst_case(self) -> None:
        """A window of noise, whose tokens fill the context and are timed."""
        encoded = self.network.encode(torch.rand(30 * SAMPLING_RATE) - 0.5)
        tokens = [self.vocabulary.start] * self._context_tokens
        _, cache = self.network.step(encoded, tokens[: len(tokens) // 2], None)
        for token in tokens[len(tokens) // 2 :]:
            _, cache = self.network.step(encoded, [token], cache)
        del cache
        if self.alignment_heads:
            alignment = Alignment(slice(None), WINDOW_POSITIONS)
            self.network.visit_cross_attention(encoded, tokens, self.alignment_heads, alignment.add)
            alignment.starts()

    def _detect_language(self, encoded: Tensor) -> str:
        [logits], _ = self.network.step(encoded, [self.vocabulary.start], None)
        return [*self.vocabulary.languages][int(logits[[*self.vocabulary.languages.values()]].argmax())]

    def _best_attempt(
        self, encoded: Tensor, language: str, options: Options, generator: torch.Generator
    ) -> _Attempt:
        opening = self.vocabulary.opening(options.prompt, language)
        for temperature in [options.temperature] if options.temperature else _TEMPERATURES:
            attempt = self._attempt(encoded, opening, temperature, generator)
            if attempt.is_sound or attempt.is_silent:
                break
        return attempt

    def _attempt(
        self, encoded: Tensor, opening: list[int], temperature: float, generator: torch.Generator
    ) -> _Attempt:
        vocabulary, tokens, logprob = self.vocabulary, list[int](), 0.0
        rules: Any = WhisperTimeStampLogitsProcessor(self._rules, begin_index=0)
        (first, logits), cache = self.network.step(
            encoded, opening, None, (opening.index(vocabulary.start), -1)
        )
        while True:
            logits = logits.index_fill(0, self._suppressed, -math.inf)
            logprobs = rules(torch.tensor([tokens], dtype=torch.long), logits[None])[0].log_softmax(0)
            if logprobs.isnan().any():
                raise StepFailure("The model gave values that are not numbers.", "Use --dtype float32.")
            token = _sample(logprobs, temperature, generator)
            logprob += float(logprobs[token])
            if token == vocabulary.end:
                break
            tokens.append(token)
            if len(opening) + len(tokens) >= self._context_tokens:
                break
            [logits], cache = self.network.step(encoded, [token], cache)
        text, no_speech = (
            vocabulary.decode(tokens).strip().encode(),
            float(first.softmax(0)[vocabulary.no_speech]),
        )
        ratio = len(text) / len(zlib.compress(text))
        return _Attempt(tokens, temperature, logprob / (len(tokens) + 1), ratio, no_speech)

    def _segments(self, attempt: _Attempt, seek: int, positions: int) -> tuple[list[Segment], int]:
        """The window's whole segments, and how many of its positions they account for.

        Two timestamps in a row end a segment and start the next. One alone means that no speech follows.
        """
        tokens, zero = attempt.tokens, self.vocabulary.first_timestamp
        cuts = [at for at in range(1, len(tokens)) if min(tokens[at - 1], tokens[at]) >= zero]
        if not cuts or tokens[-1] >= zero > tokens[-2]:
            cuts.append(len(tokens))
        elif zero < tokens[cuts[-1] - 1] < zero + positions:
            positions = tokens[cuts[-1] - 1] - zero
        facts = (attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, attempt.no_speech_prob)
        segments = []
        for part in (tokens[first:end] for first, end in pairwise([0, *cuts])):
            if (text := self.vocabulary.decode(part)).strip():
                ends = (part[0] - zero, part[-1] - zero if part[-1] > part[0] else positions)
                start, end = ((seek + min(each, positions)) / _POSITIONS_A_SECOND for each in ends)
                segments.append(Segment(2 * seek, start, end, text, part, *facts))
        return segments, positions

    def _words(self, encoded: Tensor, segments: list[Segment], language: str, seek: int) -> Iterator[Word]:
        vocabulary = self.vocabulary
        opening = [*vocabulary.opening((), language), vocabulary.no_timestamps]
        text = [token for segment in segments for token in segment.tokens if token < vocabulary.end]
        # A row attends to where the next token is spoken, so the last row marks the end of the last word.
        alignment = Alignment(
            slice(len(opening) - 1, None), round(segments[-1].end * _POSITIONS_A_SECOND) - seek
        )
        self.network.visit_cross_attention(encoded, opening + text, self.alignment_heads, alignment.add)
        times, at = [(seek + position) / _POSITIONS_A_SECOND for position in alignment.starts()], 0
        for word, count in vocabulary.words(text, language):
            yield Word(word, times[at], times[at := at + count])


def _sample(logprobs: Tensor, temperature: float, generator: torch.Generator) -> int:
    if not temperature:
        return int(logprobs.argmax())
    weights = ((logprobs - logprobs.max()).double() / temperature).exp()
    return int(torch.multinomial(weights, 1, generator=generator))
