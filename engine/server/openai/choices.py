"""What OpenAI's chat completions and completions share, with vLLM's extra fields."""

# ruff: noqa: RUF012  (pydantic copies a default)

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from ...errors import BadRequest, brief
from ...sampling import Sampling
from ...service.frontend import Request
from ...service.service import Service
from ...text.chat.request import ChoiceSchema, Schema
from ..bodies import Fields, Items, parse_json
from ..failures import Failure
from ..fields import BY_TYPE, Object, PlainFormat, Sampled, shorthand
from ..generating import Streamable, token_str
from ..outputs import Reply
from ..wire import Json
from .stop_conditions import with_stop_conditions

MAX_CHOICES = 128
_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    rules: Annotated[Object, Field(alias="schema")] = {}

    @model_validator(mode="before")
    @classmethod
    def _not_a_schema_itself(cls, values: object) -> object:
        """Refuses a bare schema here, since its keywords would be ignored and any JSON would pass."""
        if isinstance(values, dict) and values.get("schema") is None and _KEYWORDS & values.keys():
            fix = 'Write it as {"name": NAME, "schema": SCHEMA}.'
            raise BadRequest("json_schema has no key called schema.", fix, "response_format.json_schema")
        return values


class NamedSchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def to_match(self) -> Schema:
        return self.json_schema.rules


GuidedJson = Annotated[Object, shorthand(lambda text: parse_json(text.encode(), 1 << 15, "The schema"))]
GuidedChoice = Annotated[Items[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class StructuredOutputs(Fields):
    unsupported: ClassVar = dict.fromkeys(("regex", "grammar", "structural_tag", "whitespace_pattern"), ())

    rules: Annotated[GuidedJson | None, Field(alias="json")] = None
    json_object: bool = False
    choice: GuidedChoice | None = None


class ChoicesBody(Sampled):
    unsupported: ClassVar = {
        **dict.fromkeys(("best_of", "typical_p", "repeat_penalty", "length_penalty"), (1,)),
        **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
        **dict.fromkeys(("allowed_token_ids", "prompt_logprobs", "truncate_prompt_tokens", "cache_salt"), ()),
        **dict.fromkeys(("grammar", "guided_regex", "guided_grammar", "prompt_embeds"), ()),
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
        "skip_special_tokens": (True,),
        "priority": (0,),
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    logit_bias: Object = {}
    stop: Annotated[Items[str], shorthand(lambda text: [text])] = []
    response_format: Annotated[PlainFormat | NamedSchemaFormat, BY_TYPE] | None = None
    # The rest are vLLM's.
    guided_json: GuidedJson | None = None
    guided_choice: GuidedChoice | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    min_tokens: int = Field(0, ge=0)
    stop_token_ids: Items[int] = Field([], max_length=64)
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        for key in self.logit_bias:
            if not key.isdecimal() or len(key) > 10:
                raise BadRequest(f"logit_bias has the key {brief(key)}.", "Keys are token ids.", "logit_bias")
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        return self.sampling_with(max_tokens=max_tokens, logprobs=logprobs, logit_bias=biases, stop=self.stop)

    def to_match(self) -> Schema | None:
        asked = (
            self.response_format and self.response_format.to_match(),
            self.guided_json,
            self.structured_outputs.rules,
            {"type": "object"} if self.structured_outputs.json_object else None,
            self.guided_choice and ChoiceSchema(enum=self.guided_choice),
            self.structured_outputs.choice and ChoiceSchema(enum=self.structured_outputs.choice),
        )
        schemas = [schema for schema in asked if isinstance(schema, dict)]
        if schemas[1:]:
            fix = "Keep one of response_format, guided_json, guided_choice and structured_outputs."
            raise BadRequest("There is more than one format.", fix, "response_format")
        return schemas[0] if schemas else None

    def check_stop_conditions(self, service: Service, *, constrained: bool) -> None:
        """Many clients name the model's own EOS tokens with every request, which changes nothing."""
        others = set(self.stop_token_ids) - service.generation.eos_ids
        for name, asked in (("min_tokens", self.min_tokens), ("stop_token_ids", others)):
            if constrained and asked:
                raise BadRequest(f"{name} cannot be used with tools or a format.", "Leave it out.", name)


class ChoicesEndpoint(Streamable):
    done_event = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, model: str, body: ChoicesBody) -> None:
        super().__init__(service, model, body)
        self.n, self.returns_ids = body.n, body.return_token_ids
        self._options, self._shows_stop = body.stream_options, body.include_stop_str_in_output
        self._begun: set[int] = set()
        self._head: Json = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def ask_choices(self, request: Request, body: ChoicesBody) -> None:
        self.ask(with_stop_conditions(self.service, request, body.min_tokens, body.stop_token_ids), self.n)

    @abstractmethod
    def content(self, index: int, reply: Reply, text: str, *, first: bool) -> Json:
        """The protocol's own part of a choice."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = (self._choice(index, reply) for index, reply in enumerate(replies))
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, *choices: Json) -> Json:
        chunk = self._head | {"choices": choices}
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats or not choices else None
        return chunk

    def events(self, index: int, reply: Reply) -> Iterator[Json]:
        if reply.parts or reply.finish_reason or reply.logprobs or self.returns_ids:
            yield self.chunk(self._choice(index, reply))

    def closing(self) -> Iterable[Json]:
        return [self.chunk()] if self._options.include_usage else []

    def failing(self, failure: Failure) -> Iterable[Json]:
        return [failure.for_openai()]

    def _choice(self, index: int, reply: Reply) -> Json:
        text = reply.joined("text") + (reply.stop_string or "") * self._shows_stop
        content = self.content(index, reply, text, first=index not in self._begun)
        self._begun.add(index)
        choice = {"index": index, **content, "finish_reason": reply.finish_reason}
        if reply.stop_string:
            choice["stop_reason"] = reply.stop_string
        return choice | ({"token_ids": reply.token_ids} if self.returns_ids else {})

    def _usage(self) -> Json:
        prompts = self.usages[:: self.n]  # each counts once, however many choices it has
        prompt, generated = sum(u.prompt for u in prompts), sum(u.generated for u in self.usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning for usage in self.usages)},
        }

    def token_str(self, token: int) -> str:
        return token_str(self.service.prompts.tokenizer.bytes_of(token))
