"""One file into the Hugging Face cache, resumed where it stopped and verified before it counts as there.

The hub's client does neither. So it describes the file, carries its bytes and links it into the snapshot, and
between those steps the blob is put together here, under the client's own lock.
"""

import hashlib
import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, file_download
from huggingface_hub.utils import WeakFileLock, get_session, hf_raise_for_status, tqdm

from ...errors import HubFailure
from ...events import OnProgress, Progress
from ...units import MIB
from .hub_cache import cache_root, repository_folder
from .hub_errors import DOWNLOADING, retried

TIMEOUT_SECONDS = 20
_SHA256, _GIT_HASH = re.compile("[0-9a-f]{64}"), re.compile("[0-9a-f]{40}")
_REPORT_BYTES = MIB
_LONG_CHECK_BYTES = 256 * MIB


@contextmanager
def requested(url: str, headers: dict[str, str], span: str = "") -> Iterator[Any]:
    """A response whose body is still to be read. A server may ignore `span`, and then answers 200."""
    headers = headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={span}"} if span else {})
    timeout = max(TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    with get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        if response.is_error:
            response.read()
        if response.status_code != 416:  # the span starts at or past the end, as any does in an empty file
            hf_raise_for_status(response)
        yield response


@dataclass(frozen=True)
class Download:
    repository: str
    commit: str
    file: str
    listed_hash: str  # a large file's SHA-256, a small one's Git hash, or empty if the listing has neither
    headers: dict[str, str]
    on_progress: OnProgress

    def run(self) -> None:
        describe = partial(hub.get_hf_file_metadata, self._url, timeout=TIMEOUT_SECONDS)
        metadata = retried(describe, DOWNLOADING, self._waiting)
        if not re.fullmatch(r"\w[\w.+=:-]*", metadata.etag or ""):
            raise HubFailure(
                f"The hub gave no usable ETag for {self.repository}/{self.file}.",
                "Check any proxy, and that HF_ENDPOINT names a hub.",
            )
        blob = repository_folder(self.repository) / "blobs" / str(metadata.etag)
        blob.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            while not _lock(held, blob, seconds=1):
                self.on_progress(Progress(f"Waiting for another download of {self.file}"))
            if not (blob.exists() and self._is_sound(blob, metadata)):
                self._complete(_longest_part(blob), metadata).replace(blob)
        self.link()

    def link(self) -> None:
        """For a blob that is there."""
        hub.hf_hub_download(self.repository, self.file, revision=self.commit)

    @property
    def _url(self) -> str:
        return str(hub.hf_hub_url(self.repository, self.file, revision=self.commit))

    def _complete(self, part: Path, metadata: Any) -> Path:
        for _ in range(2):  # the fault may lie in what an earlier start left, or in one transfer
            part.touch()
            transfer = partial(self._transfer, part, metadata)
            retried(transfer, DOWNLOADING, self._waiting, lambda: part.stat().st_size)
            if self._is_sound(part, metadata):
                return part
            part.unlink()
        raise HubFailure(
            f"{self.repository}/{self.file} arrived damaged twice: it does not match the hub's checksum.",
            "Nothing of it was kept. Try again, and check any proxy or mirror (HF_ENDPOINT) and the disk.",
        )

    def _transfer(self, part: Path, metadata: Any) -> None:
        """Xet is the faster, but only HTTP can begin in the middle of a file."""
        start, size = part.stat().st_size, metadata.size
        report = partial(Progress, f"Downloading {self.file}", total=size)
        self.on_progress(report(min(start, size or start)))
        if size is not None and start >= size:
            return
        has_xet = metadata.xet_file_data and file_download.is_xet_available()
        if has_xet and (not start or (size or 0) - start > constants.MAX_HTTP_DOWNLOAD_SIZE):
            part.write_bytes(b"")
            file_download.xet_get(
                incomplete_path=part,
                xet_file_data=metadata.xet_file_data,
                headers=self.headers,
                expected_size=size,
                tqdm_class=_progress_bar(lambda done: self.on_progress(report(min(done, size)))),
            )
            return
        with (
            requested(self._url, self.headers, f"{start}-" * bool(start)) as response,
            part.open("ab") as out,
        ):
            if response.status_code == 416:
                return
            done = shown = out.truncate(start if response.status_code == 206 else 0)
            for chunk in response.iter_bytes():
                done += out.write(chunk)
                out.flush()  # so that even a killed process keeps it
                if done - shown >= min(_REPORT_BYTES, (size or 0) / 100) or done == size:
                    self.on_progress(report(shown := done))

    def _is_sound(self, path: Path, metadata: Any) -> bool:
        size, listed = path.stat().st_size, self.listed_hash
        if metadata.size not in (None, size):
            return False
        if wanted := next(filter(_SHA256.fullmatch, (listed, metadata.etag)), ""):
            digest = hashlib.sha256()
        elif _GIT_HASH.fullmatch(wanted := listed):
            digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
        else:  # a mirror that publishes no checksums
            return True
        with path.open("rb") as stream:
            while chunk := stream.read(4 * MIB):
                digest.update(chunk)
                if size >= _LONG_CHECK_BYTES:
                    self.on_progress(Progress(f"Verifying {self.file}", stream.tell(), size))
        return digest.hexdigest() == wanted

    def _waiting(self, seconds: float) -> None:
        self.on_progress(Progress("Waiting for the hub", detail=f"next try in {max(1, seconds):.0f} s"))


def _lock(held: ExitStack, blob: Path, seconds: float) -> bool:
    path = cache_root() / ".locks" / blob.parent.parent.name / f"{blob.name}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(TimeoutError):
        held.enter_context(WeakFileLock(path, timeout=seconds))
        return True
    return False


def parts_of(blob: Path) -> list[Path]:
    """The shortest first. Ours is BLOB.incomplete, and the client leaves BLOB.RANDOM.incomplete if killed."""
    with suppress(FileNotFoundError):  # another process finished it
        return sorted(blob.parent.glob(f"{blob.name}.*incomplete"), key=lambda part: part.stat().st_size)
    return []


def _longest_part(blob: Path) -> Path:
    own = blob.with_name(f"{blob.name}.incomplete")
    *shorter, longest = parts_of(blob) or [own]
    for part in shorter:
        part.unlink()
    return longest.replace(own) if longest != own else own


def remove_debris(repository: str, listed_hashes: Collection[str]) -> None:
    """Parts of files that are whole by now, or that the repository no longer has, unless they are growing."""
    for part in (repository_folder(repository) / "blobs").glob("*.incomplete"):
        blob = part.with_name(part.name.partition(".")[0])
        with suppress(OSError), ExitStack() as held:
            if (blob.exists() or blob.name not in listed_hashes) and _lock(held, blob, seconds=0.05):
                part.unlink()


def _progress_bar(report: Callable[[int], None]) -> Any:
    shown = 0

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
            report(shown := max(shown, int(self.n)))

    return Bar
