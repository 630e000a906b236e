"""Estimates safe settings for vLLM itself, cautiously, since its overhead varies by release."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ...events import Notice
from ...hardware.device import Device
from ...models.model import Model
from ...settings import Settings
from ...units import GIB, format_size
from . import flags
from .footprint import CONTEXT_BYTES, Footprint

_USUAL_SHARE, _HIGHEST_SHARE = 0.9, 0.95
_LARGE_GPU_BYTES = 70 * GIB
_UNCHUNKED_TOKENS = 32_768  # up to this context, older releases do not use chunked prefill
_CONTEXT_STEP = 256
# Ways to make room, cheapest first: max_num_batched_tokens, max_num_seqs, whether gpu_memory_utilization may
# rise, enforce_eager, and the longest context that is worth the cost unless the user asked for more.
_TIERS = (
    (None, None, False, False, 0),
    (2048, None, False, False, 0),
    (2048, 64, False, False, 1 << 30),
    (2048, 64, True, False, 16_384),
    (512, 16, True, False, 4096),
    (256, 4, True, True, 4096),
)


@dataclass(frozen=True, kw_only=True)
class VllmRun:
    """One start of vLLM, with its defaults filled in. Sizes are for each GPU."""

    gpu_memory_utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enforce_eager: bool
    dtype: str
    weights_bytes: int
    activation_bytes: int
    non_torch_bytes: int
    graph_bytes: int
    kv_cache_bytes: int  # what those four leave of gpu_memory_utilization's share, or 0
    sequence_bytes: int  # the KV cache for one whole context
    kv_cache_tokens: int
    risks: tuple[Notice, ...]  # why it is not safe

    @property
    def safe(self) -> bool:
        return not self.risks


@dataclass(frozen=True)
class VllmAdvice:
    settings: Settings  # only what the command spells out is set
    run: VllmRun
    command: str


@dataclass(frozen=True)
class VllmEstimate:
    asked: VllmRun
    recommended: VllmAdvice | None
    tensor_parallel_size: int
    notices: tuple[Notice, ...]

    @property
    def safe(self) -> bool:
        return self.asked.safe


def estimate_vllm(
    model: Model, settings: Settings, device: Device, tensor_parallel_size: int = 1
) -> VllmEstimate:
    gpus = tensor_parallel_size
    flags.check(model, settings, device, gpus)
    if isinstance(settings.memory_limit, int):
        share = max(1, settings.memory_limit * 1000 // device.total_bytes) / 1000
        settings = replace(settings, memory_limit=None, gpu_memory_utilization=min(1.0, share))
    advice = _advice(model, settings, device, gpus)
    notices = [_LABEL, *flags.notices(model, settings, device, gpus)]
    notices += (notice for notice in model.notices if notice.severity == "warning")
    estimator = _estimator(model, settings, device, gpus)
    if settings.max_model_len == "auto":  # vLLM then finds the longest itself
        longest = estimator.longest(settings, model.spec.max_model_len)
        settings = replace(settings, max_model_len=longest or min(_CONTEXT_STEP, model.spec.max_model_len))
    if estimator.footprint.has_towers:
        notices.append(_TOWERS)
    if too_old := flags.old_gpu(device):  # no setting helps
        run = estimator.run(settings)
        return VllmEstimate(replace(run, risks=(too_old, *run.risks)), None, gpus, tuple(notices))
    if not advice:
        notices.append(_nothing_fits(model, settings, device, gpus))
    return VllmEstimate(estimator.run(settings), advice, gpus, tuple(notices))


_LABEL = Notice("estimate", "info", "This is a cautious estimate: vLLM's overhead varies by release.")
_TOWERS = Notice(
    "vision_tower",
    "info",
    "vLLM loads the model's vision tower and profiles it, so both are counted.",
    "For text alone, vLLM's --limit-mm-per-prompt saves memory.",
)


_footprints = lru_cache(32)(Footprint)  # each counts its weights once


def _estimator(model: Model, settings: Settings, device: Device, gpus: int) -> "_Estimator":
    dtype = flags.dtype_for(model, settings, device)
    kv_cache_dtype = "fp8" if settings.kv_cache_dtype == "fp8" else dtype
    return _Estimator(_footprints(model, dtype, kv_cache_dtype, gpus), device)


@dataclass(frozen=True)
class _Estimator:
    footprint: Footprint
    device: Device

    def _beyond_share_bytes(self, eager: bool) -> int:
        """Older releases capture CUDA graphs after the KV cache has taken the rest of the share."""
        return CONTEXT_BYTES + self.footprint.graph_bytes * (not eager)

    def share_within(self, wished: float, eager: bool) -> float:
        room_bytes = self.device.free_bytes - self._beyond_share_bytes(eager)
        if wished * self.device.total_bytes <= room_bytes:
            return wished
        return max(1, 100 * room_bytes // self.device.total_bytes) / 100

    def usual_sequences(self) -> int:
        large = self.device.total_bytes >= _LARGE_GPU_BYTES and "a100" not in self.device.name.lower()
        return 1024 if large else 256

    def run(self, settings: Settings) -> VllmRun:
        footprint, eager = self.footprint, settings.enforce_eager
        own = footprint.model.spec.max_model_len
        share = settings.gpu_memory_utilization or _USUAL_SHARE
        context = settings.max_model_len if isinstance(settings.max_model_len, int) else own
        sequences, step = settings.max_num_seqs or self.usual_sequences(), settings.max_num_batched_tokens
        if not isinstance(step, int):
            usual = 8192 if self.usual_sequences() > 256 else 2048
            step = max(usual, sequences, min(context, _UNCHUNKED_TOKENS))
        sequences = min(sequences, step)
        activations, graphs = footprint.activation_bytes(step, sequences), footprint.graph_bytes * (not eager)
        rest_bytes = footprint.weights_bytes + activations + footprint.non_torch_bytes + graphs
        cache_bytes = max(0, int(share * self.device.total_bytes) - rest_bytes)
        sequence_bytes = footprint.sequence_bytes(context, step)
        run = VllmRun(
            gpu_memory_utilization=share,
            max_model_len=context,
            max_num_seqs=sequences,
            max_num_batched_tokens=step,
            enforce_eager=eager,
            dtype=footprint.dtype,
            weights_bytes=footprint.weights_bytes,
            activation_bytes=activations,
            non_torch_bytes=footprint.non_torch_bytes,
            graph_bytes=graphs,
            kv_cache_bytes=cache_bytes,
            sequence_bytes=sequence_bytes,
            kv_cache_tokens=cache_bytes * context // max(1, sequence_bytes),
            risks=(),
        )
        return replace(run, risks=tuple(Notice(code, "warning", text) for code, text in self._risks(run)))

    def _risks(self, run: VllmRun) -> Iterator[tuple[str, str]]:
        """Each risk's code and message. A failure that the log reader knows has the same code there."""
        device, own, seqs = self.device, self.footprint.model.spec.max_model_len, run.max_num_seqs
        share_bytes = int(run.gpu_memory_utilization * device.total_bytes)
        share = f"A share of {run.gpu_memory_utilization:g} is {format_size(share_bytes)}"
        cache, beyond_bytes = format_size(run.kv_cache_bytes), self._beyond_share_bytes(run.enforce_eager)
        if run.max_model_len > own:
            yield "context_above_limit", f"The model's own context is {own:,} tokens, and vLLM refuses more."
        if run.dtype == "bfloat16" and flags.lacks_bfloat16(device):
            yield "bfloat16_unsupported", f"The {device.name} has no bfloat16."
        if run.dtype == "float16" and self.footprint.model.spec.overflows_float16:
            yield "float16_overflows", "The model overflows in float16, so vLLM refuses that type."
        if not run.kv_cache_bytes:
            weights = f"The weights ({format_size(run.weights_bytes)})"
            yield "no_kv_cache_memory", f"{share}. {weights} and the overhead leave no KV cache."
        elif run.sequence_bytes > run.kv_cache_bytes:
            needs = f"{run.max_model_len:,} tokens need {format_size(run.sequence_bytes)} of KV cache"
            yield "kv_cache_too_small", f"{needs}, and vLLM may be left with {cache}."
        elif not run.enforce_eager and (states := self.footprint.capture_bytes(seqs)) > run.kv_cache_bytes:
            needs = f"The recurrent state of {seqs} sequences needs {format_size(states)} of KV cache"
            yield "too_many_sequences", f"{needs}, and vLLM may be left with {cache}."
        if share_bytes + CONTEXT_BYTES > device.free_bytes:
            free = format_size(max(0, device.free_bytes - CONTEXT_BYTES))
            yield "gpu_memory_in_use", f"{share}, and only {free} is free once CUDA has started."
        elif share_bytes + beyond_bytes > device.free_bytes:
            left, needed = format_size(device.free_bytes - share_bytes), format_size(beyond_bytes)
            yield "graph_out_of_memory", f"{share}, and leaves {left}. CUDA and its graphs may need {needed}."

    def longest(self, settings: Settings, most: int) -> int:
        """The longest safe context: `most`, or a round number below it, or 0."""

        def unsafe(context: int) -> bool:
            return not self.run(replace(settings, max_model_len=context)).safe

        if not unsafe(most):
            return most
        return _CONTEXT_STEP * bisect_left(range(_CONTEXT_STEP, most, _CONTEXT_STEP), True, key=unsafe)


def _advice(model: Model, asked: Settings, device: Device, gpus: int) -> VllmAdvice | None:
    """The cheapest settings for the context asked for, or else for the longest that is worth its cost."""
    base, own = flags.completed(model, asked, device), model.spec.max_model_len
    estimator = _estimator(model, base, device, gpus)
    wanted = min(own, asked.max_model_len) if isinstance(asked.max_model_len, int) else own
    candidates = [(x, estimator.longest(x, wanted), worth) for x, worth in _candidates(estimator, base)]
    context = max(min(longest, worth) for _, longest, worth in candidates)
    if any(longest == asked.max_model_len for _, longest, _ in candidates):
        context = wanted
    if not context:
        return None
    settings = replace(next(x for x, longest, _ in candidates if longest >= context), max_model_len=context)
    return VllmAdvice(settings, estimator.run(settings), flags.command(settings, gpus))


def _candidates(estimator: _Estimator, base: Settings) -> Iterator[tuple[Settings, int]]:
    """A gpu_memory_utilization that the user set is raised only after smaller batches have been tried."""
    share, set_step = base.gpu_memory_utilization, base.max_num_batched_tokens
    tiers, usual_sequences = list(_TIERS), estimator.usual_sequences()
    if share:
        tiers[3:] = [(512, 16, False, False, 4096), *((*tier[:4], 2048) for tier in _TIERS[3:])]
    for most_tokens, most_sequences, higher, eager, worth in tiers:
        eager |= base.enforce_eager
        step = min(set_step, most_tokens or set_step) if isinstance(set_step, int) else most_tokens
        sequences = min(filter(None, (base.max_num_seqs or usual_sequences, most_sequences, step)))
        usual = not base.max_num_seqs and sequences == usual_sequences
        wished = max(share or 0, _HIGHEST_SHARE) if higher else share or _USUAL_SHARE
        settings = replace(base, max_num_seqs=None if usual else sequences, max_num_batched_tokens=step)
        share_of_gpu = estimator.share_within(wished, eager)
        yield replace(settings, gpu_memory_utilization=share_of_gpu, enforce_eager=eager), worth


def _nothing_fits(model: Model, settings: Settings, device: Device, gpus: int) -> Notice:
    more = (size for size in flags.parallel_sizes(model) if size > gpus)
    enough = next((size for size in more if _advice(model, settings, device, size)), None)
    message = f"No settings are safe for vLLM on {'this GPU' if gpus == 1 else f'{gpus} such GPUs'}."
    fix = "Use a smaller or quantised model" + (f", or --tensor-parallel-size {enough}." if enough else ".")
    return Notice("nothing_fits", "warning", message, fix)
