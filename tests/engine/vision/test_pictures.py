"""Pictures' files, good and bad, and the sizes to which they are scaled."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from seeing import picture

from snugllm import Error
from snugllm.engine.models.vision.spec import Tower
from snugllm.engine.models.vision.tiling import tiling_of
from snugllm.engine.text.pictures.decoding import decoded
from support import refused

SIZES = {"hidden_size": 8, "layers": 1, "heads": 1, "intermediate_size": 8, "output_size": 8}
SIZES |= {"epsilon": 1e-6, "patch_size": 16, "table_rows": 1}
QWEN = Tower(family="qwen3_5", merge=2, most_tokens=1024, least_pixels=1 << 16, **SIZES)
GEMMA = Tower(family="gemma4", merge=3, most_tokens=280, **SIZES)
SMOLVLM = Tower(family="smolvlm", merge=4, most_tokens=1088, tile_side=512, **SIZES)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(content):
    with decoded(content, "it") as image:
        return np.asarray(image)


def animated():
    first, second = (Image.new("RGB", (3, 2), colour) for colour in ("red", "blue"))
    return saved(first, "GIF", save_all=True, append_images=[second])


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("RGBA", (3, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (3, 2), (0, 0, 255, 51))), (204, 204, 255)),
        (saved(Image.new("LA", (3, 2), (0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (3, 2)), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("L", (3, 2), 77)), (77, 77, 77)),
        (saved(Image.new("1", (3, 2), 1)), (255, 255, 255)),
        (saved(Image.new("I;16", (3, 2), 100 * 257)), (100, 100, 100)),
        (saved(Image.new("CMYK", (3, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(Image.new("RGB", (3, 2), (9, 8, 7)), "WEBP", lossless=True), (9, 8, 7)),
        (animated(), (255, 0, 0)),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else str(each),
)
def test_every_kind_becomes_rgb_on_white(content, colour):
    assert pixels(content).tolist() == [[[*colour]] * 3] * 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    image, exif = Image.new("RGB", (64, 32), "black"), Image.Exif()
    image.paste("white", (0, 0, 32, 32))
    exif[0x0112] = 6  # to be turned clockwise, so its left is on top
    found = pixels(saved(image, kind, exif=exif))
    assert found.shape == (64, 32, 3) and found[:28].min() > 200 and found[36:].max() < 50


def claiming(width, height):
    content = bytearray(saved(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "fact"),
    [
        (claiming(6000, 6000), "6,000 by 6,000 pixels"),
        (claiming(1, 25_000_000), "limit for a side"),
        (claiming(25_000_000, 1), "limit for a side"),
        (claiming(100_000, 100_000), "far too many pixels"),
        (picture(90, 90)[:-200], "damaged"),
        (picture(90, 90, kind="JPEG")[:-200], "damaged"),
        (picture(9, 9, kind="TIFF"), "not a PNG"),
        (b"", "not a PNG"),
        (bytes(21 << 20), "the limit of 20"),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else each,
)
def test_a_bad_picture_is_refused_with_its_cause(content, fact):
    with refused("invalid_value", fact):
        pixels(content)


def test_a_huge_jpeg_is_decoded_at_a_smaller_scale():
    assert pixels(saved(Image.new("L", (8000, 4000), 9), "JPEG")).shape == (2000, 4000, 3)


@settings(max_examples=150)
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 300), st.binary(min_size=1, max_size=4)
)
def test_damage_gives_a_picture_or_our_own_error(kind, at, damage):
    content = picture(20, 20, kind=kind)
    try:
        assert pixels(content[:at] + damage + content[at + len(damage) :]).shape[2] == 3
    except Error as error:
        assert error.code == "invalid_value"


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.sampled_from([QWEN, GEMMA, SMOLVLM]))
def test_no_shape_takes_more_tokens_than_the_plan_allows(height, width, tower):
    tiling = tiling_of(tower, height, width)
    rows, columns = (side / tower.token_side for side in tiling.tile)
    assert rows.is_integer() and columns.is_integer()
    assert 1 <= rows * columns <= tower.tile_tokens and rows * columns * tiling.tiles <= tower.most_tokens


@given(st.integers(30, 5000), st.integers(30, 5000))
def test_sizes_are_those_of_transformers_processors(height, width):
    models = transformers.models
    qwens = models.qwen2_vl.image_processing_pil_qwen2_vl.smart_resize(height, width, 32, 1 << 16, 1 << 20)
    assert tiling_of(QWEN, height, width).tile == qwens
    gemmas = models.gemma4.image_processing_pil_gemma4.get_aspect_ratio_preserving_size
    assert tiling_of(GEMMA, height, width).tile == gemmas(height, width, 16, 280 * 9, 3)


def test_a_small_picture_keeps_its_shape_under_a_low_limit():
    assert tiling_of(replace(QWEN, most_tokens=16), 50, 50).tile == (128, 128)
