"""Sizes and lengths, as people type and read them."""

import re
from decimal import Decimal

from .errors import BadSetting, brief

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d{1,18}(?:\.\d{0,18})?|\.\d{1,18})"


def parse_size(text: str) -> int:
    """`6GB` is decimal. `6GiB` and a bare `6g`, as in Docker, are binary."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?b?)|b?)", text.strip().lower())
    if not match:
        raise BadSetting(f"{brief(text)} is not a size.", "Write it like 6GiB, 6GB, 6g or 512MiB.")
    number, prefix, rest = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1000 if rest == "b" else 1024) ** power)


def parse_length(text: str) -> int:
    """As in vLLM, `8k` is 8,000 and `8K` is 8,192."""
    plain = re.sub(r"(?<=\d)[,_](?=\d{3}\b)", "", text.strip())
    match = re.fullmatch(rf"{_NUMBER}\s*([kKmM]?)", plain)
    scale = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
    if not match or (tokens := Decimal(match[1]) * scale[match[2]]) % 1:
        raise BadSetting(f"{brief(text)} is not a number of tokens.", "Write it like 8192, 8k or 8K.")
    return int(tokens)


def format_size(size_bytes: int) -> str:
    if size_bytes >= 1000 * MIB:
        return f"{size_bytes / GIB:.2f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / 1024:.0f} KiB" if size_bytes >= 1024 else f"{size_bytes} bytes"
