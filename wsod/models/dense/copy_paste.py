"""Copy-paste augmentation: crop an instance by its CAM, and paste it beside another."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from wsod.structures.box_tables import BoxTable

MAX_CROP_SIDE = 256
MAX_OCCLUSION = 0.55  # the fraction of any other box that a pasted box may cover


@dataclass(frozen=True)
class TargetBoxes(BoxTable):
    owner_ids: np.ndarray  # [N]: see ``network.Targets``
    loss_weights: np.ndarray  # [N]


class LabeledImage(NamedTuple):
    rgb: np.ndarray
    targets: TargetBoxes
    patch_owner_ids: np.ndarray  # [h,w]
    patch_confidences: np.ndarray  # [h,w]


def _get_size(values: np.ndarray) -> np.ndarray:
    return np.array(values.shape[1::-1])


def resize_array(values: np.ndarray, size: np.ndarray) -> np.ndarray:
    is_downsampled = _get_size(values).prod() > 4 * size.prod()
    interpolation = cv2.INTER_AREA if is_downsampled else cv2.INTER_LINEAR
    return cv2.resize(values, size.tolist(), interpolation=interpolation)


def crop_instance(image: LabeledImage, box: np.ndarray, class_id: int) -> np.ndarray:
    """Return the pixels in ``box``, with the class's map as a fourth channel."""
    size = image.rgb.shape[1::-1]
    heatmap = image.patch_confidences * (image.patch_owner_ids == class_id)
    mask = cv2.resize((255 * heatmap / max(heatmap.max(), 1e-6)).astype(np.uint8), size)
    (x1, y1), (x2, y2) = (box[:2] * size).astype(int), np.ceil(box[2:] * size).astype(int)
    crop = np.dstack([image.rgb[y1:y2, x1:x2], mask[y1:y2, x1:x2]])
    crop_size = _get_size(crop)
    scale = min(MAX_CROP_SIDE / crop_size.max(), 1)
    return resize_array(crop, np.ceil(crop_size * scale).astype(int))


def paste_instance(
    image: LabeledImage,
    crop: np.ndarray,
    anchor: np.ndarray,
    *,
    owner_id: int,
    loss_weight: float,
    allow_flip: bool,
    rng: Generator,
) -> LabeledImage:
    """Paste ``crop`` in place, beside the box ``anchor`` and at a similar size.

    If it would occlude too much of another box, return ``image`` unchanged.
    """
    image_size, crop_size = _get_size(image.rgb), _get_size(crop)
    center = (anchor[:2] + anchor[2:]) / 2 * image_size
    anchor_size = (anchor[2:] - anchor[:2]) * image_size
    scale = np.sqrt(anchor_size.prod() / crop_size.prod()) * rng.uniform(0.5, 1.1)
    scale = min(scale, *(image_size * (0.7, 0.95) / crop_size))
    size = np.maximum(crop_size * scale, np.minimum(10, image_size)).astype(int)
    shift = rng.choice([-0.5, 0.5]) * rng.uniform(0.5, 1) * (anchor_size[0] + size[0])
    corner = center - size / 2 + (shift, 0.3 * size[1] * rng.normal())
    x, y = corner = corner.clip(0, image_size - size).astype(int)
    box, others = np.r_[corner / image_size, (corner + size) / image_size], image.targets.boxes
    overlaps = (np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])).clip(0)
    if (overlaps.prod(1) > MAX_OCCLUSION * image.targets.areas).any():
        return image

    if rng.random() < 0.5 and allow_flip:
        crop = cv2.flip(crop, 1)
    crop = cv2.resize(crop, size.tolist())
    window = np.s_[y : y + size[1], x : x + size[0]]
    coverage = np.zeros(image_size[::-1], np.float32)
    coverage[window] = alpha = (crop[..., 3] * np.float32(8 / 255) - 4.3).clip(0, 1)
    image.rgb[window] = cv2.blendLinear(image.rgb[window], crop[..., :3], 1 - alpha, alpha)
    coverage = resize_array(coverage, _get_size(image.patch_confidences))
    remaining = image.patch_confidences * (1 - coverage)
    image.patch_confidences[:] = np.maximum(coverage, remaining)
    image.patch_owner_ids[coverage > remaining] = owner_id
    pasted = TargetBoxes(box[None], np.array([owner_id]), np.array([loss_weight], np.float64))
    return image._replace(targets=TargetBoxes.concatenate([image.targets, pasted]))
