"""The form of stage that label sources use."""

from abc import ABC, abstractmethod

from wsod.stages.base import FileStage, read_arrays
from wsod.stages.context import StageContext
from wsod.structures.box_tables import serialize_arrays
from wsod.structures.labels import BoxLabels, PatchTargets


class LabelStage(FileStage, ABC):
    """Labels are cached even if cheap: recomputing could round them otherwise, changing keys."""

    @abstractmethod
    def compute_labels(self) -> BoxLabels: ...

    def compute_content(self) -> bytes:
        arrays = vars(self.compute_labels())
        del arrays["patch_targets"]  # they stay in their own store
        return serialize_arrays(**arrays)

    def load_labels(self, context: StageContext, patch_targets: PatchTargets | None) -> BoxLabels:
        path = context.run_file_stage(self, "localize")
        return BoxLabels(**read_arrays(path, stage_output=path), patch_targets=patch_targets)
