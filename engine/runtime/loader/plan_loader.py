"""Every part of a plan from the checkpoint: each stage's own weights, and then its offloaded experts."""

from collections.abc import Iterator
from itertools import accumulate

from ...checkpoint.schemes import Tensors
from ...checkpoint.sources.source import Folder
from ...events import OnProgress, Progress
from ...installation import source_digest
from ...models.spec import ModelSpec
from ...planning.plan import Plan
from ..expert_homes import ExpertFile
from ..stage_runner import StageRunner
from ..views import WeightViews
from .weight_loader import Loader, stored_bytes


def load_plan(
    spec: ModelSpec,
    plan: Plan,
    stages: list[StageRunner],
    cpu_experts: WeightViews | None,
    folder: Folder,
    tensors: Tensors,
    on_progress: OnProgress,
) -> None:
    def load() -> Iterator[int]:
        for stage in stages:
            loader = Loader(spec, plan, stage.buffers | stage.stacks, stage.backend)
            loader.fill_rope_tables()
            yield from loader.load_weights(stage.part.weights, folder, tensors)
            yield from _load_cached(plan, stage, loader, folder, tensors)
        if cpu_experts:
            loader = Loader(spec, plan, cpu_experts.buffers, cpu_experts.backend)
            yield from loader.load_weights(plan.parts[-1].weights, folder, tensors)

    total = sum(stored_bytes(part.weights, tensors) for part in plan.parts)
    for done in accumulate(load()):
        writes = any(isinstance(stage.home, ExpertFile) and stage.home.is_being_written for stage in stages)
        on_progress(Progress("Writing experts to disk, once" if writes else "Loading weights", done, total))


def load_tower(
    spec: ModelSpec, plan: Plan, stage: StageRunner, folder: Folder, tensors: Tensors, on_progress: OnProgress
) -> None:
    assert stage.tower
    loader, weights = Loader(spec, plan, stage.buffers, stage.backend), stage.tower.vision.weights
    total = stored_bytes(weights, tensors)
    for done in accumulate(loader.load_weights(weights, folder, tensors)):
        on_progress(Progress("Loading the vision tower", done, total))


def _load_cached(
    plan: Plan, stage: StageRunner, loader: Loader, folder: Folder, tensors: Tensors
) -> Iterator[int]:
    cached, home, weights = stage.cached, stage.home, stage.offloaded_weights
    if not (cached and home):
        return
    if isinstance(home, ExpertFile) and home.open(_identity(plan, stage, folder, tensors)):
        # Act-order's permutation stays out of the cache, and is read together with its matrix.
        unsaved = [weight for weight in weights if weight.quant and weight.quant.reordered]
        yield from loader.load_weights(unsaved, folder, tensors)
        yield from loader.load_weights(
            [w for w in weights if w not in unsaved], folder, tensors, only_biases=True
        )
    else:
        for layer in cached.layers:
            cached.blank_slots()
            yield from loader.load_weights([w for w in weights if w.layer == layer], folder, tensors)
            cached.send_home(layer)
        home.finish()
    cached.empty()


def _identity(plan: Plan, stage: StageRunner, folder: Folder, tensors: Tensors) -> object:
    """All that the bytes of the stage's offloaded experts depend on."""
    paths = [folder.path / name for name in sorted({tensor.file for tensor in tensors.values()})]
    files = [(path.resolve(), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    order = getattr(stage.backend, "strip_rows", None)
    return files, stage.offloaded_weights, plan.dtype, order, source_digest("kernels", "engine")
