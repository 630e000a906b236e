"""What the cuda backend holds beside the plan's buffers, and how that is measured."""

from contextlib import closing

import pytest
import torch

from snugllm import Settings, plan
from snugllm.engine.models.quantised import CONVERSIONS
from snugllm.engine.service.startup import Listener, Process, prepare
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.layout import CudaLayout
from snugllm.kernels.interface import Matrix
from snugllm.kernels.layouts import QuantFormat
from snugllm.kernels.quantising import packed, quantise
from snugllm.kernels.self_test import SelfTest
from snugllm.kernels.torch_backend import torch_dtype

SELF_TEST = SelfTest("cuda:0", "", "float32", "float32", False, 8, 64, (8,), ())


def empty_matrix(rows, columns, quant):
    parts = CudaLayout().matrix_parts(rows, columns, "float16", quant)
    arrays = {
        name: torch.zeros(size, dtype=torch_dtype(kind)).to("cuda:0") for name, (size, kind) in parts.items()
    }
    return Matrix(rows=rows, columns=columns, quant=quant, **arrays)


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_quantising_on_load_takes_no_memory(machine, monkeypatch, kind):
    cuda, peaks = machine().cuda, [0]
    with closing(Comparer(SELF_TEST)) as on, on.backend.gpu.active():
        matrix, rows = empty_matrix(4, 4096, CONVERSIONS[kind]), on.random(4, 4096).to("cuda:0")
        before, place = cuda.used_bytes(), cuda.place
        monkeypatch.setattr(
            cuda, "place", lambda new: (place(new), peaks.append(cuda.used_bytes() - before))[0]
        )
        on.backend.store(matrix, 0, rows)
        assert max(peaks) == 0 and matrix.scales.cpu().all()


@pytest.mark.parametrize(
    "quant", [*CONVERSIONS.values(), QuantFormat("int4", 96, "bfloat16"), QuantFormat("int8", 0, "float32")]
)
def test_quantising_on_load_rounds_as_the_reference_does(machine, quant):
    machine()
    with closing(Comparer(SELF_TEST)) as on, on.backend.gpu.active():
        matrix, rows = empty_matrix(40, 301, quant), on.random(37, 301) / 50
        rows[3], rows[4, :200] = 0, 1e-12  # the second's scales underflow in float16
        on.backend.store(matrix, 2, rows.to("cuda:0"))
        (codes, scales), found = quantise(rows, quant), matrix.data.cpu()
        torch.testing.assert_close(matrix.scales.cpu().T[2:-1].float(), scales, atol=0, rtol=1e-6)
        assert torch.equal(found[2:-1], packed(codes, quant, found.shape[1]))
        assert not found[[0, 1, -1]].any()


@pytest.mark.parametrize("offset_bytes", [-1 << 30, 2 << 30])
def test_a_gap_between_cudas_free_memory_and_nvmls_moves_no_measurement(
    machine, tiny, monkeypatch, offset_bytes
):
    gpu = machine(context_bytes=400 << 20, cuda_offset_bytes=offset_bytes)
    monkeypatch.setattr("gpucheck.fake_triton._interpret", lambda *_: None)
    monkeypatch.setattr("snugllm.kernels.self_test.run_self_test", lambda *_: None)
    settings, notices = Settings(tiny, max_model_len=64, max_num_seqs=1, max_num_batched_tokens=2), []
    prepared = prepare(settings, "serve", Listener(on_notice=notices.append), Process(owned=True))
    with closing(prepared.load()) as service:
        memory = service.memory["cuda:0"]
        assert memory.peak_bytes() == memory.when_full_bytes == gpu.cuda.used_bytes()
    assert not notices and plan(settings).runtime_measured


def test_a_graph_owns_its_cublas_workspace(machine):
    """The stand-in refuses to capture a matmul on a stream that has run one eagerly."""
    machine()
    with closing(Comparer(SELF_TEST)) as on, on.backend.gpu.active():
        x, out, weight = (torch.full((2, 2), value).to("cuda:0") for value in (1.0, 0.0, 2.0))

        def step():
            on.backend.linear(x, Matrix(weight, 2, 2), scratch=x, out=out)

        on.backend.replay(step)
        graph = on.backend.capture(step)
        on.backend.copy(weight, out=x)
        on.backend.replay(graph)
        assert out.tolist() == [[8, 8], [8, 8]]
