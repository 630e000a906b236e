"""Whether a checkpoint embeds or scores, and how. Its sentence-transformers files decide, or else --task."""

from dataclasses import replace
from pathlib import PurePath
from typing import Literal

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.sentence_transformers import Pipeline, read_pipeline
from ..checkpoint.sources.source import read_config
from ..errors import BadSetting, Unsupported, brief
from ..events import Notice
from .spec import ModelSpec, Pooling
from .tasks import Task

_Mode = Literal["first", "mean", "last"]
# sentence-transformers' names, each with the switch that its older files have instead.
_MODES: dict[str, tuple[_Mode, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_GGUF_MODES: dict[int, _Mode] = {1: "mean", 2: "first", 3: "last"}
_GGUF_RANK = 4
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")
_QWEN_ANSWERS = ("no", "yes")


def task_of(checkpoint: Checkpoint, spec: ModelSpec, asked: str) -> Task:
    """A reranker that is a whole language model still generates, unless it is asked to pool."""
    if asked == "generate" and not spec.encoder:
        return "generate"
    config, modules = checkpoint.config, read_pipeline(checkpoint.source).modules
    own: Task = "generate"
    if _classifies(config) or config.has("classifier_from_token") or _gguf_type(config) == _GGUF_RANK:
        own = "score"
    elif spec.encoder or "Pooling" in modules or _gguf_type(config) in _GGUF_MODES:
        own = "embed"
    can_score = own == "score" or is_language_reranker(checkpoint)
    if asked == "pooling":
        return "score" if can_score else "embed"
    if asked == "embed":
        return "embed"
    if asked == "auto" or (asked == "score" and can_score):
        return own if asked == "auto" else "score"
    fix = "Leave --task unset: the rerank and score routes then use the cosine of its embeddings."
    raise BadSetting(
        f"--task is {asked}, which {checkpoint.name} cannot do.",
        fix if (asked, own) == ("score", "embed") else "Leave --task unset, or choose another model.",
    )


def is_language_reranker(checkpoint: Checkpoint) -> bool:
    """Whether it is a language model that was trained to answer yes or no, as Qwen3-Reranker was."""
    # A folder that merely holds the model says nothing about it. The hub's cache adds snapshots/COMMIT.
    own_name = PurePath(checkpoint.name.partition("/snapshots/")[0]).name
    by_name = "rerank" in own_name.lower() and checkpoint.config.text("model_type") == "qwen3"
    return by_name or "LogitScore" in read_pipeline(checkpoint.source).modules


def pooled(checkpoint: Checkpoint, spec: ModelSpec, task: Task) -> tuple[ModelSpec, tuple[Notice, ...]]:
    """The spec for a task of embedding or scoring."""
    pipeline = read_pipeline(checkpoint.source)
    if unknown := [kind for kind in pipeline.modules if kind not in _KNOWN_MODULES]:
        found = (
            f"{checkpoint.name} needs sentence-transformers' {brief(unknown[0])} module, which snugllm lacks."
        )
        raise Unsupported(found, "Choose a model that only pools and normalises, such as BGE or E5.")
    spec = replace(spec, max_model_len=min(spec.max_model_len, _stated_limit(checkpoint, spec, pipeline)))
    if task == "score":
        return replace(spec, pooling=_scoring(checkpoint, spec, pipeline)), ()
    if "Pooling" in pipeline.modules:
        pooling = Pooling(_mode(pipeline.modules["Pooling"]), "Normalize" in pipeline.modules)
        return replace(spec, pooling=pooling), ()
    if mode := _GGUF_MODES.get(_gguf_type(checkpoint.config)):
        return replace(spec, pooling=Pooling(mode, normalises=True)), ()
    how = "the mean of its tokens" if spec.encoder else "its last token"
    guess = Notice(
        "pooling_assumed",
        "warning",
        f"{checkpoint.name} has no sentence-transformers files, so a text's embedding is {how}, normalised.",
        "If it was not trained to make embeddings, they will be poor.",
    )
    return replace(spec, pooling=Pooling("mean" if spec.encoder else "last", normalises=True)), (guess,)


def _classifies(config: Config) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.texts("architectures"))


def _gguf_type(config: Config) -> int:
    return config.integer("gguf_pooling_type", 0, least=0)


def _stated_limit(checkpoint: Checkpoint, spec: ModelSpec, pipeline: Pipeline) -> int:
    """Newer files leave it to the tokenizer's config, where no limit is written as a huge number."""
    if pipeline.transformer.has("max_seq_length"):
        return pipeline.transformer.integer("max_seq_length", least=4)
    limit = read_config(checkpoint.source, "tokenizer_config.json").values.get("model_max_length")
    return limit if type(limit) is int and limit >= 4 else spec.max_model_len


def _mode(config: Config) -> _Mode:
    by_switch = {switch: name for name, (_, switch) in _MODES.items()}
    switched = [
        by_switch.get(key, key)
        for key in config.values
        if key.startswith("pooling_mode_") and config.boolean(key)
    ]
    stated = config.values.get("pooling_mode") or switched or "mean"
    name = stated[0] if isinstance(stated, list) and len(stated) == 1 else stated
    if not isinstance(name, str) or name not in _MODES:
        found = f"{config.file} asks for the pooling {brief(name)}, which snugllm lacks."
        raise Unsupported(found, "Choose a model that pools by its first token, its last, or their mean.")
    return _MODES[name][0]


def _scoring(checkpoint: Checkpoint, spec: ModelSpec, pipeline: Pipeline) -> Pooling:
    config, answers = checkpoint.config, _answers(checkpoint, spec, pipeline)
    labels = len(answers or config.section("id2label").values) or config.integer("num_labels", 2)
    if labels > 2:
        found = f"{checkpoint.name} is a classifier with {labels} labels, so it gives no one score."
        raise Unsupported(found, "Choose a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.")
    stated = (
        pipeline.model.text("activation_fn", "")
        or config.section("sentence_transformers").text("activation_fn", "")
        or config.text("sbert_ce_default_activation_function", "")
    )
    sigmoid = not stated.endswith("Identity")
    return Pooling("first" if spec.encoder else "last", labels=labels, answers=answers, sigmoid=sigmoid)


def _answers(checkpoint: Checkpoint, spec: ModelSpec, pipeline: Pipeline) -> tuple[int | str, ...]:
    """None if it has a classifier of its own."""
    if spec.encoder or "score.weight" in checkpoint.tensors:
        return ()
    if stated := pipeline.modules.get("LogitScore"):
        keys = ("false_token_id", "true_token_id")[not stated.has("false_token_id") :]
        return tuple(stated.integer(key, least=0, most=spec.vocab_size - 1) for key in keys)
    return tuple(checkpoint.config.texts("classifier_from_token")) or _QWEN_ANSWERS
