"""Rewrites a conversation so that a chat template with fewer capabilities loses none of it."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any, TypeVar

from ...errors import BadRequest
from ..json_values import to_json
from ..parsers.formats import ToolFormat
from .conversation import CheckedChat, tool_object
from .messages import ChatMessage, ToolCall
from .request import Tool

T = TypeVar("T")


class TemplateRefusal(BadRequest):
    """The chat template rejected this form of the conversation. It may accept a plainer one."""


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template can render."""

    system: bool = True
    system_at_any_end: bool = True  # some write it only into a user's message that comes last
    several_system: bool = False  # more than one system message at the start
    later_system: bool = True  # a system message in mid-conversation, kept in its place
    any_order: bool = True  # roles need not alternate
    tools: bool = True
    calls: bool = True
    parallel_tool_calls: bool = True
    results: bool = True
    call_ids: bool = True
    text_before_results: bool = True  # some put a tool call's text after its result, and end the turn
    hidden_parameters: frozenset[str] = frozenset()  # parameter names that it mistakes for schema keywords

    def plainer(self) -> Iterator["TemplateCapabilities"]:
        """These capabilities and then ever fewer, to try in turn while the template refuses."""
        yield self
        yield (fewer := replace(self, several_system=False, later_system=False, any_order=False))
        yield (fewer := replace(fewer, calls=False, results=False))
        yield replace(fewer, system=False)


def first_accepted(
    encode: Callable[[CheckedChat], T],
    conversation: CheckedChat,
    attempts: Sequence[TemplateCapabilities],
    call_format: ToolFormat,
) -> T:
    *earlier, last = dict.fromkeys(attempts)
    for capabilities in earlier:
        with suppress(TemplateRefusal):
            return encode(_adapted(conversation, capabilities, call_format))
    return encode(_adapted(conversation, last, call_format))


def _adapted(conversation: CheckedChat, can: TemplateCapabilities, call_format: ToolFormat) -> CheckedChat:
    first = takewhile(lambda message: message.role == "system", conversation.messages)
    leading = [replace(message, name="") for message in first]
    turns, tools = list(conversation.messages[len(leading) :]), conversation.tools
    if tools and not can.tools:
        leading, tools = [*leading, ChatMessage("system", _description(tools, call_format))], ()
    if can.hidden_parameters:
        tools = [_with_all_parameters(tool, can.hidden_parameters) for tool in tools]
    if call_format.parser == "mistral":
        turns = [_with_short_ids(turn) for turn in turns]
    if not (can.call_ids and can.calls and can.results):
        turns = _results_in_order(turns)
    if can.calls and not can.parallel_tool_calls:
        turns = _one_call_a_turn(turns)
    if can.calls and not can.text_before_results:
        # Only after the last user message, because templates drop earlier reasoning.
        asked = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        turns[asked:] = map(text_as_reasoning, turns[asked:])
    if not can.calls:
        turns = [_calls_as_text(turn, call_format) for turn in turns]
    if not can.results:
        turns = _results_as_text(turns, call_format)
    if leading and not can.several_system:
        leading = [ChatMessage("system", "\n\n".join(message.content for message in leading))]
    turns[:0] = leading
    keep_first = can.system and (can.system_at_any_end or turns[-1].role in ("user", "system"))
    if not (keep_first and can.later_system):
        turns = _system_folded(turns, keep_first=keep_first)
    if not can.any_order:
        turns = _alternating(turns)
    return replace(conversation, messages=turns, tools=tools)


def _description(tools: Sequence[Tool], call_format: ToolFormat) -> str:
    # A small model copies the schema's first key into its arguments, unless that key is `type`.
    ordered = (replace(tool, parameters={"type": "object", **tool.parameters}) for tool in tools)
    listed = "\n".join(to_json(tool_object(tool)) for tool in ordered)
    example = call_format.write([ToolCall("", "tool_name", {"argument_name": "value"})])
    return (
        f"You have access to the following tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call a tool, reply in exactly this format, with no other text:\n{example}\n"
        "You will then be given the result. When you have it, or need no tool, answer in plain text."
    )


def _with_all_parameters(tool: Tool, hidden: frozenset[str]) -> Tool:
    """If the template would drop a parameter, the whole schema is added to the tool's description."""
    unread: list[Any] = [tool.parameters]
    while unread:
        schema = unread.pop()
        if isinstance(schema, dict) and isinstance(named := schema.get("properties", {}), dict):
            if not hidden.isdisjoint(named):
                whole = f"All parameters, as a JSON schema: {to_json(tool.parameters)}"
                return replace(tool, description=f"{tool.description}\n\n{whole}".lstrip())
            unread += [*named.values(), schema.get("items")]
    return tool


def _with_short_ids(turn: ChatMessage) -> ChatMessage:
    """Mistral's models know only tool call ids of nine letters or digits."""

    def short(call_id: str) -> str:
        fits = re.fullmatch(r"([A-Za-z0-9]{9})?", call_id)
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in turn.calls)
    return replace(turn, calls=calls, call_id=short(turn.call_id))


def _runs(turns: list[ChatMessage]) -> Iterator[tuple[str, list[ChatMessage]]]:
    return ((role, list(run)) for role, run in groupby(turns, lambda turn: turn.role))


def _results_in_order(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Sorts tool results by their calls: without ids, only a result's position says which it answers."""
    ordered: list[ChatMessage] = []
    for role, run in _runs(turns):
        if role == "tool" and ordered:
            places = {call.id: place for place, call in enumerate(ordered[-1].calls)}
            run.sort(key=lambda result: places.get(result.call_id, len(places)))
        ordered += run
    return ordered


def _one_call_a_turn(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Splits parallel tool calls into one turn each, followed by its own result."""
    split: list[ChatMessage] = []
    waiting: list[ToolCall] = []  # in reverse order

    def next_call() -> ChatMessage:
        return ChatMessage("assistant", "", calls=(waiting.pop(),))

    for turn in turns:
        while waiting and (turn.role != "tool" or split[-1].role == "tool"):
            split.append(next_call())
        if turn.calls:
            waiting = list(turn.calls[:0:-1])
        split.append(replace(turn, calls=turn.calls[:1]))
    return split + [next_call() for _ in range(len(waiting))]


def text_as_reasoning(turn: ChatMessage) -> ChatMessage:
    if not (turn.calls and turn.content):
        return turn
    return replace(turn, content="", reasoning=f"{turn.reasoning}\n\n{turn.content}".strip())


def _calls_as_text(turn: ChatMessage, call_format: ToolFormat) -> ChatMessage:
    if not turn.calls:
        return turn
    written = call_format.write(turn.calls)
    return replace(turn, content=f"{turn.content}\n{written}" if turn.content else written, calls=())


def _results_as_text(turns: list[ChatMessage], call_format: ToolFormat) -> list[ChatMessage]:
    written: list[ChatMessage] = []
    for role, run in _runs(turns):
        if role == "tool":
            results = (call_format.result.format(name=each.name, content=each.content) for each in run)
            run = [ChatMessage("user", "\n".join(results) + call_format.after_results)]
        written += run
    return written


def joined(run: list[ChatMessage]) -> ChatMessage:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        content="\n\n".join(turn.content for turn in run if turn.content),
        reasoning="\n\n".join(turn.reasoning for turn in run if turn.reasoning),
        calls=tuple(call for turn in run for call in turn.calls),
        parts=(),
    )


def _system_folded(turns: list[ChatMessage], *, keep_first: bool) -> list[ChatMessage]:
    """Merges each system message into the turn before it, or else into the user's next.

    Moving it to the top would change the whole prompt, and so defeat prefix caching.
    """
    groups: list[list[ChatMessage]] = []
    awaits_user = False
    for turn in turns:
        if turn.role == "system" and (groups or not keep_first):
            if not groups or groups[-1][0].role == "assistant":
                groups.append([])
                awaits_user = True
            groups[-1].append(replace(turn, role="user", parts=()))
            continue
        if awaits_user and turn.role == "user":
            groups[-1].append(turn)
        else:
            groups.append([turn])
        awaits_user = False
    return [joined(group) for group in groups]


def _alternating(turns: list[ChatMessage]) -> list[ChatMessage]:
    """Merges turns for templates that need user and assistant to alternate, starting with the user."""
    kept = [turn for turn in turns[:-1] if turn.role != "assistant" or turn.content or turn.calls]
    kept += turns[-1:]
    merged = [turn for role, run in _runs(kept) for turn in (run if role == "tool" else [joined(run)])]
    first = merged[0].role == "system"
    if len(merged) > first + 1 and merged[first].role == "assistant":
        merged.insert(first, ChatMessage("user", ""))
    return merged
