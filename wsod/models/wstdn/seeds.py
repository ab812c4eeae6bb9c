"""Seeds: the pseudo-label boxes that supervise each refinement stage (sections 3.4 and 3.5).

Shapes are static, for B images, N proposals, C classes, P tags and S seeds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wsod.config.settings import RefineSettings
from wsod.models.wstdn.bbm import mine_boxes
from wsod.models.wstdn.head import HeadOutputs
from wsod.models.wstdn.mtr import transfer_memory
from wsod.structures.boxes import EPSILON, compute_areas, compute_intersections, gather_rows

MAX_SEED_OVERLAP = 0.5  # exclusive; the intersection of two seeds over the smaller one's area


class Seeds(NamedTuple):
    boxes: Tensor  # [B,S,4]
    class_ids: Tensor  # [B,S], int64
    weights: Tensor  # [B,S]; zero marks padding


class Targets(NamedTuple):
    """The supervision for a batch. It contains no ground-truth box."""

    proposals: Tensor  # [B,N,4]
    proposal_mask: Tensor  # [B,N]; False for padding
    tags: Tensor  # [B,C], 0 or 1
    tag_ids: Tensor  # [B,P]: an image's tags as class ids, padded with absent classes
    cam_seeds: Seeds  # the CAM regions; read only with refine.teacher=maps
    loss_weights: Tensor  # [B]: each image's weight in the loss; zero for padding
    proposal_priors: Tensor  # [B,N]: factors on the MIL scores when they select seeds


def assign_proposals(scores: Tensor) -> Tensor:
    """Return ``scores`` [B,P,N] with each tag's top proposal zeroed for the tags after it."""
    is_assigned = torch.zeros_like(scores[:, 0], dtype=torch.bool)
    rows = []
    for row in scores.unbind(1):
        rows.append(torch.where(is_assigned, row.clamp(max=0), row))
        is_assigned = is_assigned.scatter(1, rows[-1].argmax(-1, keepdim=True), True)
    return torch.stack(rows, 1)


def select_top_proposals(
    scores: Tensor, proposals: Tensor, count: int, min_score_ratio: float
) -> tuple[Tensor, Tensor]:
    """Return each tag's top ``count`` non-overlapping proposals [B,P,count,4] and their scores.

    A score below ``min_score_ratio`` times the tag's top score is returned as zero.
    """
    boxes: list[Tensor] = []
    box_scores = []
    for _ in range(count):
        if boxes:
            previous, others = boxes[-1].unsqueeze(2), proposals.unsqueeze(1)
            limits = MAX_SEED_OVERLAP * compute_areas(previous).minimum(compute_areas(others))
            scores = scores.masked_fill(compute_intersections(previous, others) >= limits, -1)
        top_scores, indices = scores.max(-1)
        boxes.append(gather_rows(proposals, indices))
        box_scores.append(top_scores)
    scores = torch.stack(box_scores, -1)
    return torch.stack(boxes, 2), scores * (scores >= min_score_ratio * scores[..., :1])


def assign_targets(
    outputs: HeadOutputs, targets: Targets, settings: RefineSettings
) -> Iterator[Seeds]:
    """Yield the seeds of each stage: K stages supervised by MTR, then K by BBM."""
    proposals, tag_ids = targets.proposals, targets.tag_ids
    is_tagged = targets.tags.gather(1, tag_ids).unsqueeze(-1)
    mil_scores = outputs.mil_scores.detach() * targets.proposal_priors.unsqueeze(-1)
    tag_scores = [  # [B,P,N] each: MIL's, then every stage's
        gather_rows(scores.mT, tag_ids).masked_fill(~targets.proposal_mask[:, None], -1)
        for scores in (mil_scores, *outputs.stage_logits.detach().softmax(-1).unbind(2))
    ]
    for stage in range(settings.stage_count):
        if stage == 0 and settings.teacher == "maps":
            yield targets.cam_seeds
            continue
        scores = tag_scores[stage]
        if settings.mtr and 0 < stage < settings.stages:
            scores = transfer_memory(tag_scores[1 : stage + 1], settings.delta)
        boxes, weights = select_top_proposals(
            assign_proposals(scores), proposals, settings.seeds if stage else 1, settings.floor
        )
        if stage >= settings.stages:
            mined = mine_boxes(
                scores, proposals, settings.clusters, settings.gamma1, settings.floor
            )
            boxes = torch.cat([boxes, mined.unsqueeze(2)], 2)
            weights = torch.cat([weights, weights[..., :1]], 2)
        if settings.labels == "soft":
            weights = weights / weights[..., :1].clamp(min=EPSILON)
        class_ids = tag_ids.unsqueeze(-1).expand_as(weights)
        yield Seeds(boxes.flatten(1, 2), class_ids.flatten(1), (weights * is_tagged).flatten(1))
