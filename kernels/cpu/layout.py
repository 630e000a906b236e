"""The memory that the CPU kernels need. The planner reads this, so it imports no compiler."""

from ..layouts import Coding, Layout, Parts, Work, round_up

# Both sides of a matrix are padded to this, which every instruction set's panel divides.
PANEL_MULTIPLE = 32
MAX_TILE_ROWS = 12


class CpuLayout(Layout):
    backend_class = f"{__package__}.backend:CpuBackend"

    def matrix_parts(self, rows: int, columns: int, dtype: str, coding: Coding | None) -> Parts:
        return {"data": ((round_up(rows, PANEL_MULTIPLE), round_up(columns, PANEL_MULTIPLE)), dtype)}

    def scratch_bytes(self, work: Work) -> int:
        # A matmul's input, regrouped into whole tiles of rows.
        return (work.tokens + MAX_TILE_ROWS) * round_up(work.input_width, PANEL_MULTIPLE) * 4
