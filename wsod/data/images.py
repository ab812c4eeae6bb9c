"""Decoding of image files to upright 8-bit RGB."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from upath import UPath

from wsod.data.dataset import Size
from wsod.data.listing import filter_by_suffix, list_files
from wsod.errors import WsodError
from wsod.storage import open_file

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
# HEIC files are listed as images although they cannot be decoded, so that an error names them.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
OVERLAY_SUFFIX = ".wsod.jpg"  # of the visualizations that wsod writes, which are never inputs
MAX_PIXEL_COUNT = 120_000_000
MIN_DECODED_SIDE = 1200  # an image is halved while its shorter side stays at least this long
THUMBNAIL_SIDE = 32  # the min_side that suffices to test whether an image decodes

# Pillow's default of 1 MB for one chunk rejects the XMP history that image editors embed.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY

ImageSource = str | os.PathLike | UPath | np.ndarray | Image.Image


class DecodedImage(NamedTuple):
    rgb: np.ndarray  # [H,W,3] uint8, possibly downscaled
    size: Size  # width and height at full resolution, after EXIF rotation


def find_files(directory: UPath, suffixes: tuple[str, ...]) -> list[str]:
    """Return the sorted relative paths of the non-hidden files that have one of ``suffixes``."""
    return filter_by_suffix(list_files(directory, "**/[!.]*").paths, *suffixes)


@contextmanager
def open_image(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Check the header alone, and convert Pillow's errors in the block to a ``WsodError``."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)
        if image.width * image.height > MAX_PIXEL_COUNT:
            raise Image.DecompressionBombError
        # Loading, which even a PNG's getexif does, discards the raw mode.
        image.info["is_16_bit_color"] = bool(re.search("(RGBA?|LA);16", str(image.tile)))
        yield image
    except Image.DecompressionBombError as error:
        limit = MAX_PIXEL_COUNT // 10**6
        raise WsodError(f"{name} is over the limit of {limit} megapixels") from error
    except UnidentifiedImageError as error:
        raise WsodError(f"{name} is corrupt, or not one of {', '.join(FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, RuntimeError) as error:
        raise WsodError(f"{name} is corrupt: {error}") from error


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. From 5 to 8, stored rows are displayed as columns."""
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _compute_reduction_factor(size: Size, min_side: int) -> int:
    """Return the largest power of two that leaves the shorter side at least ``min_side``."""
    return 2 ** max((min(size) // min_side).bit_length() - 1, 0)


def decode_image(content: bytes, name: str, min_side: int = MIN_DECODED_SIDE) -> DecodedImage:
    """Decode a file's content. ``name`` appears in the error if it is corrupt or truncated."""
    with open_image(file := io.BytesIO(content), name) as image:
        return decode_pixels(image, file, min_side)


def decode_pixels(image: Image.Image, file: IO[bytes], min_side: int) -> DecodedImage:
    """Decode an ``image`` that ``open_image`` has opened from ``file``."""
    # Pillow already reports a TIFF's size after rotation.
    is_transposed = image.format != "TIFF" and get_orientation(image) in range(5, 9)
    size = image.size[::-1] if is_transposed else image.size
    factor = _compute_reduction_factor(size, min_side)
    image.draft(None, (image.width // factor, image.height // factor))
    # Pillow keeps only the high byte of 16-bit color, which is near zero for 12-bit data.
    if image.info["is_16_bit_color"] and np.asarray(image.convert("RGB")).max() < 64:
        import cv2

        file.seek(0)
        samples = np.asarray(cv2.imdecode(np.frombuffer(file.read(), "u1"), cv2.IMREAD_UNCHANGED))
        bgr, alpha = np.dsplit(samples, [3])
        metadata, image = image.info, _scale_to_8_bits(np.flip(bgr, axis=2))
        image.info = metadata
        if alpha.size:
            image.putalpha(_scale_to_8_bits(alpha.squeeze(2)))
    return DecodedImage(_convert_to_rgb(image, min_side).rgb, size)


def _scale_to_8_bits(samples: np.ndarray) -> Image.Image:
    """Scale by the bit depth that the samples use, whatever the depth of their container.

    That is 8, 10, 12, 14, ... bits; for floats it may be less, down to the range 0 to 1. The
    brightest 0.1% of samples may saturate, so that an outlier does not darken the image.
    """
    values = np.nan_to_num(samples.astype(np.float32), posinf=0).clip(0)
    peak = int(np.quantile(values, 0.999, method="lower"))
    bit_depth = max(peak.bit_length(), 1 if samples.dtype.kind == "f" else 8)
    if bit_depth > 8:
        bit_depth += bit_depth % 2
    white = 2.0**bit_depth - 1
    return Image.fromarray((values.clip(max=white) * (255 / white)).round().astype(np.uint8))


def _convert_to_rgb(image: Image.Image, min_side: int = MIN_DECODED_SIDE) -> DecodedImage:
    if get_orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    size = image.size
    if image.mode.startswith(("I", "F")):  # Image.convert would clip these at 255
        image = _scale_to_8_bits(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    factor = _compute_reduction_factor(size, min_side)
    return DecodedImage(np.asarray(image.reduce(factor) if factor > 1 else image), size)


def encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def load_image(source: ImageSource) -> DecodedImage:
    """Decode a file, or convert an image that is already in memory."""
    if isinstance(source, Image.Image):
        return _convert_to_rgb(source)
    if not isinstance(source, np.ndarray):
        with open_file(url := str(source)) as file, open_image(file, url) as image:
            return decode_pixels(image, file, MIN_DECODED_SIDE)
    if source.dtype != np.uint8 or not source.size or source.shape[2:] not in ((), (3,), (4,)):
        raise WsodError(f"an image array must be uint8 [H,W,3], not {source.dtype} {source.shape}")
    return _convert_to_rgb(Image.fromarray(source))
