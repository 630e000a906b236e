"""Each quantised format against transformers on the numbers that it stands for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import quantised
from quantised import AWQ_ORDER, WIDE, awq, compress, fp8, gptq, rewrite, words
from snugllm import Engine, Settings, plan
from support import (
    BACKENDS,
    GEMMA_4_SHARING,
    GIB,
    LLAMA_8B,
    edit_json,
    our_logits,
    random_tokens,
    refused,
    their_logits,
    write_model,
    write_tokenizer,
)

TOKENS = random_tokens(40)
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "packed 8-bit channels": ({"Linear": {"num_bits": 8, "strategy": "channel"}}, "pack-quantized"),
    "packed 8-bit asymmetric groups": (
        {"Linear": INT4 | {"num_bits": 8, "symmetric": False}},
        "pack-quantized",
    ),
    "packed 4-bit groups": ({"Linear": INT4}, "pack-quantized"),
    "packed 4-bit asymmetric groups": ({"Linear": INT4 | {"symmetric": False}}, "pack-quantized"),
    "packed 4-bit asymmetric channels": (
        {"Linear": {"num_bits": 4, "strategy": "channel", "symmetric": False}},
        "pack-quantized",
    ),
    "int8 channels": ({"Linear": {"strategy": "channel"}}, "int-quantized"),
    "int8 asymmetric tensors": ({"Linear": {"strategy": "tensor", "symmetric": False}}, "int-quantized"),
    "fp8 channels": ({"Linear": {"type": "float", "strategy": "channel"}}, "float-quantized"),
    "fp8 tensors": ({"Linear": {"type": "float", "strategy": "tensor"}}, "float-quantized"),
    "fp8 blocks": (
        {"Linear": {"type": "float", "strategy": "block", "block_structure": [16, 32]}},
        "float-quantized",
    ),
    "mixed": ({"re:.*[qv]_proj": INT4, "re:.*(up|down)_proj": {"num_bits": 8, "strategy": "channel"}}, None),
}
WRITTEN = {
    "gptq": gptq(),
    "gptq with zero biases and a short last group": gptq(group_size=64, bias=True),
    "gptq asymmetric, in activation order": gptq(group_size=64, sym=False, desc_act=True),
    "gptq 8-bit v2 with one group": gptq(8, -1, sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "awq": awq(),
    "packed, in activation order": quantised.packed_in_activation_order(),
    "fp8 blocks": fp8([64, 64]),
    "fp8 tensors": fp8(),
    "fp8 tensors, as vLLM names them": fp8(names=("weight_scale", "input_scale")),
}
LATENT = {
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("original"), "qwen2", **WIDE)


def check(folder, twin):
    theirs = their_logits(twin, TOKENS)[35:]
    for backend in BACKENDS:
        assert_close(our_logits(folder, TOKENS, 36, backend=backend), theirs, atol=1e-4, rtol=0)


def test_the_writers_give_the_published_bit_patterns():
    fields = torch.arange(8)
    assert (words(fields, 4).item(), words(fields, 4, AWQ_ORDER).item()) == (0x76543210, 0x75316420)
    assert gptq()[1](torch.zeros(8, 32))[0]["qzeros"].item() == 0x77777777


@pytest.mark.parametrize("name", COMPRESSED)
def test_what_compressed_tensors_writes(original, tmp_path, name):
    groups, layout = COMPRESSED[name]
    check(tmp_path, compress(original, tmp_path, groups, layout=layout))
    with_headers = plan(Settings(tmp_path))
    assert with_headers.weights_bytes < plan(Settings(original)).weights_bytes
    (tmp_path / "model.safetensors").unlink()
    assert plan(Settings(tmp_path)).weights_bytes == with_headers.weights_bytes


def test_a_quantised_head_and_embedding_under_the_old_key(original, tmp_path):
    twin = compress(
        original, tmp_path, {"Linear": INT4, "Embedding": INT4}, layout="pack-quantized", ignore=()
    )
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    edit_json(tmp_path / "config.json", remove=["quantization_config"], compression_config=config)
    check(tmp_path, twin)


@pytest.mark.parametrize("name", WRITTEN)
def test_formats_written_from_their_definitions(tmp_path, name, monkeypatch):
    monkeypatch.setattr("snugllm.engine.runtime.loader.weight_loader._BLOCK_NUMBERS", 2000)
    monkeypatch.setattr("snugllm.engine.runtime.loader.tensor_reader._SLAB_BYTES", 3000)
    monkeypatch.setattr("snugllm.engine.runtime.loader.tensor_reader._PIECE_BYTES", 700)
    original = write_model(tmp_path / "original", **WIDE)
    check(tmp_path / "model", rewrite(original, tmp_path / "model", *WRITTEN[name]))


@pytest.mark.parametrize("name", ["gptq asymmetric, in activation order", "awq", "fp8 blocks"])
def test_quantised_experts_and_latent_attention(tmp_path, name):
    original = write_model(tmp_path / "original", "deepseek_v2", **LATENT)
    check(tmp_path / "model", rewrite(original, tmp_path / "model", *WRITTEN[name]))


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}),
    ],
)
def test_a_scheme_in_a_file_of_its_own(original, tmp_path, file, values):
    written = {"quantize": gptq(), "quant": awq(), "hf": fp8(names=("weight_scale", "input_scale"))}
    twin = rewrite(original, folder := tmp_path / "model", *written[file.partition("_")[0]])
    edit_json(folder / "config.json", remove=["quantization_config"])
    edit_json(folder / file, **values)
    check(folder, twin)


@pytest.mark.parametrize(
    ("written", "changes", "words"),
    [
        (gptq(desc_act=True), {"desc_act": False}, "is in activation order.*desc_act"),
        (gptq(sym=False), {"sym": True}, "is not symmetric"),
        (gptq(checkpoint_format="gptq_v2"), {"checkpoint_format": "gptq"}, "is not symmetric"),
        (gptq(), {"bits": 8}, r"qweight has the shape \[12, 96\]"),
        (gptq(), {"group_size": 64}, r"scales has the shape \[3, 96\]"),
        (gptq(), {"quant_method": "awq"}, "qweight has the shape"),
        (fp8([32, 32]), {"weight_block_size": None}, "weight_scale_inv has the shape"),
    ],
)
def test_weights_that_contradict_their_config_are_never_misread(original, tmp_path, written, changes, words):
    rewrite(original, tmp_path / "model", written[0] | changes, written[1])
    with refused("bad_checkpoint", words):
        Engine(Settings(tmp_path / "model"))


def test_gptq_under_its_tools_file_name_and_with_modules_left_out(original, tmp_path):
    config, quantise = gptq()
    twin = rewrite(
        original, folder := tmp_path / "model", config | {"dynamic": {"-:.*\\.gate$": {}}}, quantise
    )
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    check(folder, twin)


def test_a_bias_that_the_config_denies_must_be_zero(tmp_path):
    rewrite(write_model(tmp_path / "original", **WIDE), folder := tmp_path / "model", *gptq(bias=True))
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.bias"][3] = 1
    save_file(tensors, folder / "model.safetensors")
    with refused("bad_checkpoint", "layers.1.mlp.up_proj has a bias"):
        Engine(Settings(folder))


def _compressed(layout="pack-quantized", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": groups,
        "ignore": ["lm_head"],
    }


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*q_proj": {"bits": 3}}},
            "3-bit GPTQ.* for model.layers.0.self_attn.q_proj",
        ),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "AutoRound's 'mx_fp'"),
        ({"quant_method": "auto-round", "bits": 4, "sym": False}, "'unnamed' format"),
        ({"quant_method": "auto-round", "bits": 8, "act_bits": 8}, "activations"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit GPTQ"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin' format"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv' format"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (_compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=32), "groups of 16"),
        (_compressed(num_bits=3), "3-bit int"),
        (_compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (_compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ],
)
def test_other_schemes_are_refused_by_name_from_the_config_alone(tmp_path, config, words):
    edit_json(tmp_path / "config.json", **LLAMA_8B, quantization_config=config)
    with refused("unsupported", f"{words}.*cannot read.*GPTQ .4 and 8 bits., AWQ"):
        plan(Settings(tmp_path))


@pytest.mark.parametrize(
    ("config", "vllm_gib"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 5.3494),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 5.3748),
    ],
)
def test_llama_8b_is_planned_as_vllm_measured_it(machine, tmp_path, config, vllm_gib):
    machine()
    edit_json(tmp_path / "config.json", **LLAMA_8B, quantization_config=config)
    assert plan(Settings(tmp_path)).weights_bytes / GIB == pytest.approx(vllm_gib, rel=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_converting_on_load_is_as_close_as_compressed_tensors_rounding_in_groups(original, tmp_path, backend):
    exact, sizes = their_logits(original, TOKENS), []
    for bits, layers in ((8, {"strategy": "channel"}), (4, INT4)):  # 96 columns are one group of 128
        eight = {"strategy": "channel"}
        twin = compress(
            original,
            tmp_path / str(bits),
            {"lm_head": eight, "Embedding": eight, "Linear": layers},
            ignore=(),
        )
        options = {"quantization": f"int{bits}", "backend": backend}
        ours, theirs = (
            (found - exact).abs()
            for found in (our_logits(original, TOKENS, 1, **options), their_logits(twin, TOKENS))
        )
        assert 0.5 < ours.mean() / theirs.mean() < 1.2  # each draws its own rounding errors
        assert ours.max() < 1.5 * theirs.max()
        sizes.append(plan(Settings(original, **options)).weights_bytes)
    assert sizes[1] < sizes[0] < plan(Settings(original, backend=backend)).weights_bytes / 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_fp8_cache_is_half_the_size_and_is_what_transformers_gives_with_rounded_keys(
    original, backend, monkeypatch
):
    sizes = [plan(Settings(original, kv_cache_dtype=kind)).kv_bytes_per_token for kind in ("fp8", "half")]
    assert 2 * sizes[0] == sizes[1]
    exact, attend = their_logits(original, TOKENS), torch.nn.functional.scaled_dot_product_attention
    ties = torch.zeros(len(TOKENS), dtype=torch.bool)

    def as_fp8(x):
        return x.to(torch.float8_e4m3fn).float()

    def rounded(query, key, value, *rest, **named):
        for x in (key, value):  # (1, heads, tokens, head_dim)
            ties.logical_or_((as_fp8(x - 2e-6) != as_fp8(x + 2e-6)).any(3).any(1)[0])
        return attend(query, as_fp8(key), as_fp8(value), *rest, **named)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", rounded)
    ours, theirs = (
        our_logits(original, TOKENS, 1, kv_cache_dtype="fp8", backend=backend),
        their_logits(original, TOKENS),
    )
    errors, effects = ((found - theirs).abs().amax(1) for found in (ours, exact))
    # A number within float32's error of a tie may round either way, and every later token reads it. Those
    # rows may differ by a tenth of what rounding all of the numbers does.
    assert (errors < torch.where(ties.cumsum(0) > 0, effects / 10, 1e-4)).all()
    assert (ours - theirs).abs().median() < 1e-4 < 0.1 < effects.min()


def test_quantization_must_agree_with_a_quantised_checkpoint(original, tmp_path):
    rewrite(original, folder := tmp_path / "model", *awq())
    assert {
        plan(Settings(folder, quantization=name)).quantization for name in (None, "AWQ_marlin", "int4")
    } == {"int4"}
    with refused("bad_setting", "already quantised, to int4 with awq. Leave it unset"):
        plan(Settings(folder, quantization="int8"))
    with refused("bad_setting", "is not quantised. Choose int8 or int4"):
        plan(Settings(original, quantization="gptq"))


def test_int4_leaves_every_table_of_embeddings_at_8_bits(tmp_path):
    model = write_model(tmp_path, "gemma4_text", **GEMMA_4_SHARING)
    weights = plan(Settings(model, quantization="int4")).decoder.weights
    kinds = {weight.name: weight.quant.kind for weight in weights if weight.quant}
    assert {name for name, kind in kinds.items() if kind != "int4"} == {"embedding", "inputs"}


def test_fp8_converts_to_int4_as_the_numbers_that_it_stands_for_do(original, tmp_path):
    twin = rewrite(original, folder := tmp_path / "model", *fp8([64, 64]))
    write_tokenizer(twin)
    for backend in BACKENDS:
        ours, theirs = (
            our_logits(m, TOKENS, 36, quantization="int4", backend=backend) for m in (folder, twin)
        )
        assert torch.equal(ours, theirs)
    with refused("bad_setting", "already quantised, to fp8 with fp8. Leave it unset, or choose int4"):
        plan(Settings(folder, quantization="int8"))


def test_int4_is_offered_for_an_fp8_model_that_does_not_fit(machine, tmp_path):
    machine()
    edit_json(tmp_path / "config.json", **LLAMA_8B, quantization_config={"quant_method": "fp8"})
    with refused("does_not_fit", "--quantization int4"):
        plan(Settings(tmp_path, memory_limit=7 * GIB))
    assert plan(Settings(tmp_path, memory_limit=7 * GIB, quantization="int4")).quantization == "int4"
