import json
from types import SimpleNamespace

import psutil
import pytest

from snugllm import Settings
from snugllm.engine.hardware import cgroups
from snugllm.engine.hardware.device import find_host
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.problem import pose
from snugllm.engine.planning.solver import solve
from support import GIB, REAL_MODEL, llm

VERSION_2 = {
    "proc/self/cgroup": "0::/user/app\n",
    "sys/fs/cgroup/user/app/memory.max": "max\n",
    "sys/fs/cgroup/user/memory.max": "4000\n",
    "sys/fs/cgroup/user/memory.current": "3000\n",
    "sys/fs/cgroup/user/memory.stat": "anon 1000\nactive_file 500\ninactive_file 1500\n",
    "sys/fs/cgroup/user/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/user/cpu.max": "150000 100000\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 2000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_cgroup_limits_are_found_and_cached_files_count_as_free(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(cgroups.memory_limits(tmp_path)) == [(4000, 3000)]
    assert list(cgroups.core_quotas(tmp_path)) == [1.5]


def test_a_reservation_counts_only_under_the_limits_that_its_process_shares(tmp_path, monkeypatch):
    others = {"proc/7/cgroup": "0::/user/other\n", "proc/8/cgroup": "0::/system/daemon\n"}
    for name, content in (VERSION_2 | others).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "untouched_bytes", lambda: {7: 100, 8: 20, 9: 3})
    assert list(cgroups.memory_limits(tmp_path)) == [(4000, 2900)]


def test_the_tightest_limit_decides_and_room_is_left_for_the_owner(monkeypatch, tmp_path):
    monkeypatch.setenv("SNUGLLM_HOME", str(tmp_path))  # where no engine has a reservation
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=40 * GIB, available=30 * GIB))
    monkeypatch.setattr(cgroups, "memory_limits", list)
    assert find_host().spare_bytes == 24 * GIB
    monkeypatch.setattr(cgroups, "memory_limits", lambda: [(5 * GIB, 4 * GIB)])
    monkeypatch.setattr(cgroups, "core_quotas", lambda: [0.5])
    device = find_host()
    assert (device.total_bytes, device.free_bytes, device.spare_bytes) == (5 * GIB, 4 * GIB, 3.5 * GIB)
    assert (device.limited_by, device.cores) == ("the cgroup limit", 1)


@pytest.mark.parametrize("switch", ["-v", "-d"])
def test_a_plan_that_only_just_fits_a_ulimit_runs_under_it(real_engine, switch):
    def under(limit_bytes, *arguments):
        return llm(*arguments, prefix=("sh", "-c", f'ulimit {switch} {limit_bytes // 1024}; exec "$@"', "sh"))

    roomy = json.loads(under(16 * GIB, "doctor", REAL_MODEL, "--json").stdout)
    overhead = 16 * GIB - roomy["device"]["free_bytes"]
    settings = Settings(REAL_MODEL)
    whole = solve(pose(open_model(settings), settings, "chat"))  # a chat needs less than a server
    tight = overhead + whole.total_bytes - whole.kv_cache_bytes // 4
    done = under(tight, "chat", REAL_MODEL, "-p", "Hi", "--max-tokens", "4")
    assert done.returncode == 0 and "8,192" not in done.stderr
    done = under(tight, "chat", REAL_MODEL, "-p", "Hi", "--max-model-len", "8K")
    assert done.returncode == 1 and f"ulimit {switch}" in done.stderr
