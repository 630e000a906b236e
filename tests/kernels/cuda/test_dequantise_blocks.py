"""The block formats on the GPU, against the reference: every code, every scale code, and awkward sizes."""

from contextlib import closing
from dataclasses import replace
from math import prod

import pytest
import torch
from gguf_files import tiny_llama, write_gguf
from torch.testing import assert_close

from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.kernels.cuda.checks.comparer import TOLERANCES, Comparer, poison
from snugllm.kernels.cuda.checks.matmul import shrunk
from snugllm.kernels.cuda.layout import CudaLayout
from snugllm.kernels.interface import Matrix
from snugllm.kernels.layouts import DTYPE_BYTES, Layout
from snugllm.kernels.quantising import weights_of
from snugllm.kernels.self_test import MatrixShape, SelfTest
from snugllm.kernels.torch_backend import torch_dtype
from support import our_logits, random_tokens

SELF_TEST = SelfTest("cuda:0", "", "float32", "float32", False, 8, 64, (8,), ())
FORMATS = {name: each.quant for name, each in BY_NAME.items() if each.quant}
ROWS, COLUMNS = 32, 256


def stored(on, quant, scale, scale_codes=range(256)):
    """Each column has every code of up to five bits, and the scale codes come in turn. Stored in pieces."""
    parts = {
        name: torch.tensor(scale_codes).byte().repeat(ROWS * count)[: ROWS * count].view(ROWS, count)
        if kind == "uint8"
        else scale * (1 + torch.rand(ROWS, count, generator=on.generator))
        for name, (count, kind) in quant.row_parts(COLUMNS).items()
    }
    if "min_codes" in parts:
        parts["min_codes"] = parts["min_codes"].flip(1)
    firsts = torch.randint(256, (COLUMNS,), generator=on.generator)
    parts["codes"] = ((firsts + torch.arange(ROWS)[:, None]) % (1 << quant.bits)).byte()
    for backend, layout, device in ((on.backend, CudaLayout(), "cuda:0"), (on.reference, Layout(), "cpu")):
        with on.backend.gpu.active():
            arrays = {
                name: torch.zeros(size, dtype=torch_dtype(kind)).to(device)
                for name, (size, kind) in layout.matrix_parts(ROWS, COLUMNS, "float32", quant).items()
            }
        matrix = Matrix(rows=ROWS, columns=COLUMNS, quant=quant, **arrays)
        for rows in (slice(13, ROWS), slice(0, 13)):
            backend.store_codes(matrix, rows.start, zeros=None, **{k: v[rows] for k, v in parts.items()})
        yield matrix


@pytest.mark.parametrize("name", FORMATS)
def test_embeddings_are_the_references_to_the_bit(machine, name):
    machine()
    quant = FORMATS[name]
    finite = {"e8m0": range(1, 250), "e4m3": range(127)}.get(quant.scale_codes, range(256))
    with closing(Comparer(SELF_TEST)) as on:
        ours, theirs = stored(on, quant, 1.0, finite)
        ids, out = torch.arange(ROWS).int().flip(0), poison(ROWS, COLUMNS)
        on.compare("embed", 1e-9, lambda: out.copy_(weights_of(theirs, ids)), ids=ids, table=ours, out=out)
        assert torch.equal(on.found(out), out)


# The table or codes times the scale code would overflow float16, or the scale alone be subnormal in it.
@pytest.mark.parametrize(
    ("name", "dtype", "scale", "scale_codes"),
    [
        ("IQ4_XS", "float16", 2.0**-24, (7, 31)),
        ("IQ3_XXS", "bfloat16", 2.0**-24, (7, 31)),
        ("Q6_K", "float16", 2.0**-24, (100, 129)),
        ("Q4_K", "float16", 8.0, (63, 50)),
        ("NVFP4", "float16", 1e-8, (126, 125)),
        ("MXFP4", "float16", 2.0**-40, (160, 161)),
        ("MXFP4", "bfloat16", 0.5, (1, 240)),
    ],
)
def test_large_and_small_scales_keep_their_precision_in_16_bits(machine, name, dtype, scale, scale_codes):
    machine()
    with closing(Comparer(replace(SELF_TEST, dtype=dtype))) as on:
        ours, theirs = stored(on, FORMATS[name], scale, scale_codes)
        x, out = torch.eye(COLUMNS, dtype=on.dtype)[::9].contiguous(), poison(29, ROWS)
        expected, scratch = weights_of(theirs, slice(None)).T[::9], torch.zeros(16, dtype=torch.uint8)
        on.compare(
            "linear", on.tolerance, lambda: out.copy_(expected), x=x, weight=ours, scratch=scratch, out=out
        )
        # The comparer takes no row to be smaller than 0.001.
        assert ((on.found(out) - out).abs() <= TOLERANCES[on.dtype] * out.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_takes_no_more_memory_than_in_the_base_layout(name):
    ours, base = (
        sum(prod(size) * DTYPE_BYTES[kind] for size, kind in parts.values())
        for parts in (
            each.matrix_parts(75, 2880, "float16", FORMATS[name]) for each in (CudaLayout(), Layout())
        )
    )
    assert ours == base


@pytest.mark.parametrize("name", ["Q2_K", "Q4_0", "Q5_K", "Q8_0", "MXFP4"])
def test_storing_takes_no_more_memory_than_the_codes_that_it_is_given(machine, monkeypatch, name):
    cuda, quant, peaks = machine().cuda, FORMATS[name], [0]
    with closing(Comparer(SELF_TEST)) as on, on.backend.gpu.active():
        matrix, place = next(stored(on, quant, 1.0)), cuda.place
        codes = torch.zeros(ROWS, COLUMNS, dtype=torch.uint8).to("cuda:0")
        parts = {name: torch.zeros(ROWS, count) for name, (count, _) in quant.row_parts(COLUMNS).items()}
        before = cuda.used_bytes()
        monkeypatch.setattr(
            cuda, "place", lambda new: (place(new), peaks.append(cuda.used_bytes() - before))[0]
        )
        on.backend.store_codes(matrix, 0, codes, zeros=None, **parts)
    assert max(peaks) <= codes.nbytes


def test_a_file_of_mixed_types_gives_the_references_logits(machine, tmp_path):
    kinds = {"token_embd": "Q5_1", "attn_v": "Q8_0", "ffn_down": "MXFP4", "attn_output": "Q4_0"}
    folder = tiny_llama(tmp_path / "twin", num_hidden_layers=1, tie_word_embeddings=True)
    file = write_gguf(tmp_path / "m.gguf", folder, lambda name: kinds.get(name.split(".")[-2], "Q5_0"))
    theirs = our_logits(file, random_tokens(5), 4, backend="reference", dtype="float32")
    machine()
    ours = our_logits(file, random_tokens(5), 4, backend="cuda", device="cuda", dtype="float32")
    assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_self_test_keeps_whole_blocks():
    assert shrunk(MatrixShape("linear", 4096, 14_336, FORMATS["Q4_K"])).columns == 768
