"""Models that run through transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugllm import Engine, Error, Sampling, Settings, plan
from support import TINY, edit_json, llm, random_tokens, write_model

ARCHITECTURES = {
    "gpt2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 72},
    "bloom": {},
    "gemma2": {"sliding_window": 8, "head_dim": 12},
    "mamba": {},
    "rwkv": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},  # which we lack
        "num_experts": 0,
        "num_hidden_layers": 4,
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "llama": {"hidden_act": "relu"},
}
OWN_CODE = """
import pathlib
from transformers import GPT2Config, GPT2LMHeadModel

pathlib.Path({mark!r}).touch()

class Config(GPT2Config):
    model_type = "abacus"

class Model(GPT2LMHeadModel):
    config_class = Config
"""


def check_reply(engine, model, prompt):
    deltas = [*engine.complete(prompt, Sampling(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2))]
    reply = [delta.token_ids[0] for delta in deltas]
    with torch.no_grad():
        theirs = model(torch.tensor([prompt + reply[:-1]])).logits[0, -4:].log_softmax(-1).max(-1)
    assert reply == theirs.indices.tolist()
    assert [delta.logprobs[0] for delta in deltas] == pytest.approx(theirs.values.tolist(), abs=1e-4)
    return reply


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_replies_are_transformers_own_whatever_ran_before(tmp_path, family, caplog):
    write_model(tmp_path, family, **ARCHITECTURES[family])
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), random_tokens(40)
    with Engine(Settings(tmp_path, max_num_batched_tokens=16)) as engine:
        assert (engine.plan.backend, engine.plan.estimated, engine.plan.max_num_seqs) == (
            "transformers",
            True,
            1,
        )
        assert engine.plan.weights_bytes == pytest.approx(4 * model.num_parameters(), abs=4096)
        reply = check_reply(engine, model, prompt)
        for later in (prompt + reply + [5, 6], prompt, [*prompt[:21], 9, 9], [7], random_tokens(33, 1)):
            check_reply(engine, model, later)
    assert "runs through transformers. That is slower" in caplog.text


def test_transformers_sees_overrides(tmp_path):
    write_model(tmp_path, "gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, activation_function="relu")
    with Engine(Settings(tmp_path, hf_overrides={"activation_function": "relu"})) as engine:
        check_reply(engine, model, random_tokens(9))


def test_a_later_turn_computes_only_its_new_tokens(tmp_path):
    prompt, counts = random_tokens(40), []
    with Engine(Settings(write_model(tmp_path, "gpt2"), max_num_batched_tokens=16)) as engine:
        [*engine.complete(prompt, Sampling(max_tokens=3, ignore_eos=True, logit_bias={2: 100}))]
        model = engine._service.loop.runner._model
        model.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
        [*engine.complete([*prompt, 5, 6], Sampling(max_tokens=1))]
    assert counts == [2]


def test_real_gpt2_continues_a_text_as_transformers_does():
    name = "openai-community/gpt2"
    with Engine(Settings(name)) as engine:
        ours = "".join(
            d.text for d in engine.complete("The capital of France", Sampling(temperature=0, max_tokens=8))
        )
    theirs = transformers.pipeline("text-generation", name)(
        "The capital of France", max_new_tokens=8, do_sample=False
    )
    assert "The capital of France" + ours == theirs[0]["generated_text"]


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))

    def write(family, **changes):
        folder, mark = write_model(tmp_path / "model", family), tmp_path / "ran"
        (folder / "abacus.py").write_text(OWN_CODE.format(mark=str(mark)))
        classes = {"AutoConfig": "abacus.Config", "AutoModelForCausalLM": "abacus.Model"}
        edit_json(folder / "config.json", auto_map=classes, **changes)
        return folder, mark

    return write


def test_a_checkpoints_code_runs_only_when_it_is_trusted(with_code):
    folder, mark = with_code("gpt2", model_type="abacus")
    question = ("chat", folder, "-p", "Hi", "--max-tokens", "3")
    done = llm(*question)
    assert done.returncode == 2 and "add --trust-remote-code" in done.stderr
    report = json.loads(llm("doctor", folder, "--json", "--trust-remote-code").stdout)
    assert report["plan"]["estimated"] and "--trust-remote-code" in report["recommended"]["command"]
    assert not mark.exists()
    done = llm(*question, "--trust-remote-code")
    assert done.returncode == 0 and done.stdout and "Estimate: " in done.stderr and mark.exists()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_checkpoints_code_never_runs_for_a_family_that_is_known(with_code, family):
    folder, mark = with_code(family)
    Engine(Settings(folder, trust_remote_code=True)).close()
    assert not mark.exists()


@pytest.mark.parametrize(
    ("changes", "options", "words"),
    [
        ({"model_type": "t5"}, {}, "'t5', which neither snugllm nor the installed transformers runs"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "and so not quantised with awq"),
        ({"model_type": "t5", "is_encoder_decoder": True}, {}, "is an encoder with a decoder"),
        ({"model_type": "electra"}, {}, "is an encoder"),
        ({}, {"quantization": "int8"}, "where --quantization cannot apply"),
        ({}, {"max_num_seqs": 2}, "where --max-num-seqs cannot apply"),
        ({}, {"kv_cache_dtype": "fp8"}, "where --kv-cache-dtype cannot apply"),
    ],
)
def test_what_cannot_run_is_refused_from_the_config(tmp_path, changes, options, words):
    edit_json(tmp_path / "config.json", **TINY | {"model_type": "gpt2"} | changes)
    with pytest.raises(Error, match=words):
        Engine(Settings(tmp_path, **options))


def test_a_context_limit_that_is_not_stated_is_the_users_to_set(tmp_path):
    edit_json(tmp_path / "config.json", model_type="bloom", vocab_size=99, hidden_size=64, n_layer=2)
    assert [plan(Settings(tmp_path, max_model_len=n)).max_model_len for n in (None, 5000)] == [2048, 5000]


def test_a_missing_tensor_is_not_made_up(tmp_path):
    tensors = load_file(path := write_model(tmp_path, "gpt2") / "model.safetensors")
    del tensors["transformer.h.1.ln_2.bias"]
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(Error, match="lacks the tensor transformer.h.1.ln_2.bias"):
        Engine(Settings(tmp_path))
