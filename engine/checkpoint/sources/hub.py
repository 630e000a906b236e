"""A repository on the Hugging Face hub. Planning reads a few kilobytes of it and stores nothing."""

import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, tqdm

from ...errors import DiskFull, Error, HubFailure, ModelNotFound
from ...events import OnProgress, Progress, ignore
from ...units import MIB, format_size
from ..checkpoint import OPTIONAL_FILES, first_reads
from .hub_cache import cache_root, mark_absent, point_ref, repository_folder
from .source import Folder
from .suggestions import suggest_id

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_TIMEOUT_SECONDS = 20
_SPARE_DISK_BYTES = 64 * MIB  # for the tokenizer and configs
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str
    _reads: dict[tuple[str, int, int], tuple[bytes, int | None]] = field(
        default_factory=dict, compare=False, repr=False
    )
    _found: dict[str, object] = field(default_factory=dict, compare=False, repr=False)

    def read_ahead(self) -> "Repository":
        """Ask for the usual files together with the listing, which would take a round trip by itself."""
        _ = self._headers  # making them may itself ask the hub something, which each thread would repeat
        with ThreadPoolExecutor() as pool:
            for file, most_bytes in first_reads().items():
                pool.submit(self.read, file, most_bytes)  # if one that is needed fails, it is asked for again
            _ = self.files
        return self

    def _once(self, name: str, find: Callable[[], _Found]) -> _Found:
        """Python 3.11's `cached_property` has one lock for all instances, which a slow answer would hold."""
        if name not in self._found:
            with self._explained():
                self._found[name] = find()
        return cast(_Found, self._found[name])

    @property
    def _headers(self) -> dict[str, str]:
        return self._once("headers", build_hf_headers)

    @property
    def _info(self) -> Any:
        ask = partial(hub.HfApi().model_info, revision=self.revision, files_metadata=True)
        return self._once("info", partial(ask, self.id, timeout=_TIMEOUT_SECONDS))

    @property
    def files(self) -> frozenset[str]:
        return self._once(
            "files", lambda: frozenset(sibling.rfilename for sibling in self._info.siblings or ())
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {sibling.rfilename: sibling.size or 0 for sibling in self._info.siblings or ()}

    def pinned(self) -> "PinnedRepository":
        _ = self.files
        return PinnedRepository(self.id, self.revision, _found=self._found)

    @property
    def _read_at(self) -> str:
        return self.revision

    def describe(self, file: str) -> str:
        return f"{self.id}/{file}"

    def read(self, file: str, most_bytes: int, start: int = 0) -> tuple[bytes, int | None]:
        if (key := (file, most_bytes, start)) not in self._reads:
            self._reads[key] = self._request(*key)
        return self._reads[key]

    def _request(self, file: str, most_bytes: int, start: int) -> tuple[bytes, int | None]:
        url = hub.hf_hub_url(self.id, file, revision=self._read_at)
        span = f"bytes={start}-{start + most_bytes - 1}"
        headers = self._headers | {"Range": span, "Accept-Encoding": "identity"}
        options: dict[str, Any] = {"headers": headers, "timeout": _TIMEOUT_SECONDS, "follow_redirects": True}
        with self._explained(), get_session().stream("GET", url, **options) as response:
            if response.is_error:
                response.read()
            hf_raise_for_status(response)
            # A server may ignore the range and send the whole file.
            content, unwanted = bytearray(), 0 if response.status_code == 206 else start
            for chunk in response.iter_bytes():
                content += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(content) >= most_bytes:
                    break
            size = response.headers.get(
                "content-range" if response.status_code == 206 else "content-length", ""
            )
        size = size.rpartition("/")[2]
        return bytes(content[:most_bytes]), int(size) if size.isdigit() else None

    def check_room(self, sizes: dict[str, int]) -> int:
        snapshot = repository_folder(self.id) / "snapshots" / str(self._info.sha)
        needed = sum(size for file, size in sizes.items() if not (snapshot / file).exists())
        existing = next(path for path in (cache_root(), *cache_root().parents) if path.exists())
        free = shutil.disk_usage(existing).free
        if needed and needed + _SPARE_DISK_BYTES > free:
            raise _disk_full(
                f"needs {format_size(needed + _SPARE_DISK_BYTES)} but has {format_size(free)} free"
            )
        return needed

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> Folder:
        path = ""
        for file in files:
            path = self._download(file, on_progress)
        snapshot = Folder(Path(path).parent)
        mark_absent(snapshot, OPTIONAL_FILES - self.files)  # so that the next start need not ask
        return snapshot

    def _download(self, file: str, on_progress: OnProgress) -> str:
        with self._explained():
            bar = _progress_bar(f"Downloading {file}", on_progress)
            return str(hub.hf_hub_download(self.id, file, revision=self._read_at, tqdm_class=bar))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error:  # explained already, by an inner call
            raise
        except errors.GatedRepoError:
            raise HubFailure(
                f"{self.id} is gated, and this machine has no token with access to it.",
                f"Accept its terms at {_without_login(constants.ENDPOINT)}/{self.id}, then {_LOG_IN}.",
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelNotFound(
                f"{self.id} has no revision {self.revision}.", "Give one of its branches, tags or commits."
            ) from None
        except errors.OfflineModeIsEnabled:
            raise HubFailure(
                f"{self.id} is not whole in the cache, and HF_HUB_OFFLINE is set.",
                f"{suggest_id(self.id)} Unset HF_HUB_OFFLINE to download it.".strip(),
            ) from None
        except errors.HfHubHTTPError as error:
            raise self._refusal(error.response.status_code) from None
        except Exception as error:  # the hub's HTTP library, and so its errors, vary with its version
            raise self._failure(error) from error

    def _refusal(self, status: int) -> Exception:
        if status in (401, 403, 404):
            return ModelNotFound(
                f"There is no folder {self.id}, and the hub shows no such model (HTTP {status}).",
                f"{suggest_id(self.id) or 'Check the spelling.'} If it is private, {_LOG_IN}.",
            )
        return HubFailure(f"The hub answered HTTP {status} for {self.id}.", "Try again in a few minutes.")

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return _disk_full("has run out of room")
        if isinstance(error, OSError) and error.filename:
            return HubFailure(
                f"Cannot write {error.filename}: {error.strerror}.",
                "Set HF_HOME to a folder that you can write.",
            )
        cause = str(error).partition("\n")[0] or type(error).__name__
        return HubFailure(
            f"Cannot reach {_without_login(constants.ENDPOINT)} for {self.id}, "
            f"which is not whole in the cache ({_without_login(cause)}).",
            f"{suggest_id(self.id)} Check the network, any proxy and HF_ENDPOINT, or give a folder.".strip(),
        )


class PinnedRepository(Repository):
    """Reads and downloads the commit that was listed, even if the branch moves on meanwhile."""

    @property
    def _read_at(self) -> str:
        return str(self._info.sha)

    def read(self, file: str, most_bytes: int, start: int = 0) -> tuple[bytes, int | None]:
        """A header is read for the plan and again for the tokenizer, so each file's beginning is kept."""
        head, size = self._reads.get(key := (file, 0, 0), (b"", None))
        if start > len(head):
            return self._request(file, most_bytes, start)
        if len(head) < (end := start + most_bytes) and len(head) != size:
            more, size = self._request(file, end - len(head), len(head))
            self._reads[key] = (head := head + more), size
        return head[start:end], size

    def _held(self) -> list[str]:
        """The GGUF files that were downloaded, perhaps under an earlier commit, and have not changed."""
        blobs = repository_folder(self.id) / "blobs"
        large = (each for each in self._info.siblings if each.lfs and each.rfilename.endswith(".gguf"))
        return [each.rfilename for each in large if os.path.isfile(blobs / each.lfs.sha256)]

    def check_room(self, sizes: dict[str, int]) -> int:
        held = self._held()
        return super().check_room({file: size for file, size in sizes.items() if file not in held})

    def fetch(self, files: Sequence[str], on_progress: OnProgress) -> Folder:
        if files:
            self._reads.clear()
            for file in files:
                self._download(file, on_progress)
            for file in set(self._held()).difference(files):
                self._download(file, ignore)  # links it into this commit, so that it is still found offline
            with self._explained():
                point_ref(self.id, self.revision, self._read_at)
        return Folder(repository_folder(self.id) / "snapshots" / self._read_at, frozenset(files))


def _without_login(text: str) -> str:
    return re.sub(r"(?<=://)\S*@", "", text)


def _disk_full(state: str) -> DiskFull:
    return DiskFull(
        f"The disk that holds {cache_root()} {state}.",
        "Free some space, or set HF_HOME to a folder on another disk.",
    )


def _progress_bar(stage: str, on_progress: OnProgress) -> Any:
    shown = Progress(stage)

    class Bar(tqdm):
        """For a Xet file the client makes two of these, for bytes received and bytes written."""

        def __init__(self, **options: Any) -> None:
            options |= {"disable": False, "file": io.StringIO()}
            super().__init__(**options)  # type: ignore[no-untyped-call]

        def refresh(self, *_: object, **__: object) -> None:
            """Without tqdm's one lock, which would stay held for ever if a listener raised to cancel."""
            self.display()

        def display(self, *_: object, **__: object) -> None:
            nonlocal shown
            total = shown.total or self.total
            shown = Progress(stage, max(shown.done, min(int(self.n), total or 0)), total)
            on_progress(shown)

    return Bar
