"""Parses the words of a command line, or the keys of a config file, into options and their values."""

import difflib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...engine.errors import BadSetting
from .vllm_flags import SHORT, Arity

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SHORTEST_ABBREVIATION = 10


@dataclass(frozen=True)
class GivenOption:
    flag: str  # in full, with dashes, and never with `no-`
    values: list[str]  # a switch has "true" or "false"
    keys: tuple[str, ...] = ()  # of `--flag.key.key`
    place: str = ""  # the file and line, if it came from a config file

    def error(self, message: str, fix: str) -> BadSetting:
        return BadSetting(f"{self.place}: {message}" if self.place else message, fix)


@dataclass(frozen=True)
class KnownOptions:
    command: str
    arities: Mapping[str, Arity]  # without `no-`
    short: Mapping[str, str]
    elsewhere: Mapping[str, str]  # for the options of other commands, which command has each

    def split(self, words: Sequence[str]) -> tuple[list[str], list[GivenOption]]:
        """Returns the positional arguments and the options."""
        loose: list[str] = []
        options: list[GivenOption] = []
        rest = deque(words)
        while rest:
            word = rest.popleft()
            if word == "--":
                return [*loose, *rest], options
            if word.startswith("-") and word != "-":
                options.append(self._take(word, rest))
            elif not re.fullmatch(r"[\s\\]+", word):  # skips the backslashes of a pasted multi-line command
                loose.append(word)
        return loose, options

    def _take(self, word: str, rest: deque[str]) -> GivenOption:
        name, equals, attached = word.partition("=")
        shorts = {*SHORT, *self.short}
        if word[:2] in shorts and name.partition(".")[0] not in shorts:
            name, equals, attached = word[:2], "=", word[2:]  # -O3
        if equals:
            return self.option(name, [attached])
        arity = self.arities[self._resolve(name, "")[0]]
        if arity == "switch":  # older versions of vLLM took a value after some
            has_value = rest and rest[0].lower() in ("true", "false")
            return self.option(name, [rest.popleft() if has_value else "true"])
        values = [rest.popleft()] if rest and not self._is_long(rest[0]) else []
        while arity == "many" and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        while name == "--device" and rest and re.fullmatch(r"(cuda:)?[0-9]+,?", rest[0]):  # cuda:0, cuda:1
            values.append(rest.popleft())
        return self.option(name, values)

    def _is_long(self, word: str) -> bool:
        """Whether it is an option of ours, rather than a value that begins with dashes."""
        name = word.partition("=")[0].replace("_", "-")
        return name in self.arities or name.replace("--no-", "--", 1) in self.arities

    def option(self, name: str, values: list[str], place: str = "") -> GivenOption:
        flag, negated = self._resolve(name, place)
        if flag == "--device" and values:
            values = [",".join(values)]
        given, arity = GivenOption(flag, values, tuple(name.split(".")[1:]), place), self.arities[flag]
        if not values:
            raise given.error(f"{flag} needs a value.", f"See `llm {self.command} --help`.")
        if len(values) > 1 and arity != "many":
            raise given.error(f"{flag} takes one value, not a list.", "Give one.")
        if arity != "switch":
            return given
        if values[0].lower() not in _TRUTH:
            raise given.error(f"{flag} is a switch.", "Give true or false.")
        return GivenOption(flag, [str(_TRUTH[values[0].lower()] != negated).lower()], given.keys, place)

    def _resolve(self, name: str, place: str) -> tuple[str, bool]:
        """The flag, and whether it was negated."""
        name = name.partition(".")[0]
        flag = self.short.get(name) or SHORT.get(name) or name.lower().replace("_", "-")
        if flag in self.arities:
            return flag, False
        if self.arities.get(positive := re.sub("^--no-", "--", flag)) == "switch":
            return positive, True
        longer = [known for known in self.arities if known.startswith(flag)]
        if len(longer) == 1 and len(flag) >= _SHORTEST_ABBREVIATION and flag not in self.elsewhere:
            return longer[0], False  # as argparse allows
        message = f"`llm {self.command}` has no option {name[:60]}."
        raise GivenOption(flag, [], place=place).error(message, self._suggestion(flag, longer))

    def _suggestion(self, flag: str, longer: list[str]) -> str:
        if flag in self.elsewhere:
            return f"It is an option of `llm {self.elsewhere[flag]}`."
        close = difflib.get_close_matches(flag[:60], self.arities, 1, 0.75) or longer[:3] * (len(flag) > 4)
        return f"Did you mean {' or '.join(close)}?" if close else f"See `llm {self.command} --help`."
