"""Parses the words of a command line, or the keys of a config file, into options and their values."""

import difflib
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ...engine.errors import BadSetting
from .pasted import launcher, unquoted
from .vllm_flags import SHORT, Arity, only_tunes

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SHORTEST_ABBREVIATION = 10
_SWITCH_PREFIXES = ("--no-", "--enable-", "--disable-", "--use-", "--skip-")
_REPEATED = ("--image",)  # lists that take one word each time, so that MODEL may follow
_SLIP = 0.82  # a name that is this similar to one of ours is taken for a slip of the finger


@dataclass(frozen=True)
class GivenOption:
    flag: str  # in full, with dashes, and without `no-` unless it is unknown
    values: list[str]  # a switch has "true" or "false"
    keys: tuple[str, ...] = ()  # of `--flag.key.key`
    place: str = ""  # the file and line, if it came from a config file

    def error(self, message: str, fix: str) -> BadSetting:
        return BadSetting(f"{self.place}: {message}" if self.place else message, fix)


@dataclass
class CommandLine:
    positional: list[str] = field(default_factory=list)
    options: list[GivenOption] = field(default_factory=list)
    launcher: list[str] = field(default_factory=list)  # such as `vllm serve`
    scattered: bool = False  # an option stands between two positional words


@dataclass(frozen=True)
class KnownOptions:
    command: str
    arities: Mapping[str, Arity]  # without `no-`
    short: Mapping[str, str]
    elsewhere: Mapping[str, str]  # for the options of other commands, which command has each
    own: Collection[str]  # those that have an effect

    def split(self, words: Sequence[str]) -> CommandLine:
        line, rest = CommandLine(), deque(map(self._with_hyphens, words))
        options_before = 0  # the first positional word
        while rest:
            word = rest.popleft()
            options_before = options_before if line.positional else len(line.options)
            if word == "--":
                line.scattered |= bool(rest) and len(line.options) > options_before
                line.positional += rest
                break
            if word.startswith("-") and word != "-":
                line.options.append(self._take(word, rest, after_model=bool(line.positional)))
            elif re.fullmatch(r"[\s\\]+", word):  # the backslashes of a pasted multi-line command
                continue
            elif not line.positional and (found := launcher(pasted := [*self._unquoted(word), *rest])):
                line.launcher += found
                rest = deque(pasted[len(found) :])
            else:
                line.scattered |= len(line.options) > options_before
                line.positional.append(word)
        return line

    def _unquoted(self, word: str) -> list[str]:
        """For `chat`, words in quotes are more likely a question about vLLM than a command."""
        return [word] if self.command == "chat" else unquoted(word)

    def _with_hyphens(self, word: str) -> str:
        """Blogs and word processors turn the two hyphens of a flag into a dash."""
        mended = re.sub(r"^[\N{EN DASH}\N{EM DASH}]-?", "--", word)
        return mended if self._resolve(mended.partition("=")[0])[0] in self.arities else word

    def _take(self, word: str, rest: deque[str], *, after_model: bool) -> GivenOption:
        name, equals, attached = word.partition("=")
        if self._has_attached_value(name):
            name, equals, attached = word[:2], "=", word[2:]
        if equals:
            return self.option(name, [attached])
        if not (arity := self.arities.get(flag := self._resolve(name)[0])):
            return self.option(name, _values_of_unknown(flag, rest, after_model=after_model))
        if arity == "switch":  # older versions of vLLM took a value after some
            has_value = rest and rest[0].lower() in ("true", "false")
            return self.option(name, [rest.popleft() if has_value else "true"])
        values = [rest.popleft()] if rest and not self._is_long(rest[0]) else []
        while arity == "many" and flag not in _REPEATED and rest and not rest[0].startswith("-"):
            values.append(rest.popleft())
        while name == "--device" and rest and re.fullmatch(r"(cuda:)?[0-9]+,?", rest[0]):  # cuda:0, cuda:1
            values.append(rest.popleft())
        return self.option(name, values)

    def _has_attached_value(self, name: str) -> bool:
        """True of `-O3` and `-qint4`. Not of `-host`, since `-h` takes no value, nor of `-quantization`."""
        shorts = {*SHORT, *self.short}
        if name[:2] not in shorts or name.partition(".")[0] in shorts or self._is_long(f"-{name}"):
            return False
        return self.arities.get(self._resolve(name[:2])[0]) != "switch"

    def _is_long(self, word: str) -> bool:
        """Whether it is an option of ours, rather than a value that begins with dashes."""
        name = word.partition("=")[0].replace("_", "-")
        return name in self.arities or name.replace("--no-", "--", 1) in self.arities

    def option(self, name: str, values: list[str], place: str = "") -> GivenOption:
        flag, negated = self._resolve(name)
        if flag not in self.arities:
            return GivenOption(flag, values, place=place)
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

    def _resolve(self, name: str) -> tuple[str, bool]:
        """The flag, which may be unknown, and whether it was negated."""
        name = name.partition(".")[0]
        flag = self.short.get(name) or SHORT.get(name) or name.lower().replace("_", "-")
        if flag in self.arities:
            return flag, False
        if self.arities.get(positive := re.sub("^--no-", "--", flag)) == "switch":
            return positive, True
        longer = [known for known in self.arities if known.startswith(flag)]
        if len(longer) == 1 and len(flag) >= _SHORTEST_ABBREVIATION and flag not in self.elsewhere:
            return longer[0], False  # as argparse allows
        return flag, False

    def can_ignore(self, unknown: str) -> bool:
        """Whether it only tunes vLLM, and is no misspelling of an option that has an effect."""
        name = unknown.replace("--no-", "--", 1)[:60]
        return only_tunes(unknown) and not difflib.get_close_matches(name, self.own, 1, _SLIP)

    def refusal(self, unknown: GivenOption) -> BadSetting:
        message = f"`llm {self.command}` has no option {unknown.flag[:60]}."
        return unknown.error(message, self._suggestion(unknown.flag))

    def _suggestion(self, flag: str) -> str:
        if flag in self.elsewhere:
            return f"It is an option of `llm {self.elsewhere[flag]}`."
        longer = [known for known in self.arities if known.startswith(flag)]
        close = difflib.get_close_matches(flag[:60], self.arities, 1, 0.75) or longer[:3] * (len(flag) > 4)
        return f"Did you mean {' or '.join(close)}?" if close else f"See `llm {self.command} --help`."


def _values_of_unknown(flag: str, rest: deque[str], *, after_model: bool) -> list[str]:
    """All the words up to the next option. While MODEL may be among them, as few as its name suggests."""
    values: list[str] = []
    while rest and not re.match(r"-(-|[A-Za-z])", rest[0]):
        is_plain = re.fullmatch(r"true|false|-?[0-9.]+", rest[0].lower())
        if not (after_model or is_plain) and (values or flag.startswith(_SWITCH_PREFIXES)):
            break
        values.append(rest.popleft())
    return values
