"""Rescoring the head's boxes by their agreement with the CAM regions.

The CAMs are one linear layer, so they generalize better than a head that has seen few images.
"""

import torch
from torch import Tensor

from wsod.cam.networks import CamClassifier
from wsod.cam.regions import extract_regions
from wsod.models.predictor import Candidates
from wsod.structures.boxes import compute_pairwise_iou

TOP_CLASS_COUNT = 6  # the classes of an image, by score, whose maps are computed
EDGE_THRESHOLD = 0.3  # below training's, since the head errs towards parts of objects
BOX_INTERPOLATION = 0.5  # how far a box moves towards a region that it matches


def apply_cam_agreement(
    classifier: CamClassifier, grid: Tensor, candidates: Candidates, weight: float
) -> Candidates:
    """Scale each score by the box's IoU with its class's nearest region, and move matching boxes.

    ``grid`` [H,W,D] is on the classifier's device. A box that meets no region keeps 1 - ``weight``.
    """
    scores, class_count = candidates.scores, candidates.scores.shape[1]
    class_ids = scores.amax(0).topk(min(TOP_CLASS_COUNT, class_count)).indices.tolist()
    maps = classifier.compute_independent_maps(grid.flatten(0, 1), class_ids)
    maps = maps.T.unflatten(1, grid.shape[:2]).cpu()
    regions = extract_regions(maps.numpy(), class_ids, EDGE_THRESHOLD)
    boxes = candidates.boxes.expand(-1, class_count, -1).clone()
    factors = torch.full_like(scores, 1 - weight)
    for class_id in set(regions.class_ids.tolist()):
        region_boxes = torch.from_numpy(regions.boxes[regions.class_ids == class_id])
        iou, nearest = compute_pairwise_iou(boxes[:, class_id], region_boxes).max(1)
        factors[:, class_id] += weight * iou
        boxes[:, class_id].lerp_(region_boxes[nearest], BOX_INTERPOLATION * (iou > 0.5)[:, None])
    return Candidates(scores * factors, boxes)
