"""A checkpoint together with what it turns out to be."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.headers import FLOAT_TYPES
from ..checkpoint.locate import open_checkpoint
from ..errors import Unsupported, brief
from ..settings import Settings
from .llama import llama
from .mistral import mistral
from .qwen2 import qwen2
from .qwen3 import qwen3
from .spec import ModelSpec
from .weights import check_tensors

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family for family in (llama, mistral, qwen2, qwen3)
}
_QUANTISATION_FILES = {"hf_quant_config.json": "ModelOpt", "quantize_config.json": "gptq"}


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    spec: ModelSpec
    stored_dtype: str
    weight_format: str = "float"  # among a back end's `formats`


def open_model(settings: Settings) -> Model:
    checkpoint = open_checkpoint(settings)
    spec = describe(checkpoint.name, checkpoint.config)
    for file, method in _QUANTISATION_FILES.items():
        if file in checkpoint.source.files:
            raise _quantised(checkpoint.name, method)
    if checkpoint.tensors:
        check_tensors(spec, checkpoint)
    return Model(checkpoint, spec, _stored_dtype(checkpoint))


def describe(name: str, config: Config) -> ModelSpec:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise Unsupported(
            f"{name} has the architecture {brief(family)}, which snugllm cannot run.",
            f"Choose a model of one of these families: {', '.join(FAMILIES)}.",
        )
    for key in ("quantization_config", "compression_config"):
        if config.values.get(key):
            raise _quantised(name, config.section(key).text("quant_method", "an unnamed method"))
    return FAMILIES[family](config)


def _quantised(name: str, method: str) -> Unsupported:
    return Unsupported(
        f"{name} is quantised with {method}, which snugllm cannot read.", "Use its 16-bit original."
    )


def _stored_dtype(checkpoint: Checkpoint) -> str:
    """The headers know better than the config."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.dtype in FLOAT_TYPES:
            sizes[FLOAT_TYPES[tensor.dtype]] += tensor.size_bytes
    if sizes:
        return sizes.most_common(1)[0][0]
    key = "dtype" if checkpoint.config.has("dtype") else "torch_dtype"
    stated = checkpoint.config.text(key, "bfloat16")
    if stated not in FLOAT_TYPES.values():
        raise checkpoint.config.complaint(key, "bfloat16, float16 or float32")
    return stated
