"""Reading machine code, and the tiles that keep quantised weights away from the fault that it looks for."""

import pytest

from snugllm.kernels.cuda.tiles import matmul_tile
from snugllm.kernels.interface import Matrix
from snugllm.kernels.layouts import QuantFormat

sass = pytest.importorskip("gpucheck.sass", reason="Triton is for Linux alone")


def loop(left_running, written):
    """Two groups a turn, of which the second reads R32 to R35."""
    lines = (
        "MOV R0, RZ",
        f"IMAD.U32 {written}, RZ, RZ, UR6",
        "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR12], R24, gsb0",
        "HGMMA.64x16x16.F32.BF16 R24, R32, gdesc[UR16], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
        "@P0 BRA 0x10",
        "EXIT",
    )
    return sass.parse("".join(f"  /*{16 * at:04x}*/  {line} ;\n" for at, line in enumerate(lines)))


@pytest.mark.parametrize(
    ("left_running", "written", "count"), [(1, "R33", 1), (0, "R33", 0), (1, "R36", 0), (1, "R40", 0)]
)
def test_a_write_is_a_hazard_until_a_wait_covers_the_wgmma_that_reads_it(left_running, written, count):
    assert len(sass.hazards(loop(left_running, written))) == count


def test_a_loop_runs_from_the_target_of_its_branch_to_the_branch():
    assert sass.loop_length(loop(0, "R1")) == 5


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "int6"])
def test_no_quantised_tile_on_sm_90_has_the_four_warps_of_a_wgmma(kind):
    for order in (None, [0]):
        weight = Matrix(None, 4096, 4096, quant=QuantFormat(kind, 32, "float16"), order=order)
        assert all(matmul_tile((9, 0), weight, tokens, wide=False).warps < 4 for tokens in range(512))
