"""WSTDN as an ``Architecture``."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wsod.config.settings import Settings
from wsod.models.architecture import Architecture
from wsod.models.stored_model import StoredModel
from wsod.models.wstdn.predictor import WstdnPredictor

if TYPE_CHECKING:
    from wsod.models.job import DetectorJob
    from wsod.stages.context import StageContext
    from wsod.structures.drawing import StyledBox
    from wsod.structures.labels import BoxLabels


class WstdnArchitecture(Architecture):
    load_predictor = WstdnPredictor
    uses_proposals = True

    def create_job(self, context: StageContext, label_history: Sequence[BoxLabels]) -> DetectorJob:
        from wsod.models.wstdn.job import create_wstdn_job

        return create_wstdn_job(context)

    def get_min_score(self, settings: Settings) -> float:
        return 0.3

    def predicts_from_cached_tokens(self, settings: Settings) -> bool:
        return settings.trunk.is_cached

    def create_figure(
        self, model: StoredModel, context: StageContext, indices: list[int]
    ) -> tuple[str, list[list[StyledBox]]]:
        from wsod.models.wstdn.figure import CAPTION, compute_bbm_boxes

        return CAPTION, list(compute_bbm_boxes(model, context, indices))


ARCHITECTURE = WstdnArchitecture()
