"""Turns chats and prompts into requests that are checked, tokenised and known to fit. It needs no weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..checkpoint.config import Config
from ..checkpoint.formats.gguf.format import GgufFormat
from ..errors import BadRequest, brief
from ..events import OnProgress
from ..models.model import Model, other_vocabulary
from ..models.vision.finding import NoVision
from ..planning.plan import Plan
from ..sampling import Sampling, with_defaults
from ..scheduling.sequence import Picture
from ..text.chat.request import Chat, Schema
from ..text.generation_config import GenerationConfig, gguf_generation_config, read_generation_config
from ..text.options import TextOptions
from ..text.output import OutputProcessor
from ..text.output_factory import NewProcessor, OutputFactory
from ..text.parsers.harmony import with_harmony_ends
from ..text.pictures.prompting import PicturePrompts
from ..text.prompts import Prompts, Sight
from ..text.tokenizer.gguf import GgufTokenizer
from ..text.tokenizer.hugging_face import HuggingFaceTokenizer
from ..text.tokenizer.interface import Tokenizer, open_tokenizer

if TYPE_CHECKING:
    from ..text.structured.compiler import Grammar


@dataclass(frozen=True)
class Request:
    """Checked, and known to fit. Every protocol translates to this."""

    prompt: Sequence[int]
    sampling: Sampling
    max_tokens: int  # within the room that the context leaves
    make_output: Callable[[], OutputProcessor]
    prompt_logprobs: int | None = None  # as in `Job`
    grammar: "Grammar | None" = None  # the one that its output enforces
    group: object = None  # as in `Sequence`
    pictures: tuple[Picture, ...] = ()


@dataclass(eq=False)
class Frontend:
    model: Model
    plan: Plan
    prompts: Prompts
    generation: GenerationConfig
    outputs: OutputFactory
    pictures: PicturePrompts | None = None

    @property
    def sight(self) -> Sight | BadRequest:
        """For a model that takes no pictures, their refusal."""
        vision, name = self.model.vision, self.plan.model
        if self.pictures and self.plan.capacity.pictures:
            return Sight(self.pictures, self.plan.capacity.pictures)
        if not isinstance(vision, NoVision):
            vision = NoVision("Its vision tower was left out at the start.", "`llm doctor` says why.")
        return BadRequest(f"{name} cannot see pictures. {vision.cause}", vision.fix)

    def chat_request(self, chat: Chat, sampling: Sampling) -> Request:
        self._check_sampling(sampling)
        prompt = self.prompts.chat(chat, self.plan.max_model_len, self.sight)
        request = self._request(prompt.ids, sampling, self.outputs.chat(chat, prompt, sampling))
        return replace(request, pictures=prompt.pictures)

    def completion_request(
        self, prompt: str | Sequence[int], sampling: Sampling, *, schema: Schema | None = None
    ) -> Request:
        self._check_sampling(sampling)
        ids = self.prompts.completion(prompt, self.plan.max_model_len)
        return self._request(ids, sampling, self.outputs.completion(schema, sampling))

    def _check_sampling(self, sampling: Sampling) -> None:
        if not isinstance(sampling, Sampling):
            raise BadRequest(f"sampling is {brief(sampling)}.", "Give a Sampling.", "sampling")
        vocab_size = self.model.spec.vocab_size
        if (token := max(sampling.logit_bias or (), default=0)) >= vocab_size:
            fix = f"This model's token ids run from 0 to {vocab_size - 1}."
            raise BadRequest(f"logit_bias names the token {token}.", fix, "logit_bias")

    def _request(self, prompt: list[int], sampling: Sampling, make_output: NewProcessor) -> Request:
        sampling = with_defaults(sampling, self.generation.defaults)
        room = self.plan.max_model_len - len(prompt)
        max_tokens = min(room, sampling.max_tokens or room)
        return Request(prompt, sampling, max_tokens, make_output, grammar=make_output.grammar)


def open_frontend(model: Model, plan: Plan, options: TextOptions, on_progress: OnProgress) -> Frontend:
    vocab_size = model.spec.vocab_size
    drafts = (
        _some_tokens(model.draft, _open_text(model.draft, options, on_progress)[0]) if model.draft else []
    )
    tokenizer, generation = _open_text(model, options, on_progress)
    for (token, theirs), (_, ours) in zip(
        drafts, _some_tokens(model, tokenizer) if drafts else (), strict=False
    ):
        if model.draft and ours and theirs and ours != theirs:
            raise other_vocabulary(
                model, model.draft, f"its token {token} is {brief(theirs)}, not {brief(ours)}"
            )
    generation = replace(generation, eos_ids=with_harmony_ends(generation.eos_ids, tokenizer))
    outputs = OutputFactory(tokenizer, vocab_size, generation.eos_ids)
    prompts, tower = Prompts(tokenizer, vocab_size, options.template_kwargs), model.tower
    pictures = (
        PicturePrompts(tower, tokenizer) if tower and isinstance(tokenizer, HuggingFaceTokenizer) else None
    )
    return Frontend(model, plan, prompts, generation, outputs, pictures)


def _open_text(
    model: Model, options: TextOptions, on_progress: OnProgress
) -> tuple[Tokenizer, GenerationConfig]:
    checkpoint, vocab_size = model.checkpoint, model.spec.vocab_size
    if isinstance(stored := checkpoint.selection.tokenizer, GgufFormat):
        own = GgufTokenizer(checkpoint.name, checkpoint.source, stored, vocab_size, options)
        return own, gguf_generation_config(
            own, Config(checkpoint.name, checkpoint.sampling), options.generation
        )
    folder = checkpoint.source.fetch(checkpoint.small_files, on_progress)
    tokenizer = open_tokenizer(checkpoint.name, folder, checkpoint.selection, vocab_size, options)
    return tokenizer, read_generation_config(folder, checkpoint.config, tokenizer, options.generation)


def _some_tokens(model: Model, tokenizer: Tokenizer) -> list[tuple[int, str]]:
    """Enough to tell vocabularies apart. Control tokens, which fine-tunes rename, are left empty."""
    controls, ids = set(tokenizer.control_ids.values()), range(0, model.spec.vocab_size, 37)
    return [
        (at, "" if at in controls else tokenizer.shown_bytes_of(at).decode(errors="replace")) for at in ids
    ]
