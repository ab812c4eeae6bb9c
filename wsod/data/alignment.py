"""Conversion of ground-truth boxes to the pixels of the displayed image."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wsod.data.dataset import UNIT_SIZE, UNKNOWN_SIZE, Dataset, GroundTruth, Size
from wsod.data.image_files import ImageFile
from wsod.data.listing import format_note

ASPECT_RATIO_TOLERANCE = 0.02
# An extent is the largest box coordinate, as a fraction of the width or height.
MIN_EDGE_EXTENT, MAX_EDGE_EXTENT = 0.9, 1.02  # between these, a box touches the edge
MAX_EXTENT = 1.5  # a box may include the truncated part of its object
MAX_EXTENT_WITHOUT_SIZE = 1.1


def align_ground_truth(dataset: Dataset, files: Sequence[ImageFile]) -> Dataset:
    """Rotate and rescale the ground truth to fit the image files, with a note for each change.

    Ground truth that cannot be fitted is removed. Its image keeps its tags.
    """
    sizes = {image.name: file.size for image, file in zip(dataset.images, files, strict=True)}
    truths = {
        image.name: _convert_to_displayed_axes(dataset.ground_truth[image.name], file)
        for image, file in zip(dataset.images, files, strict=True)
        if image.name in dataset.ground_truth
    }
    resized = {
        name: truth
        for name, truth in truths.items()
        if truth.labels and all(truth.size) and truth.size != sizes[name]
    }
    if resized and _are_recorded_sizes_stale(resized, sizes):
        resized = {}

    aligned, rescaled, rejected = {}, [], []
    for name, truth in truths.items():
        boxes, size = truth.boxes, sizes[name]
        description, is_distorted = f"{name} ({size[0]}x{size[1]})", False
        if name in resized:
            description += f" annotated as {truth.size[0]}x{truth.size[1]}"
            boxes = boxes * (size * 2) / (truth.size * 2)
            is_distorted = not _have_same_aspect_ratio(truth.size, size)
        max_extent = MAX_EXTENT if all(truth.size) else MAX_EXTENT_WITHOUT_SIZE
        if is_distorted or _compute_extent(boxes, size) > max_extent:
            rejected.append(description)
        else:
            aligned[name] = truth._replace(boxes=boxes, size=size)
            if name in resized:
                rescaled.append(description)
    notes = format_note(rescaled, "images were resized, so their boxes are rescaled to fit")
    notes += format_note(
        rejected,
        "images are not scored, since their boxes lie far outside them or were annotated at "
        "another aspect ratio",
    )
    return replace(dataset, ground_truth=aligned, notes=dataset.notes + notes)


def _convert_to_displayed_axes(truth: GroundTruth, file: ImageFile) -> GroundTruth:
    """Scale fractional boxes. Rotate those whose recorded size shows that EXIF was ignored."""
    if truth.size == UNIT_SIZE:
        return truth._replace(boxes=truth.boxes * (file.size * 2), size=UNKNOWN_SIZE)
    size = truth.size[::-1]
    if (
        file.orientation not in range(5, 9)
        or _have_same_aspect_ratio(truth.size, file.size)
        or not _have_same_aspect_ratio(size, file.size)
    ):
        return truth
    y1, x1, y2, x2 = truth.boxes.T
    if file.orientation in (6, 7):
        x1, x2 = size[0] - x2, size[0] - x1
    if file.orientation in (7, 8):
        y1, y2 = size[1] - y2, size[1] - y1
    return truth._replace(boxes=np.c_[x1, y1, x2, y2], size=size)


def _are_recorded_sizes_stale(truths: dict[str, GroundTruth], sizes: dict[str, Size]) -> bool:
    """Return True if the boxes, taken together, fit the image sizes and not the recorded sizes."""
    image_extent = max(_compute_extent(truths[name].boxes, sizes[name]) for name in truths)
    recorded_extent = max(_compute_extent(truth.boxes, truth.size) for truth in truths.values())
    return image_extent <= MAX_EDGE_EXTENT and (
        recorded_extent > MAX_EDGE_EXTENT or recorded_extent < MIN_EDGE_EXTENT < image_extent
    )


def _compute_extent(boxes: np.ndarray, size: Size) -> float:
    return (boxes / (size * 2)).max(initial=0)


def _have_same_aspect_ratio(a: Size, b: Size) -> bool:
    return math.isclose(a[0] * b[1], a[1] * b[0], rel_tol=ASPECT_RATIO_TOLERANCE)
