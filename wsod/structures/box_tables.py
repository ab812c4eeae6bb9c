"""Boxes with named per-box fields.

A box is ``x1 y1 x2 y2``, on pixel edges, as fractions of its image's width and height.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from wsod.structures.detections import Detections


def serialize_arrays(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


@dataclass(frozen=True)
class BoxTable:
    """N boxes. Every field, in subclasses too, is an array with one row per box."""

    boxes: np.ndarray  # [N,4]

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, indices: slice | np.ndarray | list[int]) -> Self:
        return type(self)(*(column[indices] for column in vars(self).values()))

    @property
    def sizes(self) -> np.ndarray:
        """[N,2]: widths and heights."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    @property
    def areas(self) -> np.ndarray:
        return self.sizes.prod(1)

    @classmethod
    def concatenate(cls, tables: Sequence[BoxTable]) -> Self:
        """Join the fields of ``cls`` over one or more tables."""
        return cls(*(np.concatenate([vars(t)[f.name] for t in tables]) for f in fields(cls)))


@dataclass(frozen=True)
class ScoredBoxes(BoxTable):
    """One image's predictions."""

    class_ids: np.ndarray  # [N]
    scores: np.ndarray  # [N], from 0 to 1

    def to_detections(self, classes: Sequence[str], size: tuple[int, int]) -> Detections:
        """Scale the boxes to an image of ``size`` pixels."""
        boxes = self.boxes * np.array(size * 2, np.float32)
        return Detections(boxes, self.scores, self.class_ids, classes, size)
