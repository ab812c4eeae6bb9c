"""Views: the network's input batches, for training and inference. Sizes are (width, height)."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from wsod.backbones.grids import compute_grid_size, resize_image

CANVAS_MULTIPLE = 4  # canvas sides are multiples of this many patches, so that few shapes occur
PADDING_COLOR = (124, 116, 104)  # the ImageNet mean


class View(NamedTuple):
    """B images, each in the top left corner of a canvas of one size."""

    inputs: Tensor  # uint8 pixels [B,H,W,3], or cached tokens [B,T,D]
    token_indices: Tensor | None  # with tokens, the index of the one at each patch, [B,H,W]
    extents: Tensor  # [B,2]: the columns and rows of patches that each image covers


def build_token_view(
    tokens: np.ndarray, image_sizes: Iterable[Sequence[int]], flips: Sequence[bool]
) -> View:
    """Cached tokens cannot be recomputed for a flipped image, so a flip only reorders them."""
    grid_sizes = np.array([compute_grid_size(size, tokens.shape[1]) for size in image_sizes])
    indices = np.zeros((len(tokens), *grid_sizes.max(0)[::-1]), np.int64)
    for image_indices, (columns, rows), flip in zip(indices, grid_sizes, flips, strict=True):
        grid = np.arange(rows * columns).reshape(rows, -1)
        image_indices[:rows, :columns] = np.fliplr(grid) if flip else grid
    extents = torch.from_numpy(grid_sizes).float()
    return View(torch.from_numpy(tokens), torch.from_numpy(indices), extents)


def compute_input_size(
    image_size: Sequence[int], scale: int | None, patch_count: int, stride: int
) -> np.ndarray:
    """Return the size in pixels with a longer side of ``scale``, or else of ``patch_count``."""
    if scale is None:
        return np.multiply(compute_grid_size(image_size, patch_count), stride)
    return np.multiply(image_size, scale / max(image_size)).round().astype(int).clip(stride)


def compute_canvas_size(input_sizes: Sequence[np.ndarray], stride: int) -> tuple[int, int]:
    multiple = CANVAS_MULTIPLE * stride
    width, height = (math.ceil(side / multiple) * multiple for side in np.max(input_sizes, 0))
    return width, height


def build_pixel_view(
    images: Sequence[np.ndarray],
    input_sizes: Sequence[np.ndarray],
    flips: Sequence[bool],
    canvas_size: tuple[int, int],
    stride: int,
) -> View:
    pixels = np.empty((len(images), canvas_size[1], canvas_size[0], 3), np.uint8)
    # Broadcasting a whole row is much faster than broadcasting three bytes.
    pixels[:] = np.tile(np.array(PADDING_COLOR, np.uint8), (canvas_size[0], 1))
    for canvas, image, size, flip in zip(pixels, images, input_sizes, flips, strict=True):
        canvas[: size[1], : size[0]] = resize_image(cv2.flip(image, 1) if flip else image, [*size])
    extents = torch.from_numpy(np.divide(input_sizes, stride)).float()
    return View(torch.from_numpy(pixels), None, extents)
