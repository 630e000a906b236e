"""A model's vision tower, with where it is stored. A model without a usable one is told why."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ...checkpoint.checkpoint import PROCESSOR_FILES, Checkpoint
from ...checkpoint.config import Config
from ...checkpoint.formats.gguf.config import quantization_of
from ...checkpoint.projectors import Projector, projectors_beside
from ...checkpoint.quantisation import read_quantisation
from ...checkpoint.schemes import Tensors
from ...checkpoint.sources.hub_cache import origin_of
from ...checkpoint.sources.source import Folder, read_config
from ...errors import BadCheckpoint, BadSetting, NotNative, Unsupported
from ...settings import Settings
from ..quantised import as_stored
from ..spec import ModelSpec
from ..tensors import check_tensors
from ..weights import Weight
from .configs import FAMILIES, GGUF_FAMILIES, tower_of, tower_of_mmproj
from .spec import Tower
from .weights import tower_tensors, tower_weights

USUAL_PICTURES = 32  # in one prompt. They cost no memory of the device, since they are encoded in turn
_TEXT_ONLY = "It reads only text.", "Leave the picture out, or choose a model that sees, such as Qwen3.5."


@dataclass(frozen=True)
class Vision:
    tower: Tower
    weights: tuple[Weight, ...]
    most_pictures: int
    projector: Projector | None = None  # if the checkpoint does not hold it

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        stored = self.projector.tensors if self.projector else checkpoint.tensors
        return tower_tensors(self.tower.family, stored, is_gguf=bool(self.projector))


@dataclass(frozen=True)
class NoVision:
    cause: str = _TEXT_ONLY[0]
    fix: str = _TEXT_ONLY[1]
    is_fault: bool = False  # the user would expect it to see
    lacks_mmproj: bool = False


def find_vision(checkpoint: Checkpoint, text: ModelSpec, settings: Settings) -> Vision | NoVision:
    if settings.mmproj and not checkpoint.is_gguf:
        raise BadSetting(f"--mmproj is for a GGUF model, which {checkpoint.name} is not.", "Leave it out.")
    if settings.language_model_only or not (most_pictures := _most_pictures(settings)):
        flag = "--language-model-only" if settings.language_model_only else "--limit-mm-per-prompt"
        return NoVision(f"It was started with {flag}.", "Start it without that.")
    try:
        found = (
            _in_mmproj(checkpoint, text, settings) if checkpoint.is_gguf else _in_checkpoint(checkpoint, text)
        )
    except (NotNative, BadCheckpoint, Unsupported) as error:
        if settings.mmproj and not isinstance(error, NotNative):
            raise
        cause = f"It has {error}, which snugllm lacks." if isinstance(error, NotNative) else error.message
        return NoVision(f"Its vision tower cannot be used. {cause}", "Try another copy of the model.", True)
    if isinstance(found, NoVision):
        return found
    return replace(found, tower=_limited(found.tower, settings.max_image_tokens), most_pictures=most_pictures)


def _most_pictures(settings: Settings) -> int:
    limits = settings.limit_mm_per_prompt if isinstance(settings.limit_mm_per_prompt, dict) else {}
    limit = limits.get("image", USUAL_PICTURES)
    count = limit.get("count", USUAL_PICTURES) if isinstance(limit, dict) else limit
    if type(count) is not int or count < 0:
        raise BadSetting(
            "--limit-mm-per-prompt has no count of images.", """Give one, as in '{"image": 4}'."""
        )
    return count


def _limited(tower: Tower, tokens: int | None) -> Tower:
    if not tokens:
        return tower
    if tower.tile_side and tokens < tower.tile_tokens:
        fix = f"This model's least is {tower.tile_tokens}."
        raise BadSetting(f"--max-image-tokens is {tokens}, which is too few for a picture.", fix)
    if tower.family == "gemma4":  # whose table must have a row for each patch of a strip
        tokens = min(tokens, tower.table_rows // 2 // tower.merge)
    return replace(tower, most_tokens=min(tokens, tower.most_tokens) if tower.tile_side else tokens)


def _in_checkpoint(checkpoint: Checkpoint, text: ModelSpec) -> Vision | NoVision:
    config = checkpoint.config
    if not config.has("vision_config") or text.architecture not in FAMILIES:
        lack = NoVision(f"snugllm runs only the text half of {text.architecture}.")
        return lack if config.has("vision_config") else NoVision()
    family = FAMILIES[text.architecture]
    tensors = tower_tensors(family, checkpoint.tensors, is_gguf=False)
    if checkpoint.tensors and "patch_embd.weight" not in tensors:
        return NoVision("This copy has no vision tower.", "Use one that has.")
    own, whole = (read_config(checkpoint.source, file) for file in PROCESSOR_FILES)
    tower = tower_of(family, config, own if own.values else whole.section("image_processor"), text)
    return Vision(tower, _stored(tower, checkpoint, tensors), 0)


def _in_mmproj(checkpoint: Checkpoint, text: ModelSpec, settings: Settings) -> Vision | NoVision:
    family, kind = GGUF_FAMILIES.get(text.architecture, (None, ""))
    if settings.mmproj:
        checkpoint = replace(checkpoint, projector_path=Path(os.path.expanduser(settings.mmproj)))
    for projector in projectors_beside(checkpoint) if family else ():
        keys = projector.keys
        stated = keys.text("clip.vision.projector_type", keys.text("clip.projector_type", ""))
        if family and stated == kind and keys.values.get("clip.vision.projection_dim") == text.hidden_size:
            tensors = tower_tensors(family, projector.tensors, is_gguf=True)
            tower = tower_of_mmproj(family, keys, tensors, checkpoint.config, text)
            own = replace(
                checkpoint, name=keys.file, config=Config(keys.file, quantization_of(projector.tensors))
            )
            return Vision(tower, _stored(tower, own, tensors), 0, projector)
    if settings.mmproj:
        found = f"{settings.mmproj} is no vision tower that snugllm can run for {checkpoint.name}."
        raise BadSetting(found, "Give the mmproj file from the model's own repository.")
    if family in (None, "smolvlm"):
        return NoVision()
    fix = "Give one with --mmproj FILE."
    if isinstance(source := checkpoint.source, Folder):
        folder = (source.path / checkpoint.selection.shards[0]).parent
        fix = f"Download one from the model's repository into {folder}, or give --mmproj FILE."
        fix = f"`llm pull {checkpoint.name}` fetches one." if origin_of(source.path) else fix
    return NoVision("No mmproj file for it is beside it.", fix, lacks_mmproj=True)


def _stored(tower: Tower, checkpoint: Checkpoint, tensors: Tensors) -> tuple[Weight, ...]:
    weights = tuple(tower_weights(tower))
    if not tensors:
        return weights
    if quantisation := read_quantisation(checkpoint):
        weights = tuple(as_stored(weights, quantisation, tensors, "bfloat16"))
    modules = {source.module for weight in weights for source in weight.sources}
    needed = {
        name: each for name, each in tensors.items() if name in modules or name.rpartition(".")[0] in modules
    }
    check_tensors(checkpoint.name, weights, needed)
    return weights
