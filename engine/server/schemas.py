"""The types of OpenAI's request bodies. Ranges and messages are checked by the engine, for every caller."""

from dataclasses import fields
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ...kernels.layouts import MAX_TOP_LOGPROBS
from ..errors import BadRequest, brief
from ..sampling import Sampling

MAX_CHOICES = 128

# Fields that would change the answer, with the values that do not. Other unknown fields are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "bad_words": ([],),
    **dict.fromkeys(("best_of", "typical_p", "repeat_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("allowed_token_ids", "add_special_tokens", "logits_processors", "grammar"), ()),
    "min_tokens": (0,),
    "suffix": ("",),
    **dict.fromkeys(
        ("echo", "continue_final_message", "include_stop_str_in_output", "use_beam_search"), (False,)
    ),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "chat_template", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Generate(_Strict):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: Any = ()
    ignore_eos: bool = False

    def refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        for name, harmless in _UNSUPPORTED.items():
            unused = name == "tools" and extra.get("tool_choice") == "none"
            if name in extra and extra[name] not in harmless and not unused:
                raise BadRequest(f"This version of snugllm does not support {name}.", "Leave it out.", name)

    def _sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        for key in self.logit_bias:
            if not key.isdecimal() or len(key) > 10:
                raise BadRequest(f"logit_bias has the key {brief(key)}.", "Keys are token ids.", "logit_bias")
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        translated: dict[str, Any] = {"max_tokens": max_tokens, "logprobs": logprobs, "logit_bias": biases}
        alike = {each.name: getattr(self, each.name) for each in fields(Sampling)}
        return Sampling(**alike | translated)


class Chat(Generate):
    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise BadRequest(
                "top_logprobs is set, but logprobs is not.", "Set logprobs to true.", "top_logprobs"
            )
        return self._sampling(
            self.max_completion_tokens or self.max_tokens, self.top_logprobs if self.logprobs else None
        )


class Completion(Generate):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None

    def sampling(self) -> Sampling:
        return self._sampling(self.max_tokens, self.logprobs)

    def prompts(self) -> list[Any]:
        """A text, a list of token ids, or a list of either."""
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts: list[Any] = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadRequest(f"That is more than {MAX_CHOICES} completions.", "Send fewer at once.", "prompt")
        return prompts
