"""The small compiler that traces a Python kernel to LLVM, and the threads that run the result."""
