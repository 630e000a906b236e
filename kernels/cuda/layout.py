"""The memory that the Triton kernels need. The planner reads this, so it has no torch."""

from ..layouts import FEATURES, GROUP_MULTIPLE, QUANT_FAMILIES, Layout, Parts, QuantFormat, Work

# A token whose attention is split in n has n partial results. This many are held.
PARTIAL_TOKENS = 512
# The backend's own workspace, for the counters of splits and the sampler's notes. Like that of cuBLAS, it is
# measured as part of the runtime. torch would reserve 20 MiB for anything larger.
OWN_BYTES = 1 << 20
# A long step dequantises a matrix for cuBLAS in chunks. This holds 1,024 rows of Llama-3.1-8B's widest.
_UNPACKED_BYTES = 32 << 20


class CudaLayout(Layout):
    backend_class = f"{__package__}.backend:CudaBackend"
    devices = ("cuda",)
    formats = ("float", *QUANT_FAMILIES)
    features = FEATURES
    fp8_cache = True
    needs_torch = True
    captures = True
    speculates = True
    self_test_module = f"{__package__}.checks.run"
    tuning_module = f"{__package__}.tuner"
    logit_rows = 32
    expert_home = "cpu"

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return dtype

    def row_cost(self, quantization: str | None) -> float:
        return 0.05  # up to 16 tokens are one tile of a matmul

    def matrix_parts(self, rows: int, columns: int, dtype: str, quant: QuantFormat | None) -> Parts:
        """Scales and the like are `[groups, rows]`: a tile's are then one read, not one for each of its rows.

        `packing.py` describes a block format's codes.
        """
        parts = super().matrix_parts(rows, columns, dtype, quant)
        if quant is None:
            return parts
        parts |= {name: ((count, rows), kind) for name, (count, kind) in quant.row_parts(columns).items()}
        if quant.family == "blocks":
            parts["data"] = (
                (-(-columns // GROUP_MULTIPLE), rows * GROUP_MULTIPLE * quant.bits // 8),
                "uint8",
            )
        return parts

    def scratch_bytes(self, work: Work) -> int:
        # For each head, a weighted mean of values and the log of its total weight.
        partials = PARTIAL_TOKENS * work.query_heads * (work.head_dim + 1) * 4
        unpacked = min(_UNPACKED_BYTES, work.input_width * max(work.output_width, 64) * 4)
        return max(partials, unpacked * work.quantised)
