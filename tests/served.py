"""The real routes on a loopback socket, over a real model or over a runner that says what it is told to."""

import json
import re
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import anthropic
import httpx2 as httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from text_support import HARMONY
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from snugllm import Settings
from snugllm.engine.events import SampledToken
from snugllm.engine.hardware.device import find_host
from snugllm.engine.server.app import build_app
from snugllm.engine.server.policy import Policy
from snugllm.engine.server.slot import ModelSlot
from snugllm.engine.service.loop import EngineLoop
from snugllm.engine.service.memory import MemoryUse
from snugllm.engine.service.service import Service
from snugllm.engine.service.startup import prepare
from support import edit_json

CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
PARAMETERS = {
    "type": "object",
    "properties": {"sku": {"type": "string"}, "bin": {"type": "integer"}},
    "required": ["sku"],
}
FUNCTION = {"name": "stock", "description": "Count a part in stock", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}

_TURNS = """
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role not in ("system", "user", "assistant", "tool") %}{{ raise_exception("Role?") }}{% endif %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("System must come first.") }}{% endif %}
{%- if m.tool_calls is defined and not m.tool_calls %}{{ raise_exception("No calls.") }}{% endif -%}
<|im_start|>{{ m.role + "\\n" }}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ "assistant\\n" }}OPENING{% endif %}"""
_JSON_CALL = (
    '<tool_call>\n{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
)
_XML_CALL = (
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_GLM_CALL = (
    "<tool_call>{{ call.function.name }}{% for key, value in call.function.arguments | items %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>"
)
_THINKS = "<think>{% if enable_thinking is false %}</think>{% endif %}"
TEMPLATES = {
    "json": _TURNS.replace("CALL", _JSON_CALL).replace("OPENING", ""),
    "xml": _TURNS.replace("CALL", _XML_CALL).replace("OPENING", ""),
    "thinking": _TURNS.replace("CALL", _JSON_CALL).replace("OPENING", _THINKS),
    "glm": _TURNS.replace("CALL", _GLM_CALL).replace("OPENING", _THINKS),
    "harmony": HARMONY,
    "three efforts": (
        "{% set effort = reasoning_effort or 'medium' %}{% if effort not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('Effort?') }}{% endif %}Effort: {{ effort }}. "
        + _TURNS.replace("CALL", _JSON_CALL).replace("OPENING", "")
    ),
    "alternating": (
        "{{ bos_token }}{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
    ),
    "short ids": (
        "{% macro id(text) %}{% if text | length != 9 or not text.isalnum() %}{{ raise_exception('Id?') }}"
        "{% endif %}{{ text }}{% endmacro %}{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}result {{ id(m.tool_call_id) }}: {% endif %}"
        "{{ m.content }}{% for call in m.tool_calls or [] %}"
        '[TOOL_CALLS][{"name": "{{ call.function.name }}", '
        '"arguments": {{ call.function.arguments | tojson }}, "id": "{{ id(call.id) }}"}]{% endfor %}'
        "<|im_end|>{% endfor %}"
    ),
}
_SPECIAL = ("<s>", "<|im_end|>", "<|im_start|>", "<|eot|>", "<|eom|>", "[TOOL_CALLS]")
_MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def user(text):
    return [{"role": "user", "content": text}]


def call(**arguments):
    return f'<tool_call>\n{{"name": "stock", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def write_scripted_model(tiny, folder, template):
    """A token a byte, so that every character, stop string and piece of JSON is split."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    entries = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({entry: index for index, entry in enumerate(entries)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS])
    tokenizer.add_special_tokens(re.findall(r"<\|\w+\|>", template))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in re.findall(r"</?arg_\w+>", template)])
    eos_ids = [3, 4]
    if "<|channel|>" in template:  # as in some conversions, the wrong token is listed
        tokenizer.add_special_tokens(["<|constrain|>"])
        eos_ids = [tokenizer.token_to_id("<|end|>")]
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json", bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )
    edit_json(folder / "generation_config.json", eos_token_id=eos_ids)
    edit_json(folder / "config.json", max_position_embeddings=32_768)
    return folder


class Script:
    """A runner that writes `text` and then ends. Where a mask forbids that, it hurries to the end."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.going = threading.Event()
        self.reset()

    def reset(self):
        self.say("Fine.")
        self.prompts, self.steps, self.before_step = [], 0, lambda chunks: None
        self.going.set()

    def say(self, text, end="<|im_end|>"):
        """Without an end, it starts again."""
        self._tokens = self.tokenizer.encode(text + end, add_special_tokens=False).ids

    @property
    def prompt(self):
        return self.tokenizer.decode(self.prompts[-1], skip_special_tokens=False)

    def run(self, chunks, samplers):
        self.steps += 1
        self.before_step(chunks)
        assert self.going.wait(60)
        sequences = [chunk.sequence for chunk in chunks if chunk.samples]
        self.prompts += [sequence.tokens.tolist() for sequence in sequences if not sequence.generated]
        return [self._pick(*pair) for pair in zip(sequences, samplers, strict=True)]

    def _pick(self, sequence, sampler):
        token = self._tokens[sequence.generated % len(self._tokens)]
        mask = int.from_bytes(sampler.mask, "little")
        if mask and not mask >> token & 1:
            hasty = map(self.tokenizer.token_to_id, ("<|im_end|>", "<tool_call>", '"', "}"))
            token = next(other for other in (*hasty, *range(mask.bit_length())) if mask >> other & 1)
        return SampledToken(token, -0.5, {other: -1.0 - other for other in range(sampler.top_count)})

    def close(self):
        pass


def scripted_service(folder, **settings):
    settings = Settings(folder, **{"max_model_len": 8192, "speculation": False} | settings)
    frontend = prepare(settings, "serve").frontend
    memory = {"cpu": MemoryUse(find_host(), frontend.plan.buffer_bytes)}
    return Service(frontend, EngineLoop(Script(folder), frontend.plan), memory, settings.seed)


class Server:
    """One socket for all the tests, with whichever app the current one needs behind it."""

    def __init__(self, address):
        self.address, self.url = address, "http://{}:{}".format(*address)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def serve(self, service, **policy):
        self.service, self.app = (
            service,
            build_app(ModelSlot(service.plan, service), Policy(**{"model_names": "m"} | policy)),
        )
        return self

    async def __call__(self, scope, receive, send):
        await self.app(scope, receive, send)

    @property
    def script(self):
        return self.service.loop.runner

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, http_client=self.http)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="key", max_retries=0, http_client=self.http)

    def post(self, route, status=200, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json()

    def events(self, route, **body):
        response = self.http.post(route, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        return events_of(response.text)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            " ".join(
                (sample.name, *(value for key, value in sample.labels.items() if key != "model_name"))
            ): sample.value
            for family in families
            for sample in family.samples
        }

    def send_only(self, route, **body):
        """A connection whose answer is not read."""
        connection, content = socket.socket(), json.dumps(body)
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(self.address)
        head = (
            f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}"
        )
        connection.sendall(f"{head}\r\n\r\n{content}".encode())
        return connection


def events_of(stream):
    lines = (line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: "))
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


@contextmanager
def listening():
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14
        )  # so that a stalled reader soon tells
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = Server(listener.getsockname())
        options = {
            "interface": "asgi3",
            "lifespan": "off",
            "ws": "none",
            "http": "h11",
            "loop": "asyncio",
            "timeout_keep_alive": 600,
        }
        server = uvicorn.Server(uvicorn.Config(ours, log_config=None, access_log=False, **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with ours.http:
                yield ours
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
