"""The record of a model's training data, which evaluation checks the scored images against."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from wsod.data.dataset import TRAINING_SPLITS, Dataset
from wsod.data.duplicates import FINGERPRINT_LENGTH, find_similar_pairs
from wsod.data.image_files import ImageFile
from wsod.errors import WsodError

type Fingerprint = Annotated[
    bytes, Field(min_length=FINGERPRINT_LENGTH, max_length=FINGERPRINT_LENGTH)
]


class TrainingProvenance(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    """For a model of release 0.5.0 or earlier, at most the split names are known."""

    format: Literal[1] = 1
    train_split: str | None = None
    test_split: str | None = None
    class_aliases: dict[str, str] = {}  # source name -> the model's class name
    fingerprints: list[Fingerprint] = []  # of the training images

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, files: Sequence[ImageFile], train_split: str, test_split: str | None
    ) -> TrainingProvenance:
        return cls(
            train_split=train_split,
            test_split=test_split,
            class_aliases=dataset.class_aliases,
            fingerprints=[files[index].fingerprint for index in dataset.splits[train_split]],
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> TrainingProvenance:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise WsodError(f"the model's training provenance is invalid: {cause}") from error

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    def find_seen_images(
        self, dataset: Dataset, files: Sequence[ImageFile], split: str
    ) -> set[str]:
        """Return the names of the images of ``split`` that are training images or near-copies.

        With no recorded fingerprints, assume that the model was trained on ``dataset``.
        """
        names = (self.train_split, *TRAINING_SPLITS)
        assumed = next((dataset.splits[name] for name in names if name in dataset.splits), [])
        if not (references := self.fingerprints or [files[i].fingerprint for i in assumed]):
            return set()
        indices = dataset.get_split_indices(split)
        positions, _ = find_similar_pairs([files[i].fingerprint for i in indices], references)
        return {dataset.images[indices[position]].name for position in np.unique(positions)}
