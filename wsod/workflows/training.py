"""From tagged images to the job that trains their detector."""

import numpy as np

from wsod.cam.stage import find_regions
from wsod.labeling import load_label_source, self_training
from wsod.models.architecture import load_architecture
from wsod.models.job import DetectorJob
from wsod.progress import log_notice
from wsod.stages.base import read_box_tables
from wsod.stages.context import StageContext
from wsod.structures.box_tables import BoxTable
from wsod.structures.labels import BoxLabels

SMALL_AREA = 1 / 16  # of an image
MAX_HIGH_RESOLUTION_IMAGES = 2000  # above it, the extra time and disk are the user's decision


def plan_training(context: StageContext) -> tuple[StageContext, DetectorJob]:
    """Run every stage before the final training. Return its job, and the context to run it in."""
    context = choose_resolution(context)
    label_history = create_pseudo_labels(context)
    label_history = run_self_training(context, label_history)
    return context, load_architecture(context.settings).create_job(context, label_history)


def choose_resolution(context: StageContext) -> StageContext:
    """Switch to ``retrain.small_cells`` patches if most CAM regions are small."""
    settings = context.settings
    patch_count = settings.retrain.small_cells or 0
    if "cams" not in settings.label_sources or patch_count <= settings.trunk.cells:
        return context
    areas = BoxTable.concatenate(read_box_tables(find_regions(context), BoxTable)).areas
    if 2 * np.count_nonzero(areas < SMALL_AREA) <= len(areas):
        return context
    prefix = f"note: most objects seem small, so trunk.cells={patch_count}"
    if len(context.images) > MAX_HIGH_RESOLUTION_IMAGES:
        log_notice(f"{prefix} would find more of them, in three times as long")
        return context
    log_notice(f"{prefix} is used")
    return context.with_settings({"trunk.cells": patch_count, "retrain.small_cells": None})


def create_pseudo_labels(context: StageContext) -> list[BoxLabels]:
    """Return the last label source's output as a history of one; empty if there is no source."""
    label_history: list[BoxLabels] = []
    for name in context.settings.label_sources:
        label_history = [load_label_source(name).create_labels(context, label_history)]
    return label_history


def run_self_training(context: StageContext, label_history: list[BoxLabels]) -> list[BoxLabels]:
    while 0 < len(label_history) < context.settings.retrain.rounds:
        label_history = [*label_history, self_training.create_labels(context, label_history)]
    return label_history
