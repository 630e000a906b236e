"""mmproj files from llama.cpp's own converter, against transformers.

LLAMA_CPP=path/to/llama.cpp scripts/test -m slow -k mmproj
"""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
from llama_cpp_tools import convert, needs_llama_cpp
from mock_hub import serving_hub, use_in_process
from safetensors.torch import load_file, save_file
from seeing import (
    FAMILIES,
    QUESTION,
    WIDE,
    Oracle,
    check,
    embeddings,
    picture,
    request_for,
    said,
    seeing_service,
)

from snugllm import Settings
from snugllm.cli.store.pulling import pull_model
from snugllm.engine.models.model import open_model
from snugllm.engine.service.startup import prepare
from support import refused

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


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """An oracle, and a folder with its GGUF model alone. Its widths are whole blocks, but for the MLP's."""
    with patch.dict("seeing._VIT", hidden_size=64):
        oracle = Oracle.written_to(tmp_path_factory.mktemp("model"), "qwen3_5")
    files, towers = tmp_path_factory.mktemp("gguf"), tmp_path_factory.mktemp("towers")
    convert(oracle.folder, files / "m-F32.gguf", "--no-mtp", has_tokenizer=True)
    for kind in ("f16", "q8_0"):
        convert(oracle.folder, towers / f"mmproj-{kind}.gguf", "--mmproj", "--outtype", kind)
    return oracle, files, towers


def test_an_mmproj_in_16_bits_is_found_where_it_is_named(converted):
    oracle, files, towers = converted
    with seeing_service(oracle, files / "m-F32.gguf", mmproj=towers / "mmproj-f16.gguf") as service:
        check(service, oracle, [[said(WIDE, QUESTION)]])
    with seeing_service(oracle, files / "m-F32.gguf") as service, refused("invalid_value", "No mmproj"):
        request_for(service, [said(WIDE)])
    assert str(files) in open_model(Settings(files / "m-F32.gguf")).vision.fix


def test_an_mmproj_in_8_bits_gives_nearly_the_same_embeddings(converted):
    oracle, files, towers = converted
    found = []
    for kind in ("f16", "q8_0"):
        with seeing_service(oracle, files / "m-F32.gguf", mmproj=towers / f"mmproj-{kind}.gguf") as service:
            found.append(embeddings(service, WIDE))
    assert 0 < np.linalg.norm(found[1] - found[0]) < 0.03 * np.linalg.norm(found[0])


def test_a_damaged_mmproj_hides_no_other(converted, tmp_path):
    _, files, towers = converted
    model = shutil.copy(files / "m-F32.gguf", tmp_path)
    (tmp_path / "mmproj-f16.gguf").write_bytes((towers / "mmproj-f16.gguf").read_bytes()[:-2000])
    assert [each.code for each in open_model(Settings(model)).notices] == ["vision_unused"]
    shutil.copy(towers / "mmproj-q8_0.gguf", tmp_path)
    assert open_model(Settings(model)).vision.projector.file == "mmproj-q8_0.gguf"


def test_the_best_mmproj_is_downloaded_with_a_model_and_then_needs_no_hub(
    converted, tmp_path, monkeypatch, new_home
):
    oracle, files, towers = converted
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))
    folder = shutil.copytree(towers, shutil.copytree(files, tmp_path / "repository"), dirs_exist_ok=True)
    with serving_hub(folder, tmp_path / "cache", monkeypatch) as hub:
        use_in_process(hub, monkeypatch)
        sizes = [(folder / name).stat().st_size for name in ("m-F32.gguf", "mmproj-f16.gguf")]
        start = prepare(Settings("acme/tiny-GGUF:F32"), "chat").start
        start.reservation.release()
        assert start.download_bytes == pytest.approx(sum(sizes), abs=64)  # less each file's last padding
        for _ in range(2):
            hub.requests.clear()
            with seeing_service(oracle, "acme/tiny-GGUF:F32") as service:
                check(service, oracle, [[said(WIDE, QUESTION)]])
        assert not hub.requests
        assert {each.name for each in hub.cache.rglob("*.gguf")} == {"m-F32.gguf", "mmproj-f16.gguf"}
        next(hub.cache.rglob("mmproj-f16.gguf")).unlink()
        assert "llm pull acme/tiny-GGUF:F32" in open_model(Settings("acme/tiny-GGUF:F32")).vision.fix
        pull_model(Settings("acme/tiny-GGUF:F32"))
        assert open_model(Settings("acme/tiny-GGUF:F32")).vision.projector.file == "mmproj-f16.gguf"
