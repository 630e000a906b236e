"""A model that our own engine cannot run: whether transformers can. transformers itself is not imported."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ...checkpoint.checkpoint import Checkpoint
from ...checkpoint.formats.hugging_face import HF
from ...checkpoint.quantisation import Quantisation
from ...errors import Unsupported
from ...installation import package_fix
from .weight_sizes import WeightSizes


@dataclass(frozen=True)
class Fallback:
    reason: str  # what our own engine lacks
    sizes: WeightSizes
    through_transformers: bool  # if not, nothing here can run it
    own_code: bool  # transformers has none for it, and the checkpoint's is trusted
    obstacle: Unsupported | None  # why it can only be planned
    guessed_layers: str = ""  # why its layers' kinds, and so its KV cache, are a guess
    guessed_weights: bool = False  # only its config gives their size, and we lack its architecture


def _tables() -> Path:
    package = find_spec("transformers")
    return (Path(package.origin or "").parent if package else Path()) / "models/auto/modeling_auto.py"


def installed_transformers() -> tuple[object, ...]:
    """Something that changes when transformers is upgraded."""
    try:
        return str(path := _tables()), path.stat().st_size, path.stat().st_mtime_ns
    except (OSError, ValueError):
        return ()


@cache
def _classes(task: str) -> dict[str, str] | None:
    """Importing transformers would take seconds, so its table is read. None if that cannot be done."""
    try:
        table = _tables().read_text("utf-8").partition(f"\nMODEL_FOR_{task}_MAPPING_NAMES = OrderedDict(")[2]
    except (OSError, ValueError):
        return None
    return dict(re.findall(r'\(\s*"([^"]+)",\s*"(\w+)"', table.partition("\n)")[0])) or None


def is_causal(architecture: str) -> bool:
    return architecture in (_classes("CAUSAL_LM") or ())


def is_multimodal(architecture: str) -> bool:
    return architecture in (_classes("IMAGE_TEXT_TO_TEXT") or ())


def loads_towers(architecture: str) -> bool:
    """Of some vision models transformers loads only the text model."""
    return not (_classes("CAUSAL_LM") or {}).get(architecture, "").endswith("ForCausalLM")


def needs_own_config(checkpoint: Checkpoint) -> bool:
    """Whether only the checkpoint's own code can read its config, in any engine built on transformers."""
    config, classes = checkpoint.config, _classes("CAUSAL_LM")
    known = classes is None or config.text("model_type") in classes
    return config.section("auto_map").has("AutoConfig") and not known


def refuse_encoders(checkpoint: Checkpoint, reason: str) -> None:
    config = checkpoint.config
    masked = config.text("model_type") in (_classes("MASKED_LM") or ())
    if (masked or config.boolean("is_encoder_decoder")) and not config.boolean("is_decoder"):
        kind = "an encoder with a decoder" if config.boolean("is_encoder_decoder") else "an encoder"
        raise Unsupported(
            f"{checkpoint.name} has {reason}, which is {kind} and cannot continue a text.",
            "Choose a causal language model, or for embeddings a BERT, an XLM-RoBERTa or a Qwen3.",
        )


def fallback(
    checkpoint: Checkpoint,
    reason: str,
    sizes: WeightSizes,
    quantisation: Quantisation | None,
    *,
    trusted: bool,
) -> Fallback:
    config, has, classes = checkpoint.config, f"{checkpoint.name} has {reason}", _classes("CAUSAL_LM")
    unlisted = classes is not None and config.text("model_type") not in classes
    if quantisation and quantisation.unreadable:
        obstacle = quantisation.refusal(checkpoint.name)
    elif unlisted and not config.section("auto_map").has("AutoModelForCausalLM"):
        obstacle = Unsupported(
            f"{has}, which neither snugllm nor the installed transformers runs as a causal language model.",
            package_fix("If the model is newer than that, run `pip install --upgrade transformers`."),
        )
    elif quantisation or checkpoint.selection.weights is not HF:
        form = f"quantised with {quantisation.method}" if quantisation else "in Mistral's format"
        form = "from GGUF" if checkpoint.is_gguf else form
        obstacle = Unsupported(
            f"{has}, which runs only through transformers, and so not {form}.",
            "Use its 16-bit original in Hugging Face's format.",
        )
    else:
        untrusted = Unsupported(
            f"{has}, which only its own Python code can run.",
            "If you have read that code and trust it, add --trust-remote-code.",
        )
        return Fallback(
            reason, sizes, True, unlisted and trusted, untrusted if unlisted and not trusted else None
        )
    return Fallback(reason, sizes, False, False, obstacle)
