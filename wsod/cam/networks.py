"""Two linear layers on frozen tokens that give class activation maps.

The first layer learns from tags alone, and marks the most discriminative patches. Its confident
patches supervise the second, which also has a background class and covers whole objects.
Tokens are [B,T,D]; an image with fewer than T patches is padded with zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod.backbones.affinity import smooth_by_affinity

WIDE_TEMPERATURE = 0.13  # above the default for smoothing, so that maps cover more of an object
# Fractions of an image's peak evidence: background is below the first, an object above the second.
BACKGROUND_THRESHOLD, FOREGROUND_THRESHOLD = 0.3, 0.6
IGNORE_INDEX = -100  # the default of F.cross_entropy


def compute_evidence_loss(logits: Tensor, patch_counts: Tensor, tags: Tensor) -> Tensor:
    """The first layer's loss: normalized global weighted pooling (Araslanov and Roth, 2020)."""
    is_patch = torch.arange(logits.shape[1], device=logits.device) < patch_counts[:, None]
    logits = logits.mT
    masks = F.pad(logits, (0, 0, 0, 1), value=1).softmax(1)[:, :-1] * is_patch[:, None]
    mass = masks.sum(-1)
    coverage = mass / patch_counts[:, None]
    pooled = (masks * logits).sum(-1) / (1 + mass)
    pooled = pooled + (1 - coverage) ** 3 * (coverage + 0.01).log()
    return F.binary_cross_entropy_with_logits(pooled, tags)


def label_patches(tokens: Tensor, logits: Tensor, tags: Tensor, saliency: Tensor) -> Tensor:
    """Return one image's patch labels [T]: a class id, C for background, or IGNORE_INDEX.

    ``logits`` [T,C] are the first layer's.
    """
    class_ids = tags.nonzero()[:, 0]
    if not len(class_ids):
        return class_ids.new_full([len(tokens)], len(tags))
    maps = smooth_by_affinity(tokens, logits[:, class_ids].relu(), WIDE_TEMPERATURE)
    maps = (maps - maps.quantile(0.1, 0)).relu() * saliency
    strength, strongest = (maps / (maps.amax(0) + 1e-9)).max(-1)
    weak_labels = torch.where(strength < BACKGROUND_THRESHOLD, len(tags), IGNORE_INDEX)
    return torch.where(strength > FOREGROUND_THRESHOLD, class_ids[strongest], weak_labels)


def compute_patch_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The second layer's loss. It is zero, not NaN, if every label is IGNORE_INDEX."""
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return loss / (labels != IGNORE_INDEX).sum().clamp(min=1)


class CamClassifier(nn.Module):
    """The second layer."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.layer = nn.Linear(channels, class_count + 1)

    def compute_tag_maps(self, tokens: Tensor, class_ids: list[int]) -> Tensor:
        """Return one image's maps [T,P], for classes that are known to be in it and so compete."""
        probabilities = self.layer(tokens)[:, [*class_ids, -1]].softmax(-1)[:, :-1]
        return smooth_by_affinity(tokens, probabilities, WIDE_TEMPERATURE)

    def compute_independent_maps(self, tokens: Tensor, class_ids: list[int]) -> Tensor:
        """Return one image's maps [T,P], each against the background alone."""
        logits = self.layer(tokens)
        return smooth_by_affinity(tokens, (logits[:, class_ids] - logits[:, -1:]).sigmoid())
