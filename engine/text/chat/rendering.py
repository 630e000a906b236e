"""A conversation as the text of a prompt, by way of a Jinja template."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...errors import BadRequest
from ..options import TextOptions
from ..parsers.formats import CallFormat, Thinking
from ..tokenizer.escaping import SpecialTokenEscaper, unescaped
from .adapting import TemplateCapabilities, first_accepted
from .conversation import Conversation, Stage
from .messages import Message
from .probing import probe
from .template import ChatTemplate

# Marks where a continued message ends. Its space shows whether the template trims.
_END = "\ufdd2\ufdee\ufde3\ufdd7 "


@dataclass(frozen=True)
class PromptRenderer:
    template: ChatTemplate
    special_tokens: Mapping[str, str]
    escaper: SpecialTokenEscaper
    thinking: Thinking | None
    options: TextOptions

    @cached_property
    def _probed(self) -> tuple[TemplateCapabilities, CallFormat]:
        return probe(self._render, self.options)

    @property
    def call_format(self) -> CallFormat:
        return self._probed[1]

    def text(self, conversation: Conversation) -> tuple[str, Stage]:
        if self.thinking and conversation.begun.lstrip().startswith(self.thinking.opener):
            return self._begun_with_thought(conversation, self.thinking)
        messages = [self._thought_apart(message) for message in conversation.messages]
        escaped = self.escaper.conversation(replace(conversation, messages=messages))
        attempts = list(self._probed[0].plainer())
        attempts += [replace(capabilities, tools=False) for capabilities in attempts]
        text = first_accepted(self._render, escaped, attempts, self.call_format)
        if conversation.begun or not self.thinking or text.rstrip().endswith(self.thinking.closer):
            return text, "answering"
        return text, "thinking" if text.rstrip().endswith(self.thinking.opener) else "undecided"

    def _thought_apart(self, message: Message) -> Message:
        """Some clients send the assistant's reasoning back at the start of its content."""
        thinking, content = self.thinking, message.content.lstrip()
        if not thinking or message.role != "assistant" or not content.startswith(thinking.opener):
            return message
        content = content.removeprefix(thinking.opener).removeprefix(thinking.label)
        thought, closer, answer = content.partition(thinking.closer)
        return replace(message, reasoning=thought.strip(), content=answer.lstrip()) if closer else message

    def _begun_with_thought(self, conversation: Conversation, thinking: Thinking) -> tuple[str, Stage]:
        """Templates would close the thought, or leave it out."""
        earlier = conversation.messages[:-1] or [Message("user", "")]
        text, stage = self.text(replace(conversation, messages=earlier, continues=False))
        if stage == "thinking":
            text = text.rstrip().removesuffix(thinking.opener)
        begun = conversation.begun.lstrip().removeprefix(thinking.opener)
        thought, closer, answer = begun.partition(thinking.closer)
        text += thinking.opener + self.escaper.text(thought) + closer + self.escaper.text(answer)
        return text, "answering" if closer else "thinking"

    def _render(self, conversation: Conversation) -> str:
        if not conversation.continues:
            return unescaped(self.template.render(conversation, self.special_tokens))
        *earlier, last = conversation.messages
        marked = replace(conversation, messages=[*earlier, replace(last, content=last.content + _END)])
        rendered = unescaped(self.template.render(marked, self.special_tokens))
        text, end, rest = rendered.rpartition(_END.rstrip())
        if not end:
            found = "The model's chat template leaves out the last message, so it cannot be continued."
            raise BadRequest(found, "End with a message from the user.", "messages")
        return text if rest.startswith(" ") or not last.content.strip() else text.rstrip()
