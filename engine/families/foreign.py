"""A model that only transformers can run, and a guess at its shape. transformers itself is not imported."""

import ast
import math
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ...kernels.interface import Routing
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.headers import FLOAT_TYPES
from ..errors import Unsupported
from .spec import Attention, Experts, FeedForward, Layer, ModelSpec, Rotary

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True)
class Foreign:
    reason: str  # what our own engine lacks
    parameters: int  # from the headers, or 0
    own_code: bool  # transformers has none for it


def _listed(family: str, task: str) -> bool | None:
    """Importing transformers would take seconds, so its table is read. None if that cannot be done."""
    package = find_spec("transformers")
    try:
        source = (Path(package.origin or "").parent if package else Path()) / "models/auto/modeling_auto.py"
        pattern = rf"^MODEL_FOR_{task}_MAPPING_NAMES = OrderedDict\((.*?)^\)"
        table = re.search(pattern, source.read_text(), re.M | re.S)
        return family in dict(ast.literal_eval(table[1].strip())) if table else None
    except (OSError, ValueError, SyntaxError):
        return None


def foreign(checkpoint: Checkpoint, reason: str, *, trust_remote_code: bool) -> Foreign:
    config, name = checkpoint.config, checkpoint.name
    own_code = _listed(config.text("model_type"), "CAUSAL_LM") is False
    if _listed(config.text("model_type"), "MASKED_LM") and not config.boolean("is_decoder"):
        raise Unsupported(
            f"{name} has {reason}, which is an encoder and cannot continue a text.",
            "Choose a causal language model.",
        )
    if own_code and not config.section("auto_map").has("AutoModelForCausalLM"):
        raise Unsupported(
            f"{name} has {reason}, which neither snugllm nor the installed transformers runs "
            "as a causal language model.",
            "If the model is newer than that, run `pip install --upgrade transformers`.",
        )
    if own_code and not trust_remote_code:
        raise Unsupported(
            f"{name} has {reason}, which only its own Python code can run.",
            "If you have read that code and trust it, add --trust-remote-code.",
        )
    floats = (tensor for tensor in checkpoint.tensors.values() if tensor.dtype in FLOAT_TYPES)
    return Foreign(reason, sum(math.prod(tensor.shape) for tensor in floats), own_code)


def likeness(whole: Config, asked_context: int | str | None) -> ModelSpec:
    """A Llama of about its size, in which every layer attends to the whole context."""
    config = whole.section("text_config") if whole.has("text_config") else whole

    def size(default: int, *keys: str, most: int = 1 << 20) -> int:
        values = (config.values.get(key) for key in keys)
        return next((value for value in values if type(value) is int and 0 < value <= most), default)

    unstated = asked_context if isinstance(asked_context, int) else _UNSTATED_CONTEXT
    width = size(4096, "hidden_size", "n_embd", "n_embed", "d_model", "dim")
    heads = size(
        1,
        "num_attention_heads",
        "n_head",
        "n_heads",
        "num_heads",
        "attention_heads",
        "decoder_attention_heads",
    )
    shared = config.values.get("multi_query") is True and not config.values.get("new_decoder_architecture")
    kv = 1 if shared else size(heads, "num_key_value_heads", "num_kv_heads")
    head_size = size(max(1, width // heads) if heads > 1 else 2, "head_dim")  # with no heads, it is recurrent
    mlp = FeedForward(size(8 * width // 3, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"))
    experts = Experts(
        size(0, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", most=4096),
        size(2, "num_experts_per_tok", "top_k_experts", most=64),
        size(mlp.width, "moe_intermediate_size", "expert_intermediate_size"),
        Routing(renormalise=True),
    )
    layer = Layer(Attention(heads, kv, head_size, 1.0, Rotary(())), experts if experts.count else mlp)
    return ModelSpec(
        architecture=whole.text("model_type"),
        vocabulary=config.integer("vocab_size"),
        width=width,
        layers=(layer,)
        * size(32, "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", most=1024),
        norm_epsilon=1e-6,
        tied_embeddings=whole.values.get("tie_word_embeddings") is not False,
        max_model_len=max(2, size(unstated, *_CONTEXT_KEYS, most=1 << 30)),
    )
