"""The boxes that a detector trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from wsod.structures.box_tables import ScoredBoxes


class PatchTargets(Protocol):
    """Per image and patch: ``class_ids``, with -1 for none, and that class's ``confidences``."""

    def read_row(self, name: str, row: int) -> np.ndarray: ...


@dataclass(frozen=True)
class BoxLabels:
    """M boxes over the N training images, any number per image, ordered by image."""

    boxes: np.ndarray  # [M,4]: x1 y1 x2 y2, on pixel edges, as fractions of the image
    class_ids: np.ndarray  # [M]
    scores: np.ndarray  # [M]: the source's confidence, from 0 to 1
    loss_weights: np.ndarray  # [M], above 0 and at most 1
    sources: np.ndarray  # [M]: the name of the label source
    image_indices: np.ndarray  # [M], ascending
    is_exhaustive: np.ndarray  # [N]: whether every object of the image has a box
    patch_targets: PatchTargets | None = None

    @classmethod
    def from_images(
        cls, images: Sequence[ScoredBoxes], loss_weights: np.ndarray, source: str
    ) -> Self:
        """Join each image's pseudo-labels, which are never known to be exhaustive."""
        return cls(
            **vars(ScoredBoxes.concatenate(images)),
            loss_weights=loss_weights.astype(np.float32),
            sources=np.full(len(loss_weights), source),
            image_indices=np.repeat(np.arange(len(images)), [len(boxes) for boxes in images]),
            is_exhaustive=np.zeros(len(images), bool),
        )

    def get_box_indices(self, image_index: int) -> np.ndarray:
        return np.arange(*self.image_indices.searchsorted([image_index, image_index + 1]))
