"""The matmul: how weights are packed, how inputs are arranged, and the kernel that multiplies them."""
