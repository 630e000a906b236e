"""The many names under which configs give a model's sizes."""

from ...checkpoint.config import Config
from ..architectures.common import MOST_LAYERS

TEXT_SECTIONS = ("text_config", "language_config", "llm_config")
HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim", "dim")
LAYERS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    *("decoder_layers", "num_transformer_layers"),
)
HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_query_heads"),
    *("attention_heads", "decoder_attention_heads", "num_heads"),
)
KV_HEADS = (
    *("num_key_value_heads", "num_kv_heads", "n_kv_heads", "kv_n_heads"),
    *("multi_query_group_num", "num_attention_groups"),
)
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
STATE = ("state_size", "mamba_d_state", "ssm_state_size", "d_state")
WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "attention_chunk_size")
MLP_SIZE = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim", "dff")
# In a mixture of experts, where `intermediate_size` may be an expert's.
DENSE_SIZE = (
    *("intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size"),
    *("first_dense_intermediate_size", "mlp_only_intermediate_size"),
)
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk", "moe_top_k")
EXPERT_SIZE = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert")
SHARED_SIZE = (
    *("shared_expert_intermediate_size", "shared_experts_intermediate_size"),
    *("shared_intermediate_size", "moe_shared_expert_intermediate_size"),
)
ACTIVATION = ("mlp_hidden_act", "hidden_act", "activation_function", "activation")


def size(config: Config, default: int, *keys: str, most: int = 1 << 20) -> int:
    """Under the first key that is set. 0 and -1 leave it unset; of a list, the largest counts."""
    for key in filter(config.has, keys):
        value = config.values[key]
        listed = value if isinstance(value, list) and 0 < len(value) <= MOST_LAYERS else [value]
        found = max(config.overridden(**{key: one}).integer(key, 0, least=-1, most=most) for one in listed)
        if found > 0:
            return found
    return default


def listed(config: Config, *keys: str) -> list[object] | None:
    """Under the first key that holds a list."""
    return next((config.values[key] for key in keys if isinstance(config.values.get(key), list)), None)
