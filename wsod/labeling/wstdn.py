"""Pseudo-labels from a WSTDN head, as in the paper's "+FRCNN" rows."""

from collections.abc import Sequence

from wsod.labeling.self_training import FilterDetections
from wsod.models.stage import detect_objects
from wsod.models.wstdn.job import create_wstdn_job
from wsod.stages.context import StageContext
from wsod.structures.labels import BoxLabels


def create_labels(context: StageContext, earlier: Sequence[BoxLabels]) -> BoxLabels:
    context = context.with_settings({"architecture": "wstdn", "label_sources": ()})
    job = create_wstdn_job(context)
    model = job.save_model(context, context.run_training(job, label="wstdn").model, "wstdn")
    stage = FilterDetections(context.images, detect_objects(context, model), "wstdn")
    return stage.load_labels(context, patch_targets=job.batches.regions)
