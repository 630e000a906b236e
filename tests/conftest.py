import faulthandler
import gc
import os
import shutil
import signal
import sys
from contextlib import ExitStack

import hypothesis
import pytest

from gpucheck.stand_in import FakeGpu, StandIn
from snugllm import Engine, Settings
from support import REAL_MODEL, write_model

pytest.register_assert_rewrite("seeing")
os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    # The collector would walk torch and transformers again and again, most of all while kernels are traced.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """No test hangs. It fails at its limit, and again in any clean-up that waits. Then its process ends."""
    seconds = 7200 if item.get_closest_marker("slow") else 600

    def expire(*_):
        pytest.fail(f"The test took over {seconds} s.")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds, 20)
    faulthandler.dump_traceback_later(seconds + 120, exit=True, file=sys.__stderr__)  # in native code
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="session")
def new_home(tmp_path_factory):
    """Makes a SNUGLLM_HOME that is empty but for the compiled CPU kernels, which all workers share."""
    base = tmp_path_factory.getbasetemp()
    kernels = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    kernels.mkdir(exist_ok=True)

    def make(home):
        (home / "cache").mkdir(parents=True)
        (home / "cache" / "kernels").symlink_to(kernels)
        return str(home)

    return make


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory, new_home):
    os.environ["SNUGLLM_HOME"] = new_home(tmp_path_factory.mktemp("home"))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU is for scripts/gpu_check.py
    for store in ("OLLAMA_MODELS", "LLAMA_CACHE", "SNUGLLM_LM_STUDIO_MODELS"):
        os.environ[store] = str(tmp_path_factory.getbasetemp() / "no-store")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def copy(tiny, tmp_path):
    """A tiny checkpoint that a test may damage. Its path has a space in it."""
    return shutil.copytree(tiny, tmp_path / "my model")


@pytest.fixture
def machine(tmp_path, monkeypatch, new_home):
    """Gives this process and its children a stand-in GPU, or several, and an empty home."""
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))
    with ExitStack() as stack:

        def install(*gpus, **facts):
            stack.close()
            return stack.enter_context(StandIn([*gpus] or [FakeGpu()], **facts).installed())

        yield install


@pytest.fixture(scope="session")
def real_engine():
    """Downloads the model on first use, so tests that run a command on it ask for this too."""
    with Engine(Settings(REAL_MODEL, max_model_len=1024)) as engine:
        yield engine
