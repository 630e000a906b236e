"""Whisper in a server: its speed, its peak memory beside the plan, and a chat stream beside it."""

import json
import re
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import openai
import psutil

from .sides import heading, row
from .workload import LLM, MIB, MODEL, output_of, serving

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
from speech import RATE, encoded, speech


def transcription(model: str = "openai/whisper-base", chat_model: str = MODEL, repeats: int = 8) -> None:
    samples = np.tile(speech(), repeats)
    recording = encoded(samples, "webm", "libopus", 48_000)
    largest = encoded(np.concatenate([speech(), np.zeros(12_490_000 - len(speech()), np.int16)]))

    def transcribe(url: str, content: bytes) -> float:
        client, started = openai.OpenAI(base_url=url, api_key="none", timeout=7200), time.monotonic()
        fields = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
        client.audio.transcriptions.create(model=model, file=("speech", content), **fields)
        return time.monotonic() - started

    planned = json.loads(output_of(*LLM, "doctor", model, "--json"))["plan"]["total_bytes"]
    with serving(model) as (pid, url), ThreadPoolExecutor(2) as clients:
        seconds, decoders = transcribe(url, recording), 0
        running = [clients.submit(transcribe, url, content) for content in (recording, largest)]
        while not all(each.done() for each in running):
            decoders = max(decoders, _children_bytes(pid))
            time.sleep(0.02)
        [each.result() for each in running]
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    heading("Model", "Times real time", "Planned, MiB", "Server's peak, MiB", "Decoders' peak, MiB")
    row(
        model,
        f"{len(samples) / RATE / seconds:.1f}",
        *(round(each / MIB) for each in (planned, peak, decoders)),
    )

    with serving(chat_model, model) as (_, url), ThreadPoolExecutor(1) as clients:
        alone, running = _gaps(url, chat_model), clients.submit(transcribe, url, recording)
        time.sleep(2)
        beside, overlapped = _gaps(url, chat_model), not running.done()
    heading("Chat stream", "Median gap, ms", "Longest gap, ms")
    for label, gaps in (("Alone", alone), ("Beside a transcription", beside)):
        row(label, round(1000 * median(gaps)), round(1000 * max(gaps)))
    if not overlapped:
        sys.exit("The transcription ended first; raise --repeats.")
    sys.exit(None if peak + decoders <= planned else "The peak passed the plan.")


def _children_bytes(pid: int) -> int:
    """A child that has not yet become the decoder still shows its parent's memory."""
    try:
        children = (
            each for each in psutil.Process(pid).children() if "decode_audio" in "".join(each.cmdline())
        )
        return sum(each.memory_info().rss for each in children)
    except psutil.Error:
        return 0


def _gaps(url: str, model: str) -> list[float]:
    body = {
        "model": model,
        "prompt": "Once",
        "max_tokens": 200,
        "ignore_eos": True,
        "seed": 0,
        "stream": True,
    }
    with urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode()) as response:
        times = [time.monotonic() for line in response if line.startswith(b"data: {")]
    return [later - earlier for earlier, later in pairwise(times)]
