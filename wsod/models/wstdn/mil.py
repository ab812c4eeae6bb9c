"""Attention-based multiple instance learning (section 3.2): an image is a bag of proposals."""

import torch
from torch import Tensor


def compute_mil_scores(
    class_logits: Tensor, attention_logits: Tensor, proposal_mask: Tensor | None
) -> Tensor:
    """Return the score matrix X [B,N,C]: the classification branch times the attention branch."""
    if proposal_mask is not None:
        attention_logits = attention_logits.masked_fill(~proposal_mask[..., None], -torch.inf)
    # A softmax over a single class would always be 1.
    class_scores = (
        class_logits.softmax(-1) if class_logits.shape[-1] > 1 else class_logits.sigmoid()
    )
    return class_scores * attention_logits.softmax(1)


def compute_mil_loss(mil_scores: Tensor, tags: Tensor) -> Tensor:
    """Return equation 1 for each image, averaged over the classes."""
    probabilities = mil_scores.sum(1).clamp(1e-6, 1 - 1e-6)
    return -(tags * probabilities.log() + (1 - tags) * (-probabilities).log1p()).mean(1)
