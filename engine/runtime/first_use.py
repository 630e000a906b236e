"""Before a card first runs a set of kernels, they are compared with the reference.

Only a pass is remembered, so that installing a compiler or a driver takes effect at the next start.
"""

import hashlib
from pathlib import Path

from ... import kernels
from ...kernels.trial import HeadShape, Trial, try_apart
from ..events import OnProgress, Progress
from ..families.spec import ModelSpec
from ..home import note_path, recall, remember
from ..planning.plan import Plan
from ..planning.runtime_share import card_versions
from ..planning.solver import Problem


def trial_for(spec: ModelSpec, plan: Plan) -> Trial:
    mixers = [layer.mixer for layer in spec.layers]
    return Trial(
        device=plan.device,
        uuid=plan.device_uuid,
        dtype=plan.dtype,
        cache_dtype=plan.kv_cache_dtype,
        graphs=bool(plan.graph_sizes),
        width=spec.width,
        vocabulary=spec.vocabulary,
        gate_widths=tuple(sorted({layer.feed_forward.width for layer in spec.layers})),
        heads=tuple(sorted({HeadShape(m.query_heads, m.kv_heads, m.head_size, m.qk_norm) for m in mixers})),
    )


def try_kernels(problem: Problem, plan: Plan, on_progress: OnProgress) -> None:
    module = problem.layout.trial_module
    if not module:
        return
    trial, source = trial_for(problem.spec, plan), hashlib.sha256()
    for path in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    note = note_path("trials", module, trial, card_versions(problem.device), source.hexdigest())
    if recall(note).get("passed") is not True:
        on_progress(Progress("Compiling and checking kernels for this card, once"))
        try_apart(module, trial)
        remember(note, {"passed": True})
