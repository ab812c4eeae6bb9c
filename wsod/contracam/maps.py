"""Iterative ContraCAM, with a closed-form gradient and a fixed bank of negatives.

An image's contrastive score is ``z·k - log Σ exp(z·b)``: z is its embedding, k its embedding
before any masking, and b the negatives. Its map weights each channel by the score's gradient.
An empty ``nn.Sequential`` stands for no projector.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

type FeatureExtractor = Callable[[Tensor], Tensor]  # float pixels [B,H,W,3] to features [B,h,w,D]


class NegativeBank(NamedTuple):
    embeddings: Tensor  # [iterations,N,E]
    mean_color: Tensor  # [3]: masked pixels are blended toward it
    image_ids: Tensor  # [N]: equal for images of equal content


def create_projector(input_width: int, hidden_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden_width),
        nn.BatchNorm1d(hidden_width),
        nn.ReLU(),
        nn.Linear(hidden_width, output_width),
    )


def compute_score_gradient(
    pooled: Tensor, keys: Tensor, negatives: Tensor, is_same_image: Tensor, projector: Any
) -> Tensor:
    """Return the gradient [B,D] of each image's score with respect to its ``pooled`` features.

    ``is_same_image`` [B,N] marks the negatives to exclude, because they come from that image.
    """
    projected = projector(pooled)
    z = F.normalize(projected)
    logits = (z @ negatives.T).masked_fill(is_same_image, -torch.inf)
    gradient = keys - logits.softmax(1) @ negatives
    norms = projected.norm(dim=1, keepdim=True).clamp(min=1e-12)
    gradient = (gradient - z * (z * gradient).sum(1, keepdim=True)) / norms
    if not projector:
        return gradient
    fc1, norm, _, fc2 = projector
    slopes = norm.weight / (norm.running_var + norm.eps).sqrt() * (norm(fc1(pooled)) > 0)
    return (gradient @ fc2.weight * slopes) @ fc1.weight


def normalize_maps(maps: Tensor) -> Tensor:
    """Min-max normalize each map [...,H,W]. One that is constant up to rounding becomes 0."""
    low, high = maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)
    return (maps - low) / torch.where(high - low > 1e-5 * high.abs(), high - low, torch.inf)


@dataclass
class ContraCamBatch:
    """The iteration state of images of one size. ``maps`` [B,H,W] is the maximum so far."""

    pixels: Tensor  # [B,H,W,3], uint8
    features: Tensor  # [B,h,w,D]
    image_ids: Tensor  # [B]
    projector: nn.Sequential

    def __post_init__(self) -> None:
        self.keys = self.compute_embeddings()
        self.maps = self.features.new_zeros(self.pixels.shape[:3])

    def compute_embeddings(self) -> Tensor:
        return F.normalize(self.projector(self.features.mean((1, 2))))

    def upsample_maps(self, maps: Tensor) -> Tensor:
        """Resize ``maps`` [B,h,w] to the pixels' size, and normalize them."""
        return normalize_maps(
            F.interpolate(maps[:, None], self.maps.shape[1:], mode="bicubic")[:, 0]
        )

    def update_maps(self, bank: NegativeBank, iteration: int, relu: bool) -> Tensor:
        """Merge in the maps of ``iteration``, from 1, against the bank's embeddings up to it."""
        weights = compute_score_gradient(
            self.features.mean((1, 2)),
            self.keys,
            bank.embeddings[:iteration].flatten(0, 1),
            self.image_ids[:, None] == bank.image_ids.repeat(iteration),
            self.projector,
        )
        maps = torch.einsum("bhwd,bd->bhw", self.features, weights.relu() if relu else weights)
        self.maps = self.maps.maximum(self.upsample_maps(maps.relu()))
        return self.maps

    def mask_objects(self, extract_features: FeatureExtractor, color: Tensor) -> None:
        """Recompute the features, with the pixels blended toward ``color`` by the maps."""
        self.features = extract_features(self.pixels.float().lerp(color, self.maps[..., None]))


def run_contracam(
    batch: ContraCamBatch, extract_features: FeatureExtractor, bank: NegativeBank, relu: bool
) -> list[Tensor]:
    """Return the maps after each of the bank's iterations. They do not depend on the batching."""
    maps: list[Tensor] = []
    for index in range(len(bank.embeddings)):
        if maps:
            batch.mask_objects(extract_features, bank.mean_color)
        maps.append(batch.update_maps(bank, index + 1, relu))
    return maps


def build_bank(
    batches: Sequence[ContraCamBatch],
    extract_features: FeatureExtractor,
    iteration_count: int,
    relu: bool,
) -> NegativeBank:
    """Run ContraCAM on ``batches`` as one another's negatives. This updates their ``maps``."""
    mean_color = torch.cat([batch.pixels.float().mean((1, 2)) for batch in batches]).mean(0)
    image_ids = torch.cat([batch.image_ids for batch in batches])
    embeddings: list[Tensor] = []
    for _ in range(iteration_count):
        if embeddings:
            for batch in batches:
                batch.mask_objects(extract_features, mean_color)
        embeddings.append(torch.cat([batch.compute_embeddings() for batch in batches]))
        bank = NegativeBank(torch.stack(embeddings), mean_color, image_ids)
        for batch in batches:
            batch.update_maps(bank, len(embeddings), relu)
    return bank
