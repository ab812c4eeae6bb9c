"""The dense head, on synthetic tokens."""

import torch
from architecture_helpers import create_square_batch

from wsod.models.dense.head import DenseHead
from wsod.models.dense.network import DenseNetwork
from wsod.models.dense.predictor import merge_boxes
from wsod.structures.boxes import compute_iou, gather_rows
from wsod.training.trainer import OptimizerConfig, Trainer


def test_head_learns_boxes_that_follow_the_features():
    generator = torch.manual_seed(0)
    network = DenseNetwork(None, DenseHead(8, 2), "fp32")
    config = OptimizerConfig(150, lambda step: 3e-3, "adamw", 0, max_gradient_norm=1)
    trainer = Trainer(network, config)
    for step in range(config.step_count):
        trainer.take_step(step, *create_square_batch(4, generator))
    tokens, targets = create_square_batch(8, generator)
    with torch.no_grad():
        candidates = network.head.predict_candidates(tokens, targets.grid_sizes, 8)
    for scores, boxes, expected in zip(*candidates, targets.boxes, strict=True):
        merged, _, class_ids = merge_boxes(scores, boxes, 0.45)
        assert sorted(class_ids[:2].tolist()) == [0, 1]
        assert compute_iou(merged[:2], expected[class_ids[:2]]).min() > 0.8


def test_sampled_queries_get_the_boxes_that_prediction_gives_them():
    tokens, targets = create_square_batch(4, generator := torch.manual_seed(0))
    predictions = DenseHead(8, 2)(tokens + torch.randn(tokens.shape), targets.grid_sizes, None)
    indices = torch.randint(48, (4, 9), generator=generator)
    boxes = predictions.grouping.select_queries(indices).compute_extents().boxes
    torch.testing.assert_close(boxes, gather_rows(predictions.boxes, indices))


def test_padding_tokens_score_zero_and_do_not_affect_patches():
    tokens, targets = create_square_batch(2, torch.manual_seed(0))
    head = DenseHead(8, 2)
    expected_scores, expected_boxes = head.predict_candidates(tokens, targets.grid_sizes, 8)
    padded = torch.cat([tokens, torch.randn(2, 5, 8)], 1)
    scores, boxes = head.predict_candidates(padded, targets.grid_sizes, 8)
    assert not scores[:, 48:].any()
    torch.testing.assert_close((scores[:, :48], boxes[:, :48]), (expected_scores, expected_boxes))
