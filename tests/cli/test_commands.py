import io
import json
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import typer

from snugllm import Settings, plan
from snugllm.cli import main
from snugllm.cli.terminal import ReplyWriter
from snugllm.tui.text import printable
from support import LLAMA_8B, REAL_MODEL, edit_json, llm

GREEDY = ("--temperature", "0", "--max-tokens", "12")


def imported(done):
    return set(re.findall(r"\| +(\w+)$", done, re.MULTILINE))


def test_help_planning_and_the_cpu_engine_import_no_torch(tiny):
    timed = {"PYTHONPROFILEIMPORTTIME": "1"}
    for arguments in (["--help"], ["doctor", tiny], ["chat", tiny, "-p", "Hi", *GREEDY]):
        modules = imported(llm(*arguments, environment=timed).stderr)
        assert "typer" in modules and not modules & {"torch", "transformers", "fastapi", "textual"}
    script = f"import snugllm, sys; snugllm.plan(snugllm.Settings({str(tiny)!r})); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"torch", "numpy", "llvmlite"}.intersection(modules)


@pytest.mark.parametrize("name", ["chat", "serve", "doctor"])
def test_help_in_80_columns_spells_out_every_option_and_the_manual_has_each(name, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    with pytest.raises(SystemExit):
        main._dispatch([name, "--help"])
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    options = [
        option for option in typer.main.get_command(main.app).commands[name].params if not option.hidden
    ]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}
    assert flags <= set(re.findall(r"-[\w-]+", shown)) and "<bool>" not in shown
    page = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    assert flags <= set(re.findall(r"-[\w-]+", page))


def test_planning_a_folder_imports_nothing_slow(tiny):
    slow = {"numpy", "huggingface_hub", "httpx", "tokenizers", "jinja2", "asyncio", "ssl", "yaml"}
    slow |= {"llvmlite", "triton", "sqlite3", "markdown_it", "pygments", "charset_normalizer"}
    options = ("--json", "--gpu", "4090", "--gpu-memory-utilization", "0.9", "--max-num-seqs", "4")
    for arguments in ((), options):
        modules = imported(
            llm("doctor", tiny, *arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        )
        assert "typer" in modules and not modules & slow


def test_the_doctors_json_keeps_the_contract(tiny):
    report = json.loads(llm("doctor", tiny, "--json").stdout)
    expected = {
        "device": "kind name total_bytes free_bytes",
        "model": "name architecture parameters max_model_len",
        "plan": "weights_bytes kv_cache_bytes activation_bytes runtime_bytes total_bytes "
        "kv_bytes_per_token kv_cache_tokens sequence_bytes",
        "recommended": "gpu_memory_utilization max_model_len max_num_seqs longest_model_len command",
    }
    assert all(set(keys.split()) <= set(report[section]) for section, keys in expected.items())
    assert (report["schema"], report["fits"], report["findings"]) == (1, True, [])
    assert report["plan"]["total_bytes"] == plan(Settings(tiny)).total_bytes


def test_a_config_alone_can_be_planned_but_not_run(tmp_path):
    edit_json(tmp_path / "config.json", **LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 1000})
    assert llm("doctor", tmp_path).returncode == 0
    done = llm("chat", tmp_path, "-p", "Hi")
    assert done.returncode == 2 and "no safetensors weights" in done.stderr


@pytest.mark.parametrize("command", [["doctor"], ["chat", "-p", "Hi"], ["serve", "--port", "0"]])
def test_a_context_that_cannot_fit_exits_1_with_one_that_does(real_engine, command):
    options = ("--memory-limit", "860MiB", "--kv-cache-dtype", "float32")
    done = llm(*command, REAL_MODEL, *options, "--max-model-len", "8K")
    assert done.returncode == 1 and "Loading" not in done.stderr
    advised = re.search(r"  --max-model-len (\d+)(?:\n| \()", done.stdout + done.stderr)[1]
    # The doctor plans as serve does. A chat has a plan of its own.
    again = [*command, "--max-tokens", "1"] if command[0] == "chat" else ["doctor"]
    assert llm(*again, REAL_MODEL, *options, "--max-model-len", advised).returncode == 0


def test_bad_input_with_json_is_still_json(tmp_path):
    done = llm("doctor", tmp_path / "nothing", "--json")
    assert done.returncode == 2 and json.loads(done.stdout)["findings"][0]["code"] == "model_not_found"


def test_a_port_in_use_is_found_first(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = llm("serve", tiny, "--port", taken.getsockname()[1])
    assert done.returncode == 2 and re.fullmatch(
        r"Error: Port \d+ is already in use.*\n.*--port.*\n", done.stderr
    )


def test_only_the_reply_goes_to_stdout_and_the_model_and_runtime_are_remembered(real_engine, tmp_path):
    home, ask = {"SNUGLLM_HOME": str(tmp_path)}, ("-p", "What is the capital of France?", *GREEDY)
    first = llm("chat", REAL_MODEL, *ask, environment=home)
    assert (first.returncode, first.stdout) == (0, "The capital of France is Paris.\n")
    assert re.search(r"Plan: .*Compiling.*Loading weights.*Measured: .* planned", first.stderr, re.DOTALL)
    second = llm("chat", *ask, environment=home)
    assert second.stdout == first.stdout and "Compiling" not in second.stderr
    measured = re.search(r"runtime (\d+) MiB of", first.stderr)[1]
    replanned = re.search(r"\+ runtime (\d+)", second.stderr)[1]
    assert [*tmp_path.glob("cache/runtime/*.json")]  # since the estimate may be right to the MiB
    assert int(replanned) - int(measured) == pytest.approx(64 + 96 + 18, abs=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_piped_text_comes_before_the_prompt_however_it_was_saved(tiny, encoding):
    piped = llm("chat", tiny, "-p", "Summarise", *GREEDY, stdin="café\r\nnotes\r\n".encode(encoding))
    assert piped.stdout == llm("chat", tiny, "-p", "café\nnotes\n\nSummarise", *GREEDY).stdout != ""


@pytest.mark.parametrize(
    ("stdin", "words"),
    [(b"", "nothing to answer"), (b"\x89PNG\0\0", "binary"), (b"word " * 999, "maximum context length")],
    ids=["empty", "binary", "long"],
)
def test_unusable_input_is_refused_before_loading(tiny, stdin, words):
    done = llm("chat", tiny, stdin=stdin)
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr and "Loading" not in done.stderr


def test_a_base_model_is_refused_for_chat_before_loading(copy):
    (copy / "chat_template.jinja").unlink()
    done = llm("chat", copy, "-p", "Hi")
    assert done.returncode == 2 and "no chat template" in done.stderr and "Loading" not in done.stderr


def test_a_full_context_drops_old_turns_aloud_and_a_huge_message_loses_nothing(tiny):
    lines = [b"red"] * 12 + [b"word " * 999, b"/nonsense", b"/help", b"/CLEAR", b"blue", b"/exit", b"green"]
    done = llm("chat", tiny, "--plain", "--max-model-len", "256", *GREEDY, stdin=b"\r\n".join(lines))
    assert done.returncode == 0
    assert re.search(
        "no longer sees.*maximum context.*no command /nonsense.*/exit.*new conv", done.stderr, re.DOTALL
    )
    assert done.stdout.endswith(llm("chat", tiny, "-p", "blue", *GREEDY).stdout)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_reply_wraps_between_words_on_a_terminal(size, monkeypatch):
    paragraphs, screen = (
        ["A keeper climbed the stairs each evening to trim the wick.", "  if x:", "ok"],
        io.StringIO(),
    )
    monkeypatch.setenv("COLUMNS", "20")
    screen.isatty = lambda: True
    writer, text = ReplyWriter(screen), "\n".join(paragraphs)
    for start in range(0, len(text), size):
        writer.write(text[start : start + size])
    writer.close()
    assert screen.getvalue() == "".join(textwrap.fill(paragraph, 20) + "\n" for paragraph in paragraphs)


def test_foreign_text_is_never_markup_or_an_escape_sequence(tmp_path):
    assert printable("a\x1b[2J\x9b\x07\r\n\tb") == "a␛[2J\ufffd␇\n\tb"
    done = llm("doctor", tmp_path / "[bold]\x1b[31m[/]", environment={"FORCE_COLOR": "1"})
    assert "[bold]␛[31m[/]" in done.stderr


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [
        ('"$@" >&-', 2, "output is closed"),
        ('"$@" >/dev/full', 2, "No space left"),
        ('"$@" | true; exit "${PIPESTATUS[0]}"', 0, "Measured"),
        (': | "$@"', 0, "piped input was empty"),
        ('"$@" --system "$(printf \'caf\\351\')"', 0, "Windows-1252"),
        ('SNUGLLM_CPU_ISA=abacus "$@"', 2, "SNUGLLM_CPU_ISA is 'abacus'"),
    ],
)
def test_awkward_surroundings_get_a_sentence(tiny, script, code, words):
    done = llm("chat", tiny, "-p", "Hi", *GREEDY, prefix=("bash", "-c", script, "bash"))
    assert done.returncode == code and words in done.stderr and "Exception" not in done.stderr


def test_a_piped_conversation_may_be_utf_16(tiny):
    utf_8, utf_16 = (
        llm("chat", tiny, "--plain", *GREEDY, stdin="hi\nyo\n".encode(e)) for e in ("utf-8", "utf-16")
    )
    assert (utf_16.returncode, utf_16.stdout) == (0, utf_8.stdout)


def test_a_model_swallowed_by_served_model_name_is_noticed(tiny):
    done = llm("serve", "--served-model-name", "a", tiny, "--port", "0")
    assert done.returncode == 2 and "Put MODEL before" in done.stderr


def test_the_doctor_finds_weights_that_have_no_usable_tokenizer(copy):
    (copy / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    assert "Git LFS pointer" in llm("doctor", copy).stdout
    (copy / "tokenizer.json").unlink()
    done = llm("doctor", copy)
    assert done.returncode == 1 and "has no tokenizer" in done.stdout
