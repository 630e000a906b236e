"""An audio file's samples. A child process decodes it, so that no file can crash or swell the server."""

import os
import subprocess
import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass

from ..errors import BadRequest, EngineFailure, Error
from ..planning.overhead import AUDIO_DECODER_BYTES
from . import decode_audio

SAMPLING_RATE = 16_000
MOST_SECONDS = 2 * 3600
KEPT_BYTES = 30 * SAMPLING_RATE * 2  # a longer recording is decoded again as it is transcribed
_PIECE_BYTES = 64 << 10
_FORMATS = "Send WAV, FLAC, MP3, M4A, Ogg or WebM, of up to 8 channels at 4 to 192 kHz."


@dataclass(frozen=True)
class Recording:
    """A file that is known to decode."""

    content: bytes
    seconds: float
    samples: bytes | None  # all of them, if they are few

    @classmethod
    def checked(cls, content: bytes, check_wanted: Callable[[], None]) -> "Recording":
        """`check_wanted` is called often, and stops the work by raising."""
        size_bytes, kept = 0, bytearray()
        with closing(_decoded(content)) as pieces:
            for piece in pieces:
                check_wanted()
                if (size_bytes := size_bytes + len(piece)) <= KEPT_BYTES:
                    kept += piece
        if not size_bytes:
            raise BadRequest("The file has no audio in it.", "Check the recording.", "file")
        return cls(content, size_bytes / 2 / SAMPLING_RATE, bytes(kept) if size_bytes <= KEPT_BYTES else None)

    def pieces(self) -> Generator[bytes, None, None]:
        """Of 16-bit mono samples."""
        yield from [self.samples] if self.samples else _decoded(self.content)


def _decoded(content: bytes) -> Generator[bytes, None, None]:
    limits = map(str, (SAMPLING_RATE, MOST_SECONDS, AUDIO_DECODER_BYTES))
    command, pipe = [sys.executable, "-P", decode_audio.__file__, *limits], subprocess.PIPE
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # In a session of its own, Ctrl-C does not end it before the request's time to finish is up.
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, env=variables, start_new_session=True
    ) as child:
        assert child.stdin and child.stdout and child.stderr
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.write(content)
            while piece := child.stdout.read(_PIECE_BYTES):
                yield piece
            said = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            if code := child.wait():
                raise _refusal(code, said)
        finally:
            child.kill()


def _refusal(code: int, said: str) -> Error:
    match code:
        case decode_audio.UNREADABLE:
            return BadRequest(f"The file cannot be read as audio: {said}.", _FORMATS, "file")
        case decode_audio.TOO_LONG:
            found = f"The audio is longer than the limit of {MOST_SECONDS // 60} minutes."
            return BadRequest(found, "Send it in parts.", "file")
    if code == decode_audio.DAMAGED or code < 0:
        found = f"The audio is damaged: {said if code > 0 else 'it crashed the decoder'}."
        return BadRequest(found, "Record or export it again.", "file")
    return EngineFailure(f"The audio decoder failed ({said}).", "Run `llm doctor` to check the packages.")
