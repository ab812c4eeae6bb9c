"""Class-agnostic localization metrics, for objects found without tags."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image
from upath import UPath

from wsod.contracam.regions import find_map_components
from wsod.data.dataset import GroundTruth
from wsod.evaluation.metrics import round_score
from wsod.evaluation.voc import IOU_THRESHOLD, compute_iou_matrix, compute_mean

MASK_SIZE = 224, 224
MIN_COMPONENT_FRACTION = 0.001  # of the image's area
IGNORE_LABEL = 255  # the object boundaries in a VOC mask


def compute_label_free_corloc(
    boxes: Sequence[np.ndarray], truths: Sequence[GroundTruth]
) -> float | None:
    """Return the percentage of images with objects whose first box matches any object."""
    return round_score(
        compute_mean(
            100 * bool((compute_iou_matrix(image_boxes[:1], truth.boxes) > IOU_THRESHOLD).any())
            for image_boxes, truth in zip(boxes, truths, strict=True)
            if truth.labels
        )
    )


def compute_mask_iou(heatmap: np.ndarray, mask_path: UPath, threshold: float) -> float:
    """Return the IoU of a thresholded heatmap with a VOC mask's foreground; 1 if both are empty."""
    with mask_path.open("rb") as file:
        mask = np.asarray(Image.open(file).resize(MASK_SIZE, Image.Resampling.NEAREST))
    heatmap = cv2.resize(heatmap.astype(np.float32), MASK_SIZE)
    labels = find_map_components(heatmap, threshold, MIN_COMPONENT_FRACTION)[0]
    predicted, expected = labels[mask != IGNORE_LABEL] > 0, mask[mask != IGNORE_LABEL] > 0
    union = (predicted | expected).sum()
    return float((predicted & expected).sum() / union) if union else 1.0
