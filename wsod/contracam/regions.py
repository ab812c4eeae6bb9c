"""Object boxes from a ContraCAM map, and the objectness of other boxes. Boxes are normalized."""

import cv2
import numpy as np

from wsod.structures.components import Components, find_components

MAX_OBJECTS = 16  # per image
MIN_OBJECT_AREA = 0.01  # exclusive; a fraction of the image's area


def find_map_components(heatmap: np.ndarray, threshold: float, min_area: float) -> Components:
    """Return the components at or above ``threshold`` that exceed the fraction ``min_area``."""
    return find_components(heatmap, heatmap >= threshold, min_area * heatmap.size)


def extract_object_boxes(heatmap: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes [K,4] and descending scores [K]: each one's fraction of the objects' mass."""
    _, boxes, masses = find_map_components(heatmap, threshold, MIN_OBJECT_AREA)
    indices = np.argsort(-masses, stable=True)[: min(np.count_nonzero(masses), MAX_OBJECTS)]
    boxes = boxes[indices] / (heatmap.shape[::-1] * 2)
    return boxes.astype(np.float32), (masses[indices] / masses.sum()).astype(np.float32)


def compute_box_objectness(heatmap: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the soft IoU of ``boxes`` [N,4] with ``heatmap``, add-one smoothed to stay above 0."""
    table = cv2.integral(heatmap.astype(np.float32))
    x1, y1, x2, y2 = (boxes * (heatmap.shape[::-1] * 2)).round().astype(int).T
    intersection = table[y2, x2] - table[y1, x2] - table[y2, x1] + table[y1, x1]
    union = (x2 - x1) * (y2 - y1) + table[-1, -1] - intersection
    return ((intersection + 1) / (union + 1)).astype(np.float32)
