"""MTR, BBM and the losses, against known values and the paper's pseudocode."""

import math

import numpy as np
import pytest
import torch
from box_helpers import create_random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from wsod.config.recipes import resolve_settings
from wsod.models.wstdn.bbm import mine_boxes
from wsod.models.wstdn.head import HeadOutputs
from wsod.models.wstdn.losses import compute_refinement_loss, compute_regression_loss, match_seeds
from wsod.models.wstdn.mil import compute_mil_loss
from wsod.models.wstdn.mtr import compute_memory_weights, transfer_memory
from wsod.models.wstdn.seeds import (
    Seeds,
    Targets,
    assign_proposals,
    assign_targets,
    select_top_proposals,
)

PAPER = resolve_settings("paper").refine


def test_memory_weights_match_known_values():
    assert compute_memory_weights(1, 0.1) == [1]
    assert compute_memory_weights(2, 0.1) == pytest.approx([0.45, 0.55])
    assert compute_memory_weights(3, 0.1) == pytest.approx([0.8 / 3, 0.9 / 3, 1.3 / 3])
    scores = [torch.tensor([1.0, 0.2]), torch.tensor([0.0, 0.6])]
    assert transfer_memory(scores, 0.1).tolist() == pytest.approx([0.45, 0.42])


@given(st.integers(2, 9), st.floats(0, 0.12))
def test_memory_weights_match_equation_4(k, delta):
    alphas = [1 - (k - i - 1) * delta for i in range(1, k - 1)]
    alphas.append(1 + (k - 1) * (k - 2) / 2 * delta)
    assert compute_memory_weights(k - 1, delta) == pytest.approx(
        [alpha / (k - 1) for alpha in alphas]
    )


def test_mined_boxes_match_known_values():
    boxes = torch.tensor(
        [[0.0, 0, 10, 10], [0, 0, 10, 14], [5, 0, 25, 20], [7, 0, 27, 20], [50, 50, 60, 60]]
    )
    scores = torch.tensor([0.9, 0.5, 0.8, 0.1, 0.3])
    # The clusters average to (0,0,10,12), of area 120; (6,0,26,20), of area 400; and the last
    # box, which does not touch the top one and is dropped.
    merged = (120 * np.array([0, 0, 10, 12]) + 400 * np.array([6, 0, 26, 20])) / 520
    mined = mine_boxes(scores[None, None], boxes[None], cluster_count=3, gamma1=0.3)
    assert mined[0, 0].tolist() == pytest.approx((merged + np.array([0, 0, 10, 10])) / 2)
    assert mine_boxes(scores[None, None], boxes[None], 1, 0.3)[0, 0].tolist() == [0, 0, 10, 11]
    mined = mine_boxes(scores[None, None], boxes[None], 3, 0.3, min_score_ratio=0.95)
    assert mined[0, 0].tolist() == [0, 0, 10, 10]


def run_algorithm_1(scores, boxes, cluster_count, gamma1):
    remaining, cluster_boxes, ious = list(range(len(boxes))), [], box_iou(boxes, boxes)
    top = boxes[scores.argmax()]
    for _ in range(cluster_count):
        if remaining:
            best = max(remaining, key=lambda j: scores[j])
            cluster = [j for j in remaining if ious[j, best] > gamma1]
            cluster_boxes.append(boxes[cluster].mean(0))
            remaining = [j for j in remaining if j not in cluster]
    cluster_boxes = [box for box in cluster_boxes if box_iou(box[None], top[None]) > 0]
    sizes = [(box[2] - box[0]) * (box[3] - box[1]) for box in cluster_boxes]
    return (
        sum(s * box for s, box in zip(sizes, cluster_boxes, strict=True)) / sum(sizes) + top
    ) / 2


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 5), st.floats(0.05, 0.9))
def test_batched_mining_matches_algorithm_1(seed, count, cluster_count, gamma1):
    boxes = create_random_boxes(2, count + 3, seed=seed)
    scores = torch.rand(2, 3, count + 3, generator=torch.Generator().manual_seed(seed))
    scores[..., count:] = -1  # padding
    mined = mine_boxes(scores, boxes, cluster_count, gamma1)
    for image, tag in np.ndindex(2, 3):
        expected = run_algorithm_1(
            scores[image, tag, :count], boxes[image, :count], cluster_count, gamma1
        )
        torch.testing.assert_close(mined[image, tag], expected)


def test_a_proposal_is_the_top_seed_of_at_most_one_class():
    assert assign_proposals(torch.tensor([[[0.9, 0.1, 0.0], [0.8, 0.2, 0.5]]])).argmax(
        -1
    ).tolist() == [[0, 2]]


def test_seeds_of_one_class_do_not_overlap():
    boxes = torch.tensor([[[0.0, 0, 4, 4], [0, 0, 2, 2], [5, 5, 9, 9], [5, 0, 9, 4]]])
    seeds, weights = select_top_proposals(torch.tensor([[[0.8, 0.7, 0.6, 0.3]]]), boxes, 3, 0.5)
    assert seeds[0, 0, :2].tolist() == [[0, 0, 4, 4], [5, 5, 9, 9]]
    assert weights.flatten().tolist() == pytest.approx([0.8, 0.6, 0])


def build_targets(boxes, tags):
    tags = torch.tensor([tags], dtype=torch.float32)
    return Targets(
        proposals=boxes[None],
        proposal_mask=torch.ones(1, len(boxes), dtype=torch.bool),
        tags=tags,
        tag_ids=tags.argmax(1, keepdim=True),
        cam_seeds=Seeds(torch.zeros(1, 0, 4), torch.zeros(1, 0).long(), torch.zeros(1, 0)),
        loss_weights=torch.ones(1),
        proposal_priors=torch.ones(1, len(boxes)),
    )


def test_each_stage_is_supervised_as_in_the_paper():
    boxes = torch.tensor([[10.0 * i, 0, 10 * i + 5, 5] for i in range(6)])
    scores = torch.full((6, 6), 0.01)  # proposals by stages
    scores[[1, 2, 3, 4, 0], [0, 1, 2, 3, 4]] = 0.8
    scores[5, :2] = 0.7  # second best in two stages, and so the best in their weighted mean
    logits = torch.stack([scores, 1 - scores], -1).log()[None]
    mil = torch.tensor([0.5, 0.1, 0.1, 0.1, 0.1, 0.1]).view(1, 6, 1)

    def list_seeds(settings):
        outputs = HeadOutputs(mil, logits, torch.zeros(1, 6, 1, 4))
        return list(assign_targets(outputs, build_targets(boxes, [1]), settings))

    stages = list_seeds(PAPER)
    assert [int(seeds.boxes[0, 0, 0]) // 10 for seeds in stages] == [0, 1, 5, 3, 4, 0]
    assert [seeds.boxes.shape[1] for seeds in stages] == [1, 1, 1, 2, 2, 2]
    assert stages[3].weights[0].tolist() == pytest.approx([0.8, 0.8])
    assert list_seeds(PAPER.model_copy(update={"mtr": False}))[2].boxes[0, 0, 0] == 20


def test_losses_match_known_values():
    # IoU with the seed: 1, exactly 0.5, 0.25 and 0.
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 2], [0, 0, 2, 2], [6, 6, 8, 8]])
    targets = build_targets(boxes, [0, 1])
    matches = match_seeds(
        targets.proposals, Seeds(boxes[None, :1], torch.tensor([[1]]), torch.tensor([[0.6]]))
    )
    logits = torch.tensor([0.2, 0.5, 0.3]).log().expand(1, 4, 3)
    foreground, background = -math.log(0.5), -math.log(0.3)
    loss_with_ignore = compute_refinement_loss(logits, matches, targets, PAPER)
    assert loss_with_ignore.item() == pytest.approx(0.6 * (2 * foreground + background) / 4)
    loss_without_ignore = compute_refinement_loss(
        logits, matches, targets, PAPER.model_copy(update={"ignore": 0})
    )
    assert loss_without_ignore.item() == pytest.approx(0.6 * (2 * foreground + 2 * background) / 4)

    # The second box must move by 10 * 0.5 and grow by 5 log 2; three proposals are not ignored.
    regression = compute_regression_loss(torch.zeros(1, 4, 2, 4), matches, targets, PAPER)
    assert regression.item() == pytest.approx(0.6 * (4.5 + 5 * math.log(2) - 0.5) / 3)
    mil = torch.tensor([[[0.1, 0.3], [0.1, 0.4]]])
    assert compute_mil_loss(mil, targets.tags).item() == pytest.approx(-math.log(0.8 * 0.7) / 2)
