"""Puts a reasoning effort, and the switch for thinking, in the words that a chat template takes."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from .request import Effort

Values = dict[str, Any]
Shown = Callable[[Values], str]  # a trial prompt with these template variables, or nothing if it is refused

_SWITCH = "enable_thinking"
_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_WORDS_FOR_NONE = ("none", "no_think", "off")
# Other templates' switches: the variable, its value for off, and its value for on.
_SWITCHES = (
    ("thinking", False, True),
    ("reasoning", False, True),
    ("disable_reasoning", True, False),
    ("thinking_mode", "disabled", "enabled"),
    ("thinking_budget", 0, -1),
)


def nearest(effort: Effort, taken: Collection[Effort]) -> Effort | None:
    """The higher of two that are as near. Only a request for no thinking gets none."""
    place = list(Effort).index
    options = [each for each in taken if each != Effort.NONE or each == effort]
    return min(options, key=lambda each: (abs(place(each) - place(effort)), -place(each)), default=None)


@dataclass(frozen=True)
class ThinkingControls:
    efforts: Mapping[Effort, Values]
    switch: Mapping[bool, Values]  # what stands for `enable_thinking`, if the template does not read that

    def values(self, effort: Effort | None, given: Values) -> Values:
        """The request's own variables win."""
        switched = self.switch.get(on, {}) if isinstance(on := given.get(_SWITCH), bool) else {}
        return switched | (self.efforts.get(effort, {}) if effort else {}) | given


def probe_controls(shown: Shown, source: str) -> ThinkingControls:
    switch = _switch(shown, source)
    name = next((name for name in _VARIABLES if name in source), None)

    def at(word: str) -> str:
        on = word not in _WORDS_FOR_NONE
        return shown({_SWITCH: on, **switch.get(on, {}), str(name): word})

    words = _words(at) if name else {}
    return ThinkingControls({effort: {str(name): word} for effort, word in words.items()}, switch)


def _switch(shown: Shown, source: str) -> dict[bool, Values]:
    def matters(off: Values, on: Values) -> bool:
        return len({"", shown(off), shown(on)}) == 3

    if not matters({_SWITCH: False}, {_SWITCH: True}):
        for name, off, on in _SWITCHES:
            if name in source and matters({name: off}, {name: on}):
                return {False: {name: off}, True: {name: on}}
    return {}


def _words(at: Callable[[str], str]) -> dict[Effort, str]:
    """The template's word for each effort. It may refuse a word that it does not know, or ignore it."""
    unknown = at("TrialEffort")
    known = {effort: effort.value for effort in list(Effort)[1:] if at(effort.value) not in ("", unknown)}
    if for_none := next((word for word in _WORDS_FOR_NONE if at(word)), None):
        known[Effort.NONE] = for_none
    if not unknown:
        return {effort: known[found] for effort in Effort if (found := nearest(effort, known))}
    # An ignored word gives the template's default, which may be the nearest, but not to the top of the scale.
    top = [effort for effort in (Effort.HIGH, Effort.XHIGH, Effort.MAX) if effort in known]
    words = {effort: known.get(effort, effort.value) for effort in Effort}
    return words | {
        each: known[found] for each in (Effort.XHIGH, Effort.MAX) if (found := nearest(each, top))
    }
