"""What a detector family provides. ``architecture=NAME`` selects ``wsod/models/NAME/``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

import torch

from wsod.config.settings import Settings
from wsod.errors import WsodError
from wsod.models.predictor import Predictor
from wsod.models.stored_model import StoredModel

if TYPE_CHECKING:  # prediction does not import the training stack
    from wsod.models.job import DetectorJob
    from wsod.stages.context import StageContext
    from wsod.structures.drawing import StyledBox
    from wsod.structures.labels import BoxLabels


class Architecture(ABC):
    load_predictor: Callable[[StoredModel, torch.device], Predictor]
    uses_proposals = False

    @abstractmethod
    def create_job(self, context: StageContext, label_history: Sequence[BoxLabels]) -> DetectorJob:
        """Run the stages that training needs, and return its job.

        ``label_history`` has the label sources' output, then each self-training iteration's.
        """

    @abstractmethod
    def get_min_score(self, settings: Settings) -> float:
        """Return the default score threshold, which is near the model's best F1."""

    @abstractmethod
    def predicts_from_cached_tokens(self, settings: Settings) -> bool:
        """Return True if the model's input is the frozen backbone's tokens for ``trunk.cells``."""

    def get_teacher_settings(self, settings: Settings, image_count: int) -> Settings:
        """Return the settings of the self-training iterations that precede the final one."""
        return settings

    def create_figure(
        self, model: StoredModel, context: StageContext, indices: list[int]
    ) -> tuple[str, list[list[StyledBox]]] | None:
        """Return a caption, and boxes that explain the model on the images at ``indices``."""
        return None

    def export_onnx(
        self, model: StoredModel, shape: tuple[int, int]
    ) -> tuple[bytes, tuple[int, int]]:
        """Return a graph for images of aspect ratio ``shape``, and its input size."""
        raise WsodError(
            f"{model.directory} has architecture={model.settings.architecture}, which cannot be "
            "exported to ONNX: train with architecture=dense"
        )


def load_architecture(settings: Settings) -> Architecture:
    return import_module(f"wsod.models.{settings.architecture}.architecture").ARCHITECTURE
