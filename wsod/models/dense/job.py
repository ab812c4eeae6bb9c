"""The job that trains the dense detector on box labels."""

import math
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wsod.backbones.grids import compute_grid_size
from wsod.config.components import list_components
from wsod.config.settings import Precision, Settings, TrainSettings
from wsod.data.store import Store
from wsod.models.dense.collage_stage import EncodeCollages
from wsod.models.dense.collages import (
    ASPECT_RATIO,
    Collage,
    CollageComposer,
    get_target_boxes,
    load_patch_targets,
    map_to_frame,
)
from wsod.models.dense.copy_paste import TargetBoxes
from wsod.models.dense.head import WIDTH, DenseHead
from wsod.models.dense.network import DenseNetwork, Targets
from wsod.models.job import DetectorJob
from wsod.stages.base import read_box_tables
from wsod.stages.context import StageContext
from wsod.stages.tokens import TokenSet
from wsod.structures.labels import BoxLabels
from wsod.training.sampler import BatchSampler, split_batch

SHORT_JOB_PATCHES = 5_000_000  # over all steps: about a minute of two cores
LOADING_COST = 128  # patches that take as long to train on as an image's labels take to load
FULL_FRAME = np.array([[0, 0, 1, 1]], np.float32)
PADDING_BOX = TargetBoxes(FULL_FRAME, owner_ids=np.zeros(1, int), loss_weights=np.zeros(1))


@dataclass(frozen=True)
class DenseJob(DetectorJob):
    """A frozen backbone's batches mix cached images and collages; else each collage is new."""

    name = "dense"
    labels: BoxLabels
    composer: CollageComposer  # it has the labels that the cached collages were composed from
    tokens: TokenSet | None
    collages: Store | None
    plain_count: int  # the number of slots in a batch that hold unmodified images
    fine_tuned_blocks: int
    precision: Precision

    @property
    def relative_cost(self) -> int:
        return self.optimizer_config.step_count * WIDTH

    @property
    def is_short(self) -> bool:
        image_count = self.optimizer_config.step_count * self.train.batch
        patch_count = image_count * (self.composer.patch_count + LOADING_COST)
        return not self.fine_tuned_blocks and patch_count <= SHORT_JOB_PATCHES

    def build_network(self, device: torch.device) -> DenseNetwork:
        torch.manual_seed(self.composer.seed)
        channels = len(self.backbone.token_arrays) * self.backbone.width
        head, backbone = DenseHead(channels, len(self.images.classes)), None
        if self.fine_tuned_blocks:
            backbone = self.backbone.load_network()
            backbone.unfreeze_layers(self.fine_tuned_blocks)
        return DenseNetwork(backbone, head, self.precision).to(device)

    @cached_property
    def pasted_boxes(self) -> list[TargetBoxes]:
        return read_box_tables(self.collages, TargetBoxes) if self.collages else []

    @cached_property
    def samplers(self) -> list[BatchSampler]:
        """Of the images, and of the cached collages."""
        seed, collage_slots = self.composer.seed, self.train.batch - self.plain_count
        return [
            BatchSampler(len(self.images), self.plain_count, seed),
            BatchSampler(len(self.pasted_boxes), collage_slots, seed + 1),
        ]

    def load_batch(self, step: int, rank: int = 0, world_size: int = 1) -> tuple[Tensor, Targets]:
        slots, image_weights = split_batch(self.train.batch, rank, world_size)
        inputs, samples = zip(*(self._load_sample(step, slot) for slot in slots), strict=True)
        columns = {
            name: pad_sequence([torch.tensor(sample[name]) for sample in samples], batch_first=True)
            for name in samples[0]
        }
        targets = Targets(**columns, image_weights=torch.from_numpy(image_weights))
        return torch.from_numpy(np.stack(inputs)), targets

    def _load_sample(self, step: int, slot: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Return tokens or pixels, and the fields of ``Targets``."""
        patch_count, size, tables = self.composer.patch_count, ASPECT_RATIO, []
        if not self.tokens:
            inputs, pasted, collage = self.composer.compose_collage(step * self.train.batch + slot)
            tables.append(pasted)
        else:
            row = [row for sampler in self.samplers for row in sampler.get_indices(step)][slot]
            source: TokenSet | Store = self.tokens
            if self.collages and slot >= self.plain_count:
                source = self.collages
                collage = Collage._make(source.read_row(name, row) for name in Collage._fields)
                tables.append(self.pasted_boxes[row])
            else:  # an image is a collage of one tile
                size = self.images.get_size(row)
                owner_ids, confidences = load_patch_targets(
                    self.labels, self.images, row, patch_count
                )
                collage = Collage(FULL_FRAME, np.array([row]), owner_ids, confidences)
            layers = [source.read_row(name, row) for name in self.backbone.token_arrays]
            inputs = np.concatenate(layers, -1)

        image_indices = collage.tile_images[collage.tile_images >= 0]
        for index, frame in zip(image_indices, collage.tile_frames, strict=False):
            tables.append(map_to_frame(get_target_boxes(self.labels, index), frame))
        targets = TargetBoxes.concatenate([*tables, PADDING_BOX])
        order = np.argsort(-targets.loss_weights, stable=True)
        targets = targets[order[: max(len(order) - 1, 1)]]  # the padding stays only if it is alone
        is_partial = ~self.labels.is_exhaustive[image_indices]
        return inputs, {
            "boxes": targets.boxes,
            "box_owner_ids": targets.owner_ids,
            "box_weights": targets.loss_weights.astype(np.float32),
            "patch_owner_ids": collage.patch_owner_ids,
            "patch_confidences": collage.patch_confidences,
            "incomplete_classes": self.images.tags[image_indices[is_partial]].any(0),
            "grid_sizes": compute_grid_size(size, patch_count),
        }


def get_train_settings(settings: Settings) -> TrainSettings:
    """Return ``train.*`` as it applies here. If WSTDN is trained too, it applies to that alone."""
    train = TrainSettings() if "wstdn" in list_components(settings) else settings.train
    return replace(
        train, lr=settings.retrain.lr, batch=settings.retrain.batch, checkpoint_seconds=0
    )


def count_default_collages(image_count: int) -> int:
    return min(256 + round(0.6 * image_count), 20_000)


def create_dense_job(context: StageContext, first_labels: BoxLabels, labels: BoxLabels) -> DenseJob:
    """Collages are composed from ``first_labels``, so self-training encodes them only once."""
    images, settings, dense = context.images, context.settings, context.settings.retrain
    backbone, train = context.fetch_backbone(dense.trunk), get_train_settings(settings)
    composer = CollageComposer(
        images=images,
        labels=labels if dense.layers else first_labels,
        patch_count=settings.trunk.cells,
        stride=backbone.stride,
        max_pastes=dense.pastes,
        allow_flip=train.flip,
        seed=settings.seed,
    )
    collage_count = dense.collages or count_default_collages(len(images))
    tokens, collages, plain_count = None, None, 0
    if not dense.layers:
        tokens, plain_count = context.encode_images(backbone), train.batch
        if dense.collages != 0:
            stage = EncodeCollages(composer, tokens.config, collage_count)
            collages = context.run_block_stage(stage, "collage")
            plain_count = max(train.batch // 4, 1)
    default_steps = math.ceil((0.45 if dense.layers else 0.3) * collage_count)
    step_count = train.get_step_count(len(images), plain_count or train.batch, default_steps)
    return DenseJob(
        images=images,
        backbone=backbone,
        labels=labels,
        composer=composer,
        tokens=tokens,
        collages=collages,
        plain_count=plain_count,
        fine_tuned_blocks=dense.layers,
        train=replace(train, epochs=None, steps=step_count if dense.steps is None else dense.steps),
        precision=settings.precision,
    )
