"""COCO's AP, the mean over IoU thresholds from 0.5 to 0.95, computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from wsod.data.dataset import GroundTruth
from wsod.structures.detections import Detections


def compute_coco_ap(
    predictions: Sequence[Detections], truths: Sequence[GroundTruth]
) -> float | None:
    """Return the AP in percent, or None if no object counts. Difficult objects are crowds."""
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = COCOeval(
            _create_coco_index(truths, "iscrowd", [truth.difficult for truth in truths]),
            _create_coco_index(predictions, "score", [image.scores for image in predictions]),
            "bbox",
        )
        evaluator.params.catIds = list(predictions[0].classes)
        evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [100]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"]  # -1 for a class that has no objects
    return 100 * float(precision[precision >= 0].mean()) if (precision >= 0).any() else None


def _create_coco_index(
    images: Sequence[Detections | GroundTruth], key: str, values: Sequence[np.ndarray]
) -> COCO:
    """Index each image's boxes, with its ``values`` under ``key``. Labels are the category ids."""
    annotations: list[dict[str, object]] = []
    for image_id, image in enumerate(images):
        objects = zip(image.boxes.tolist(), image.labels, values[image_id].tolist(), strict=True)
        for (x1, y1, x2, y2), label, value in objects:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": label,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    key: value,
                }
            )
    coco = COCO()
    coco.dataset = {"images": [{"id": i} for i in range(len(images))], "annotations": annotations}
    coco.dataset["categories"] = []
    coco.createIndex()
    return coco
