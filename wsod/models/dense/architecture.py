"""The dense detector as an ``Architecture``."""

import math
from collections.abc import Sequence
from copy import replace
from typing import TYPE_CHECKING

from wsod.config.settings import DenseSettings, Settings, TrainSettings
from wsod.errors import WsodError
from wsod.models.architecture import Architecture
from wsod.models.dense.export import export_onnx
from wsod.models.dense.predictor import DensePredictor

if TYPE_CHECKING:
    from wsod.models.job import DetectorJob
    from wsod.stages.context import StageContext
    from wsod.structures.labels import BoxLabels

MAX_TEACHER_STEPS = 300  # but at least a quarter of the default schedule


class DenseArchitecture(Architecture):
    load_predictor = DensePredictor
    export_onnx = staticmethod(export_onnx)

    def create_job(self, context: StageContext, label_history: Sequence[BoxLabels]) -> DetectorJob:
        from wsod.models.dense.job import create_dense_job

        if not label_history:
            raise WsodError("architecture=dense trains on boxes: start label_sources with cams")
        return create_dense_job(context, label_history[0], label_history[-1])

    def get_min_score(self, settings: Settings) -> float:
        return 0.4 if settings.retrain.rounds == 1 else 0.5

    def predicts_from_cached_tokens(self, settings: Settings) -> bool:
        return not settings.retrain.layers and settings.predict.zoom == 1

    def get_teacher_settings(self, settings: Settings, image_count: int) -> Settings:
        """Keep only what decides the collages, so that runs can share their teachers.

        The schedule is fixed too: an undertrained teacher would give misleading pseudo-labels.
        """
        from wsod.models.dense.job import count_default_collages, get_train_settings

        default_steps = math.ceil(0.3 * count_default_collages(image_count))
        return replace(
            settings.select_fields("seed", "precision", "trunk"),
            train=TrainSettings(flip=get_train_settings(settings).flip),
            retrain=DenseSettings(
                **settings.retrain.model_dump(include={"trunk", "collages", "pastes"}),
                steps=max(min(default_steps, MAX_TEACHER_STEPS), default_steps // 4),
            ),
        )


ARCHITECTURE = DenseArchitecture()
