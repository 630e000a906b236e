"""Masks secrets in a log's text and shortens it, so that it is safe to show and to paste into a report."""

import re

_MOST_CHARACTERS = 400
_SECRETS = (
    r"\b(hf_|sk-|gh[pousr]_|github_pat_|AKIA)[A-Za-z0-9_-]{16,}",
    r"(://)[^\s/]{1,512}(?=@)",
    r"(?i)\b(bearer |authorization: basic )[\w.~+/=-]{6,}",
    r"(?i)(--(?:api[_-]key|hf[_-]token|token|password) )[^\s-]\S*",
    r"(?i)((?:(?:api|access|secret)[_-]?key|(?<![a-z])token|secret|password|signature|credential|[?&]sig|[?&]key)"
    r"""\\?['"]?(?:=|: ?(?=[\[\\'"])|: (?=\S{12}))\[?\\?['"]?)(?!None\b|True\b|False\b)[^\s'"&,)\]\\]+""",
)


def masked(text: str) -> str:
    text = "".join(x if x.isprintable() else " " for x in text)
    for secret in _SECRETS:
        text = re.sub(secret, r"\1***", text)
    return text


def quoted(line: str, opening: str = "") -> str:
    """The masked line or, if it is long, the part around `opening`."""
    text = " ".join(masked(line).split())
    found = re.search(" ?".join(map(re.escape, opening[:24])), text)
    start = found.start() - 40 if found and found.start() > _MOST_CHARACTERS // 2 < len(text) // 2 else 0
    end = start + _MOST_CHARACTERS
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
