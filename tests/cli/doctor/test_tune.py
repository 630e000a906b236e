"""`llm doctor MODEL --tune`, on the stand-in GPU. Its times say nothing, so the tests set them."""

import json
from contextlib import closing

import pytest
from typer.testing import CliRunner

from snugllm import Settings, plan
from snugllm.cli.main import app
from snugllm.engine.models.model import open_model
from snugllm.engine.runtime import tuning
from snugllm.engine.runtime.self_test import self_test_for
from snugllm.kernels import self_test
from snugllm.kernels.cuda import timing, tuner
from snugllm.kernels.cuda.backend import CudaBackend
from snugllm.kernels.cuda.checks.comparer import Comparer
from snugllm.kernels.cuda.tiles import attention_tile
from snugllm.kernels.cuda.tuning import Tuning, Variation
from snugllm.kernels.interface import Unavailable
from snugllm.kernels.self_test import AttentionShape, MatrixShape, TuningRequest
from support import write_model

SIZES = {"max_model_len": 4, "max_num_seqs": 1, "max_num_batched_tokens": 2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]


def tuned(folder, *flags):
    return CliRunner().invoke(app, ["doctor", str(folder), "--tune", *FLAGS, *flags], catch_exceptions=False)


def test_the_fastest_variation_that_is_right_wins(machine, tmp_path, monkeypatch):
    experts = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 32,
        "num_hidden_layers": 1,
    }
    settings = Settings(write_model(tmp_path / "model", "qwen3_moe", **experts), quantization="int4", **SIZES)
    machine()
    checked, told = [], {}

    def seconds(timed):
        timed.backend.replay(timed.calls[-1])
        trial = timed.backend.tuning.trial or Variation()
        return 0.9**trial.stages / trial.splits / trial.size

    def check(on, shape):
        checked.append(on.backend.tuning.trial)
        if checked[-1].size == 2:
            raise Unavailable("It differs from the reference.", "")

    monkeypatch.setattr(timing.Timed, "seconds", seconds)
    monkeypatch.setattr(tuner, "check_matrix", check)
    monkeypatch.setattr(tuner, "check_attention", check)
    shapes = self_test_for(open_model(settings).spec, plan(settings))
    tuner.tune(TuningRequest(shapes, 2, 4, 4096, 600), lambda **facts: told.update(facts))
    kinds = {(each["label"].split()[0], each["label"].split()[-1]) for each in told["kernels"]}
    assert kinds == {("Matmul", "decode")} | {
        (a, b) for a in ("Experts", "Attention") for b in ("decode", "prefill")
    }
    assert {each["variation"] for each in told["kernels"]} == {Variation(2, 1, 1)} < set(checked)


def test_a_lone_token_is_timed_with_its_fusions_and_a_trial_changes_only_the_timed_tile(
    machine, tmp_path, monkeypatch
):
    folder = write_model(tmp_path / "model", num_hidden_layers=1)
    settings, launches, told = Settings(folder, dtype="float16", **SIZES), [], {}
    machine()

    def seconds(timed):
        launches.clear()
        timed.backend.replay(timed.calls[0])
        return 0.5 ** (timed.backend.tuning.trial or Variation()).stages

    def check_attention(on, shape, check=tuner.check_attention):
        timed = launches[0]
        check(on, shape)
        usual = {tile.rows: tile.stages for tile in tiles}
        assert {each["ROWS"] for each in launches if "EXTRA" in each} == {*usual}
        for each in (each for each in launches if "EXTRA" in each):
            assert each["num_stages"] == usual[each["ROWS"]] + (each["ROWS"] == timed["ROWS"])
        fused.append("HALF" in timed)

    tiles, fused = [attention_tile((8, 9), 12, wide=False, decoding=each) for each in (True, False)], []
    monkeypatch.setattr(CudaBackend, "_launch", lambda *_, **constants: launches.append(constants))
    monkeypatch.setattr(Comparer, "compare", lambda on, name, *_, **named: getattr(on.backend, name)(**named))
    monkeypatch.setattr(timing.Timed, "seconds", seconds)
    monkeypatch.setattr(tuner, "check_matrix", lambda *_: fused.append(launches[0].get("HALVES")))
    monkeypatch.setattr(tuner, "check_attention", check_attention)
    shapes = self_test_for(open_model(settings).spec, plan(settings))
    tuner.tune(TuningRequest(shapes, 2, 4, 4096, 600), lambda **facts: told.update(facts))
    assert [each["label"].split()[0] for each in told["kernels"]] == ["Matmul", "Attention", "Attention"]
    assert fused == ["both", True, False]


def test_the_largest_variations_match_the_reference_and_a_short_kernel_is_timed_in_a_graph(
    machine, monkeypatch
):
    log, shape = machine().cuda.log, MatrixShape("linear_by_expert", 37, 576, output_width=37, stack=2)
    with closing(Comparer(self_test.SelfTest("cuda:0", "", "float16", "float16", False, 8, 64))) as on:
        on.backend.tuning.trial = Variation(2, 1, 2)
        tuner.check_matrix(on, shape)
        tuner.check_attention(on, AttentionShape(2, 1, 16, False))
        monkeypatch.setattr(timing, "_LONG_SECONDS", 1000)
        monkeypatch.setattr(timing, "_MOST_CALLS", 2)
        monkeypatch.setattr(timing, "_WARMING_SECONDS", 0)
        log.clear()
        assert timing.timed_matmul(on.backend, shape, "float16", 1).seconds() > 0 and log.count("graph") == 5


def test_the_command_tunes_in_a_child_and_later_starts_use_the_winners_and_the_same_plan(
    machine, tmp_path, monkeypatch
):
    folder, launch, stages = write_model(tmp_path / "model", num_hidden_layers=1), CudaBackend._launch, []

    def noting(backend, kernel, *arguments, **constants):
        stages.extend([constants["num_stages"]] if kernel.__name__ == "attend" else [])
        launch(backend, kernel, *arguments, **constants)

    machine()
    planned = plan(Settings(folder, **SIZES))
    monkeypatch.setattr(self_test, "run_self_test", lambda *_: None)
    monkeypatch.setattr(CudaBackend, "_launch", noting)
    monkeypatch.setattr(tuning, "_TRYING_SECONDS", 0)
    monkeypatch.setattr(
        tuning,
        "recall",
        lambda _: {f"attention 6 2 12 {attention_tile((8, 9), 12, wide=True, decoding=True)}": [1, 1, 1]},
    )
    done = tuned(folder, "--json")
    report = json.loads(done.stdout)
    assert "Tuning kernels on cuda:0: 0 of 2\n" in done.stderr
    assert report["tuned"]["bandwidth_share"] > 0 and report["tuned"]["prefill_tokens_per_second"] > 0
    assert "the time ran out" in report["findings"][-1]["message"] and {*stages} == {1, 2}
    assert plan(Settings(folder, **SIZES)) == planned


def test_on_the_cpu_it_only_times_the_model(tiny):
    shown = tuned(tiny).stdout
    assert "of the measured" in shown and "Prefill" in shown and "no kernels to tune" in shown


@pytest.mark.parametrize("damaged", [None, "x", [1, 1], [1, 9, 1], [1, 1.0, 1], [[], 0, 1]])
def test_a_damaged_note_changes_no_tile(damaged):
    tile = attention_tile((8, 9), 64, wide=False, decoding=True)
    assert Tuning({f"attention 1 1 64 {tile}": damaged}).for_attention(1, 1, 64, tile) == Variation()
