"""Plug-ins written for snugllm 0.1 use other names for some fields and methods. This keeps them working."""

import abc
from operator import attrgetter

from .interface import AttentionLayer, Batch, DeltaNetLayer, Matrix
from .layouts import Work

_FIELDS = {
    Work: {"head_size": "head_dim", "vocabulary": "vocab_size", "chosen": "experts_per_token"},
    Matrix: {"coding": "quant"},
    Batch: {"owners": "sequence_ids", "starts": "query_starts", "turns": "rope_positions"},
    DeltaNetLayer: {"taps": "conv_weight", "recent": "conv_state"},
    AttentionLayer: {
        "queries": "query_heads",
        "kv": "kv_heads",
        "size": "head_dim",
        "value_size": "value_dim",
        "window": "sliding_window",
        "rotary": "rope",
        "latent": "kv_lora_rank",
        "borrows": "shares_kv",
    },
}
_MEMBERS = {"exchange": "mirror", "rotate_and_cache": "rope_and_cache", "trial_module": "self_test_module"}


def accept_former_names(plug_in: type) -> None:
    """`plug_in` is a subclass of `Layout` or `Backend`. What it overrides by a former name takes effect."""
    for owner, fields in _FIELDS.items():
        for former, name in fields.items():
            setattr(owner, former, property(attrgetter(name)))
    for owner in reversed(plug_in.__mro__):
        for former, name in _MEMBERS.items():
            if former in vars(owner):
                setattr(owner, name, vars(owner)[former])
            elif name in vars(owner):  # so that `super()` finds it
                setattr(owner, former, vars(owner)[name])
    abc.update_abstractmethods(plug_in)
