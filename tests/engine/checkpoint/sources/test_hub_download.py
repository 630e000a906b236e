"""A hub that refuses, moves on, hangs up or damages files. Its own client judges the cache that is left."""

import hashlib
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import WeakFileLock
from mock_hub import COMMITS, serving_hub, use_in_process

from snugllm import Error, Settings
from snugllm.engine.checkpoint.locate import open_checkpoint
from snugllm.engine.checkpoint.sources import hub_errors
from snugllm.engine.events import ignore
from support import edit_json, refused

REPO, WEIGHTS, GGUF = "acme/tiny-chat", "model.safetensors", "tiny-F16.gguf"
BOTH = pytest.mark.parametrize(("name", "file"), [(REPO, WEIGHTS), (f"{REPO}:F16", GGUF)])
LOG_IN = "run `hf auth login` or set HF_TOKEN"


@pytest.fixture
def hub(tiny, quantised_files, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / "repository")
    shutil.copy(quantised_files / GGUF, folder)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with serving_hub(folder, tmp_path / "cache", monkeypatch) as server:
        use_in_process(server, monkeypatch)
        server.slept, server.blobs = [], server.cache / "models--acme--tiny-chat" / "blobs"
        monkeypatch.setattr(hub_errors, "time", SimpleNamespace(sleep=server.slept.append))
        yield server


def planned(name=REPO):
    return open_checkpoint(Settings(name))


def fetch(checkpoint, on_progress=ignore):
    checkpoint.source.fetch(checkpoint.small_files, ignore)
    return checkpoint.source.fetch([*checkpoint.shard_bytes], on_progress).path


def blob_of(hub, file):
    hub.blobs.mkdir(parents=True, exist_ok=True)
    return hub.blobs / hashlib.sha256((hub.folder / file).read_bytes()).hexdigest()


def ranges(hub, file):
    return [span for method, path, span in hub.requests if method == "GET" and path.endswith(file)]


def check_cache(hub, file):
    cached = huggingface_hub.hf_hub_download(REPO, file, local_files_only=True)
    with open(cached, "rb") as stream:
        assert stream.read() == (hub.folder / file).read_bytes()
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings
    assert not [*hub.cache.rglob("*.incomplete")]


def flipped(content):
    return content[:-1] + bytes([content[-1] ^ 0x80])


@pytest.mark.parametrize(
    ("status", "headers", "code", "text", "waited"),
    [
        (
            401,
            {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Invalid username or password."},
            "model_not_found",
            "There is no folder acme/x, and the hub shows no such model (HTTP 401). "
            f"Check the spelling. If it is private, {LOG_IN}.",
            0,
        ),
        *(
            (
                401,
                {"X-Error-Message": reason},
                "hub_failure",
                f"The hub answered HTTP 401 for acme/x. It says: {reason}. "
                "Run `hf auth login` with a valid token, or `hf auth logout`.",
                0,
            )
            for reason in ("Invalid credentials in Authorization header", 'Token "old" is expired')
        ),
        (
            403,
            {"X-Error-Message": "Access to this resource is disabled."},
            "hub_failure",
            "The hub answered HTTP 403 for acme/x. It says: Access to this resource is disabled. "
            "Use another copy of the model.",
            0,
        ),
        (
            451,
            {"X-Error-Message": "Not in \x1b[2Jyour region"},
            "hub_failure",
            "The hub answered HTTP 451 for acme/x. It says: Not in [2Jyour region. "
            "Check your token's permissions, any proxy and HF_ENDPOINT.",
            0,
        ),
        (
            429,
            {"RateLimit": '"api";r=0;t=199'},
            "hub_failure",
            f"The hub answered HTTP 429 for acme/x. Try again in 200 s. For a higher limit, {LOG_IN}.",
            0,
        ),
        (
            503,
            {"Retry-After": 12},
            "hub_failure",
            "The hub answered HTTP 503 for acme/x. Try again in 12 s.",
            24,
        ),
        (500, {}, "hub_failure", "The hub answered HTTP 500 for acme/x. Try again in a few minutes.", 7.5),
    ],
)
def test_a_refusal_gives_the_hubs_reason_after_a_bounded_wait(hub, status, headers, code, text, waited):
    hub.interfere = lambda request: (status, b"", headers)
    with pytest.raises(Error) as refusal:
        planned("acme/x")
    assert (refusal.value.code, str(refusal.value), sum(hub.slept)) == (code, text, waited)


@BOTH
@pytest.mark.parametrize("status", [429, 502])
def test_every_kind_of_request_outlasts_a_passing_error(hub, name, file, status):
    def once(request):
        is_new = hub.requests.count((request.command, request.path, request.headers["Range"])) == 1
        return (status, b"", {"Retry-After": 2}) if is_new else None

    hub.interfere, stages = once, []
    fetch(planned(name), lambda progress: stages.append(progress.stage))
    check_cache(hub, file)
    assert "Waiting for the hub" in stages and sum(hub.slept) >= 6


def test_every_file_comes_from_the_planned_commit(hub, tmp_path):
    hub.v2 = shutil.copytree(hub.folder, tmp_path / "v2")
    edit_json(hub.v2 / "config.json", later=True)
    (hub.v2 / WEIGHTS).write_bytes(flipped((hub.v2 / WEIGHTS).read_bytes()))

    def moved(request):  # for all but the listing
        if "/resolve/main/" in request.path:
            request.path = request.path.replace("/main/", "/v2/")

    hub.interfere = moved
    checkpoint = planned()
    hub.refs["main"] = COMMITS["v2"]
    assert not checkpoint.config.has("later") and [fetch(checkpoint)] == [*hub.cache.glob("*/snapshots/*")]
    check_cache(hub, WEIGHTS)
    hub.requests.clear()
    assert not planned().config.has("later") and hub.requests == []


@BOTH
@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_interrupted_download_is_resumed(hub, name, file, honours_ranges):
    def interrupt(progress):
        if progress.done:
            raise KeyboardInterrupt

    checkpoint = planned(name)
    whole_bytes, hub.most_bytes = checkpoint.download_bytes(), 50_000
    with pytest.raises(KeyboardInterrupt):
        fetch(checkpoint, interrupt)
    [kept] = (part.stat().st_size for part in hub.blobs.glob("*.incomplete"))
    hub.most_bytes, hub.honours_ranges = None, honours_ranges
    checkpoint = planned(name)
    assert checkpoint.download_bytes() == whole_bytes - kept < whole_bytes
    hub.requests.clear()
    fetch(checkpoint)
    assert ranges(hub, file) == [f"bytes={kept}-"]
    check_cache(hub, file)


@pytest.mark.parametrize("has_another", [False, True])
def test_a_split_gguf_is_resumed_in_the_part_where_it_stopped(hub, quantised_files, has_another):
    def interrupt(progress):
        if progress.done and second in progress.stage:
            raise KeyboardInterrupt

    parts = sorted(shutil.copytree(quantised_files / "Q8_0", hub.folder / "Q8_0").iterdir())
    first, second, *_ = files = [f"Q8_0/{part.name}" for part in parts]
    if has_another:  # then the cache knows the branch, and shows the first part
        fetch(planned(f"{REPO}:F16"))
    checkpoint, hub.most_bytes = planned(f"{REPO}:Q8_0"), 20_000
    with pytest.raises(KeyboardInterrupt):
        fetch(checkpoint, interrupt)
    [kept], hub.most_bytes = (part.stat().st_size for part in hub.blobs.glob("*.incomplete")), None
    checkpoint = planned(f"{REPO}:Q8_0")
    hub.requests.clear()
    fetch(checkpoint)
    assert (ranges(hub, first), ranges(hub, second)) == ([], [f"bytes={kept}-"])
    for file in files:
        check_cache(hub, file)


def test_a_gguf_comes_from_the_planned_commit_and_is_then_found_offline(hub, tmp_path):
    hub.v2 = shutil.copytree(hub.folder, tmp_path / "v2")
    (hub.v2 / GGUF).write_bytes(flipped((hub.v2 / GGUF).read_bytes()))
    checkpoint = planned(f"{REPO}:F16")
    hub.refs["main"] = COMMITS["v2"]
    snapshot = fetch(checkpoint)
    check_cache(hub, GGUF)
    hub.requests.clear()
    assert (planned(f"{REPO}:F16").source.path, hub.requests) == (snapshot, [])


def test_a_gguf_that_is_replaced_after_its_plan_is_refused(hub):
    checkpoint = planned(hub.folder / GGUF)
    shutil.move(shutil.copy2(hub.folder / GGUF, hub.folder / "other"), hub.folder / GGUF)
    with refused("bad_checkpoint", "changed while it was being read"):
        checkpoint.source.read(GGUF, 8)


def test_a_connection_may_drop_any_number_of_times_while_it_gains_ground(hub):
    checkpoint, hub.most_bytes = planned(), (hub.folder / WEIGHTS).stat().st_size // 8
    hub.honours_ranges = False
    with refused("hub_failure", "Cannot reach"):
        fetch(checkpoint)
    hub.honours_ranges = True
    fetch(checkpoint)
    check_cache(hub, WEIGHTS)


def test_the_clients_longest_part_is_taken_up_and_debris_is_removed(hub):
    blob, content = blob_of(hub, WEIGHTS), (hub.folder / WEIGHTS).read_bytes()
    for suffix, length in ((".0a1b2c3d", 900), (".4e5f6a7b", 70), ("", 5)):
        blob.with_name(f"{blob.name}{suffix}.incomplete").write_bytes(content[:length])
    wanted = blob_of(hub, GGUF).with_suffix(".incomplete")
    growing, stale = (hub.blobs / f"{digit * 64}.incomplete" for digit in "01")
    for part in (wanted, growing, stale):
        part.write_bytes(b"GG")
    with WeakFileLock(hub.cache / ".locks" / hub.blobs.parent.name / f"{growing.stem}.lock"):
        fetch(planned())
    assert ranges(hub, WEIGHTS)[-1] == "bytes=900-" and {*hub.blobs.glob("*.incomplete")} == {wanted, growing}


@pytest.mark.parametrize(("name", "file"), [(REPO, WEIGHTS), (REPO, "tokenizer.json"), (f"{REPO}:F16", GGUF)])
def test_damaged_bytes_never_enter_the_cache(hub, name, file):
    checkpoint = planned(name)
    hub.damage = lambda asked, content: flipped(content) if asked == file else content
    with refused("hub_failure", f"{file} arrived damaged twice"):
        fetch(checkpoint)
    damaged = flipped((hub.folder / file).read_bytes())
    assert all(path.read_bytes() != damaged for path in hub.blobs.iterdir())
    hub.damage = lambda asked, content: content
    fetch(planned(name))
    check_cache(hub, file)


@pytest.mark.parametrize(("suffix", "length"), [("", None), (".incomplete", None), (".incomplete", 100)])
def test_a_damaged_blob_or_part_is_replaced(hub, suffix, length):
    blob_of(hub, WEIGHTS).with_suffix(suffix).write_bytes(
        flipped((hub.folder / WEIGHTS).read_bytes()[:length])
    )
    fetch(planned())
    check_cache(hub, WEIGHTS)


def test_what_xet_began_is_finished_over_http(hub, monkeypatch):
    def with_xet(url, describe=huggingface_hub.get_hf_file_metadata, **options):
        return replace(describe(url, **options), xet_file_data=url.endswith(WEIGHTS) or None)

    def begin(*, incomplete_path, tqdm_class, expected_size, **_):
        incomplete_path.write_bytes((hub.folder / WEIGHTS).read_bytes()[:700])
        tqdm_class(total=expected_size, mininterval=0).update(700)
        raise KeyboardInterrupt

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", with_xet)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: True)
    monkeypatch.setattr(file_download, "xet_get", create_autospec(file_download.xet_get, side_effect=begin))
    shown = []
    with pytest.raises(KeyboardInterrupt):
        fetch(planned(), shown.append)
    fetch(planned())
    assert (shown[-1].done, ranges(hub, WEIGHTS)[-1]) == (700, "bytes=700-")
    check_cache(hub, WEIGHTS)


def test_a_login_page_is_not_called_an_unreachable_hub(hub):
    hub.interfere = lambda request: (200, b"<html>Log in</html>")
    with refused("hub_failure", "login page"):
        planned()


def test_a_mirror_may_hide_a_missing_model_without_the_hubs_error_code(hub):
    hub.interfere = lambda request: (401, b"", {"X-Error-Message": "Invalid username or password."})
    with refused("model_not_found", "Check the spelling"):
        planned()
