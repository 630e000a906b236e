"""The memory that the Triton kernels need. The planner reads this, so it has no torch."""

from ..layouts import Layout, Work

# A token whose attention is split in n has n partial results. This many are held.
PARTIAL_TOKENS = 512


class CudaLayout(Layout):
    backend_class = f"{__package__}.backend:CudaBackend"
    devices = ("cuda",)
    needs_torch = True
    captures = True
    trial_module = f"{__package__}.selfcheck"
    logit_rows = 32

    def activation_dtype(self, dtype: str, device_kind: str) -> str:
        return dtype

    def scratch_bytes(self, work: Work) -> int:
        # For each head, a weighted mean of values and the log of its total weight.
        return PARTIAL_TOKENS * work.query_heads * (work.head_size + 1) * 4
