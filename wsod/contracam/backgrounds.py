"""Background mixup: one image's objects on another image's background.

An image is [H,W,D], of pixels or tokens. A mask is [h,w], from 0 to 1, and spans the whole image.
"""

import cv2
import numpy as np

OBJECT_THRESHOLD = 0.2  # inclusive


def _resize_mask(mask: np.ndarray, image: np.ndarray) -> np.ndarray:
    return cv2.resize(mask.astype(np.float32), image.shape[1::-1])


def _find_object_bounds(mask: np.ndarray) -> tuple[int, int, int, int] | None:
    """Return the box around all objects, or None if it is empty or the whole mask."""
    x, y, width, height = cv2.boundingRect((mask >= OBJECT_THRESHOLD).view(np.uint8))
    return (x, y, x + width, y + height) if 0 < width * height < mask.size else None


def tile_background(image: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """Return ``image`` with its objects' box tiled over by the largest strip outside that box.

    Returns None if ``mask`` has no object or leaves no strip.
    """
    bounds = _find_object_bounds(_resize_mask(mask, image))
    if not bounds:
        return None
    x1, y1, x2, y2 = bounds
    strip = max(image[:y1], image[y2:], image[:, :x1], image[:, x2:], key=np.size)
    background = image.copy()
    rows = strip.take(range(y1, y2), 0, mode="wrap")
    background[y1:y2, x1:x2] = rows.take(range(x1, x2), 1, mode="wrap")
    return background


def mix_background(image: np.ndarray, mask: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return ``mask * image + (1 - mask) * background``, or ``image`` if it cannot be tiled."""
    mask = _resize_mask(mask, image)
    if not _find_object_bounds(mask):
        return image
    for axis, size in enumerate(mask.shape):  # nearest-neighbor resizing, for any dtype and depth
        indices = (2 * np.arange(size) + 1) * background.shape[axis] // (2 * size)
        background = background.take(indices, axis)
    mixed = background + mask[..., None] * (image.astype(np.float32) - background)
    return (mixed.round() if image.dtype == np.uint8 else mixed).astype(image.dtype)
