import os
import re
import shlex
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Error, Settings
from snugllm.engine.hardware import processes
from snugllm.engine.hardware.device import Device
from snugllm.engine.hardware.processes import MemoryHolder
from snugllm.engine.models.model import open_model
from snugllm.engine.planning.advice.capacity_table import capacity_table
from snugllm.engine.planning.advice.remedies import find_remedies
from snugllm.engine.planning.advice.verdict import fitting_plan, recommend
from snugllm.engine.planning.overhead import Overhead
from snugllm.engine.planning.problem import Problem
from snugllm.engine.planning.solver import least_capacity, solve
from support import GIB, LLAMA_8B, MIB, edit_json


@pytest.fixture(autouse=True, scope="module")
def no_other_programs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "holders", lambda _: [])
        yield


@cache
def model(layers, windowed):
    windows = {"model_type": "gemma3_text", "sliding_window": 1000, "sliding_window_pattern": windowed}
    with tempfile.TemporaryDirectory() as folder:
        changes = {"num_hidden_layers": layers} | (windows if windowed else {})
        edit_json(Path(folder) / "config.json", **LLAMA_8B | changes)
        opened = open_model(Settings(folder))
    return replace(opened, checkpoint=replace(opened.checkpoint, name="m"))


def problem(free_bytes=60 * GIB, purpose="serve", layers=32, kind="cpu", windowed=0, **options):
    """All but every `windowed`th layer has a window."""
    device = Device(kind, "test", 64 * GIB, free_bytes, max(0, free_bytes - 2 * GIB), "RAM", 4)
    backend, overhead = options.get("backend", kind), Overhead(200 * MIB, False)
    return Problem(model(layers, windowed), Settings("m", **options), device, backend, purpose, overhead)


def test_llama_8b_has_the_known_sizes():
    plan = fitting_plan(problem(max_model_len="64K"))
    assert 0 <= plan.weights_bytes - 2 * 8_030_261_248 < 4096
    assert (plan.kv_bytes_per_token, plan.sequence_bytes) == (128 * 1024, 8 * GIB)


def test_unset_values_follow_the_contract():
    chat, serve = fitting_plan(problem(purpose="chat")), fitting_plan(problem())
    assert (chat.max_model_len, chat.kv_cache_tokens, chat.max_num_batched_tokens) == (32_768, 32_768, 256)
    assert serve.kv_cache_tokens == 4 * 32_768
    longest = fitting_plan(problem(max_model_len="auto"))
    assert longest.max_model_len == 131_072
    assert 0 <= longest.weights_bytes - (longest.kv_cache_bytes - longest.sequence_bytes) < 2 * MIB


def test_what_a_set_budget_leaves_goes_to_the_cache():
    plan = fitting_plan(problem(gpu_memory_utilization=0.5, max_model_len=1000))
    assert 0 <= 32 * GIB - plan.total_bytes < 3 * MIB


@pytest.mark.parametrize(
    ("options", "cause", "remedies"),
    [
        (
            {"max_model_len": "128K", "memory_limit": "20GiB"},
            "more than the budget of 20.00 GiB",
            [
                r"--memory-limit 3\d{4}MiB",
                r"--max-model-len 9\d{4} --quantization int8",
                "--kv-cache-dtype fp8 --quantization int8",
                r"--max-model-len 3\d{4}",
                ".*int4",
            ],
        ),
        ({"max_model_len": 200_000}, "own limit is 131,072 tokens", ["--max-model-len 131072"]),
        (
            {"gpu_memory_utilization": 0.99},
            "more than the 60.00 GiB free",
            [r"--gpu-memory-utilization 0.4\d+"],
        ),
        (
            {"max_num_batched_tokens": "64K", "free_bytes": 24 * GIB},
            "to spare",
            ["no --max-num-batched-tokens", ".*int4"],
        ),
        ({"dtype": "float32", "free_bytes": 24 * GIB}, "to spare", ["--dtype bfloat16", ".*int8", ".*int4"]),
        ({"free_bytes": 12 * GIB}, "to spare", ["--quantization int8", "--quantization int4"]),
        ({"free_bytes": 4 * GIB}, "Choose a smaller model, or free", []),
    ],
)
def test_a_refusal_names_the_cause_and_ranks_the_remedies(options, cause, remedies):
    with pytest.raises(Error, match=cause) as refusal:
        fitting_plan(problem(**options))
    offered = [line.partition("(")[0].strip() for line in refusal.value.fix.splitlines()[1:]]
    assert re.fullmatch("\n".join(remedies), "\n".join(offered))


def test_a_higher_budget_is_offered_once():
    first, *others = find_remedies(problem(memory_limit="10GiB"))
    assert first.codes == ("higher_budget",) and [remedy.action for remedy in others] == [
        "--quantization int8",
        "--quantization int4",
    ]


def test_the_fewest_programs_that_are_in_the_way_are_named(monkeypatch):
    programs = [
        MemoryHolder(7, "Xorg", 20 * GIB),
        MemoryHolder(os.getppid(), "sh", 9 * GIB),
        MemoryHolder(8, "ollama", 7 * GIB),
    ]
    monkeypatch.setattr(processes, "holders", lambda _: [*programs, MemoryHolder(9, "blender", GIB)])
    posed = problem(13 * GIB, max_model_len=8192)
    assert [remedy.action for remedy in find_remedies(posed) if remedy.stopped] == ["Stop ollama (process 8)"]
    assert not recommend(posed).stopped


def test_a_program_is_stopped_only_with_a_budget_that_can_use_its_memory(monkeypatch):
    monkeypatch.setattr(processes, "holders", lambda _: [MemoryHolder(8, "ollama", 7 * GIB)])
    assert not any(remedy.stopped for remedy in find_remedies(problem(memory_limit="5GiB")))
    (remedy,) = (
        remedy
        for remedy in find_remedies(problem(13 * GIB, memory_limit="8GiB", max_model_len=8192))
        if remedy.stopped
    )
    assert re.fullmatch(r"Stop ollama \(process 8\), with --memory-limit 16\d{3}MiB", remedy.action)


def test_as_many_sequences_fit_as_the_capacity_table_says():
    posed = problem(30 * GIB, max_model_len=5000)
    options = capacity_table(posed, 100 * 10**9)
    assert 5000 in [each.max_model_len for each in options]
    assert options[-1].max_model_len == solve(problem(30 * GIB, max_model_len="auto")).max_model_len
    for each in options[:-1]:
        held = []
        for count in (each.sequences, each.sequences + 1):
            sizes = {
                "max_model_len": each.max_model_len,
                "max_num_seqs": count,
                "max_num_batched_tokens": 256,
            }
            plan = solve(problem(30 * GIB, memory_limit=posed.budget_bytes, **sizes))
            held.append(plan.kv_cache_tokens >= count * -(-each.max_model_len // 16) * 16)
        assert held == [True, False]
        # All of Llama-3.1-8B but its embedding table, and 128 KiB a token.
        read_bytes = 2 * (8_030_261_248 - 128_256 * 4096) + each.max_model_len * 131_072
        assert each.ceiling_tokens_per_second == pytest.approx(100e9 / read_bytes, rel=1e-3)


OPTIONS = st.builds(
    lambda sizes, budget: sizes | budget,
    st.fixed_dictionaries(
        {},
        optional={
            "max_model_len": st.integers(2, 140_000) | st.just("auto"),
            "max_num_seqs": st.integers(1, 64),
            "max_num_batched_tokens": st.integers(64, 4096),
            "dtype": st.just("float32"),
            "backend": st.just("reference"),
            "purpose": st.just("chat"),
            "kind": st.just("cuda"),
            "windowed": st.sampled_from([2, 3]),
        },
    ),
    st.just({})
    | st.fixed_dictionaries({"gpu_memory_utilization": st.floats(0.01, 0.2)})
    | st.fixed_dictionaries({"memory_limit": st.integers(2 * GIB, 9 * GIB)}),
)
FREE = st.integers(3 * 1024, 8 * 1024).map(lambda mib: mib * MIB)


@settings(max_examples=150)
@given(FREE, OPTIONS)
def test_a_plan_keeps_set_values_and_its_recommendation_fits(free_bytes, options):
    posed = problem(free_bytes, layers=2, **options)
    plan = solve(posed)
    # From the config: two layers with 32 heads and 8 KV heads. Gemma's heads are wider, and its tables tied.
    head_dim, tables = (256, 1) if options.get("windowed") else (128, 2)
    number_bytes = 4 if options.get("dtype") else 2
    slides = [options.get("windowed", 0) > layer + 1 for layer in range(2)]
    pages = [plan.capacity.window_pages if each else plan.capacity.pages for each in slides]
    assert plan.kv_cache_bytes == sum(pages) * 16 * 2 * 8 * head_dim * number_bytes
    matrices = 2 * 4096 * (2 * (32 + 8) * head_dim + 3 * 14_336) + tables * 128_256 * 4096
    assert 0 < plan.weights_bytes - matrices * number_bytes < MIB  # the rest is norms
    residual_and_mlp = plan.max_num_batched_tokens * (4 * 4096 + 2 * 3 * 14_336)
    assert plan.activation_bytes > residual_and_mlp + 4 * 128_256
    assert posed.needs(plan.capacity) == {plan.device: plan.total_bytes}
    assert plan.kv_cache_tokens >= plan.max_model_len and plan.max_num_batched_tokens >= plan.max_num_seqs
    for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens"):
        assert options.get(name, "auto") in ("auto", getattr(plan, name))
    rows = max(
        plan.max_num_seqs, min(8, plan.max_num_batched_tokens, plan.max_model_len)
    )  # with draft tokens
    assert plan.graph_sizes[-1:] == ((rows,) if plan.backend == "cuda" else ())
    assert posed.fits(plan) == posed.fits(posed.plan(least_capacity(posed)))
    remedies = [recommend(posed)] if posed.fits(plan) else find_remedies(posed)
    if posed.fits(plan):
        assert plan.total_bytes <= free_bytes and remedies[0].plan.max_model_len == plan.max_model_len
    assert len({remedy.action for remedy in remedies}) == len(remedies)
    for remedy in remedies:
        words = shlex.split(remedy.command)[3:]
        typed = {
            flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        typed |= {name: float(typed[name]) for name in typed.keys() & {"gpu_memory_utilization"}}
        again = replace(posed, settings=Settings("m", **typed))
        assert fitting_plan(again if remedy.plan.device == plan.device else remedy.problem) == remedy.plan
        assert remedy.longest_model_len >= remedy.plan.max_model_len


@given(
    st.integers(4700, 5900), st.integers(1, 200), st.sampled_from(["cpu", "cuda"]), st.sampled_from([0, 2, 3])
)
def test_more_memory_never_gives_a_shorter_context(free_mib, more_mib, kind, windowed):
    less, more = (
        problem(mib * MIB, layers=2, kind=kind, windowed=windowed) for mib in (free_mib, free_mib + more_mib)
    )
    assert solve(more).max_model_len >= solve(less).max_model_len
    assert more.fits(solve(more)) >= less.fits(solve(less))
    at_once = [
        {each.max_model_len: each.sequences for each in capacity_table(side, None)} for side in (less, more)
    ]
    assert all(at_once[1][tokens] >= at_once[0][tokens] for tokens in at_once[0].keys() & at_once[1].keys())
