"""A script: an audio file on stdin becomes 16-bit mono samples on stdout, or a refusal on stderr.

Its arguments are the sampling rate, the most seconds and the most memory. It imports nothing of ours, so that
it starts quickly.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

UNREADABLE, DAMAGED, TOO_LONG = 3, 4, 5  # exit codes
_CODECS = (
    *("opus", "libopus", "vorbis", "libvorbis", "aac", "aac_latm", "alac", "flac", "amrnb", "amrwb"),
    *("mp3", "mp3float", "mp2", "mp2float", "adpcm_ima_wav", "adpcm_ms", "pcm_u8", "pcm_alaw", "pcm_mulaw"),
    *(f"pcm_{kind}{order}" for kind in ("s16", "s24", "s32", "f32", "f64") for order in ("le", "be")),
)
# FFmpeg also reads playlists, which name other files and URLs, and decodes cover art and video.
_OPTIONS = {
    "format_whitelist": "wav,aiff,caf,flac,mp3,aac,amr,ogg,matroska,mov",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
}
_RATES, _MOST_CHANNELS = range(4000, 192_001), 8
_MOST_BAD_PACKETS = 2  # a recording that was stopped abruptly, or a tag, leaves one at the end


class _Refusal(Exception):
    """An exit code, and a few words for the message."""


def _open(content: bytes) -> Any:
    import av

    try:
        container = av.open(io.BytesIO(content), container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise _Refusal(UNREADABLE, "its format is unknown, or its header is damaged") from None
    if not container.streams.audio:
        raise _Refusal(UNREADABLE, "it has no audio track")
    codec = container.streams.audio[0].codec_context
    if codec is None or codec.name not in _CODECS:
        raise _Refusal(UNREADABLE, f"its codec is {codec.name if codec else 'unknown'}")
    codec.thread_count = 1
    return container


def _check_length(content: bytes, most_seconds: int) -> None:
    """By its packets, which need no decoding. A browser's recording states no length in its header."""
    with _open(content) as container:
        stream, ticks = container.streams.audio[0], 0
        most_ticks = int((most_seconds + 1) / stream.time_base)
        for packet in container.demux(stream):
            if (ticks := ticks + (packet.duration or 0)) > most_ticks:
                raise _Refusal(TOO_LONG, "")


def _frames(container: Any) -> Iterator[Any]:
    import av

    bad_packets = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (bad_packets := bad_packets + 1) > _MOST_BAD_PACKETS:
                raise


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    """Recordings that were joined may differ in their rate or channels."""
    import av

    resampler, kind = None, None
    for frame in frames:
        if frame.sample_rate not in _RATES or frame.layout.nb_channels > _MOST_CHANNELS:
            raise _Refusal(
                UNREADABLE, f"it has {frame.layout.nb_channels} channels at {frame.sample_rate} Hz"
            )
        if not resampler or kind != (frame.format.name, frame.layout.name, frame.sample_rate):
            yield from resampler.resample(None) if resampler else ()
            resampler = av.AudioResampler("s16", "mono", rate)
            kind = frame.format.name, frame.layout.name, frame.sample_rate
        frame.pts = None
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


def _decode(content: bytes, rate: int, most_seconds: int) -> None:
    import av

    samples = 0
    try:
        _check_length(content, most_seconds)
        with _open(content) as container:
            for frame in _resampled(_frames(container), rate):
                if (samples := samples + frame.samples) > most_seconds * rate:
                    raise _Refusal(TOO_LONG, "")
                sys.stdout.buffer.write(memoryview(frame.planes[0])[: 2 * frame.samples])
    except (av.FFmpegError, MemoryError, ValueError):
        raise _Refusal(DAMAGED, f"decoding failed at {samples / rate:.1f} s") from None


def _main(rate: int, most_seconds: int, most_bytes: int) -> int:
    if (
        sys.platform == "linux"
    ):  # FFmpeg starts a thread for each usable core, and each stack counts as memory
        cores = sorted(os.sched_getaffinity(0))
        with suppress(OSError):
            os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    with suppress(ImportError, ValueError, OSError):  # a header can ask for tables of any size
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _decode(sys.stdin.buffer.read(), rate, most_seconds)
    except _Refusal as refusal:
        print(refusal.args[1], file=sys.stderr)
        return int(refusal.args[0])
    return 0


if __name__ == "__main__":
    sys.exit(_main(*map(int, sys.argv[1:])))
