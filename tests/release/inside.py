"""The only module here that knows more than a user does. It may follow the source when that changes."""

import os
from pathlib import Path
from types import SimpleNamespace

import pynvml

import snugllm


def source_text():
    """The product's Python, for the words that only a broken or different machine would show."""
    root = Path(snugllm.__file__).parent
    packages = [marker.parent for marker in root.glob("*/__init__.py") if marker.parent.name != "tests"]
    files = [*root.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
    return "\n".join(file.read_text() for file in files)


def occupy_gpu(machine, monkeypatch, size_bytes):
    """Gives this process the suite's stand-in GPU, of 24 GiB, with another program on it. Returns its id."""
    machine().gpus[0].used_bytes = size_bytes
    program = SimpleNamespace(pid=os.getpid() + (1 << 22), usedGpuMemory=size_bytes)  # above any real id
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: [program])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", lambda _: [])
    return program.pid
