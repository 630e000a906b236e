"""Commands, flags, vLLM's spellings, config files and exit codes."""

import json
import re
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from release.parrot import ANSWER, POISON, TEMPLATE, THOUGHT
from release.surface import GIB, HUB_ID, LLM, chat, codes, doctor, llm

SHARED = """
    --gpu-memory-utilization --memory-limit --max-model-len --max-num-seqs --max-num-batched-tokens --dtype
    --kv-cache-dtype --quantization --device --backend --threads --enforce-eager --no-enable-prefix-caching
    --speculation --no-speculation --tokenizer-mode --config-format --load-format --trust-remote-code
    --revision --hf-overrides --chat-template --tool-call-parser --reasoning-parser --seed --help -h
"""
FLAGS = {
    "": "chat serve doctor --version --install-completion --show-completion --help -h",
    "chat": f"{SHARED} --prompt -p --plain --system --temperature --max-tokens --continue --no-save",
    "serve": f"""{SHARED} --host --port --served-model-name --config --api-key --allowed-hosts
        --allowed-origins --max-queue --keep-alive --shutdown-timeout""",
    "doctor": f"{SHARED} --json --gpu --gpu-memory --verify --log --engine --tensor-parallel-size",
}
# vLLM's flags that did not stop a start. A later version may honour any of them.
TOLERATED = """
    --enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --max-num-partial-prefills 1
    --max-long-partial-prefills 1 --long-prefill-token-threshold 0 --disable-chunked-mm-input
    --disable-log-requests --enable-log-requests --enable-log-outputs --max-log-len 100
    --disable-uvicorn-access-log --disable-access-log-for-endpoints /health --uvicorn-log-level info
    --log-error-stack --disable-log-stats --enable-server-load-tracking --enable-mfu-metrics
    --kv-cache-metrics --enable-prompt-tokens-details --swap-space 4 --preemption-mode recompute
    --block-size 16 --use-v2-block-manager --prefix-caching-hash-algo sha256
    --disable-hybrid-kv-cache-manager --calculate-kv-scales --mamba-cache-mode align
    --mamba-ssm-cache-dtype auto --distributed-executor-backend mp --disable-custom-all-reduce
    --disable-frontend-multiprocessing --enable-expert-parallel --worker-use-ray --engine-use-ray
    --api-server-count 1 --tokenizer-pool-size 0 --async-scheduling --num-scheduler-steps 1
    --scheduler-delay-factor 0 --disable-async-output-proc --multi-step-stream-outputs --stream-interval 1
    --performance-mode balanced --compilation-config {} --optimization-level 2 --max-seq-len-to-capture 8192
    --max-context-len-to-capture 8192 --cuda-graph-sizes 1 2 --cudagraph-capture-sizes 1 2
    --attention-backend FLASH_ATTN --max-cudagraph-capture-size 8 --attention-config {}
    --disable-cascade-attn --moe-backend auto --model-impl auto --guided-decoding-backend auto
    --structured-outputs-config {} --guided-decoding-disable-fallback
    --guided-decoding-disable-any-whitespace --speculative-config '{"method": "ngram"}'
    --speculative-model [ngram] --num-speculative-tokens 3 --ngram-prompt-lookup-max 4
    --ngram-prompt-lookup-min 2 --limit-mm-per-prompt '{"image": 0}' --mm-processor-kwargs {}
    --mm-processor-cache-gb 0 --mm-processor-cache-type lru --mm-encoder-tp-mode data
    --disable-mm-preprocessor-cache --skip-mm-profiling --language-model-only --allowed-local-media-path .
    --allowed-media-domains a.example b.example --media-io-kwargs {} --use-tqdm-on-load
    --max-parallel-loading-workers 1 --safetensors-load-strategy lazy --model-loader-extra-config {}
    --ignore-patterns original/* *.bin --chat-template-content-format auto --allow-credentials
    --allowed-methods '["*"]' --allowed-headers '["*"]' --disable-fastapi-docs --enable-offline-docs
    --max-logprobs 20 --max-loras 1 --max-lora-rank 16 --max-cpu-loras 1 --lora-dtype auto
    --fully-sharded-loras --tensor-parallel-size 1 --pipeline-parallel-size 1
    --decode-context-parallel-size 1 --prefill-context-parallel-size 1 --nnodes 1 --node-rank 0
    --data-parallel-size 1 --data-parallel-size-local 1 --ssl-cert-reqs 0 --root-path / --cpu-offload-gb 0
    --kv-offloading-size 0 --task generate --runner generate --convert none --generation-config auto
    --override-generation-config {} --default-chat-template-kwargs {} --scheduling-policy fcfs
    --response-role assistant --logprobs-mode raw_logprobs --no-headless --no-enable-lora
    --no-enable-ssl-refresh --no-enable-prompt-embeds --no-skip-tokenizer-init --no-disable-sliding-window
    --no-enable-sleep-mode --no-return-tokens-as-token-ids --no-enable-force-include-usage
    --no-enable-request-id-headers --no-trust-request-chat-template
"""
RESPELLED = """
    -tp 1 -pp 1 -dp 1 -dcp 1 -ep -asc 1 -cc {} -sc '{"method": "ngram"}' -O3 -cc.level 3 --swap_space=4
    --task auto --runner auto --convert auto --cpu-offload-gb 0.0 --enable-lora false
    --no-enable-chunked-prefill --load-format fastsafetensors --tokenizer-mode slow --tokenizer MODEL
    --download-dir . --hf-token unused
"""
# `serve` refused these, and the doctor planned without them.
PLANNED_WITHOUT = """
    --headless --enable-lora --lora-modules a=x b=y --ssl-keyfile k --ssl-certfile c --ssl-ca-certs c
    --ssl-ciphers x --enable-ssl-refresh --uds s --root-path /llm --middleware a.b --tool-parser-plugin p
    --reasoning-parser-plugin p --logits-processors a.b --tool-server demo --worker-extension-cls a.b
    --otlp-traces-endpoint x --cpu-offload-gb 4 --kv-transfer-config {} --kv-cache-memory-bytes 1000000000
    --kv-cache-memory 1000000000 --num-gpu-blocks-override 9 --pooler-config {} --tokenizer other
    --hf-config-path other --pipeline-parallel-size 2 --data-parallel-size 2 --generation-config vllm
"""
ON_A_GPU = ("--gpu", "4090")


def words_of(line, model):
    return [model if word == "MODEL" else word for word in shlex.split(line)]


@pytest.mark.parametrize("command", FLAGS)
def test_help_lists_every_flag(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    done = llm(*command.split(), "-h")
    assert done.code == 0 and not set(FLAGS[command].split()) - set(re.findall(r"[\w-]+", done.out))


def test_the_default_address_and_the_exit_code_of_an_interrupt(monkeypatch):
    addresses = []

    def interrupt(_, address):
        addresses.append(address)
        raise KeyboardInterrupt

    monkeypatch.setattr(socket.socket, "bind", interrupt)
    assert (llm("serve").code, addresses) == (130, [("127.0.0.1", 8000)])


@pytest.mark.parametrize("program", ["llm", "snugllm"])
def test_both_entry_points_give_the_version(program):
    done = llm("--version", program=program)
    assert (done.code, done.out) == (0, f"snugllm {version('snugllm')}\n") and LLM.with_name(program).exists()


def test_the_package_runs_as_a_module():
    assert subprocess.check_output([sys.executable, "-Pm", "snugllm", "--version"]).startswith(b"snugllm ")


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion_is_shown_for_a_named_shell(shell):
    done = llm("--show-completion", shell)
    assert done.code == 0 and f"complete_{shell}" in done.out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("MODEL --max-model-len 8k --max-num-seqs 3", {"max_model_len": 8000, "max_num_seqs": 3}),
        ("--model MODEL --max_model_len=8K", {"max_model_len": 8192}),
        ("vllm serve MODEL --port 1 --served-model-name a b --max-model-l 999", {"max_model_len": 999}),
        ("MODEL --max-num-batched-tokens 1K", {"max_num_batched_tokens": 1024}),
        ("MODEL --dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("MODEL --quantization int8 --backend reference", {"quantization": "int8", "backend": "reference"}),
        ("MODEL -q int4 --max-model-len -1", {"quantization": "int4", "max_model_len": 131_072}),
        ("""MODEL --hf-overrides '{"max_position_embeddings": 512}'""", {"max_model_len": 512}),
        ("MODEL --hf-overrides.max_position_embeddings 256", {"max_model_len": 256}),
    ],
)
def test_a_flag_reaches_the_plan(llama, line, expected):
    assert expected.items() <= doctor(*words_of(line, llama), *ON_A_GPU, code=0)["plan"].items()


@pytest.mark.parametrize(
    ("line", "budget"), [("--memory-limit 20GiB", 20), ("--gpu-memory-utilization .5", 24)]
)
def test_a_budget_is_filled_and_not_passed(llama, line, budget):
    plan = doctor(llama, "--gpu-memory", "48GiB", *line.split(), code=0)["plan"]
    assert budget - 0.5 < plan["total_bytes"] / GIB <= budget


def test_the_other_shared_flags_come_back_in_the_recommended_command(parrot):
    lines = [
        *("--device cpu", "--threads 1", "--enforce-eager", "--no-enable-prefix-caching", "--no-speculation"),
        *("--tokenizer-mode hf", "--config-format hf", "--load-format hf", "--seed 7"),
        *("--chat-template '{{ messages }}'", "--tool-call-parser hermes", "--reasoning-parser qwen3"),
    ]
    command = doctor(parrot, *shlex.split(" ".join(lines)), code=0)["recommended"]["command"]
    assert command.startswith("llm serve ") and [line for line in lines if line not in command] == []


def test_rope_flags_become_overrides(llama):
    scaling = {"rope_type": "linear", "factor": 2}
    line = ("--rope-theta", 5000, "--rope-scaling", json.dumps(scaling))
    words = shlex.split(doctor(llama, *ON_A_GPU, *line, code=0)["recommended"]["command"])
    overrides = json.loads(words[words.index("--hf-overrides") + 1])
    assert overrides == {"rope_theta": 5000, "rope_scaling": scaling}


def test_every_switch_takes_both_forms(parrot):
    names = ("enforce-eager", "trust-remote-code", "enable-prefix-caching", "speculation")
    for form in ("--{}", "--no-{}", "--{}=false"):
        doctor(parrot, *map(form.format, names), code=0)


@pytest.mark.parametrize("line", [TOLERATED, RESPELLED], ids=["in full", "respelled"])
def test_vllms_flags_do_not_stop_a_start(parrot, line):
    """The line has been accepted by the time that `serve` finds its port taken."""
    assert doctor(parrot, *words_of(line, parrot), code=0)["fits"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = llm("serve", parrot, *words_of(line, parrot), "--port", port)
    assert done.code == 2 and f"{port} is already in use" in done.err


def test_vllms_other_revisions_may_repeat_the_models():
    line = "--revision main --tokenizer-revision main --code-revision main"
    assert doctor(HUB_ID, *line.split(), code=0)["model"]["name"] == HUB_ID


@pytest.mark.parametrize("name", ["fastsafetensors", "runai_streamer", "instanttensor", "safetensors"])
def test_vllms_loaders_read_the_same_files(parrot, name):
    doctor(parrot, "--load-format", name, code=0)


def test_the_doctor_reports_on_a_line_that_serve_refused(llama):
    assert doctor(llama, *ON_A_GPU, *PLANNED_WITHOUT.split())["schema"] == 1


def test_a_flag_with_no_effect_gets_a_notice(parrot):
    assert "--worker-use-ray" in llm("doctor", parrot, "--worker-use-ray", "--json").err
    assert "unused_option" in codes(doctor(parrot, "--enforce-eager"))


def test_a_config_file_sets_what_the_command_line_does_not(llama, tmp_path):
    (tmp_path / "serve.yaml").write_text(
        f"model: {llama}\nserved-model-name: [a, b]\nmax_model_len: 8K\nmax-num-seqs: 2\nswap-space: 4\n"
        "dtype:\nenable-prefix-caching: false\nhf-overrides:\n  max_position_embeddings: 9000\n"
    )
    report = doctor("--config", "serve.yaml", "--max-num-seqs", 3, *ON_A_GPU, code=0)
    assert (report["plan"]["max_model_len"], report["plan"]["max_num_seqs"]) == (8192, 3)
    assert report["model"]["max_model_len"] == 9000
    assert "--no-enable-prefix-caching" in report["recommended"]["command"]


def test_one_answer_goes_to_stdout_and_nothing_is_kept(parrot, data):
    line = "-p Hi --system Be --temperature 0 --max-tokens 4 --no-save --tool-call-parser hermes"
    done = chat(parrot, *line.split())
    assert done.out.strip() == ANSWER and THOUGHT in done.err and not [*data.glob("*")]


@pytest.mark.parametrize(
    ("flag", "names"),
    [
        ("--tool-call-parser", "auto hermes qwen3_xml qwen3_coder llama3_json llama4_json mistral gemma4"),
        ("--reasoning-parser", "auto none deepseek_r1 deepseek_v3 qwen3 glm45 gemma4 mistral seed_oss"),
    ],
)
def test_every_parser_is_offered(parrot, flag, names):
    done = llm("chat", parrot, "--prompt", "Hi", flag, "?")
    assert done.code == 2 and not set(names.split()) - set(re.findall(r"\w+", done.err))


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("doctor MODEL", 0),
        ("doctor MODEL --memory-limit 2MiB", 1),
        ("chat MODEL -p Hi --memory-limit 2MiB", 1),
        ("serve MODEL --port 0 --memory-limit 2MiB", 1),
        (f"chat MODEL -p Hi --backend reference --chat-template '{TEMPLATE}{POISON}'", 1),
        ("nonsense", 2),
        ("serve MODEL --nonsense", 2),
        ("doctor MODEL --dtype nonsense", 2),
        ("doctor ./nowhere", 2),
        ("chat MODEL", 2),
        ("chat MODEL --continue -p Hi", 2),
    ],
    ids=lambda value: str(value)[:40],
)
def test_exit_codes(parrot, line, code):
    assert llm(*words_of(line, parrot)).code == code


@pytest.mark.parametrize("variable", ["SNUGLLM_API_KEY", "VLLM_API_KEY"])
def test_a_key_is_read_from_the_environment(monkeypatch, variable):
    monkeypatch.setenv(variable, "sesame")
    assert variable in llm("serve", "./nowhere", "--port", 0).err
