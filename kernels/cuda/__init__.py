"""The backend for NVIDIA GPUs: Triton kernels around cuBLAS."""
