"""Bounding Box Mining (section 3.3, algorithm 1), batched over images and tags."""

import torch
from torch import Tensor

from wsod.structures.boxes import (
    EPSILON,
    compute_areas,
    compute_intersections,
    compute_pairwise_iou,
    gather_rows,
)


def mine_boxes(
    scores: Tensor,
    proposals: Tensor,
    cluster_count: int,
    gamma1: float,
    min_score_ratio: float = 0.0,
) -> Tensor:
    """Return one box [B,P,4] for each of P tags, from ``scores`` [B,P,N] and ``proposals`` [B,N,4].

    Step 1, ``cluster_count`` times: average the best remaining proposal and all that have an IoU
    above ``gamma1`` with it. Step 2: average, weighted by area, those cluster boxes that intersect
    the top proposal, and average the result with the top proposal. Proposals that score below
    ``min_score_ratio`` times the top score are excluded, so a negative score marks padding.
    """
    top_scores, top_indices = scores.max(-1)
    top_boxes = gather_rows(proposals, top_indices)
    remaining = scores >= min_score_ratio * top_scores.unsqueeze(-1)
    box_sums = EPSILON * top_boxes
    area_sums = torch.full_like(top_boxes[..., :1], EPSILON)
    for _ in range(cluster_count):
        centers = gather_rows(proposals, scores.masked_fill(~remaining, -1).argmax(-1))
        members = remaining & (compute_pairwise_iou(centers, proposals) > gamma1)
        remaining &= ~members
        member_counts = members.sum(-1, keepdim=True).clamp(min=1)
        cluster_boxes = (members.unsqueeze(-1) * proposals.unsqueeze(1)).sum(2) / member_counts
        intersects_top = compute_intersections(cluster_boxes, top_boxes) > 0
        areas = (compute_areas(cluster_boxes) * intersects_top).unsqueeze(-1)
        box_sums += areas * cluster_boxes
        area_sums += areas
    return (box_sums / area_sums + top_boxes) / 2
