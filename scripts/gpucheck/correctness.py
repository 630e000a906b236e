"""Whole models against transformers."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.profile import warm_up
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence

from .checkpoints import (
    TINY,
    TINY_DEEPSEEK_V3,
    TINY_GEMMA,
    TINY_GEMMA_4,
    TINY_GPT_OSS,
    TINY_MLA,
    TINY_MOE,
    TINY_QWEN_3_5,
    fuse_experts,
    write_config,
    write_gptq,
    write_random,
)
from .device import ON_GPU, gpu_dtypes
from .report import Row, checked


def _generate(
    folder: Path, prompts: list[list[int]], *, quick: bool = False, **options: object
) -> tuple[list[list[int]], torch.Tensor]:
    """Greedily, all at once. Sequence i gets 3 + i tokens, so that the batch shrinks through the graphs."""
    settings = Settings(folder, max_model_len=128, max_num_seqs=4, max_num_batched_tokens=48, **ON_GPU)
    model, planned = open_model(Settings(folder)), plan(replace(settings, **options))
    with closing(NativeRunner(model.spec, planned)) as runner:
        if quick:  # the interpreter has nothing to compile before a capture
            for size in planned.graph_sizes:
                runner.capture(size)
        else:
            warm_up(runner, model.spec, planned)
        runner.load(model.checkpoint.source, model.checkpoint.tensors)
        scheduler, logits = Scheduler(planned.capacity), {Sequence(prompt): [] for prompt in prompts}
        lengths = {sequence: 3 + index for index, sequence in enumerate(logits)}
        for sequence in logits:
            scheduler.add(sequence)
        while chunks := scheduler.next_batch():
            sampled = [chunk.sequence for chunk in chunks if chunk.samples]
            outputs = runner.run(chunks, [Sampler(Sampling(temperature=0), [], 1) for _ in sampled])
            scheduler.commit(chunks)
            with runner.backend.gpu.active():
                rows = runner.buffers["logits"].cpu()
            for sequence, output, row in zip(sampled, outputs, rows, strict=False):
                sequence.tokens.append(output.token)
                logits[sequence].append(row)
                if sequence.generated == lengths[sequence]:
                    scheduler.remove(sequence)
    return [list(s.tokens) for s in logits], torch.stack([row for rows in logits.values() for row in rows])


def _prompts(*lengths: int) -> list[list[int]]:
    return [[(7 * at * length) % 1000 for at in range(length)] for length in lengths]


def _theirs(folder: Path, prompts: list[list[int]], texts: list[list[int]], dtype: str) -> torch.Tensor:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    with torch.no_grad():
        rows = (model(torch.tensor([text[:-1]])).logits[0] for text in texts)
        return torch.cat([row[len(prompt) - 1 :] for row, prompt in zip(rows, prompts, strict=True)]).double()


def _exactly(name: str, folder: Path, twin: Path, prompts: list[list[int]], **options: object) -> Row:
    return _compared(name, twin, prompts, *_generate(folder, prompts, dtype="float32", **options))


def _compared(
    name: str, twin: Path, prompts: list[list[int]], texts: list[list[int]], ours: torch.Tensor
) -> Row:
    error = float((ours - _theirs(twin, prompts, texts, "float32")).abs().max())
    return checked(f"Tiny {name}, float32", f"Logits within {error:.1e} of transformers'", error < 1e-4)


def _near_float64(name: str, folder: Path, prompts: list[list[int]], **options: object) -> Row:
    """Where norms magnify rounding, transformers' own float32 error sets the bound."""
    texts, ours = _generate(folder, prompts, dtype="float32", **options)
    exact, theirs = (_theirs(folder, prompts, texts, dtype) for dtype in ("float64", "float32"))
    errors = [float((found - exact).abs().max()) for found in (ours, theirs)]
    result = "Logits within {:.1e} of float64; transformers' {:.1e}".format(*errors)
    return checked(f"Tiny {name}", result, errors[0] < max(3 * errors[1], 1e-4))


def kinds(quick: bool, scratch: Path) -> Iterator[Row]:
    """Other layers and formats. Their prompts run eagerly, and all later steps as padded graphs."""
    prompts, small = _prompts(29, 1, 5), {"max_num_batched_tokens": 16, "quick": quick}
    mla = write_random(scratch / "mla", TINY_MLA, 0.15)
    gemma = write_random(scratch / "gemma", TINY_GEMMA, 0.15)
    twin = write_random(scratch / "twin", TINY_MOE, 0.15)
    yield _exactly("deepseek_v2", mla, mla, prompts, **small)
    yield _exactly("gemma3", gemma, gemma, prompts, **small)
    for name, values in (("qwen3_5_moe", TINY_QWEN_3_5), ("gemma4", TINY_GEMMA_4)):
        folder = fuse_experts(write_random(scratch / name, values, 0.15), values["num_experts"])
        yield _exactly(name, folder, folder, prompts, **small)
        if not quick:
            write_config(folder, values | {"rms_norm_eps": 1e-6})
            yield _near_float64(f"{name}, real epsilon", folder, prompts, **small)
    if not quick:  # a quick check has their kernels alone
        gpt_oss = fuse_experts(write_random(scratch / "gpt_oss", TINY_GPT_OSS, 0.15), 3)
        deepseek = write_random(scratch / "deepseek_v3", TINY_DEEPSEEK_V3, 0.15)
        yield _exactly("gpt_oss", gpt_oss, gpt_oss, prompts, **small)
        yield _exactly("deepseek_v3", deepseek, deepseek, prompts, **small)
    yield _exactly("GPTQ qwen3_moe", write_gptq(scratch / "gptq", twin), twin, prompts, **small)

    # transformers has neither. A last bit may tip a value's rounding, so only the mean is bounded.
    options = {"dtype": "float32", "quantization": "int4", "kv_cache_dtype": "fp8", **small}
    ours, reference = (
        _generate(gemma, prompts, backend=name, **options)[1] for name in ("cuda", "reference")
    )
    error = float((ours - reference).abs().mean())
    yield checked(
        "Tiny gemma3, int4, fp8 KV cache", f"Mean distance from the reference: {error:.1e}", error < 5e-3
    )


def models(quick: bool, scratch: Path) -> Iterator[Row]:
    prompts, sizes = _prompts(70, 1, 19), {}
    if quick:
        prompts, sizes = _prompts(21, 1, 5), {"max_num_batched_tokens": 16, "quick": True}
    llama = write_random(scratch / "llama", TINY, 0.15)
    captured = _generate(llama, prompts, dtype="float32", **sizes)
    yield _compared("llama", llama, prompts, *captured)

    dtype = gpu_dtypes()[0]
    texts, ours = _generate(llama, prompts, dtype=dtype, **sizes)
    exact = _theirs(llama, prompts, texts, "float32")
    errors = [float((found - exact).abs().mean()) for found in (ours, _theirs(llama, prompts, texts, dtype))]
    result = "Mean distance from float32: {:.4f}; transformers' {:.4f}".format(*errors)
    yield checked(f"Tiny llama, {dtype}", result, errors[0] <= errors[1])
    if quick:
        return

    qwen = TINY | {"model_type": "qwen3", "attention_bias": True, "tie_word_embeddings": True}
    qwen |= {"use_sliding_window": True, "sliding_window": 23, "max_window_layers": 1}
    folder = write_random(scratch / "qwen", qwen, 0.15)
    yield _exactly("windowed qwen3", folder, folder, prompts)

    (texts, ours), (eager_texts, eager) = (
        captured,
        _generate(llama, prompts, dtype="float32", enforce_eager=True),
    )
    error = float((ours - eager).abs().max())  # padding changes the order of cuBLAS's sums
    holds = texts == eager_texts and error < 2e-5
    yield checked("Graphs against eager", f"{len(ours)} tokens, logits within {error:.1e}", holds)

    for backend in ("cuda", "reference"):
        options = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 32, "dtype": "float32"}
        with Engine(Settings(llama, device="cuda", backend=backend, **options)) as engine:
            sampling = Sampling(temperature=0, max_tokens=len(texts[2]) - len(prompts[2]), ignore_eos=True)
            output = [token for delta in engine.complete(prompts[2], sampling) for token in delta.token_ids]
        result = f"Starts on {engine.plan.device}, and gives the same {len(output)} tokens"
        yield checked(f"Engine, {backend} backend", result, prompts[2] + output == texts[2])
    yield _speculation(llama)


def _speculation(folder: Path) -> Row:
    """The bias makes an output that mostly repeats one token, so that draft tokens are accepted."""
    sampling = Sampling(seed=1, max_tokens=24, logit_bias={40: 30, 41: 28})
    options = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 8, "dtype": "float32"}
    outputs = []
    for speculation in (False, True):
        with Engine(Settings(folder, speculation=speculation, **options, **ON_GPU)) as engine:
            outputs.append([delta.token_ids for delta in engine.complete([40] * 6, sampling)])
            stats = engine._service.loop.stats
    result = f"{stats.accepted_tokens} of {stats.draft_tokens} draft tokens accepted"
    return checked(
        "Speculation against plain", result, outputs[0] == outputs[1] and stats.accepted_tokens > 0
    )
