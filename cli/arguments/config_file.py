"""vLLM's `--config` file: a YAML mapping from options to their values."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from ...engine.decoding import decode_text
from ...engine.errors import BadSetting

_MOST_BYTES = 256 << 10
_MOST_VALUES = 10_000  # once aliases are expanded
_DEEPEST = 16
_EXAMPLE = "Write an option a line, as in `max-model-len: 8192`."


@dataclass(frozen=True)
class ConfigEntry:
    key: str
    values: list[str]  # as they would be typed
    place: str
    models: tuple[list["ConfigEntry"], ...] = ()  # the entries of each, if the key is `models`


class _Loader(yaml.SafeLoader):
    """Stops early on a file that `_check_size` would refuse: nested brackets take quadratic time."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level > _DEEPEST or self.tokens_taken > 4 * _MOST_VALUES:
            raise RecursionError
        super().fetch_more_tokens()


# PyYAML would parse 1e6 as a string.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789"
)


def read_config(path: str) -> list[ConfigEntry]:
    text = _text(path)
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise BadSetting(f"{path} is not a mapping of options.", _EXAMPLE)
        _check_size(root, path)
        loader.flatten_mapping(root)
        return [entry for key, value in root.value for entry in _entries(loader, key, value, path)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadSetting(f"{path}{line}: {error.problem}.", _EXAMPLE) from None
    except yaml.YAMLError:
        raise BadSetting(f"{path} is not text.", _EXAMPLE) from None
    except RecursionError:
        raise _too_large(path) from None


def _text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadSetting(f"Cannot read {path}: {error.strerror}.", "Give --config a YAML file.") from None
    if len(content) > _MOST_BYTES:
        raise BadSetting(f"{path} is over {_MOST_BYTES >> 10} KiB.", "Give --config a YAML file of options.")
    try:
        return decode_text(content).text
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadSetting(f"{path}, line {line}: this is not UTF-8.", "Save the file as UTF-8.") from None


def _too_large(path: str) -> BadSetting:
    limits = f"{_MOST_VALUES:,} values or {_DEEPEST} levels"
    return BadSetting(f"{path} comes to more than {limits}.", "Look for an alias that repeats itself.")


def _check_size(root: yaml.Node, path: str) -> None:
    pending, seen = [(root, 0)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            seen += len(node.value) >> 6  # a long string counts as one value per 64 characters
        else:
            pairs = isinstance(node, yaml.MappingNode)
            children = [part for pair in node.value for part in pair] if pairs else node.value
            pending += [(child, depth + 1) for child in children]
            seen += len(children)
        if seen > _MOST_VALUES or depth > _DEEPEST:
            raise _too_large(path)


def _entries(loader: yaml.SafeLoader, key: yaml.Node, value: yaml.Node, path: str) -> Iterator[ConfigEntry]:
    """Yields nothing for an empty value, which leaves the option unset."""
    place = f"{path}, line {key.start_mark.line + 1}"
    if not isinstance(key, yaml.ScalarNode):
        raise BadSetting(f"{place}: this is not the name of an option.", _EXAMPLE)

    if key.value == "models":
        yield ConfigEntry(key.value, [], place, tuple(_models(loader, value, path, place)))
        return

    def typed(node: yaml.Node) -> str:
        # A scalar stays as it was written, or the commit 0123456 would become an octal number.
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        try:
            return json.dumps(loader.construct_object(node, deep=True))
        except (TypeError, ValueError, LookupError, AttributeError):  # a date, or a wrongly tagged scalar
            fix = "Put it in quotes if it is meant as text."
            raise BadSetting(f"{place}: {key.value} holds a value that JSON cannot.", fix) from None

    items = value.value if isinstance(value, yaml.SequenceNode) else [value]
    if values := [typed(item) for item in items if not item.tag.endswith(":null")]:
        yield ConfigEntry(key.value, values, place)


def _models(loader: yaml.SafeLoader, value: yaml.Node, path: str, place: str) -> Iterator[list[ConfigEntry]]:
    fix = "Write each as `- model: MODEL`, with its options on the lines below."
    if not isinstance(value, yaml.SequenceNode):
        raise BadSetting(f"{place}: models is not a list.", fix)
    for item in value.value:
        place = f"{path}, line {item.start_mark.line + 1}"
        if isinstance(item, yaml.ScalarNode):
            yield [ConfigEntry("model", [item.value], place)]
            continue
        entries = []
        if isinstance(item, yaml.MappingNode):
            loader.flatten_mapping(item)
            entries = [entry for key, inner in item.value for entry in _entries(loader, key, inner, path)]
        if not entries:
            raise BadSetting(f"{place}: this is not a model.", fix)
        yield entries
