"""`/v1/audio/transcriptions`."""

import math
from dataclasses import asdict, dataclass
from typing import Self

from ...errors import BadRequest, brief
from ...service.transcriber import Transcriber
from ...transcription.audio import KEPT_BYTES
from ...transcription.subtitles import srt, vtt
from ...transcription.transcript import Transcript
from ..bodies import BodyLimit
from ..endpoint import DirectEndpoint, Text
from ..failures import BodyTooLarge
from ..forms import parse_form
from ..wire import Json

MOST_BODY_BYTES = 25_000_000  # as OpenAI's
_MOST_FIELD_BYTES = 16 << 10
_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_GRANULARITIES = ("segment", "word")
_SEND_A_FORM = "Send a form with the audio as `file`, as `curl -F file=@speech.wav` does."
# OpenAI's and vLLM's fields that would change the answer, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("include", "known_speaker_names", "known_speaker_references", "keywords"), ()),
    **dict.fromkeys(("languages", "to_language", "hotwords", "max_completion_tokens"), ()),
    **dict.fromkeys(("stream", "use_beam_search", "vad_filter"), ("false", "0")),
    **dict.fromkeys(("top_p", "repetition_penalty", "length_penalty", "n"), ("1", "1.0")),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), ("0", "0.0")),
    "top_k": ("0", "-1"),
    "chunking_strategy": ("auto",),
    "task": ("transcribe",),
}


@dataclass(frozen=True)
class TranscriptionForm:
    file: bytes
    model: str
    language: str
    prompt: str
    response_format: str
    temperature: float
    seed: int | None
    times_words: bool

    @classmethod
    def of(cls, form: dict[str, list[bytes]]) -> Self:
        if len(files := form.pop("file", [])) != 1:
            raise BadRequest(f"The form has {len(files) or 'no'} files called file.", _SEND_A_FORM, "file")
        if not files[0]:
            raise BadRequest("The file is empty.", "Check the recording.", "file")

        def texts(name: str) -> list[str]:
            return [_text(name, value) for value in form.get(name, ()) if value]

        def text(name: str) -> str:
            return (texts(name) or [""])[-1]

        for key in form:
            name = key.partition("[")[0]  # an object comes as name[field]
            if name in _UNSUPPORTED and any(each.lower() not in _UNSUPPORTED[name] for each in texts(key)):
                raise BadRequest(f"This route does not support {name}.", "Leave it out.", name)
        response_format = _among("response_format", text("response_format") or "json", _FORMATS)
        name = "timestamp_granularities"
        times_words = "word" in [_among(name, each, _GRANULARITIES) for each in texts(name)]
        if times_words and response_format != "verbose_json":
            raise BadRequest(
                f"{response_format} cannot hold the times of words.", "Ask for verbose_json.", name
            )
        numbers = _temperature(text("temperature") or "0"), _seed(text("seed") or "-1")
        return cls(
            files[0], text("model"), text("language"), text("prompt"), response_format, *numbers, times_words
        )


def _text(name: str, value: bytes) -> str:
    if len(value) > _MOST_FIELD_BYTES:
        raise BadRequest(f"{name[:60]} has over {_MOST_FIELD_BYTES:,} bytes.", "Shorten it.", name[:60])
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadRequest(f"{name[:60]} is not UTF-8.", "Send it as UTF-8.", name[:60]) from None


def _among(name: str, value: str, known: tuple[str, ...]) -> str:
    if value not in known:
        raise BadRequest(f"{name} is {brief(value)}.", f"Choose from {', '.join(known)}.", name)
    return value


def _temperature(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 2:
        raise BadRequest(f"temperature is {brief(text)}.", "Give a number from 0 to 2.", "temperature")
    return value


def _seed(text: str) -> int | None:
    if not (text.removeprefix("-").isdecimal() and len(text) <= 20):
        raise BadRequest(f"seed is {brief(text)}.", "Give a whole number.", "seed")
    return None if int(text) == -1 else int(text) % 2**64


class TranscriptionsEndpoint(DirectEndpoint):
    tasks = ("transcribe",)

    def __init__(self, service: Transcriber, model: str, body: TranscriptionForm) -> None:
        super().__init__(service, model, body)
        self._service, self._form, self.size_bytes = service, body, len(body.file) + KEPT_BYTES
        self._options = service.options(
            body.language, body.prompt, body.temperature, body.seed, times_words=body.times_words
        )

    @classmethod
    def limit(cls, context_tokens: int) -> BodyLimit:
        found = f"The upload is larger than the limit of {MOST_BODY_BYTES // 10**6} MB."
        refusal = BodyTooLarge(found, "Compress it to Opus or MP3, or send it in parts.", "file")
        # Counted twice, the largest would shut all other requests out. The plan has room for its copies.
        return BodyLimit(MOST_BODY_BYTES, refusal, copies=1)

    @classmethod
    def parse(cls, content: bytes, content_type: str, context_tokens: int) -> TranscriptionForm:
        return TranscriptionForm.of(parse_form(content, content_type, _SEND_A_FORM))

    async def answer(self) -> Json | Text:
        transcript = await self._service.transcribe(self._form.file, self._options)
        usage = {"type": "duration", "seconds": math.ceil(transcript.seconds)}
        match self._form.response_format:
            case "text":
                return Text(f"{transcript.text}\n", "text/plain")
            case "srt":
                return Text(srt(transcript), "text/plain")
            case "vtt":
                return Text(vtt(transcript), "text/vtt")
            case "verbose_json":
                return self._verbose(transcript) | {"usage": usage}
        return {"text": transcript.text, "usage": usage}

    def _verbose(self, transcript: Transcript) -> Json:
        return {
            "task": "transcribe",
            "language": transcript.language,
            "duration": transcript.seconds,
            "text": transcript.text,
            "segments": [{"id": at, **asdict(each)} for at, each in enumerate(transcript.segments)],
            **({"words": [*map(asdict, transcript.words)]} if self._form.times_words else {}),
        }
