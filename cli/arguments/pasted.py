"""Recognises what comes with a pasted vLLM command: the words that start vLLM, and a shell's quotes."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.(\w+\.)?api_server")
_IMAGE = re.compile(r"(\S+/)?vllm-openai\S*")


def launcher(words: Sequence[str]) -> list[str]:
    """The first words, up to vLLM's own arguments, as in `X=1 uv run vllm serve`. Empty if they lack vLLM."""
    in_container = bool({"docker", "podman"}.intersection(words))
    length = 0
    for index, word in enumerate(words):
        before = words[index - 1].rpartition("/")[2] if index else ""
        if (before, word) == ("vllm", "serve") or (before == "-m" and _SERVER_MODULE.fullmatch(word)):
            return list(words[: index + 1])
        if in_container and not length and before != "--name" and _IMAGE.fullmatch(word):
            length = index + 1  # unless the container is given a command
    return list(words[:length])


def only_starts_vllm(launcher: Sequence[str]) -> bool:
    """Whether it has no variable and no option of a container, which could hold a key or choose the GPUs."""
    return all(word == "-m" or not re.match(r"-|\w+=", word) for word in launcher)


def unquoted(word: str) -> list[str]:
    """The words of a whole command that was given as one. Any other word stays whole."""
    with suppress(ValueError):
        words = [each.strip() for each in shlex.split(word) if each.strip()]
        if launcher(words):
            return words
    return [word]
