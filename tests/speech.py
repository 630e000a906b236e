"""Speech for tests, in any format.

`speech.opus` is `SENTENCES` as `espeak-ng -v en-us -s 140` says them, with a second after each.
"""

import io
from functools import cache
from pathlib import Path

import av
import numpy as np

WHISPER = "openai/whisper-tiny"
RATE = 16_000
SENTENCES = (
    "The weather is very nice today, and we are going to the market.",
    "My brother wants to buy some apples and a bottle of water.",
    "After that we will take the train to the city.",
    "There is a new museum near the river, with pictures from many countries.",
    "We are going to have dinner with our friends in the evening.",
    "Please remember to close the window before you leave the house.",
    "Tomorrow morning I have a meeting at the office.",
    "Thank you very much for listening to this story.",
)


@cache
def speech():
    """All the sentences, as 16-bit samples."""
    with av.open(Path(__file__).with_name("speech.opus")) as container:
        resampler = av.AudioResampler("s16", "mono", RATE)
        frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def last_sentence():
    return speech()[-5 * RATE :]


def encoded(
    samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", given_rate=RATE, **options
):
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        for start in range(0, len(samples), 1 << 16):
            frame = av.AudioFrame.from_ndarray(samples[None, start : start + (1 << 16)], "s16", "mono")
            frame.sample_rate, frame.pts = given_rate, start
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
