"""Small chat templates, one for each tool call format, and replies from a model that follows a script."""

import json
import random
from dataclasses import dataclass, field

from tokenizers import AddedToken, Tokenizer

from snugllm import Sampling, Settings
from snugllm.engine.checkpoint.formats.selection import AskedFormats, select
from snugllm.engine.checkpoint.sources.source import Folder
from snugllm.engine.text.chat.request import Chat, Tool
from snugllm.engine.text.options import text_options
from snugllm.engine.text.output_factory import OutputFactory
from snugllm.engine.text.parsers.harmony import with_harmony_ends
from snugllm.engine.text.prompts import Prompts
from snugllm.engine.text.tokenizer.interface import open_tokenizer
from support import TEMPLATE, edit_json, write_tokenizer

STOCK = Tool(
    "stock",
    "Count a part in stock",
    {
        "type": "object",
        "properties": {"sku": {"type": "string"}, "bin": {"type": "integer"}},
        "required": ["sku"],
    },
)
CLOCK = Tool("clock", "Tell the time", {"type": "object", "properties": {}})
QUESTION = [{"role": "user", "content": "Count A7."}]


def _template(call, *, tool="{{ t | tojson }}", check="", opening=""):
    return (
        "{% if tools %}<|start|>tools\n{% for t in tools %}" + tool + "{% endfor %}<|end|>{% endif %}"
        "{% for m in messages %}" + check + "<|start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n" + opening + "{% endif %}"
    )


_HERMES_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
_GLM_CALL = (
    "<tool_call>{{ f.name }}|{% for key in f.arguments %}<arg_key>{{ key }}</arg_key>|"
    "<arg_value>{{ f.arguments[key] }}</arg_value>|{% endfor %}</tool_call>"
)
# It has the limits of gpt-oss's own: one call a message, and no text beside both a call and reasoning.
HARMONY = """
{%- set state = namespace(tool=none, answered=-1) %}
{%- set instructed = messages[0].role == "system" %}
{%- for m in messages %}{% if m.role == "assistant" and not m.tool_calls %}
{%- set state.answered = loop.index %}{% endif %}{% endfor -%}
<|start|>system<|message|>{{ "Reasoning: " + reasoning_effort | default("medium") + "\\n" }}<|end|>
{%- if instructed or tools -%}
<|start|>developer<|message|>{{ messages[0].content if instructed }}
{%- for t in tools or [] %} type {{ t.function.name }} = {{ t.function.description }}
{%- for key, p in t.function.parameters.properties | items %} {{ key }} {{ p.description }}
{{- "default: " + p.default if p.enum and p.default is defined }}{% endfor %}{% endfor %}<|end|>
{%- endif %}
{%- for m in messages %}
{%- if m.role == "user" %}<|start|>user<|message|>{{ m.content }}<|end|>
{%- elif m.role == "tool" -%}
<|start|>{{ "functions." + state.tool }} to=assistant<|channel|>commentary<|message|>
{{- m.content | tojson }}<|end|>
{%- elif m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set state.tool = f.name %}
{%- if m.content and m.thinking %}{{ raise_exception("Not both.") }}{% endif %}
{%- if (m.content or m.thinking) and loop.index > state.answered -%}
<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
{%- endif -%}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>
{%- elif m.role == "assistant" %}{% set state.tool = none -%}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- "<|return|>" if loop.last and not add_generation_prompt else "<|end|>" }}
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""
TEMPLATES = {
    "plain": TEMPLATE,
    "smollm2": "{% if messages[0].role != 'system' %}I am named SmolLM, hello.{% endif %}" + TEMPLATE,
    "hermes": _template(
        _HERMES_CALL, opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{{ extra }}"
    ),
    "thinker": _template(_HERMES_CALL, opening="<think>\n"),
    "xml": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        tool="{{ t.function.name }} {{ t.function.description }}"
        "{% for key, value in t.function.parameters | items %}<{{ key }}>{{ value | string }}{% endfor %}",
    ),
    "llama": _template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        check="{% if 'tool_calls' in m and m.tool_calls | length != 1 %}"
        "{{ raise_exception('one') }}{% endif %}",
    ),
    "mistral": _template(
        "[TOOL_CALLS][{{ f | tojson }}] {{ c.id }}",
        check="{% if m.role == 'tool' %}{{ m.tool_call_id }}{% if m.tool_call_id | length != 9 %}"
        "{{ raise_exception('nine') }}{% endif %}{% endif %}",
    ),
    "mistral-named": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "glm45": _template(_GLM_CALL.replace("|", "\n")),
    "glm47": _template(_GLM_CALL.replace("|", "")),
    "lfm2": _template(
        "<|tool_call_start|>[{{ f.name }}({% for key, value in f.arguments | items %}"
        "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>"
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | items %}"
        '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>'
    ),
}
_ADDED = ("</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<|fim|>", "<table>")
_SPECIAL = ("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|tool_call>", "<tool_call|>", '<|"|>')


def write_marked_tokenizer(folder, template=TEMPLATE):
    """With a token of its own for each marker. As Qwen's, some are not flagged as special."""
    write_tokenizer(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _ADDED])
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_tokenizer_with(folder, *, special=(), added=(), eos="<|end|>"):
    """With tokens for the markers of one format. They would not all fit in the tiny model's vocabulary."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token=eos)
    return folder


@dataclass
class Answer:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of a name and the arguments' text
    finish_reason: str | None = None
    ids: list = field(default_factory=list, compare=False)
    pieces: list = field(default_factory=list, compare=False)

    def add(self, piece):
        self.pieces.append(piece)
        self.text, self.reasoning = self.text + piece.text, self.reasoning + piece.reasoning
        self.finish_reason = piece.finish_reason
        for call in piece.calls:
            assert call.index == len(self.calls) - (not call.id) and bool(call.id) == bool(call.name)
            if call.id:
                self.ids.append(call.id)
                self.calls.append((call.name, ""))
            self.calls[-1] = (self.calls[-1][0], self.calls[-1][1] + call.arguments)

    @property
    def parsed(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


class TextLayer(Prompts):
    """All of a service that needs no weights."""

    def __init__(self, folder, vocabulary, **settings):
        source, options = Folder(folder), text_options(Settings(folder, **settings))
        tokenizer = open_tokenizer(
            "model", source, select("model", source, AskedFormats()), vocabulary, options
        )
        super().__init__(tokenizer, vocabulary)
        eos_ids = with_harmony_ends(frozenset({tokenizer.eos_id}), tokenizer)
        self.replies = OutputFactory(tokenizer, vocabulary, eos_ids)

    def ids(self, messages, context_tokens=9999, **asked):
        return self.chat(Chat(messages, **asked), context_tokens).ids

    def spelled(self, messages, **asked):
        return b"".join(map(self.tokenizer.bytes_of, self.ids(messages, **asked))).decode()

    def reply(self, messages=QUESTION, *, stop=(), **asked):
        chat = Chat(messages, **asked)
        return self.replies.chat(chat, self.chat(chat, 99_999), Sampling(stop=stop))()

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def says(self, script, *, cut_off=False, **asked):
        """The model writes this text or these tokens, which any constraint must allow, and ends its turn."""
        tokens = self.tokens(script) if isinstance(script, str) else script
        tokens = tokens if cut_off else [*tokens, self.tokenizer.eos_id]
        reply, answer = self.reply(**asked), Answer()
        for count, token in enumerate(tokens, 1):
            mask = reply.allowed()
            assert mask is None or mask[token // 8] >> token % 8 & 1, f"token {count} is not allowed"
            answer.add(reply.read(token, last=count == len(tokens)))
            if answer.finish_reason:
                break
        return answer

    def babbles(self, seed, *, limit=600, **asked):
        """The model picks at random among what is allowed, with a liking for what closes things."""
        reply, answer, choose = self.reply(**asked), Answer(), random.Random(seed)
        closing = [self.tokens(text)[-1] for text in ('"', "}", "]", ",", "</think>")]
        closing += [self.tokenizer.eos_id, *{self.tokens("<|end|>")[0]} - {self.tokenizer.eos_id}]
        while not answer.finish_reason:
            mask = int.from_bytes(reply.allowed(), "little")
            options = [token for token in closing if mask >> token & 1 and choose.random() < 0.3]
            skipped = choose.randrange(mask.bit_length())
            later = mask >> skipped
            token = options[0] if options else skipped + (later & -later).bit_length() - 1
            answer.add(reply.read(token, last=len(answer.pieces) + 1 == limit))
        return answer


def in_pieces(layer, pieces, *, cut_off=False, **asked):
    """As if the vocabulary had exactly these tokens, beside its control tokens."""
    reply, answer, known = layer.reply(**asked), Answer(), layer.tokenizer.control_ids
    object.__setattr__(reply, "bytes_of", lambda token: pieces[token - 1000].encode())
    tokens = [
        known[piece] if known.get(piece) in reply.markers else token
        for token, piece in enumerate(pieces, 1000)
    ]
    tokens += [] if cut_off else [layer.tokenizer.eos_id]
    for count, token in enumerate(tokens, 1):
        if not answer.finish_reason:
            answer.add(reply.read(token, last=count == len(tokens)))
    return answer


def prompts_of(folder, vocabulary=1 << 20, **settings):
    return TextLayer(folder, vocabulary, **settings)


def call(name, arguments, call_id="c1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def round_trip(*calls, content=None):
    results = [{"role": "tool", "tool_call_id": each["id"], "content": f"got {each['id']}"} for each in calls]
    return [*QUESTION, {"role": "assistant", "content": content, "tool_calls": list(calls)}, *results]
