"""GGUF's container. `test_gguf_converter.py` runs every architecture through llama.cpp's own converter."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_files import tiny_llama, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from snugllm import Error, Settings, plan
from snugllm.engine.checkpoint.formats.gguf.header import LongArray, read_array, read_header
from snugllm.engine.checkpoint.sources.source import Folder
from snugllm.engine.models.model import open_model
from support import MIB, our_logits, random_tokens, refused, their_logits

TOKENS = random_tokens(20)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def content(llama, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("file") / "m.gguf", llama, "Q8_0").read_bytes()


@pytest.mark.parametrize("most_tensors", [0, 8])
def test_a_file_or_its_parts_give_transformers_logits(llama, tmp_path, most_tensors):
    first = write_gguf(tmp_path / "my model.gguf", llama, most_tensors=most_tensors)
    any_part = max(tmp_path.iterdir())
    assert (any_part != first) == bool(most_tensors)
    assert_close(our_logits(any_part, TOKENS, 15), their_logits(llama, TOKENS)[14:], atol=1e-4, rtol=0)


def test_llama_3s_scaling_comes_from_a_tensor(tmp_path):
    scaling = {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}
    folder = tiny_llama(tmp_path / "model", rope_parameters=scaling, tie_word_embeddings=True)
    factors = np.full(8, 3, np.float32)
    file = write_gguf(
        tmp_path / "m.gguf", folder, edit=lambda to: to.add_tensor("rope_freqs.weight", factors)
    )
    assert_close(our_logits(file, TOKENS, 15), their_logits(folder, TOKENS)[14:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "factor"),
    [
        ({"scaling.factor": 3.0}, 3.0),
        ({"scale_linear": 3.0}, 3.0),
        ({"scaling.type": "linear", "scaling.factor": 0.0}, 1.0),
        ({"scaling.type": "none", "scaling.factor": 3.0}, 1.0),
    ],
)
def test_a_factor_without_a_type_is_linear_scaling(tmp_path, keys, factor):
    def edit(writer):
        for key, value in keys.items():
            writer.add_key_value(f"llama.rope.{key}", value, gguf.GGUFValueType.get_type(value))

    scaling = {"rope_type": "linear", "factor": factor, "rope_theta": 1e4}
    folder = tiny_llama(tmp_path / "model", rope_parameters=scaling)
    file = write_gguf(tmp_path / "m.gguf", folder, edit=edit)
    assert_close(our_logits(file, TOKENS, 15), their_logits(folder, TOKENS)[14:], atol=1e-4, rtol=0)


def test_the_header_is_what_the_gguf_package_reads(llama, tmp_path):
    words = [f"wörd {at}" for at in range(200_000)]  # past the first read

    def edit(writer):
        writer.add_custom_alignment(128)
        writer.add_array("words", words)
        writer.add_int64("negative", -5)

    file = write_gguf(tmp_path / "long.gguf", llama, "Q4_0", edit=edit)
    header = read_header(Folder(tmp_path), file.name)
    assert isinstance(header.values["words"], LongArray) and header.values["negative"] == -5
    assert read_array(Folder(tmp_path), file.name, header.values["words"]) == words
    del words[9:]  # their reader takes seconds over a long array
    file = write_gguf(tmp_path / "short.gguf", llama, "Q4_0", edit=edit)
    header, theirs = read_header(Folder(tmp_path), file.name), gguf.GGUFReader(file)
    assert header.values == {
        key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."
    }
    assert {name: (t.dtype, t.shape, t.offset, t.size_bytes) for name, t in header.tensors.items()} == {
        t.name: (t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
    }


def patched(content, after, layout, value, skip=0):
    at = content.index(after) + len(after) + skip
    return content[:at] + struct.pack(layout, value) + content[at + struct.calcsize(layout) :]


@pytest.mark.parametrize(
    ("damage", "code", "fact"),
    [
        (lambda c: c[:-100], "bad_checkpoint", r"is incomplete: it has [\d,]+ of its"),
        (lambda c: c[:1000], "bad_checkpoint", "is incomplete: it ends inside its header"),
        (lambda c: b"", "bad_checkpoint", "incomplete|not a GGUF"),
        (lambda c: b"<html>" + c, "bad_checkpoint", "not a GGUF file"),
        (lambda c: patched(c, b"GGUF", "<I", 4), "unsupported", "version 4"),
        (lambda c: patched(c, b"GGUF", "<Q", 1 << 60, 4), "bad_checkpoint", "claims .* tensors"),
        (lambda c: patched(c, b"ggml.tokens", "<Q", 1 << 60, 8), "bad_checkpoint", "claims more than"),
        (lambda c: patched(c, b"token_embd.weight", "<I", 77, 20), "unsupported", "type 77"),
        (lambda c: patched(c, b"token_embd.weight", "<Q", 95, 4), "bad_checkpoint", "not whole blocks"),
        (lambda c: c.replace(b"llama", b"abaca"), "unsupported", "architecture 'abaca'.*qwen3"),
        (lambda c: c.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "bad_checkpoint", "listed twice"),
        (
            lambda c: c.replace(b"block_count", b"brick_count"),
            "bad_checkpoint",
            "llama.block_count is missing",
        ),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(content, tmp_path, damage, code, fact):
    (file := tmp_path / "m.gguf").write_bytes(damage(content))
    with refused(code, fact):
        plan(Settings(file))


@pytest.mark.parametrize(("kind", "fact"), [("mmproj", "an mmproj file"), ("adapter", "a LoRA adapter")])
def test_a_file_that_is_no_model_is_named(llama, tmp_path, kind, fact):
    with refused("unsupported", fact):
        plan(Settings(write_gguf(tmp_path / "m.gguf", llama, edit=lambda writer: writer.add_type(kind))))


def test_a_files_pooling_type_decides_its_task(llama, tmp_path):
    def written(pooling, architecture="llama"):
        path = tmp_path / f"{architecture}-{pooling}.gguf"
        kind = gguf.PoolingType[pooling]
        return Settings(
            write_gguf(path, llama, architecture=architecture, edit=lambda to: to.add_pooling_type(kind))
        )

    assert [open_model(written(pooling)).task for pooling in ("LAST", "NONE")] == ["embed", "generate"]
    with refused("unsupported", "nomic-bert"):
        open_model(written("MEAN", "nomic-bert"))


def test_a_missing_or_renamed_part_is_named(llama, tmp_path):
    first = write_gguf(tmp_path / "m.gguf", llama, most_tensors=8)
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with refused("bad_checkpoint", "m-00002-of-00003.gguf is missing"):
        plan(Settings(first))
    with refused("bad_checkpoint", "one of 3 parts"):
        plan(Settings(first.rename(tmp_path / "alone.gguf")))


# The keys come first in the header and the tensors last, with the vocabulary between them.
PLACES = st.integers(0, 600) | st.integers(-1300, -1)
VALUES = st.binary(min_size=1, max_size=2) | st.sampled_from(
    [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\x09", b"\x08"]
)


@settings(max_examples=300)
@given(st.lists(st.tuples(PLACES, VALUES), min_size=1, max_size=3))
def test_a_mutated_header_gives_a_plan_or_one_of_our_errors_in_bounded_memory(content, llama, changes):
    mutated, end = bytearray(content), content.rindex(b".weight", 0, 20_000) + 30
    for at, value in changes:
        mutated[at % end : at % end + len(value)] = value
    (file := llama.parent / "mutated.gguf").write_bytes(mutated)
    tracemalloc.start()
    try:
        assert plan(Settings(file)).weights_bytes > 0
    except Error as error:
        assert error.message and error.fix
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 32 * MIB
