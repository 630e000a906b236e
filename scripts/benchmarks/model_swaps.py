"""Three models swap in a budget that holds only some, under concurrent requests.

It fails if a request does, if the peak passes the budget, or if memory does not return once all are idle.
"""

import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from .sides import heading, row
from .workload import LLM, MIB

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct,HuggingFaceTB/SmolLM2-360M-Instruct,intfloat/e5-small-v2"
TEXT = "The sky is"
IDLE_SECONDS = 3
MOST_GROWTH_BYTES = 32 * MIB


def swaps(
    models: str = MODELS,
    count: int = 200,
    clients: int = 4,
    memory_limit: str = "1400MiB",
    context: int = 1024,
) -> None:
    names, loads, rng = models.split(","), Counter[str](), random.Random(0)
    options = f"--port 0 --on-demand --idle-unload {IDLE_SECONDS} --memory-limit {memory_limit}"
    command = [*LLM, "serve", *options.split(), "--max-model-len", str(context)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Ready"))
            threading.Thread(target=_count_loads, args=(server.stderr, loads), daemon=True).start()
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=600)

            def ask(name: str) -> float | None:
                """Its seconds, or None if it failed or its reply has changed."""
                began = time.monotonic()
                try:
                    reply = _reply(client, name)
                except openai.OpenAIError as error:
                    print(f"{name}: {error}", file=sys.stderr)
                    return None
                return time.monotonic() - began if reply == expected[name] else None

            def keep_asking(seed: int) -> list[float | None]:
                choice, times = random.Random(seed).choice, []
                while loads.total() < len(names) + count and len(times) < 20 * count:
                    times.append(ask(choice(names)))
                return times

            empty = _when_idle(url)
            expected = {name: _reply(client, name) for name in names}
            before, began = _when_idle(url), time.monotonic()
            with ThreadPoolExecutor(clients) as pool:
                runs = pool.map(keep_asking, [rng.getrandbits(32) for _ in range(clients)])
                times = [each for run in runs for each in run]
            seconds, after = time.monotonic() - began, _when_idle(url)
        finally:
            server.terminate()
    failed, swapped = times.count(None), loads.total() - len(names)
    peak, budget = after["measured"]["peak_resident_bytes"], after["placements"][0]["budget_bytes"]
    resting = [each["measured"]["resident_bytes"] for each in (empty, before, after)]
    heading("Figure", "Value")
    row(
        "Loads",
        f"{swapped} in {seconds:.0f} s: {', '.join(f'{loads[name] - 1} of {name}' for name in names)}",
    )
    row("Requests", f"{len(times)} from {clients} clients, {failed} failed")
    row("Median and longest request", "{:.1f} s, {:.1f} s".format(*_spread([each for each in times if each])))
    row("Peak resident, and the budget", f"{peak / MIB:,.0f} MiB, {budget / MIB:,.0f} MiB")
    labels = ("Resident before any load", "Resident after one load of each", "Resident at the end")
    for label, size_bytes in zip(labels, resting, strict=True):
        row(label, f"{size_bytes / MIB:.0f} MiB")
    faults = {
        "A request failed.": failed,
        "The models did not swap often enough; lower --memory-limit.": swapped < count,
        "The peak passed the budget.": peak > budget,
        "Memory did not return.": resting[2] > resting[1] + MOST_GROWTH_BYTES,
    }
    sys.exit(" ".join(fault for fault, found in faults.items() if found) or None)


def _spread(times: list[float]) -> tuple[float, float]:
    return (statistics.median(times), max(times)) if times else (0, 0)


def _reply(client: openai.OpenAI, name: str) -> object:
    try:
        return client.completions.create(model=name, prompt=TEXT, max_tokens=4, temperature=0).choices[0]
    except openai.BadRequestError as error:  # which loads nothing
        if error.code != "wrong_task":
            raise
    return client.embeddings.create(model=name, input=TEXT).data[0]


def _count_loads(log: Any, loads: Counter[str]) -> None:
    for line in log:
        loads.update(re.findall(r"^\S+ Loaded (\S+)", line))


def _when_idle(url: str) -> Any:
    """`/plan`, once every model has been unloaded."""
    for _ in range(20 * IDLE_SECONDS):
        if not _plan(url)["models"]:
            time.sleep(1)  # an unload has only begun when the model leaves the list
            return _plan(url)
        time.sleep(0.5)
    sys.exit("The idle models were not unloaded.")


def _plan(url: str) -> Any:
    return json.load(urllib.request.urlopen(f"{url.removesuffix('/v1')}/plan", timeout=60))
