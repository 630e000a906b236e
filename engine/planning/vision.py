"""What a vision tower adds to a plan. Tiles are encoded one at a time, so no number of pictures adds more."""

from collections.abc import Iterator

from ...kernels.layouts import Layout, Work, round_up
from ..models.spec import ModelSpec
from ..models.vision.finding import Vision
from ..models.vision.spec import Tower
from .buffers import Dtypes, listed, weight_buffers
from .plan import PICTURE_SLOTS, Buffer, Stage


def has_tower(spec: ModelSpec, stage: Stage) -> bool:
    """The stage of the first layer has it, unless per-layer embeddings need its output before that."""
    return stage.embeds if spec.layer_inputs else stage.first_layer == 0 < stage.end_layer


def tower_work(vision: Vision) -> Work:
    tower, quants = vision.tower, [weight.quant for weight in vision.weights if weight.quant]
    return Work(
        tokens=tower.tile_patches,
        input_width=max(tower.hidden_size, tower.intermediate_size, tower.patch_width),
        output_width=_wide(tower),
        query_heads=tower.heads,
        head_dim=tower.head_dim,
        kv_width=tower.hidden_size,
        vocab_size=0,
        quantised=bool(quants),
        blocks=any(quant.family == "blocks" for quant in quants),
    )


def _wide(tower: Tower) -> int:
    return max(tower.intermediate_size * (1 + tower.gated), tower.hidden_size * max(3, tower.taps))


def vision_buffers(spec: ModelSpec, vision: Vision, layout: Layout, dtypes: Dtypes) -> Iterator[Buffer]:
    tower, work = vision.tower, tower_work(vision)
    patches, tokens, size = tower.tile_patches, tower.tile_tokens, tower.hidden_size
    narrow = max(size, tower.patch_width, tower.intermediate_size * tower.gated)
    yield from weight_buffers(spec, vision.weights, layout, dtypes.weights)
    for name, shape in {
        "vision.hidden": (patches, size),
        "vision.wide": (patches * _wide(tower),),
        "vision.narrow": (patches * narrow,),
        "vision.embeddings": (PICTURE_SLOTS * tower.most_tokens, tower.output_size),
    }.items():
        yield Buffer(name, "workspace", shape, dtypes.activations)
    yield from listed(
        "workspace",
        float32={
            "vision.residual": (patches, size),
            "vision.tap_weights": (patches, tower.taps),
            **({"vision.rope": (patches, tower.head_dim)} if tower.rope_theta else {}),
            **({"vision.pooled": (tokens, size), "vision.ones": (size,)} if tower.gated else {}),
        },
        int32={
            "vision.taps": (patches * tower.taps,),
            "vision.sequence_ids": (patches,),
            "vision.starts": (2,),
            "vision.spans": (tokens, 2),
        },
        uint8={"vision.scratch": (round_up(layout.scratch_bytes(work), 4),)},
    )


def picture_inputs(tower: Tower, step_tokens: int) -> Iterator[Buffer]:
    """Of every stage. They come before the inputs of which a step sends only a part."""
    names = {"": (), "sliding": ("window_horizons",), "all": ("window_horizons", "horizons")}[tower.both_ways]
    yield from listed("inputs", int32=dict.fromkeys(("picture_rows", *names), (step_tokens,)))
