"""Texts of mixed length through `llm serve`, beside other libraries in this process, and beside a chat.

ONNX Runtime is measured if it is installed, and llama.cpp if `--llama-cpp` is a checkout built in build/.
"""

import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import openai
import torch
import transformers
from huggingface_hub import hf_hub_download

from snugllm.engine.hardware.device import find_host

from .llama_cpp_files import gguf_file, tool
from .sides import alternate, heading, row
from .speculation_gain import PASSAGE
from .workload import output_of, serving

MODEL, ONNX = (
    "sentence-transformers/all-MiniLM-L6-v2",
    ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
)
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASELINE = "transformers, float32"
BATCH = 32  # sentence-transformers' own
Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(count: int) -> list[str]:
    """From queries of 4 words to passages of 180."""
    rng, words = random.Random(0), PASSAGE.split() * 3
    lengths = (round(4 * 45 ** rng.random()) for _ in range(count))
    return [" ".join(words[(first := rng.randrange(100)) : first + length]) for length in lengths]


def _sorted_batches(forward: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def embed(texts: list[str]) -> np.ndarray:
        order, pooled = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), BATCH):
            batch = tokenizer(
                [texts[at] for at in order[first : first + BATCH]], padding=True, return_tensors="np"
            )
            pooled.append(np.einsum("btc,bt->bc", forward(dict(batch)), batch["attention_mask"].astype("f")))
        return np.concatenate(pooled)[order.argsort()]

    return embed


def _transformers() -> Embed:
    model = torch.inference_mode()(transformers.AutoModel.from_pretrained(MODEL).forward)
    return _sorted_batches(
        lambda batch: model(**{k: torch.from_numpy(v) for k, v in batch.items()})[0].numpy()
    )


def _onnx(threads: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX), options)
    return _sorted_batches(lambda batch: session.run(None, batch)[0])


def _served(url: str) -> Embed:
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    return lambda texts: np.array(
        [each.embedding for each in client.embeddings.create(model=MODEL, input=texts).data]
    )


def _llama_cpp(checkout: Path, threads: int) -> Embed:
    command = (tool(checkout, "llama-embedding"), "-m", gguf_file(checkout, MODEL, "Q8_0"), "-t", threads)

    def embed(texts: list[str]) -> np.ndarray:
        with tempfile.NamedTemporaryFile("w") as file:
            print(*texts, sep="\n", end="", file=file, flush=True)
            lines = output_of(*command, "-f", file.name, "-b", 512, "--embd-output-format", "raw")
        return np.loadtxt(lines.splitlines()[: max(1, len(texts) // 2)], ndmin=2)  # it may cut off its output

    return embed


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def embeddings(count: int = 256, rounds: int = 5, llama_cpp: str = "") -> None:
    texts, threads, vectors = mixed_texts(count), find_host().cores, dict[str, np.ndarray]()
    torch.set_num_threads(threads)

    def measure(side: str) -> list[float]:
        """For llama.cpp, less the time for one text, which is that of starting its command."""
        times = []
        for given in (texts[:1], texts):
            began = time.perf_counter()
            vectors[side] = _unit(sides[side](given))
            times.append(time.perf_counter() - began)
        return [count / (times[1] - times[0] * side.startswith("llama.cpp"))]

    with ExitStack() as stack:
        sides = {BASELINE: _transformers()}
        for name, flags in {"float32": (), "int8": ("--quantization", "int8")}.items():
            sides[f"snugllm over HTTP, {name}"] = _served(stack.enter_context(serving(MODEL, *flags))[1])
        sides |= {"ONNX Runtime, int8": _onnx(threads)} if find_spec("onnxruntime") else {}
        sides |= {"llama.cpp, Q8_0": _llama_cpp(Path(llama_cpp), threads)} if llama_cpp else {}
        found = alternate(sides, rounds, measure)
    heading("", "Texts a second", "Against transformers", "Least cosine")
    for side, [rates] in found.items():
        cosine = (vectors[side] * vectors[BASELINE][: len(vectors[side])]).sum(1).min()
        row(side, rates, f"{rates.over(found[BASELINE][0]):.2f}", f"{cosine:.5f}")
    _beside_a_chat(mixed_texts(1000))


def _beside_a_chat(texts: list[str]) -> None:
    with serving(CHAT_MODEL, MODEL) as (_, url), ThreadPoolExecutor() as pool:
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        asked = {"prompt": "Once", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        times, embedding = [], None
        with client.completions.create(model=CHAT_MODEL, stream=True, seed=0, **asked) as stream:
            for _ in stream:
                times.append(time.perf_counter())
                if len(times) == 64:
                    embedding = pool.submit(_served(url), texts)
                if embedding and embedding.done():
                    break
        assert embedding and len(embedding.result()) == len(texts)
    print()
    heading("A chat's stream", "Tokens a second", "Longest pause, s")
    for name, part in {"Alone": times[:64], f"While {len(texts):,} texts are embedded": times[63:]}.items():
        row(
            name,
            f"{(len(part) - 1) / (part[-1] - part[0]):.0f}",
            f"{max(b - a for a, b in pairwise(part)):.2f}",
        )
