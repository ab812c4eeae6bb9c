"""The dense detector's losses."""

import torch
import torch.nn.functional as F
from architecture_helpers import create_square_batch

from wsod.models.dense.head import DenseHead
from wsod.models.dense.network import (
    UNLABELED_WEIGHT,
    DenseNetwork,
    Targets,
    compute_dense_losses,
)


def create_network_and_batch():
    tokens, targets = create_square_batch(4, torch.manual_seed(0))
    return DenseNetwork(None, DenseHead(8, 2), "fp32"), tokens, targets


def test_losses_of_a_split_batch_sum_to_those_of_the_whole():
    network, tokens, targets = create_network_and_batch()
    first, second = (
        network(tokens[rows], Targets._make(column[rows] for column in targets))
        for rows in (slice(1), slice(1, 4))
    )
    total = {name: first[name] + second[name] for name in first}
    torch.testing.assert_close(total, network(tokens, targets))


def test_losses_ignore_padding_patches_and_padding_boxes():
    network, tokens, targets = create_network_and_batch()
    padded = targets._replace(
        boxes=F.pad(targets.boxes, (0, 0, 0, 3)),
        box_owner_ids=F.pad(targets.box_owner_ids, (0, 3)),
        box_weights=F.pad(targets.box_weights, (0, 3)),
        patch_owner_ids=F.pad(targets.patch_owner_ids, (0, 9)),
        patch_confidences=F.pad(targets.patch_confidences, (0, 9)),
    )
    losses = network(F.pad(tokens, (0, 0, 0, 9), value=3), padded)
    torch.testing.assert_close(losses, network(tokens, targets))


def test_losses_are_finite_without_boxes_and_with_large_tokens():
    network, tokens, targets = create_network_and_batch()
    empty = targets._replace(boxes=0 * targets.boxes, box_weights=0 * targets.box_weights)
    losses = network(1e4 * tokens, empty)
    assert losses["scores"].isfinite()
    assert losses["boxes"] == losses["spans"] == 0


def test_incomplete_class_has_its_negatives_outside_its_boxes_weighted_down():
    network, tokens, targets = create_network_and_batch()
    predictions = network.head(tokens, targets.grid_sizes, 8)

    def compute_logit_gradients(incomplete_classes):
        changed = targets._replace(incomplete_classes=torch.tensor([incomplete_classes] * 4))
        loss = compute_dense_losses(predictions, changed)["scores"]
        return torch.autograd.grad(loss, predictions.logits)[0]

    ratios = compute_logit_gradients([True, False]) / compute_logit_gradients([False, False])
    expected = torch.ones_like(ratios)
    expected[:, :, 0][targets.patch_owner_ids != 0] = UNLABELED_WEIGHT
    torch.testing.assert_close(ratios, expected)
