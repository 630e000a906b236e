"""GGUF files of a model, made by llama.cpp's own converter and quantiser, and kept in the cache folder."""

import sys
from pathlib import Path

from snugllm.engine.home import cache_folder
from snugllm.engine.models.model import open_model
from snugllm.engine.settings import Settings

from .workload import output_of

TYPES = (
    "Q4_K_M",
    "Q8_0",
    "Q6_K",
    "Q5_K_M",
    "Q5_1",
    "Q5_0",
    "Q4_1",
    "Q4_0",
    "IQ4_XS",
    "IQ4_NL",
    "Q3_K_M",
    "Q2_K",
)


def tool(checkout: Path, name: str) -> Path:
    if not (path := checkout / "build" / "bin" / name).exists():
        sys.exit(f"There is no {path}. docs/reference/measurements.md says how to build it.")
    return path


def gguf_file(checkout: Path, model: str, kind: str, *flags: str) -> Path:
    """`kind` is BF16, or one of llama-quantize's types. `flags` are for the converter."""
    folder = cache_folder() / "bench" / model.replace("/", "--")
    file, partial = folder / f"{kind}.gguf", folder / "partial"
    if file.exists():
        return file
    if kind == "BF16":
        _convert(checkout, model, partial, *flags)
    else:
        output_of(tool(checkout, "llama-quantize"), gguf_file(checkout, model, "BF16", *flags), partial, kind)
    return partial.rename(file)


def projector_file(checkout: Path, model: str) -> Path:
    if not (file := gguf_file(checkout, model, "BF16").with_name("mmproj-BF16.gguf")).exists():
        _convert(checkout, model, file, "--mmproj")
    return file


def _convert(checkout: Path, model: str, file: Path, *flags: str) -> None:
    if not (source := Path(model)).is_dir():
        checkpoint = open_model(Settings(model)).checkpoint
        files = [*checkpoint.small_files, *checkpoint.shard_bytes]
        source = checkpoint.source.fetch(files, lambda _: None).path
    file.parent.mkdir(parents=True, exist_ok=True)
    options = ("--outtype", "bf16", "--outfile", file, *flags)
    output_of(sys.executable, checkout / "convert_hf_to_gguf.py", source, *options)
