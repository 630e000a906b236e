"""A model as the rest of the engine sees it. Nothing here or beyond knows a family's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rotary:
    """Channels j and j + size / 2 of a head turn by `frequencies[j]` radians a position."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True)
class Attention:
    query_heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary
    window: int | None = None  # the current token and those before it
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.kv_width


@dataclass(frozen=True)
class FeedForward:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    feed_forward: FeedForward


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocabulary: int
    width: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied_embeddings: bool
    max_model_len: int

    @property
    def varied_depth(self) -> int:
        """How many layers come before all the rest are repeats."""
        return max(map(self.layers.index, self.layers)) + 1

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones. Layers that turn alike share a table."""
        return list(dict.fromkeys(layer.mixer.rotary for layer in self.layers))
