"""A detector's output for one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas
    import supervision
    from PIL import Image

    from wsod.data.images import ImageSource
    from wsod.structures.drawing import StyledBox

GOLDEN_ANGLE = 137.5  # in degrees: consecutive class ids get distant hues


@dataclass(frozen=True)
class Detections:
    """The boxes detected in one image, in descending order of score."""

    boxes: np.ndarray  # [N,4]: x1 y1 x2 y2, in pixels of the image as displayed
    scores: np.ndarray  # [N], from 0 to 1
    class_ids: np.ndarray  # [N]: indices into ``classes``
    classes: Sequence[str]
    size: tuple[int, int]  # the image's width and height

    @property
    def labels(self) -> list[str]:
        return [self.classes[class_id] for class_id in self.class_ids]

    def to_supervision(self) -> supervision.Detections:
        import supervision

        data: dict[str, Any] = {"class_name": np.array(self.labels, str)}
        return supervision.Detections(
            self.boxes, confidence=self.scores, class_id=self.class_ids, data=data
        )

    def to_pandas(self) -> pandas.DataFrame:
        import pandas

        corners = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        return pandas.DataFrame({"label": self.labels, "score": self.scores} | corners)

    def to_styled_boxes(self, min_score: float = 0) -> list[StyledBox]:
        """Return the boxes that reach ``min_score``, with class colors and captions."""
        from wsod.structures.drawing import StyledBox  # Matplotlib is slow to import

        return [
            StyledBox(
                box=box / (self.size * 2),
                color=f"hsl({round(GOLDEN_ANGLE * class_id + 10) % 360},95%,62%)",
                caption=f"{self.classes[class_id]} {score:.2f}",
            )
            for box, class_id, score in zip(self.boxes, self.class_ids, self.scores, strict=True)
            if score >= min_score
        ]

    def draw(self, image: ImageSource) -> Image.Image:
        """Return ``image`` with these boxes drawn. A shorter side of 2,400 or more is reduced."""
        from PIL import Image

        from wsod.data.images import load_image
        from wsod.structures.drawing import draw_boxes

        return draw_boxes(Image.fromarray(load_image(image).rgb), self.to_styled_boxes())

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        rows = zip(self.labels, self.scores, self.boxes.round().astype(int).tolist(), strict=True)
        lines = [f"\n  {label} {score:.2f} {box}" for label, score, box in rows]
        return f"Detections({len(self)} in {self.size[0]}x{self.size[1]}){''.join(lines[:10])}"
