"""RAM that one engine has planned for is not free for another, though the system says so."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from snugllm import Engine, Error, Settings, plan
from snugllm.engine.hardware import cgroups
from snugllm.engine.hardware.device import find_host
from snugllm.engine.hardware.reservations import reserving, untouched_bytes
from snugllm.engine.service.startup import prepare
from support import GIB, MIB, serving

# It reserves 1 GiB, and touches as many MiB as each line of its input says.
HOLDER = """
import sys
from snugllm.engine.hardware.reservations import Reservation
reservation, touched = Reservation(owns_process=False), []
reservation.resize(1 << 30)
while print(flush=True) or (line := sys.stdin.readline()):
    touched.append(b"x" * (int(line) << 20))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, new_home):
    monkeypatch.setenv("SNUGLLM_HOME", new_home(tmp_path / "home"))
    return tmp_path / "home/cache/reservations"


@contextmanager
def holder():
    with subprocess.Popen(
        [sys.executable, "-Pc", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as it:
        assert it.stdout.readline()
        yield it


def planned(folder):
    return [json.loads(path.read_text())["planned_bytes"] for path in folder.glob("*.json")]


def test_a_second_server_counts_what_the_first_has_planned_and_not_touched(tiny, folder, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=2 * GIB, available=2 * GIB))
    monkeypatch.setattr(cgroups, "memory_limits", list)
    second = Settings(tiny, gpu_memory_utilization=0.7)
    with serving(tiny, "--memory-limit", int(0.7 * 2 * GIB), "--backend", "cpu") as (first, _):
        [promised], resident = planned(folder), psutil.Process(first.pid).memory_info().rss
        assert promised == pytest.approx(0.7 * 2 * GIB, abs=MIB)
        assert find_host().free_bytes == pytest.approx(2 * GIB - promised + resident, abs=8 * MIB)
        with pytest.raises(
            Error, match="budget of 1.40? GiB is more than.*other snugllm processes"
        ) as refusal:
            prepare(second, "serve")
        assert "--gpu-memory-utilization" in refusal.value.fix
    assert plan(second).total_bytes == pytest.approx(0.7 * 2 * GIB, abs=MIB)


def test_a_reservation_shrinks_as_it_is_touched_and_ends_with_its_process(folder):
    with holder() as other:
        assert untouched_bytes() == {other.pid: pytest.approx(GIB, abs=4 * MIB)}
        other.stdin.write(b"64\n")
        other.stdin.flush()
        assert other.stdout.readline()
        assert untouched_bytes() == {other.pid: pytest.approx(GIB - 64 * MIB, abs=4 * MIB)}
        other.kill()
        os.waitid(os.P_PID, other.pid, os.WEXITED | os.WNOWAIT)  # which leaves a zombie
        assert planned(folder) and untouched_bytes() == {} and not planned(folder)


def test_a_damaged_note_or_one_whose_process_id_was_used_again_counts_for_nothing(folder):
    with holder() as other:
        [path] = folder.glob("*.json")
        note = json.loads(path.read_text())
        changes = [{"started": note["started"] - 60}, {"planned_bytes": "1"}, {"process_id": -1}]
        for text in ("", "[]", "{", *(json.dumps(note | change) for change in changes)):
            path.write_text(text)
            assert untouched_bytes() == {}
        path.write_text(json.dumps(note))
        assert [*untouched_bytes()] == [other.pid]


def test_an_engine_reserves_from_its_plan_until_it_is_closed_or_given_up(tiny, folder):
    prepared = prepare(Settings(tiny), "serve")
    assert planned(folder) == [prepared.frontend.plan.total_bytes]
    del prepared
    assert not planned(folder)
    with Engine(Settings(tiny, backend="reference")) as engine:
        assert planned(folder) == [engine.plan.total_bytes]
    assert not planned(folder)


def test_engines_that_start_together_plan_in_turn(folder):
    def second():
        with reserving(owns_process=True):
            seen.extend(planned(folder))

    seen, thread = [], threading.Thread(target=second)
    with reserving(owns_process=True) as first:
        thread.start()
        thread.join(0.2)
        first.resize(GIB)
    thread.join()
    assert seen == [GIB]


def test_an_engine_starts_where_nothing_can_be_written(tiny, folder):
    folder.write_text("a file in the folder's place")
    assert prepare(Settings(tiny), "serve").frontend.plan.device == "cpu"
