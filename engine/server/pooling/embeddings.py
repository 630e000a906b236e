"""`/v1/embeddings`, in OpenAI's shape."""

import base64
import time
import uuid
from typing import Any, Literal

from ...runtime.pooling_runner import Rows
from ...service.pooling import PoolingService
from ..wire import Json
from .endpoint import PoolingBody, PoolingEndpoint


class EmbeddingsBody(PoolingBody):
    unsupported = {  # noqa: RUF012
        "messages": (),
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "truncation_side": ("right",),
    }

    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str = ""


class EmbeddingsEndpoint(PoolingEndpoint):
    tasks, body_type = ("embed",), EmbeddingsBody

    def __init__(self, service: PoolingService, model: str, body: EmbeddingsBody) -> None:
        is_one = not isinstance(body.input, list) or (body.input and isinstance(body.input[0], int))
        request = service.embedding_request(
            [body.input] if is_one else body.input,
            body.length_limit(service.plan.max_model_len),
            "input",
            dimensions=body.dimensions,
            normalise=body.normalize if body.use_activation is None else body.use_activation,
            prompt_name=body.prompt_name,
        )
        super().__init__(service, model, body, request)
        self._written = _as_base64 if body.encoding_format == "base64" else _as_numbers

    async def answer(self) -> Json:
        rows = enumerate(await self.service.arun(self.request))
        return {
            "id": f"embd-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "data": (
                {"object": "embedding", "index": at, "embedding": self._written(row)} for at, row in rows
            ),
            "usage": self.usage,
        }


def _as_base64(row: Rows) -> object:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def _as_numbers(row: Rows) -> object:
    return row.tolist()
