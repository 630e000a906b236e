"""A MoE that is larger than the GPU's budget, with its experts in RAM."""

import json
import math
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.hardware.device import Device, find_host, free_now
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.problem import pose

from . import checkpoints
from .children import Children
from .device import the_gpu
from .measuring import Load, random_prompts
from .report import Row, checked

MIB, GIB = 1 << 20, 1 << 30
_LIMIT_BYTES, _ROOM_BYTES, _GROUP = 12 * GIB, 20 * GIB, 128
_LOAD = Load(context=32_768, prefill=4096, prompt=128, decode=128, repeats=3)
_REHEARSAL = Load(context=8, prefill=2, prompt=1, decode=1, repeats=1, step=1)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_QWEN3_30B = checkpoints.config(
    "qwen3_moe", 2048, 6144, 32, 4, 128, 151_936, num_hidden_layers=48, **_EXPERTS
)
_TINY = checkpoints.TINY_MOE | {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 1}
_TINY |= {"mlp_only_layers": [], "num_experts": 8}


def offloaded_moe(device: Device, children: Children, scratch: Path, *, rehearsal: bool) -> Iterator[Row]:
    room_bytes = min(find_host().spare_bytes, shutil.disk_usage(scratch).free)
    if device.unified or (room_bytes < _ROOM_BYTES and not rehearsal):
        yield Row(
            "Offloaded MoE", "Not run: it needs a GPU with its own memory, and 20 GiB of RAM and of disk"
        )
        return
    folder = children.call(
        "offloading.write_4_bit_experts", scratch / "moe", _TINY if rehearsal else _QWEN3_30B
    )
    limit_bytes = None if rehearsal else min(_LIMIT_BYTES, device.spare_bytes)
    found = children.call("offloading.speed", folder, _REHEARSAL if rehearsal else _LOAD, limit_bytes)
    shape = "A tiny shape" if rehearsal else "Qwen3-30B-A3B's shape"
    yield Row("Offloaded MoE", f"{shape}, random 4-bit experts, {found['slots']:,} of them cached")
    peak = f"{found['peak'] / MIB:,.0f} of {found['limit'] / MIB:,.0f} MiB"
    yield checked("Offloaded: inside the limit", peak, found["slots"] > 0 and found["peak"] <= found["limit"])
    hits = f"; {found['hit_rate']:.0%} of lookups hit, with random routers"
    for label, key, more in (("decode", "decode", hits), ("prefill", "prefill", "")):
        yield Row(
            f"Offloaded: {label}, tokens/s",
            f"{found[key]:,.1f}; estimated {found[f'{key} estimate']:,.1f}{more}",
        )


def speed(folder: str, sizes: list[int], limit_bytes: int | None) -> dict[str, float]:
    """With no limit, it takes one that is a little too small for the whole model."""
    load, before = Load(*sizes), the_gpu()
    options = vars(load.settings(folder)) | {"max_num_seqs": 1, "speculation": False}
    limit_bytes = limit_bytes or plan(Settings(**options)).total_bytes - MIB // 16
    settings = Settings(**options | {"memory_limit": limit_bytes})
    problem = pose(open_model(settings), settings, "serve")
    with Engine(settings) as engine:

        def seconds(prompt: int, tokens: int) -> float:
            began = time.perf_counter()
            list(engine.complete(random_prompts(1, prompt)[0], Sampling(max_tokens=tokens, ignore_eos=True)))
            return time.perf_counter() - began

        def median(prompt: int, tokens: int) -> float:
            return statistics.median(seconds(prompt, tokens) for _ in range(load.repeats))

        decode = load.decode / median(1, load.decode)  # a prompt of one token is a step like the rest
        prefill, stats = load.prefill / median(load.prefill, 1), engine._service.loop.stats
        estimate = problem.speed(engine.plan.capacity, locality=1.0)
        return {
            "decode": decode,
            "prefill": prefill,
            "decode estimate": estimate.decode_tokens_per_second,
            "prefill estimate": estimate.prefill_tokens_per_second,
            "hit_rate": stats.expert_hits / max(1, stats.expert_lookups),
            "slots": sum(stage.expert_slots for stage in engine.plan.capacity.stages),
            "peak": before.free_bytes - free_now(before).free_bytes,
            "limit": limit_bytes,
        }


def write_4_bit_experts(folder: Path, values: dict[str, Any]) -> Path:
    """The experts are GPTQ's, in a second file, and all cut from one random block."""
    import torch

    shapes = checkpoints.tensor_shapes(values)
    experts = {name.removesuffix("weight"): shapes.pop(name) for name in [*shapes] if ".experts." in name}
    checkpoints.write_random(folder, values, shapes=shapes)
    (folder / "model.safetensors").rename(folder / "dense.safetensors")
    count = 2 * max(map(math.prod, experts.values()))
    blocks = {
        "qweight": ("I32", torch.randint(256, (count,), dtype=torch.uint8)),
        "qzeros": ("I32", torch.full((count,), 0x77, dtype=torch.uint8)),
        "scales": ("F16", torch.full((count,), 0.004, dtype=torch.float16).view(torch.uint8)),
    }
    header, pieces, end = {}, [], 0
    for index, (module, (rows, columns)) in enumerate(experts.items()):
        groups, start = columns // _GROUP, index * 4098 % count // 4 * 2
        for part, shape in (
            ("qweight", (columns // 8, rows)),
            ("qzeros", (groups, rows // 8)),
            ("scales", (groups, rows)),
        ):
            dtype, block = blocks[part]
            pieces.append(block[start : start + math.prod(shape) * int(dtype[1:]) // 8].numpy().data)
            header[module + part] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end := end + len(pieces[-1])],
            }
    text = json.dumps(header).encode()
    with open(folder / "experts.safetensors", "wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, *pieces])
    files = dict.fromkeys(shapes, "dense.safetensors") | dict.fromkeys(header, "experts.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False}
    return checkpoints.write_config(folder, values | {"quantization_config": scheme})
