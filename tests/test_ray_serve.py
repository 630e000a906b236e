import ipaddress
import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import pytest

from snugllm import Engine, Error, Sampling, Settings, plan
from support import GIB, LLAMA_8B, MIB, edit_json

CONFIG = """
http_options: {{host: 127.0.0.1, port: 8000}}
applications:
  - name: llm
    route_prefix: /llm
    import_path: snugllm.ray_serve:build
    args:
      model: {model}
      max-model-len: 1M
      max_num_seqs: 1
      served_model_names: [tiny]
    deployments:
      - name: snugllm
        num_replicas: 2
        max_ongoing_requests: 1
"""
# Every process of Ray's ends with the first one in the namespace.
APART = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
def module():
    """Imported late, since each process that collects the tests would otherwise pay for Ray."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return import_module("snugllm.ray_serve")


@pytest.mark.first
def test_two_replicas_stream_and_notice_disconnects_on_loopback_alone(copy, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("Ray is run only where it can have a network namespace of its own")
    edit_json(copy / "config.json", max_position_embeddings=1 << 20)
    with Engine(Settings(copy, max_model_len=64)) as engine:
        deltas = engine.complete([5, 6, 7], Sampling(temperature=0, max_tokens=32, ignore_eos=True))
        expected = "".join(delta.text for delta in deltas)
    (tmp_path / "serve.yaml").write_text(CONFIG.format(model=copy))
    with tempfile.TemporaryDirectory() as short:  # a Unix socket's path has only 107 bytes
        command = [*APART, sys.executable, "-P", Path(__file__).with_name("ray_cluster.py"), tmp_path, short]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=400)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert (seen["replicas"], seen["whole"]) == ({"RUNNING": 2}, expected)
    # A chunk may hold any number of tokens, and the whole reply may end in the middle of a character.
    assert [text[: len(expected) - 1] == expected[:-1][: len(text)] != "" for text in seen["streamed"]] == [
        True
    ] * 4
    assert {
        ipaddress.ip_address(found.removeprefix("::ffff:")).is_loopback for found in seen["listening"]
    } == {True}


def test_replicas_divide_a_machines_memory_and_cores(module, copy):
    edit_json(copy / "config.json", max_position_embeddings=32_768)
    alone, node = plan(Settings(copy, threads=1)), {"CPU": 4}
    roomy = module._confined(Settings(copy), {"CPU": 1}, node | {"memory": 64 * GIB}, 2)
    assert roomy == Settings(copy, device="cpu", threads=1)

    share_bytes = alone.total_bytes - alone.kv_cache_bytes // 2
    for assigned, memory_bytes, replicas in (
        ({"CPU": 1}, 2 * share_bytes, 2),
        ({"CPU": 1}, 4 * share_bytes, 9),  # the others are on other machines
        ({"CPU": 1, "memory": share_bytes}, 64 * GIB, 1),
    ):
        confined = module._confined(Settings(copy), assigned, node | {"memory": memory_bytes}, replicas)
        assert share_bytes - MIB < plan(confined).total_bytes <= share_bytes

    chosen = Settings(copy, device="cpu", threads=2, memory_limit="1g")
    assert module._confined(chosen, {"CPU": 1}, node | {"memory": GIB}, 4) == chosen
    with pytest.raises(Error, match="replica's share of cpu is 16 MiB"):
        module._confined(Settings(copy), {"CPU": 1}, node | {"memory": 64 * MIB}, 4)


def test_a_replica_keeps_to_the_gpu_that_it_was_given(module, machine, tmp_path):
    machine()
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"num_hidden_layers": 8})
    settings, node = Settings(tmp_path), {"CPU": 4, "memory": 64 * GIB}
    assert module._confined(settings, {"CPU": 1, "GPU": 1}, node, 2) == settings
    whole = plan(settings)
    part = plan(module._confined(settings, {"CPU": 1, "GPU": 0.33}, node, 3))
    assert whole.device == part.device == "cuda:0" and part.total_bytes < whole.total_bytes
    assert module._confined(settings, {"CPU": 1}, node, 1).device == "cpu"
    with pytest.raises(Error, match="num_gpus"):
        module._confined(Settings(tmp_path, device="cuda"), {"CPU": 1}, node, 1)


def test_a_replica_without_its_engine_fails_its_health_check(module, tiny):
    replica = object.__new__(module._Replica)
    with Engine(Settings(tiny)) as replica._engine:
        replica.check_health()
    with pytest.raises(Error):
        replica.check_health()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "names no model"),
        ({"model": "m", "max_model_length": 5}, "Did you mean max_model_len"),
        ({"model": "m", "dtype": "int3"}, "--dtype"),
        ({"model": "m", "device": "cuda:1"}, "Ray gives"),
    ],
)
def test_wrong_args_are_refused_before_any_replica_starts(module, args, words):
    with pytest.raises(Error, match=words):
        module.build(args)
