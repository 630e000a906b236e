"""The architectures that our engine knows, by their `model_type`."""

from collections.abc import Callable
from dataclasses import replace

from ...checkpoint.config import Config
from ...checkpoint.schemes import Tensors
from ...errors import NotNative, brief
from ..spec import ModelSpec
from .bert import bert, roberta
from .deepseek_v2 import deepseek_v2
from .deepseek_v3 import deepseek_v3
from .gemma2 import gemma2
from .gemma3 import gemma3
from .gemma4 import gemma4, gemma4_unified
from .glm4_moe import glm4_moe, glm4_moe_lite
from .gpt_oss import gpt_oss
from .llama import internlm3, iquestcoder, llama
from .mistral import ministral3, mistral, mixtral
from .phi3 import phi3
from .qwen2 import qwen2
from .qwen3 import qwen3, qwen3_moe
from .qwen3_5 import qwen3_5, qwen3_5_moe
from .qwen3_next import qwen3_next
from .qwen3_vl import qwen3_vl, qwen3_vl_moe

ENCODERS: dict[str, Callable[[Config], ModelSpec]] = {
    "bert": bert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), roberta),
}
# A model_type in config.json, and what reads such a config. To add an architecture, add its file and a line.
ARCHITECTURES: dict[str, Callable[[Config], ModelSpec]] = {
    "llama": llama,
    "internlm3": internlm3,
    "iquestcoder": iquestcoder,
    "mistral": mistral,
    "ministral": mistral,
    "ministral3": ministral3,
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl_text": qwen3_vl,
    "qwen3_vl_moe_text": qwen3_vl_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_next": qwen3_next,
    "phi3": phi3,
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "gemma3_text": gemma3,
    "gemma4_text": gemma4,
    "gemma4_unified_text": gemma4_unified,
    "gpt_oss": gpt_oss,
    **ENCODERS,
}
# These can be planned but not run: their specs have features that the runtime lacks.
PLANNED_ARCHITECTURES: dict[str, Callable[[Config], ModelSpec]] = {"gemma2": gemma2}
_TIED = "tie_word_embeddings"
# Vision models, and the text model that each holds unless it says otherwise.
_WRAPPERS = {"mistral3": "mistral", "idefics3": "llama", "smolvlm": "llama"} | {
    architecture: f"{architecture}_text"
    for architecture in (
        "gemma3",
        "gemma4",
        "gemma4_unified",
        "qwen3_vl",
        "qwen3_vl_moe",
        "qwen3_5",
        "qwen3_5_moe",
    )
}
# Keys that may ask for what our engine lacks, but change the size of nothing.
_SIZELESS = dict.fromkeys(
    (
        *("hidden_act", "hidden_activation", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
        *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
        *("topk_method", "scoring_func", "swiglu_limit", "swiglu_alpha"),
    )
)


def describe(config: Config, tensors: Tensors) -> ModelSpec:
    """Raises `NotNative` unless our engine can run it."""
    text = _text_config(config, tensors)
    if (architecture := text.text("model_type")) not in ARCHITECTURES:
        raise NotNative(f"the architecture {brief(config.text('model_type'))}")
    return replace(ARCHITECTURES[architecture](text), architecture=config.text("model_type"))


def known_shape(config: Config, tensors: Tensors) -> ModelSpec | None:
    """A spec that has the right sizes, for planning a model that our engine cannot run."""
    text = _text_config(config, tensors)
    if not (architecture := (ARCHITECTURES | PLANNED_ARCHITECTURES).get(text.text("model_type"))):
        return None
    try:
        spec = architecture(text)
    except NotNative:
        spec = architecture(text.overridden(**_SIZELESS))
    return replace(spec, architecture=config.text("model_type"))


def _text_config(config: Config, tensors: Tensors) -> Config:
    architecture = config.text("model_type")
    if architecture not in _WRAPPERS:
        return config
    text = config.section("text_config").with_defaults(model_type=_WRAPPERS[architecture])
    # Both levels may say whether the embeddings are tied, with defaults that may differ.
    tied = config.boolean(_TIED, architecture.startswith(("gemma", "mistral")))
    if tied != (inner := text.boolean(_TIED, architecture.startswith("gemma"))):
        tied = not any("lm_head." in name for name in tensors) if tensors else config.boolean(_TIED, inner)
    return text.overridden(tie_word_embeddings=tied)
