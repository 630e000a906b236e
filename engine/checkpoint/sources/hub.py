"""One commit of a repository on the Hugging Face hub. Planning reads a few kilobytes and stores nothing."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers

from ...errors import HubFailure
from ...events import OnProgress
from ...units import MIB, format_size
from ..checkpoint import OPTIONAL_FILES, first_reads
from .hub_cache import cache_root, cached_snapshot, mark_absent, point_ref, repository_folder
from .hub_download import TIMEOUT_SECONDS, Download, parts_of, remove_debris, requested
from .hub_errors import PLANNING, disk_full, explained, retried
from .source import Folder

_SPARE_DISK_BYTES = 64 * MIB  # for the tokenizer and configs
_Found = TypeVar("_Found")


class _Span(NamedTuple):
    content: bytes = b""
    file_bytes: int | None = None
    commit: str = ""


@dataclass(frozen=True)
class Repository:
    """Reads and downloads the commit that was listed, even if the branch moves on meanwhile."""

    id: str
    revision: str
    # A header is read for the plan and again for the tokenizer, so each file's beginning is kept.
    _heads: dict[str, _Span] = field(default_factory=dict, compare=False, repr=False)
    _found: dict[str, object] = field(default_factory=dict, compare=False, repr=False)

    def read_ahead(self) -> "Repository":
        """Ask for the usual files together with the listing, which would take a round trip by itself."""
        _ = self._headers  # making them may itself ask the hub something, which each thread would repeat
        with ThreadPoolExecutor() as pool:
            reads = {
                file: pool.submit(self._request, self.revision, file, most_bytes, 0)
                for file, most_bytes in first_reads().items()
            }
            commit = self._commit
        for file, read in reads.items():  # one that failed, or met another commit, is asked for again
            if not read.exception() and read.result().commit == commit:
                self._heads[file] = read.result()
        return self

    def _once(self, name: str, find: Callable[[], _Found]) -> _Found:
        """Python 3.11's `cached_property` has one lock for all instances, which a slow answer would hold."""
        if name not in self._found:
            with explained(self.id, self.revision):
                self._found[name] = find()
        return cast(_Found, self._found[name])

    @property
    def _headers(self) -> dict[str, str]:
        return self._once("headers", build_hf_headers)

    @property
    def _info(self) -> Any:
        ask = partial(hub.HfApi().model_info, self.id, revision=self.revision, files_metadata=True)
        return self._once("info", partial(retried, partial(ask, timeout=TIMEOUT_SECONDS), PLANNING))

    @property
    def _commit(self) -> str:
        if not re.fullmatch("[0-9a-f]{40}", commit := str(self._info.sha)):
            raise HubFailure(f"The hub names no commit for {self.id}.", "Check that HF_ENDPOINT names a hub.")
        return commit

    @property
    def _snapshot(self) -> Path:
        return repository_folder(self.id) / "snapshots" / self._commit

    @property
    def files(self) -> frozenset[str]:
        return self._once("files", lambda: frozenset(self.sizes))

    @property
    def sizes(self) -> dict[str, int]:
        return {sibling.rfilename: sibling.size or 0 for sibling in self._info.siblings or ()}

    @property
    def _hashes(self) -> dict[str, str]:
        """They name the cache's blobs. The hub hides those of a gated model, and a mirror may have none."""
        listed = {s.rfilename: s.lfs.sha256 if s.lfs else s.blob_id for s in self._info.siblings or ()}
        return {file: name for file, name in listed.items() if name and name.isalnum()}

    def describe(self, file: str) -> str:
        return f"{self.id}/{file}"

    def read(self, file: str, most_bytes: int, start: int = 0) -> tuple[bytes, int | None]:
        def read(count: int, first: int) -> _Span:
            with explained(self.id, self.revision):
                return retried(partial(self._request, self._commit, file, count, first), PLANNING)

        head, size, _ = self._heads.get(file, _Span())
        if start > len(head):
            return read(most_bytes, start)[:2]
        if len(head) < (end := start + most_bytes) and len(head) != size:
            more, size, commit = read(end - len(head), len(head))
            self._heads[file] = _Span(head := head + more, size, commit)
        return head[start:end], size

    def _request(self, revision: str, file: str, most_bytes: int, start: int) -> _Span:
        url = hub.hf_hub_url(self.id, file, revision=revision)
        with requested(url, self._headers, f"{start}-{start + most_bytes - 1}") as response:
            status = response.status_code
            content, unwanted = bytearray(), start if status == 200 else 0
            for chunk in response.iter_bytes() if status != 416 else ():
                content += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(content) >= most_bytes:
                    break
        size = response.headers.get("content-length" if status == 200 else "content-range", "")
        size = size.rpartition("/")[2]
        # A large file's commit is on the redirect to where it is stored.
        commits = (each.headers.get("x-repo-commit", "") for each in (*response.history, response))
        return _Span(bytes(content[:most_bytes]), int(size) if size.isdigit() else None, max(commits))

    def check_room(self, sizes: dict[str, int]) -> int:
        hashes, needed = self._hashes, 0
        for file, size in sizes.items():
            if not os.path.exists(self._snapshot / file):
                needed += max(0, size - (self._held_bytes(hashes[file]) if file in hashes else 0))
        existing = next(path for path in (cache_root(), *cache_root().parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if needed and needed + _SPARE_DISK_BYTES > free:
            raise disk_full(
                f"needs {format_size(needed + _SPARE_DISK_BYTES)} but has {format_size(free)} free"
            )
        return needed

    def _blob(self, name: str) -> Path:
        return repository_folder(self.id) / "blobs" / name

    def _held_bytes(self, name: str) -> int:
        """Of a file that was downloaded under an earlier commit, or in part."""
        for path in (self._blob(name), *reversed(parts_of(self._blob(name)))):
            with suppress(OSError):
                return path.stat().st_size
        return 0

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> Folder:
        is_gguf = all(file.lower().endswith(".gguf") for file in files)
        snapshot = Folder(self._snapshot, frozenset(files) if is_gguf else None)
        if not files:
            return snapshot
        if is_gguf:
            self._heads.clear()  # each holds a whole vocabulary
        hashes = self._hashes

        def download(file: str) -> Download:
            return Download(self.id, self._commit, file, hashes.get(file, ""), self._headers, on_progress)

        with explained(self.id, self.revision):
            for file in files:
                if not (snapshot.path / file).exists():
                    download(file).run()
            has_weights = is_gguf or any(file.endswith(".safetensors") for file in files)
            earlier = cached_snapshot(self.id, self.revision)
            if has_weights and earlier and earlier.path != snapshot.path:
                for file, name in hashes.items():  # so that what else was downloaded is still found offline
                    if (earlier.path / file).exists() and self._blob(name).exists():
                        download(file).link()
            if has_weights or not earlier:  # until then, an earlier commit may be the only one that runs
                point_ref(self.id, self.revision, self._commit)
        if has_weights:
            remove_debris(self.id, set(hashes.values()))
        if not is_gguf:
            mark_absent(snapshot, OPTIONAL_FILES - self.files)  # so that the next start need not ask
        return snapshot
