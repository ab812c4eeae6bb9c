"""Pseudo-labels from a detector that is trained on the earlier labels."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np
import torch

from wsod.data.store import Store
from wsod.models.architecture import load_architecture
from wsod.models.stage import detect_objects
from wsod.stages.base import read_box_tables
from wsod.stages.context import StageContext, WorkingDirectory
from wsod.stages.image_set import ImageSet
from wsod.stages.labels import LabelStage
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.boxes import EPSILON, compute_areas, compute_intersections
from wsod.structures.labels import BoxLabels

# With laxer values of these two, each iteration keeps more stray boxes than the previous one.
MAX_CONTAINMENT = 0.5  # the intersection of two kept boxes, over the smaller one's area
MIN_SCORE_RATIO = 0.7  # to the top score of the class in the image
CONFIDENT_QUANTILE = 0.9  # of a class's scores; from it on, a box has the full loss weight


def select_tagged_boxes(detections: ScoredBoxes, tags: np.ndarray) -> ScoredBoxes:
    """Of detections by descending score, keep each tag's strong ones that are not nested."""
    detections = detections[(detections.sizes > 0).all(1) & tags[detections.class_ids]]
    boxes, scores = torch.from_numpy(detections.boxes[:, None]), detections.scores
    is_same_class = detections.class_ids[:, None] == detections.class_ids
    smaller_areas = compute_areas(boxes).minimum(compute_areas(boxes).T).clamp(min=EPSILON)
    containment = compute_intersections(boxes, boxes.transpose(0, 1)) / smaller_areas
    is_conflict = is_same_class & (containment.numpy() > MAX_CONTAINMENT)
    is_strong = scores > MIN_SCORE_RATIO * (is_same_class * scores).max(1, initial=0)
    keep = np.zeros(len(detections), bool)
    for index in np.flatnonzero(is_strong):
        keep[index] = not (keep & is_conflict[index]).any()
    return detections[keep]


def compute_loss_weights(boxes: ScoredBoxes) -> np.ndarray:
    """Weights fall steeply with the score, since weak boxes are mostly parts or several objects."""
    weights = np.ones(len(boxes))
    for class_id in np.unique(boxes.class_ids):
        scores = boxes.scores[is_class := boxes.class_ids == class_id]
        weights[is_class] = (scores / np.quantile(scores, CONFIDENT_QUANTILE)).clip(0, 1) ** 3
    return weights


@dataclass(frozen=True)
class FilterDetections(LabelStage):
    name = "detector-labels"
    images: ImageSet
    detections: Store
    source: str

    def compute_labels(self) -> BoxLabels:
        detections = read_box_tables(self.detections, ScoredBoxes)
        tables = list(map(select_tagged_boxes, detections, self.images.tags, strict=True))
        loss_weights = compute_loss_weights(ScoredBoxes.concatenate(tables))
        return BoxLabels.from_images(tables, loss_weights, self.source)


def create_labels(context: StageContext, earlier: Sequence[BoxLabels]) -> BoxLabels:
    """Train one teacher, in the cache so that runs share it, and keep its confident detections."""
    architecture = load_architecture(context.settings)
    context = replace(
        context,
        settings=architecture.get_teacher_settings(context.settings, len(context.images)),
        outputs=WorkingDirectory(context.cache_directory / "teachers"),
    )
    job = architecture.create_job(context, earlier)
    checkpoint = context.run_training(job, label=f"iteration_{len(earlier)}")
    teacher = job.save_model(context, checkpoint.model, job.key, standalone=False)
    stage = FilterDetections(context.images, detect_objects(context, teacher), "self_training")
    return stage.load_labels(context, earlier[-1].patch_targets)
