"""Every command that the doctor offers must pass `llm serve`'s own checks."""

import json
import random
import shlex
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from gpucheck.stand_in import FakeGpu
from snugllm.cli.main import app
from snugllm.engine.hardware import bandwidth, cgroups, processes
from support import GIB, LLAMA_8B, MIB, edit_json, write_model

LARGE = {"hidden_size": 384, "intermediate_size": 2048, "max_position_embeddings": 200_000}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
OPTIONS = {
    "--max-model-len": ["auto", "600", "150k", "1M"],
    "--gpu-memory-utilization": ["0.5", "0.93", "1"],
    "--quantization": ["int8", "int4"],
    "--kv-cache-dtype": ["fp8"],
    "--max-num-seqs": ["1", "64"],
    "--tensor-parallel-size": ["2"],
    "--cpu-offload-gb": ["0", "0.005", "4"],
    "--device": ["cpu", "cuda"],
}


class Accepted(Exception):
    """The server has planned, and would now load the weights."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def written(family, **changes):
        return write_model(tmp_path_factory.mktemp("a model"), family, **LARGE | changes)

    unknown, damaged = written("llama"), written("llama")
    edit_json(unknown / "config.json", model_type="unheard_of", architectures=["UnheardOfForCausalLM"])
    edit_json(damaged / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    return [*[written("llama"), written("qwen3_moe", **EXPERTS)] * 3, written("olmo"), unknown, damaged]


def test_serve_accepts_every_command_that_the_doctor_offers(models, machine, monkeypatch):
    def accept(plan):
        raise Accepted(plan.max_model_len)

    monkeypatch.setattr("snugllm.cli.serve.run.ModelSlot", accept)
    monkeypatch.setattr(cgroups, "memory_limits", list)
    monkeypatch.setattr(processes, "holders", lambda _: [])
    monkeypatch.setattr(bandwidth, "measure_host", lambda *_: None)
    rng, seen = random.Random(0), Counter()
    for _ in range(90):
        sizes = [(950 + rng.randrange(10 ** rng.randint(2, 3)) // 2) * MIB for _ in range(rng.randint(0, 2))]
        machine(*(FakeGpu(uuid=f"GPU-{n}", total_bytes=size + 300 * MIB) for n, size in enumerate(sizes)))
        ram = SimpleNamespace(total=4 * GIB, available=rng.choice([1500, 1560, 1700, 4000]) * MIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda ram=ram: ram)
        flags = [
            word for name in OPTIONS if rng.random() < 0.25 for word in (name, rng.choice(OPTIONS[name]))
        ]
        asked = ["doctor", str(rng.choice(models)), "--json", *flags]
        report = json.loads(CliRunner().invoke(app, asked).stdout)
        if report["fits"] and rng.random() < 0.5:  # and again with a little less than its weights need
            lean = [*asked[:3], "--max-model-len", "256", "--max-num-batched-tokens", "8"]
            needed = json.loads(CliRunner().invoke(app, lean).stdout)["plan"]
            asked = [*lean, "--memory-limit", str(needed["total_bytes"] - needed["weights_bytes"] // 4)]
            report = json.loads(CliRunner().invoke(app, asked).stdout)
        seen["none"] += not report["recommended"]
        for offer in filter(None, [report["recommended"], *report.get("ways_out", ())]):
            if offer["command"]:
                served = CliRunner().invoke(app, [*shlex.split(offer["command"])[1:], "--port", "0"])
                assert isinstance(served.exception, Accepted), (asked, offer["command"], served.exception)
                assert served.exception.args == (offer["max_model_len"],)
                seen.update(["offers", *(word for word in offer["command"].split() if word.startswith("--"))])
    assert seen["none"] > 10 and seen["offers"] > 80 and seen["--offload"] and seen["--device"]


def test_auto_is_the_longest_context_and_a_notice_gives_its_cost(tmp_path):
    edit_json(tmp_path / "config.json", **LLAMA_8B)

    def report(*flags):
        asked = ["doctor", str(tmp_path), "--gpu", "4090", "--json", *flags]
        return json.loads(CliRunner().invoke(app, asked, catch_exceptions=False).stdout)

    found = report("--max-model-len", "auto")
    longest, [notice] = (
        found["plan"]["max_model_len"],
        (f for f in found["findings"] if f["code"] == "longest_context"),
    )
    assert found["fits"] and not report("--max-model-len", str(longest + 16))["fits"]
    assert longest == report()["recommended"]["longest_model_len"] == found["contexts"][-1]["max_model_len"]
    assert report(*notice["fix"].split()[:2])["plan"]["max_num_seqs"] >= 16 > found["plan"]["max_num_seqs"]


@pytest.mark.parametrize(
    ("gpu", "flags", "taken_gib"),
    [("4090", (), 1), ("4090", ("--no-display",), 0), ("A100 80GB", (), 0), ("RTX 4000 Ada", (), 0)],
)
def test_a_consumer_gpu_is_taken_to_drive_a_display(tmp_path, gpu, flags, taken_gib):
    edit_json(tmp_path / "config.json", **LLAMA_8B)
    asked = ["doctor", str(tmp_path), "--gpu", gpu, "--max-model-len", "auto", "--json", *flags]
    found = json.loads(CliRunner().invoke(app, asked, catch_exceptions=False).stdout)
    total_bytes, free_bytes = found["device"]["total_bytes"], found["device"]["free_bytes"]
    assert total_bytes - free_bytes == taken_gib * GIB
    assert found["recommended"]["gpu_memory_utilization"] * total_bytes < free_bytes
