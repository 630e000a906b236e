"""From what a caller sends to token ids that are known to fit."""

from collections.abc import Sequence

from ..checkpoint.source import Folder, read_config
from ..errors import BadRequest, ContextExceeded, brief, check_unicode
from ..planning.runtime_share import most_prompt_bytes
from .messages import Messages, alternating, plain_messages
from .template import ChatTemplate, named_tokens, template_source
from .tokenizer import Tokenizer


class Prompts:
    def __init__(self, name: str, folder: Folder, vocabulary: int) -> None:
        self._name, self._vocabulary = name, vocabulary
        config = read_config(folder, "tokenizer_config.json")
        self.tokenizer = tokenizer = Tokenizer(folder, config)
        self.named_tokens = named_tokens(folder, config)
        source = template_source(folder, config)
        self._template = ChatTemplate(source, self.named_tokens) if source else None
        # Markers such as <think> are not flagged as special, but a template that writes one gives it
        # power. The assistant writes them and system prompts describe them; a user only quotes them.
        self._defuse = tokenizer.defuser(lambda _: False)
        self._defuse_user = tokenizer.defuser(lambda text: text[:1] in "<[" and text in (source or ""))

    def chat(self, messages: Messages, context_tokens: int) -> list[int]:
        """Only the template can write a control token."""
        template, plain = self._template, plain_messages(messages)
        if template is None:
            raise BadRequest(
                f"{self._name} has no chat template, so it is probably a base model.",
                "Use its instruct version, or ask `llm serve` for /v1/completions.",
                "messages",
            )
        for message in plain:
            defuse = self._defuse_user if message["role"] == "user" else self._defuse
            message["content"] = defuse(message["content"])
        try:
            text = template.render(plain)
        except BadRequest:
            text = template.render(alternating(plain))
        return self._encode(text, context_tokens, "messages")

    def completion(self, prompt: str | Sequence[int], context_tokens: int) -> list[int]:
        """A raw prompt is the caller's own template, so control tokens in it count."""
        if isinstance(prompt, str):
            return self._encode(check_unicode(prompt, "prompt"), context_tokens, "prompt")
        if not isinstance(prompt, list | tuple | range):
            raise BadRequest(f"prompt is {brief(prompt)}.", "Give a text, or a list of token ids.", "prompt")
        return self._checked(list(prompt), context_tokens, "prompt")

    def _encode(self, text: str, context_tokens: int, parameter: str) -> list[int]:
        if self.tokenizer.surely_exceeds(text, context_tokens):
            raise _too_long(context_tokens, f"{len(text):,} characters, which is more", parameter)
        # Runs of one character make few tokens, but cost the tokenizer memory by the byte.
        if len(text.encode()) > (most_bytes := most_prompt_bytes(context_tokens)):
            raise _too_long(context_tokens, f"over the {most_bytes:,} bytes allowed for that", parameter)
        ids = self.tokenizer.encode(text, add_special_tokens=parameter == "prompt")
        return self._checked(ids, context_tokens, parameter)

    def _checked(self, ids: list[int], context_tokens: int, parameter: str) -> list[int]:
        if not ids:
            raise BadRequest("The prompt is empty.", "Give at least one token.", parameter)
        if len(ids) >= context_tokens:
            raise _too_long(context_tokens, f"{len(ids)} and the reply needs at least one", parameter)
        for token in ids:
            if type(token) is not int or not 0 <= token < self._vocabulary:
                fix = f"This model's token ids are plain ints from 0 to {self._vocabulary - 1}."
                raise BadRequest(f"The prompt holds the token {brief(token)}.", fix, parameter)
        return ids


def _too_long(context_tokens: int, found: str, parameter: str) -> ContextExceeded:
    # Agents recognise OpenAI's opening words, and shorten their history when they see them.
    return ContextExceeded(
        f"This model's maximum context length is {context_tokens} tokens, but the prompt has {found}.",
        "Shorten it; `llm doctor` says whether a larger --max-model-len is possible.",
        parameter,
    )
