"""The launcher, with a shell script for its Python and entries that are not compressed."""

import fcntl
import os
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from binary import archive

from snugllm.engine.home import cache_folder

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the launcher is C")

# In the place of decompress.c. With PAUSE set, it stops in mid-unpack.
STORED = """
#include "launcher.h"
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
bool decompress(int file, void *out, size_t size) { return read(file, out, size) == size; }
bool verified(int file) { return !getenv("BAD_CHECKSUM") && !(getenv("PAUSE") && raise(SIGSTOP)); }
"""
PYTHON = '#!/bin/sh\nshift 3\nscript=$1\nshift\neval "$script"\n'


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("launcher"), Path(archive.__file__).parent
    (folder / "stored.c").write_text(STORED)
    sources = [path for path in here.glob("*.c") if path.name != "decompress.c"]
    subprocess.run(["cc", f"-I{here}", "-o", "launcher", "stored.c", *sources], cwd=folder, check=True)
    return folder / "launcher"


class Binary:
    """Its first argument is a script for the shell, in which $0 is the unpacked bin/llm."""

    def __init__(self, launcher, folder, version="1", unpacked_bytes=0):
        self.path, self.home, tree = folder / f"my llm {version}", folder / "my home", folder / version
        self.root = self.home / ".cache/snugllm/binary"
        (tree / "bin").mkdir(parents=True)
        (tree / "bin/python").write_text(PYTHON)
        (tree / "bin/python").chmod(0o755)
        (tree / "bin/llm").symlink_to("python")
        (tree / "bin/version").write_text(version)
        (tree / "bin/large").write_bytes(bytes(range(251)) * 5000)
        with (folder / "part").open("wb") as part:
            unpacked_bytes += archive.write_entries(tree, part)
            part.write(archive.END)
        archive.assemble(self.path, launcher, [folder / "part"], "cpu", unpacked_bytes)

    def start(self, *arguments, before=None, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = {"HOME": self.home, **variables}
        return subprocess.Popen([self.path, *arguments], env=variables, text=True, preexec_fn=before, **pipes)

    def run(self, *arguments, typed="", **options):
        process = self.start(*arguments, **options)
        out, errors = process.communicate(typed, timeout=30)
        return process.returncode, out + errors

    def paused(self):
        process = self.start("echo done", PAUSE="1")
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        return process

    def unpacked(self):
        return sorted((path / "bin/version").read_text() for path in self.root.glob("llm-*"))


@pytest.fixture
def binary(launcher, tmp_path):
    return Binary(launcher, tmp_path)


def test_it_unpacks_faithfully_and_once(binary, tmp_path):
    assert binary.run("") == (0, "")
    (large,) = binary.root.glob("llm-cpu-*/bin/large")
    assert large.read_bytes() == (tmp_path / "1/bin/large").read_bytes()
    large.unlink()
    (tmp_path / "link").symlink_to(binary.path)
    binary.path = tmp_path / "link"
    assert binary.run("") == (0, "") and not large.exists()


def test_arguments_input_status_and_signals_pass_through_but_pythons_settings_do_not(binary):
    script = 'read line; printf "%s|" "$line" "$@" "$PYTHONPATH$PYTHONHOME" "$PYTHONNOUSERSITE$KEPT"; exit 7'
    done = binary.run(script, "a b", "", typed="hi\n", PYTHONPATH="x", PYTHONHOME="y", KEPT="k")
    assert done == (7, "hi|a b|||1k|")
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    process = binary.start("trap 'exit 130' INT; echo $$; read line", before=heed)
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert binary.run("test -e /dev/fd/0", before=lambda: os.close(0))[0] == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"SNUGLLM_HOME": "", "XDG_CACHE_HOME": ""},
        {"XDG_CACHE_HOME": "{}/xdg"},
        {"XDG_CACHE_HOME": "{}/xdg", "SNUGLLM_HOME": "~/all"},
        {"SNUGLLM_HOME": "near by"},
    ],
)
def test_it_unpacks_into_the_engines_cache_folder(binary, tmp_path, monkeypatch, variables):
    variables = {name: value.format(tmp_path) for name, value in variables.items()}
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": str(binary.home), "SNUGLLM_HOME": "", **variables}.items():
        monkeypatch.setenv(name, value)
    python = Path(binary.run('printf %s "$0"', **variables)[1])
    assert python.parents[2] == cache_folder().absolute() / "binary"


def test_a_second_launch_waits_for_the_first_and_unpacks_nothing(binary):
    first, second = binary.paused(), binary.start("echo done", BAD_CHECKSUM="1")
    with (binary.root / "lock").open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    time.sleep(0.05)
    assert second.poll() is None
    first.send_signal(signal.SIGCONT)
    assert first.communicate() == second.communicate() == ("done\n", "") and binary.unpacked() == ["1"]


def test_what_a_kill_leaves_is_cleared_away(binary):
    process = binary.paused()
    process.kill()
    process.communicate()
    assert [*binary.root.glob("llm-partial-*")]
    assert binary.run("echo done") == (0, "done\n") and binary.unpacked() == ["1"]


def test_old_versions_go_but_for_the_last_used_and_any_that_is_running(launcher, tmp_path):
    one, two, three, four, five = (Binary(launcher, tmp_path, version) for version in "12345")
    running = one.start("echo up; read line")
    running.stdout.readline()
    for binary in (two, three, two, four):
        time.sleep(0.02)  # files' times are coarse
        binary.run("")
    assert one.unpacked() == ["1", "2", "4"]
    running.communicate()
    five.run("")
    assert one.unpacked() == ["4", "5"]


def test_a_full_or_unwritable_disk_is_explained_and_nothing_is_left(binary, launcher, tmp_path):
    def small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    status, said = Binary(launcher, tmp_path, "huge", unpacked_bytes=1 << 60).run("")
    assert status == 1 and "MiB free" in said and "SNUGLLM_HOME" in said
    status, said = binary.run("", before=small_files)
    assert status == 2 and f"Cannot unpack into {binary.root}: File too large" in said
    assert binary.unpacked() == []
    status, said = binary.run("", SNUGLLM_HOME=binary.path)
    assert status == 2 and "Not a directory" in said


def test_a_damaged_file_is_refused(binary):
    refusal = (2, "Error: This file is damaged or incomplete.\nDownload or copy it again.\n")
    assert binary.run("", BAD_CHECKSUM="1") == refusal and binary.unpacked() == []
    os.truncate(binary.path, binary.path.stat().st_size - 1000)
    assert binary.run("") == refusal
