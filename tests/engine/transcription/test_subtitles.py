from snugllm.engine.transcription.subtitles import srt, vtt
from snugllm.engine.transcription.transcript import Segment, Transcript


def test_cues_have_their_times_and_text_cannot_become_markup():
    spans = ((0.02, 59.9996, " Q&A\n\n<b>"), (3723.5, 3725.0, " a --> b"))
    transcript = Transcript("english", 3725, [Segment(0, *span, (), 0, 0, 1, 0) for span in spans], ())
    assert (
        srt(transcript)
        == "1\n00:00:00,020 --> 00:01:00,000\nQ&A <b>\n\n2\n01:02:03,500 --> 01:02:05,000\na -> b\n\n"
    )
    assert vtt(transcript).split("\n\n") == [
        "WEBVTT",
        "00:00:00.020 --> 00:01:00.000\nQ&amp;A &lt;b&gt;",
        "01:02:03.500 --> 01:02:05.000\na --&gt; b",
        "",
    ]
