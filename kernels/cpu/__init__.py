"""The tuned CPU back end: kernels written in Python, traced to explicit LLVM vectors, compiled once."""
