"""What release 0.1.0 offered, which every later version must still offer.

These tests say "at least this": a new flag, route, key or code passes. They use the product as a user
does, and only `inside.py` knows anything more. The release itself produced `shapes/` and `written/`, so when
a test here fails, mend the product and leave those files as they are.
"""

import os
import shutil

import huggingface_hub.constants
import pytest
from release.parrot import write_parrot
from release.surface import HUB_ID, LLAMA_8B, write_config


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A hub cache that has the parrot under the name of the model that wrote `written/`."""
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    repository = cache / f"models--{HUB_ID.replace('/', '--')}"
    write_parrot(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return cache


@pytest.fixture(scope="session")
def parrot(hub):
    return next(hub.glob("*/snapshots/*"))


@pytest.fixture
def parrot_copy(parrot, tmp_path):
    return shutil.copytree(parrot, tmp_path / "parrot")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("llama"), **LLAMA_8B)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory, new_home):
    """So that kernels are compiled, and bandwidth is measured, once."""
    new_home(home := tmp_path_factory.mktemp("shared"))
    return home / "cache"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch, hub, shared_cache):
    """Each test has a data folder and a working folder of its own, and no network."""
    (home := tmp_path / "snugllm").mkdir()
    (home / "cache").symlink_to(shared_cache)
    for name in [name for name in os.environ if name.endswith("LLM_API_KEY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SNUGLLM_HOME", str(home))
    for name, value in (("HF_HUB_CACHE", str(hub)), ("HF_HUB_OFFLINE", "1")):
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.chdir(tmp_path)
    return home / "data"
