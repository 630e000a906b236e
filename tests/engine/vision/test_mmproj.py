"""mmproj files from llama.cpp's own converter, against transformers.

LLAMA_CPP=path/to/llama.cpp scripts/test -m slow -k mmproj
"""

import pytest
from llama_cpp_tools import convert, needs_llama_cpp
from safetensors.torch import load_file, save_file
from seeing import FAMILIES, QUESTION, WIDE, Oracle, check, picture, said, seeing_service

pytestmark = needs_llama_cpp


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_model_and_the_mmproj_beside_it_match_transformers(family, tmp_path):
    oracle, files = Oracle.written_to(tmp_path / "model", family), tmp_path / "gguf"
    files.mkdir()
    if family == "gemma3":  # the converter knows only the names of the published checkpoints
        stored = load_file(weights := oracle.folder / "model.safetensors")
        save_file(
            {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in stored.items()}, weights
        )
    convert(oracle.folder, files / "m.gguf", *["--no-mtp"] * (family == "qwen3_5"), has_tokenizer=True)
    convert(oracle.folder, files / "mmproj-m.gguf", "--mmproj")
    with seeing_service(oracle, files / "m.gguf") as service:
        check(service, oracle, [[said(WIDE, "and", picture(60, 170, 3), QUESTION)]])
