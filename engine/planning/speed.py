"""The expected speed of a stage, and what bounds it. The solver chooses among placements by it.

The constants are rules of thumb. `docs/internals/offloading.md` gives the method.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ...kernels.expert_cache import prefetches
from ...kernels.layouts import DTYPE_BYTES
from ..hardware.bandwidth import known_bytes_a_second
from .parts import DecoderPlanner
from .plan import Stage

PROMPT_TOKENS, _REPLY_TOKENS = 4096, 512  # of the request whose time is least in the plan that is chosen
_GPU_SHARE, _CPU_SHARE = 0.75, 0.65  # of the memory's bandwidth, that decoding reaches
_UNKNOWN_GPU_RATE, _UNKNOWN_RAM_RATE, _RAM_RATE_PER_CORE, _DISK_RATE = 400e9, 50e9, 12e9, 2e9
_GPU_PRODUCTS_PER_BYTE, _CORE_PRODUCTS_A_SECOND = 25, 50e9
_GPU_LAYER_SECONDS = 50e-6  # between its kernels
_CROSSING_SECONDS = 50e-6  # for the host to wait for a GPU, and start it again
# The hit rate is the cached share of the experts to this power: 1 for random routes, 0.2 in the best reports.
USUAL_LOCALITY = 0.5
LOCALITIES = (USUAL_LOCALITY, 1.0, 0.2)
# Beyond this share the misses fall in a straight line, so offloading yet more layers only takes RAM.
AMPLE_SHARE = 0.5


def _miss_rate(cached_share: float, locality: float) -> float:
    share = min(cached_share, AMPLE_SHARE)
    return float(1 - share**locality) * (1 - cached_share) / (1 - share)


class Cost(NamedTuple):
    """Seconds for each token."""

    decode_bound: str
    decode: float
    prefill_bound: str
    prefill: float


def request_seconds(costs: Iterable[Cost]) -> float:
    return sum(_REPLY_TOKENS * cost.decode + PROMPT_TOKENS * cost.prefill for cost in costs)


@dataclass(frozen=True)
class Speed:
    """For one reply. A bound is VRAM, RAM, PCIe or disk, or the arithmetic of the GPU or the CPU."""

    decode_tokens_per_second: float
    decode_bound: str
    prefill_tokens_per_second: float
    prefill_bound: str

    @classmethod
    def of(cls, costs: list[Cost]) -> "Speed":
        decode, prefill = dict[str, float](), dict[str, float]()
        for cost in costs:
            decode[cost.decode_bound] = decode.get(cost.decode_bound, 0) + cost.decode
            prefill[cost.prefill_bound] = prefill.get(cost.prefill_bound, 0) + cost.prefill
        slowest = (max(each, key=each.__getitem__) for each in (decode, prefill))
        return cls(1 / sum(decode.values()), next(slowest), 1 / sum(prefill.values()), next(slowest))


class StageTimer:
    """For the stages of one device. `host` runs a GPU's experts, if they are handed over."""

    def __init__(self, decoder: DecoderPlanner, host: "StageTimer | None", context_tokens: int) -> None:
        device, spec, self._sizes, self._host = decoder.device, decoder.spec, decoder.sizes, host
        rate, work, self._layers = known_bytes_a_second(device), decoder.footprint.work, len(spec.layers)
        self.rated = bool(rate)  # if not, its memory's bandwidth is a guess
        self._experts, self._chosen = work.experts, work.experts_per_token
        if device.kind == "cpu":
            threads = decoder.options.threads
            each_core = max(_RAM_RATE_PER_CORE, (rate or 0) / max(1, device.cores))
            self._read_rate = _CPU_SHARE * min(rate or _UNKNOWN_RAM_RATE, each_core * threads)
            self._product_rate, self._layer_seconds = _CORE_PRODUCTS_A_SECOND * threads, 0.0
            self._memory, self._arithmetic, self._link, self._link_rate = "RAM", "CPU", "disk", _DISK_RATE
        else:
            self._read_rate = _GPU_SHARE * (rate or _UNKNOWN_GPU_RATE)
            self._product_rate = _GPU_PRODUCTS_PER_BYTE * (rate or _UNKNOWN_GPU_RATE)
            self._layer_seconds, self._link_rate = _GPU_LAYER_SECONDS, float(device.link_bytes_a_second)
            self._memory, self._arithmetic, self._link = "VRAM", "GPU", "PCIe"
        number_bytes = DTYPE_BYTES[decoder.options.kv_cache_dtype]
        each = [
            min(context_tokens, x.sliding_window or context_tokens) * x.kv_cache_width for x in spec.mixers
        ]
        self._kv_bytes = [*accumulate((number_bytes * each[kind] for kind in spec.mixer_kinds), initial=0)]

    def costs(self, stage: Stage, step_tokens: int, locality: float = USUAL_LOCALITY) -> list[Cost]:
        sizes, first, end = self._sizes, stage.first_layer, stage.end_layer
        tokens, away = min(step_tokens, PROMPT_TOKENS), max(first, stage.offloaded_end)
        kept = away if stage.hands_over else first  # the first layer whose experts run here
        dense_bytes = (
            sizes.held_bytes[end] - sizes.held_bytes[first] + sizes.lm_head_bytes * (end == self._layers)
        )
        dense_bytes += self._kv_bytes[end] - self._kv_bytes[first]
        dense_bytes -= sizes.expert_bytes[end] - sizes.expert_bytes[first]
        here = self._cost(dense_bytes, sizes.products[end] - sizes.products[first], kept, end, tokens)
        waits = (end - first) * self._layer_seconds + _CROSSING_SECONDS * (not stage.embeds)
        here = here._replace(decode=here.decode + waits)
        if away == first:
            return [here]
        if not stage.expert_slots:
            assert self._host
            waits = (away - first) * _CROSSING_SECONDS
            return [
                here,
                self._host._cost(0, 0, first, away, tokens),
                Cost("PCIe", waits, "PCIe", waits / tokens),
            ]
        count, slots = sizes.experts[away] - sizes.experts[first], stage.expert_slots
        all_seconds = (sizes.home_bytes[away] - sizes.home_bytes[first]) / self._link_rate
        missed = all_seconds * self._used_share(1) * _miss_rate(slots / count, locality)
        # A prompt's misses take turns in two layers' worth of slots.
        uncached = 1 - max(0, slots - 2 * self._experts) / count
        copied = all_seconds * self._used_share(tokens) * uncached / tokens
        if not (self._host and prefetches(tokens * self._chosen, self._experts, slots)):
            return [here, Cost(self._link, missed, self._link, copied)]
        if copied > here.prefill:
            return [here._replace(prefill=0.0), Cost(self._link, missed, self._link, copied)]
        return [here, Cost(self._link, missed, self._link, 0.0)]

    def _used_share(self, tokens: int) -> float:
        """Of a layer's experts."""
        return 1 - (1 - self._chosen / self._experts) ** tokens if self._experts else 0.0

    def _cost(self, dense_bytes: int, products: int, first: int, end: int, tokens: int) -> Cost:
        """With the experts of those layers."""
        sizes = self._sizes
        expert_bytes = sizes.expert_bytes[end] - sizes.expert_bytes[first]
        decode = (dense_bytes + expert_bytes * self._used_share(1)) / self._read_rate
        reading = (dense_bytes + expert_bytes * self._used_share(tokens)) / self._read_rate / tokens
        computing = (
            products + sizes.expert_products[end] - sizes.expert_products[first]
        ) / self._product_rate
        bound = self._arithmetic if computing > reading else self._memory
        return Cost(self._memory, decode, bound, max(reading, computing))
