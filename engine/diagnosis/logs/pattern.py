"""A failure pattern: the phrases that reveal a known failure, and templates for its cause and fix."""

import math
import re
from dataclasses import dataclass

from ...units import MIB, format_size
from .phrases import Values
from .quoting import masked

_CONTEXT_STEP = 256


@dataclass(frozen=True)
class FailurePattern:
    """In `cause` and `fix`, `[a|b]` is the first of a and b whose values the log gave, or nothing.

    `{name:size}` is a size, `{name:tenths}` has one decimal, and `{name:if}` is empty but must be known.
    """

    code: str
    signs: tuple[str, ...]  # phrases, any of which reveals the failure
    cause: str
    fix: str
    details: tuple[str, ...] = ()  # phrases near a sign that give values for the templates
    explains: tuple[str, ...] = ()  # codes of the patterns that are only symptoms of this one
    warns: bool = False  # it counts even in a warning
    vague: bool = False  # it names no cause, so an unknown error before it is a better lead
    needs: str = ""  # a fact without which its signs mean something else
    plannable: bool = False  # `llm doctor MODEL` has more to say


def worded(template: str, values: Values) -> str:
    def field(found: re.Match[str]) -> str:
        value = values[found[1]]
        if found[2] == "if":
            return ""
        if isinstance(value, str):
            return masked(value)
        if found[2] == "size":
            return format_size(max(0, int(value)))
        return format(value, ".1f" if found[2] == "tenths" else ".10g")

    def choice(found: re.Match[str]) -> str:
        known = (x for x in found[1].split("|") if values.keys() >= set(re.findall(r"\{(\w+)", x)))
        return next(known, "")

    return re.sub(r"\{(\w+)(?::(\w+))?\}", field, re.sub(r"\[([^\]]*)\]", choice, template))


def with_derived(given: Values, program: str | None) -> Values:
    """Adds the values that follow from a log's figures, for the templates of causes and fixes."""
    values = dict(given)
    n = {name: value for name, value in given.items() if isinstance(value, float) and value > 0}
    if program:  # "Ray Serve" is `ray` in a template, and "llama.cpp" is `llamacpp`
        values[program.split()[0].replace(".", "").lower()] = ""
        values["program"] = program
    if program in ("Ollama", "llama.cpp"):
        values["ggml"] = ""
    if n.get("gpus") == 1:
        values["one_gpu"] = ""
    if "held" not in n and n.keys() >= {"context", "needed", "available"}:
        held = n["context"] * (n["available"] - 6 * MIB) / n["needed"]  # both sizes are printed rounded
        if held >= _CONTEXT_STEP:
            values["held"] = held // _CONTEXT_STEP * _CONTEXT_STEP
    if n.keys() >= {"free_gib", "total_gib"}:
        values["total"] = n["total"] = n["total_gib"] * 1024 * MIB
        values["others"] = (n["total_gib"] - n["free_gib"]) * 1024 * MIB
        if (share := math.floor(100 * n["free_gib"] / n["total_gib"] - 0.5)) >= 10:
            values["free_share"] = share / 100
    if n.keys() >= {"total", "own"} and "free" in given:
        others = n["total"] - n["own"] - n.get("free", 0)
        if others >= n["total"] / 20:
            values["held_by_others"] = others
    if "share" in n:
        short = n.get("needed", 0) - n.get("available", 0)
        exact = "total" in n and short > 0
        more = short / n["total"] + 0.005 if exact else max(0.05, min(0.1, 0.9 - n["share"]))
        if n["share"] + more <= 0.9501:
            values["higher_share"] = math.ceil(100 * (n["share"] + more) - 1e-6) / 100
            if exact:
                values["enough_share"] = values["higher_share"]
        elif n["share"] > 0.94:
            values["high_share"] = n["share"]
        if n["share"] > 0.1:
            values["lower_share"] = round(min(0.9, n["share"] - 0.05), 2)
    if n.get("sequences", 0) >= 4:
        values["fewer_sequences"] = min(128, n["sequences"] // 4)
    if n.get("context", 0) >= 2048:
        values["half_context"] = n["context"] // 2
    if n.get("slots", 2) < 2:
        del values["slots"]
    if "driver" in n:  # 12080 is 12.8
        values["driver_cuda"] = f"{n['driver'] // 1000:.0f}.{n['driver'] % 1000 // 10:.0f}"
    if "heads" in n:
        values["divisors"] = ", ".join(str(size) for size in range(1, 17) if n["heads"] % size == 0)
    if n.get("status") in (401, 403):
        values["no_token" if n["status"] == 401 else "no_access"] = ""
    if "gemma" in str(given.get("model", "")).lower():
        values["gemma"] = ""
    if isinstance(library := given.get("library"), str):
        library = library.replace(" ", "")
        package = re.search(r"-packages/([A-Za-z_]+?)(?:_\d|_cuda|[/.])", library)
        values["package"] = package[1] if package else library.rpartition("/")[2].partition(".")[0]
    return values
