"""Sound checkpoints in other writers' spellings, against transformers on the numbers that they stand for."""

import re
import shutil
from collections import defaultdict

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch.testing import assert_close
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

from quantised import WIDE, awq, fp8, gptq, rewrite, words
from snugllm import Settings, plan
from snugllm.engine.models.architectures.registry import ARCHITECTURES
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.loader.tensor_reader import TensorReader
from snugllm.engine.service.startup import prepare
from support import (
    GEMMA_4_EXPERTS,
    TINY,
    edit_json,
    loaded_runner,
    our_logits,
    random_tokens,
    randomised,
    refused,
    their_logits,
    write_model,
)

TOKENS, FILE = random_tokens(12), "model.safetensors"
MOE = WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def check(folder, theirs):
    assert not open_model(Settings(folder)).fallback
    assert_close(our_logits(folder, TOKENS, 10, backend="reference"), theirs[9:], atol=1e-4, rtol=0)


def edited(folder, edit):
    tensors = edit(load_file(folder / FILE))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / FILE)
    return folder


def renamed(old, new):
    return lambda tensors: {re.sub(old, new, name): tensor for name, tensor in tensors.items()}


def stacked(spell):
    """Each layer's experts in one tensor, gate above up. `spell` gives the end of its name."""

    def stack(tensors):
        kept, parts = {}, defaultdict(lambda: defaultdict(list))
        for name, tensor in sorted(tensors.items()):
            if found := re.fullmatch(r"(.*experts)\.(\d)\.(\w+)_proj\.(\w+)", name):
                module = "down" if found[3] == "down" else "gate_up"
                parts[f"{found[1]}.{module}_proj{spell(found[4])}"][found[2]].append(tensor)
            else:
                kept[name] = tensor
        for name, experts in parts.items():
            kept[name] = torch.stack([torch.cat(own) for own in experts.values()])
        return kept

    return lambda tensors: stack({name: torch.atleast_1d(tensor) for name, tensor in tensors.items()})


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", **MOE)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("dense"), **WIDE)
    return folder, their_logits(folder, TOKENS)


@pytest.mark.parametrize(
    ("prefix", "tower"),
    [
        ("model.language_model.", "model.language_model.visual.pos_embed.weight"),
        ("model.language_model.language_model.language_model.", "model.vision_embedder.pos_embedding"),
        ("language_model.model.", "a_tower_of_the_future.weight"),
        ("_orig_mod.model.", "_orig_mod.model.visual.pos_embed.weight"),
        ("", "visual.pos_embed.weight"),
        ("model.", "model.layers.0.self_attn.rotary_emb.cos_cached"),
    ],
)
def test_prefixes_and_towers_in_any_spelling(dense, tmp_path, prefix, tower):
    folder = shutil.copytree(dense[0], tmp_path / "model")
    edited(folder, lambda tensors: renamed(r"^model\.", prefix)(tensors) | {tower: torch.ones(2)})
    check(folder, dense[1])


@pytest.mark.parametrize(
    ("edit", "code", "fact"),
    [
        (renamed("self_attn", "attention"), "unsupported", r"does not know: it stores \S+attention.*has no"),
        (renamed(r"^model\.", "backbone."), "unsupported", "it stores backbone"),
        (lambda tensors: tensors | {"value_head.weight": torch.ones(2)}, "unsupported", "stores value_head"),
        (lambda all: all | {"module.model.norm.weight": all["model.norm.weight"]}, "unsupported", "a second"),
        (renamed(r"layers\.1", "layers.2"), "bad_checkpoint", "lacks the tensor model.layers.1"),
    ],
)
def test_an_unknown_layout_is_not_blamed_on_the_user(dense, tmp_path, edit, code, fact):
    with refused(code, fact):
        plan(Settings(edited(shutil.copytree(dense[0], tmp_path / "model"), edit)))


def test_a_tied_matrix_under_the_name_that_safetensors_keeps(tmp_path):
    theirs = their_logits(write_model(tmp_path, tie_word_embeddings=True), TOKENS)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    save_model(model, tmp_path / "other")
    assert "model.embed_tokens.weight" not in load_file((tmp_path / "other").replace(tmp_path / FILE))
    check(tmp_path, theirs)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with refused("bad_checkpoint", "lacks the tensor model.embed_tokens"):
        plan(Settings(tmp_path))


def _packed(weight):
    codes, scales = torch.randint(16, weight.shape), (1 + torch.rand(len(weight), weight.shape[1] // 32)) / 64
    parts = {"weight_packed": words(codes, 4), "weight_scale": scales}
    return parts, (codes - 8) * scales.repeat_interleave(32, 1)


def test_gemma_4s_packed_stacks(tmp_path):
    twin = write_model(tmp_path / "twin", "gemma4_text", **GEMMA_4_EXPERTS | {"hidden_size": 96})
    folder, numbers, stored = shutil.copytree(twin, tmp_path / "model"), load_file(twin / FILE), {}
    for name, stack in numbers.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, values = _packed(stack.flatten(0, 1))
            numbers[name] = values.view(stack.shape)
            stored |= {name + key[6:]: part.unflatten(0, (4, -1)) for key, part in parts.items()}
        else:
            stored[name] = stack
    save_file(numbers, twin / FILE, {"format": "pt"})
    save_file(renamed(r"^model\.", "model.language_model.")(stored), folder / FILE)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}}
    edit_json(
        folder / "config.json", quantization_config={"format": "pack-quantized", "config_groups": groups}
    )
    assert any(name.endswith("gate_up_proj_packed") for name in stored)
    check(folder, their_logits(twin, TOKENS))


@pytest.mark.parametrize(
    ("written", "spell"),
    [
        (fp8([32, 32]), lambda end: end.removeprefix("weight")),  # as transformers saves it
        (fp8(names=("weight_scale", "input_scale")), lambda end: f"_{end}".removesuffix("_weight")),
        (fp8([64, 32]), lambda end: f".{end}"),
    ],
)
def test_every_tensor_of_a_quantised_stack_is_split(moe, tmp_path, written, spell):
    twin = rewrite(moe, tmp_path / "model", *written)
    check(edited(tmp_path / "model", stacked(spell)), their_logits(twin, TOKENS))


@pytest.mark.parametrize(
    ("written", "fact"), [(fp8([48, 32]), "middle of a quantisation block"), (gptq(), "does not know")]
)
def test_a_stack_that_cannot_be_split_is_never_misread(moe, tmp_path, written, fact):
    rewrite(moe, tmp_path / "model", *written)
    with refused("unsupported", fact):
        plan(Settings(edited(tmp_path / "model", stacked(lambda end: f".{end}"))))


def by_rule(original, folder, dynamic, choose, **config):
    """`choose` gives the writer for a module's name, or None to leave it as it is."""
    twin, numbers, stored = shutil.copytree(original, folder / "twin"), load_file(original / FILE), {}
    for name, weight in numbers.items():
        if weight.dim() == 2 and (written := choose(name)):
            parts, numbers[name] = written[1](weight)
            stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            stored[name] = weight
    edited(shutil.copytree(original, folder, dirs_exist_ok=True), lambda _: stored)
    edit_json(folder / "config.json", quantization_config=gptq()[0] | config | {"dynamic": dynamic})
    return edited(twin, lambda _: numbers)


def test_gptq_rules_that_change_nothing_stored(moe, tmp_path):
    rules = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}}
    rules |= {".*(q_proj|visual)": {"bits": 3}, r".*\.gate$": {"bits": 2}}
    twin = by_rule(moe, tmp_path, rules, lambda name: ".experts." in name and gptq())
    check(tmp_path, their_logits(twin, TOKENS))


def test_gptq_rules_that_give_modules_settings_of_their_own(tmp_path):
    rules = {
        "+:.*lm_head$": {"bits": 8},
        r"+:model\.language_model\.layers\.1\..*k_proj": {"sym": False, "desc_act": True},
        ".*k_proj": {"bits": 8, "group_size": -1},
    }
    own = {"lm_head": gptq(8), "1.self_attn.k": gptq(sym=False, desc_act=True), "k_proj": gptq(8, -1)}
    own["_proj"] = gptq()
    original = write_model(tmp_path / "original", **WIDE, vocab_size=336)
    twin = by_rule(
        original,
        folder := tmp_path / "model",
        rules,
        lambda name: next((own[k] for k in own if k in name), None),
        lm_head=True,
    )
    check(folder, their_logits(twin, TOKENS))
    with_headers = plan(Settings(folder)).weights_bytes
    (folder / FILE).unlink()
    assert plan(Settings(folder)).weights_bytes == with_headers


@pytest.mark.parametrize(
    ("packing", "usual", "own"),
    [
        ("auto_round:auto_gptq", gptq(sym=False), gptq(8, 64, sym=False)),
        ("auto_round", gptq(4, 32, False, False, "gptq_v2"), gptq(8, 64, False, False, "gptq_v2")),
        ("auto_round:auto_awq", awq(), awq(64)),
    ],
)
def test_auto_rounds_packings_and_its_settings_for_single_modules(dense, tmp_path, packing, usual, own):
    def choose(name):
        return own if "k_proj" in name else "_proj" in name and "0.mlp.down" not in name and usual

    twin = by_rule(dense[0], tmp_path, {}, choose)
    extra = {"model.layers.0.mlp.down_proj": {"bits": 16, "data_type": "float"}, "mtp.fc": {"bits": 2}}
    extra[".*k_proj.*"] = {key: own[0][key] for key in ("bits", "group_size")} | {"sym": None}
    config = {"quant_method": "auto-round", "packing_format": packing, "extra_config": extra}
    edit_json(
        tmp_path / "config.json", quantization_config=config | {"bits": 4, "group_size": 32, "sym": False}
    )
    check(tmp_path, their_logits(twin, TOKENS))
    with_headers = plan(Settings(tmp_path)).weights_bytes
    (tmp_path / FILE).unlink()
    assert plan(Settings(tmp_path)).weights_bytes == with_headers


@pytest.mark.parametrize("method", ["compressed-tensors", "modelopt"])
def test_a_scheme_that_cannot_be_read_matters_only_for_the_text_model(dense, tmp_path, method):
    def config(odd):
        if method == "modelopt":
            layers = {odd: {"quant_algo": "MXFP8"}, "model.layers": {"quant_algo": "FP8"}}
            return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        groups = {"usual": {"targets": ["Linear"], "weights": {"type": "float"}}}
        groups["odd"] = {"targets": [f"re:{odd}"], "weights": {"num_bits": 3}}
        return {
            "format": "float-quantized",
            "config_groups": groups,
            "transform_config": {"config_groups": {}},
        }

    folder, quantise = tmp_path / "model", fp8(names=("weight_scale", "input_scale"))[1]
    twin = rewrite(dense[0], folder, config("model.visual"), quantise)
    check(folder, their_logits(twin, TOKENS))
    edit_json(folder / "config.json", quantization_config=config("model.language_model.layers.1.mlp"))
    with refused("unsupported", "(MXFP8|3-bit int).* for model.layers.1.mlp.gate_proj"):
        open_model(Settings(folder)).check_runnable()


@pytest.mark.parametrize("odd", [None, gptq(8)])
def test_experts_of_one_layer_must_be_quantised_alike(moe, tmp_path, odd):
    rules = {r".*experts\.2": {"bits": 8}} if odd else {r"-:.*experts\.2": {}}
    by_rule(moe, tmp_path, rules, lambda name: ".experts." in name and (odd if "s.2." in name else gptq()))
    with refused("unsupported", "experts.2.gate_proj is not quantised as its layer's other experts"):
        plan(Settings(tmp_path))


def test_every_model_type_that_transformers_gives_to_one_of_our_classes_is_known():
    ours = {CLASSES.get(name) for name in ARCHITECTURES}
    others = {name for name, own in CLASSES.items() if own in ours and name not in ARCHITECTURES}
    # The first two hold a text model that we run. The rest have names of their own, and use transformers.
    assert others <= {"qwen3_5", "qwen3_5_moe", "exaone", "param2moe", "sarvam_mla", "sarvam_moe"}


@pytest.mark.parametrize(
    ("family", "keys"), [("internlm3", {"qkv_bias": True, "bias": True}), ("iquestcoder", {"mlp_bias": True})]
)
def test_llamas_siblings(tmp_path, family, keys):
    write_model(tmp_path, family, **keys)
    edit_json(tmp_path / "config.json", remove=["head_dim", "rms_norm_eps"], **keys)
    check(tmp_path, their_logits(tmp_path, TOKENS))


@pytest.mark.parametrize(("family", "text"), [("qwen3_vl", WIDE), ("qwen3_vl_moe", MOE)])
def test_qwen3_vls_text_models(tmp_path, family, text):
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TINY | text | {"rope_parameters": rope, "tie_word_embeddings": False},
        vision_config=vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
    )
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=False)
    with torch.no_grad():
        check(tmp_path, theirs := model(torch.tensor([TOKENS])).logits[0])
    # Qwen's own files have the experts transposed.
    check(edited(tmp_path, lambda all: {n: x.mT if ".experts." in n else x for n, x in all.items()}), theirs)


def test_weights_that_are_replaced_before_transformers_reads_them_are_refused(tmp_path):
    prepared = prepare(Settings(write_model(tmp_path, hidden_act="relu"), max_model_len=16), "serve")
    shutil.move(shutil.copy(tmp_path / FILE, tmp_path / "other"), tmp_path / FILE)
    with refused("bad_checkpoint", "changed while it was being read"):
        prepared.load()


@pytest.mark.parametrize("in_place", [False, True])
def test_weights_that_are_replaced_during_a_load_are_not_mixed(dense, tmp_path, monkeypatch, in_place):
    folder, other = (shutil.copytree(dense[0], tmp_path / name) for name in ("model", "other"))
    (other / FILE).write_bytes((other / FILE).read_bytes()[:-4] + bytes(4))
    reads, read_into = [], TensorReader.read_into

    def replacing(*arguments):
        reads.append(None)
        if len(reads) == 8:
            (shutil.copyfile if in_place else shutil.move)(other / FILE, folder / FILE)
        read_into(*arguments)

    monkeypatch.setattr(TensorReader, "read_into", replacing)
    with refused("bad_checkpoint", "changed while it was being read"), loaded_runner(folder):
        pass
