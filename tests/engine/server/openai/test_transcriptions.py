import re
import socket
import threading
from contextlib import closing

import numpy as np
import openai
import pytest
import torch
import transformers
from served import wait_until
from speech import RATE, SENTENCES, WHISPER, encoded, last_sentence, speech

from snugllm import Settings
from snugllm.engine.models.model import open_model
from snugllm.engine.service.startup import prepare_any
from snugllm.engine.service.turns import turn_on

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def transcriber():
    settings = Settings(WHISPER, threads=1)
    with closing(prepare_any(open_model(settings), settings, "serve").load()) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def theirs(transcriber):
    folder = open_model(Settings(WHISPER)).checkpoint.source.path
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), dtype=torch.float32)

    def transcribe(samples, times=True, prompt=None, **options):
        if prompt:
            options["prompt_ids"] = pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        options = {"num_beams": 1, **options}
        return pipeline(samples / np.float32(32768), return_timestamps=times, generate_kwargs=options)

    return transcribe


@pytest.fixture
def whisper(server, transcriber):
    return server.serve(transcriber)


@pytest.fixture
def steps(transcriber, monkeypatch):
    """The tokens of each step of the decoder."""
    network, taken = transcriber.check_ready().network, []
    step = network.step
    monkeypatch.setattr(network, "step", lambda *given: taken.append(given[1]) or step(*given))
    return taken


def transcribe(server, samples, **fields):
    return server.openai.audio.transcriptions.create(model="m", file=("a.wav", encoded(samples)), **fields)


def words(text):
    return re.findall(r"\w+", text.lower())


def test_a_sentence_and_its_words_times_are_those_of_transformers(whisper, theirs):
    fields = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}
    ours, expected = transcribe(whisper, last_sentence(), **fields), theirs(last_sentence())
    assert words(ours.text) == words(SENTENCES[-1]) and ours.text == expected["text"].strip()
    assert (ours.language, ours.duration) == ("english", 5)
    assert [(each.start, each.end) for each in ours.segments] == [
        each["timestamp"] for each in expected["chunks"]
    ]
    timed = theirs(last_sentence(), "word")["chunks"]
    assert [each.word for each in ours.words] == [each["text"].strip() for each in timed]
    gaps = [abs(mine.start - other["timestamp"][0]) for mine, other in zip(ours.words, timed, strict=True)]
    assert max(gaps) <= 0.04


@pytest.mark.slow
def test_past_thirty_seconds_nothing_is_lost_or_repeated(whisper, theirs):
    ours = transcribe(whisper, speech(), response_format="verbose_json", language="en-US")
    assert ours.duration > 38 and len({each.seek for each in ours.segments}) > 1
    assert [each.text for each in ours.segments] == [
        each["text"] for each in theirs(speech(), language="en")["chunks"]
    ]
    assert words(ours.text)[-9:] == words(SENTENCES[-1])
    times = [time for each in ours.segments for time in (each.start, each.end)]
    assert times == sorted(times) and ours.duration - 2 < times[-1] <= ours.duration


@pytest.mark.slow
def test_each_format_has_the_same_text(whisper):
    def ask(form):
        return transcribe(whisper, last_sentence(), response_format=form, language="english")

    plain = ask("json")
    assert plain.usage.seconds == 5 and ask("text") == f"{plain.text}\n"
    assert re.fullmatch(rf"1\n00:00:00,000 --> 00:00:0[345],\d{{3}}\n{plain.text}\n\n", ask("srt"))
    assert re.fullmatch(rf"WEBVTT\n\n00:00:00\.000 --> 00:00:0[345]\.\d{{3}}\n{plain.text}\n\n", ask("vtt"))


@pytest.mark.slow
def test_the_prompt_and_the_language_reach_the_model_and_the_prompt_stays_text(whisper, theirs, steps):
    prompt = "THIS IS ALL IN CAPITAL LETTERS."
    ours = transcribe(whisper, last_sentence(), prompt=prompt, language="en")
    assert ours.text == theirs(last_sentence(), prompt=prompt, language="en")["text"].strip()
    assert ours.text != transcribe(whisper, last_sentence(), language="en").text
    steps.clear()
    vocabulary = whisper.service.check_ready().vocabulary
    transcribe(whisper, last_sentence()[:RATE], prompt="<|de|><|1.00|>", language="fr", temperature=0.01)
    _, *text, start, language, _ = steps[0]
    assert vocabulary.decode(text) == " <|de|><|1.00|>"
    assert (start, language) == (vocabulary.start, vocabulary.languages["fr"])


@pytest.mark.slow
def test_a_temperature_samples_and_a_seed_repeats(whisper):
    def ask(seed):
        fields = {"temperature": 1, "language": "en", "extra_body": {"seed": seed}}
        return transcribe(whisper, last_sentence()[: 2 * RATE], response_format="verbose_json", **fields)

    first = ask(1)
    assert first == ask(1) != ask(2) and first.segments[0].temperature == 1


def test_silence_has_no_words(whisper):
    assert transcribe(whisper, np.zeros(70 * RATE, np.int16)).text == ""


@pytest.mark.parametrize(
    "fields, parameter, fact",
    [
        ({"language": "klingon"}, "language", "does not know the language 'klingon'"),
        ({"response_format": "diarized_json"}, "response_format", "Choose from json, text"),
        ({"temperature": "nan"}, "temperature", "from 0 to 2"),
        ({"seed": "1.5"}, "seed", "whole number"),
        ({"stream": "true"}, "stream", "does not support"),
        ({"include[]": "logprobs"}, "include", "does not support"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy", "does not support"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities", "verbose_json"),
        ({"timestamp_granularities[]": "letter"}, "timestamp_granularities", "segment, word"),
        ({"prompt": "word " * 224}, "prompt", "224 tokens, and this model takes 223"),
        ({"prompt": b"\xff"}, "prompt", "not UTF-8"),
        ({"file": b""}, "file", "is empty"),
        ({"file": b"RIFF and no more"}, "file", "cannot be read as audio"),
        ({"file": None, "model": "m"}, "file", "no files"),
    ],
)
def test_a_bad_field_is_refused_by_name(whisper, fields, parameter, fact):
    given = {"file": b"never decoded"} | fields
    parts = {
        key: ("a" if key == "file" else None, value) for key, value in given.items() if value is not None
    }
    response = whisper.http.post(ROUTE, files=parts)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, parameter) and fact in error["message"]


def test_a_body_that_is_no_form_or_too_large_is_refused(whisper):
    assert "curl -F" in whisper.post(ROUTE, 400, file="/a.wav")["error"]["message"]
    headers = {"content-type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nRIFF'
    for content, fact in (
        (part, "cut short"),
        (b"--b\r\n\0: \r\n", "malformed"),
        ((part + b"\r\n") * 99, "over 64 parts"),
    ):
        response = whisper.http.post(ROUTE, content=content, headers=headers)
        assert response.status_code == 400 and fact in response.text
    with pytest.raises(openai.APIStatusError, match="413.*limit of 25 MB"):
        transcribe(whisper, np.zeros(12_500_000, np.int16))


def test_it_takes_turns_refuses_damage_meanwhile_and_stops_when_its_client_leaves(whisper, steps):
    request = whisper.http.build_request("POST", ROUTE, files={"file": ("a", encoded(speech()))})
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(whisper.address) as client:
        client.sendall(f"POST {ROUTE} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        wait_until(lambda: steps)
        seen = []
        for _ in range(5):  # as another model's steps would
            with turn_on("cpu"):
                seen.append(len(steps))
        assert max(np.diff(seen)) <= 2
        with turn_on("cpu"):
            assert whisper.http.post(ROUTE, files={"file": ("a", b"junk")}).status_code == 400
            largest = whisper.http.post(ROUTE, files={"file": ("a", bytes(24_999_000))})
            assert "cannot be read as audio" in largest.text  # so it was admitted beside the other
            left_at = len(steps)
            client.close()
            threading.Event().wait(0.3)
    assert transcribe(whisper, np.zeros(RATE, np.int16)).text == ""  # which waits for the one before
    assert len(steps) <= left_at + 2
