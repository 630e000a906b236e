"""The memory that the CPU kernels need. The planner reads this, so it imports no compiler."""

import sys

from ..layouts import FEATURES, QUANT_FAMILIES, Layout, Parts, QuantFormat, Work, round_up

# Both sides of a matrix are padded to this.
PANEL = 32


def regrouped_bytes(rows: int, columns: int, sums: int) -> int:
    """The size of a matmul's input as `matmul/inputs.py` packs it, with so many `sums` for each block."""
    depth = round_up(columns, PANEL)
    return rows * (depth + sums * depth // PANEL) * 4


class CpuLayout(Layout):
    backend_class = f"{__package__}.backend:CpuBackend"
    formats = ("float", *QUANT_FAMILIES)
    features = FEATURES
    fp8_cache = True
    speculates = True
    expert_home = "" if sys.platform == "win32" else "disk"  # which takes pread

    def matrix_parts(self, rows: int, columns: int, dtype: str, quant: QuantFormat | None) -> Parts:
        # A quantised matrix's columns are padded by the base layout, in `data` alone.
        columns = columns if quant else round_up(columns, PANEL)
        return super().matrix_parts(round_up(rows, PANEL), columns, dtype, quant)

    def scratch_bytes(self, work: Work) -> int:
        head_columns = max(work.head_dim, -(-work.input_width // work.query_heads))
        sums = work.quantised + work.blocks
        return max(
            regrouped_bytes(work.tokens, work.input_width, sums),
            regrouped_bytes(work.tokens * work.experts_per_token, work.expert_input_width, sums),
            regrouped_bytes(work.tokens * work.query_heads, head_columns, 0),  # each head is padded
        )
