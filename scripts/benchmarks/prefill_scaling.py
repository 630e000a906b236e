"""Prefill time against length. If nothing grows faster than attention, the last column stays level."""

from typing import Any

from snugllm import Engine, Settings
from snugllm.engine.models.model import open_model

from .sides import alternate, heading, row
from .workload import MODEL, generator, prefill_seconds

LENGTHS = (512, 2000, 4000, 8000)


def prefill(model: str = MODEL, rounds: int = 5, **options: Any) -> None:
    settings = Settings(model, speculation=False, **options)
    mixers = [layer.mixer for layer in open_model(settings).spec.layers]
    each_pair = sum(2 * mixer.query_heads * mixer.head_dim for mixer in mixers)
    with Engine(settings) as engine:
        found = alternate(LENGTHS, rounds, lambda tokens: [prefill_seconds(generator(engine), tokens)])
    heading("Tokens", "Seconds", "Attention, beyond 512 tokens' share: G multiplications/s")
    for tokens, [seconds] in found.items():
        work = each_pair * tokens * (tokens - 512) / 2
        extra = seconds.median - found[512][0].median * tokens / 512
        row(f"{tokens:,}", seconds, f"{work / extra / 1e9:.0f}" if work else "")
