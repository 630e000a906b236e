"""Rewrites a command line with vLLM's spellings, flags and config file into one that Typer parses."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from ...engine.errors import BadSetting, brief
from ...engine.events import Notice
from ...engine.settings import JSON_SETTINGS, TEXT_SETTINGS, Settings, checked_setting, refuse_all
from ...engine.settings import flag as flag_of
from .numeric import bad_number
from .pasted import only_starts_vllm
from .vllm_flags import (
    LLAMA_CPP_ONLY,
    MAY_REPEAT,
    OVERRIDES,
    SAME_FILES,
    SILENCERS,
    TASK_FLAGS,
    VARIABLES,
    VLLM_ONLY,
    Arity,
)
from .words import GivenOption, KnownOptions

if TYPE_CHECKING:
    from ...engine.planning.lineup import Listed

_JSON_LISTS = ("--allowed-origins", "--allowed-hosts")
# Flags that say one thing in different ways. Typing either replaces both in a config file.
_ALTERNATIVES = ({"--gpu-memory-utilization", "--memory-limit"}, {"--offload", "--cpu-offload-gb"})
_FOREIGN = VLLM_ONLY | LLAMA_CPP_ONLY
_TAKE_VLLMS_FLAGS = ("serve", "doctor")


@dataclass(frozen=True)
class ConfigModels:
    """The config file's `models` list, which the command gets as its context's `obj`."""

    path: str
    listed: "list[Listed]"


@dataclass
class Translation:
    words: list[str]
    notices: list[Notice] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # for the environment
    refusals: list[BadSetting] = field(default_factory=list)
    config: ConfigModels | None = None

    def note(self, message: str) -> None:
        self.notices.append(Notice("unused_option", "info", message))


def translate(words: Sequence[str], commands: Mapping[str, Any]) -> Translation:
    """`commands` are Typer's, by name. A line that names none of them is returned unchanged."""
    if not words or words[0] not in commands:
        return Translation(list(words))
    name, *rest = words
    if "--help" in rest or rest[-1:] == ["-h"]:  # even if the rest of the line is invalid
        return Translation([name, "--help"])
    known, own = _known_options(name, commands), _flags(commands[name])
    line, result = known.split(rest), Translation([name])
    _judge_launcher(line.launcher, result)
    options = [*(GivenOption("--model", [word]) for word in line.positional), *line.options]
    options = _with_one_task(_with_config(options, known, result))
    for setting in JSON_SETTINGS:
        options = _with_parts_merged(options, flag_of(setting))

    last = {given.flag: given for given in options}
    for given in options:
        arity = known.arities.get(given.flag)
        if given.flag != "--model" and (arity == "many" or given is last[given.flag]):
            if arity is None:
                _judge_unknown(given, known, result)
            elif given.flag in own or _negative(given.flag) in own:
                result.refusals += bad_number(given, commands[name])
                _pass_on(given, arity, own, result)
            elif given.flag in _FOREIGN or given.flag in VARIABLES:
                _ignore_or_refuse(given, last, result)
    if result.refusals:
        refuse_all([*result.refusals, *_bad_values(commands[name], result.words[1:])])
    models = list(dict.fromkeys(given.values[0] for given in options if given.flag == "--model"))
    if name not in _TAKE_VLLMS_FLAGS or line.scattered or not set(models) <= set(line.positional):
        _check_one(models, takes_several=name in _TAKE_VLLMS_FLAGS)
    if not (result.config or "--on-demand" in last):
        _check_lists(options, known)
    if name == "chat" and "--model" in last and _is_sentence(last["--model"].values[0]):
        fix = "To ask that, put -p before it. Otherwise check the path."
        raise BadSetting(f"{brief(last['--model'].values[0])} is not a model.", fix)
    serving = _flags(commands["serve"]).keys() - own.keys() - {"--config"}
    if unused := [flag for flag in last if flag in serving]:
        result.note(f"The plan does not depend on {', '.join(unused)}.")
    if models:
        result.words += ["--", *models]
    return result


def _flags(command: Any) -> dict[str, Arity]:
    return {
        flag: "switch" if option.is_flag else "many" if option.multiple else "one"
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
        if flag.startswith("--")
    } | {"--help": "switch"}


def _negative(flag: str) -> str:
    return flag.replace("--", "--no-", 1)


def _known_options(name: str, commands: Mapping[str, Any]) -> KnownOptions:
    arities: dict[str, Arity] = {"--model": "one"}
    arities |= {flag: row.arity for flag, row in LLAMA_CPP_ONLY.items()}
    if name in _TAKE_VLLMS_FLAGS:
        arities |= {flag: row.arity for flag, row in VLLM_ONLY.items()} | _flags(commands["serve"])
        arities |= dict.fromkeys((*OVERRIDES, *VARIABLES, *TASK_FLAGS), "one")
    arities |= _flags(commands[name])
    spellings = [option.opts for option in commands[name].params]
    short = {flag: max(flags, key=len) for flags in spellings for flag in flags if len(flag) == 2}
    elsewhere = dict.fromkeys(VLLM_ONLY, "serve")
    elsewhere |= {flag: other for other in reversed(list(commands)) for flag in _flags(commands[other])}
    positive = {flag.replace("--no-", "--", 1): arity for flag, arity in arities.items()}
    own = [flag.replace("--no-", "--", 1) for command in commands.values() for flag in _flags(command)]
    return KnownOptions(name, positive, short | {"-h": "--help", "-hf": "--model"}, elsewhere, own)


def _judge_launcher(launcher: list[str], result: Translation) -> None:
    """The words are not quoted, since they often hold a token."""
    if only_starts_vllm(launcher):
        return
    what = "the variables and options that come before vLLM's own arguments"
    if result.words[0] == "doctor":
        result.note(f"The plan leaves out {what}.")
    else:
        fix = f"Set any variable before `llm {result.words[0]}`, and leave out the rest."
        result.refusals.append(BadSetting(f"`llm {result.words[0]}` cannot honour {what}.", fix))


def _check_one(models: list[str], *, takes_several: bool) -> None:
    """Several must stand side by side. A word after an option is more likely the rest of its value."""
    if len(models) > 1:
        lead = "Give one MODEL, or several side by side" if takes_several else "Give one MODEL"
        fix = f"{lead}, and put quotes around a value that has spaces."
        first, second = map(brief, models[:2])
        raise BadSetting(f"{second} belongs to no option, and the model is {first}.", fix)


def _is_sentence(model: str) -> bool:
    """Other tools take the prompt where `llm chat` takes the model."""
    is_path = "/" in model or "\\" in model or model.strip().lower().endswith(".gguf")
    return len(model.split()) > 2 and not is_path and not os.path.exists(model)


def _check_lists(options: list[GivenOption], known: KnownOptions) -> None:
    if any(given.flag == "--model" for given in options):
        return
    for given in options:
        if len(given.values) > (given.flag in known.arities) and not given.place:
            raise BadSetting(
                f"No MODEL is named, and {given.flag} may have taken it as another value.",
                "Put MODEL before the options, or repeat the flag before each value.",
            )


def _with_config(options: list[GivenOption], known: KnownOptions, result: Translation) -> list[GivenOption]:
    """As in vLLM, an option on the command line replaces the file's."""
    files = [given.values[0] for given in options if given.flag == "--config"]
    if not files:
        return options
    if len(files) > 1:
        raise BadSetting("--config is given twice.", "Give one file.")
    from .config_file import read_config

    saved: dict[tuple[str, ...], GivenOption] = {}
    for entry in read_config(files[0]):
        if entry.key == "models":
            from .model_list import listed_model

            listed = [listed_model(each, known) for each in entry.models]
            result.config = ConfigModels(files[0], listed) if listed else None
            continue
        key = entry.key.strip().removeprefix("--")
        given = known.option(f"--{key}", entry.values, entry.place)
        if given.flag in ("--config", "--help"):
            raise given.error(f"{given.flag} cannot be used in a file.", "Leave it out.")
        if (given.flag, *given.keys) in saved:
            result.note(f"{entry.place}: {key} is set again, and this replaces the earlier value.")
        saved[given.flag, *given.keys] = given
    typed = {given.flag for given in options if not given.keys}
    typed = typed.union(*(group for group in _ALTERNATIVES if typed & group))
    kept = [given for given in saved.values() if given.flag not in typed]
    return kept + [given for given in options if given.flag != "--config"]


def _with_one_task(options: list[GivenOption]) -> list[GivenOption]:
    """Of vLLM's flags for the task, the most exact that says anything."""
    said = [
        each for each in options if each.flag in TASK_FLAGS and each.values[0].lower() not in ("auto", "none")
    ]
    chosen = sorted(said, key=lambda each: TASK_FLAGS.index(each.flag))[-1:]
    others = [each for each in options if each.flag not in TASK_FLAGS]
    return [*others, *(replace(each, flag="--task") for each in chosen)]


def _with_parts_merged(options: list[GivenOption], flag: str) -> list[GivenOption]:
    """`--rope-theta 5` and `--hf-overrides.rope_theta 5` are parts of one JSON object."""
    parts, others = list[GivenOption](), list[GivenOption]()
    for given in options:
        if given.flag in OVERRIDES:
            whole, key = OVERRIDES[given.flag]
            given = replace(given, flag=whole, keys=(key, *given.keys))
        (parts if given.flag == flag else others).append(given)
    if not any(given.keys for given in parts):
        return options
    merged: dict[str, Any] = {}
    for given in sorted(parts, key=lambda given: bool(given.keys)):
        *path, leaf = "all", *given.keys
        holder = merged
        for key in path:
            holder = holder.setdefault(key, {})
            if not isinstance(holder, dict):
                raise given.error(f"{flag} has no object to put {brief(leaf)} in.", "Give JSON.")
        # vLLM's name for n-grams, [ngram], only looks like JSON.
        holder[leaf] = given.values[0] if leaf == "model" and given.values else _json_or_text(given)
    return [*others, GivenOption(flag, [json.dumps(merged["all"])])]


def _json_or_text(given: GivenOption) -> Any:
    if given.values[0] in ("True", "False"):  # as text, both would be true to a template
        return given.values[0] == "True"
    try:
        return json.loads(given.values[0])
    except (ValueError, RecursionError) as error:
        if given.values[0].lstrip().startswith(("{", "[")):
            fix = "Put it in single quotes, with double quotes inside."
            raise given.error(f"{brief(given.values[0])} is not JSON: {error}.", fix) from None
        return given.values[0]


def _pass_on(given: GivenOption, arity: Arity, own: Mapping[str, Arity], result: Translation) -> None:
    flag, values = given.flag, given.values
    if given.keys:
        raise given.error(f"{flag} has no part called {brief(given.keys[0])}.", "Give it whole.")
    if arity == "switch":  # a form that the command lacks is its default, so it is dropped
        spelled = flag if values == ["true"] else _negative(flag)
        result.words += [spelled] * (spelled in own)
    elif values[0].lower() in SAME_FILES.get(flag, ()):
        result.note(f"{flag} {values[0]} has no effect here: snugllm's own loader reads the same files.")
    elif flag == "--kv-cache-dtype" and re.fullmatch(r"fp8_(?!e4m3$)\w+", values[0].lower()):
        result.note(f"{flag} {values[0]} is taken as fp8: the FP8 KV cache here is always e4m3.")
        result.words.append(f"{flag}=fp8")
    else:
        listed = [item for value in values for item in _items(value)] if flag in _JSON_LISTS else values
        result.words += [f"{flag}={value}" for value in listed]


def _items(value: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(value), list):
            return [str(item) for item in items]
    return [value]


def _ignore_or_refuse(given: GivenOption, last: Mapping[str, GivenOption], result: Translation) -> None:
    flag = given.flag
    if flag in VARIABLES:
        result.variables[VARIABLES[flag]] = given.values[0]
        return
    if given.values[0].lower() in SILENCERS.get(flag, ()) and result.words[0] == "serve":
        result.words.append("--disable-log-requests")
        return
    row, repeated = _FOREIGN[flag], last.get(MAY_REPEAT.get(flag, ""))
    shown = _negative(flag) if row.arity == "switch" and given.values == ["false"] else flag
    if row.harmless(given.values) or (repeated and repeated.values == given.values):
        result.note(f"{shown} has no effect here: {row.reason}.")
    elif result.words[0] == "doctor":
        message = f"The plan leaves out {flag}, and `llm serve` would refuse it: {row.reason}."
        result.notices.append(Notice("unused_option", "warning", message, row.fix * (flag in LLAMA_CPP_ONLY)))
    else:
        result.refusals.append(given.error(f"{flag} cannot be honoured: {row.reason}.", row.fix))


def _judge_unknown(given: GivenOption, known: KnownOptions, result: Translation) -> None:
    if known.command in _TAKE_VLLMS_FLAGS and known.can_ignore(given.flag):
        result.note(f"{given.flag[:60]} has no effect here: by its name, it only tunes vLLM's own workings.")
    else:
        result.refusals.append(known.refusal(given))


def _bad_values(command: Any, words: list[str]) -> Iterator[BadSetting]:
    """What would be refused on the next try, whatever the model."""
    from ...engine.text.options import text_option_errors

    given = command.make_context(command.name, list(words), resilient_parsing=True).params
    sound = {}
    for name in (setting.name for setting in fields(Settings) if given.get(setting.name) is not None):
        try:
            checked_setting(name, given[name])
            sound[name] = given[name]
        except BadSetting as error:
            yield error
    yield from text_option_errors(
        Settings("model", **{name: sound[name] for name in TEXT_SETTINGS if name in sound})
    )
