"""From a picture's file to RGB pixels, in bounded memory. Pillow is imported only when one is met."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ...errors import BadRequest
from ...units import MIB, format_size

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PICTURE_BYTES = 20 * MIB
MOST_PIXELS = 25_000_000  # a 6K screenshot
_MOST_JPEG_PIXELS = 170_000_000  # since it can be decoded at a smaller scale
_MOST_WEBP_PIXELS = 17_000_000
_LONGEST_SIDE = 32_768  # scaling takes memory for each row and column, however few pixels they have
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DECODING = threading.Lock()  # one at a time, since the plan budgets memory for one


@contextmanager
def decoded(content: bytes, name: str) -> Iterator["Image"]:
    """Upright, and on white where it is transparent. Of an animation it is the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if len(content) > MOST_PICTURE_BYTES:
        found = f"{name} is larger than the limit of {format_size(MOST_PICTURE_BYTES)}."
        raise BadRequest(found, "Save it smaller, or as a JPEG.", name)
    with _DECODING, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
            _shrink_or_refuse(image, name)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            image = _as_rgb(image)
        except UnidentifiedImageError:
            raise BadRequest(
                f"{name} is not a PNG, JPEG, WebP or GIF picture.", "Convert it.", name
            ) from None
        except Image.DecompressionBombError:
            raise _too_large(name, "far too many pixels") from None
        except BadRequest:
            raise
        except Exception:  # each of Pillow's decoders fails in its own way
            raise BadRequest(f"{name} is damaged, or was cut short.", "Send it again.", name) from None
        yield image


def _shrink_or_refuse(image: "Image", name: str) -> None:
    width, height = image.size
    # WebP's decoder holds several copies, and a progressive JPEG's holds the full size at any scale.
    most = _MOST_WEBP_PIXELS if image.format == "WEBP" else MOST_PIXELS
    if most < width * height <= _MOST_JPEG_PIXELS and not image.info.get("progressive"):
        scale = next(scale for scale in (2, 4, 8) if width * height < most * scale**2)
        image.draft("RGB", (max(1, width // scale), max(1, height // scale)))
    if image.width * image.height > most:
        raise _too_large(name, f"{width:,} by {height:,} pixels", most)
    if max(image.size) > _LONGEST_SIDE:
        found = f"{name} has {width:,} by {height:,} pixels, and the limit for a side is {_LONGEST_SIDE:,}."
        raise BadRequest(found, "Scale it down, or cut it into parts.", name)


def _too_large(name: str, size: str, most: int = MOST_PIXELS) -> BadRequest:
    return BadRequest(
        f"{name} has {size}, and the limit is {most // 10**6} megapixels.", "Scale it down.", name
    )


def _as_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
