"""Choosing between Hugging Face's files and Mistral's, and reading Mistral's tensors."""

import pytest
import torch
from mistral_support import native_tensors, twin_model, write_native
from safetensors.torch import load_file

from snugllm import Settings
from snugllm.engine.checkpoint.formats.selection import AskedFormats, select
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.checkpoint.sources.source import Folder
from snugllm.engine.models.model import open_model
from snugllm.engine.models.tensors import text_tensors
from support import refused

HF = "config.json model.safetensors"
NATIVE = "params.json consolidated.safetensors"
EVERYTHING = f"{HF} {NATIVE} tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v3"


def chosen(folder, names, **asked):
    for name in names.split():
        (folder / name).touch()
    found = select("model", Folder(folder), AskedFormats.of(Settings("model", **asked)))
    return " ".join((found.config.config_file, *found.shards, *found.vocabulary_files, found.tokenizer.name))


@pytest.mark.parametrize(
    ("names", "asked", "expected"),
    [
        (f"{HF} {NATIVE} tekken.json", {}, f"{HF} tekken.json mistral"),
        (f"{NATIVE} config.json tekken.json tokenizer.json", {}, f"{NATIVE} tekken.json mistral"),
        (f"{NATIVE} tokenizer.model.v7 tokenizer.model.v11", {}, f"{NATIVE} tokenizer.model.v11 mistral"),
        (f"{NATIVE} tokenizer.model", {}, f"{NATIVE} tokenizer.model mistral"),
        (f"{NATIVE} tokenizer.model tokenizer.json", {}, f"{NATIVE} tokenizer.json hf"),
        (f"{HF} tokenizer.model", {}, f"{HF} tokenizer.model hf"),
        (f"{HF} tekken.json", {}, f"{HF} tekken.json mistral"),
        (f"{HF} tekken.json tokenizer.json", {}, f"{HF} tokenizer.json hf"),  # a fine-tune
        ("config.json consolidated.safetensors", {}, "config.json consolidated.safetensors hf"),
        (EVERYTHING, {}, f"{HF} tokenizer.model.v3 mistral"),
        (EVERYTHING, {"tokenizer_mode": "hf"}, f"{HF} tokenizer.json hf"),
        (EVERYTHING, {"load_format": "mistral"}, f"{NATIVE} tokenizer.model.v3 mistral"),
        (
            EVERYTHING,
            {"config_format": "mistral"},
            "params.json model.safetensors tokenizer.model.v3 mistral",
        ),
        (
            EVERYTHING,
            {"config_format": "hf", "load_format": "mistral"},
            "config.json consolidated.safetensors tokenizer.model.v3 mistral",
        ),
    ],
)
def test_the_files_that_are_chosen(tmp_path, names, asked, expected):
    assert chosen(tmp_path, names, **asked) == expected


def test_a_clone_with_one_set_pulled_uses_that_set(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert chosen(tmp_path, EVERYTHING).startswith(NATIVE)


@pytest.mark.parametrize("setting", ["tokenizer_mode", "config_format", "load_format"])
@pytest.mark.parametrize(
    ("kind", "names"), [("mistral", f"{HF} tokenizer.json"), ("hf", f"{NATIVE} tekken.json")]
)
def test_an_override_that_the_files_cannot_meet_is_refused(tmp_path, setting, kind, names):
    chosen(tmp_path, names)
    with refused("bad_setting", f"--{setting.replace('_', '-')} is {kind}, but .* has no .* Leave"):
        open_checkpoint(Settings(tmp_path, **{setting: kind}))


@pytest.mark.parametrize("shards", [1, 3])
def test_native_tensors_have_their_twins_names_and_vision_is_counted_but_dropped(tmp_path, shards):
    model = twin_model()
    model.save_pretrained(tmp_path / "twin")
    towers = (
        "vision_encoder.ln_pre",
        "vision_language_adapter.w_in",
        "patch_merger.m",
        "pre_mm_projector_norm",
    )
    tensors = native_tensors(model) | {f"{name}.weight": torch.ones(99) for name in towers}
    folder = write_native(tmp_path / "native", tensors, shards=shards, vision_encoder={"hidden_size": 9})
    checkpoint, twin = open_model(Settings(folder)).checkpoint, load_file(tmp_path / "twin/model.safetensors")
    kept = text_tensors(checkpoint.tensors)
    assert set(kept) == set(twin) and checkpoint.config.values["rope_interleave"] is True
    for name, stored in kept.items():
        content = (folder / stored.file).read_bytes()[stored.offset :][: stored.size_bytes]
        assert (content == twin[name].numpy().tobytes()) != ("q_proj" in name or "k_proj" in name)
    assert checkpoint.shard_bytes == {path.name: path.stat().st_size for path in folder.glob("*.safetensors")}


def test_a_missing_native_shard_is_named_with_or_without_an_index(tmp_path):
    write_native(tmp_path, native_tensors(twin_model()), shards=3)
    (tmp_path / "consolidated-00001-of-00003.safetensors").unlink()
    for _ in range(2):
        with refused("bad_checkpoint", "consolidated-00001-of-00003.safetensors is missing"):
            open_checkpoint(Settings(tmp_path))
        (tmp_path / "consolidated.safetensors.index.json").unlink(missing_ok=True)


def test_experts_and_scales_are_renamed_and_other_suffixes_pass_through(tmp_path):
    names = {
        "attention.wq.qscale_weight": "self_attn.q_proj.weight_scale",
        "attention.wq.qscale_act": "self_attn.q_proj.input_scale",
        "feed_forward.w2.weight_packed": "mlp.down_proj.weight_packed",
        "feed_forward.gate.weight": "mlp.gate.weight",
        "feed_forward.experts.12.w3.weight": "mlp.experts.12.up_proj.weight",
    }
    write_native(tmp_path, {f"layers.1.{name}": torch.ones(size) for size, name in enumerate(names)})
    shapes = {name: stored.shape for name, stored in open_checkpoint(Settings(tmp_path)).tensors.items()}
    assert shapes == {f"model.layers.1.{name}": (size,) for size, name in enumerate(names.values())}
