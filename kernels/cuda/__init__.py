"""The back end for NVIDIA cards: Triton kernels around cuBLAS."""
