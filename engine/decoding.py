"""The one place where bytes become text."""

from typing import NamedTuple

UNICODE = ("utf_8", "utf_16", "utf_32")  # the last two only with a BOM


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode_text(content: bytes, encodings: tuple[str, ...] = UNICODE, *, sample_bytes: int = 0) -> Decoded:
    """Raises UnicodeError if none of `encodings` fits every byte.

    With `sample_bytes`, the encoding in which that much looks most like text wins. Only UTF-16 without a BOM
    needs that, and it misreads short texts: "€5" in UTF-8 passes for UTF-16.
    """
    from charset_normalizer import from_bytes  # not before: the engine's core imports without it

    match = from_bytes(
        content, steps=1, chunk_size=sample_bytes, cp_isolation=list(encodings), preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("it is not Unicode text")
    return Decoded(str(match), match.encoding)
