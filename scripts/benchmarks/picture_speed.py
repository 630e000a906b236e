"""The time to the first token for a picture, other streams beside it, and a server's peak under pictures.

llama.cpp is measured if `--llama-cpp` is a checkout with llama-mtmd-cli built in build/.
"""

import base64
import io
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from snugllm import Engine, Sampling, Settings
from snugllm.engine.hardware.device import find_host
from snugllm.engine.text.pictures.decoding import MOST_PIXELS

from .llama_cpp_files import gguf_file, projector_file, tool
from .sides import alternate, heading, row
from .workload import LLM, MIB, output_of, serving

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"


def fresh_picture(size: tuple[int, int] = (1280, 720), mode: str = "RGB") -> bytes:
    """Never the same twice, so that nothing is served from a cache."""
    coarse = Image.frombytes(mode, (8, 8), random.randbytes(64 * len(mode)))
    coarse.resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def chat_about(picture: object) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def ours(engine: Engine) -> float:
    chat, began = chat_about(fresh_picture()), time.perf_counter()
    list(engine.chat(chat, Sampling(max_tokens=1)))
    return time.perf_counter() - began


def transformers_own(processor: Any, model: Any) -> float:
    picture, began = fresh_picture(), time.perf_counter()
    text = processor.apply_chat_template(chat_about(None), add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
    model.generate(**inputs.to(model.dtype), max_new_tokens=1)
    return time.perf_counter() - began


def llama_cpps(checkout: Path, model: str) -> float:
    """Its own figure for the prompt, which counts the encoding and leaves out loading."""
    files = ("-m", gguf_file(checkout, model, "BF16"), "--mmproj", projector_file(checkout, model))
    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        Path(file.name).write_bytes(fresh_picture())
        options = ("--image", file.name, "-p", QUESTION, "-n", 1, "-t", find_host().cores, "--perf", "-v")
        command = [*map(str, (tool(checkout, "llama-mtmd-cli"), *files, *options))]
        log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    return float(re.findall(r"prompt eval time =\s*([\d.]+) ms", log)[-1]) / 1000


def gaps(engine: Engine, *, beside_picture: bool) -> list[float]:
    """Between the tokens of a stream, in milliseconds."""
    times, sampling = [], Sampling(max_tokens=4000 if beside_picture else 200, ignore_eos=True)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(ours, engine) if beside_picture else None
        for _ in engine.complete("Once upon a time", sampling):
            times.append(time.perf_counter())
            if other and other.done():
                break
    return [1000 * (later - earlier) for earlier, later in pairwise(times)]


def picture_memory(model: str = MODEL) -> None:
    """Every sequence at once, each with the most pictures allowed, which have the most pixels allowed."""
    words = [model, "--max-num-seqs=4", '--limit-mm-per-prompt={"image": 2}', "--max-model-len=2560"]
    planned = json.loads(output_of(*LLM, "doctor", *words, "--json"))["plan"]["total_bytes"]

    def ask(url: str) -> None:
        files = (fresh_picture((int(MOST_PIXELS**0.5),) * 2, "RGBA") for _ in range(2))
        urls = (f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in files)
        parts = [{"type": "image_url", "image_url": {"url": each}} for each in urls]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4}
        urllib.request.urlopen(f"{url}/chat/completions", json.dumps(body).encode(), timeout=3600).read()

    with serving(*words) as (pid, url), ThreadPoolExecutor(4) as clients:
        list(clients.map(ask, [url] * 4))
        found = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    print(f"The server's peak was {found / MIB:,.0f} MiB, of a planned {planned / MIB:,.0f}.")
    sys.exit(None if found <= planned else "The peak passed the plan.")


def pictures(model: str = MODEL, llama_cpp: str | None = None, rounds: int = 3) -> None:
    processor = transformers.AutoProcessor.from_pretrained(model)
    with Engine(Settings(model, speculation=False)) as engine:
        sides = {"snugllm, bfloat16": partial(ours, engine)}
        for name in ("bfloat16", "float32"):
            theirs = transformers.AutoModelForImageTextToText.from_pretrained(
                model, dtype=getattr(torch, name)
            )
            sides[f"transformers, {name}"] = partial(transformers_own, processor, theirs)
        if llama_cpp:
            sides["llama.cpp, BF16"] = partial(llama_cpps, Path(llama_cpp), model)
        found = alternate(sides, rounds, lambda name: [sides[name]()])
        heading("Engine", "Seconds to the first token", "Against ours")
        for name, [seconds] in found.items():
            row(name, seconds, f"{seconds.median / found['snugllm, bfloat16'][0].median:.2f}")
        print()
        heading("Between a stream's tokens", "Median, ms", "Longest, ms")
        for name, is_beside in (("Alone", False), ("Beside a picture", True)):
            between = gaps(engine, beside_picture=is_beside)
            row(name, f"{statistics.median(between):.0f}", f"{max(between):.0f}")
