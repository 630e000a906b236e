"""Run as a script: prints the UUIDs of the visible GPUs, in CUDA's own order.

It has a process of its own because starting CUDA cannot be undone, and does not survive a fork.
"""

import ctypes
import sys
import uuid


def main() -> None:
    cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for ordinal in range(count.value):
        raw = ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(raw, device):
            sys.exit(1)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    main()
