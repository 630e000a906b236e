"""Checks that experts arrive in their slots from pinned RAM, fetched by their routes and prefetched."""

import torch

from ...expert_cache import SLOT_ALIGNMENT, ExpertCache
from ...interface import Unavailable
from ...self_test import REPORT
from .comparer import Comparer

_LAYERS, _EXPERTS, _EXPERT_BYTES = 3, 5, 67 * SLOT_ALIGNMENT  # more than one block of the copying kernel


def check_expert_cache(on: Comparer) -> None:
    backend, slots = on.backend, 2 * _EXPERTS
    homes = backend.gpu.pin(_LAYERS * _EXPERTS * _EXPERT_BYTES).view(_LAYERS, _EXPERTS, _EXPERT_BYTES)
    homes.copy_(torch.randint(256, homes.shape, generator=on.generator, dtype=torch.uint8))
    with backend.gpu.active():
        shapes = ((slots,), (slots,), (_LAYERS, _EXPERTS), (1 + _EXPERTS,), (4,))
        cache = ExpertCache(
            torch.zeros(slots, _EXPERT_BYTES + SLOT_ALIGNMENT, dtype=torch.uint8, device=backend.gpu.device),
            *(torch.zeros(shape, dtype=torch.int32, device=backend.gpu.device) for shape in shapes),
        )
        starts = torch.tensor([0, 1, 1, 3, 3, 4], dtype=torch.int32).to(backend.gpu.device)

    def expect(layer: int, experts: list[int]) -> None:
        with backend.gpu.active():
            found = cache.slots.cpu()[cache.table.cpu()[layer, experts].long(), :_EXPERT_BYTES]
        if not torch.equal(found, homes[layer, experts]):
            raise Unavailable(
                "The GPU does not read experts from pinned RAM as it should.", REPORT, "pinning"
            )

    def step(layer: int) -> None:
        backend.fetch_experts(cache, layer, homes[layer], starts, False)
        backend.prefetch_experts(cache, layer + 1, homes[layer + 1])
        backend.gpu.join()

    for layer in range(_LAYERS - 1):
        backend.replay(lambda layer=layer: step(layer))
        expect(layer, [0, 2, 4])
        expect(layer + 1, [*range(_EXPERTS)])
