"""Command lines written for vLLM and llama.cpp, as far as the settings that they become."""

import shlex

import pytest
import typer

from snugllm import Error, Settings
from snugllm.cli.arguments.translation import translate
from snugllm.cli.main import app
from snugllm.engine.models.model import open_model
from support import LLAMA_8B, edit_json, refused

GROUP = typer.main.get_command(app)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}


def translated(line):
    return translate(shlex.split(line), GROUP.commands)


@pytest.fixture
def settings_of(monkeypatch):
    """The settings with which a command would open its model."""

    class Reached(BaseException):
        pass

    def reach(settings):
        raise Reached(settings)

    def run(line):
        with pytest.raises(Reached) as reached:
            GROUP(translated(line).words, standalone_mode=False)
        return reached.value.args[0]

    monkeypatch.setattr("snugllm.cli.chat.reading.piped_text", lambda: "")
    monkeypatch.setattr("snugllm.engine.models.model.open_checkpoint", reach)
    monkeypatch.setattr(
        "snugllm.cli.serve.run.run_server", lambda model, given, *_: reach(Settings(model, **given))
    )
    return run


@pytest.mark.parametrize("command", ["chat -p Hi", "serve", "doctor"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--offload --device cuda:0,cuda:1 -tp 2",
            {"offload": True, "device": "cuda:0,cuda:1", "tensor_parallel_size": 2},
        ),
        ("--no-offload --pipeline-parallel-size 2", {"offload": False, "pipeline_parallel_size": 2}),
        (
            "--cpu-offload-gb 1.5 --tensor-parallel-size 2 -pp 2",
            {"cpu_offload_gb": 1.5, "tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        ),
    ],
)
def test_placement_reaches_the_settings(settings_of, command, flags, expected):
    assert settings_of(f"{command} m {flags}") == Settings("m", **expected)


@pytest.mark.parametrize("command", ["serve", "doctor"])
def test_a_config_file_takes_placement_and_defaults(settings_of, tmp_path, command):
    (path := tmp_path / "c.yaml").write_text(
        "device: cuda:0,cuda:1\ntensor-parallel-size: 2\npipeline_parallel_size: 1\noffload: true\n"
        "cpu-offload-gb: 8\ngeneration-config: vllm\ndefault-chat-template-kwargs: {enable_thinking: false}\n"
    )
    assert settings_of(f"{command} m --config {path}") == Settings(
        "m",
        device="cuda:0,cuda:1",
        tensor_parallel_size=2,
        pipeline_parallel_size=1,
        offload=True,
        cpu_offload_gb=8,
        generation_config="vllm",
        default_chat_template_kwargs={"enable_thinking": False},
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kv-cache-dtype fp8_e5m2", {"kv_cache_dtype": "fp8"}),
        ("--device-memory-utilization 0.5", {"gpu_memory_utilization": 0.5}),
        (
            "--override-generation-config.top_k 20 --override-generation-config.top_p=0.9",
            {"override_generation_config": {"top_k": 20, "top_p": 0.9}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_vllms_values_become_ours(settings_of, flags, expected):
    assert settings_of(f"serve m {flags}") == Settings("m", **expected)


@pytest.mark.parametrize(
    "flag",
    [
        "--gdn-prefill-backend triton",
        "--enable-mamba-cache-stochastic-rounding",
        "--mamba-cache-philox-rounds 5",
        "--no-enable-flashinfer-autotune",
        "--kda_decode_backend=native",
        "--mamba-config.backend triton",
        "--some-future-kernel fast",
    ],
)
def test_a_flag_that_only_tunes_vllm_gets_a_notice_on_either_side_of_the_model(flag):
    for line in (f"serve m {flag} --port 1", f"serve {flag} m --port 1"):
        result = translated(line)
        assert result.words == ["serve", "--port=1", "--", "m"]
        assert ["has no effect here" in notice.message for notice in result.notices] == [True]


@pytest.mark.parametrize(
    "flag", ["--backnd cpu", "--kv-cache-dtyp3 fp8", "--auth-backend x", "--enable-return-routed-experts"]
)
def test_a_slip_or_a_flag_that_matters_is_not_taken_for_tuning(flag):
    with refused("bad_setting", f"has no option {flag.split()[0]}"):
        translated(f"serve m {flag}")


def test_all_that_is_refused_is_named_in_one_try():
    bad = ["--enable-lora", "--zzz 1", "--ssl-keyfile k", "--dtype int3", "--chat-template absent.jinja"]
    with pytest.raises(Error) as caught:
        translated(f"serve m --max-num-seqs 2 {' '.join(bad)}")
    assert "5 options" in str(caught.value) and all(each.split()[0] in str(caught.value) for each in bad)
    with refused("bad_setting", "(?s)2 options.*--max-num-seqs.*--dtype"):
        Settings("m", max_num_seqs=0, dtype="int3")


@pytest.mark.parametrize("command", ["chat", "serve", "doctor"])
@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ("-ngl 99", "--offload"),
        ("-ngl 12", "--offload"),
        ("--n-cpu-moe 20", "--cpu-offload-gb"),
        ("-ot .ffn_.*_exps.=CPU", "--cpu-offload-gb"),
        ("--tensor-split 3,1", "--device cuda:0,cuda:1"),
    ],
)
def test_llama_cpps_placement_flags_name_ours(command, flags, ours):
    try:
        [said] = translated(f"{command} m {flags}").notices
    except Error as error:
        said = error
    assert "the plan solves placement" in said.message and ours in said.message + said.fix


@pytest.mark.parametrize("method", ["auto_round", "moe_wna16", "inc"])
def test_the_checkpoints_config_decides_over_another_engines_method(tmp_path, method):
    edit_json(tmp_path / "config.json", **LLAMA_8B)
    asked = Settings(tmp_path, quantization=method)
    with refused("bad_setting", "not quantised"):
        open_model(asked).weights(asked.quantization)
    edit_json(tmp_path / "config.json", quantization_config=GPTQ)
    model = open_model(asked)
    assert model.weights(asked.quantization) == model.stored_weights
    assert f"--quantization {method} has no effect" in model.notices[0].message


@pytest.mark.parametrize(
    "line",
    [
        "--gpu 4090 vllm serve m --max-model-len 9",
        "--gpu 4090 'vllm serve m \\\n --max-model-len 9'",
        "--gpu 4090 uv run .venv/bin/vllm serve m \N{EN DASH}max-model-len 9",
        "--gpu 4090 python3 -m vllm.entrypoints.openai.api_server --model m \N{EM DASH}max_model_len=9",
        "--gpu 4090 HF_TOKEN=secret vllm serve m --max-model-len 9 -ac.backend FLASHINFER",
        "--gpu 4090 docker run --name vllm-openai -p 1:1 vllm/vllm-openai:v1 --model m --max-model-len 9",
        "--gpu 4090 docker run -e HF_TOKEN=secret vllm/vllm-openai vllm serve m --max-model-len 9",
        "--gpu 4090 m --max-model-len 9 --exclude-tools-when-tool-choice-none",
    ],
)
def test_the_doctor_takes_a_vllm_command_however_it_is_started(line):
    result = translated(f"doctor {line}")
    assert result.words == ["doctor", "--gpu=4090", "--max-model-len=9", "--", "m"]
    assert "secret" not in str(result.notices)


@pytest.mark.parametrize("start", ["VLLM_API_KEY=k vllm serve", "docker run -p 1:1 vllm/vllm-openai"])
def test_serve_does_not_drop_a_launchers_settings(start):
    with refused("bad_setting", "before `llm serve`"):
        translated(f"serve {start} m")


@pytest.mark.parametrize("flag", ["-host", "-quantization", "-port"])
def test_a_flag_with_one_hyphen_is_not_a_short_flag_and_its_value(flag):
    with refused("bad_setting", f"Did you mean -{flag}"):
        translated(f"serve m {flag} 1")


def test_llama_cpps_hub_flag_names_the_model():
    assert translated("serve -hf a/b:Q8_0 -qint4").words == ["serve", "--quantization=int4", "--", "a/b:Q8_0"]


def test_a_prompt_in_the_models_place_is_pointed_to_its_flag(tmp_path, monkeypatch):
    with refused("bad_setting", "put -p before it"):
        translated("chat 'Why does vllm serve fail?'")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my tuned model").mkdir()
    assert translated("chat 'my tuned model'").words[-1] == "my tuned model"
