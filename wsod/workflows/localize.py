"""``wsod localize``: ContraCAM's maps and boxes, with no tags."""

from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

import numpy as np

from wsod.config.settings import Settings
from wsod.contracam.objects import read_object_boxes
from wsod.contracam.stage import find_objects
from wsod.data.dataset import Dataset
from wsod.data.images import OVERLAY_SUFFIX
from wsod.data.splits import choose_train_split
from wsod.data.store import Store
from wsod.data.writers import format_detections
from wsod.evaluation.masks import compute_label_free_corloc, compute_mask_iou
from wsod.evaluation.visualization import render_heatmap_overlay, sample_indices
from wsod.storage import resolve_path
from wsod.storage.outputs import Outputs
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.detections import Detections
from wsod.workflows.pipeline import Pipeline

OVERLAY_COUNT = 100


def localize_objects(pipeline: Pipeline, settings: Settings, outputs: Outputs) -> dict[str, Any]:
    """Every image is localized. The negatives come from the training split alone."""
    dataset, indices = pipeline.dataset, range(len(pipeline.files))
    bank_candidates = dataset.splits[choose_train_split(dataset, settings.data.train_split)]
    context = pipeline.create_context(None, settings)
    objects = find_objects(context, bank_candidates=bank_candidates, directory=outputs.directory)
    with pipeline.timer.measure_phase("report"):
        tables = [
            ScoredBoxes(boxes, np.zeros(len(boxes), int), scores)
            for boxes, scores in (read_object_boxes(objects, index) for index in indices)
        ]
        predictions = [tables[i].to_detections(["object"], pipeline.files[i].size) for i in indices]
        names = [image.name for image in dataset.images]
        outputs.write_file(
            "boxes.json", format_detections(["object"], zip(names, predictions, strict=True))
        )
        outputs.remove_files("overlays/")
        for index in sample_indices(len(indices), OVERLAY_COUNT):
            rgb, heatmap = context.images.load_image(index).rgb, objects.read_row("maps", index)
            name = f"overlays/{index:06}-{PurePosixPath(names[index]).stem[:50]}{OVERLAY_SUFFIX}"
            outputs.write_file(name, render_heatmap_overlay(rgb, heatmap, tables[index].boxes))
        splits = {
            split: _score_split(dataset, split, objects, predictions, settings.contracam.threshold)
            for split in dataset.splits
        }
    metrics = {"images": len(indices), "store": str(objects.directory), "splits": splits}
    return pipeline.write_metrics(outputs, metrics)


def _score_split(
    dataset: Dataset, split: str, objects: Store, predictions: list[Detections], threshold: float
) -> dict[str, Any]:
    names = {index: dataset.images[index].name for index in dataset.splits[split]}
    annotated = [index for index, name in names.items() if name in dataset.ground_truth]
    truths = [dataset.ground_truth[names[index]] for index in annotated]
    whole_images = [np.array([[0, 0, *predictions[index].size]]) for index in annotated]
    ious = [
        compute_mask_iou(
            objects.read_row("maps", index), resolve_path(dataset.masks[name]), threshold
        )
        for index, name in names.items()
        if name in dataset.masks
    ]
    return {
        "corloc": compute_label_free_corloc(
            [predictions[index].boxes for index in annotated], truths
        ),
        "whole_image_corloc": compute_label_free_corloc(whole_images, truths),
        "mask_iou": round(100 * fmean(ious), 2) if ious else None,
        "masks": len(ious),
    }
