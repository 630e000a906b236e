"""Ceilings on the work that a token takes. test_gpu_check.py holds the instructions for each weight."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from gpucheck import checkpoints, fake_triton
from snugllm import Settings, plan
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime.model_runner import NativeRunner
from snugllm.engine.runtime.profile import full_step
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.checks.sampling import check_sample
from snugllm.kernels.interface import SamplingBatch
from snugllm.kernels.self_test import SelfTest

SELF_TEST = SelfTest("cuda:0", "", "float32", "float32", False, 8, 64, (8,), ())
LLAMA = checkpoints.config("llama", 4096, 14_336, 32, 8, 128, 1024)
QWEN3_30B = checkpoints.config("qwen3_moe", 2048, 6144, 32, 4, 128, 1024) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
QWEN3_5_27B = checkpoints.config("qwen3_5_text", 5120, 17_408, 24, 4, 256, 1024) | {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
FORMATS = {
    "16-bit": {},
    "AWQ": {"quantization_config": {"quant_method": "awq"}},
    "act-order": {"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}},
}
# The launches of each layer in turn, for each of FORMATS. A call to cuBLAS counts as one.
LAUNCHES = {
    "Llama-3.1-8B": (LLAMA, ([7], [7], [10])),
    "Qwen3-30B-A3B": (QWEN3_30B, ([10], [10], [13])),
    "Qwen3.5-27B": (
        QWEN3_5_27B | {"layer_types": ["linear_attention", "full_attention"]},
        ([12, 10], [12, 10], [14, 13]),
    ),
}


@pytest.mark.parametrize("kind", range(len(FORMATS)), ids=FORMATS)
@pytest.mark.parametrize("model", LAUNCHES)
def test_launches_a_layer_for_one_token(machine, tmp_path, monkeypatch, model, kind):
    cuda, (values, ceilings) = machine(processors=132).cuda, LAUNCHES[model]
    monkeypatch.setattr(fake_triton, "_interpret", lambda *_: None)
    monkeypatch.setattr("gpucheck.fake_cuda._Queueing._multiply", lambda *_: None)
    values = values | [*FORMATS.values()][kind] | {"num_hidden_layers": len(ceilings[kind])}
    settings = Settings(
        checkpoints.write_config(tmp_path / "model", values), max_model_len=64, max_num_seqs=1
    )
    planned, totals = plan(settings), []
    with closing(NativeRunner(open_model(settings).spec, planned)) as runner:
        for depth in range(1 + len(ceilings[kind])):
            cuda.log.clear()
            runner.run(full_step(planned, 1), [], depth=depth)
            totals.append(len(cuda.log))
    layers = torch.tensor(totals).diff()
    assert (layers <= torch.tensor(ceilings[kind])).all(), layers


def passes(logits, monkeypatch, top_k, top_p, edits):
    """How many times over each kernel reads a row's worth of real numbers."""
    read, load, interpret = Counter(), interpreter_builder.create_masked_load, fake_triton._interpret
    running = []

    def counted(at, mask, *rest):
        if at.get_element_ty().is_fp32():
            read[running[-1]] += np.broadcast_to(mask.data, at.data.shape).sum() / logits.shape[1]
        return load(at, mask, *rest)

    def noted(kernel, *rest):
        running.append(kernel.__name__)
        interpret(kernel, *rest)

    one = torch.ones(1)
    batch = SamplingBatch(
        *(0.7 * one, (top_k * one).int(), top_p * one, 0 * one, 0.4 * one, (0 * one).int()),
        edit_starts=torch.tensor([0, edits]).int(),
        edits=torch.tensor([[token, 1.1, 0.0] for token in range(max(1, edits))]),
        mask_starts=-one.int(),
        masks=one.int(),
    )
    with closing(Comparer(SELF_TEST)) as on, monkeypatch.context() as patch:
        patch.setattr(interpreter_builder, "create_masked_load", counted)
        patch.setattr(fake_triton, "_interpret", noted)
        check_sample(on, logits, batch)
    return read


@pytest.mark.parametrize(("top_k", "top_p", "edits"), [(50, 0.9, 0), (20, 0.95, 300)])
def test_passes_over_the_vocabulary_with_top_k_and_top_p(machine, monkeypatch, top_k, top_p, edits):
    machine()
    logits = 3 * torch.randn(1, 128_256, generator=torch.Generator().manual_seed(0))
    read = passes(logits, monkeypatch, top_k, top_p, edits)
    assert read.total() <= 3 and read["sample"] <= 1  # only `survey` is shared among programs
