"""A checkpoint together with what it turns out to be."""

from collections import Counter
from dataclasses import dataclass, replace

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.formats.interface import FLOAT_TYPES
from ..checkpoint.locate import open_checkpoint
from ..checkpoint.quantisation import Quantisation, read_quantisation
from ..checkpoint.schemes import Scheme, Tensors
from ..checkpoint.sources.source import Folder
from ..errors import BadSetting, Error, NotNative, Unsupported
from ..events import Notice
from ..settings import Settings, is_foreign_quantization
from .architectures.registry import ENCODERS, describe, known_shape
from .drafting import drafting_of
from .fallback import weight_sizes
from .fallback.infer_spec import infer_spec
from .fallback.support import Fallback, fallback, loads_towers, refuse_encoders
from .pooling import pooled, task_of
from .quantised import CONVERSIONS, as_stored, converted, quantised_modules, widening_notices
from .spec import ModelSpec
from .tasks import Task
from .tensors import check_tensors, check_tied_weights, model_tensors, text_name
from .vision.finding import NoVision, Vision, find_vision
from .vision.spec import Tower
from .weights import Weight, mtp_weights, parameter_count, weights
from .whisper import describe_whisper, is_whisper, refuse_other_tasks

_BLIND = NoVision()
_MOST_PADDING_TOKENS = 512  # by which sizes of one family differ


@dataclass(frozen=True, eq=False)
class Model:
    checkpoint: Checkpoint
    spec: ModelSpec
    stored_dtype: str
    stored_weights: tuple[Weight, ...]  # of a fallback model, as if nothing were quantised
    parameters: int  # of the text model
    method: str | None = None  # by which the checkpoint is quantised
    fallback: Fallback | None = None  # then its plan is an estimate
    notices: tuple[Notice, ...] = ()
    mostly: Scheme | None = None  # the block format that it is named after
    task: Task = "generate"
    mtp_weights: tuple[Weight, ...] = ()  # as stored, if it has an MTP head that can be used
    draft: "Model | None" = None
    vision: Vision | NoVision = _BLIND

    def check_runnable(self) -> None:
        """Any model can be planned, and from its config alone. Raises the reason if it cannot also be run."""
        if self.fallback and self.fallback.obstacle:
            raise self.fallback.obstacle
        self.checkpoint.check_runnable()
        if self.draft:
            self.draft.check_runnable()

    @property
    def tower(self) -> Tower | None:
        return self.vision.tower if isinstance(self.vision, Vision) else None

    @property
    def runs_own_code(self) -> bool:
        return bool(self.fallback and self.fallback.own_code)

    @property
    def code_files(self) -> list[str]:
        files = self.checkpoint.source.files if self.runs_own_code else ()
        return sorted(file for file in files if file.endswith(".py") and "/" not in file)

    def check_files(self, folder: Folder, checkpoint: Checkpoint) -> None:
        """`checkpoint` is this one as it was downloaded."""
        tensors = model_tensors(self.spec, checkpoint.tensors)
        if not self.fallback and checkpoint is not self.checkpoint:
            check_tensors(checkpoint.name, self.stored_weights, tensors)
        if not self.fallback and self.spec.tied_embeddings:
            check_tied_weights(checkpoint.name, folder, tensors)

    @property
    def conversions(self) -> tuple[str, ...]:
        """What `--quantization` can convert it to as it loads."""
        kinds = {weight.quant.kind for weight in self.stored_weights if weight.quant}
        if kinds == {"fp8"}:
            return ("int4",)
        return () if kinds or (self.fallback and self.method) else tuple(CONVERSIONS)

    def overrules(self, quantization: str | None) -> bool:
        """Whether `--quantization` is only another engine's name for what its own config says."""
        return bool(self.method) and is_foreign_quantization(quantization)

    def held_mtp_weights(self, quantization: str | None) -> tuple[Weight, ...]:
        converts = quantization in self.conversions
        return (
            tuple(converted(self.mtp_weights, quantization))
            if quantization and converts
            else self.mtp_weights
        )

    def weights(self, quantization: str | None) -> tuple[Weight, ...]:
        """As they are to be held."""
        kinds = {weight.quant.kind for weight in self.stored_weights if weight.quant}
        names = [self.mostly.label] if self.mostly else sorted(kinds)
        if quantization in (None, self.method, *kinds, *names) or self.overrules(quantization):
            return self.stored_weights
        if quantization in self.conversions:
            return tuple(converted(self.stored_weights, quantization))
        state, fix = "not quantised", "Choose int8 or int4, which convert it as it loads."
        if kinds:
            state = f"already quantised, to {' and '.join(names)} with {self.method}"
            fix = "Leave it unset, or choose int4." if self.conversions else "Leave it unset."
            fix += " To choose a GGUF quantisation, name it, as in MODEL:Q4_K_M." * self.checkpoint.is_gguf
        raise BadSetting(f"--quantization is {quantization}, but {self.checkpoint.name} is {state}.", fix)


def open_model(settings: Settings) -> Model:
    return model_of(open_checkpoint(settings), settings)


def model_of(checkpoint: Checkpoint, settings: Settings) -> Model:
    model, drafting = _model_alone(checkpoint, settings), drafting_of(settings)
    if model.task != "generate":
        return model
    notices = (*model.notices, *drafting.notices)
    if drafting.asks_for_mtp and not model.mtp_weights:
        lack = f"{checkpoint.name} has no MTP head that snugllm can use, so only n-grams give draft tokens."
        notices += (Notice("mtp_unused", "warning", lack),)
    try:
        draft = _draft_for(model, drafting.draft) if drafting.draft else None
    except Error as error:
        if settings.draft_model:
            raise
        # vLLM's option also names heads of many kinds, and the reply is the same without any.
        unusable = f"The model in --speculative-config is not used. {error.message}"
        draft, notices = None, (*notices, Notice("draft_unused", "warning", unusable))
    if draft and abs(model.spec.vocab_size - draft.spec.vocab_size) > _MOST_PADDING_TOKENS:
        sizes = f"{draft.spec.vocab_size:,} tokens, against {model.spec.vocab_size:,}"
        raise other_vocabulary(model, draft, sizes)  # the tokens are compared once the tokenizers are open
    vision = _BLIND if model.fallback else find_vision(checkpoint, model.spec, settings)
    if isinstance(vision, NoVision) and vision.is_fault:
        notices += (Notice("vision_unused", "warning", f"{checkpoint.name} reads only text. {vision.cause}"),)
    return replace(model, notices=notices, draft=draft, vision=vision)


def _draft_for(model: Model, settings: Settings) -> Model:
    draft = open_model(replace(settings, language_model_only=True))
    for each in (model, draft):
        if each.fallback or each.task != "generate":
            found = f"{each.checkpoint.name} does not generate on snugllm's own engine, as drafting needs."
            raise BadSetting(found, "Leave --draft-model out, or choose other models.")
    try:
        draft.weights(settings.quantization)
    except BadSetting as error:
        raise BadSetting(error.message.replace("--quantization", "--draft-quantization"), error.fix) from None
    return draft


def other_vocabulary(model: Model, draft: Model, evidence: str) -> BadSetting:
    return BadSetting(
        f"{draft.checkpoint.name} has another vocabulary than {model.checkpoint.name}: {evidence}.",
        "For --draft-model, choose a smaller model of the same family.",
    )


def _model_alone(checkpoint: Checkpoint, settings: Settings) -> Model:
    if is_whisper(checkpoint.config):
        refuse_other_tasks(checkpoint.name, settings.task)
        spec, way, parameters = describe_whisper(checkpoint)
        dtype = _stored_dtype(checkpoint.config, checkpoint.tensors)
        return Model(checkpoint, spec, dtype, (), parameters, fallback=way, task="transcribe")
    quantisation = read_quantisation(checkpoint)
    try:
        spec = describe(checkpoint.config, checkpoint.tensors)
    except NotNative as lack:
        return _fallback_model(checkpoint, str(lack), quantisation, settings)
    task = task_of(checkpoint, spec, settings.task)
    spec, notices = (spec, ()) if task == "generate" else pooled(checkpoint, spec, task)
    tensors = model_tensors(spec, checkpoint.tensors)
    if quantisation:
        quantisation = quantisation.applied_to(quantised_modules(weights(spec), tensors))
    if quantisation and quantisation.unreadable:
        return _fallback_model(checkpoint, f"weights in {quantisation.unreadable}", quantisation, settings)
    method = quantisation.method if quantisation else None
    # GGUF's converter widens norms and routers to float32, so they do not show the model's type.
    dtype = "bfloat16" if method == "gguf" else _stored_dtype(checkpoint.config, tensors)
    stored = tuple(as_stored(weights(spec), quantisation, tensors, dtype) if quantisation else weights(spec))
    if tensors:
        check_tensors(checkpoint.name, stored, tensors)
    notices += (*widening_notices(checkpoint.name, tensors), *_overruled(settings.quantization, quantisation))
    mostly = quantisation.block_scheme if quantisation else None
    head: tuple[Weight, ...] = ()
    if spec.mtp_layer and task == "generate" and "mtp.norm.weight" in tensors:
        head = tuple(mtp_weights(spec))
        head = tuple(as_stored(head, quantisation, tensors, dtype)) if quantisation else head
        try:
            check_tensors(checkpoint.name, head, {n: t for n, t in tensors.items() if n.startswith("mtp.")})
        except Error as error:
            head, unusable = (), f"The MTP head is not used. {error.message}"
            notices += (Notice("mtp_unused", "info", unusable),)
    return Model(
        checkpoint, spec, dtype, stored, parameter_count(stored), method, None, notices, mostly, task, head
    )


def _overruled(asked: str | None, quantisation: Quantisation | None) -> tuple[Notice, ...]:
    if not quantisation or asked == quantisation.method or not is_foreign_quantization(asked):
        return ()
    message = (
        f"--quantization {asked} has no effect here: the checkpoint's config says {quantisation.method}."
    )
    return (Notice("unused_option", "info", message),)


def _fallback_model(
    checkpoint: Checkpoint, reason: str, quantisation: Quantisation | None, settings: Settings
) -> Model:
    config, stored, assumed, guess = checkpoint.config, checkpoint.tensors, list[str](), ""
    if settings.task in ("embed", "score", "pooling") or config.text("model_type") in ENCODERS:
        fix = "For embeddings and reranking, choose a BERT, an XLM-RoBERTa or a Qwen3."
        raise Unsupported(f"{checkpoint.name} has {reason}, which snugllm cannot pool.", fix)
    if known := known_shape(config, stored):
        spec, listed = known, tuple(weights(known))
    else:
        refuse_encoders(checkpoint, reason)
        spec, listed, assumed, guess = infer_spec(config, stored, settings.max_model_len)
    text = weight_sizes.text_model(spec, stored)
    dtype, with_towers = _stored_dtype(config, text), not quantisation and loads_towers(spec.architecture)
    if text:
        towers = (tensor for name, tensor in stored.items() if with_towers and not text_name(name))
        sizes = weight_sizes.from_headers(spec, text, towers, quantised=bool(quantisation))
    elif quantisation and quantisation.unreadable and not (quantisation.rules and spec.moes):
        raise quantisation.refusal(checkpoint.name)  # only headers could give its size
    else:
        sizes = weight_sizes.from_config(spec, listed, quantisation, dtype)
        if with_towers and (config.has("vision_config") or config.has("audio_config")):
            assumed.append("only its text model is loaded, since only headers give the size of the rest")
    way = fallback(checkpoint, reason, sizes, quantisation, trusted=settings.trust_remote_code)
    message = f"For {checkpoint.name}, the plan assumes that {'; '.join(assumed)}."
    return Model(
        checkpoint,
        spec,
        dtype,
        listed,
        parameter_count(listed) if known or not text else weight_sizes.stored_parameters(text, quantisation),
        quantisation.method if quantisation else None,
        replace(way, guessed_layers=guess, guessed_weights=not (known or text)),
        (Notice("assumed", "info" if known else "warning", message),) * bool(assumed)
        + _overruled(settings.quantization, quantisation),
    )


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
