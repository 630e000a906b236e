"""A transcript as SubRip or WebVTT subtitles."""

import html

from .transcript import Segment, Transcript


def srt(transcript: Transcript) -> str:
    cues = enumerate(transcript.segments, 1)
    return "".join(f"{n}\n{_span(each, ',')}\n{_line(each).replace('-->', '->')}\n\n" for n, each in cues)


def vtt(transcript: Transcript) -> str:
    """WebVTT reads `<` and `&` as markup."""
    cues = (
        f"{_span(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in transcript.segments
    )
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
