"""Finds a chat template's capabilities and tool call format by rendering trial conversations."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..options import TextOptions
from ..parsers import formats
from .adapting import TemplateCapabilities, TemplateRefusal
from .conversation import CheckedChat
from .efforts import ThinkingControls, probe_controls
from .messages import ChatMessage, ToolCall
from .request import Tool

Render = Callable[[CheckedChat], str]

_SIGNS = {
    r"to=functions\.trial_tool\b[^{]*<\|message\|>": formats.HARMONY,
    r"<tool_call>trial_tool\n<arg_key>": formats.GLM45,
    r"<tool_call>trial_tool<arg_key>": formats.GLM47,
    r"<\|tool_call>call:trial_tool\{": formats.GEMMA4,
    r"<tool_call>\s*<function=": formats.QWEN_XML,
    r'<tool_call>\s*\{\s*"(name|arguments)"': formats.HERMES,
    r"\[TOOL_CALLS\]\s*\[": formats.MISTRAL_LIST,
    r"\[TOOL_CALLS\]\s*trial_tool\[(ARGS|CALL_ID)\]": formats.MISTRAL_NAMED,
    r'\{"name": "trial_tool", "parameters": \{"trial_key"': formats.LLAMA3,
    r"<\|tool_call_start\|>\[trial_tool\(": formats.LFM2,
    # LFM2's earlier templates list the tools, and leave a call to be written into the content.
    r"(?s)\A(?!.*TrialValue0).*List of tools: (<\|tool_list_start\|>)?\[": formats.LFM2,
}
_PARAMETERS = {"trial_key": {"type": "string", "description": "A key."}}
_TOOL = Tool("trial_tool", "TrialPurpose", {"type": "object", "properties": _PARAMETERS, "required": []})
_KEYWORDS = ("description", "type", "properties", "required", "nullable")
_SYSTEM, _QUESTION = ChatMessage("system", "TrialSystem"), ChatMessage("user", "TrialQuestion")
_ANSWER = ChatMessage("assistant", "TrialAnswer")
_THINKING_TAG = r"<[^<>\s]{0,30}(?i:think|thought|reason)[^<>\s]{0,30}>"
_REASONING_KEYS = ("reasoning_content", "thinking", "thought", "think", "tool_plan", "content")


def _tried(render: Render, conversation: CheckedChat) -> str:
    try:
        return render(conversation)
    except TemplateRefusal:
        return ""


def thinking_controls(render: Render, source: str) -> ThinkingControls:
    needed = () if _tried(render, CheckedChat([_QUESTION])) else [_TOOL]
    return probe_controls(lambda values: _tried(render, CheckedChat([_QUESTION], needed, values)), source)


def reasoning_key(render_with: Callable[[str], Render]) -> str:
    """The key of a message under which the template finds earlier reasoning."""
    return next((key for key in _REASONING_KEYS if _with_thought(render_with(key))), _REASONING_KEYS[0])


def thinking_format(render_with: Callable[[str], Render]) -> formats.ThinkingFormat | None:
    """The pair of tags in which a template writes earlier reasoning, even if no parser is named for it."""
    shown = (_with_thought(render_with(key)) for key in _REASONING_KEYS)
    found = re.search(rf"({_THINKING_TAG})\s*TrialThought\s*({_THINKING_TAG})", next(filter(None, shown), ""))
    return formats.ThinkingFormat(found[1], found[2]) if found and found[1] != found[2] else None


def _with_thought(render: Render) -> str:
    """A prompt that shows a turn's reasoning. Most templates show it only since the user last spoke."""
    answer = replace(_ANSWER, reasoning="TrialThought")
    calling = replace(answer, content="", calls=(ToolCall("TrialId00", _TOOL.name, {}),))
    result = ChatMessage("tool", "TrialResult", _TOOL.name, call_id="TrialId00")
    for turns in ([answer], [calling, result]):
        text = _tried(render, CheckedChat([_QUESTION, *turns], [_TOOL], closed=True))
        if re.search(r"(?<![\"'])TrialThought", text):  # and not as part of a printed list
            return text
    return ""


def probe(render: Render, options: TextOptions) -> tuple[TemplateCapabilities, formats.ToolFormat]:
    def shown(*messages: ChatMessage, tools: Sequence[Tool] = ()) -> str:
        return _tried(render, CheckedChat(messages, tools))

    def round_trip(count: int, said: str = "") -> str:
        arguments = ({"trial_key": f"TrialValue{n}"} for n in range(count))
        calls = tuple(ToolCall(f"TrialId0{n}", _TOOL.name, each) for n, each in enumerate(arguments))
        results = (ChatMessage("tool", "TrialResult", _TOOL.name, call_id=call.id) for call in calls)
        return shown(_QUESTION, ChatMessage("assistant", said, calls=calls), *results, tools=[_TOOL])

    needed = () if shown(_QUESTION) else [_TOOL]  # a `tool_use` template may fail without any
    late = shown(_QUESTION, _ANSWER, _SYSTEM, ChatMessage("user", "Again"), tools=needed)
    offered, one, two = shown(_QUESTION, tools=[_TOOL]), round_trip(1), round_trip(2)
    named = {key: {"type": "string", "description": f"Trial-{key}."} for key in _KEYWORDS}
    awkward_tool = replace(_TOOL, parameters={**_TOOL.parameters, "properties": _PARAMETERS | named})
    awkward = shown(_QUESTION, tools=[awkward_tool])
    hidden = frozenset(key for key in named if "A key." in awkward and f"Trial-{key}." not in awkward)
    can = TemplateCapabilities(
        system="TrialSystem" in shown(_SYSTEM, _QUESTION, tools=needed),
        system_at_any_end="TrialSystem" in shown(_SYSTEM, _QUESTION, _ANSWER, tools=needed),
        later_system="TrialSystem" in late.partition("TrialAnswer")[2],
        tools="TrialPurpose" in offered and "trial_key" in offered,
        calls="TrialValue0" in one,
        parallel_tool_calls="TrialValue0" in two and "TrialValue1" in two,
        results="TrialResult" in one,
        call_ids=one.count("TrialId00") > 1,
        text_before_results="TrialAnswer" not in round_trip(1, "TrialAnswer").partition("TrialResult")[2],
        hidden_parameters=hidden,
    )
    own = next((found for sign, found in _SIGNS.items() if re.search(sign, one + offered)), None)
    # SmolLM2's template knows no tools, but the model was trained on lists of tool calls.
    is_smollm2 = not own and "named SmolLM," in shown(_QUESTION)
    chosen = options.call_format(formats.SMOLLM2 if is_smollm2 else own or formats.HERMES)
    # A parser that the user names is trusted to read a format that we do not recognise.
    if chosen == own or (own is None and options.tool_call_parser != "auto" and can.tools):
        return can, chosen
    return replace(can, tools=False, calls=False, results=False), chosen
