import pytest
from gguf_files import tiny_llama, write_gguf


@pytest.fixture(scope="session")
def quantised_files(tmp_path_factory):
    """One model as a publisher lays it out, with a split quantisation in a subfolder, and companions."""
    llama, folder = tiny_llama(tmp_path_factory.mktemp("llama")), tmp_path_factory.mktemp("files")
    write_gguf(folder / "tiny-F16.gguf", llama, "F16")
    write_gguf(folder / "Q8_0" / "tiny-Q8_0.gguf", llama, "Q8_0", most_tensors=8)
    write_gguf(folder / "tiny-UD-Q5_1.gguf", llama, "Q5_1")
    write_gguf(folder / "tiny.q4_0.gguf", llama, "Q4_0")
    for companion in ("mmproj-F16.gguf", "imatrix_tiny.gguf", "mtp-tiny-Q4_0.gguf", "README.md"):
        (folder / companion).write_text("not needed")
    return folder
