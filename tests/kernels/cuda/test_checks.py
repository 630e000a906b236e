"""The first-use check: it tries what the engine will launch, and notices a kernel that is wrong."""

from contextlib import closing
from dataclasses import replace

import pytest

from gpucheck import checkpoints, fake_triton
from snugllm import Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.profile import warm_up
from snugllm.engine.runtime.self_test import self_test_for
from snugllm.kernels.cuda.checks import comparer
from snugllm.kernels.cuda.checks import run as selfcheck
from snugllm.kernels.cuda.checks.matmul import check_matrix, shrunk
from snugllm.kernels.cuda.matmul_dispatch import Gate
from snugllm.kernels.interface import Routing, Unavailable
from snugllm.kernels.layouts import QuantFormat
from snugllm.kernels.self_test import (
    AttentionShape,
    DeltaNetShape,
    MatrixShape,
    RouteShape,
    SelfTest,
    SumShape,
)

WIDE = checkpoints.config("llama", 1032, 2056, 6, 2, 32, 1003)
GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True, "group_size": 32}}
MODELS = {
    "plain": (checkpoints.TINY, {"kv_cache_dtype": "float16"}),
    "made to fit": (WIDE | {"tie_word_embeddings": True}, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    "reordered": (WIDE | GPTQ | {"attention_bias": True}, {}),
    "experts": (checkpoints.TINY_MOE | GPTQ | {"hidden_size": 1024, "num_experts": 130}, {}),
    "latent": (checkpoints.TINY_MLA, {"quantization": "int8"}),
    "gemma": (checkpoints.TINY_GEMMA, {}),
    "gpt-oss": (checkpoints.TINY_GPT_OSS, {}),
    "sigmoid routing": (checkpoints.TINY_DEEPSEEK_V3, {}),
}


def variant(kernel, arguments, constants):
    """What Triton keys a build on, apart from addresses."""
    fixed = kernel.kwargs.get("do_not_specialize") or ()
    kinds = [
        (value == 1, value % 16 == 0)
        if isinstance(value, int) and name not in fixed
        else getattr(value, "dtype", type(value))
        for name, value in zip(kernel.arg_names, arguments, strict=False)
    ]
    return kernel.__name__, *kinds, *constants.items()


@pytest.mark.parametrize("name", MODELS)
def test_the_check_launches_every_variant_that_the_engine_does(machine, tmp_path, monkeypatch, name):
    machine(processors=128)
    seen, (values, options) = set(), MODELS[name]
    monkeypatch.setattr(fake_triton, "_interpret", lambda kernel, _, *rest: seen.add(variant(kernel, *rest)))
    monkeypatch.setattr(comparer, "_error", lambda *_: 0)  # since no kernel runs
    folder = checkpoints.write_config(tmp_path / "model", values)
    settings = Settings(folder, max_model_len=1024, max_num_seqs=4, max_num_batched_tokens=1024, **options)
    spec, planned = open_model(settings).spec, plan(settings)
    with closing(NativeRunner(spec, planned)) as runner:
        warm_up(runner, spec, planned)
    launched = seen.copy()
    seen.clear()
    selfcheck.check(self_test_for(spec, planned))
    # It cannot know whether a step will be long enough, or a matrix small enough, for every variant.
    assert launched <= seen and {extra[0] for extra in seen - launched} <= {"multiply", "quantise"}


SELF_TEST = SelfTest("cuda:0", "", "float16", "float16", False, 8, 64, (8,), ())
INT8 = QuantFormat("int8", 32, "float16")
USERS = {
    ("gather", "add_norm", "modulate", "survey", "sample"): {},
    ("add", "cap"): {"sums": (SumShape(8),), "logit_softcap": 3.0},
    ("convolve", "recur"): {"delta_nets": (DeltaNetShape(1, 1, 8, 8, 2),)},
    ("recur_chunks",): {"delta_nets": (DeltaNetShape(1, 1, 8, 8, 2),), "dtype": "bfloat16"},
    ("rope_and_cache", "attend", "merge"): {"attentions": (AttentionShape(1, 1, 16, False),)},
    ("multiply", "quantise", "unpack"): {"matrices": (MatrixShape("linear", 16, 512, INT8),)},
    ("reorder",): {"matrices": (MatrixShape("linear", 16, 64, replace(INT8, reordered=True)),)},
    ("choose", "sort_pairs", "combine"): {"routes": (RouteShape(4, 2, Routing(True), True),)},
}


@pytest.mark.parametrize(("kernel", "uses"), [(k, uses) for kernels, uses in USERS.items() for k in kernels])
def test_the_check_notices_any_kernel_that_does_nothing(machine, kernel, uses):
    machine(fault=f"skip {kernel}")
    with pytest.raises(Unavailable, match="differs from the reference"):
        selfcheck.check(replace(SELF_TEST, **uses))


@pytest.mark.parametrize(
    "shape",
    [
        MatrixShape("linear", 16, 64, gated="up"),
        MatrixShape("linear_by_expert", 32, 64, INT8, stack=3, gated="both"),
    ],
)
def test_the_check_notices_a_wrong_gate_in_a_matmul(machine, monkeypatch, shape):
    machine()
    with closing(comparer.Comparer(replace(SELF_TEST, caches_experts=True))) as on:
        check_matrix(on, shrunk(shape))
        monkeypatch.setattr("snugllm.kernels.cuda.backend.Gate", lambda _, out: Gate("gelu_tanh", out))
        with pytest.raises(Unavailable, match="linear_and_gate kernel differs"):
            check_matrix(on, shrunk(shape))


def test_the_check_notices_a_wrong_rotation_in_attention(machine, monkeypatch):
    machine()
    interpret = fake_triton._interpret

    def uncached(kernel, grid, arguments, constants):
        lone = kernel.__name__ == "attend" and "HALF" in constants
        interpret(kernel, grid, arguments, constants | ({"SHARES_KV": True} if lone else {}))

    monkeypatch.setattr(fake_triton, "_interpret", uncached)
    with pytest.raises(Unavailable, match="rope_and_attend kernel differs"):
        selfcheck.check(replace(SELF_TEST, attentions=(AttentionShape(1, 1, 16, False),)))
