"""Thumbnails with boxes, contact sheets and heatmap overlays."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageOps

from wsod.data.dataset import Dataset
from wsod.data.images import encode_jpeg, load_image
from wsod.structures.detections import Detections
from wsod.structures.drawing import StyledBox, draw_boxes

THUMBNAIL_SIDE, OVERLAY_SIDE = 400, 512
SHEET_COLUMN_COUNT, SHEET_IMAGE_COUNT, SHEET_GAP = 4, 8, 6


def sample_indices(count: int, sample_size: int = SHEET_IMAGE_COUNT) -> list[int]:
    """Return at most ``sample_size`` evenly spaced indices below ``count``."""
    return np.unique(np.linspace(0, count - 1, sample_size).astype(int)).tolist()


def draw_thumbnail(url: str, boxes: Sequence[StyledBox]) -> Image.Image:
    image = Image.fromarray(load_image(url).rgb)
    return draw_boxes(ImageOps.contain(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)), boxes)


def draw_detection_samples(
    dataset: Dataset,
    split: str,
    predictions: Sequence[Detections],
    min_score: float,
    sample_size: int = SHEET_IMAGE_COUNT,
) -> dict[int, Image.Image]:
    """Draw confident detections, and the ground truth in white, on an even sample of ``split``.

    The keys are indices into the split.
    """
    images, thumbnails = dataset.get_split_images(split), {}
    for index in sample_indices(len(images), sample_size):
        image, detections = images[index], predictions[index]
        boxes = detections.to_styled_boxes(min_score)
        if truth := dataset.ground_truth.get(image.name):
            boxes += [StyledBox(box, "white") for box in truth.boxes / (detections.size * 2)]
        thumbnails[index] = draw_thumbnail(image.url, boxes)
    return thumbnails


def render_contact_sheet(thumbnails: Sequence[Image.Image]) -> bytes:
    """Return a JPEG of the thumbnails in a grid."""
    width, height = np.max([thumbnail.size for thumbnail in thumbnails], axis=0) + SHEET_GAP
    row_count = math.ceil(len(thumbnails) / SHEET_COLUMN_COUNT)
    sheet = Image.new("RGB", (width * SHEET_COLUMN_COUNT, height * row_count), "white")
    for index, thumbnail in enumerate(thumbnails):
        row, column = divmod(index, SHEET_COLUMN_COUNT)
        sheet.paste(thumbnail, (column * width, row * height))
    return encode_jpeg(sheet)


def render_heatmap_overlay(rgb: np.ndarray, heatmap: np.ndarray, boxes: np.ndarray) -> bytes:
    """Return a JPEG of an image, darkened where ``heatmap`` is low, with fractional boxes [N,4].

    The first box is yellow, and the others are white.
    """
    image = Image.fromarray(rgb)
    image.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
    brightness = 0.25 + 0.75 * cv2.resize(heatmap.astype(np.float32), image.size)[..., None]
    image = Image.fromarray((np.asarray(image) * brightness).astype(np.uint8))
    styled = [StyledBox(box, "white" if rank else "yellow") for rank, box in enumerate(boxes)]
    return encode_jpeg(draw_boxes(image, styled))
