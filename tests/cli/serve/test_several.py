import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import openai
import pytest
from gguf_files import tiny_llama, write_gguf
from pooled import write_encoder
from scripted import chatting, synchronous
from served import TEMPLATES, user, write_scripted_model
from typer.main import get_command

from snugllm import Sampling, Settings
from snugllm.cli.arguments.translation import translate
from snugllm.cli.lineup import lineup
from snugllm.cli.main import app
from snugllm.engine import server_notes
from snugllm.engine.planning.lineup import Listed, Member
from snugllm.engine.service.model_loader import ModelLoader, entries_of
from snugllm.engine.service.multiplexer import Multiplexer
from snugllm.engine.service.remote import RemoteService, find_remote
from snugllm.engine.service.startup import Listener
from snugllm.engine.text.chat.request import Chat
from snugllm.tui.model_manager import ModelChoice
from support import LLM, llm, refused, serving

GUIDE = (Path(__file__).parents[3] / "docs/guides/several-models.md").read_text()


def translated(line):
    return translate(shlex.split(line), get_command(app).commands)


def block(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_several_models_stand_side_by_side():
    assert translated("serve a b c --served-model-name x y z").words[-4:] == ["--", "a", "b", "c"]
    assert translated("doctor --max-model-len 9 a b").words[-3:] == ["--", "a", "b"]
    assert "--" not in translated("serve --on-demand --allowed-hosts a b").words
    for line in ("serve a --chat-template my file", "chat a b"):
        with refused("bad_setting", "belongs to no option"):
            translated(line)
    assert [each.names for each in lineup("ab", (), "xy")] == [("x",), ("y",)]
    with refused("bad_setting", "1 name for 2 models"):
        lineup("ab", (), "x")


@pytest.mark.parametrize(
    ("flags", "silent"),
    [
        *(("--disable-log-requests", True), ("--no-enable-log-requests", True)),
        *(("--disable-uvicorn-access-log", True), ("--uvicorn-log-level warning", True)),
        *(("--enable-log-requests", False), ("--uvicorn-log-level info", False)),
    ],
)
def test_vllms_flags_turn_the_log_off(flags, silent):
    assert ("--disable-log-requests" in translated(f"serve m {flags}").words) == silent


def test_the_guides_config_file_gives_each_model_its_options(tmp_path):
    (path := tmp_path / "models.yaml").write_text(block("yaml"))
    found = translated(f"serve titles --config {path}")
    assert {"--on-demand", "--idle-unload=600", "--max-model-len=4K"} < set(found.words)
    titles, chat, encoder = lineup(["titles"], found.config.listed, on_demand=True)
    assert [each.at_start for each in (titles, chat, encoder)] == [True, False, False]
    assert (chat.names, encoder.model) == (("chat", "default"), "sentence-transformers/all-MiniLM-L6-v2")
    sampling = {"temperature": 0.2, "top_p": 0.9}
    assert chat.options == {
        "quantization": "int8",
        "max_model_len": 8192,
        "override_generation_config": sampling,
    }


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ("models: a", "line 1: models is not a list"),
        ("models:\n- [a]", "line 2: this is not a model"),
        ("models:\n- name: a", "line 2: this entry has no `model`"),
        ("models:\n- model: a\n  port: 1", "line 3: port cannot be set for one model"),
        ("models:\n- model: a\n  threads: many", "line 3: --threads is 'many'"),
        ("models:\n- model: a\n  max-modle-len: 9", "line 3: .*Did you mean --max-model-len"),
        ("models:\n- model: a\n  sampling: hot", "line 3: .*not JSON"),
    ],
)
def test_a_wrong_entry_is_refused_by_its_line(tmp_path, text, fact):
    (path := tmp_path / "models.yaml").write_text(text)
    with refused("bad_setting", fact):
        translated(f"serve --config {path}")


def test_the_doctors_command_for_several_models_fits(tiny, copy):
    done = llm("doctor", tiny, copy, "--memory-limit", "450MiB", "--max-model-len", "512", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["fits"], len(report["models"])) == (1, False, 2)
    again = json.loads(llm("doctor", *shlex.split(report["recommended"]["command"])[2:], "--json").stdout)
    assert again["fits"] and again["plan"]["total_bytes"] <= again["plan"]["budget_bytes"]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    return [
        write_scripted_model(tiny, tmp_path_factory.mktemp(name) / name, TEMPLATES["json"]) for name in "ab"
    ]


@pytest.fixture(scope="class")
def running(folders):
    with serving(*folders, "--served-model-name", "one", "two", "--max-model-len", "256") as (server, url):
        yield server, url


class TestARunningServer:
    def test_llm_chat_gets_the_reply_that_it_would_alone(self, running, folders):
        ask = ("-p", "Hi", "--temperature", "0", "--max-tokens", "12", "--no-save")
        through, alone = llm("chat", "two", *ask), llm("chat", folders[1], *ask, "--max-model-len", "128")
        assert f"Using the server at {running[1].removesuffix('/v1')}" in through.stderr
        assert "Plan:" not in through.stderr and through.stdout == alone.stdout != ""
        assert "not started with the same --max-model-len" in alone.stderr and "Plan:" in alone.stderr
        assert "POST /v1/completions 200 model=two" in running[0].stderr.readline()

    @synchronous
    async def test_the_screen_says_that_it_uses_the_server(self, running, folders):
        async with chatting(folders[0], saves=False) as person:
            await person.sees("Using the server")
            person.app.conversation.record.sampling = Sampling(max_tokens=5, ignore_eos=True)
            await person.say("Hi")
            assert person.app.conversation.record.branch()[-1].details["reply_tokens"] == 5
            assert isinstance(person.app.models.service, RemoteService)

    @synchronous
    async def test_the_picker_offers_the_servers_model_where_a_copy_would_not_fit(
        self, running, folders, monkeypatch, tmp_path
    ):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("snugllm.tui.model_manager.SCREEN_BYTES", 1 << 50)
        async with chatting(folders[0], saves=False) as person:
            await person.sees("Using the server")
            person.app.action_pick_model()
            await person.sees("has it loaded", "256 tokens        server")
            assert "KV cache 96 KiB" not in person.screen  # of a copy that would not be made
            for options, fits in (({}, True), ({"max_model_len": 128}, False)):
                choice = ModelChoice(str(folders[1]), options)
                assert person.app.models.preview(choice, None, longest=True).fits == fits

    def test_it_is_known_only_while_it_runs(self, running, folders):
        assert server_notes.loaded_models() == set(map(str, folders))
        remote = find_remote(Settings(folders[0]), print)
        running[0].kill()
        running[0].wait()
        assert server_notes.loaded_models() == set() and find_remote(Settings(folders[0]), print) is None
        with refused("not_ready", "stopped answering"):
            next(remote.stream(remote.chat_request(Chat(user("Hi")), Sampling())))


def test_a_second_model_on_a_gpu_measures_the_context_but_not_the_first(machine, folders):
    gpu, told = machine(), []
    options = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 1, "backend": "reference"}
    members = [Member.open(Listed(str(folder)), options) for folder in folders]
    loader = ModelLoader(options, Listener(on_notice=told.append))
    entries, multiplexer = entries_of(members, joint := loader.plan(members)), Multiplexer(loader)
    try:
        for entry in entries:
            multiplexer.claim(entry).granted.result(120)
        uses = [entry.service.memory["cuda:0"] for entry in entries]
        assert uses[1].runtime_bytes == uses[0].runtime_bytes == gpu.context_bytes
        assert (
            gpu.cuda.used_bytes(0)
            <= multiplexer.footprint.bytes_on("cuda:0")
            == joint.total.bytes_on("cuda:0")
        )
        assert "planned_again" not in {notice.code for notice in told}
    finally:
        multiplexer.close()
    assert gpu.cuda.used_bytes(0) <= loader.process.bytes_on("cuda:0")


@pytest.mark.slow
def test_a_gguf_file_and_an_embedding_model_are_served_together_or_alone(tiny, tmp_path):
    (encoder := tmp_path / "encoder").mkdir()
    write_encoder(encoder)
    for quant in ("Q8_0", "Q4_0"):
        write_gguf(tmp_path / f"tiny.{quant}.gguf", tiny_llama(tmp_path / "source"), quant)
    with serving(encoder, tmp_path) as (_, url):
        client = openai.OpenAI(base_url=url, api_key="none")
        assert client.completions.create(
            model=str(tmp_path), prompt=[5], max_tokens=2
        ).usage.completion_tokens
        assert "Q8_0" in client.completions.create(model="", prompt=[5], max_tokens=1).model
        vector = client.embeddings.create(model="", input="a").data[0]
    with serving(encoder) as (_, url):
        assert openai.OpenAI(base_url=url, api_key="none").embeddings.create(model="", input="a").data == [
            vector
        ]


def test_the_guides_systemd_unit_serves_and_stops(tmp_path):
    (binary := tmp_path / ".local/bin/llm").parent.mkdir(parents=True)
    binary.symlink_to(LLM)
    (unit := tmp_path / "snugllm.service").write_text(block("ini"))
    if analyze := shutil.which("systemd-analyze"):
        environment = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        done = subprocess.run(
            [analyze, "--user", "verify", unit], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
    (parser := configparser.ConfigParser(interpolation=None)).read(unit)
    program, command, *words = shlex.split(parser["Service"]["ExecStart"].replace("%h", str(tmp_path)))
    assert (program, command) == (str(binary), "serve")
    with serving(*words) as (server, url):
        assert not any(model.loaded for model in openai.OpenAI(base_url=url, api_key="none").models.list())
        server.terminate()
        assert server.wait(30) == 0 and server_notes.running_servers() == []
