import torch
from box_helpers import create_random_boxes
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from wsod.structures import boxes


@given(st.integers(0, 10**6))
def test_iou_and_giou_match_torchvision(seed):
    a, b = create_random_boxes(2, 7, seed=seed)
    torch.testing.assert_close(boxes.compute_pairwise_iou(a, b), ops.box_iou(a, b))
    torch.testing.assert_close(boxes.compute_giou(a, b), ops.generalized_box_iou(a, b).diag())


@given(st.integers(0, 10**6))
def test_offsets_and_flips_round_trip(seed):
    a, b = create_random_boxes(2, 7, seed=seed)
    torch.testing.assert_close(boxes.decode_offsets(a, boxes.encode_offsets(a, b)), b)
    torch.testing.assert_close(boxes.flip_boxes(boxes.flip_boxes(a)), a)


def test_offsets_use_fast_rcnn_weights():
    offsets = boxes.encode_offsets(torch.tensor([0.0, 0, 10, 20]), torch.tensor([1.0, 0, 11, 40]))
    torch.testing.assert_close(offsets, torch.tensor([1, 5, 0, 5 * 0.693147]))


def test_empty_boxes_have_zero_iou():
    assert boxes.compute_iou(torch.zeros(4), torch.zeros(4)) == 0
