"""Run by each Python in the file, since torch would look for these only in the machine's own folders."""

import ctypes
import sys

for name in ("libstdc++.so.6", "libz.so.1"):
    ctypes.CDLL(f"{sys.prefix}/lib/{name}")
