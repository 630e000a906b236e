"""Tokenises texts to embed, and pairs to score. A text is never cut unless its caller asks."""

import re
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, models, pre_tokenizers

from ..checkpoint.sentence_transformers import Pipeline
from ..errors import BadCheckpoint, BadRequest, ContextExceeded, brief, check_unicode
from ..models.spec import ModelSpec
from ..planning.overhead import most_prompt_bytes

MOST_TEXTS = 2048  # in one request, as at OpenAI
# What Qwen3-Reranker was trained on. Clients of vLLM write it themselves, around the query and the document.
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the"
    ' Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_ANSWER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_WRITTEN_QUERY = re.compile(re.escape(_JUDGE) + r"<Instruct>: (.*?)\n<Query>: (.*?)\n?", re.DOTALL)

Encoded = tuple["array[int]", int]  # the ids, and how many of them have the token type 0


@dataclass(frozen=True)
class Limit:
    tokens: int
    cuts: bool  # if not, a longer text is refused
    how_to_cut: str  # in the caller's terms


class PoolingInputs:
    def __init__(self, name: str, inner: Any, spec: ModelSpec, pipeline: Pipeline) -> None:
        """`inner` is a `tokenizers.Tokenizer`."""
        assert spec.pooling
        self._name, self._inner, self._spec, self._pipeline = name, inner, spec, pipeline
        inner.no_truncation()
        inner.no_padding()
        self.answer_ids = [*map(self._answer_id, spec.pooling.answers)]
        self._judges = bool(spec.pooling.labels and not spec.encoder)
        if self._judges and inner.token_to_id("<|im_start|>") is None:
            found = f"{name} is a reranker that needs a prompt, and snugllm knows only Qwen3-Reranker's."
            raise BadCheckpoint(found, "Choose a cross-encoder, or Qwen3-Reranker.")
        self._around = [inner.encode(each, add_special_tokens=False).ids for each in (_JUDGE, _ANSWER)]
        _keep_text_as_text(inner)
        self._lowers = pipeline.transformer.boolean("do_lower_case")
        self._lock = threading.Lock()  # one text at a time, since the plan budgets memory for one

    def texts(
        self, inputs: Sequence[str | Sequence[int]], limit: Limit, parameter: str, prompt_name: str = ""
    ) -> list[Encoded]:
        check_count(inputs, parameter)
        prompt, encoded = self._prompt(prompt_name), []
        for index, text in enumerate(inputs):
            place = f"{parameter}[{index}]" if inputs[1:] else parameter
            if isinstance(text, str):
                encoded.append(self._finished([self._encode(text, limit, place, prompt)], limit, place))
            else:
                encoded.append(self._given(text, limit, place))
        return encoded

    def pairs(
        self,
        pairs: Sequence[tuple[str, str]],
        limit: Limit,
        parameters: tuple[str, str],
        instruction: str = "",
    ) -> list[Encoded]:
        check_count(pairs, parameters[1])
        if instruction and not self._judges:
            raise BadRequest(f"{self._name} takes no instruction.", "Leave it out.", "instruction")
        encoded = []
        for index, (query, document) in enumerate(pairs):
            place = f"{parameters[1]}[{index}]" if pairs[1:] else parameters[1]
            _check_text(query, parameters[0])
            if self._judges:
                encoded.append(self._question(query, _check_text(document, place), instruction, limit, place))
            else:
                parts = [self._encode(query, limit, parameters[0]), self._encode(document, limit, place)]
                encoded.append(self._finished(parts, limit, place))
        return encoded

    def _prompt(self, name: str) -> str:
        prompts, pooling = self._pipeline.model.section("prompts"), self._pipeline.modules.get("Pooling")
        if name and name not in prompts.values:
            fix = f"Choose from {', '.join(prompts.values)}." if prompts.values else "Leave it out."
            raise BadRequest(f"{self._name} has no prompt called {brief(name)}.", fix, "prompt_name")
        prompt = prompts.text(name or self._pipeline.model.text("default_prompt_name", ""), "")
        if prompt and pooling and not pooling.boolean("include_prompt", True):
            found = f"{self._name} leaves its prompts out of the pooling, which snugllm cannot."
            raise BadRequest(found, "Leave prompt_name out, or choose another model.", "prompt_name")
        return prompt

    def _encode(self, text: str, limit: Limit, place: str, prompt: str = "") -> Any:
        """Without special tokens. Memory is bounded by cutting or refusing a huge text first."""
        content, most_bytes = _check_text(text, place).encode(), most_prompt_bytes(limit.tokens)
        if len(content) > most_bytes and not limit.cuts:
            raise _too_long(place, f"over {most_bytes:,} bytes", limit)
        text = prompt + content[:most_bytes].decode(errors="ignore")
        with self._lock:  # unlike `encode`, the batch call releases the GIL
            return self._inner.encode_batch_fast(
                [text.lower() if self._lowers else text], add_special_tokens=False
            )[0]

    def _finished(self, parts: list[Any], limit: Limit, place: str) -> Encoded:
        """With the tokenizer's special tokens. Of a pair, the longer part is cut first."""
        added = self._inner.num_special_tokens_to_add(len(parts) > 1)
        room = self._room(sum(map(len, parts)), added, limit, place)
        *shorter, longer = sorted(parts, key=len)
        for part in shorter:
            _cut(part, room // 2)
        _cut(longer, room - sum(map(len, shorter)))
        whole = self._inner.post_process(*parts)
        if not whole.ids:
            raise BadRequest(f"{place} has no tokens.", "Give some text.", place)
        return self._checked(whole.ids, place), whole.type_ids.count(0)

    def _question(self, query: str, document: str, instruction: str, limit: Limit, place: str) -> Encoded:
        if written := _WRITTEN_QUERY.fullmatch(query):
            instruction, query = written.groups()
            document = document.removeprefix("<Document>: ").removesuffix(_ANSWER)
        text = f"<Instruct>: {instruction or _USUAL_INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
        (before, after), ids = self._around, self._encode(text, limit, place).ids
        ids = [*before, *ids[: self._room(len(ids), len(before) + len(after), limit, place)], *after]
        return self._checked(ids, place), len(ids)

    def _given(self, ids: Sequence[int], limit: Limit, place: str) -> Encoded:
        if not isinstance(ids, Sequence) or not ids or not all(type(token) is int for token in ids):
            raise BadRequest(f"{place} is {brief(ids)}.", "Give a text, or a list of token ids.", place)
        if not 0 <= min(ids) <= max(ids) < self._spec.vocab_size:
            raise BadRequest(
                f"{place} has a token id outside this model's 0 to {self._spec.vocab_size - 1}.",
                "Send text. LangChain sends OpenAI's ids unless it has check_embedding_ctx_length=False.",
                place,
            )
        return array("i", kept := ids[: self._room(len(ids), 0, limit, place)]), len(kept)

    def _room(self, tokens: int, added: int, limit: Limit, place: str) -> int:
        if tokens + added > limit.tokens and not limit.cuts:
            raise _too_long(place, f"{tokens + added:,} tokens", limit)
        if tokens + added > limit.tokens <= added:
            found = (
                f"{place} cannot be cut to a length of {limit.tokens}, since the model adds {added} tokens."
            )
            raise BadRequest(found, f"Allow more than {added}.", place)
        return limit.tokens - added

    def _checked(self, ids: list[int], place: str) -> "array[int]":
        if max(ids) >= self._spec.vocab_size:
            raise BadRequest(f"{place} has a token that the model has no embedding for.", "Reword it.", place)
        return array("i", ids)

    def _answer_id(self, answer: int | str) -> int:
        token = answer if isinstance(answer, int) else self._inner.token_to_id(answer)
        if token is None or token >= self._spec.vocab_size:
            fix = """Name its answers, as in --hf-overrides '{"classifier_from_token": ["no", "yes"]}'."""
            raise BadCheckpoint(f"{self._name} has no token {brief(answer)} to answer with.", fix)
        return int(token)


def check_count(inputs: Sequence[object], parameter: str) -> None:
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Sequence):
        raise BadRequest(f"{parameter} is {brief(inputs)}.", "Give a list.", parameter)
    if not inputs:
        raise BadRequest(f"{parameter} is empty.", "Give at least one text.", parameter)
    if len(inputs) > MOST_TEXTS:
        found = f"{parameter} has {len(inputs):,} texts, and the limit is {MOST_TEXTS:,}."
        raise BadRequest(found, "Send them in several requests.", parameter)


def _keep_text_as_text(inner: Any) -> None:
    """Even where it looks like a special token. A Unigram model has those as pieces too, so they are cut."""
    inner.encode_special_tokens = True
    specials = [token.content for token in inner.get_added_tokens_decoder().values() if token.special]
    if isinstance(inner.model, models.Unigram) and specials:
        firsts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in specials)
        split = pre_tokenizers.Split(Regex(firsts), "merged_with_previous")
        inner.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [inner.pre_tokenizer]), split])


def _check_text(text: object, place: str) -> str:
    if not isinstance(text, str) or not text:
        raise BadRequest(f"{place} is {'empty' if text == '' else brief(text)}.", "Give some text.", place)
    return check_unicode(text, place)


def _cut(encoding: Any, tokens: int) -> None:
    """`truncate` keeps the rest in pieces of that size, and `post_process` would pair each with each."""
    if len(encoding) > tokens:
        encoding.truncate(tokens + 1)
        encoding.truncate(tokens)


def _too_long(place: str, size: str, limit: Limit) -> ContextExceeded:
    found = f"This model's maximum context length is {limit.tokens} tokens, but {place} comes to {size}."
    return ContextExceeded(found, f"Split the text into smaller chunks, or {limit.how_to_cut}.", place)
