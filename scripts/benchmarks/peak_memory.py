"""A server's peak resident memory under the worst load, beside its plan. It fails if the peak is larger."""

import contextlib
import json
import os
import re
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .sides import heading, row
from .under_load import ENUM_STRINGS, stream, word
from .workload import LLM, MIB, MODEL, flags, output_of, random_prompt, serving

GRAMMARS = 8


def worst_case(url: str, plan: dict[str, int]) -> None:
    """Full steps, a full KV cache and all sequences sampling; then grammars and the costliest prompts."""
    rules = {"temperature": 1, "top_k": 100, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.1}
    context, sequences = plan["max_model_len"], plan["max_num_seqs"]

    def complete(prompt: str | list[int], **changes: object) -> None:
        body = rules | {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 20} | changes
        urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode(), timeout=7200).read()

    # Finished prompts stay cached, so more tokens than the KV cache holds will touch every page.
    each, longest = min(512, context - 24), random_prompt(context - 24)
    others = [random_prompt(each) for _ in range((plan["kv_cache_tokens"] - context) // each + 1)]
    complete(longest, n=128, max_tokens=1)
    with ThreadPoolExecutor(sequences) as clients:
        list(clients.map(complete, others))
    complete(random_prompt(8), n=sequences, max_tokens=each // 2)
    with ThreadPoolExecutor(GRAMMARS) as clients:  # more than their share of the plan holds at once
        enums = ({"enum": [word(24) for _ in range(ENUM_STRINGS)]} for _ in range(GRAMMARS))
        list(clients.map(lambda schema: list(stream(url, guided_json=schema, max_tokens=24)), enums))
    for text in ("word " * 700_000, "#" * 32 * context, "#" * 16 * context):
        with contextlib.suppress(urllib.error.HTTPError):  # the first two are too long
            complete(text, max_tokens=1)


def memory(
    model: str = MODEL, backend: str = "auto", max_model_len: str | None = None, **options: Any
) -> None:
    words = [model, *flags(backend=backend, max_model_len=max_model_len, **options)]
    print(*words, end="\n\n")
    heading("Start", "Planned, MiB", "Peak resident, MiB", "Unused")
    within = True
    with tempfile.TemporaryDirectory() as home:
        os.environ["SNUGLLM_HOME"] = home
        for label in ("First: compiles, overhead estimated", "Second: cached, overhead remembered"):
            plan = json.loads(output_of(*LLM, "doctor", *words, "--json"))["plan"]
            with serving(*words) as (pid, url):
                worst_case(url, plan)
                status = Path(f"/proc/{pid}/status").read_text()
            peak, total = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024, plan["total_bytes"]
            within &= peak <= total
            unused = f"{(total - peak) / MIB:.0f} MiB, {1 - peak / total:.1%}"
            row(label, round(total / MIB), round(peak / MIB), unused)
    sys.exit(None if within else "The peak passed the plan.")
