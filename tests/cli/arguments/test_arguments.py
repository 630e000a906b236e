import json
import shlex

import pytest
import typer
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm import Error, Settings
from snugllm.cli.arguments.translation import translate
from snugllm.cli.arguments.vllm_flags import LLAMA_CPP_ONLY, SHORT, VLLM_ONLY
from snugllm.cli.main import app
from snugllm.engine.settings import as_typed

COMMANDS = typer.main.get_command(app).commands
YARN = {"rope_type": "yarn", "factor": 4.0}


def translated(line):
    return translate(shlex.split(line) if isinstance(line, str) else line, COMMANDS)


def parsed(line):
    """What Typer makes of the translation, less the defaults."""
    name, *words = translated(line).words
    given, defaults = (COMMANDS[name].make_context(name, rest).params for rest in (words, []))
    plain = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    return {key: plain[key] for key in given if given[key] != defaults[key]}


def refusal(line):
    with pytest.raises(Error) as caught:
        translated(line)
    assert caught.value.fix
    return str(caught.value)


@pytest.fixture
def config(tmp_path):
    def write(content):
        (path := tmp_path / "my options.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return f"--config {shlex.quote(str(path))}"

    return write


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("serve m --max_model_len=-1 --Port 1", {"max_model_len": "-1", "port": 1}),
        ("serve --model m --max-model-len -1 -q int8", {"max_model_len": "-1", "quantization": "int8"}),
        ("chat m -tp 2 -pp=3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("doctor m --cpu_offload_gb 0 --no-offload", {"cpu_offload_gb": 0, "offload": False}),
        ("serve --device cuda:0 cuda:1 m --offload", {"device": "cuda:0,cuda:1", "offload": True}),
        (
            "serve --model=m --served_model_name a_b c --port 1",
            {"served_model_name": ["a_b", "c"], "port": 1},
        ),
        ("serve m --api-key a b --api-key=-c", {"api_key": ["a", "b", "-c"]}),
        ("serve --api-key a -- m", {"api_key": ["a"]}),
        ("""serve m --allowed-origins '["http://a", "*"]'""", {"allowed_origins": ["http://a", "*"]}),
        ("serve m --allowed-hosts [::1] b", {"allowed_hosts": ["[::1]", "b"]}),
        (
            "serve m --gpu-memory-util 0.5 --tensor-parallel 2",
            {"gpu_memory_utilization": 0.5, "tensor_parallel_size": 2},
        ),
        ("serve m --enforce-eager --no-enforce-eager --enable-prefix-caching", {}),
        ("serve m --enforce-eager=True --trust-remote-code False", {"enforce_eager": True}),
        ("chat m --no-speculation", {"speculation": False}),
        ("serve m --no-speculation --speculation", {"speculation": True}),
        ("serve m ' ' --port 1 \\\\", {"port": 1}),
        ("chat m --max_tokens 3 -p --max_it=out", {"max_tokens": 3, "prompt": "--max_it=out"}),
        ("chat --model m -pHi --system '- be brief'", {"prompt": "Hi", "system": "- be brief"}),
        ("doctor vllm serve m --host h --api-key a b --swap_space 4 --dtype half", {"dtype": "half"}),
    ],
)
def test_vllms_spellings(line, expected):
    assert parsed(line) == {"model": "m", **expected}


def test_every_setting_can_be_typed_back(monkeypatch):
    asked = Settings(
        "-m",
        memory_limit="3g",
        enforce_eager=True,
        enable_prefix_caching=False,
        speculation=False,
        hf_overrides={"a": None},
        seed=0,
        device="cuda:1,0",
        pipeline_parallel_size=2,
        offload=False,
        cpu_offload_gb=0,
    )
    words = [word for name in list(vars(asked))[1:] for word in as_typed(asked, name)]
    made = []
    monkeypatch.setattr(
        "snugllm.cli.serve.run.run_server", lambda model, given, *_: made.append(Settings(model, **given))
    )
    typer.main.get_command(app)(translated(["serve", *words, "--", "-m"]).words, standalone_mode=False)
    assert made == [asked]


@pytest.mark.parametrize(
    "flags",
    [
        f"--rope-scaling '{json.dumps(YARN)}' --rope-theta 5",
        "--hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4.0 --rope_theta=5",
        f"--rope-theta 5 --hf-overrides '{json.dumps({'rope_scaling': YARN})}'",
    ],
)
def test_overrides_may_come_in_parts(flags):
    assert json.loads(parsed(f"serve m {flags}")["hf_overrides"]) == {"rope_scaling": YARN, "rope_theta": 5}


def test_each_flag_without_effect_gets_one_line():
    flags = [
        "--enable-auto-tool-choice",
        "--no-enable-chunked-prefill",
        "--disable_log_stats",
        "--swap-space 16",
        "--cuda-graph-sizes 1 2 4",
        "-O3",
        "-cc.cudagraph_mode=FULL",
        "-dp 1",
        "--kv-offloading-size 0.0",
        "--cpu-offload-params experts mlp",
        "--distributed-executor-backend ray",
        "--no-enable-lora",
        "--tokenizer m",
        "--load-format fastsafetensors",
    ]
    result = translated(f"serve m {' '.join(flags)}")
    assert result.words == ["serve", "--", "m"] and len(result.notices) == len(flags)
    assert all("no effect here" in notice.message and not notice.fix for notice in result.notices)
    assert translated("serve --download-dir /d --hf-token t").variables == {
        "HF_HUB_CACHE": "/d",
        "HF_TOKEN": "t",
    }


@pytest.mark.parametrize(
    ("flags", "task"),
    [
        ("--task generate", "generate"),
        ("--runner pooling", "pooling"),
        ("--convert embed --runner pooling", "embed"),
        ("--task score --convert embed", "score"),
        ("--runner pooling --convert none --task auto", "pooling"),
    ],
)
def test_the_most_exact_of_vllms_flags_sets_the_task(flags, task):
    result = translated(f"serve m {flags}")
    assert (result.words, result.notices) == (["serve", f"--task={task}", "--", "m"], [])


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--enable-lora", "LoRA"),
        ("--lora-modules a=b c=d", "LoRA"),
        ("--nnodes 2", "one machine"),
        ("--ssl-keyfile k", "TLS"),
        ("--tokenizer other", "come with the weights"),
        ("-ngl 20", "the plan solves placement"),
        ("--tensor-split 3,1", "the plan solves placement"),
        ("-ot blk.3.attn=CPU", "the plan solves placement"),
    ],
)
def test_what_would_change_behaviour_is_refused_and_the_doctor_says_so(flags, reason):
    assert reason in refusal(f"serve m {flags}")
    (notice,) = translated(f"doctor m {flags}").notices
    assert notice.severity == "warning" and reason in notice.message


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve m --max-model-length 5", "Did you mean --max-model-len?"),
        ("serve m -dtype half", "Did you mean --dtype?"),
        ("serve m --api-kye=secret", "option --api-kye. Did you mean --api-key?"),
        ("serve m --zzz", "llm serve --help"),
        ("chat m --port 1", "option of `llm serve`"),
        ("serve m --port --host h", "--port needs a value"),
        ("serve m --model n", "Give one MODEL"),
        ("serve --api-key k gpt2", "Put MODEL before"),
        ("serve m --enforce-eager=maybe", "true or false"),
        ("serve m --port.x 1", "no part called"),
        ("serve m --rope-scaling {factor:4}", "not JSON"),
        ("serve m --rope-theta 5 --hf-overrides 7", "no object"),
        ("serve --config a --config b", "twice"),
        ("serve --config /", "Cannot read /: Is a directory"),
    ],
)
def test_a_wrong_line_is_explained(line, words):
    assert words in refusal(line)


SAVED = """\
# as vLLM's documentation has it
model: org/saved
host: "127.0.0.2"
port: 6379
served-model-name: [no, 1.50]
allowed_origins: '["*"]'
revision: 0123456
gpu-memory-utilization: 0.5
enforce_eager: yes
trust-remote-code: false
quantization:
swap-space: 4
hf-overrides:
  rope_scaling: {rope_type: yarn, factor: 4e0}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_file_however_it_was_saved(config, encoding, newline):
    assert parsed(f"serve {config(SAVED.replace(chr(10), newline).encode(encoding))}") == {
        "model": "org/saved",
        "host": "127.0.0.2",
        "port": 6379,
        "served_model_name": ["no", "1.50"],
        "allowed_origins": ["*"],
        "revision": "0123456",
        "gpu_memory_utilization": 0.5,
        "enforce_eager": True,
        "hf_overrides": json.dumps({"rope_scaling": YARN}),
    }


def test_the_command_line_wins_wherever_the_file_is_named(config):
    given = parsed(
        f"serve m --port 1 --no-enforce-eager {config(SAVED)} --served-model-name c --memory-limit 1g"
    )
    assert (given["model"], given["port"], given["served_model_name"]) == ("m", 1, ["c"])
    assert given["host"] == "127.0.0.2" and not {"enforce_eager", "gpu_memory_utilization"} & given.keys()
    assert parsed(f"doctor {config(SAVED)}")["model"] == "org/saved"
    assert parsed(f"serve {config('')}") == {}
    placed = config("device: [cuda:0, cuda:1]\ncpu-offload-gb: 4")
    assert parsed(f"serve {placed} --no-offload") == {"device": "cuda:0,cuda:1", "offload": False}
    assert parsed(f"serve {config('<<: {port: 1, host: &h a}' + chr(10) + 'model: *h')}") == {
        "port": 1,
        "host": "a",
        "model": "a",
    }


LAUGHS = "k0: &k0 [a, a]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            "port: 1\nmax-model-length: 5",
            "line 2: `llm serve` has no option --max-model-length. Did you mean",
        ),
        ("\n\nenable-lora: true", "line 3: --enable-lora cannot be honoured"),
        ("port: 1\n\thost: a", "line 2"),
        ("port: [1, 2]", "line 1: --port takes one value"),
        ("enforce-eager: perhaps", "line 1: --enforce-eager is a switch"),
        ("hf-overrides: {a: 2020-01-01}", "line 1: hf-overrides holds a value that JSON cannot"),
        ("hf-overrides: {a: !!python/name:os.getcwd }", "line 1: could not determine a constructor"),
        ("config: other.yaml", "cannot be used in a file"),
        ("--port 8000", "not a mapping"),
        (b"port: 1\n# caf\xe9", "line 2: this is not UTF-8"),
        ("a: \0", "not text"),
        (LAUGHS, "10,000 values"),
        ("a: &a [*a]", "16 levels"),
        ("a: " + "[" * 2000, "16 levels"),
        ("#" * 300_000, "over 256 KiB"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_wrong_config_file_names_its_line(config, content, words):
    assert words in refusal(f"serve {config(content)}")


def test_no_flag_of_vllms_hides_one_of_ours():
    ours = {flag for option in COMMANDS["serve"].params for flag in option.opts}
    foreign = VLLM_ONLY.keys() | LLAMA_CPP_ONLY.keys()
    assert not ours & foreign and set(SHORT.values()) <= ours | foreign


WORDS = st.sampled_from(
    ["--port", "--api-key", "--hf-overrides", "--enforce-eager", "-O", "--", "-", "m", "{}", "[", "true"]
)


@given(
    st.sampled_from(list(COMMANDS)),
    st.lists(st.lists(WORDS | st.text("-=._ 1", max_size=2), min_size=1, max_size=3).map("".join)),
)
@settings(max_examples=60)
def test_any_line_is_translated_or_explained(command, words):
    try:
        first = translated([command, *words]).words
    except Error as error:
        assert error.fix
    else:
        assert translated(first).words == first


@given(st.dictionaries(st.sampled_from(["host", "revision", "chat_template", "dtype"]), st.text(min_size=1)))
@settings(max_examples=30)
def test_text_in_a_config_file_arrives_unchanged(tmp_path_factory, saved):
    (path := tmp_path_factory.getbasetemp() / "saved.yaml").write_text(yaml.safe_dump(saved))
    assert parsed(["serve", "--config", str(path)]) == saved
