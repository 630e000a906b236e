"""Plug-ins written for snugllm 0.1 use other names for some fields and methods. This keeps them working."""

from operator import attrgetter

_FIELDS = {
    "Work": {"head_size": "head_dim", "vocabulary": "vocab_size", "chosen": "experts_per_token"},
    "Matrix": {"coding": "quant"},
    "Batch": {"owners": "sequence_ids", "starts": "query_starts", "turns": "rope_positions"},
    "DeltaNetLayer": {"taps": "conv_weight", "recent": "conv_state"},
    "AttentionLayer": {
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


class FormerMembers:
    """A subclass may override a member, or call it through `super()`, by either name."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for names in _MEMBERS.items():
            owner = next((each for each in cls.__mro__ if vars(each).keys() & names), FormerMembers)
            if owner is cls or not issubclass(owner, FormerMembers):  # a mixin has only one of the names
                member = next(vars(owner)[name] for name in names if name in vars(owner))
                for name in names:
                    setattr(cls, name, member)


def add_former_fields(*classes: type) -> None:
    for owner in classes:
        for former, name in _FIELDS[owner.__name__].items():
            setattr(owner, former, property(attrgetter(name)))
