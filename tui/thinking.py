"""Turns a model's thinking off or on, in whichever way its chat template allows."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..engine.errors import BadRequest
from ..engine.text.chat.request import Chat
from ..engine.text.parsers.formats import ANALYSIS

if TYPE_CHECKING:
    from ..engine.service.frontend import Frontend

LABELS: dict[object, str] = {None: "default", True: "on", False: "off"}
STILL_THINKS = "This model thinks even with thinking off."
_SWITCHES = ("enable_thinking", "thinking")  # DeepSeek's is the second


def switched(typed: str, current: bool | None) -> bool | None:
    """The setting after `/think`, which alone turns it off, or on again."""
    if not typed:
        return current is False
    for value in (None, True, False):
        if typed.lower() == LABELS[value]:
            return value
    raise BadRequest(f"Thinking cannot be {typed}.", "Give /think on, /think off or /think default.")


def described(thinking: bool | None, frontend: "Frontend | None") -> str:
    if frontend and not frontend.prompts.tokenizer.thinking:
        return f"This model does not think. For one that does, thinking is set to {LABELS[thinking]}."
    return "The model decides whether to think." if thinking is None else f"Thinking is {LABELS[thinking]}."


def with_thinking(frontend: "Frontend", chat: Chat, thinking: bool | None, *, has_thought: bool) -> Chat:
    """`has_thought` says that this model has been seen to reason, which its markers alone do not prove."""
    if thinking is None:
        return chat
    markers = frontend.prompts.tokenizer.thinking
    values: dict[str, Any] = dict.fromkeys(_SWITCHES, thinking)
    if not thinking:
        values |= {"reasoning_effort": "low"} if markers == ANALYSIS else {"thinking_budget": 0}
    told = replace(chat, template_kwargs=values)
    if thinking or not markers or markers == ANALYSIS:
        return told
    render = partial(frontend.prompts.chat, context_tokens=frontend.plan.max_model_len, sight=frontend.sight)
    prompt, on = render(told), replace(chat, template_kwargs=dict.fromkeys(_SWITCHES, True))
    opens_its_own = has_thought and prompt.stage == "undecided" and prompt.ids == render(on).ids
    if not (prompt.stage == "thinking" or opens_its_own):
        return told
    # The template has no switch, so the reply starts after an empty thought.
    closed = {"role": "assistant", "content": f"{markers.opener}{markers.label}\n\n{markers.closer}\n\n"}
    return replace(told, messages=[*chat.messages, closed], continues=True)
