"""Prepares a conversation for gpt-oss's chat template, which takes less than clients send."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..json_values import to_json
from ..parsers.formats import HARMONY
from .adapting import joined, text_as_reasoning
from .conversation import CheckedChat
from .messages import ChatMessage
from .request import Tool

# The model was trained on low, medium and high, and always reasons.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def for_harmony(conversation: CheckedChat) -> CheckedChat:
    values = dict(conversation.template_kwargs)
    if (effort := values.pop("reasoning_effort", conversation.effort)) is not None:
        values["reasoning_effort"] = _EFFORTS.get(str(effort), str(effort))
    tools = [_with_text_defaults(tool) for tool in conversation.tools]
    messages = list(_calls_with_results(conversation.messages, conversation.continues))
    return replace(conversation, messages=messages, tools=tools, template_kwargs=values, effort=None)


def _calls_with_results(messages: Sequence[ChatMessage], continues: bool) -> Iterator[ChatMessage]:
    """The template shows one call of a message, and names a result after the call before it."""
    runs = [list(run) for _, run in groupby(messages[: len(messages) - continues], lambda each: each.role)]
    for run, after in zip(runs, [*runs[1:], []], strict=False):
        if run and run[0].role == "tool":  # what is left of them answers no call
            yield ChatMessage("user", "\n".join(HARMONY.result.format(content=each.content) for each in run))
        elif any(message.calls for message in run):
            yield from _answered(text_as_reasoning(joined(run)), after)
        else:
            yield from run
    yield from messages[len(messages) - continues :]


def _answered(turn: ChatMessage, after: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Each call of a turn and its result, which is taken out of `after`."""
    results = defaultdict[str, deque[ChatMessage]](deque)
    ids = {call.id for call in turn.calls}
    if after and after[0].role == "tool":
        for result in after:
            results[result.call_id if result.call_id in ids else ""].append(result)
        after.clear()
    for place, call in enumerate(turn.calls):
        yield replace(turn, calls=(call,), reasoning="" if place else turn.reasoning)
        if found := results[call.id] or results[""]:  # where the ids do not match, the order decides
            yield replace(found.popleft(), name=call.name, call_id=call.id)
    after[:0] = [result for left in results.values() for result in left]


def _with_text_defaults(tool: Tool) -> Tool:
    """The template fails on the default of an `enum` or a `oneOf` unless that is a string."""

    def mended(schema: Any) -> Any:
        if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
            return schema
        is_choice = schema.get("enum") or schema.get("oneOf")
        return schema | {"default": to_json(schema["default"])} if is_choice else schema

    if not isinstance(named := tool.parameters.get("properties"), dict):
        return tool
    properties = {name: mended(schema) for name, schema in named.items()}
    return replace(tool, parameters={**tool.parameters, "properties": properties})
