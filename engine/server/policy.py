"""Whom a server answers, and how much it takes on. Plain data, which imports no web library."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadSetting, brief

ANY = "*"
_HOST = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(:\d{1,5})?")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_HOST.pattern}|\*)|null")


@dataclass(frozen=True)
class Policy:
    """A lone string stands for a list of one."""

    model_names: Sequence[str] = ()  # by default, the model's own
    api_keys: Sequence[str] = field(default=(), repr=False)  # any one of them lets a client in
    allowed_hosts: Sequence[str] = ()  # beside this machine's own names; "*" is any
    allowed_origins: Sequence[str] = ()  # beside pages that this machine serves; "*" is any
    max_queue: int = 1024  # requests that may wait, beyond the plan's max_num_seqs
    keep_alive_seconds: float = 10  # of silence in a stream before a comment is sent; 0 is never

    def __post_init__(self) -> None:
        lists = {
            "model_names": _texts(self.model_names, "--served-model-name"),
            "api_keys": map(_key, _texts(self.api_keys, "--api-key")),
            "allowed_hosts": map(_host, _texts(self.allowed_hosts, "--allowed-hosts")),
            "allowed_origins": map(_origin, _texts(self.allowed_origins, "--allowed-origins")),
        }
        for name, values in lists.items():
            object.__setattr__(self, name, tuple(dict.fromkeys(values)))
        if not all(self.model_names):
            raise BadSetting("A served model name is empty.", "Give a name, or leave it out.")
        if type(self.max_queue) is not int or self.max_queue < 0:
            raise BadSetting(f"--max-queue is {brief(self.max_queue)}.", "Give a whole number of at least 0.")
        if type(self.keep_alive_seconds) not in (int, float) or not 0 <= self.keep_alive_seconds < math.inf:
            found = f"--keep-alive is {brief(self.keep_alive_seconds)}."
            raise BadSetting(found, "Give a number of seconds, or 0 for never.")


def host_name(authority: str) -> str | None:
    """What a Host header names, without its port or brackets. None if it is malformed."""
    found = _HOST.fullmatch(authority.lower())
    return found[1].strip("[]").removesuffix(".") if found else None


def _texts(values: Any, flag: str) -> list[str]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not all(isinstance(value, str) for value in listed):
        raise BadSetting(f"{flag} has a value that is not a text.", "Give a text, or a list of them.")
    return [value.strip() for value in listed]


def _key(key: str) -> str:
    if not key:
        raise BadSetting("The API key is empty, which would let everyone in.", "Give a key, or leave it out.")
    if not key.isprintable():
        raise BadSetting("The API key has a character that no header can carry.", "Give a printable key.")
    return key


def _host(host: str) -> str:
    name = ANY if host == ANY else host_name(host) or host_name(f"[{host}]")
    if not name:
        fix = "Give a name or an address, such as llm.example.com, or * for any."
        raise BadSetting(f"--allowed-hosts has {brief(host)}.", fix)
    return name


def _origin(origin: str) -> str:
    """As a browser spells it: in lower case, with no path and no default port."""
    plain = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))
    if plain != ANY and not _ORIGIN.fullmatch(plain):
        fix = "Give a scheme and a host, such as https://chat.example.com, or * for any."
        raise BadSetting(f"--allowed-origins has {brief(origin)}.", fix)
    return plain
