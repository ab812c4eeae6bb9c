"""Box geometry. A box is x1 y1 x2 y2, 0-based, on pixel edges, in a tensor's last dimension.

Inside the models, coordinates are normalized: fractions of the image's width and height.
Functions of two boxes broadcast.
"""

import math

import torch
from torch import Tensor

EPSILON = 1e-12
MAX_LOG_SCALE = math.log(1000 / 16)  # Fast R-CNN's limit on a decoded box's growth


def compute_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def compute_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] + boxes[..., :2]) / 2


def compute_areas(boxes: Tensor) -> Tensor:
    width, height = compute_sizes(boxes).clamp(min=0).unbind(-1)
    return width * height


def compute_intersections(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection areas."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    width = ax2.minimum(bx2) - ax1.maximum(bx1)
    height = ay2.minimum(by2) - ay1.maximum(by1)
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    intersection = compute_intersections(a, b)
    return intersection / (compute_areas(a) + compute_areas(b) - intersection).clamp(min=EPSILON)


def compute_pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU [...,M,N] of every pair from ``a`` [...,M,4] and ``b`` [...,N,4]."""
    return compute_iou(a.unsqueeze(-2), b.unsqueeze(-3))


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    """Return the generalized IoU, from -1 to 1."""
    hull = torch.cat([a[..., :2].minimum(b[..., :2]), a[..., 2:].maximum(b[..., 2:])], -1)
    intersection = compute_intersections(a, b)
    union = (compute_areas(a) + compute_areas(b) - intersection).clamp(min=EPSILON)
    return intersection / union + union / compute_areas(hull).clamp(min=EPSILON) - 1


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows [B,M,D] of ``values`` [B,N,D] at ``indices`` [B,M]."""
    return values.gather(1, indices.unsqueeze(-1).expand(-1, -1, values.shape[-1]))


def flip_boxes(boxes: Tensor) -> Tensor:
    """Flip normalized boxes horizontally."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], -1)


def encode_offsets(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return Fast R-CNN's regression targets, with weights 10, 10, 5, 5."""
    shifts = (compute_centers(targets) - compute_centers(boxes)) / compute_sizes(boxes)
    return torch.cat([10 * shifts, 5 * (compute_sizes(targets) / compute_sizes(boxes)).log()], -1)


def decode_offsets(boxes: Tensor, offsets: Tensor) -> Tensor:
    """Invert ``encode_offsets``."""
    centers = compute_centers(boxes) + offsets[..., :2] / 10 * compute_sizes(boxes)
    half_sizes = compute_sizes(boxes) * (offsets[..., 2:] / 5).clamp(max=MAX_LOG_SCALE).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)
