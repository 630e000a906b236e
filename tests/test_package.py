import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import snugllm

ROOT = Path(__file__).parents[1]


def test_the_public_api_is_what_the_docs_promise():
    manual = (ROOT / "docs/reference/python.md").read_text()
    assert snugllm.__all__ == [
        "Delta",
        "Engine",
        "Error",
        "Plan",
        "Sampling",
        "Settings",
        "create_app",
        "plan",
    ]
    assert all(getattr(snugllm, name).__name__ == name and f"`{name}" in manual for name in snugllm.__all__)


def test_the_wheel_holds_every_source_file_and_runs_outside_the_checkout(tiny, tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    expected = {path.relative_to(source) for path in source.rglob("*.py")}
    subprocess.run(
        [sys.executable, "-Pm", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True
    )
    installed = {path.relative_to(site / "snugllm") for path in site.rglob("*.py")}
    assert installed == {path for path in expected if path.parts[0] not in ("tests", "scripts")}

    # -S keeps the editable install out of sight.
    paths = {"PYTHONPATH": os.pathsep.join((str(site), sysconfig.get_path("purelib")))}
    command = [sys.executable, "-S", site / "bin" / "snugllm", "chat", tiny, "-p", "Hi", "--max-tokens", "3"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | paths, input="", capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout, done.stderr
