"""One reply's side of sampling: its random numbers, and the logits that it changes."""

import copy
import random
from array import array
from collections import ChainMap, Counter, deque
from collections.abc import Iterable, Iterator, MutableMapping

from ...kernels.layouts import mask_words
from ..errors import BadRequest
from ..sampling import Sampling

# The attributes of a sampler that go to the buffers of the same names.
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "top_count", "uniform")
_GREEDY_BELOW = 1e-5
_PENALTY, _OFFSET = 1, 2


class Sampler:
    """Its edits (penalties and logit biases) grow by at most one a token, so a step's cost stays flat.

    A runner only reads its attributes, so whatever fails here fails outside the step that replies share.
    """

    def __init__(self, sampling: Sampling, prompt: Iterable[int], vocab_size: int) -> None:
        self._sampling, self._vocab_size = sampling, vocab_size
        self._random = random.Random(None if sampling.seed is None else sampling.seed % 2**64)
        temperature = 1.0 if sampling.temperature is None else sampling.temperature
        self.temperature = 0.0 if temperature < _GREEDY_BELOW else temperature
        self.top_k = sampling.top_k if sampling.top_k and 0 < sampling.top_k < vocab_size else 0
        self.top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self.min_p = sampling.min_p or 0.0
        self.top_count = min(sampling.logprobs or 0, vocab_size)
        self.uniform = self._draw()
        self._drawn_ahead = deque[float]()  # for the tokens after the next
        self.mask = b""  # for the next token, as `SamplingBatch` has it; empty for none

        self.edits = array("f")  # in threes, as `SamplingBatch` has them
        self._places: MutableMapping[int, int] = {}
        self._counts: MutableMapping[int, int] = Counter()
        self._penalty = sampling.repetition_penalty or 1.0
        self.penalises = bool(sampling.presence_penalty or sampling.frequency_penalty or self._penalty != 1)
        for token, bias in (sampling.logit_bias or {}).items():
            self.edits[self._place(token) + _OFFSET] = bias
        # As in transformers and vLLM, the repetition penalty covers the prompt; the other two do not.
        if self._penalty != 1:
            for token in prompt:
                self.edits[self._place(token) + _PENALTY] = self._penalty

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.edits)
            self.edits.extend((token, 1.0, 0.0))
        return self._places[token]

    def _draw(self) -> float:
        """One a token, so that a seed means the same however the tokens were scheduled. Exact in float32."""
        return self._random.getrandbits(24) / 2**24

    def restrict(self, allowed: memoryview | None) -> None:
        """The next token must be one of these."""
        self.mask = mask = b"" if allowed is None else allowed.tobytes()
        if allowed is None:
            return
        if len(mask) != 4 * mask_words(self._vocab_size):
            raise ValueError(f"A mask of {len(mask)} bytes does not suit {self._vocab_size} tokens.")
        whole, bits = divmod(self._vocab_size, 8)
        if not (mask[:whole].lstrip(b"\0") or (bits and mask[whole] % (1 << bits))):
            raise BadRequest(
                "No token of this model can continue the reply in the required format.",
                "Loosen the schema of the response or the tool.",
            )

    def observe(self, token: int) -> None:
        self.uniform = self._drawn_ahead.popleft() if self._drawn_ahead else self._draw()
        if self.penalises:
            self._penalise(token)

    def after(self, tokens: Iterable[int]) -> Iterator["Sampler"]:
        """What it would be on observing each of these in turn, for a runner to read. It stays as it is."""
        later = copy.copy(self)
        later._places, later._counts = ChainMap({}, self._places), ChainMap({}, self._counts)
        for index, token in enumerate(tokens):
            if index == len(self._drawn_ahead):
                self._drawn_ahead.append(self._draw())
            later = copy.copy(later)
            later.uniform = self._drawn_ahead[index]
            if self.penalises:
                later.edits = later.edits[:]
                later._penalise(token)
            yield later

    def for_drafting(self, ahead: int) -> "Sampler":
        """For a guess at the token so many after the next, with the random number that it will have."""
        while len(self._drawn_ahead) < ahead:
            self._drawn_ahead.append(self._draw())
        later = copy.copy(self)
        later.uniform = self._drawn_ahead[ahead - 1] if ahead else self.uniform
        later.edits, later.mask, later.top_count = array("f"), b"", 0
        return later

    def _penalise(self, token: int) -> None:
        sampling = self._sampling
        presence, frequency = sampling.presence_penalty or 0.0, sampling.frequency_penalty or 0.0
        self._counts[token] += 1
        place, bias = self._place(token), (sampling.logit_bias or {}).get(token, 0.0)
        self.edits[place + _PENALTY] = self._penalty
        self.edits[place + _OFFSET] = bias - presence - frequency * self._counts[token]
