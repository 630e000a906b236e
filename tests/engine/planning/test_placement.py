"""Splitting a model over GPUs, RAM and disk."""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Plan, Settings
from snugllm.engine.hardware.device import Device, absent_gpu, absent_host
from snugllm.engine.hardware.gpu_catalog import other_machine
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.advice.remedies import find_remedies
from snugllm.engine.planning.advice.verdict import fitting_plan
from snugllm.engine.planning.problem import pose
from snugllm.engine.planning.solver import could_fit, solve
from snugllm.engine.planning.speed import request_seconds
from support import GIB, LLAMA_8B, MIB, llm, refused

_BF16 = {"torch_dtype": "bfloat16"}
CONFIGS = {
    "llama": LLAMA_8B,
    "tied": LLAMA_8B | {"num_hidden_layers": 9, "tie_word_embeddings": True},
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "max_position_embeddings": 40_960,
        **_BF16,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131_072,
        "quantization_config": {"quant_method": "mxfp4"},
        **_BF16,
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 10_944,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "v_head_dim": 128,
        "moe_intermediate_size": 1408,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 163_840,
        **_BF16,
    },
    "shared KV": {"model_type": "gemma4_text", "num_hidden_layers": 18, "num_kv_shared_layers": 6, **_BF16},
}


@cache
def model(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[name]))
        opened = open_model(Settings(folder))
    return replace(opened, checkpoint=replace(opened.checkpoint, name="m"))


def on(name, gpus, ram="32GiB", **options):
    return pose(model(name), Settings("m", **options), "serve", *other_machine(gpus, None, ram, display=True))


def devices_of(plan):
    return [each.reported()["device"] for each in plan.placements]


def test_the_usual_workstations_fit_with_no_flags():
    qwen = fitting_plan(on("qwen3-30b", "3060", quantization="int4"))
    assert qwen.max_model_len == 32_768 and qwen.max_num_batched_tokens >= 1024
    assert devices_of(qwen) == ["cuda:0", "cpu"] and qwen.decoder.stage.expert_slots > 1500
    assert fitting_plan(on("gpt-oss-20b", "4060")).max_model_len == 32_768
    deepseek = fitting_plan(on("deepseek-v2-lite", "3090,3090"))
    assert devices_of(deepseek) == ["cuda:0", "cuda:1", "cpu"] and not deepseek.placement("cpu").weights_bytes
    assert Plan.from_json(qwen.to_json()) == qwen


def test_what_fits_is_not_split_unless_that_is_asked_for():
    assert devices_of(fitting_plan(on("qwen3-30b", "4090,3060", quantization="int4", offload=True))) == [
        "cuda:0"
    ]
    for asked in ({"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"device": "cuda:0,cuda:1"}):
        stages = fitting_plan(on("llama", "4090", **asked)).capacity.stages
        assert [stage.device for stage in stages] == ["cuda:0", "cuda:1"] and 14 <= stages[0].end_layer <= 18


def test_the_faster_gpu_takes_the_layers_that_it_can():
    problem = on("llama", "3060,3080 10GB", max_model_len=4096)
    first, second = (capacity := fitting_plan(problem).capacity).stages
    more = replace(first, end_layer=first.end_layer - 1), replace(second, first_layer=second.first_layer - 1)
    assert second.device == "cuda:1" and not problem.holds(replace(capacity, stages=more))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ram": "12GiB"}, r"needs \d+\.\d+ GiB of RAM \(the experts of \d+ layers, pinned.* free in RAM"),
        (
            {"cpu_offload_gb": 2},
            r"needs \d\.\d+ GiB of its weights in RAM, which is more than --cpu-offload-gb 2",
        ),
        (
            {"offload": False},
            r"free on the GPU(.|\n)*--offload \(.* of weights in RAM, an estimated \d+ tokens/s",
        ),
        ({"cpu_offload_gb": 0}, "free on the GPU"),
    ],
)
def test_a_refusal_names_what_is_short(options, cause):
    with refused("does_not_fit", cause):
        fitting_plan(on("qwen3-30b", "3060", quantization="int4", **options))


def test_a_dense_model_gives_up_the_fewest_layers_and_only_when_asked():
    asked = on("llama", "4080", max_model_len=8192)
    [remedy] = [each for each in find_remedies(asked) if "offload" in each.codes]
    assert not asked.fits(solve(asked)) and remedy.action == "--offload" and "tokens/s" in remedy.cost
    (on_cpu, on_gpu), capacity = remedy.plan.capacity.stages, remedy.plan.capacity
    fewer = (
        replace(on_cpu, end_layer=on_cpu.end_layer - 1),
        replace(on_gpu, first_layer=on_gpu.first_layer - 1),
    )
    assert remedy.problem.fits(remedy.plan) and not remedy.problem.holds(replace(capacity, stages=fewer))


@pytest.mark.parametrize(
    ("can_pin", "link", "on_cpu"), [(True, 25, False), (False, 25, True), (True, 1, True)]
)
def test_experts_run_on_the_cpu_without_pinning_or_a_fast_link(can_pin, link, on_cpu):
    problem = on("qwen3-30b", "3060", quantization="int4")
    gpu, host = (
        replace(problem.device, link_bytes_a_second=link * 10**9),
        replace(problem.host, can_pin=can_pin),
    )
    assert fitting_plan(replace(problem, device=gpu, host=host)).decoder.stage.hands_over == on_cpu


@pytest.mark.parametrize(
    ("name", "gpus", "options", "action"),
    [
        ("llama", "3060", {"cpu_offload_gb": 1}, "--offload, no --cpu-offload-gb"),
        ("llama", "3060,2080ti", {}, "--device cuda:0,cuda:1"),
    ],
)
def test_a_limit_or_an_idle_gpu_in_the_way_has_its_remedy(name, gpus, options, action):
    assert action in [remedy.action for remedy in find_remedies(on(name, gpus, **options))]


def test_a_model_that_nearly_fits_takes_little_ram_and_a_tight_one_keeps_its_context():
    nearly = fitting_plan(on("qwen3-30b", "4080", "128GiB", quantization="int4", max_model_len=8192))
    assert 2 * GIB < nearly.placement("cpu").weights_bytes < 9 * GIB  # of 15 GiB of experts
    assert fitting_plan(on("qwen3-30b", "4090,4090,3060", "12GiB")).max_model_len >= 8192


def test_the_doctor_shows_each_place_and_an_estimate(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gpt-oss-20b"]))
    command = ("doctor", tmp_path, "--gpu", "4060", "--ram", "32GiB")
    report, shown = json.loads(llm(*command, "--json").stdout), llm(*command).stdout
    gpu, ram = report["plan"]["placements"]
    assert (gpu["device"], ram["device"], gpu["total_bytes"]) == (
        "cuda:0",
        "cpu",
        report["plan"]["total_bytes"],
    )
    assert ram["weights_bytes"] > 9 * GIB and report["estimated_speed"]["decode_bound"] == "PCIe"
    assert "RAM: the experts of 24 layers, pinned" in shown and "Estimated speed" in shown


@st.composite
def machines(draw):
    """GPUs' MiB and GB/s, then the MiB of RAM and of disk."""
    gpus = draw(st.lists(st.tuples(st.integers(1500, 16_000), st.sampled_from([300, 900])), max_size=3))
    return gpus, draw(st.integers(2000, 48_000)), draw(st.integers(0, 60_000))


def posed(name, machine, can_pin, options):
    gpus, ram_mib, disk_mib = machine
    devices = [
        replace(absent_gpu("a GPU", mib * MIB, (8, 9), rate * 10**9), index=index)
        for index, (mib, rate) in enumerate(gpus)
    ]
    options |= {"device": ",".join(each.label for each in devices) or "cpu"}
    options |= {"quantization": None} if name == "gpt-oss-20b" else {}
    host, disk = replace(absent_host(ram_mib * MIB), can_pin=can_pin), (disk_mib * MIB,) * 3
    problem = pose(model(name), Settings("m", **options), "serve", *devices, host)
    with patch("snugllm.engine.planning.problem.find_disk", lambda _: Device("disk", "", *disk, "", 0)):
        assert problem.budgets
    return problem


OPTIONS = {"offload": st.sampled_from([None, True, True]), "quantization": st.sampled_from([None, "int4"])}
LIMITS = {
    "max_model_len": st.sampled_from([None, "auto", 300, 20_000]),
    "max_num_seqs": st.sampled_from([None, 2]),
}


@settings(max_examples=150)
@given(
    st.sampled_from([*CONFIGS]), machines(), st.booleans(), st.fixed_dictionaries(OPTIONS | LIMITS), st.data()
)
def test_each_place_is_within_its_budget_and_each_weight_has_one_home(name, machine, can_pin, options, data):
    gib = data.draw(st.sampled_from([None, None, 3, 9.5])) if options["offload"] and machine[0] else None
    problem = posed(name, machine, can_pin, options | {"cpu_offload_gb": gib})
    plan = solve(problem)
    assert problem.needs(plan.capacity) == {each.device: each.total_bytes for each in plan.placements}
    assert problem.fits(plan) == could_fit(problem) or (problem.fits(plan) and len(machine[0]) > 2)
    homes = Counter(weight.name for part in plan.parts for weight in part.weights)
    copies = {"lm_head"} if problem.spec.tied_embeddings and plan.capacity.stages[1:] else set()
    assert homes == Counter(
        {weight.name for weight in problem.model.weights(problem.options.quantization)} | copies
    )
    stages = plan.capacity.stages or (plan.decoder.stage,)
    assert [layer for stage in stages for layer in stage.layers] == [*range(len(problem.spec.layers))]
    assert [stage.embeds for stage in stages] == [True] + [False] * (len(stages) - 1)
    for part in (part for part in plan.parts if part.stage):
        names = {buffer.name for buffer in part.buffers}
        for index in part.stage.layers:
            owner = getattr(problem.spec.layers[index].mixer, "kv_shared_with", None)
            assert f"{index if owner is None else owner}.keys" in names
    if problem.offloads and not options["max_model_len"] and plan.max_model_len < 4096:
        assert not could_fit(
            posed(name, machine, can_pin, options | {"cpu_offload_gb": gib, "max_model_len": 4200})
        )
    if problem.fits(plan):
        assert all(each.total_bytes <= problem.devices[each.device].spare_bytes for each in plan.placements)
        assert plan.placement("cpu").weights_bytes <= (gib or 1 << 20) * max(1, len(machine[0])) * GIB


@settings(max_examples=150)
@given(st.sampled_from([*CONFIGS]), machines(), st.booleans(), st.fixed_dictionaries(OPTIONS), st.data())
def test_more_memory_never_gives_a_slower_plan(name, machine, can_pin, options, data):
    def more(mib):
        return mib + data.draw(st.sampled_from([0, 1, 40, 700, 5000]))

    def seconds(machine):
        sizes = {"max_model_len": 4096, "max_num_seqs": 1, "max_num_batched_tokens": 1024}
        plan = solve(problem := posed(name, machine, can_pin, options | sizes))
        stages = plan.capacity.stages or (plan.decoder.stage,)
        costs = (cost for stage in stages for cost in problem.timers[stage.device].costs(stage, 1024))
        return round(request_seconds(costs), 5) if problem.fits(plan) else float("inf")

    gpus, ram_mib, disk_mib = machine
    assert seconds(([(more(mib), rate) for mib, rate in gpus], more(ram_mib), more(disk_mib))) <= seconds(
        machine
    )
