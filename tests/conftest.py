import os
import shutil

import hypothesis
import pytest

from snugllm import Engine, Settings
from support import REAL_MODEL, write_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["SNUGLLM_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real card is for scripts/gpu_check.py


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def copy(tiny, tmp_path):
    """A tiny checkpoint that a test may damage. Its path has a space in it."""
    return shutil.copytree(tiny, tmp_path / "my model")


@pytest.fixture(scope="session")
def real_engine():
    """Downloads the model on first use, so tests that run a command on it ask for this too."""
    with Engine(Settings(REAL_MODEL, max_model_len=1024)) as engine:
        yield engine
