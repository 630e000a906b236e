"""The tool call and reasoning formats, under the names of --tool-call-parser and --reasoning-parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ..chat.messages import ToolCall
from ..chat.request import Tool
from ..json_values import to_json

ARGS, CALL_ID, QUOTE, CALL = "[ARGS]", "[CALL_ID]", '<|"|>', "call:"
KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

# In gpt-oss's harmony format a reply is several messages, each of them a header and a body:
#   <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, HAND_OVER = "<|end|>", "<|return|>", "<|call|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, HAND_OVER)
TO, FUNCTIONS = "to=", "functions."


@dataclass(frozen=True)
class ToolFormat:
    """Tool calls are written as `before`, then each with `between` them, then `after`."""

    parser: str  # vLLM's name for it
    syntax: Literal["json", "xml", "named", "braces", "pairs", "python", "harmony"]
    opener: str
    closer: str = ""
    before: str = ""
    between: str = ""
    after: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # a reply may be a tool call with no opener
    # For a template that cannot render tool results: how to write each, and what follows the last.
    result: str = "<tool_response>\n{content}\n</tool_response>"
    after_results: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings for which a vocabulary may have a marker token."""
        inner = {"named": (ARGS, CALL_ID), "braces": (QUOTE,), "pairs": (KEY, KEY_END, VALUE, VALUE_END)}
        return tuple(filter(None, (self.opener, self.closer, *inner.get(self.syntax, ()))))

    def around_json(self, name: str) -> tuple[str, str]:
        """What comes before and after a call's arguments, where they are JSON."""
        if self.syntax == "named":
            return name + ARGS, ""
        if self.syntax == "braces":
            return CALL + name, ""
        if self.syntax == "harmony":
            return f"commentary {TO}{FUNCTIONS}{name} {CONSTRAIN}json{MESSAGE}", ""
        return f'{{"name": {to_json(name)}, "{self.arguments_key}": ', "}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.before + self.between.join(map(self._write_one, calls)) + self.after

    def _write_one(self, call: ToolCall) -> str:
        if self.syntax == "python":
            keywords = (f"{key}={_python(each)}" for key, each in call.arguments.items())
            return f"{call.name}({', '.join(keywords)})"
        if self.syntax not in ("xml", "pairs"):
            return to_json(call.arguments).join(self.around_json(call.name))
        bare = {key: each if isinstance(each, str) else to_json(each) for key, each in call.arguments.items()}
        if self.syntax == "pairs":
            gap = self.after.removesuffix(self.closer)
            pairs = (f"{gap}{KEY}{key}{KEY_END}{gap}{VALUE}{text}{VALUE_END}" for key, text in bare.items())
            return call.name + "".join(pairs)
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in bare.items())
        return f"<function={call.name}>\n{parameters}</function>"


def _python(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else to_json(value)


_OPEN, _CLOSE, _CALLS = "<tool_call>", "</tool_call>", "[TOOL_CALLS]"
HERMES = ToolFormat("hermes", "json", _OPEN, _CLOSE, f"{_OPEN}\n", f"\n{_CLOSE}\n{_OPEN}\n", f"\n{_CLOSE}")
QWEN_XML = replace(HERMES, parser="qwen3_xml", syntax="xml")
# SmolLM2 was not trained on tool results. Unless it is told to answer, it makes the same call again.
SMOLLM2 = replace(
    HERMES,
    before=f"{_OPEN}[",
    between=", ",
    after=f"]{_CLOSE}",
    result="The tool {name} returned:\n{content}",
    after_results="\n\nNow answer from this result.",
)
LLAMA3 = ToolFormat(
    "llama3_json", "json", "<|python_tag|>", between="; ", arguments_key="parameters", bare=True
)
MISTRAL_LIST = ToolFormat("mistral", "json", _CALLS, before=f"{_CALLS}[", between=", ", after="]")
MISTRAL_NAMED = ToolFormat("mistral", "named", _CALLS, before=_CALLS, between=_CALLS)
_BEGIN, _END = "<|tool_call>", "<tool_call|>"
GEMMA4 = ToolFormat("gemma4", "braces", _BEGIN, _END, _BEGIN, _END + _BEGIN, _END)
GLM45 = ToolFormat("glm45", "pairs", _OPEN, _CLOSE, _OPEN, f"\n{_CLOSE}\n{_OPEN}", f"\n{_CLOSE}")
GLM47 = replace(GLM45, between=_CLOSE + _OPEN, after=_CLOSE)
_LIST, _LIST_END = "<|tool_call_start|>", "<|tool_call_end|>"
LFM2 = ToolFormat("lfm2", "python", _LIST, _LIST_END, f"{_LIST}[", ", ", f"]{_LIST_END}")
HARMONY = ToolFormat("openai", "harmony", CHANNEL, before=CHANNEL, between=f"{END}{START}assistant{CHANNEL}")

TOOL_CALL_PARSERS = {
    "hermes": HERMES,
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), QWEN_XML),
    **dict.fromkeys(("llama3_json", "llama4_json"), LLAMA3),
    "mistral": MISTRAL_LIST,
    "gemma4": GEMMA4,
    "glm45": GLM45,
    "glm47": GLM47,
    "lfm2": LFM2,
    "openai": HARMONY,
}


@dataclass(frozen=True)
class ThinkingFormat:
    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the reasoning

    @property
    def sign(self) -> str:
        """The text by which a template or a vocabulary is known to use this format."""
        return self.opener if self == ANALYSIS else self.closer

    def variant_ending(self, prompt: str) -> "ThinkingFormat | None":
        """Some templates have a tag for each effort: a prompt may end in `<think_fast>` for `<think>`."""
        found = re.search(rf"{re.escape(self.opener[:-1])}(_\w+>)\s*\Z", prompt)
        return found and replace(self, opener=self.opener[:-1] + found[1], closer=self.closer[:-1] + found[1])


THINK, MISTRAL_THINK = ThinkingFormat("<think>", "</think>"), ThinkingFormat("[THINK]", "[/THINK]")
ANALYSIS = ThinkingFormat(f"{CHANNEL}analysis", END)
REASONING_PARSERS = {
    "openai_gptoss": ANALYSIS,
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47"), THINK),
    "gemma4": ThinkingFormat("<|channel>", "<channel|>", "thought\n"),
    "mistral": MISTRAL_THINK,
    "seed_oss": ThinkingFormat("<seed:think>", "</seed:think>"),
}

MARKERS = frozenset(("<tool_response>", "</tool_response>")).union(
    *(each.markers for each in (*TOOL_CALL_PARSERS.values(), MISTRAL_NAMED)),
    *((each.opener, each.closer) for each in REASONING_PARSERS.values()),
)


@dataclass(frozen=True)
class Expected:
    """What one reply may hold, which configures both the parsers and the grammar."""

    thinking: ThinkingFormat | None = None
    in_reasoning: bool = False  # the prompt has already opened the reasoning
    call_format: ToolFormat | None = None
    tools: Sequence[Tool] = ()
    parallel: bool = True
    must_call: bool = False
    only_json: bool = False  # the content is JSON, so nothing inside it is a tool call
    continues: bool = False
    trimmed: bool = False  # blank space before the content is dropped
    harmony: bool = False  # the reply is harmony's messages
    analysis: bool = False  # their analysis channel is reasoning, and not content
    in_final: bool = False  # the prompt has already opened the final one

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        calls = self.call_format.markers if self.call_format else ()
        return (*thinking, *calls, *(HARMONY_MARKERS if self.harmony else ()))
