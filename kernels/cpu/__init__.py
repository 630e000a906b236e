"""The tuned CPU backend: kernels written in Python, traced to explicit LLVM vectors, compiled once."""
