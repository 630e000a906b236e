"""Hugging Face's format: config.json, model.safetensors and tokenizer.json."""

import re

from ..config import Config
from ..sources.source import Source, read_config
from .safetensors import SafetensorsFormat

SENTENCEPIECE = ("tokenizer.model",)
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), SENTENCEPIECE, ("vocab.txt",))
_AUTO_GPTQ = re.compile(r"gptq_model-\dbit-+\d+g\.safetensors")


class HuggingFaceFormat(SafetensorsFormat):
    name, config_file, usual_vocabulary = "hf", "config.json", "tokenizer.json"
    tokenizer_companions = (
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
    )

    def unlisted_files(self, source: Source) -> tuple[str, ...]:
        names = tuple(filter(_AUTO_GPTQ.fullmatch, source.files))
        return names if len(names) == 1 else ()

    def vocabulary_files(self, source: Source) -> tuple[str, ...]:
        return next((files for files in _VOCABULARIES if source.files.issuperset(files)), ())

    def read_config(self, source: Source) -> Config:
        return read_config(source, self.config_file)


HF = HuggingFaceFormat("model.safetensors")
