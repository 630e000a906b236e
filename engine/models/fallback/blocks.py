"""The attention, the recurrent state and the feed-forward block that a config's usual keys describe."""

import math
from dataclasses import replace

from ....kernels.interface import Routing
from ....kernels.layouts import round_up
from ...checkpoint.config import Config
from ..architectures.qwen3_5 import gated_delta_net
from ..spec import MLA, MLP, Attention, GatedDeltaNet, MoE, Rope
from . import config_keys as keys
from .config_keys import size

_WIDEST_HEAD = 1 << 14
# An MLP with one of these has two matrices. Gemma's, which has three, names its own in `hidden_activation`.
_UNGATED = ("relu", "gelu", "xielu")


def attention(config: Config, hidden_size: int) -> Attention | MLA | None:
    heads = size(config, 0, *keys.HEADS, most=1024)
    if not heads or config.values.get("model_type") in ("mamba2", "xlstm"):  # whose heads are a state's
        return None
    head_dim = size(config, max(1, hidden_size // heads), *keys.HEAD_DIM, most=_WIDEST_HEAD)
    value_dim = size(config, head_dim, "v_head_dim", most=_WIDEST_HEAD)
    if rank := size(config, 0, "kv_lora_rank", most=_WIDEST_HEAD):
        nope_dim = size(config, head_dim, "qk_nope_head_dim", most=_WIDEST_HEAD)
        rope = Rope((1.0,) * (size(config, 0, "qk_rope_head_dim", most=_WIDEST_HEAD) // 2))
        return MLA(heads, rank, nope_dim, value_dim, 1.0, rope, size(config, 0, "q_lora_rank") or None, False)
    one = config.values.get("multi_query") is True and not config.values.get("new_decoder_architecture")
    kv_heads = 1 if one else size(config, heads, *keys.KV_HEADS, most=1024)
    # Keys of 192 numbers with values of 128 take what heads of 160 would, in the cache and in the weights.
    return Attention(heads, kv_heads, -(-(head_dim + value_dim) // 2), 1.0, Rope(()))


def with_index(mixer: Attention | MLA, config: Config) -> Attention | MLA:
    """Sparse attention also caches the keys by which its indexer chooses tokens."""
    width = size(config, 0, "index_head_dim", "indexer_head_dim", most=_WIDEST_HEAD)
    width //= size(config, 1, "indexer_compress_ratio")
    if isinstance(mixer, MLA):
        return replace(mixer, kv_lora_rank=mixer.kv_lora_rank + width)
    return replace(mixer, head_dim=mixer.head_dim + math.ceil(width / (2 * mixer.kv_heads)))


def convolution(config: Config, hidden_size: int) -> GatedDeltaNet:
    """It holds little but its last few inputs."""
    return GatedDeltaNet(1, 1, 1, hidden_size, _kernel_size(config))


def recurrence(config: Config, hidden_size: int) -> GatedDeltaNet:
    """Each group of a state-space layer holds as much as a Gated DeltaNet head of its sizes."""
    if config.has("linear_num_value_heads"):
        return gated_delta_net(config)
    if state := size(config, 0, *keys.STATE, most=_WIDEST_HEAD):
        heads = size(config, 0, "mamba_num_heads", most=1 << 12) * size(config, 0, "mamba_head_dim")
        expanded = hidden_size * size(config, 2, "expand", "mamba_expand", most=64)
        inner = size(config, heads or expanded, "mamba_d_ssm")
        groups = math.gcd(inner, size(config, 1, "n_groups", "mamba_n_groups", "mamba_ngroups", most=1024))
        return GatedDeltaNet(groups, groups, state, inner // groups, _kernel_size(config))
    if heads := size(config, 0, "linear_num_heads", *keys.HEADS, most=1024):
        usual = max(1, hidden_size // heads)
        head_dim = size(config, usual, "linear_head_dim", "head_dim", most=_WIDEST_HEAD)
        return GatedDeltaNet(heads, heads, head_dim, head_dim, _kernel_size(config))
    return convolution(config, hidden_size)


def _kernel_size(config: Config) -> int:
    return size(config, 4, "conv_kernel", "mamba_d_conv", "conv_L_cache", "linear_conv_kernel_dim", most=1024)


def dense(config: Config, hidden_size: int) -> MLP:
    width = size(config, 0, *keys.DENSE_SIZE, "block_ff_dim", *keys.MLP_SIZE)
    if width and config.values.get("block_auto_adjust_ff_dim") is True:  # as Meta's first Llama did
        width = int(2 * width // 3 * config.number("block_ffn_dim_multiplier", 1.0))
        width = round_up(width, size(config, 256, "block_multiple_of"))
    return MLP(width or (4 * hidden_size if not is_gated(config) else 8 * hidden_size // 3))


def experts(config: Config, hidden_size: int) -> MoE | None:
    if (count := size(config, 0, *keys.EXPERTS, most=1 << 16)) < 2 or config.values.get("is_moe") is False:
        return None
    each = size(config, dense(config, hidden_size).intermediate_size, *keys.EXPERT_SIZE, *keys.MLP_SIZE)
    # Llama 4 always has one shared expert, and is the family that has this key.
    shared = each * size(config, config.has("intermediate_size_mlp"), *keys.SHARED_EXPERTS, most=64)
    shared = size(config, shared, *keys.SHARED_SIZE)
    chosen = size(config, 2, *keys.CHOSEN, most=count)
    return MoE(count, chosen, each, Routing(renormalise=True), MLP(shared) if shared else None)


def is_gated(config: Config) -> bool:
    name = next((str(config.values[key]) for key in keys.ACTIVATION if config.has(key)), "silu")
    return (
        config.has("hidden_activation")
        or "gemma" in config.text("model_type", "")
        or not name.startswith(_UNGATED)
    )


def as_gated(block: MLP | MoE, config: Config, hidden_size: int) -> MLP | MoE:
    """A block of three matrices, each as wide as the model, that has as many weights as this one."""
    thirds = 3 if is_gated(config) else 2
    width = max(1, block.intermediate_size * thirds // 3)
    if isinstance(block, MLP):
        return MLP(width)
    width = max(1, width * size(config, hidden_size, "moe_latent_size") // hidden_size)
    shared = block.shared and MLP(max(1, block.shared.intermediate_size * thirds // 3))
    return replace(block, intermediate_size=width, shared=shared)
