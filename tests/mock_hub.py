"""A small hub on loopback, for the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants
from huggingface_hub.utils.sha import git_hash

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
ROUTE = re.compile(
    r"/api/models/(?P<listed>.+)/revision/(?P<at>[^/?]+)(\?.*)?"
    r"|/(?P<id>.+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)"
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, byte_range = self.server, self.headers.get("Range")
        hub.requests.append((self.command, self.path, byte_range))
        if (answer := hub.interfere(self)) is not None:
            return self.answer(*answer)
        if not (asked := ROUTE.fullmatch(self.path)):
            return self.answer(404, b"")
        repository, revision = asked["id"] or asked["listed"], asked["revision"] or asked["at"]
        if repository not in ("acme/tiny-chat", "acme/tiny-GGUF", "acme/gated"):
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(revision, revision)
        if not (folder := {COMMITS["main"]: hub.folder, COMMITS["v2"]: hub.v2}.get(commit)):
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if asked["listed"]:
            siblings = [*listing(folder, "blobs=true" in self.path.lower())]
            return self.answer(
                200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
            )
        if repository == "acme/gated":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if not (path := folder / asked["file"]).exists():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        etag = git_hash(content) if is_small(path) else hashlib.sha256(content).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": commit}
        if self.command == "GET":
            content = hub.damage(asked["file"], content)
        if not (byte_range and hub.honours_ranges):
            return self.answer(200, content, headers)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", byte_range).groups()
        if not (part := content[int(first) : int(last or len(content)) + 1]):
            return self.answer(416, b"", {"Content-Range": f"bytes */{len(content)}"})
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return self.answer(206, part, headers | {"Content-Range": span})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[: self.server.most_bytes])

    def log_message(self, *_):
        pass


def listing(folder, with_sizes):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        entry, size = {"rfilename": path.relative_to(folder).as_posix()}, path.stat().st_size
        large = {"size": size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 130}
        stored = {"blobId": git_hash(path.read_bytes())} if is_small(path) else {"lfs": large}
        yield entry | {"size": size} | stored if with_sizes else entry


def is_small(path):
    """Then Git holds it, and its hash is Git's."""
    return path.suffix == ".json"


@contextmanager
def serving_hub(folder, cache, monkeypatch):
    """`folder` is the first commit's, and `v2` may be set to the second's. `refs` may be moved."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.v2, server.refs = folder, None, dict(COMMITS)
        server.requests, server.honours_ranges, server.cache = [], True, cache
        # A test may answer in its place, alter a file on its way, or hang up after so many bytes.
        server.interfere, server.damage = lambda request: None, lambda file, content: content
        server.most_bytes = None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def use_in_process(hub, monkeypatch):
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
