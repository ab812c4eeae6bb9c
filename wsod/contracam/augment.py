"""Augmentations for self-supervised pretraining. Boxes are normalized."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from wsod.backbones.grids import resize_image

FULL_IMAGE_BOX = np.array([0.0, 0, 1, 1])
OBJECT_MARGIN = 0.2  # the fraction of an object's width and height that is added on every side
LUMA = np.array([0.299, 0.587, 0.114])
RGB_TO_GRAY = np.tile(LUMA, (3, 1))
RGB_TO_YIQ = np.array([LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
YIQ_TO_RGB = np.linalg.inv(RGB_TO_YIQ)


def sample_object_box(boxes: np.ndarray, rng: Generator) -> np.ndarray:
    """Return one of ``boxes`` [K,4] with its margin, or the full image if K is 0."""
    if not len(boxes):
        return FULL_IMAGE_BOX
    box = rng.choice(boxes)
    margin = OBJECT_MARGIN * (box[2:] - box[:2])
    return (box + np.r_[-margin, margin]).clip(0, 1)


def sample_crop_box(
    bounds: np.ndarray, image_aspect_ratio: float, min_area: float, rng: Generator
) -> np.ndarray:
    """Return a random box inside ``bounds``, with an aspect ratio from 3:4 to 4:3 in pixels.

    It covers at least the fraction ``min_area`` of ``bounds``. After 10 failures it is ``bounds``.
    """
    width, height = bounds_size = bounds[2:] - bounds[:2]
    for _ in range(10):
        area = rng.uniform(min_area, 1)
        ratio = (
            math.exp(rng.uniform(-1, 1) * math.log(4 / 3)) * height / (image_aspect_ratio * width)
        )
        if area * max(ratio, 1 / ratio) <= 1:
            size = bounds_size * np.sqrt([area * ratio, area / ratio])
            corner = bounds[:2] + rng.random(2) * (bounds_size - size)
            return np.concatenate([corner, corner + size])
    return bounds


def crop_and_resize(image: np.ndarray, box: np.ndarray, side: int, flip: bool) -> np.ndarray:
    """Return ``box`` of ``image``, at least one pixel, resized to ``side`` by ``side``."""
    height, width = image.shape[:2]
    x1 = min(round(box[0] * width), width - 1)
    y1 = min(round(box[1] * height), height - 1)
    x2 = max(round(box[2] * width), x1 + 1)
    y2 = max(round(box[3] * height), y1 + 1)
    crop = resize_image(image[y1:y2, x1:x2], (side, side))
    return cv2.flip(crop, 1) if flip else crop


def distort_colors(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply MoCo v2's color jitter and grayscale, as one affine transform, and then its blur."""
    matrix = np.eye(3)
    offset = 0.0
    if rng.random() < 0.8:
        brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3)
        angle = math.tau * rng.uniform(-0.1, 0.1)
        cos, sin = math.cos(angle), math.sin(angle)
        hue = YIQ_TO_RGB @ [[1, 0, 0], [0, cos, -sin], [0, sin, cos]] @ RGB_TO_YIQ
        matrix = brightness * contrast * hue @ (RGB_TO_GRAY + saturation * (matrix - RGB_TO_GRAY))
        offset = brightness * (1 - contrast) * (LUMA @ cv2.mean(image)[:3])
    if rng.random() < 0.2:
        matrix = RGB_TO_GRAY @ matrix
    image = cv2.transform(image, np.column_stack([matrix, [offset] * 3]))
    if rng.random() < 0.5:  # at 224 pixels, the kernel size is 23 and σ is from 0.1 to 2
        kernel_size = len(image) // 10 | 1
        sigma = rng.uniform(0.1, 2) * len(image) / 224
        image = cv2.GaussianBlur(image, (kernel_size, kernel_size), sigma)
    return image
