import pytest
from huggingface_hub import constants
from scripted import Script


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty one, which is also the working folder."""
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "COLORFGBG"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture
def script(home, tmp_path, monkeypatch):
    """With no hub, and an empty cache of models."""
    script = Script()
    script.install(monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return script
