"""OpenAI's completions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, NonNegativeInt

from ...errors import BadRequest
from ...service.frontend import Request
from ...service.service import Service
from ..fields import NO_LIMIT
from ..outputs import Reply
from ..wire import Json
from .choices import MAX_CHOICES, ChoicesBody, ChoicesEndpoint
from .tokenize import decoded, encoded

# The engine gathers a prompt's logprobs as Python objects, of about 100 bytes each and 300 more a token.
MAX_PROMPT_LOGPROBS = 1 << 18
# Some clients give `logprobs` the type that it has in chat.
_OR_BOOLEAN = BeforeValidator(lambda given: None if given is False else 0 if given is True else given)


class CompletionBody(ChoicesBody):
    unsupported: ClassVar = {**ChoicesBody.unsupported, "suffix": ("",)}

    prompt: Any
    max_tokens: Annotated[NonNegativeInt | None, NO_LIMIT] = 16
    logprobs: Annotated[int | None, _OR_BOOLEAN] = None
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        """A text, a list of token ids, or a list of either."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadRequest(f"That is more than {MAX_CHOICES} completions.", "Send fewer at once.", "prompt")
        return prompts


class CompletionsEndpoint(ChoicesEndpoint):
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, model: str, body: CompletionBody) -> None:
        super().__init__(service, model, body)
        only_prompt = body.max_tokens == 0
        sampling = body.sampling(1 if only_prompt else body.max_tokens, body.logprobs)
        schema = body.to_match()
        body.check_stop_conditions(service, constrained=schema is not None)
        self._has_logprobs = body.logprobs is not None
        self._echoes: list[bytes] = []
        for prompt in body.prompts():
            bare = isinstance(prompt, str) and not body.add_special_tokens
            source = encoded(service, prompt, add_special_tokens=False) if bare else prompt
            request = service.completion_request(source, sampling, schema=schema)
            request = replace(request, max_tokens=0) if only_prompt else request
            if body.echo:
                text = prompt if isinstance(prompt, str) else decoded(service, prompt)
                self._echoes.append(text.encode())
                request = _with_prompt_logprobs(request)
            self.ask_choices(request, body)
        self.keep(schema, self._echoes)
        self._offsets = [0] * len(self.requests)

    def content(self, index: int, reply: Reply, text: str, *, first: bool) -> Json:
        echo = self._echoes[index // self.n].decode() if self._echoes and first else None
        logprobs = self._logprobs(index, reply, echo) if self._has_logprobs else None
        ids = {"prompt_token_ids": self.requests[index].prompt} if first and self.returns_ids else {}
        return {"text": (echo or "") + text, "logprobs": logprobs, **ids}

    def _logprobs(self, index: int, reply: Reply, echo: str | None) -> Json:
        prompt = () if echo is None else self.requests[index].prompt
        unscored = [None] if prompt else []  # nothing comes before the first token
        if echo is not None:
            self._offsets[index] = len(echo)
        logprobs = (logprob for _, logprob, _ in chain(reply.prompt_logprobs, reply.logprobs))
        tops = (
            {self.token_str(other): value for other, value in (top | {token: logprob}).items()}
            for token, logprob, top in chain(reply.prompt_logprobs, reply.logprobs)
        )
        return {
            "tokens": map(self.token_str, chain(prompt, reply.token_ids)),
            "token_logprobs": chain(unscored, logprobs),
            "top_logprobs": chain(unscored, tops),
            "text_offset": chain(
                self._prompt_offsets(prompt, (echo or "").encode()),
                (self._advance(index, token) for token in reply.token_ids),
            ),
        }

    def _prompt_offsets(self, prompt: Sequence[int], text: bytes) -> Iterator[int]:
        """The tokenizer may have put a token, or a space, before the text."""
        tokenizer, start, offset = self.service.prompts.tokenizer, 0, 0
        for token in prompt:
            yield offset
            piece = tokenizer.bytes_of(token)
            if not text.startswith(piece, start):
                piece = tokenizer.shown_bytes_of(token).removeprefix(b" ")
            offset += _characters(text[start : start + len(piece)])
            start += len(piece)

    def _advance(self, index: int, token: int) -> int:
        """Where the token starts in its choice's text."""
        offset = self._offsets[index]
        self._offsets[index] += _characters(self.service.prompts.tokenizer.shown_bytes_of(token))
        return offset


def _with_prompt_logprobs(request: Request) -> Request:
    top_count = request.sampling.logprobs
    if top_count is not None and len(request.prompt) * (3 + top_count) > MAX_PROMPT_LOGPROBS:
        most = MAX_PROMPT_LOGPROBS // (3 + top_count)
        found = f"With logprobs of {top_count}, echo takes a prompt of up to {most:,} tokens."
        raise BadRequest(found, "Lower logprobs, or shorten the prompt.", "logprobs")
    return replace(request, prompt_logprobs=top_count)


def _characters(piece: bytes) -> int:
    """Counts the UTF-8 characters that begin in `piece`."""
    return sum(byte & 0xC0 != 0x80 for byte in piece)
