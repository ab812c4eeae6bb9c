"""Classification of confident detections by error type, and the count of missed objects."""

from collections.abc import Sequence

import numpy as np

from wsod.data.dataset import GroundTruth
from wsod.evaluation.voc import compute_iou_matrix, compute_same_class_mask, match_detections
from wsod.structures.box_tables import BoxTable
from wsod.structures.detections import Detections

ERROR_TYPES = {  # the keys are those of "errors" in metrics.json
    "correct": "the highest-scoring match of an object",
    "duplicate": "a further match of an object",
    "merged": "contains most of two or more objects of its class",
    "part": "lies within an object of its class",
    "poorly_localised": "overlaps an object of its class in any other way",
    "wrong_class": "overlaps only objects of other classes",
    "background": "overlaps no object",
    "missed": "objects that have no correct detection",
}
MIN_CONTAINED_FRACTION, MIN_OVERLAP_IOU = 0.7, 0.1


def count_errors(
    predictions: Sequence[Detections], truths: Sequence[GroundTruth], min_score: float
) -> dict[str, int]:
    """Count the detections that reach ``min_score``, except matches of difficult objects."""
    counts = dict.fromkeys(ERROR_TYPES, 0)
    for detections, truth in zip(predictions, truths, strict=True):
        matches = match_detections(detections, truth)
        ious = compute_iou_matrix(detections.boxes, truth.boxes)
        class_ious = ious * compute_same_class_mask(detections, truth)
        areas, object_areas = BoxTable(detections.boxes).areas, BoxTable(truth.boxes).areas
        intersections = class_ious * (areas[:, None] + object_areas) / (1 + class_ious)
        conditions = {  # the first that holds gives the type
            "correct": matches.is_correct,
            "duplicate": matches.is_matched,
            "merged": (intersections > MIN_CONTAINED_FRACTION * object_areas).sum(1) > 1,
            "part": (intersections > MIN_CONTAINED_FRACTION * areas[:, None]).any(1),
            "poorly_localised": (class_ious > MIN_OVERLAP_IOU).any(1),
            "wrong_class": (ious > MIN_OVERLAP_IOU).any(1),
        }
        error_types = np.select(list(conditions.values()), list(conditions), "background")
        for error_type in error_types[(detections.scores >= min_score) & ~matches.is_ignored]:
            counts[error_type] += 1
    counts["missed"] = sum(int((~truth.difficult).sum()) for truth in truths) - counts["correct"]
    return counts
