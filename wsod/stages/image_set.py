"""The images of one split, as stages see them: pixels, tags and proposals, never ground truth."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from wsod.data.dataset import Dataset, build_tag_matrix
from wsod.data.image_files import ImageFile
from wsod.data.images import MIN_DECODED_SIDE, DecodedImage
from wsod.data.shards import Shards


@dataclass(frozen=True)
class ImageSet:
    """N images. Stages address them by an index from 0 to N, in stores too."""

    shards: Shards
    shard_rows: np.ndarray  # [N]
    digests: list[str]  # of each file's content
    classes: list[str]
    tags: np.ndarray  # [N,C] bool

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        files: list[ImageFile],
        shards: Shards,
        rows: list[int],
        *,
        classes: list[str] | None,
        include_difficult: bool,
    ) -> Self:
        """With ``include_difficult``, a tag counts even if all its objects are marked difficult."""
        records = [dataset.images[row] for row in rows]
        classes = classes or sorted({tag for record in records for tag in record.tags})
        class_ids = {name: class_id for class_id, name in enumerate(classes)}
        tags = build_tag_matrix(records, class_ids, len(classes), include_difficult)
        return cls(shards, np.array(rows), [files[row].digest for row in rows], classes, tags)

    def __len__(self) -> int:
        return len(self.shard_rows)

    def get_size(self, index: int) -> tuple[int, int]:
        width, height = self.shards.sizes[self.shard_rows[index]].tolist()
        return width, height

    def get_class_ids(self, index: int) -> list[int]:
        return np.flatnonzero(self.tags[index]).tolist()

    def load_image(self, index: int, min_side: int = MIN_DECODED_SIDE) -> DecodedImage:
        return self.shards.load_image(self.shard_rows[index], min_side)

    def load_images(self, indices: Iterable[int]) -> list[DecodedImage]:
        return self.shards.load_images(self.shard_rows[list(indices)], torch.get_num_threads())

    def read_proposals(self, index: int) -> np.ndarray:
        return self.shards.read_proposals(self.shard_rows[index])
