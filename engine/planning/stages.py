"""What a stage needs on its device, for a given capacity."""

from functools import cached_property, lru_cache
from itertools import accumulate

from ...kernels.layouts import round_up
from ..models.weights import Weight
from .buffers import PASSED_BUFFERS, expert_cache_buffers, kv_cache_buffers, stage_buffers, weight_buffers
from .layer_sizes import comes_first, slot_buffers, span_bytes, tied_lm_head
from .parts import DecoderPlanner
from .plan import ARENA_ALIGNMENT, Buffer, Capacity, Part, Stage, arena_sizes
from .vision import has_tower


class StagePlanner:
    """The solver asks about thousands of stages, so all but `part` take constant time."""

    def __init__(self, decoder: DecoderPlanner, capacity: Capacity, runtime_bytes: int) -> None:
        self.decoder, self.sizes, self.label = decoder, decoder.sizes, decoder.device.label
        self._spec, self._capacity, self._runtime_bytes = decoder.spec, capacity, runtime_bytes
        self.least_slots = decoder.footprint.work.experts  # a step may use all of a layer's
        each = [span_bytes(kv_cache_buffers(mixer, capacity, decoder.dtypes)) for mixer in self._spec.mixers]
        self._kv_cache_bytes = [*accumulate((each[kind] for kind in self._spec.mixer_kinds), initial=0)]
        self._mtp_buffers = [*decoder.mtp_buffers(capacity)]
        self._mtp_bytes, self._draft_bytes = _size_bytes(self._mtp_buffers), decoder.draft_bytes(capacity)
        self._vision_bytes = _size_bytes([*decoder.vision_buffers(capacity, summed=True)])
        whole = [*decoder.step_buffers(capacity)]
        self._step_buffers = {
            hands_over: [*stage_buffers(self._spec, whole, capacity.step_tokens, hands_over=hands_over)]
            for hands_over in (False, True)
        }
        self._step_bytes = {mode: _size_bytes(buffers) for mode, buffers in self._step_buffers.items()}

    def weights_bytes(self, stage: Stage) -> int:
        """Without the expert cache, or the arena's alignment."""
        sizes, first, end = self.sizes, stage.first_layer, stage.end_layer
        size_bytes = sizes.held_bytes[end] - sizes.held_bytes[first] + sizes.first_bytes * stage.embeds
        if end == len(self._spec.layers):
            size_bytes += sizes.last_bytes + sizes.tied_bytes * (not stage.embeds)
        if stage.offloaded_end > first:
            away = sizes.cached_bytes if stage.expert_slots else sizes.expert_bytes
            size_bytes -= away[stage.offloaded_end] - away[first]
        return size_bytes

    def total_bytes(self, stage: Stage) -> int:
        cache_bytes = stage.expert_slots and _cache_bytes(*self._cache_sizes(stage))
        return round_up(self.weights_bytes(stage), ARENA_ALIGNMENT) + cache_bytes + self._other_bytes(stage)

    def most_slots(self, stage: Stage, budget_bytes: int) -> int:
        """For a stage that has an expert cache."""
        spare_bytes = budget_bytes - self.weights_bytes(stage) - self._other_bytes(stage)
        experts = self.sizes.experts[stage.offloaded_end] - self.sizes.experts[stage.first_layer]
        return min(experts, (spare_bytes - self._bookkeeping_bytes) // self.sizes.slot_bytes)

    @cached_property
    def mirrored_bytes(self) -> dict[bool, int]:
        """The pinned RAM through which a stage is reached, by whether it hands experts over.

        torch rounds each piece up to a power of two, and the inputs and outputs may be there twice.
        """
        return {
            mode: 2 * _size_bytes([b for b in buffers if b.arena != "workspace" or b.name in PASSED_BUFFERS])
            + 2 * _size_bytes([b for b in buffers if b.arena in ("inputs", "outputs")])
            for mode, buffers in self._step_buffers.items()
        }

    def offloaded_weights(self, stage: Stage) -> list[Weight]:
        weights, layers = self.decoder.footprint.weights, stage.offloaded
        return [weight for weight in weights if weight.experts_per_token and weight.layer in layers]

    def part(self, stage: Stage, name: str) -> Part:
        decoder, samples = self.decoder, stage.end_layer == len(self._spec.layers)
        every, by_weight = decoder.footprint.weights, decoder.footprint.by_weight
        offloaded = {weight.name for weight in self.offloaded_weights(stage)}

        def is_here(weight: Weight) -> bool:
            if weight.layer is None:
                return stage.embeds if comes_first(weight) else samples
            return weight.layer in stage.layers and weight.name not in offloaded

        weights = [*filter(is_here, every)]
        buffers = [buffer for weight in weights for buffer in by_weight[weight.name]]
        if samples and not stage.embeds:
            weights += (copies := tied_lm_head(self._spec, every))
            buffers += weight_buffers(self._spec, copies, decoder.layout, decoder.options.dtype)
        if samples:
            weights += decoder.mtp_weights(self._capacity)
            buffers += self._mtp_buffers
        if has_tower(self._spec, stage):
            buffers += decoder.vision_buffers(self._capacity)
        slots: list[Buffer] = []
        if stage.expert_slots:
            stacks = [
                buffer for weight in every if weight.name in offloaded for buffer in by_weight[weight.name]
            ]
            slots = slot_buffers(stacks)
            cached = {buffer.name for buffer in slots}
            buffers += (
                *(buffer for buffer in stacks if buffer.name not in cached),
                *expert_cache_buffers(*self._cache_sizes(stage)),
            )
        buffers += (*decoder.kv_cache(self._capacity, stage.layers), *self._step_buffers[stage.hands_over])
        return Part(
            name=name,
            device=self.label,
            device_uuid=decoder.device.uuid,
            backend=decoder.backend,
            runtime_bytes=self._runtime_bytes,
            weights=tuple(weights),
            buffers=tuple(buffers),
            stage=stage,
            slot_buffers=tuple(slots),
        )

    def _other_bytes(self, stage: Stage) -> int:
        kv_cache_bytes = self._kv_cache_bytes[stage.end_layer] - self._kv_cache_bytes[stage.first_layer]
        fixed_bytes = self._step_bytes[stage.hands_over] + self._runtime_bytes + self._draft_bytes
        fixed_bytes += self._vision_bytes * has_tower(self._spec, stage)
        fixed_bytes += self._mtp_bytes * (stage.end_layer == len(self._spec.layers))
        return round_up(kv_cache_bytes, ARENA_ALIGNMENT) + fixed_bytes

    @cached_property
    def _bookkeeping_bytes(self) -> int:
        """The most that an expert cache adds to its slots, with the alignment of two arenas."""
        sizes = (len(self._spec.layers), self.least_slots, self.sizes.experts[-1])
        return _cache_bytes(*sizes, 0) + 2 * ARENA_ALIGNMENT

    def _cache_sizes(self, stage: Stage) -> tuple[int, int, int, int]:
        return len(stage.offloaded), self.least_slots, stage.expert_slots, self.sizes.slot_bytes


@lru_cache(1024)
def _cache_bytes(layers: int, experts: int, slots: int, slot_bytes: int) -> int:
    return _size_bytes([*expert_cache_buffers(layers, experts, slots, slot_bytes)])


def _size_bytes(buffers: list[Buffer]) -> int:
    return sum(arena_sizes((buffer, 1) for buffer in buffers).values())
