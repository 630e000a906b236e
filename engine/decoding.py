"""The one place where bytes become text."""

from typing import NamedTuple

UTF_8, WINDOWS_1252 = "utf_8", "cp1252"
UNICODE = (UTF_8, "utf_16", "utf_32")  # the last two only with a BOM


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode_text(
    content: bytes, encodings: tuple[str, ...] = UNICODE, errors: str = "strict", *, scored_bytes: int = 0
) -> Decoded:
    """What fits none of `encodings` is damaged UTF-8, to which `errors` applies as in `bytes.decode`.

    With `scored_bytes`, the encoding in which that much looks most like text wins. Only UTF-16 without a BOM
    needs that, and it misreads short texts: "€5" in UTF-8 passes for UTF-16.
    """
    from charset_normalizer import from_bytes  # not before: the engine's core imports without it

    match = from_bytes(
        content, steps=1, chunk_size=scored_bytes, cp_isolation=list(encodings), preemptive_behaviour=False
    ).best()
    return Decoded(str(match), match.encoding) if match else Decoded(content.decode(errors=errors), UTF_8)
