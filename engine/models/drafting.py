"""Where the settings ask for draft tokens to come from. It reads our own options and vLLM's."""

import re
from dataclasses import dataclass, replace

from ..errors import BadSetting, brief
from ..events import Notice
from ..settings import Settings

MOST_DRAFT_TOKENS = 7
_KEYS = ("method", "model", "quantization", "revision", "num_speculative_tokens")
_SPECULATORS = re.compile("eagle|medusa|dflash|speculator", re.IGNORECASE)  # heads that vLLM knows by name


@dataclass(frozen=True)
class Drafting:
    """N-grams are always looked up, unless speculation is off."""

    asked: bool = False  # and so it is on, whatever the backend's default
    draft: Settings | None = None
    allows_mtp: bool = True
    asks_for_mtp: bool = False
    most_tokens: int = MOST_DRAFT_TOKENS
    notices: tuple[Notice, ...] = ()


def drafting_of(settings: Settings) -> Drafting:
    given = settings.speculative_config if isinstance(settings.speculative_config, dict) else {}
    config = {key: value for key, value in given.items() if value is not None}
    if settings.speculation is False and settings.draft_model:
        raise BadSetting("--no-speculation and --draft-model contradict each other.", "Give one.")
    if settings.speculation is False and config:
        return Drafting(notices=(_unused("--speculative-config has no effect with --no-speculation."),))
    notices = [
        _unused(f"{brief(key)} in --speculative-config has no effect.") for key in config if key not in _KEYS
    ]
    most = config.get("num_speculative_tokens", MOST_DRAFT_TOKENS)
    if type(most) is not int or most < 1:
        raise BadSetting(f"num_speculative_tokens is {brief(most)}.", "Give a whole number from 1.")
    if most > MOST_DRAFT_TOKENS:
        notices.append(
            _unused(f"A step has at most {MOST_DRAFT_TOKENS} draft tokens for a reply, not {most}.")
        )
    model, method = config.get("model"), _method(config)
    if method not in ("", "draft_model", "mtp", "ngram"):
        fix = "It has n-grams, MTP heads and draft models."
        notices.append(_unused(f"snugllm lacks the speculative method {brief(method)}.", fix))
    if method == "draft_model" and settings.draft_model and model:
        raise BadSetting("--draft-model and --speculative-config both name a draft model.", "Give one.")
    name = settings.draft_model or (model if method == "draft_model" else None)
    if not name and (settings.draft_quantization or method == "draft_model"):
        raise BadSetting("No draft model is named.", "Add --draft-model MODEL.")
    found = Drafting(
        asked=bool(name or config),
        allows_mtp=not name and method != "ngram",
        asks_for_mtp=method == "mtp",
        most_tokens=min(most, MOST_DRAFT_TOKENS),
        notices=tuple(notices),
    )
    if not name:
        return found
    quantization = settings.draft_quantization or config.get("quantization")
    return replace(found, draft=Settings(name, quantization=quantization, revision=config.get("revision")))


def _method(config: dict[str, object]) -> str:
    method, model = str(config.get("method") or "").lower(), str(config.get("model") or "")
    if method.endswith("mtp") or (not method and model.lower() == "mtp"):
        return "mtp"
    if method.startswith("ngram") or (not method and model.strip("[]") == "ngram"):
        return "ngram"
    speculator = _SPECULATORS.search(model)
    return method or (speculator[0].lower() if speculator else "draft_model" * bool(model))


def _unused(message: str, fix: str = "") -> Notice:
    return Notice("unused_option", "info", message, fix)
