"""A checkpoint together with what it turns out to be."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.headers import FLOAT_TYPES
from ..checkpoint.locate import open_checkpoint
from ..checkpoint.quantisation import read_quantisation
from ..checkpoint.schemes import Tensors
from ..checkpoint.selection import HF
from ..checkpoint.source import Folder
from ..errors import BadSetting, NotNative, Unsupported, brief
from ..settings import Settings
from .codings import CONVERSIONS, as_stored, converted
from .deepseek_v2 import deepseek_v2
from .foreign import Foreign, foreign, likeness
from .gemma3 import gemma3
from .llama import llama
from .mistral import ministral3, mistral, mixtral
from .phi3 import phi3
from .qwen2 import qwen2
from .qwen3 import qwen3, qwen3_moe
from .spec import ModelSpec
from .tensors import check_tensors, check_tied_weights, text_tensors
from .weights import Weight, parameter_count, weights

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family
    for family in (llama, mistral, ministral3, mixtral, qwen2, qwen3, qwen3_moe, phi3, deepseek_v2)
} | {"ministral": mistral, "gemma3_text": gemma3}
_TIED = "tie_word_embeddings"
# Vision models, and the text model that each holds unless it says otherwise.
_WRAPPERS = {"mistral3": "mistral", "gemma3": "gemma3_text"}


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    spec: ModelSpec
    stored_dtype: str
    stored_weights: tuple[Weight, ...]
    method: str | None = None  # by which the checkpoint is quantised
    foreign: Foreign | None = None  # then the spec and the weights are only a likeness, for an estimate

    @property
    def parameters(self) -> int:
        return (self.foreign and self.foreign.parameters) or parameter_count(self.spec)

    @property
    def code_files(self) -> list[str]:
        files = self.checkpoint.source.files if self.foreign and self.foreign.own_code else ()
        return sorted(file for file in files if file.endswith(".py") and "/" not in file)

    def check_files(self, folder: Folder, checkpoint: Checkpoint) -> None:
        """`checkpoint` is this one as it was downloaded."""
        tensors = text_tensors(checkpoint.tensors)
        if not self.foreign and checkpoint is not self.checkpoint:
            check_tensors(checkpoint.name, self.stored_weights, tensors)
        if not self.foreign and self.spec.tied_embeddings:
            check_tied_weights(checkpoint.name, folder, tensors)

    def weights(self, quantization: str | None) -> tuple[Weight, ...]:
        """As they are to be held."""
        kinds = {weight.coding.kind for weight in self.stored_weights if weight.coding}
        if quantization in (None, self.method, *kinds):
            return self.stored_weights
        if kinds or quantization not in CONVERSIONS:
            state = (
                f"already quantised, to {' and '.join(sorted(kinds))} with {self.method}"
                if kinds
                else "not quantised"
            )
            fix = "Leave it unset." if kinds else "Choose int8 or int4, which convert it as it loads."
            raise BadSetting(f"--quantization is {quantization}, but {self.checkpoint.name} is {state}.", fix)
        return tuple(converted(self.stored_weights, quantization))


def open_model(settings: Settings) -> Model:
    checkpoint = open_checkpoint(settings)
    tensors, quantisation = text_tensors(checkpoint.tensors), read_quantisation(checkpoint)
    try:
        spec = describe(checkpoint.config, tensors)
    except NotNative as lack:
        if quantisation or checkpoint.selection.formats.load_format != HF:
            form = f"quantised with {quantisation.method}" if quantisation else "in Mistral's format"
            raise Unsupported(
                f"{checkpoint.name} has {lack}, which runs only through transformers, and so not {form}.",
                "Use its 16-bit original in Hugging Face's format.",
            ) from None
        other = foreign(checkpoint, str(lack), trust_remote_code=settings.trust_remote_code)
        spec = likeness(checkpoint.config, settings.max_model_len)
        return Model(
            checkpoint, spec, _stored_dtype(checkpoint.config, tensors), (*weights(spec),), foreign=other
        )
    dtype = _stored_dtype(checkpoint.config, tensors)
    stored = tuple(as_stored(weights(spec), quantisation, tensors, dtype) if quantisation else weights(spec))
    if tensors:
        check_tensors(checkpoint.name, stored, tensors)
    return Model(checkpoint, spec, dtype, stored, quantisation.method if quantisation else None)


def describe(config: Config, tensors: Tensors) -> ModelSpec:
    family = config.text("model_type")
    if family in _WRAPPERS:
        text = config.section("text_config").with_defaults(model_type=_WRAPPERS[family])
        # Both levels may say whether the embeddings are tied, with defaults that may differ.
        tied, inner = config.boolean(_TIED, True), text.boolean(_TIED, family == "gemma3")
        if tied != inner:
            stored_apart = any(name.startswith("lm_head.") for name in tensors)
            tied = not stored_apart if tensors else config.boolean(_TIED, inner)
        text = text.overridden(tie_word_embeddings=tied)
        return replace(describe(text, {}), architecture=family)
    if family not in FAMILIES:
        raise NotNative(f"the architecture {brief(family)}")
    return FAMILIES[family](config)


def _stored_dtype(config: Config, tensors: Tensors) -> str:
    """The headers know better than the config."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype in FLOAT_TYPES and "scale" not in name.rpartition(".")[2]:
            sizes[FLOAT_TYPES[tensor.dtype]] += tensor.size_bytes
    if sizes:
        return sizes.most_common(1)[0][0]
    for section in (config, config.section("text_config")):
        for key in filter(section.has, ("dtype", "torch_dtype")):
            if section.text(key) not in FLOAT_TYPES.values():
                raise section.complaint(key, "bfloat16, float16 or float32")
            return section.text(key)
    return "bfloat16"
