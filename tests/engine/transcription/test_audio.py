import socket
import struct

import numpy as np
import psutil
import pytest
from speech import RATE, encoded, last_sentence, speech

from snugllm.engine.transcription import audio
from snugllm.engine.transcription.audio import Recording
from support import refused


def checked(content):
    return Recording.checked(content, lambda: None)


@pytest.mark.parametrize(
    "container, codec, rate, layout, options",
    [
        ("webm", "libopus", 48_000, "stereo", {"live": "1"}),  # Chrome, which states no length
        ("mp4", "aac", 48_000, "mono", {"movflags": "frag_keyframe+empty_moov"}),  # Safari
        ("ipod", "aac", 44_100, "stereo", {}),  # a phone's m4a, with its index at the end
        ("ogg", "libopus", 48_000, "mono", {}),
        ("mp3", "libmp3lame", 44_100, "stereo", {}),
        ("flac", "flac", 96_000, "stereo", {}),
        ("wav", "pcm_f32le", 22_050, "stereo", {}),
    ],
)
def test_each_format_decodes_to_the_samples_that_went_in(container, codec, rate, layout, options):
    said = last_sentence().astype(float)
    recording = checked(encoded(last_sentence(), container, codec, rate, layout, **options))
    heard = np.frombuffer(recording.samples, np.int16).astype(float)
    assert recording.seconds == pytest.approx(5, abs=0.06)
    delays = range(400)  # a stream without an index keeps its encoder's lead-in
    assert (
        max(np.corrcoef(said[: 2 * RATE], heard[delay : delay + 2 * RATE])[0, 1] for delay in delays) > 0.95
    )


def test_a_long_recording_is_not_kept_and_its_decoder_ends_with_its_reader():
    recording, before = checked(encoded(speech())), set(psutil.Process().children())
    assert recording.samples is None and b"".join(recording.pieces()) == speech().tobytes()
    next(pieces := recording.pieces())
    [child] = set(psutil.Process().children()) - before
    assert child.num_threads() == 1  # or on many cores their stacks would use up its limit
    pieces.close()
    assert not child.is_running()


def test_what_is_not_sound_audio_is_refused():
    flac, m4a = encoded(last_sentence(), "flac", "flac"), encoded(last_sentence(), "ipod", "aac")
    noise = np.random.default_rng(0).bytes(len(m4a) // 2)
    for content, fact in (
        (b"Dear diary,\n" * 100, "format is unknown"),
        (m4a[: len(m4a) // 2], "header is damaged"),
        (m4a[:5000] + noise + m4a[5000 + len(noise) :], r"damaged: decoding failed at \d"),
        (encoded(last_sentence())[:78], "no audio in it"),
        (encoded(last_sentence(), rate=100), "1 channels at 100 Hz"),
        (encoded(last_sentence(), "matroska", "ac3", 48_000), "its codec is ac3"),
    ):
        with refused("invalid_value", fact):
            checked(content)
    assert checked(flac[: len(flac) // 2]).seconds > 1  # a recording that was cut off keeps what it has


def test_audio_past_the_limit_is_refused_before_any_is_decoded(monkeypatch):
    monkeypatch.setattr(audio, "MOST_SECONDS", 60)
    content = encoded(np.zeros(65 * 8000, np.int16), "webm", "libopus", 8000, given_rate=8000, live="1")
    with refused("invalid_value", "longer than the limit of 1 minutes"):
        Recording.checked(content, lambda: pytest.fail("It was decoded."))


def test_a_playlist_opens_neither_a_file_nor_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(last_sentence()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        for playlist in (
            "ffconcat version 1.0\nfile private.wav\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            with refused("invalid_value", "format is unknown"):
                checked(playlist.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_header_that_asks_for_a_huge_index_takes_no_more_than_the_decoders_limit(monkeypatch):
    m4a = bytearray(encoded(last_sentence(), "ipod", "aac"))
    struct.pack_into(">II", m4a, m4a.rindex(b"stsz") + 8, 1, 50_000_000)  # samples of a byte each
    struct.pack_into(">I", m4a, m4a.rindex(b"stsc") + 16, 50_000_000)
    struct.pack_into(">I", m4a, m4a.rindex(b"stts") + 12, 50_000_000)
    peaks, wait = [], audio.subprocess.Popen.wait

    def measured_wait(child, timeout=None):
        if child.returncode is None:
            _, status, usage = audio.os.wait4(child.pid, 0)
            child.returncode = audio.os.waitstatus_to_exitcode(status)
            peaks.append(usage.ru_minflt * 4096)
        return wait(child, timeout)

    monkeypatch.setattr(audio.subprocess.Popen, "wait", measured_wait)
    with refused("invalid_value", "audio"):
        checked(bytes(m4a))
    assert peaks[0] < audio.AUDIO_DECODER_BYTES
