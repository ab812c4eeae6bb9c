"""Patch grids: how an image of any aspect ratio maps to a fixed number of patches.

Every size is (width, height).
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from torch import Tensor

MAX_ASPECT_RATIO = 4  # a more elongated image is resized to this ratio


def compute_grid_size(image_size: Sequence[int], patch_count: int) -> tuple[int, int]:
    """Return (columns, rows): at most ``patch_count`` patches, in the image's aspect ratio."""
    ratio = min(max(image_size) / min(image_size), MAX_ASPECT_RATIO)
    short_side = round(math.sqrt(patch_count / ratio))
    long_side = min(round(short_side * ratio), patch_count // short_side)
    return (long_side, short_side) if image_size[0] >= image_size[1] else (short_side, long_side)


def reshape_to_grid[Array: (np.ndarray, Tensor)](tokens: Array, image_size: Sequence[int]) -> Array:
    """Return a view [H,W,D] of an image's stored ``tokens`` [T,D], without their padding."""
    columns, rows = compute_grid_size(image_size, len(tokens))
    return tokens[: columns * rows].reshape(rows, columns, -1)


def resize_image(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resize bicubically, or by area averaging if the pixel count falls by more than half."""
    is_downsampled = math.prod(image.shape[:2]) > 2 * math.prod(size)
    interpolation = cv2.INTER_AREA if is_downsampled else cv2.INTER_CUBIC
    return cv2.resize(image, tuple(size), interpolation=interpolation)
