"""What a split decoder needs on each device: its stages, its offloaded experts, and the host's overhead."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from ...kernels.layouts import round_up
from .buffers import cpu_expert_buffers
from .layer_sizes import slot_buffers, span_bytes
from .parts import DecoderPlanner
from .plan import ARENA_ALIGNMENT, Buffer, Capacity, Part, Stage, arena_sizes
from .stages import StagePlanner


class Split:
    """For one capacity. `decoders` has one for each device that may have a stage, the plan's device first.

    Offloaded experts have their `home` in RAM if that device is a GPU, and on disk if it is the CPU.
    """

    def __init__(self, decoders: Mapping[str, DecoderPlanner], capacity: Capacity) -> None:
        self._decoders, self._capacity, self._planners = decoders, capacity, dict[str, StagePlanner]()
        self._first = next(iter(decoders))
        self.home = "disk" if self._first == "cpu" else "cpu"

    def on(self, device: str) -> StagePlanner:
        if device not in self._planners:
            decoder = self._decoders[device]
            runtime_bytes = 0 if device == self.home else decoder.runtime_bytes(self._capacity)
            self._planners[device] = StagePlanner(decoder, self._capacity, runtime_bytes)
        return self._planners[device]

    def needs(self, stages: Sequence[Stage]) -> dict[str, int]:
        needs = {stage.device: self.on(stage.device).total_bytes(stage) for stage in stages}
        handed = any(stage.hands_over for stage in stages)
        home_bytes = self._experts_bytes(stages) + self.beside_bytes([*needs], hands_over=handed)
        return needs | {self.home: needs.get(self.home, 0) + home_bytes}

    def offloaded_bytes(self, stages: Sequence[Stage]) -> int:
        """The weights at `home`."""
        layers = (self.on(self.home).weights_bytes(stage) for stage in stages if stage.device == self.home)
        return self._experts_bytes(stages) + round_up(sum(layers), ARENA_ALIGNMENT)

    def beside_bytes(self, devices: Sequence[str], *, hands_over: bool) -> int:
        """What `home` holds for stages on these devices, beside weights and a stage of its own."""
        workspace = arena_sizes((buffer, 1) for buffer in self._cpu_expert_buffers if hands_over)
        return self._runtime_bytes(devices, hands_over) + sum(workspace.values())

    def running_home_bytes(self, device: str, *, hands_over: bool) -> list[int]:
        """What the experts of the layers before each would take at `home`, for a stage on that device."""
        return self.on("cpu").sizes.expert_bytes if hands_over else self.on(device).sizes.home_bytes

    def parts(self, stages: Sequence[Stage]) -> tuple[Part, ...]:
        ordered = sorted(stages, key=lambda stage: [*self._decoders].index(stage.device))
        names = ("decoder", *(f"decoder.{stage.device}" for stage in ordered[1:]))
        own = (self.on(stage.device).part(stage, name) for stage, name in zip(ordered, names, strict=True))
        return (*own, self._home_part(stages))

    def _home_part(self, stages: Sequence[Stage]) -> Part:
        handed = any(stage.hands_over for stage in stages)
        weights, buffers = [], list[Buffer]()
        for stage in stages:
            planner = self.on("cpu" if handed else stage.device)
            weights += (offloaded := planner.offloaded_weights(stage))
            by_weight = planner.decoder.footprint.by_weight
            if handed:
                buffers += (buffer for weight in offloaded for buffer in by_weight[weight.name])
                continue
            for layer, count in {weight.layer: weight.stack for weight in offloaded}.items():
                stacks = (buffer for w in offloaded if w.layer == layer for buffer in by_weight[w.name])
                shape = (count, span_bytes(slot_buffers(stacks)))
                buffers.append(Buffer(f"{layer}.experts", "weights", shape, "uint8"))
        return Part(
            name="offloaded",
            device=self.home,
            device_uuid="",
            backend="cpu" if handed else "",
            runtime_bytes=self._runtime_bytes([stage.device for stage in stages], handed),
            weights=tuple(weights),
            buffers=(*buffers, *(self._cpu_expert_buffers if handed else ())),
        )

    def _experts_bytes(self, stages: Sequence[Stage]) -> int:
        size_bytes = 0
        for stage in stages:
            if stage.offloaded:
                running = self.running_home_bytes(stage.device, hands_over=stage.hands_over)
                size_bytes += running[stage.offloaded_end] - running[stage.first_layer]
        return round_up(size_bytes, ARENA_ALIGNMENT)

    def _runtime_bytes(self, devices: Sequence[str], hands_over: bool) -> int:
        if self.home == "disk":
            return 0
        gpus = (self.on(device) for device in devices if device != "cpu")
        mirrored_bytes = sum(gpu.mirrored_bytes[hands_over] for gpu in gpus)
        return self._process_bytes + mirrored_bytes

    @cached_property
    def _process_bytes(self) -> int:
        return self._decoders["cpu"].runtime_bytes(self._capacity)

    @cached_property
    def _cpu_expert_buffers(self) -> list[Buffer]:
        host = self._decoders["cpu"]
        return (
            [*cpu_expert_buffers(host.spec, host.layout, host.work(self._capacity))] if host.spec.moes else []
        )
