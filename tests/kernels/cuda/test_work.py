"""Ceilings on the work that a token takes. test_gpu_check.py holds the instructions for each weight."""

from collections import Counter
from contextlib import closing

import gguf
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


@pytest.fixture
def launches(machine, monkeypatch):
    """Counts those of each of a model's layers."""
    cuda = machine(processors=132).cuda
    monkeypatch.setattr(fake_triton, "_interpret", lambda *_: None)
    monkeypatch.setattr("gpucheck.fake_cuda._Queueing._multiply", lambda *_: None)

    def count(model):
        settings = Settings(model, max_model_len=64, max_num_seqs=1)
        spec, planned, totals = open_model(settings).spec, plan(settings), []
        with closing(NativeRunner(spec, planned)) as runner:
            for depth in range(1 + len(spec.layers)):
                cuda.log.clear()
                runner.run(full_step(planned, 1), [], depth=depth)
                totals.append(len(cuda.log))
        return torch.tensor(totals).diff()

    return count


@pytest.mark.parametrize("kind", range(len(FORMATS)), ids=FORMATS)
@pytest.mark.parametrize("model", LAUNCHES)
def test_launches_a_layer_for_one_token(launches, tmp_path, model, kind):
    values, ceilings = LAUNCHES[model]
    values = values | [*FORMATS.values()][kind] | {"num_hidden_layers": len(ceilings[kind])}
    layers = launches(checkpoints.write_config(tmp_path / "model", values))
    assert (layers <= torch.tensor(ceilings[kind])).all(), layers


@pytest.mark.parametrize(("architecture", "ceilings"), [("llama", [7, 8]), ("qwen3moe", [11, 12])])
def test_launches_a_layer_of_a_gguf_file(launches, tmp_path, architecture, ceilings):
    """As in Q4_K_M, some layers are all Q4_K, and others have Q6_K for values and the last matrix."""
    writer, stack = gguf.GGUFWriter(tmp_path / "model.gguf", architecture), (4,) * (architecture != "llama")
    sizes = {"block_count": 2, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 2, "attention.key_length": 128}
    if stack:
        sizes |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 256}
    for key, size in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", size)
    plain = {"token_embd": (32, 256), "output_norm": (256,)}
    for layer, better in enumerate(("Q4_K", "Q6_K")):
        shapes = {"attn_norm": (256,), "ffn_norm": (256,)}
        shapes |= {"attn_q_norm": (128,), "attn_k_norm": (128,), "ffn_gate_inp": (4, 256)} if stack else {}
        plain |= {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            kind = gguf.GGMLQuantizationType[better if name in ("attn_v", "ffn_down") else "Q4_K"]
            experts = stack * name.startswith("ffn")
            blocks = np.zeros((*experts, 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
            writer.add_tensor(f"blk.{layer}.{name}{'_exps' * len(experts)}.weight", blocks, raw_dtype=kind)
    for name, shape in plain.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    layers = launches(tmp_path / "model.gguf")
    assert (layers <= torch.tensor(ceilings)).all(), layers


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
