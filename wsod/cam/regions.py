"""CAM regions: the strong connected components of an image's maps, as boxes."""

import cv2
import numpy as np

from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.components import find_components

UPSAMPLING = 4
# Fractions of a map's peak: a region ends at the first, and must reach the second.
EDGE_THRESHOLD, CORE_THRESHOLD = 0.45, 0.7
MIN_RELATIVE_MASS = 0.1  # of the class's strongest region
MAP_BLEED = 0.5  # patches by which a map extends past an object


def extract_regions(
    maps: np.ndarray, class_ids: list[int], edge_threshold: float = EDGE_THRESHOLD
) -> ScoredBoxes:
    """Return the regions of ``maps`` [P,H,W] by descending score. Each class's strongest has 1."""
    tables = [ScoredBoxes(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))]
    for heatmap, class_id in zip(maps, class_ids, strict=True):
        heatmap = cv2.resize(
            heatmap / max(heatmap.max(), 1e-30), None, fx=UPSAMPLING, fy=UPSAMPLING
        )
        heatmap /= max(heatmap.max(), 1e-30)
        labels, boxes, masses = find_components(heatmap, heatmap > edge_threshold)
        masses *= np.bincount(labels[heatmap > CORE_THRESHOLD], minlength=len(masses)) > 0
        keep = masses > MIN_RELATIVE_MASS * masses.max()
        inset = np.minimum(MAP_BLEED * UPSAMPLING, (boxes[:, 2:] - boxes[:, :2]) / 8)
        boxes = (boxes + np.c_[inset, -inset]) / np.tile(heatmap.shape[::-1], 2)
        scores = np.sqrt(masses[keep] / masses.max())
        tables.append(ScoredBoxes(boxes[keep], np.full(len(scores), class_id), scores))
    regions = ScoredBoxes.concatenate(tables)
    regions = regions[np.argsort(-regions.scores, kind="stable")]
    return ScoredBoxes(
        regions.boxes.astype(np.float32), regions.class_ids, regions.scores.astype(np.float32)
    )
