"""The loss (equation 5). Each term is computed per image, so splitting a batch changes nothing."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod.config.settings import RefineSettings
from wsod.models.wstdn.head import HeadOutputs
from wsod.models.wstdn.mil import compute_mil_loss
from wsod.models.wstdn.seeds import Seeds, Targets, assign_targets
from wsod.structures.boxes import (
    compute_giou,
    compute_pairwise_iou,
    decode_offsets,
    encode_offsets,
    gather_rows,
)

FIRST_STAGE_WEIGHT = 3
BACKGROUND_IOU = 0.1  # with soft labels, a proposal below this IoU does not take its seed's weight


class Matches(NamedTuple):
    """Each proposal's seed of highest IoU. In an image with no seed, IoU and weight are zero."""

    ious: Tensor  # [B,N]
    boxes: Tensor  # [B,N,4]
    class_ids: Tensor  # [B,N]
    weights: Tensor  # [B,N]


def match_seeds(proposals: Tensor, seeds: Seeds) -> Matches:
    is_padding = seeds.weights.unsqueeze(1) <= 0
    ious, indices = compute_pairwise_iou(proposals, seeds.boxes).masked_fill(is_padding, -1).max(-1)
    return Matches(
        ious.clamp(min=0),
        gather_rows(seeds.boxes, indices),
        seeds.class_ids.gather(1, indices),
        seeds.weights.gather(1, indices),
    )


def compute_refinement_loss(
    logits: Tensor, matches: Matches, targets: Targets, settings: RefineSettings
) -> Tensor:
    """Return equation 2 for one stage's ``logits`` [B,N,C+1]. Untagged images are background."""
    ious, _, class_ids, weights = matches
    is_positive = ious >= settings.gamma2
    if settings.labels == "soft":
        foreground = ((ious - settings.gamma2 + 0.2) / 0.6).clamp(0, 1) * (ious > 0)
        weights = torch.where(ious < BACKGROUND_IOU, 0.5, weights) * (1 + is_positive)
    else:
        foreground = is_positive.float()
    is_untagged = targets.tags.sum(1, keepdim=True) == 0
    weights = torch.where(is_untagged, 1, weights * (ious >= settings.ignore))
    log_scores = logits.log_softmax(-1)
    class_log_scores = log_scores.gather(2, class_ids.unsqueeze(-1)).squeeze(-1)
    likelihoods = foreground * class_log_scores + (1 - foreground) * log_scores[..., -1]
    return -(weights * targets.proposal_mask * likelihoods).sum(1) / targets.proposal_mask.sum(1)


def compute_regression_loss(
    offsets: Tensor, matches: Matches, targets: Targets, settings: RefineSettings
) -> Tensor:
    """Return each image's loss for regressing foreground proposals to their seeds."""
    ious, seed_boxes, class_ids, weights = matches
    weights = weights * targets.proposal_mask
    if settings.regression == "giou":
        weights *= ious >= settings.gamma2 - 0.1
        errors = 1 - compute_giou(decode_offsets(targets.proposals, offsets.squeeze(2)), seed_boxes)
        return (weights * errors).sum(1) / (weights.sum(1) + 1)
    class_offsets = offsets.take_along_dim(class_ids[..., None, None], 2).squeeze(2)
    target_offsets = encode_offsets(targets.proposals, seed_boxes)
    errors = F.smooth_l1_loss(class_offsets, target_offsets, reduction="none").sum(-1)
    proposal_counts = (targets.proposal_mask & (ious >= settings.ignore)).sum(1).clamp(min=1)
    return (weights * (ious >= settings.gamma2) * errors).sum(1) / proposal_counts


def compute_detection_losses(
    outputs: HeadOutputs, targets: Targets, settings: RefineSettings
) -> dict[str, Tensor]:
    """Return the terms of equation 5 by name. The last stage's seeds supervise the regression."""
    losses = {"image": compute_mil_loss(outputs.mil_scores, targets.tags)}
    for stage, seeds in enumerate(assign_targets(outputs, targets, settings)):
        matches = match_seeds(targets.proposals, seeds)
        is_bbm, index = divmod(stage, settings.stages)
        method = "bbm" if is_bbm else "mtr" if settings.mtr else "oir"
        logits = outputs.stage_logits[:, :, stage]
        loss = compute_refinement_loss(logits, matches, targets, settings)
        losses[f"{method}_{index + 1}"] = loss if stage else FIRST_STAGE_WEIGHT * loss
    if settings.regression != "none":
        losses["regression"] = compute_regression_loss(
            outputs.box_offsets, matches, targets, settings
        )
    return {name: (loss * targets.loss_weights).sum() for name, loss in losses.items()}
