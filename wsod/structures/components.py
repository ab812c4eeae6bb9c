"""Connected components of a thresholded heatmap."""

from typing import NamedTuple

import cv2
import numpy as np


class Components(NamedTuple):
    """K components, of which component 0 is the background and has a mass of zero."""

    labels: np.ndarray  # [H,W]: each pixel's component index
    boxes: np.ndarray  # [K,4]: x1 y1 x2 y2, integer pixel edges
    masses: np.ndarray  # [K]: the sum of the squared heatmap values


def find_components(heatmap: np.ndarray, mask: np.ndarray, min_area: float = 0) -> Components:
    """Return the 4-connected components of the boolean ``mask`` over ``heatmap``, both [H,W].

    A component of at most ``min_area`` pixels is relabeled as background, and its mass is zero.
    """
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    labels = np.asarray(labels, np.int32)
    if min_area:
        labels *= stats[labels, cv2.CC_STAT_AREA] > min_area
    masses = np.bincount(labels.ravel(), heatmap.ravel() ** 2, count)
    masses[0] = 0
    return Components(labels, np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]), masses)
