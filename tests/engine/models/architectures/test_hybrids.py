"""Qwen3.5 and Gemma 4 against transformers, however their tokens are cut, batched and reused."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from quantised import WIDE, awq, fp8, gptq, rewrite
from snugllm import Engine, Sampling, Settings, plan
from snugllm.engine.runtime.sampler import Sampler
from snugllm.engine.scheduling.scheduler import Scheduler
from snugllm.engine.scheduling.sequence import Sequence
from support import (
    BACKENDS,
    GEMMA_4,
    GEMMA_4_EXPERTS,
    GEMMA_4_SHARING,
    QWEN_3_5,
    QWEN_3_5_EXPERTS,
    TEMPLATE,
    edit_json,
    loaded_runner,
    our_logits,
    random_tokens,
    their_logits,
    write_model,
)

TOKENS = random_tokens(150)
MODELS = {
    "qwen3_5": ("qwen3_5_text", QWEN_3_5 | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_3_5_EXPERTS | {"tie_word_embeddings": True}),
    "gemma4 with experts": ("gemma4_text", GEMMA_4_EXPERTS | {"final_logit_softcapping": 3.0}),
    "gemma4 with shared caches": ("gemma4_text", GEMMA_4_SHARING),
}
each_model = pytest.mark.parametrize("name", list(MODELS))
# These have the same kinds of layers as the models above, so they take fewer tests.
RELATIVES = {
    "qwen3_next": ("qwen3_next", QWEN_3_5_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gemma4_unified": (
        "gemma4_unified_text",
        {key: value for key, value in GEMMA_4_SHARING.items() if "per_layer" not in key}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0},
    ),
}
MODELS |= RELATIVES


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(
        lambda name: write_model(tmp_path_factory.mktemp("hybrid"), MODELS[name][0], **MODELS[name][1])
    )


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-4, rtol=0)


@each_model
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_transformers_in_chunks_of_any_size(written, name, backend):
    theirs, runs = their_logits(written(name), TOKENS[:80])[74:], []
    for chunk in (1, 5, 64, 256):
        options = {"backend": backend, "max_num_batched_tokens": chunk, "max_num_seqs": 1}
        runs.append(our_logits(written(name), TOKENS[:80], 75, **options))
        close(runs[-1], theirs)
    assert backend != "cpu" or all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize("name", RELATIVES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_relative_matches_transformers(written, name, backend):
    ours = our_logits(written(name), TOKENS[:40], 36, backend=backend, max_num_batched_tokens=24)
    close(ours, their_logits(written(name), TOKENS[:40])[35:])


@each_model
def test_at_a_real_epsilon_logits_are_as_near_float64_as_transformers_float32_is(written, tmp_path, name):
    folder, tokens = shutil.copytree(written(name), tmp_path / "model"), TOKENS[:80]
    edit_json(folder / "config.json", rms_norm_eps=1e-6)
    exact = their_logits(folder, tokens, torch.float64)
    theirs = (their_logits(folder, tokens) - exact).abs().max()
    assert theirs < 1e-3  # or the bound would mean little
    for backend in BACKENDS:
        # Ours is 0.2 to 1.2 times theirs, by chance. An epsilon of 1e-5 makes it 30 times or more.
        assert (our_logits(folder, tokens, 1, backend=backend) - exact).abs().max() < 3 * theirs


@each_model
@pytest.mark.parametrize("backend", BACKENDS)
def test_logits_match_transformers_in_a_batch_that_is_preempted_and_reuses_prefixes(written, name, backend):
    # The first is alone, and the others then part from it or from each other.
    texts = [TOKENS[:60], TOKENS[:55] + TOKENS[100:], TOKENS[:50] + TOKENS[90:140], TOKENS[70:130]]
    lengths, options = (
        (50, 70, 62, 3),
        {"max_model_len": 112, "max_num_seqs": 3, "max_num_batched_tokens": 24},
    )
    sequences = {Sequence(text[:length]): text for text, length in zip(texts, lengths, strict=True)}
    logits = {sequence: [] for sequence in sequences}
    with loaded_runner(written(name), backend=backend, **options) as (runner, planned):
        scheduler = Scheduler(replace(planned.capacity, pages=12))
        for group in ([*sequences][:1], [*sequences][1:]):
            for sequence in group:
                scheduler.add(sequence)
            while chunks := scheduler.next_batch():
                sampled = [chunk.sequence for chunk in chunks if chunk.samples]
                runner.run(chunks, [Sampler(Sampling(), [], 1) for _ in sampled])
                scheduler.commit(chunks)
                for sequence, row in zip(sampled, torch.as_tensor(runner.buffers["logits"]), strict=False):
                    logits[sequence].append(row.clone())
                    sequence.tokens.extend(sequences[sequence][sequence.computed :][:1])
                    if not sequence.pending:
                        scheduler.remove(sequence)
    assert scheduler.preemptions and [each.cached_tokens for each in sequences] == [0, 48, 48, 0]
    for sequence, text in sequences.items():
        close(torch.stack(logits[sequence]), their_logits(written(name), text)[sequence.prompt_length - 1 :])


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4 with shared caches"])
def test_a_second_turn_computes_only_what_follows_the_first_question_though_reasoning_is_dropped(
    written, name
):
    template = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    settings = Settings(written(name), chat_template=template, max_num_seqs=1)
    first = [{"role": "user", "content": "red green blue " * 35}]
    second = [*first, {"role": "assistant", "content": "black"}, {"role": "user", "content": "and?"}]
    sampling = Sampling(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0)
    with Engine(settings) as engine, Engine(replace(settings, enable_prefix_caching=False)) as forgetful:
        asked = [*engine.chat(first, sampling)][-1].prompt_tokens
        reused, fresh = ([*each.chat(second, sampling)] for each in (engine, forgetful))
    assert asked > 90 and asked - 32 <= reused[0].cached_tokens < asked and fresh[0].cached_tokens == 0
    assert [delta.logprobs for delta in reused] == [delta.logprobs for delta in fresh]


@pytest.mark.parametrize(
    "scheme", [gptq(sym=False, desc_act=True), awq(), fp8([32, 32])], ids=["gptq", "awq", "fp8"]
)
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "gemma4_text"])
def test_quantised_checkpoints(tmp_path, family, scheme):
    sizes = {"linear_num_value_heads": 8, "linear_value_head_dim": 12, "attention_k_eq_v": True}
    sizes |= {"num_hidden_layers": 2, "head_dim": 16, "global_head_dim": 32, "full_attention_interval": 2}
    shape = {
        "qwen3_5_text": QWEN_3_5,
        "qwen3_next": QWEN_3_5 | {"num_experts": 0},
        "gemma4_text": GEMMA_4 | {"layer_types": GEMMA_4["layer_types"][:2]},
    }[family]
    original = write_model(tmp_path / "original", family, **WIDE | shape | sizes)
    twin = rewrite(original, tmp_path / "model", *scheme)
    close(our_logits(tmp_path / "model", TOKENS[:40], 36), their_logits(twin, TOKENS[:40])[35:])


@each_model
def test_converting_on_load_gives_the_references_logits(written, name):
    ours, theirs = (
        our_logits(written(name), TOKENS[:20], 18, quantization="int8", backend=b) for b in BACKENDS
    )
    close(ours, theirs)


@pytest.mark.parametrize(
    ("name", "wrapper", "unused"),
    [
        ("qwen3_5", "qwen3_5", ["model.visual.blocks.0.weight", "mtp.fc.weight"]),
        (
            "gemma4_unified",
            "gemma4_unified",
            ["model.vision_embedder.patch_dense.weight", "model.embed_audio.embedding_projection.weight"],
        ),
        (
            "gemma4 with shared caches",
            "gemma4",
            ["model.audio_tower.weight", "model.language_model.layers.3.self_attn.v_proj.weight"],
        ),
    ],
)
def test_as_published_with_towers_and_parts_that_are_never_used(written, tmp_path, name, wrapper, unused):
    tensors, config = (
        load_file(written(name) / "model.safetensors"),
        (written(name) / "config.json").read_text(),
    )
    tensors = {key.replace("model.", "model.language_model.", 1): part for key, part in tensors.items()}
    save_file(tensors | {key: torch.ones(3) for key in unused}, tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", model_type=wrapper, text_config=json.loads(config))
    close(our_logits(tmp_path, TOKENS[:20], 18), their_logits(written(name), TOKENS[:20])[17:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_value_heads_that_are_tiled_as_in_gguf(written, tmp_path, backend):
    folder = shutil.copytree(written("qwen3_5"), tmp_path / "model")
    tensors, keys_width = load_file(folder / "model.safetensors"), 2 * 2 * 8
    for name, tensor in tensors.items():
        if "linear_attn" in name and "norm" not in name:
            rows = tensor.T if "out_proj" in name else tensor
            rows = rows[keys_width:] if "qkv" in name or "conv1d" in name else rows
            rows[:] = rows.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2).clone()
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", linear_value_heads_tiled=True)
    ours = our_logits(folder, TOKENS[:20], 18, backend=backend)
    close(ours, their_logits(written("qwen3_5"), TOKENS[:20])[17:])


def test_qwen3_next_with_qkvz_split_as_in_gguf(written, tmp_path):
    folder = shutil.copytree(written("qwen3_next"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "qkvz" in name]:
        *qkv, z = (part.flatten(0, 1) for part in tensors.pop(name).view(2, -1, 72).split([8, 8, 72, 72], 1))
        tensors |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", linear_qkvz_split=True)
    close(our_logits(folder, TOKENS[:20], 18), their_logits(written("qwen3_next"), TOKENS[:20])[17:])


def test_speculation_is_on_for_sliding_windows_and_recurrent_layers(written):
    assert plan(Settings(written("gemma4 with experts"))).capacity.draft_tokens
    assert plan(Settings(written("qwen3_5"))).capacity.draft_tokens
