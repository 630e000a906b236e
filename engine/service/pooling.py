"""A loaded model that embeds texts, or scores pairs of them."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..checkpoint.formats.gguf.format import GgufFormat
from ..checkpoint.formats.hugging_face import HF
from ..checkpoint.sentence_transformers import read_pipeline
from ..errors import BadRequest, EngineFailure, NotReady, Unsupported, brief
from ..events import OnProgress
from ..hardware.reservations import Reservation
from ..models.model import Model
from ..planning.plan import Plan
from ..runtime.pooling_runner import EncodedText, Rows
from ..text.pooling_inputs import Limit, PoolingInputs, check_count
from ..text.tokenizer.gguf import gguf_vocabulary
from ..text.tokenizer.hugging_face import read_vocabulary
from .memory import MemoryUse
from .pooling_loop import PoolingLoop


@dataclass(frozen=True)
class PoolingRequest:
    """Checked and tokenised."""

    texts: Sequence[EncodedText]
    finish: Callable[[Rows], Rows]  # from the model's rows to the embeddings, or to a score for each pair
    size_bytes: int  # with its results

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)


class PoolingService:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        inputs: PoolingInputs,
        loop: PoolingLoop,
        memory: Mapping[str, MemoryUse],
        reservation: Reservation,
    ) -> None:
        assert model.spec.pooling
        self.model, self.plan, self.loop, self.memory = model, plan, loop, memory
        self._inputs, self._pooling, self._reservation = inputs, model.spec.pooling, reservation
        self._process_id = os.getpid()
        # Also at exit: the interpreter must not unmap the arenas under a running step.
        weakref.finalize(self, loop.close)

    def check_ready(self) -> PoolingLoop:
        if os.getpid() != self._process_id:
            raise NotReady("An engine's threads do not survive a fork.", "Make the engine in this process.")
        if self.loop.ended:
            raise NotReady(self.loop.ended.message, self.loop.ended.fix)
        return self.loop

    def close(self) -> None:
        self.loop.close()
        self._reservation.release()

    def embedding_request(
        self,
        texts: Sequence[str | Sequence[int]],
        limit: Limit,
        parameter: str,
        *,
        dimensions: int | None = None,
        normalise: bool | None = None,
        prompt_name: str = "",
    ) -> PoolingRequest:
        width = self.model.spec.hidden_size
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= width):
            fix = f"This model's embeddings have {width}, so give a number from 1 to that."
            raise BadRequest(f"dimensions is {brief(dimensions)}.", fix, "dimensions")
        normalise = self._pooling.normalises if normalise is None else normalise
        finish = partial(_embeddings, dimensions=dimensions, normalise=normalise)
        return self._request(self._inputs.texts(texts, limit, parameter, prompt_name), finish)

    def scoring_request(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        limit: Limit,
        parameters: tuple[str, str],
        *,
        activate: bool = True,
        instruction: str = "",
    ) -> PoolingRequest:
        """One query for all the documents, or one for each. A model that embeds gives their cosines."""
        check_count(queries, parameters[0])
        check_count(documents, parameters[1])
        if len(queries) not in (1, len(documents)):
            found = f"There are {len(queries)} queries for {len(documents)} documents."
            raise BadRequest(found, "Give one query, or one for each document.", parameters[0])
        if self._pooling.labels:
            pairs = [(queries[index % len(queries)], each) for index, each in enumerate(documents)]
            finish = partial(_scores, sigmoid=activate and self._pooling.sigmoid)
            return self._request(self._inputs.pairs(pairs, limit, parameters, instruction), finish)
        if instruction:
            raise BadRequest(f"{self.plan.model} takes no instruction.", "Leave it out.", "instruction")
        texts = self._inputs.texts(queries, limit, parameters[0]) + self._inputs.texts(
            documents, limit, parameters[1]
        )
        return self._request(texts, partial(_cosines, queries=len(queries)))

    def run(self, request: PoolingRequest) -> Rows:
        future = self.check_ready().submit(request.texts)
        try:
            return request.finish(_finite(future.result()))
        finally:
            future.cancel()

    async def arun(self, request: PoolingRequest) -> Rows:
        return request.finish(_finite(await asyncio.wrap_future(self.check_ready().submit(request.texts))))

    def _request(self, encoded: Sequence[tuple[Any, int]], finish: Callable[[Rows], Rows]) -> PoolingRequest:
        row_bytes = 4 * (self._pooling.labels or self.model.spec.hidden_size) + 256
        size_bytes = sum(4 * len(ids) + row_bytes for ids, _ in encoded)
        return PoolingRequest([EncodedText(*each) for each in encoded], finish, size_bytes)


def open_inputs(model: Model, on_progress: OnProgress) -> PoolingInputs:
    checkpoint, selection = model.checkpoint, model.checkpoint.selection
    if isinstance(selection.tokenizer, GgufFormat):
        inner = gguf_vocabulary(checkpoint.source, selection.tokenizer, model.spec.vocab_size)
    elif selection.tokenizer is HF:
        folder = checkpoint.source.fetch(checkpoint.small_files, on_progress)
        inner = read_vocabulary(folder, selection.vocabulary_files)
    else:
        raise Unsupported("Mistral's tokenizer is only for generating.", "Add --tokenizer-mode hf.")
    return PoolingInputs(checkpoint.name, inner, model.spec, read_pipeline(checkpoint.source))


def _finite(rows: Rows) -> Rows:
    if not np.isfinite(rows).all():
        fix = "Use --dtype float32. If that does not help, the weights are damaged."
        raise EngineFailure("The model gave values that are not numbers.", fix)
    return rows


def _embeddings(rows: Rows, dimensions: int | None = None, normalise: bool = True) -> Rows:
    rows = rows[:, :dimensions]
    for row in rows if normalise else ():  # in place, since they may take 32 MiB
        row /= max(1e-12, np.sqrt(np.square(row, dtype=np.float64).sum()))
    return rows


def _scores(logits: Rows, *, sigmoid: bool) -> Rows:
    scores: Rows = logits[:, -1] - logits[:, 0] * (logits.shape[1] > 1)
    if sigmoid:
        scores = np.exp(-np.logaddexp(0, -scores))
    return scores


def _cosines(rows: Rows, *, queries: int) -> Rows:
    rows = _embeddings(rows)
    return np.array([(row * rows[at % queries]).sum() for at, row in enumerate(rows[queries:])], np.float32)
