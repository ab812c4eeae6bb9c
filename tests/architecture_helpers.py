"""Training with tiny settings in this process, and synthetic inputs for the dense head."""

from copy import replace

import numpy as np
import torch
from conftest import DENSE_SETTINGS
from upath import UPath

from wsod.config.recipes import resolve_settings
from wsod.data.image_files import scan_image_files
from wsod.data.layouts import read_dataset
from wsod.models.dense.network import Targets
from wsod.stages.context import WorkingDirectory
from wsod.stages.executor import LocalExecutor
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.labels import BoxLabels
from wsod.workflows.pipeline import Pipeline
from wsod.workflows.training import plan_training

CPU = torch.device("cpu")


def create_context(data, output_directory, overrides=DENSE_SETTINGS, cache_directory=None):
    dataset = read_dataset(data)
    pipeline = Pipeline(dataset, scan_image_files(dataset.images), LocalExecutor())
    if cache_directory:
        pipeline = replace(pipeline, cache_directory=UPath(cache_directory))
    settings = resolve_settings(None, overrides, ["contracam", "pretrain"])
    return pipeline.create_context("trainval", settings, WorkingDirectory(UPath(output_directory)))


def plan_job(*arguments, **options):
    """Return the context and the final job, for the arguments of ``create_context``."""
    return plan_training(create_context(*arguments, **options))


def train_model(context, job):
    return job.save_model(context, context.run_training(job).model, "model")


def list_image_paths(scenes):
    return sorted(scenes.glob("JPEGImages/*"))


def repeat_labels(boxes, image_count):
    """Return labels that give every image ``boxes``, of class 0 and with weight 1."""
    table = ScoredBoxes(np.float32(boxes), np.zeros(len(boxes), int), np.ones(len(boxes)))
    return BoxLabels.from_images([table] * image_count, np.ones(image_count * len(boxes)), "test")


def create_square_batch(image_count, generator):
    """Return 8x6 grids with one square of each of two classes, whose tokens encode the class."""
    owner_ids, boxes = torch.full((image_count, 6, 8), -1), torch.zeros(image_count, 2, 4)
    for index, class_id in np.ndindex(image_count, 2):
        x, y, side = (int(torch.randint(high, (), generator=generator)) for high in (2, 4, 2))
        x, side = x + 4 * class_id, side + 2
        owner_ids[index, y : y + side, x : x + side] = class_id
        boxes[index, class_id] = torch.tensor([x / 8, y / 6, (x + side) / 8, (y + side) / 6])
    owner_ids = owner_ids.flatten(1)
    return torch.eye(8)[owner_ids + 1], Targets(
        boxes=boxes,
        box_owner_ids=torch.arange(2).repeat(image_count, 1),
        box_weights=torch.ones(image_count, 2),
        patch_owner_ids=owner_ids,
        patch_confidences=(owner_ids >= 0).float(),
        incomplete_classes=torch.ones(image_count, 2, dtype=torch.bool),
        grid_sizes=torch.tensor([[8, 6]] * image_count),
        image_weights=torch.ones(image_count) / image_count,
    )
