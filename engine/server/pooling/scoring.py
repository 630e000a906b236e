"""`/rerank` and `/score`, in vLLM's shapes. Its rerank follows Cohere's and Jina's."""

import time
import uuid
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from ...errors import BadRequest, brief
from ...service.pooling import PoolingService
from ..wire import Json
from .endpoint import PoolingBody, PoolingEndpoint


class _ScoringBody(PoolingBody):
    unsupported = {"rank_fields": ([], ["text"]), "truncation_side": ("right",)}  # noqa: RUF012

    instruction: str = ""


class RerankBody(_ScoringBody):
    query: str
    documents: Any
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0  # Cohere's. Here it limits the whole pair


class RerankEndpoint(PoolingEndpoint):
    tasks, body_type = ("score", "embed"), RerankBody

    def __init__(self, service: PoolingService, model: str, body: RerankBody) -> None:
        documents, context = _texts(body.documents, "documents"), service.plan.max_model_len
        if body.max_tokens_per_doc and body.truncate_prompt_tokens is None:
            body.truncate_prompt_tokens = min(context, body.max_tokens_per_doc)
        request = service.scoring_request(
            [body.query],
            documents,
            body.length_limit(context),
            ("query", "documents"),
            activate=body.use_activation is not False,
            instruction=body.instruction,
        )
        super().__init__(service, model, body, request)
        self._top_n, self._documents = body.top_n or None, documents * body.return_documents
        self.keep(self._documents)

    async def answer(self) -> Json:
        scores = (await self.service.arun(self.request)).tolist()
        ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n]
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._documents[index]}} if self._documents else {})
            for index in ranked
        )
        return {
            "id": f"rerank-{uuid.uuid4().hex}",
            "model": self.model,
            "usage": self.usage,
            "results": results,
        }


class ScoreBody(_ScoringBody):
    queries: Any = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("text_2", "documents", "data_2", "items"))


class ScoreEndpoint(PoolingEndpoint):
    tasks, body_type = ("score", "embed"), ScoreBody

    def __init__(self, service: PoolingService, model: str, body: ScoreBody) -> None:
        request = service.scoring_request(
            _texts(body.queries, "text_1"),
            _texts(body.documents, "text_2"),
            body.length_limit(service.plan.max_model_len),
            ("text_1", "text_2"),
            activate=body.use_activation is not False,
            instruction=body.instruction,
        )
        super().__init__(service, model, body, request)

    async def answer(self) -> Json:
        scores = enumerate((await self.service.arun(self.request)).tolist())
        return {
            "id": f"score-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": [{"index": index, "object": "score", "score": score} for index, score in scores],
            "usage": self.usage | {"completion_tokens": 0},
        }


def _texts(given: object, parameter: str) -> list[str]:
    """Each may also be an object with a `text`, as Cohere's and Jina's clients send it."""
    listed = given if isinstance(given, list) else [given]
    texts: list[Any] = [each.get("text", each) if isinstance(each, dict) else each for each in listed]
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            place = f"{parameter}[{index}]" if listed is given else parameter
            raise BadRequest(f"{place} is {brief(text)}.", 'Give a text, or {"text": ...}.', place)
    return texts
