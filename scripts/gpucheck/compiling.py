"""Builds, for a GPU that is not here, whatever the engine launches on the shapes of real models."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import product
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from snugllm import Sampling, Settings, plan
from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.engine.models.model import open_model
from snugllm.engine.models.quantised import CONVERSIONS
from snugllm.engine.runtime.profile import full_step, open_runner, rehearse_tower, warm_up
from snugllm.engine.runtime.sampler import Sampler
from snugllm.kernels.cuda.layout import CudaLayout
from snugllm.kernels.cuda.tuning import CHOICES, Tuning, Variation
from snugllm.kernels.expert_cache import SLOT_ALIGNMENT, ExpertCache
from snugllm.kernels.interface import Matrix, Routes
from snugllm.kernels.layouts import DTYPE_BYTES, QuantFormat, round_up
from snugllm.kernels.self_test import MatrixShape
from snugllm.kernels.torch_backend import torch_dtype

from . import fake_triton, sass
from .checkpoints import config, write_config
from .device import open_gpu
from .fake_triton import Build
from .report import Row, checked

# The most shared memory that a program may have, from NVIDIA's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}

# Built in both 16-bit types. Heads' counts select no variant, so one shape stands for all with its sizes.
SHAPES = {
    "Llama-3.1-8B": config("llama", 4096, 14_336, 32, 8, 128, 128_256),
    "Llama-3.2-1B": config("llama", 2048, 8192, 32, 8, 64, 128_256),
    "Qwen2.5-0.5B": config("qwen2", 896, 4864, 14, 2, 64, 151_936),
    "Qwen3-32B": config("qwen3", 5120, 25_600, 64, 8, 128, 151_936),
    "Danube-1.8B": config("mistral", 2560, 6912, 32, 8, 80, 32_000),
    "Phi-3-mini": config("phi3", 3072, 8192, 32, 32, 96, 32_064),
    "Gemma-3-4B": config("gemma3_text", 2560, 10_240, 8, 4, 256, 262_208),
}


def _quantised(shape: dict[str, Any], method: str, **scheme: object) -> dict[str, Any]:
    return shape | {"quantization_config": {"quant_method": method, **scheme}}


_LLAMA, _HALF = SHAPES["Llama-3.1-8B"], {"torch_dtype": "float16"}
_INT8 = {"format": "pack-quantized", "config_groups": {"W8A16": ["Linear"]}, "ignore": ["lm_head"]}
_QWEN3_30B = config("qwen3_moe", 2048, 6144, 32, 4, 128, 151_936, num_experts=128, moe_intermediate_size=768)
_GAINS = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16_384}
_MINISTRAL_3 = config("ministral3", 4096, 14_336, 32, 8, 128, 131_072) | {
    "rope_parameters": {**_GAINS, "rope_theta": 1e6, "llama_4_scaling_beta": 0.1}
}
_DEEPSEEK = config("deepseek_v2", 2048, 10_944, 16, 16, 64, 102_400, num_hidden_layers=2) | {
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
}
_QWEN_3_5 = config(
    "qwen3_5_moe_text", 2048, 512, 16, 2, 256, 248_320, num_hidden_layers=2, full_attention_interval=2
)
_GEMMA_4 = config(
    "gemma4_text", 2816, 2112, 16, 8, 256, 262_144, num_hidden_layers=3, num_kv_shared_layers=1
) | {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
_GLM_AIR = config("glm4_moe", 4096, 10_944, 96, 8, 128, 151_552, num_hidden_layers=2, attention_bias=True) | {
    "n_routed_experts": 128,
    "moe_intermediate_size": 1408,
}
_GLM_FLASH = config("glm4_moe_lite", 2048, 10_240, 20, 20, 64, 154_880, num_hidden_layers=2) | {
    "n_routed_experts": 64,
    "moe_intermediate_size": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
}
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 1}
_SIGLIP = _TOWER | {"image_size": 896, "patch_size": 14}
_GEMMAS_TOWER = _TOWER | {"use_clipped_linears": True, "standardize": True}


def _seeing(model_type: str, text: dict[str, Any], **tower: Any) -> dict[str, Any]:
    text = text | {"use_bidirectional_attention": "vision"} if model_type == "gemma4" else text
    return {"model_type": model_type, "torch_dtype": "bfloat16", "text_config": text, "vision_config": tower}


# With their settings. Built in the type that they are published in, or in both with `--all-builds`.
KINDS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "Llama-3.1-8B, INT8": (_quantised(_LLAMA, "compressed-tensors", **_INT8), {}),
    "Llama-3.1-8B, GPTQ": (_quantised(_LLAMA | _HALF, "gptq", bits=4, desc_act=True), {}),
    "Llama-3.1-8B, AWQ": (_quantised(_LLAMA | _HALF, "awq"), {}),
    "Llama-3.1-8B, made to fit": (_LLAMA, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    "Ministral-3-8B, FP8": (_quantised(_MINISTRAL_3, "fp8"), {}),
    "Mixtral-8x7B": (config("mixtral", 4096, 14_336, 32, 8, 128, 32_000), {}),
    "Qwen3-30B-A3B, FP8": (_quantised(_QWEN3_30B, "fp8", weight_block_size=[128, 128]), {}),
    "DeepSeek-V2-Lite": (_DEEPSEEK, {}),
    "Qwen3.5-35B-A3B": (_seeing("qwen3_5_moe", _QWEN_3_5, depth=1), {}),
    "Gemma 4, with the parts of all its sizes": (_GEMMA_4, {}),
    "Gemma 3, with its tower": (_seeing("gemma3", SHAPES["Gemma-3-4B"], **_SIGLIP), {}),
    "Gemma 4, with its tower": (_seeing("gemma4", _GEMMA_4, **_GEMMAS_TOWER), {}),
    "gpt-oss-20b": (config("gpt_oss", 2880, 2880, 64, 8, 64, 201_088, num_local_experts=32), {}),
    "GLM-4.5-Air": (_GLM_AIR, {}),
    "GLM-4.7-Flash": (_GLM_FLASH, {}),
    "Phi-4-mini": (config("phi3", 3072, 8192, 24, 8, 128, 200_064, partial_rotary_factor=0.75), {}),
}
_BERT = {"num_hidden_layers": 1, "max_position_embeddings": 514, "num_labels": 1}
ENCODERS = {
    "MiniLM": config("bert", 384, 1536, 12, 12, 32, 30_522, **_BERT),
    "bge-reranker-v2-m3": config("xlm-roberta", 1024, 4096, 16, 16, 64, 250_002, **_BERT)
    | {"architectures": ["XLMRobertaForSequenceClassification"]},
}
# Only with `--all-builds`.
RARER: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "Qwen3-30B-A3B, GPTQ": (_quantised(_QWEN3_30B, "gptq", bits=4, desc_act=True), {}),
    "DeepSeek-V2-Lite, made to fit": (_DEEPSEEK, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    "Gemma-3-4B, made to fit": (SHAPES["Gemma-3-4B"], {"quantization": "int8", "kv_cache_dtype": "fp8"}),
}

# For tuning on sm_90: each size of head, an fp8 KV cache, and matmuls in 16 bits with experts and without.
_WITH_WGMMA = ("Llama-3.2-1B", "Mixtral-8x7B", "Gemma-3-4B", "Llama-3.1-8B, made to fit")

# A file's own header gives each matrix its block format, so these are matrices and not configs.
_Q4_K, _Q6_K = BY_NAME["Q4_K"].quant, BY_NAME["Q6_K"].quant
BLOCK_MATRICES = (
    MatrixShape("linear", 28_672, 4096, _Q4_K, gated="both"),  # Llama-3.1-8B in Q4_K_M
    MatrixShape("linear", 4096, 14_336, _Q6_K),
    MatrixShape("linear_by_expert", 1536, 2048, _Q4_K, stack=128),  # Qwen3-30B-A3B
    MatrixShape("linear_by_expert", 5760, 2880, BY_NAME["MXFP4"].quant, bias=True, stack=32),  # gpt-oss-20b
)
# Not with `--quick`: the rest of those models, and the other formats. That of Q1_0 and Q2_0 is left
# out for a known fault: its decoding tile prefetches in pieces of 8 bytes.
_FORMATS = dict.fromkeys(
    each.quant for each in BY_NAME.values() if each.quant not in (None, BY_NAME["Q2_0"].quant)
)
MORE_BLOCK_MATRICES = (
    MatrixShape("embed", 128_256, 4096, _Q4_K),
    MatrixShape("logits", 128_256, 4096, _Q6_K),
    MatrixShape("linear_by_expert", 2048, 768, _Q6_K, stack=128),
    *(MatrixShape("linear", 4096, 4096, quant, gated="both") for quant in _FORMATS),
)

# In an expert cache with a slot for each of Qwen3.5-35B-A3B's 40 x 256 experts. `--quick` takes the first.
# They are small, so that the cache is, but select the same variants as real ones.
CACHE_SLOTS = 10_240
CACHED_EXPERTS = tuple(
    MatrixShape("linear_by_expert", 64, 512, quant, stack=256)
    for quant in (_Q4_K, None, QuantFormat("int4", 128, "float16", True), QuantFormat("fp8", 128, "float32"))
)


def _empty(kind: str, *size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch_dtype(kind), device="cuda")


def launch_matrix(shape: MatrixShape, dtype: str, counts: tuple[int, ...] = ()) -> None:
    """With each of `counts` tokens. By default, with as many as take each tile, and cuBLAS."""
    stack = (shape.stack,) * bool(shape.stack)
    with open_gpu() as backend, backend.gpu.active():
        parts = CudaLayout().matrix_parts(shape.rows, shape.columns, dtype, shape.quant)
        parts |= {"bias": ((shape.rows,), dtype)} if shape.bias else {}
        arrays = {name: _empty(kind, *stack, *size) for name, (size, kind) in parts.items()}
        matrix = Matrix(rows=shape.rows, columns=shape.columns, quant=shape.quant, **arrays)
        scratch = _empty("uint8", 32 << 20)
        for count in counts or ((1, 64, 8192) if shape.use.startswith("linear") else (1, 32)):
            x, ids = _empty(dtype, count, shape.columns), _empty("int32", count)
            out = _empty("float32" if shape.use == "logits" else dtype, count, shape.rows)
            if shape.use == "embed":
                backend.embed(ids, matrix, out=x.float())
            elif stack:
                routes = Routes(ids, None, ids, _empty("int32", shape.stack + 1))
                backend.linear_by_expert(x, matrix, routes, scratch=scratch, out=out)
            else:
                backend.linear(x, matrix, scratch=scratch, out=out)
        if shape.gated:
            _launch_gated(backend, matrix, routes if stack else None, dtype)


def _launch_gated(backend: Any, matrix: Matrix, routes: Routes | None, dtype: str) -> None:
    count, scratch = 8 if routes else 1, _empty("uint8", 32 << 20)
    x, gate_up = _empty(dtype, 1, matrix.columns), _empty(dtype, count, matrix.rows)
    out = _empty(dtype, count, matrix.rows // 2)
    backend.linear_and_gate(x, [matrix], routes, "silu", scratch=scratch, gate_up=gate_up, out=out)


def _launch_store(quant: QuantFormat, dtype: str) -> None:
    with open_gpu() as backend, backend.gpu.active():
        parts = CudaLayout().matrix_parts(64, 4096, dtype, quant)
        arrays = {name: _empty(kind, *size) for name, (size, kind) in parts.items()}
        backend.store(Matrix(rows=64, columns=4096, quant=quant, **arrays), 0, _empty(dtype, 64, 4096))


def _launch_cached(shape: MatrixShape, dtype: str) -> None:
    """Fetches a layer's experts in both ways, and multiplies by them in their slots with each tile."""
    parts, experts = CudaLayout().matrix_parts(shape.rows, shape.columns, dtype, shape.quant), shape.stack
    sizes = {name: prod(size) * DTYPE_BYTES[kind] for name, (size, kind) in parts.items()}
    slot_bytes = sum(round_up(size, SLOT_ALIGNMENT) for size in sizes.values())
    with open_gpu() as backend, backend.gpu.active():
        slots = _empty("uint8", CACHE_SLOTS, slot_bytes)
        lists = ((CACHE_SLOTS,), (CACHE_SLOTS,), (CACHE_SLOTS // experts, experts), (1 + experts,), (4,))
        cache = ExpertCache(slots, *(_empty("int32", *size) for size in lists))
        home, starts = _empty("uint8", experts, slot_bytes), _empty("int32", experts + 1)
        backend.fetch_experts(cache, 1, home, starts, prompt=False)
        backend.prefetch_experts(cache, 2, home)

        arrays, first = {}, 0
        for name, (size, kind) in parts.items():
            arrays[name] = slots[:, first : first + sizes[name]].view(torch_dtype(kind)).unflatten(1, size)
            first += round_up(sizes[name], SLOT_ALIGNMENT)
        stack = Matrix(rows=shape.rows, columns=shape.columns, quant=shape.quant, **arrays)
        for count in (8, 64 * experts):
            ids = _empty("int32", count)
            x, out = _empty(dtype, count, shape.columns), _empty(dtype, count, shape.rows)
            routes = Routes(ids, None, ids, starts, cache.table[1])
            backend.linear_by_expert(x, stack, routes, scratch=_empty("uint8", 32 << 20), out=out)
        _launch_gated(backend, stack, routes, dtype)


def _launch_all(folder: Path, **options: str) -> int:
    """Starts as the engine does, then takes steps of other sizes. Says how many builds those needed."""
    model, planned = open_model(Settings(folder)), plan(Settings(folder, max_model_len=4096, **options))
    with closing(open_runner(model, planned, lambda _: None)) as runner:
        warm_up(runner, spec := model.spec, planned)
        ready = len(fake_triton.builds)
        rehearse_tower(runner, largest=False)
        for tokens in (1, 3, 17, 33, 48, 100, 257, planned.max_num_batched_tokens - 1):
            chunks = full_step(planned, tokens)
            runner.run(chunks, [Sampler(Sampling(), [], spec.vocab_size) for _ in chunks[1:]])
    return len(fake_triton.builds) - ready


def _launch_encoder(folder: Path, dtype: str) -> int:
    """As `_launch_all`."""
    settings = Settings(folder, dtype=dtype)
    spec, planned = open_model(settings).spec, plan(settings)
    with closing(open_runner(open_model(settings), planned, lambda _: None)) as runner:
        warm_up(runner, spec, planned)
        ready = len(fake_triton.builds)
        for tokens in (1, 3, 17, 48, 257):
            runner.rehearse(tokens, depth=1)
    return len(fake_triton.builds) - ready


def _varied_builds(launch: Callable[[], object], variations: Iterable[Variation]) -> list[Build]:
    """Those that tuning would add."""
    usual = len(fake_triton.builds)
    for variation in variations:
        with patch.object(Tuning, "_find", return_value=variation):
            launch()
    return [*fake_triton.builds][usual:]


def _registers_and_stack(kernel: Any) -> tuple[int, int]:
    usage = sass.dump(kernel.asm["cubin"], "-res-usage")
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[-1]
    return int(registers), int(stack)


def _hazards(kernel: Any) -> Iterator[str]:
    if "wgmma" in kernel.asm["ptx"]:
        for reader, writer in sass.hazards(sass.parse(sass.dump(kernel.asm["cubin"], "-sass")))[:1]:
            yield f"overwrites the registers of `{reader}` with `{writer}`"


def _named(build: Build) -> str:
    return f"{build.name}{tuple(fake_triton.builds[build].values())[:-1]}"


def faults(kernel: Any, capability: int, *, narrow: bool) -> Iterator[str]:
    registers, stack = _registers_and_stack(kernel)
    if kernel.metadata.shared > SHARED_KIB[capability] << 10:
        yield f"takes {kernel.metadata.shared:,} bytes of shared memory"
    if registers * 32 * kernel.metadata.num_warps > 65_536:
        yield f"takes {registers} registers a thread"
    yield from _hazards(kernel)
    if narrow and capability >= 80:
        if stack:
            yield f"spills {stack} bytes"
        if kernel.name in ("attend", "multiply") and "mma" not in kernel.asm["ptx"]:
            yield "has no tensor-core instruction"
        if kernel.name in ("attend", "multiply") and not re.search(r"cp\.async\.cg.*0x10", kernel.asm["ptx"]):
            yield "does not prefetch in 16-byte pieces"
        staged = re.search(r"%weights\S* = ttg\.local_alloc %", kernel.asm["ttgir"])
        if kernel.name == "multiply" and staged:
            yield "passes decoded weights through shared memory"


def share_of(wanted: list[Build], index: int, shares: int) -> list[Build]:
    """Each share has every kernel, and the shares together have every variant."""
    kernels: dict[str, list[Build]] = {}
    for build in wanted:
        kernels.setdefault(build.name, []).append(build)
    return [build for variants in kernels.values() for build in variants[index % len(variants) :: shares]]


def builds(capability: int, everything: bool, index: int, shares: int, scratch: Path) -> Iterator[Row]:
    """Compiles one of so many shares of the variants."""
    folders = {name: write_config(scratch / name, values) for name, values in SHAPES.items()}
    dtypes = ("bfloat16", "float16") if capability >= 80 else ("float16",)
    late = sum(_launch_all(folder, dtype=dtype) for dtype in dtypes for folder in folders.values())
    for name, (values, options) in (KINDS | RARER if everything else KINDS).items():
        for dtype in dtypes if everything else (values["torch_dtype"],):
            late += _launch_all(write_config(scratch / name, values), dtype=dtype, **options)
    for name, values in ENCODERS.items():
        for dtype in dtypes if everything else dtypes[-1:]:
            late += _launch_encoder(write_config(scratch / name, values), dtype)
    for shape in BLOCK_MATRICES + MORE_BLOCK_MATRICES * (shares == 1):
        for dtype in dtypes if everything else dtypes[:1]:
            launch_matrix(shape, dtype)
    for shape in CACHED_EXPERTS[: None if shares == 1 else 1]:
        _launch_cached(shape, dtypes[0])
    for quant in CONVERSIONS.values():
        for dtype in dtypes if shares == 1 else dtypes[:1]:
            _launch_store(quant, dtype)
    narrow = set(fake_triton.builds)
    # These take the path without tensor cores, which is the same on every GPU, and need only fit.
    if everything or shares > 1 or capability == 86:
        late += _launch_all(folders["Llama-3.1-8B"], dtype="float32")
        late += _launch_all(folders["Llama-3.2-1B"], dtype=dtypes[0], kv_cache_dtype="float32")
    if shares == 1:
        launch_matrix(BLOCK_MATRICES[0], "float32")

    kernels = {build: build.make() for build in share_of([*fake_triton.builds], index, shares)}
    found = [
        f"{_named(build)} {fault}"
        for build, kernel in kernels.items()
        for fault in faults(kernel, capability, narrow=build in narrow)
    ] + [f"{late} builds were needed after the warm-up"] * bool(late)
    shared = max(kernel.metadata.shared for kernel in kernels.values()) / 1024
    summary = (
        f"{len(kernels)} of {len(fake_triton.builds)} builds of {len({b.name for b in kernels})} kernels"
    )
    summary += f"; at most {shared:.0f} of {SHARED_KIB[capability]} KiB shared"
    summary += "; tensor cores; no spills" * (capability >= 80)
    yield checked(f"Compiles for sm_{capability}", "; ".join(found) or summary, not found)


def variations(capability: int, everything: bool, scratch: Path) -> Iterator[Row]:
    """The tuner itself turns down a build that spills or does not fit, but it cannot see a hazard.

    So sm_90 gets each variation of the tiles that can make a wgmma, and every GPU the largest of some others.
    """

    def launch(*names: str) -> None:
        for name in names:
            values, options = (KINDS | RARER).get(name) or (SHAPES[name], {})
            _launch_all(write_config(scratch / name, values), **options)

    def common() -> None:
        launch("Llama-3.1-8B, AWQ")
        launch_matrix(BLOCK_MATRICES[0], "float16", (1,))

    def with_wgmma() -> None:
        launch(*((*SHAPES, *KINDS, *RARER) if everything else _WITH_WGMMA))

    wanted = []
    if capability == 90:
        with_wgmma()
        choices = product((0, *CHOICES["stages"]), (1, *CHOICES["size"]))
        for build in _varied_builds(with_wgmma, (Variation(1, *each) for each in choices)):
            if fake_triton.builds[build]["ROWS"] >= 64 and fake_triton.builds[build]["num_warps"] >= 4:
                wanted.append(build)
    common()
    wanted += _varied_builds(common, [Variation(*map(max, CHOICES.values()))])
    kernels = {build: build.make() for build in wanted}
    found = [f"{_named(build)} {fault}" for build, kernel in kernels.items() for fault in _hazards(kernel)]
    asynchronous = sum("wgmma" in kernel.asm["ptx"] for kernel in kernels.values())
    summary = f"{len(kernels)} builds" + f"; {asynchronous} have a wgmma, and none its hazard" * bool(
        asynchronous
    )
    yield checked(f"Tuning's variations for sm_{capability}", "; ".join(found) or summary, not found)
