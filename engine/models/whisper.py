"""Whisper, which runs through transformers. Its spec is its decoder's; `AudioEncoder` is the rest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.config import Config
from ..checkpoint.formats.interface import FLOAT_TYPES
from ..errors import BadSetting, Unsupported
from .fallback.support import Fallback
from .fallback.weight_sizes import Amount, WeightSizes
from .spec import MLP, Attention, Layer, ModelSpec, Rope

WINDOW_POSITIONS = 1500  # what the encoder makes of 30 seconds


@dataclass(frozen=True)
class AudioEncoder:
    layers: int
    heads: int
    intermediate_size: int
    mel_bins: int

    @classmethod
    def of(cls, config: Config) -> "AudioEncoder":
        keys = ("encoder_layers", "encoder_attention_heads", "encoder_ffn_dim", "num_mel_bins")
        return cls(*(config.integer(key, most=1 << 16) for key in keys))


class Whisper(NamedTuple):
    spec: ModelSpec
    fallback: Fallback
    parameters: int


def is_whisper(config: Config) -> bool:
    return config.values.get("model_type") == "whisper"


def refuse_other_tasks(name: str, asked: str) -> None:
    """To vLLM, Whisper's runner is `generate`."""
    if asked not in ("auto", "generate", "transcribe"):
        raise BadSetting(f"--task is {asked}, but {name} transcribes speech.", "Leave --task unset.")


def describe_whisper(checkpoint: Checkpoint) -> Whisper:
    config = checkpoint.config
    width, heads = config.integer("d_model", most=1 << 16), config.integer("decoder_attention_heads")
    if width % heads:
        raise config.complaint("decoder_attention_heads", f"a divisor of the d_model, {width}")
    if config.integer("max_source_positions", WINDOW_POSITIONS) != WINDOW_POSITIONS:
        raise config.complaint("max_source_positions", f"{WINDOW_POSITIONS}, for windows of 30 seconds")
    attention = Attention(heads, heads, width // heads, math.sqrt(heads / width), Rope(()))
    layer = Layer(attention, MLP(config.integer("decoder_ffn_dim")))
    spec = ModelSpec(
        architecture="whisper",
        vocab_size=config.integer("vocab_size"),
        hidden_size=width,
        layers=(layer,) * config.integer("decoder_layers", most=1024),
        norm_epsilon=1e-5,
        tied_embeddings=config.boolean("tie_word_embeddings", True),
        max_model_len=config.integer("max_target_positions", 448),
    )
    encoder, decoder = _parameters(spec, AudioEncoder.of(config), config.integer("decoder_ffn_dim"))
    sizes = WeightSizes(Amount(encoder + decoder, 0), Amount(decoder, 0))
    obstacle = None
    if config.has("quantization_config") or any(
        t.dtype not in FLOAT_TYPES for t in checkpoint.tensors.values()
    ):
        found = f"{checkpoint.name} is a quantised Whisper, which cannot run here."
        obstacle = Unsupported(found, "Use its original, such as openai/whisper-large-v3-turbo.")
    return Whisper(spec, Fallback("an audio encoder", sizes, True, False, obstacle), encoder + decoder)


def _parameters(spec: ModelSpec, encoder: AudioEncoder, decoder_mlp_size: int) -> tuple[int, int]:
    """The encoder's and the decoder's. Attention and the MLP each come with a layer norm."""
    width = spec.hidden_size
    attention, norm = 4 * width * width + 5 * width, 2 * width

    def mlp(size: int) -> int:
        return 2 * width * size + size + 3 * width

    convolutions = width * (3 * encoder.mel_bins + 3 * width + 2)
    tables = width * (spec.vocab_size * (2 - spec.tied_embeddings) + spec.max_model_len)
    encoder_layers = encoder.layers * (attention + mlp(encoder.intermediate_size))
    return (
        convolutions + WINDOW_POSITIONS * width + encoder_layers + norm,
        tables + len(spec.layers) * (2 * attention + mlp(decoder_mlp_size)) + norm,
    )
