"""The trained detector, as users hold it. It needs neither Ray nor MLflow."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import overload

import torch

from wsod.backbones.precision import get_default_device
from wsod.data.images import ImageSource, load_image
from wsod.models.architecture import load_architecture
from wsod.models.predictor import ImageInput
from wsod.models.stored_model import StoredModel
from wsod.structures.detections import Detections


class Detector:
    def __init__(self, model: StoredModel, device: str | torch.device | None = None) -> None:
        self.model, self.classes, self.settings = model, model.classes, model.settings
        self.device = torch.device(device or get_default_device())
        architecture = load_architecture(self.settings)
        self.predictor = architecture.load_predictor(model, self.device)
        self.min_score = architecture.get_min_score(self.settings)

    def __repr__(self) -> str:
        return f"Detector({self.settings.recipe} recipe; {', '.join(self.classes)})"

    @overload
    def predict(self, images: ImageSource, min_score: float | None = ...) -> Detections: ...
    @overload
    def predict(
        self, images: list[ImageSource], min_score: float | None = ...
    ) -> list[Detections]: ...
    def predict(
        self, images: ImageSource | list[ImageSource], min_score: float | None = None
    ) -> Detections | list[Detections]:
        """Detect objects in a path, uint8 RGB array or PIL image, or in each of a list of them."""
        if isinstance(images, ImageSource):
            [detections] = self.stream([images], min_score)
            return detections
        return list(self.stream(images, min_score))

    def stream(
        self, images: Iterable[ImageSource], min_score: float | None = None
    ) -> Iterator[Detections]:
        """Like ``predict``, in constant memory for any number of images."""
        min_score = self.min_score if min_score is None else min_score
        inputs = (ImageInput(partial(load_image, image)) for image in images)
        for item, candidates in self.predictor.score_images(inputs):
            boxes = self.predictor.select_detections(candidates)
            yield boxes[boxes.scores >= min_score].to_detections(self.classes, item.size)
