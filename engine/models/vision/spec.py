"""A vision tower as the rest of the engine sees it.

A picture becomes tiles, which the tower encodes one at a time. A tile is cut into patches, and each square of
`merge` by `merge` patches becomes one token of the language model.
"""

from dataclasses import dataclass
from typing import Literal

from ....kernels.interface import Ungated

Family = Literal["qwen3_5", "gemma3", "gemma4", "smolvlm"]


@dataclass(frozen=True, kw_only=True)
class Tower:
    family: Family
    hidden_size: int
    layers: int
    heads: int
    intermediate_size: int
    output_size: int  # the language model's hidden size
    epsilon: float
    patch_size: int
    merge: int
    table_rows: int  # of its position embeddings
    most_tokens: int  # for one picture
    tile_side: int = 0  # in pixels, if every tile is a square of one size
    least_pixels: int = 0  # to which a small picture is enlarged
    activation: Ungated = "gelu_tanh"
    rope_theta: float = 0.0  # if it has RoPE, half of whose frequencies go by the row and half by the column
    mean: tuple[float, ...] = (0.5,) * 3
    std: tuple[float, ...] = (0.5,) * 3
    # How the patch embedding is stored: a still picture stands for each frame of a video.
    frames: int = 1
    frames_apart: bool = False
    channels_last: bool = False
    clamps: bool = False  # the input and the output of every matmul
    standardises: bool = False
    # What it asks of the language model.
    mrope_sections: tuple[int, ...] = ()  # how many frequencies go by time, by the row and by the column
    both_ways: Literal["", "all", "sliding"] = ""  # the layers in which a picture's tokens all see each other

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.merge * self.patch_size

    @property
    def tile_tokens(self) -> int:
        """At most."""
        return (self.tile_side // self.token_side) ** 2 or self.most_tokens

    @property
    def tile_patches(self) -> int:
        return self.tile_tokens * self.merge**2

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_size**2 * (1 if self.frames_apart else self.frames)

    @property
    def taps(self) -> int:
        """How many rows of the table make a patch's position embedding."""
        return {"qwen3_5": 4, "gemma4": 2}.get(self.family, 1)

    @property
    def rope_gap(self) -> int:
        """As in `HeadRotation`, or 0."""
        return self.head_dim // (4 if self.family == "gemma4" else 2) * bool(self.rope_theta)

    @property
    def gated(self) -> bool:
        """Whether its layers are Gemma's, with RMSNorms and a gated MLP, and not a plain ViT's."""
        return self.family == "gemma4"
