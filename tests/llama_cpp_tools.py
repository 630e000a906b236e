"""llama.cpp's own converter, from the checkout that LLAMA_CPP names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(os.environ.get("LLAMA_CPP", "llama.cpp"))
needs_llama_cpp = [pytest.mark.slow, pytest.mark.skipif(not CHECKOUT.is_dir(), reason="LLAMA_CPP is not set")]

# The converter refuses a vocabulary that it does not know. scripts/gguf_tokens.py checks the real ones.
_CONVERT = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
has_tokenizer = sys.argv.pop(1) == "True"
from conversion.base import TextModel
def prepare_metadata(self, vocab_only, usual=TextModel.prepare_metadata):
    none = lambda: self.gguf_writer.add_tokenizer_model("none")
    self.set_vocab = self._set_vocab_gpt2 if has_tokenizer else none
    usual(self, vocab_only)
TextModel.prepare_metadata = prepare_metadata
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
if not has_tokenizer:
    TextModel.get_vocab_base = lambda self: ([""] * self.hparams["vocab_size"], [], "")
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def convert(folder, file, *flags, has_tokenizer=False):
    options = ("--outtype", "f32", "--outfile", file, *flags)
    run(sys.executable, "-Pc", _CONVERT, CHECKOUT, has_tokenizer, folder, *options)
