"""The dense head with its target assignment and losses, as one trainable module."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod.backbones.backbone import Backbone
from wsod.backbones.precision import create_autocast
from wsod.config.settings import Precision
from wsod.models.dense.head import DenseHead, Predictions
from wsod.structures.boxes import (
    EPSILON,
    compute_areas,
    compute_centers,
    compute_giou,
    compute_iou,
    compute_sizes,
    gather_rows,
)

MIN_OBJECT_WEIGHT = 20  # in patches: what even the smallest object adds to the score loss
UNLABELED_WEIGHT = 0.5  # of a class's negatives in an image where it may have unlabeled objects
SAMPLED_PATCHES = 96  # per image, for the box losses
# Typical sums over one image. Constants keep its loss independent of the rest of the batch.
SCORE_NORMALIZER, BOX_NORMALIZER = 40, 4.5


class Targets(NamedTuple):
    """The supervision of B images with up to K boxes. Without B, of one image.

    An owner id is a class id. A pasted instance's is that plus a multiple of C, which tells its
    patches from those of its neighbors.
    """

    boxes: Tensor  # [B,K,4], as fractions of the image
    box_owner_ids: Tensor  # [B,K]
    box_weights: Tensor  # [B,K]; zero marks padding
    patch_owner_ids: Tensor  # [B,T]: the most probable owner, or -1
    patch_confidences: Tensor  # [B,T]
    incomplete_classes: Tensor  # [B,C]: True if the class may have objects without a box
    grid_sizes: Tensor  # [B,2]: columns and rows
    image_weights: Tensor  # [B]


def assign_patches(
    predictions: Predictions, targets: Targets, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return whether each patch is inside each box, and its assignment weight; both [B,T,K].

    Central patches that the CAM marks weigh most. A patch is assigned to one box at most.
    """
    half_sizes = (compute_sizes(boxes) / 2).clamp(min=0.51)[:, None]
    offsets = predictions.grouping.centers[:, :, None] - compute_centers(boxes)[:, None]
    distances = offsets.abs() / half_sizes
    is_valid = (targets.box_weights[:, None] > 0) & predictions.is_patch[..., None]
    is_inside = (distances.amax(-1) < 1) & is_valid
    is_owned = targets.patch_owner_ids[..., None] == targets.box_owner_ids[:, None]
    confidences = targets.patch_confidences[..., None] * is_owned
    weights = (-2 * distances.square().sum(-1)).exp() * is_inside * (confidences + 0.02)
    weights = weights / weights.amax(1, keepdim=True).clamp(min=EPSILON)
    priorities = weights / compute_areas(boxes)[:, None].clamp(min=1) ** 0.25  # small boxes first
    box_indices = torch.arange(boxes.shape[1], device=boxes.device)
    return is_inside, weights * (priorities.argmax(-1, keepdim=True) == box_indices)


def compute_dense_losses(predictions: Predictions, targets: Targets) -> dict[str, Tensor]:
    """Quality focal loss (Li et al., 2020) for the scores; GIoU and Dice for the boxes."""
    logits, device = predictions.logits, predictions.logits.device
    boxes = targets.boxes * targets.grid_sizes.repeat(1, 2)[:, None]
    class_ids = torch.arange(logits.shape[-1], device=device)
    box_classes = (targets.box_owner_ids[..., None] % len(class_ids) == class_ids).float()
    with torch.no_grad():
        is_inside, assignment = assign_patches(predictions, targets, boxes)
        assignment_weight, box_indices = assignment.max(-1)
        target_boxes = gather_rows(boxes, box_indices)
        patch_classes = (assignment > 0).float() @ box_classes
        box_shares = targets.box_weights / assignment.sum(1).clamp(min=1e-6)
        patch_shares = assignment_weight * box_shares.gather(1, box_indices)
        quality = assignment_weight.sqrt() * compute_iou(predictions.boxes, target_boxes)
        target_scores = patch_classes * quality[..., None]
        is_uncertain = targets.incomplete_classes[:, None] & (is_inside.float() @ box_classes == 0)
        weights = predictions.is_patch[..., None] * (1 - (1 - UNLABELED_WEIGHT) * is_uncertain)
        weights = weights + MIN_OBJECT_WEIGHT * patch_shares[..., None] * patch_classes

        # Systematic sampling by cumulative share, so that every sampled patch weighs the same.
        cumulative = patch_shares.cumsum(1)
        stride = cumulative[:, -1:] / SAMPLED_PATCHES
        quantiles = stride * (torch.arange(SAMPLED_PATCHES, device=device) + 0.5)
        sample = torch.searchsorted(cumulative, quantiles).clamp(max=cumulative.shape[1] - 1)
        target_boxes, sample_weight = gather_rows(target_boxes, sample), stride / BOX_NORMALIZER

    cross_entropy = F.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    focal = (weights * cross_entropy * (logits.sigmoid() - target_scores).square()).sum((1, 2))
    sampled_boxes, _, spans = predictions.grouping.select_queries(sample).compute_extents()
    lines = torch.arange(spans.shape[-1], device=device)
    starts, ends = target_boxes[..., :2, None], target_boxes[..., 2:, None]
    target_spans = (ends.minimum(lines + 1) - starts.maximum(lines)).relu()
    overlap = 2 * (spans * target_spans).sum(-1)
    dice = overlap / (spans.square() + target_spans.square()).sum(-1).clamp(1e-3)
    losses = {
        "scores": focal / SCORE_NORMALIZER,
        "boxes": (2 * sample_weight * (1 - compute_giou(sampled_boxes, target_boxes))).sum(1),
        "spans": (sample_weight * (1 - dice).sum(-1)).sum(1),
    }
    return {name: (loss * targets.image_weights).sum() for name, loss in losses.items()}


class DenseNetwork(nn.Module):
    """``backbone`` is None when the inputs are cached tokens."""

    def __init__(self, backbone: Backbone | None, head: DenseHead, precision: Precision) -> None:
        super().__init__()
        self.trunk, self.head, self.precision = backbone, head, precision

    def forward(self, inputs: Tensor, targets: Targets) -> dict[str, Tensor]:
        if self.trunk:
            with create_autocast(self.precision, inputs.device):
                inputs = self.trunk(inputs).concatenated_tokens
        inputs = inputs[:, : targets.patch_owner_ids.shape[1]]  # collages' targets have no padding
        max_side = None if inputs.is_cuda else int(targets.grid_sizes.max())  # avoid a GPU sync
        return compute_dense_losses(self.head(inputs, targets.grid_sizes, max_side), targets)
