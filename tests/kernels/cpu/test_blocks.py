"""Block formats on the CPU kernels, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from snugllm.engine.checkpoint.block_types import BY_NAME
from snugllm.kernels.cpu.jit import isa
from snugllm.kernels.cpu.matmul.blocks import largest_code
from snugllm.kernels.cpu.matmul.multiply import integer_inputs
from snugllm.kernels.quantising import weights_of

NAMES = [name for name, each in BY_NAME.items() if each.quant and each.quant.family == "blocks"]
INTEGER = {option.name: option for option in isa.available() if option.integer_dot}
BEST, LEAST = isa.available()[0], isa.available()[-1]
# Each format on the best instruction set. Then what differs on the others: narrow sums, tables, and reals.
CASES = [(name, BEST, False) for name in NAMES]
CASES += [(name, INTEGER["avx2"], False) for name in ("Q6_K", "IQ4_XS") if INTEGER.get("avx2", BEST) != BEST]
CASES += [("Q3_K", LEAST, True), ("NVFP4", LEAST, True)]
EVERY = [(name, option, not option.integer_dot) for name in NAMES for option in isa.available()]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in EVERY if case not in CASES]
CODES = {"int8": (0, 256), "nibbles": (0, 256), "e8m0": (122, 130), "e4m3": (0, 0x60)}


def random_matrices(sides, shape, quant):
    parts = {}
    for name, (count, kind) in quant.row_parts(shape[-1]).items():
        size = (*shape[:-1], count)
        if kind == "uint8":
            parts[name] = torch.randint(*CODES[quant.scale_codes], size, dtype=torch.uint8)
        else:
            parts[name] = torch.randn(size) / largest_code(quant) / (64 if quant.scale_codes else 1) / 8
    codes, scales = torch.randint(1 << quant.bits, shape, dtype=torch.uint8), parts.pop("scales")
    codes[..., 0, :] = quant.table.index(max(quant.table)) if quant.table else (1 << quant.bits) - 1
    return [
        side.fill("store_codes", side.empty(shape, "float32", quant), codes, scales, None, **parts)
        for side in sides
    ]


def rounded(x, limit):
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).view(len(x), -1, 32)
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((blocks * torch.tensor(limit).div(largest)).round() * (largest / limit)).flatten(1)[
        :, : x.shape[1]
    ]


@pytest.mark.parametrize(("name", "option", "exact"), CASES, ids=lambda value: getattr(value, "name", None))
def test_linear_matches_the_reference_with_the_same_bits_in_any_batch(
    name, option, exact, open_side, reference, monkeypatch
):
    monkeypatch.setattr(isa, "chosen", lambda: option)
    torch.manual_seed(0)
    quant, cpu = BY_NAME[name].quant, open_side("cpu", exact=exact)
    columns = 768 if quant.block else 576 + quant.group  # more than a chunk
    ours, theirs = random_matrices((cpu, reference), (70, columns), quant)
    x = torch.randn(307, columns)
    x[0], x[1], x[2] = 1, -1, 0  # with the first row's codes, the largest sums
    whole, seen = cpu.linear(x, ours), x
    if not exact and option.integer_dot:
        seen = rounded(x, 127 if integer_inputs(quant, option)["per_word"] == 4 else 32767)
    weights = weights_of(theirs, slice(None)).double()
    rounding = 2**-22 * seen.abs().sum(1, keepdim=True) * weights.abs().amax(1)  # of float32 sums
    assert ((whole - seen.double() @ weights.T).abs() <= rounding).all()
    for rows in range(1, 26):
        assert torch.equal(cpu.linear(x[-rows:], ours), whole[-rows:])


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", *NAMES])
def test_embeddings_are_the_references(name, open_side, reference):
    cpu, quant = open_side("cpu"), BY_NAME[name].quant
    ours, theirs = random_matrices((cpu, reference), (70, 512), quant)
    ids, out = torch.tensor([69, 0, 31, 32, 17], dtype=torch.int32), torch.full((5, 512), torch.nan)
    cpu.run("embed", ids, ours, 2.0, out=out)
    assert_close(out, weights_of(theirs, ids) * 2)


def test_each_matrix_of_a_stack_has_its_own_parts(open_side, reference):
    cpu = open_side("cpu", exact=False)
    stack, theirs = random_matrices((cpu, reference), (3, 40, 512), BY_NAME["Q4_K"].quant)
    x, out = torch.randn(5, 3 * 512), torch.empty(5, 3 * 40)
    cpu.run("linear_by_head", x, stack, scratch=torch.empty(1 << 16, dtype=torch.uint8), out=out)
    alone = [cpu.linear(part.contiguous(), stack.at(index)) for index, part in enumerate(x.split(512, 1))]
    assert torch.equal(out, torch.cat(alone, 1))
    assert_close(alone[2], reference.linear(x[:, -512:], theirs.at(2)), atol=0.1, rtol=0.1)
