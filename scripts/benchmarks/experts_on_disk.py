"""A MoE with its experts on disk, beside the same GGUF file resident, and beside llama.cpp.

The model has Qwen3-30B-A3B's layers, random weights and SmolLM2's tokenizer.
`--llama-cpp` is a checkout that was built in build/. `--cgroup` is the folder of an empty memory cgroup that
you may write to. With it, both engines also run under a cap that counts the page cache.
"""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

from gpucheck import checkpoints
from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.hardware.processes import peak_resident_bytes
from snugllm.engine.home import cache_folder, experts_folder
from snugllm.engine.models.model import open_model

from . import workload
from .llama_cpp_files import gguf_file, tool
from .sides import alternate, heading, row
from .workload import MIB, in_child, output_of, random_prompt

_SIZES = {"max_model_len": 1024, "max_num_seqs": 1, "speculation": False}
_PREFILL_TOKENS, _DECODE_TOKENS, _REPEATED_TOKENS = 512, 48, 16
_SHARES = {"Half": 0.5, "A quarter": 0.25}


def _model_file(checkout: Path, layers: int) -> Path:
    folder = cache_folder() / "bench" / f"random-moe-{layers}"
    if not (file := folder / "Q4_0.gguf").exists():
        source = open_model(Settings(workload.MODEL)).checkpoint
        small = source.source.fetch([*source.small_files], lambda _: None).path
        experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        values = checkpoints.config("qwen3_moe", 2048, 6144, 32, 4, 128, 49_152, num_hidden_layers=layers)
        values |= experts | {"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
        checkpoints.write_random(weights := folder / "safetensors", values)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(small / name, weights / name)
        made = gguf_file(checkout, str(weights), "Q4_0")
        made.rename(file)
        for scratch in (weights, made.parent):
            shutil.rmtree(scratch)
    return file


def ours(file: str, options: dict[str, Any]) -> list[float]:
    """Decoding, its hit rate, the same for a short reply that is repeated, prefill, and the peak in MiB."""
    with Engine(Settings(file, enable_prefix_caching=False, **_SIZES | options)) as engine:

        def decoding(prompt: list[int], tokens: int) -> tuple[float, float]:
            before, sampling = (
                engine._service.loop.stats,
                Sampling(seed=0, max_tokens=tokens, ignore_eos=True),
            )
            times = [time.perf_counter() for _ in engine.complete(prompt, sampling)]
            after = engine._service.loop.stats
            lookups = after.expert_lookups - before.expert_lookups
            return workload.decode_rate(times), (
                after.expert_hits - before.expert_hits
            ) / lookups if lookups else 1

        prefill = _PREFILL_TOKENS / workload.prefill_seconds(workload.generator(engine), _PREFILL_TOKENS)
        fresh = [decoding(random_prompt(1), _DECODE_TOKENS) for _ in range(2)][-1]
        repeated = sorted(decoding([5], _REPEATED_TOKENS) for _ in range(6))[3]
        return [*fresh, *repeated, prefill, peak_resident_bytes() / MIB]


def _theirs(checkout: Path, file: Path, threads: int, **how: Any) -> list[float]:
    """Repacked weights would be a copy in RAM, where mapped ones can be dropped and read again."""
    flags = ("-p", _PREFILL_TOKENS, "-n", _DECODE_TOKENS, "-r", 1, "-o", "jsonl", "--repack", 0)
    lines = output_of(tool(checkout, "llama-bench"), "-m", file, "-t", threads, *flags, **how).splitlines()
    prefill, decode = (json.loads(line)["avg_ts"] for line in lines if line.startswith('{"'))
    return [decode, prefill]


def _capped(cgroup: Path, limit_bytes: int, file: Path) -> dict[str, Any]:
    """The options for a process to run under the cap, with none of the model in the page cache."""
    [limit] = (path for name in ("memory.max", "memory.limit_in_bytes") if (path := cgroup / name).exists())
    limit.write_text(str(limit_bytes))
    for path in (file, *experts_folder().glob("*")):
        with path.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return {"preexec_fn": lambda: (cgroup / "cgroup.procs").write_text(str(os.getpid()))}


def offload(llama_cpp: str = "llama.cpp", layers: int = 12, rounds: int = 3, cgroup: str = "") -> None:
    checkout = Path(llama_cpp)
    file = _model_file(checkout, layers)
    whole = plan(Settings(file, **_SIZES))
    expert_bytes = sum(buffer.size_bytes for buffer in whole.decoder.buffers if ".experts." in buffer.name)
    limits = {
        name: whole.total_bytes - int((1 - share) * expert_bytes)
        for name, share in ({"Most": 0.9} | _SHARES).items()
    }
    sides = {"All, resident": {}} | {
        name: {"memory_limit": size, "offload": True} for name, size in limits.items()
    }
    print(f"A file of {file.stat().st_size / MIB:,.0f} MiB; tokens/s, median (range) of {rounds}\n")
    heading(
        "Experts held",
        "Limit, MiB",
        "Peak, MiB",
        "Prefill",
        "Decode",
        "Hits",
        "Repeated reply",
        "Hits",
        "Ratio",
    )
    found = alternate(sides, rounds, lambda name: in_child(ours, str(file), sides[name]))
    for name, (fresh, hits, repeated, repeated_hits, prefill, peak) in found.items():
        limit, ratio = limits.get(name, whole.total_bytes) / MIB, repeated.over(found["All, resident"][2])
        shares = (f"{each.median:.0%}" for each in (hits, repeated_hits))
        row(
            name,
            f"{limit:,.0f}",
            f"{max(peak):,.0f}",
            prefill,
            fresh,
            next(shares),
            repeated,
            next(shares),
            ratio,
        )
    if not cgroup:
        return
    print()
    heading("Cap, MiB", "Decode", "llama.cpp", "Ratio", "Prefill", "llama.cpp", "Ratio")
    for limit_bytes in (limits[name] for name in _SHARES):

        def measure(side: str, limit_bytes: int = limit_bytes) -> list[float]:
            how = _capped(Path(cgroup), limit_bytes, file)
            if side == "llama.cpp":
                return _theirs(checkout, file, whole.threads, **how)
            return in_child(ours, str(file), {"offload": True}, **how)[::4]

        we, they = alternate(("snugllm", "llama.cpp"), rounds, measure).values()
        cells = ((a, b, f"{a.median / b.median:.2f}") for a, b in zip(we, they, strict=True))
        row(f"{limit_bytes / MIB:,.0f}", *(cell for three in cells for cell in three))
