"""Renders a conversation as prompt text, with a Jinja chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ...errors import BadRequest
from ..options import TextOptions
from ..parsers.formats import ANALYSIS, END, RETURN, ThinkingFormat, ToolFormat
from ..tokenizer.escaping import SpecialTokenEscaper, unescaped
from .adapting import TemplateCapabilities, first_accepted
from .conversation import CheckedChat, ThinkingStage
from .efforts import ThinkingControls
from .harmony import for_harmony
from .messages import ChatMessage
from .probing import probe, reasoning_key, thinking_controls, thinking_format
from .template import ChatTemplate

# Marks where a continued message ends. Its space shows whether the template trims.
_END = "\ufdd2\ufdee\ufde3\ufdd7 "


def thinking_shown(template: ChatTemplate, special_tokens: Mapping[str, str]) -> ThinkingFormat | None:
    if not re.search("(?i)think|thought|reason", template.source):  # which spares most models the trials
        return None
    return thinking_format(lambda key: lambda trial: template.render(trial, special_tokens, key))


@dataclass(frozen=True)
class PromptRenderer:
    template: ChatTemplate
    special_tokens: Mapping[str, str]
    escaper: SpecialTokenEscaper
    thinking: ThinkingFormat | None
    options: TextOptions

    @cached_property
    def _probed(self) -> tuple[TemplateCapabilities, ToolFormat]:
        return probe(self._render, self.options)

    @cached_property
    def _controls(self) -> ThinkingControls:
        return thinking_controls(self._render, self.template.source)

    @cached_property
    def _reasoning_key(self) -> str:
        if self.template.is_harmony:
            return "thinking"
        return reasoning_key(lambda key: partial(self._filled, reasoning_key=key))

    @property
    def call_format(self) -> ToolFormat:
        return self._probed[1]

    def text(self, conversation: CheckedChat) -> tuple[str, ThinkingStage]:
        if self.template.is_harmony:
            text = self._adapted(for_harmony(conversation))
            # Only training shows a model <|return|>.
            return text.removesuffix(RETURN) + END * text.endswith(RETURN), "undecided"
        if conversation.effort or conversation.template_kwargs:
            values = self._controls.values(conversation.effort, conversation.template_kwargs)
            conversation = replace(conversation, template_kwargs=values, effort=None)
        if self.thinking == ANALYSIS:  # its markers are never a client's to write
            return self._adapted(conversation), "undecided"
        if self.thinking and conversation.reply_prefix.lstrip().startswith(self.thinking.opener):
            return self._with_thought(conversation, self.thinking)
        messages = [self._split_reasoning(message) for message in conversation.messages]
        text = self._adapted(conversation := replace(conversation, messages=messages))
        if conversation.reply_prefix or not self.thinking or text.rstrip().endswith(self.thinking.closer):
            return text, "answering"
        return text, "thinking" if self._leaves_open(text, conversation, self.thinking) else "undecided"

    def _leaves_open(self, text: str, conversation: CheckedChat, thinking: ThinkingFormat) -> bool:
        """Whether the prompt ends inside a thought, which the template may have begun for the model."""
        before, opener, rest = text.rpartition(thinking.opener)
        if not opener or thinking.closer in rest:
            return False
        if rest.strip() in ("", thinking.label.strip()):
            return True
        # An opener in a message or an instruction is only mentioned. In the generation prompt, it counts.
        return not self._adapted(replace(conversation, closed=True)).startswith(before + opener)

    def _adapted(self, conversation: CheckedChat) -> str:
        attempts = list(self._probed[0].plainer())
        attempts += [replace(capabilities, tools=False) for capabilities in attempts]
        escaped = self.escaper.conversation(conversation)
        escaped = replace(escaped, messages=[self._with_markers(each) for each in escaped.messages])
        return first_accepted(self._render, escaped, attempts, self.call_format)

    def _with_markers(self, message: ChatMessage) -> ChatMessage:
        """Writes a system prompt's thinking parts between the model's own markers."""
        thinking = self.thinking
        if not message.parts or not thinking or thinking == ANALYSIS:
            return message
        start, end = thinking.opener + thinking.label, thinking.closer
        texts = (start + p.text + end * p.closed if p.thinking else p.text for p in message.parts)
        return replace(message, content="".join(texts))

    def _split_reasoning(self, message: ChatMessage) -> ChatMessage:
        """Some clients send the assistant's reasoning back at the start of its content."""
        thinking, content = self.thinking, message.content.lstrip()
        if not thinking or message.role != "assistant" or not content.startswith(thinking.opener):
            return message
        content = content.removeprefix(thinking.opener).removeprefix(thinking.label)
        thought, closer, answer = content.partition(thinking.closer)
        return replace(message, reasoning=thought.strip(), content=answer.lstrip()) if closer else message

    def _with_thought(self, conversation: CheckedChat, thinking: ThinkingFormat) -> tuple[str, ThinkingStage]:
        """Appends a reply prefix that opens with reasoning. Templates would close that, or drop it."""
        earlier = conversation.messages[:-1] or [ChatMessage("user", "")]
        text, stage = self.text(replace(conversation, messages=earlier, continues=False))
        if stage == "thinking":
            text = text.rpartition(thinking.opener)[0]
        prefix = conversation.reply_prefix.lstrip().removeprefix(thinking.opener)
        thought, closer, answer = prefix.partition(thinking.closer)
        text += thinking.opener + self.escaper.text(thought) + closer + self.escaper.text(answer)
        return text, "answering" if closer else "thinking"

    def _filled(self, conversation: CheckedChat, reasoning_key: str) -> str:
        return unescaped(self.template.render(conversation, self.special_tokens, reasoning_key))

    def _render(self, conversation: CheckedChat) -> str:
        has_reasoning = any(message.reasoning for message in conversation.messages)
        key = self._reasoning_key if has_reasoning else "reasoning"
        if not conversation.continues:
            return self._filled(conversation, key)
        *earlier, last = conversation.messages
        marked = replace(conversation, messages=[*earlier, replace(last, content=last.content + _END)])
        rendered = self._filled(marked, key)
        text, end, rest = rendered.rpartition(_END.rstrip())
        if not end:
            found = "The model's chat template leaves out the last message, so it cannot be continued."
            raise BadRequest(found, "End with a message from the user.", "messages")
        return text if rest.startswith(" ") or not last.content.strip() else text.rstrip()
