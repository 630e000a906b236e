"""What the embedding, rerank and score routes share."""

from typing import Annotated, Any

from pydantic import Field

from ...errors import BadRequest
from ...service.pooling import PoolingRequest, PoolingService
from ...text.pooling_inputs import Limit
from ...units import MIB
from ..bodies import Body, BodyLimit
from ..endpoint import DirectEndpoint, Parsed
from ..failures import BodyTooLarge

_MOST_BODY_BYTES = 8 * MIB
_PARSED_AS_CONTEXT = 1 << 18  # which allows 590,000 JSON values, such as token ids


class PoolingBody(Body):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # vLLM's; -1 is the model's limit
    truncate: bool = False  # Ollama's and Jina's
    use_activation: bool | None = None

    def length_limit(self, context_tokens: int) -> Limit:
        asked = self.truncate_prompt_tokens
        if asked is not None and not (asked == -1 or 0 < asked <= context_tokens):
            fix = f"Give a number from 1 to this model's limit of {context_tokens}, or -1 for that limit."
            raise BadRequest(f"truncate_prompt_tokens is {asked}.", fix, "truncate_prompt_tokens")
        tokens = asked if asked and asked > 0 else context_tokens
        return Limit(
            tokens, self.truncate or asked is not None, 'send "truncate_prompt_tokens": -1 to cut it'
        )


class PoolingEndpoint(DirectEndpoint):
    def __init__(self, service: PoolingService, model: str, body: Any, request: PoolingRequest) -> None:
        super().__init__(service, model, body)
        self.service, self.request = service, request
        self.input_tokens, self.size_bytes = request.tokens, request.size_bytes

    @classmethod
    def limit(cls, context_tokens: int) -> BodyLimit:
        found = f"The request has over the {_MOST_BODY_BYTES:,} bytes allowed."
        return BodyLimit(_MOST_BODY_BYTES, BodyTooLarge(found, "Send fewer texts at once."))

    @classmethod
    def parse(cls, content: bytes, content_type: str, context_tokens: int) -> Parsed:
        return super().parse(content, content_type, _PARSED_AS_CONTEXT)

    @property
    def usage(self) -> dict[str, int]:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self.input_tokens)
