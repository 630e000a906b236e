"""A backend from another package: installed by pip, found by its entry point, and run by the command."""

import json
import os
import subprocess
import sys

import pytest

from support import GIB, TINY, edit_json, llm

PROJECT = """
[project]
name = "abacus"
version = "1"
[project.entry-points."snugllm.backends"]
abacus = "abacus:Abacus"
quantised = "abacus:Quantised"
broken = "abacus_missing:Layout"
[tool.setuptools]
py-modules = ["abacus", "abacus_backend"]
"""
LAYOUTS = """
from snugllm.kernels.layouts import Memory, ReferenceLayout

class Abacus(ReferenceLayout):
    backend_class = "abacus_backend:AbacusBackend"
    devices = ("beads", "cpu")
    dtypes = ("float32",)

    def find_device(self, kind, index):
        return Memory("Bead Frame", 4 << 30, 3 << 30) if index == 0 else None

class Quantised(Abacus):
    devices, formats = ("cpu",), ("int3",)
"""
BACKEND = """
import sys
from snugllm.kernels.reference import ReferenceBackend

class Clacking:
    def rotate_and_cache(self, qkv, heads, batch):  # the names of snugllm 0.1
        print("clack", qkv.shape[1] == (heads.queries + 2 * heads.kv) * heads.size, file=sys.stderr)
        super().rotate_and_cache(qkv, heads, batch)

class AbacusBackend(Clacking, ReferenceBackend):
    def gate(self, x, activation, *, out):
        print("click", file=sys.stderr)
        super().gate(x, activation, out=out)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("abacus"), tmp_path_factory.mktemp("site")
    for name, text in {"pyproject.toml": PROJECT, "abacus.py": LAYOUTS, "abacus_backend.py": BACKEND}.items():
        (source / name).write_text(text)
    subprocess.run([sys.executable, "-Pm", "pip", "install", "-q", "--target", site, source], check=True)
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    return lambda *arguments: llm(*arguments, environment={"PYTHONPATH": path})


def test_a_plug_in_is_planned_for_and_runs_on_its_own_device(installed, tiny):
    report = json.loads(installed("doctor", tiny, "--backend", "Abacus", "--json").stdout)
    assert (report["device"]["name"], report["device"]["free_bytes"]) == ("Bead Frame", 3 * GIB)
    assert report["fits"] and report["plan"]["backend"] == "abacus"

    question = ("chat", tiny, "-p", "Hi", "--max-tokens", "6", "--temperature", "0")
    theirs, ours = installed(*question, "--device", "beads"), installed(*question)
    assert theirs.stdout == ours.stdout != "" and "click" not in ours.stderr
    assert (
        "clack True" in theirs.stderr
        and "click" in theirs.stderr
        and "on Bead Frame (beads:0), with the abacus backend" in theirs.stderr
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            ["--backend", "abacus", "--dtype", "half"],
            "The abacus backend has no float16.\nUse --dtype float32.",
        ),
        (["--backend", "abacus", "--device", "cuda"], "runs on beads and cpu, not on cuda"),
        (["--device", "beads:1"], "The abacus backend finds no beads:1."),
        (["--backend", "quantised"], "reads int3 weights, not float"),
        (["--backend", "broken"], "could not be imported (No module named 'abacus_missing')"),
        (["--backend", "other"], "Choose from auto, cpu, cuda, reference, abacus, broken, quantised."),
    ],
)
def test_what_a_plug_in_cannot_do_is_refused_by_name(installed, tiny, options, words):
    done = installed("doctor", tiny, *options)
    assert done.returncode == 2 and words in done.stderr


def test_a_plug_in_is_not_given_a_model_with_features_that_it_never_claimed(installed, tmp_path):
    edit_json(tmp_path / "config.json", **TINY, model_type="gpt_oss")
    done = installed("doctor", tmp_path, "--backend", "abacus")
    assert done.returncode == 2 and "The abacus backend has no attention sinks or" in done.stderr
