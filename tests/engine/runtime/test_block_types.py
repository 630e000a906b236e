"""GGUF's block types through the loader, against the gguf package."""

from itertools import count

import gguf
import numpy as np
import pytest
import torch
from gguf_files import interleaved, tiny_llama, write_gguf
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from snugllm import Settings, plan
from snugllm.engine.checkpoint.block_types import BY_NAME, unknown_type
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.loader.block_decoders import DECODERS
from snugllm.engine.runtime.loader.coded import dequantised
from snugllm.engine.runtime.views import matrix_of
from snugllm.kernels.quantising import weights_of
from support import BACKENDS, loaded_runner, our_logits, random_tokens, refused, their_logits

NEWEST = ["Q1_0", "Q2_0"]  # which the package cannot dequantise yet
NAMES = [name for name, each in BY_NAME.items() if each.quant and name not in NEWEST]
NATIVE = [name for name in NAMES if not BY_NAME[name].widened]
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
HEADS = {"q_proj": 4, "k_proj": 2}
TOKENS = random_tokens(20)


def random_blocks(name, shape, least=0.0, most=1e30):
    """Any bytes are a block. These are the ones whose largest weight is in a range."""
    kind, block, rng = gguf.GGMLQuantizationType[name], BY_NAME[name], np.random.default_rng(shape)
    pool = rng.integers(256, size=(2000, block.size_bytes), dtype=np.uint8)
    if name == "NVFP4":
        pool[:, :4] &= 127 if most > 1 else 15  # its scales have no sign
    if name == "MXFP4":
        pool[:, 0] %= 255  # which is NaN
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(1)
    usable = pool[(least <= largest) & (largest <= most)]
    return rng.choice(usable, (shape[0], shape[1] // block.weights)).reshape(shape[0], -1)


@pytest.fixture
def write_random(tmp_path, monkeypatch):
    """Gives a file, and the numbers in its matrices by their names in transformers."""

    def write(folder, kind_of, *bounds, **options):
        numbers, names, real = {}, [], gguf.quantize
        ggufs = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 8)
        modules = {
            ggufs.get_name(name, (".weight",)): name.removesuffix(".weight")
            for name in load_file(folder / "model.safetensors")
        }

        def quantize(original, kind):
            if kind.name == "F32":
                return real(original, kind)
            blocks, module = random_blocks(kind.name, original.shape, *bounds), modules[names[-1]]
            rows, heads = np.arange(len(blocks)), HEADS.get(module.rpartition(".")[2])
            rows = np.argsort(interleaved(rows, heads)) if heads else rows
            numbers[module] = torch.from_numpy(gguf.dequantize(blocks, kind)[rows])
            return blocks

        def noted(name):
            names.append(name)
            return None if "norm" in name else kind_of(name)

        monkeypatch.setattr(gguf, "quantize", quantize)
        return write_gguf(tmp_path / "m.gguf", folder, noted, **options), numbers

    return write


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"), **SHAPE, num_hidden_layers=3)


def held_numbers(file):
    with loaded_runner(file, backend="reference") as (runner, planned):
        for weight in planned.decoder.weights:
            if weight.columns:
                assert weight.quant
                parts = weights_of(matrix_of(weight, runner.buffers), slice(None))
                for source, part in zip(weight.sources, parts.split([s.rows for s in weight.sources])):  # noqa: B905
                    yield source.module, part


def test_every_type_in_one_file_is_held_exactly(llama, write_random, monkeypatch):
    monkeypatch.setattr("snugllm.engine.runtime.loader.weight_loader._BLOCK_NUMBERS", 50_000)
    turns = count()
    file, theirs = write_random(llama, lambda name: NAMES[next(turns) % len(NAMES)])
    assert next(turns) >= len(NAMES)
    assert_close(dict(held_numbers(file)), theirs, atol=0, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_small_matrices_are_dequantised_exactly(name):
    blocks = random_blocks(name, (64, BY_NAME[name].weights))
    coded = DECODERS[name](blocks)
    coded = coded if coded.scales.size else coded._replace(scales=np.full((64, 1), 0.5, np.float32))
    theirs = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    assert np.array_equal(dequantised(coded, BY_NAME[name].quant), theirs)


@pytest.mark.parametrize(
    ("name", "byte", "weights"),
    [("Q1_0", 0b00001101, [3, -3, 3, 3, -3, -3, -3, -3]), ("Q2_0", 0b11100100, [-3, 0, 3, 6])],
)
def test_the_newest_types_follow_their_definitions(name, byte, weights):
    block = np.array([[*np.float16([3]).view(np.uint8), *[byte] * 16]], np.uint8)
    assert dequantised(DECODERS[name](block), BY_NAME[name].quant).tolist() == [weights * 16]


def test_nvfp4_is_multiplied_by_its_tensors_factor(llama, write_random):
    file, theirs = write_random(
        llama, lambda name: "NVFP4", edit=lambda to: to.add_tensor("blk.1.ffn_up.scale", np.float32([0.25]))
    )
    theirs["model.layers.1.mlp.up_proj"] /= 4
    assert_close(dict(held_numbers(file)), theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    "kinds",
    [("Q6_K", "Q4_K"), *(pytest.param((name, name), marks=pytest.mark.slow) for name in NAMES)],
    ids="+".join,
)
def test_a_mixed_file_with_a_tied_table_gives_transformers_logits(tmp_path, write_random, kinds):
    twin = tiny_llama(tmp_path / "twin", **SHAPE, tie_word_embeddings=True)
    file, numbers = write_random(twin, lambda name: kinds["_v" not in name and "embd" not in name], 0.02, 0.2)
    tensors = load_file(twin / "model.safetensors") | {
        f"{name}.weight": each for name, each in numbers.items()
    }
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    for backend in BACKENDS:
        ours = our_logits(file, TOKENS, 15, backend=backend, dtype="float32")
        assert_close(ours, their_logits(twin, TOKENS)[14:], atol=1e-4, rtol=0)
    planned = plan(Settings(file))
    assert (planned.quantization, planned.dtype) == (kinds[1], "bfloat16")
    fused = [len(weight.sources) for weight in planned.decoder.weights if weight.operation == "0.mixer.in"]
    assert fused == ([3] if kinds[0] == kinds[1] else [2, 1])


@pytest.mark.parametrize("name", NATIVE)
def test_a_type_takes_at_most_5_percent_more_than_in_its_file(name):
    block = BY_NAME[name]
    assert block.held_bytes(1, 2048) <= 1.05 * 2048 / block.weights * block.size_bytes
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] == (block.weights, block.size_bytes)


@pytest.mark.parametrize(("name", "growth"), [("Q4_K", ""), ("Q3_K", ""), ("IQ2_XXS", "11")])
def test_the_plan_has_the_true_size_and_says_if_it_is_not_the_files(llama, write_random, name, growth):
    file, numbers = write_random(llama, lambda _: name)
    stored_bytes = sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    held_bytes = sum(BY_NAME[name].held_bytes(*each.shape) for each in numbers.values())
    for backend in BACKENDS:
        size_bytes = plan(Settings(file, backend=backend)).weights_bytes
        assert size_bytes == pytest.approx(held_bytes, rel=0.02)
        assert growth or size_bytes <= 1.05 * stored_bytes
    notices = [notice.message for notice in open_model(Settings(file)).notices]
    assert len(notices) == bool(growth)
    assert all(f"({growth}" in message and name in message for message in notices)


def test_quantization_names_a_quantised_file_or_converts_a_plain_one(llama, tmp_path):
    quantised, plain = (write_gguf(tmp_path / f"{name}.gguf", llama, name) for name in ("Q8_0", "F16"))
    assert plan(Settings(quantised, quantization="gguf")).quantization == "Q8_0"
    with refused("bad_setting", "already quantised, to Q8_0 with gguf"):
        plan(Settings(quantised, quantization="int4"))
    assert plan(Settings(plain, quantization="int4")).quantization == "int4"
    assert plan(Settings(plain)).dtype == "float16"


@pytest.mark.parametrize(
    ("type_id", "words"), [(31, "Q4_0_4_4.*withdrawn"), (144, "ik_llama.cpp"), (4, "ollama pull")]
)
def test_other_types_are_refused_by_name(type_id, words):
    with refused("unsupported", words):
        raise unknown_type("It", type_id)
