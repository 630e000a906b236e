"""The weights that a spec implies, and the stored tensors that each is made of."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.headers import FLOAT_TYPES, StoredTensor
from ..checkpoint.source import Folder
from ..errors import BadCheckpoint, Unsupported
from .spec import Layer, ModelSpec

# Older checkpoints store rotary frequencies, and some store a tied output matrix a second time.
_REDUNDANT = re.compile(r".*\.rotary_emb\.inv_freq|lm_head\.weight")


@dataclass(frozen=True)
class Weight:
    """Stored tensors stacked by rows: a matrix, or with no columns a vector."""

    name: str
    sources: dict[str, int]  # each one's rows
    columns: int | None = None

    @property
    def rows(self) -> int:
        return sum(self.sources.values())

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.columns is None else (rows, self.columns)


def _linear(name: str, modules: dict[str, int], columns: int, bias: bool) -> Iterator[Weight]:
    yield Weight(name, {f"{module}.weight": rows for module, rows in modules.items()}, columns)
    if bias:
        yield Weight(f"{name}.bias", {f"{module}.bias": rows for module, rows in modules.items()})


def _layer(layer: Layer, width: int) -> Iterator[Weight]:
    heads, mlp = layer.mixer, layer.feed_forward
    qkv = {"self_attn.q_proj": heads.query_width, "self_attn.k_proj": heads.kv_width}
    qkv["self_attn.v_proj"] = heads.kv_width
    yield Weight("mixer.norm", {"input_layernorm.weight": width})
    yield from _linear("mixer.in", qkv, width, heads.qkv_bias)
    if heads.qk_norm:
        yield Weight("mixer.query_norm", {"self_attn.q_norm.weight": heads.head_size})
        yield Weight("mixer.key_norm", {"self_attn.k_norm.weight": heads.head_size})
    yield from _linear("mixer.out", {"self_attn.o_proj": width}, heads.query_width, heads.out_bias)
    yield Weight("mlp.norm", {"post_attention_layernorm.weight": width})
    yield from _linear("mlp.in", {"mlp.gate_proj": mlp.width, "mlp.up_proj": mlp.width}, width, mlp.bias)
    yield from _linear("mlp.out", {"mlp.down_proj": width}, mlp.width, mlp.bias)


def weights(spec: ModelSpec) -> Iterator[Weight]:
    yield Weight("embedding", {"model.embed_tokens.weight": spec.vocabulary}, spec.width)
    for index, layer in enumerate(spec.layers):
        for weight in _layer(layer, spec.width):
            sources = {f"model.layers.{index}.{name}": rows for name, rows in weight.sources.items()}
            yield Weight(f"{index}.{weight.name}", sources, weight.columns)
    yield Weight("norm", {"model.norm.weight": spec.width})
    if not spec.tied_embeddings:
        yield Weight("head", {"lm_head.weight": spec.vocabulary}, spec.width)


def parameter_count(spec: ModelSpec) -> int:
    return sum(math.prod(weight.shape(weight.rows)) for weight in weights(spec))


def check_tensors(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Every stored tensor must be expected, and every expected one stored, in its shape."""
    expected = {name: weight.shape(rows) for weight in weights(spec) for name, rows in weight.sources.items()}
    fix = "Make sure that config.json and the weights come from the same model."
    for name, shape in expected.items():
        stored = checkpoint.tensors.get(name)
        if stored is None:
            raise BadCheckpoint(f"{checkpoint.name} lacks the tensor {name}.", fix)
        if stored.dtype not in FLOAT_TYPES:
            raise Unsupported(
                f"In {checkpoint.name}, {name} is stored as {stored.dtype}.",
                "Use a 16- or 32-bit float checkpoint.",
            )
        if stored.shape != shape:
            found = f"{name} has the shape {list(stored.shape)}"
            raise BadCheckpoint(f"In {checkpoint.name}, {found}, but the config implies {list(shape)}.", fix)
    for name in checkpoint.tensors:
        if name not in expected and not _REDUNDANT.fullmatch(name):
            raise BadCheckpoint(
                f"{checkpoint.name} has the tensor {name}, which its config has no use for.", fix
            )


def check_tied_weights(spec: ModelSpec, name: str, folder: Folder, tensors: dict[str, StoredTensor]) -> None:
    """A second copy of a tied matrix is never loaded, so it had better be a copy."""
    if not spec.tied_embeddings or "lm_head.weight" not in tensors:
        return
    samples = set()  # training changes every row of an output matrix, so its start is enough
    for stored in (tensors["lm_head.weight"], tensors["model.embed_tokens.weight"]):
        with open(folder.path / stored.file, "rb") as file:
            file.seek(stored.offset)
            samples.add(file.read(min(stored.size_bytes, 1 << 20)))
    if len(samples) > 1:
        raise BadCheckpoint(
            f"{name} says that its embeddings are tied, but stores a different lm_head.weight.",
            "Set tie_word_embeddings to false in its config.json.",
        )
