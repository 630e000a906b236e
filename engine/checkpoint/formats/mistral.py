"""Mistral's own format: params.json, consolidated.safetensors and tekken.json."""

import re
from dataclasses import replace

from ..config import Config
from ..sources.source import Source, read_config
from .hugging_face import HF, SENTENCEPIECE
from .interface import StoredTensor
from .mistral_names import are_native, renamed_tensors
from .mistral_params import translate_params
from .safetensors import SafetensorsFormat

_TEKKEN = re.compile(r"[^/]*tekken[^/]*\.json")
_VERSIONED = re.compile(r"[^/]+\.model\.v(\d{1,4})(m\d+)?")
_SHARD = re.compile(r"consolidated[^/]*\.safetensors")
_NUMBERED = re.compile(r"(?P<stem>.+-)(?P<number>\d+)(?P<rest>-of-0*(?P<count>[1-9]\d{0,3})\.safetensors)")
_WHOLE_MODEL_KEYS = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")


class MistralFormat(SafetensorsFormat):
    name, config_file, usual_vocabulary = "mistral", "params.json", "tekken.json or tokenizer.model.v*"

    def unlisted_files(self, source: Source) -> tuple[str, ...]:
        """consolidated-00002-of-00003.safetensors tells of the two others."""
        names = set(filter(_SHARD.fullmatch, source.files))
        if names and (part := _NUMBERED.fullmatch(min(names))):
            digits, count = len(part["number"]), int(part["count"])
            names |= {f"{part['stem']}{number:0{digits}}{part['rest']}" for number in range(1, count + 1)}
        return tuple(sorted(names))

    def vocabulary_files(self, source: Source) -> tuple[str, ...]:
        if tekken := [file for file in source.files if _TEKKEN.fullmatch(file)]:
            return ("tekken.json" if "tekken.json" in tekken else max(tekken),)
        if versions := [
            (int(found[1]), file) for file in source.files if (found := _VERSIONED.fullmatch(file))
        ]:
            return (max(versions)[1],)
        return SENTENCEPIECE if source.files.issuperset(SENTENCEPIECE) else ()

    def read_config(self, source: Source) -> Config:
        sibling = HF.read_config(source)
        return translate_params(read_config(source, self.config_file), sibling)

    def translate(
        self, config: Config, tensors: dict[str, StoredTensor]
    ) -> tuple[Config, dict[str, StoredTensor]]:
        if not are_native(tensors):
            return config, tensors
        # They are named as a text model's, even where config.json describes a vision model.
        if (text := config.section("text_config")).values:
            shared = {key: config.values[key] for key in _WHOLE_MODEL_KEYS if config.has(key)}
            config = text.with_defaults(model_type="mistral", **shared)
        # Mistral lays out queries and keys for interleaved RoPE, and Hugging Face for half-split RoPE.
        return replace(config, values={**config.values, "rope_interleave": True}), renamed_tensors(tensors)


MISTRAL = MistralFormat("consolidated.safetensors")
