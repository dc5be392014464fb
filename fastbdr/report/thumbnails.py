"""Finds the image in a sample and encodes it as a data URL. Only encoding needs Pillow."""

import io
import os
from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbdr._extras import require
from fastbdr._warnings import warn_user

_MAX_SIZE = 112  # 60 thumbnails of random pixels take under 1 MB
_MAX_LOSSLESS_SIZE = 48
_MIN_IMAGE_SIZE = 8
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_DEPTH = 3
_MAX_FIELDS = 8  # later items of a list are treated as data, not as fields


def encode_thumbnail(sample: object) -> str | None:
    """Return a thumbnail of the first image in `sample` as a data URL, or None."""
    image = next(_find_images(sample, _MAX_DEPTH), None)
    if image is None:
        return None
    try:
        thumbnail = convert_to_rgb(_open_image(image) if isinstance(image, os.PathLike) else image)
    except (ModuleNotFoundError, OSError) as error:
        warn_user(f"the report lacks an image: {error}")
        return None
    thumbnail.thumbnail((_MAX_SIZE, _MAX_SIZE))
    image_format = "png" if max(thumbnail.size) <= _MAX_LOSSLESS_SIZE else "jpeg"
    file = io.BytesIO()
    thumbnail.save(file, image_format, quality=88)
    return f"data:image/{image_format};base64,{b64encode(file.getvalue()).decode()}"


def convert_to_rgb(image: Any) -> Any:
    """Return an 8-bit RGB Pillow image from a Pillow image or a [height, width, channels] array."""
    pillow = require("PIL.Image", "report")
    if isinstance(image, np.ndarray) or image.mode[0] in "IF":  # modes with more than 8 bits
        image = pillow.fromarray(_scale_to_uint8(np.atleast_3d(np.asarray(image))))
    if image.has_transparency_data:  # on grey, both black and white shapes show
        image = pillow.alpha_composite(
            pillow.new("RGBA", image.size, "grey"), image.convert("RGBA")
        )
    return image.convert("RGB")


def _open_image(path: os.PathLike[str]) -> Any:
    with require("PIL.Image", "report").open(path) as image:
        image.draft(None, (_MAX_SIZE, _MAX_SIZE))
        return require("PIL.ImageOps", "report").exif_transpose(image)


def _find_images(value: Any, depth: int) -> Iterator[Any]:
    """Yield each image nested in `value`, as a path, a Pillow image or an HWC array."""
    if isinstance(value, Mapping | tuple | list):
        fields = value.values() if isinstance(value, Mapping) else value[:_MAX_FIELDS]
        for field in fields if depth else ():
            yield from _find_images(field, depth - 1)
    elif isinstance(value, os.PathLike) or hasattr(value, "getbands"):
        yield value
    elif getattr(value, "ndim", 0) in (2, 3):
        pixels = np.asarray(value.detach().cpu().float() if hasattr(value, "detach") else value)
        if pixels.ndim == 3 and len(pixels) in _CHANNEL_COUNTS:
            pixels = np.moveaxis(pixels, 0, -1)
        pixels = np.atleast_3d(pixels)
        *sides, channels = pixels.shape
        has_image_shape = channels in _CHANNEL_COUNTS and min(sides) >= _MIN_IMAGE_SIZE
        if has_image_shape and pixels.dtype.kind in "buif":
            yield pixels


def _scale_to_uint8(pixels: NDArray[Any]) -> NDArray[Any]:
    """Min-max scale to [0, 255], which approximately inverts a normalisation."""
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    if pixels.dtype == np.uint8:
        return pixels
    pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
    pixels -= pixels.min()
    pixels *= 255 / (pixels.max() or 1)
    return pixels.round().astype(np.uint8)
