"""The job that trains an encoder with MoCo v2 or BYOL, on two views of each image."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from wsod.backbones.backbone import create_network
from wsod.config.settings import Precision, PretrainSettings, Settings
from wsod.contracam.augment import (
    FULL_IMAGE_BOX,
    crop_and_resize,
    distort_colors,
    sample_crop_box,
    sample_object_box,
)
from wsod.contracam.backgrounds import mix_background
from wsod.contracam.objects import read_object_boxes, sample_background_row
from wsod.contracam.siamese import create_siamese_network
from wsod.data.store import Store
from wsod.errors import WsodError
from wsod.stages.image_set import ImageSet
from wsod.training.job import TrainingJob
from wsod.training.loop import get_rank_and_world_size
from wsod.training.sampler import BatchSampler, split_batch
from wsod.training.trainer import OptimizerConfig

FINAL_LEARNING_RATE = 0.001


@dataclass(frozen=True)
class PretrainingJob(TrainingJob):
    """With ``objects``, crops are object-aware and backgrounds are mixed."""

    name = "pretraining"
    images: ImageSet
    objects: Store | None
    settings: PretrainSettings
    precision: Precision
    seed: int

    @classmethod
    def from_settings(cls, images: ImageSet, objects: Store | None, settings: Settings) -> Self:
        """Leave out the settings that need ``objects``, so that a cycle reuses a plain run."""
        unread = {"debias"} if objects else {"debias", "mixup", "object_crop"}
        pretrain = PretrainSettings(**settings.pretrain.model_dump(exclude=unread))
        return cls(images, objects, pretrain, settings.precision, settings.seed)

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch, len(self.images))

    @property
    def max_workers(self) -> int:
        return max(self.batch_size // 16, 1)  # batch normalization needs several images

    @property
    def optimizer_config(self) -> OptimizerConfig:
        return OptimizerConfig(
            step_count=math.ceil(self.settings.epochs * len(self.images) / self.batch_size),
            schedule=self.compute_learning_rate,
            algorithm="sgd",
            weight_decay=1e-4,
            bias_weight_decay=1e-4,
            lr_setting="pretrain.lr",
        )

    def compute_learning_rate(self, step: int) -> float:
        peak = self.settings.lr * self.batch_size / 256
        final, epoch = min(FINAL_LEARNING_RATE, peak), step * self.batch_size // len(self.images)
        return final + (peak - final) * (1 + math.cos(math.pi * epoch / self.settings.epochs)) / 2

    def build_network(self, device: torch.device) -> nn.Module:
        _, world_size = get_rank_and_world_size()
        if self.batch_size <= world_size:
            raise WsodError(
                f"pretraining needs 2 images per worker, but a batch has {self.batch_size}"
            )
        torch.manual_seed(self.seed)
        body = create_network(self.settings.trunk, seed=self.seed, dense=False)
        network: nn.Module = create_siamese_network(
            body, self.settings, len(self.images), self.precision
        )
        if device.type == "cuda" and world_size > 1:  # SyncBatchNorm does not support CPUs
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @cached_property
    def sampler(self) -> BatchSampler:
        return BatchSampler(len(self.images), self.batch_size, self.seed)

    def load_batch(self, step: int, rank: int = 0, world_size: int = 1) -> tuple[Tensor, ...]:
        indices = self.sampler.get_indices(step)
        slots, loss_weights = split_batch(self.batch_size, rank, world_size)
        pairs = [
            self.augment_image(indices[slot], np.random.default_rng([self.seed, 1, step, slot]))
            for slot in slots
        ]
        return tuple(map(torch.from_numpy, [*np.stack(pairs, axis=1), loss_weights]))

    def augment_image(self, index: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return two views. Only the first may get another image's background."""
        settings, objects, side = self.settings, self.objects, self.settings.side
        rgb, bounds = self.images.load_image(index).rgb, FULL_IMAGE_BOX
        if objects and settings.object_crop:
            bounds = sample_object_box(read_object_boxes(objects, index)[0], rng)
        views: list[np.ndarray] = []
        for _ in range(2):
            box = sample_crop_box(bounds, rgb.shape[1] / len(rgb), settings.least_area, rng)
            flip = rng.random() < 0.5
            view = distort_colors(crop_and_resize(rgb, box, side, flip), rng)
            if (
                objects
                and not views
                and rng.random() < settings.mixup
                and (row := sample_background_row(objects, rng)) is not None
            ):
                mask = objects.read_row("masks", index).astype(np.float32)
                mask = crop_and_resize(mask, box, side, flip).clip(0, 1)
                background = objects.read_row("backgrounds", row)
                background = crop_and_resize(background, FULL_IMAGE_BOX, side, flip=False)
                view = mix_background(view, mask, distort_colors(background, rng))
            views.append(view)
        return views
