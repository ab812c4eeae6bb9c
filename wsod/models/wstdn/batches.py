"""Training batches for the WSTDN head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor
from torch.utils.data import default_collate

from wsod.backbones.grids import reshape_to_grid
from wsod.config.settings import Settings
from wsod.contracam.backgrounds import mix_background, tile_background
from wsod.contracam.objects import read_object_boxes, sample_background_row
from wsod.contracam.regions import compute_box_objectness
from wsod.data.store import Store
from wsod.models.wstdn.seeds import Seeds, Targets
from wsod.models.wstdn.views import (
    View,
    build_pixel_view,
    build_token_view,
    compute_canvas_size,
    compute_input_size,
)
from wsod.stages.base import read_box_tables
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import TokenSet
from wsod.storage.stage import Stage
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.boxes import flip_boxes
from wsod.training.sampler import BatchSampler, split_batch


def sample_proposals(boxes: np.ndarray, count: int, rng: Generator) -> np.ndarray:
    """Return up to ``count`` of ``boxes``, the first three times as probable as the last."""
    if len(boxes) <= count:
        return boxes
    return boxes[(rng.random(len(boxes)) * np.linspace(1, 3, len(boxes))).argsort()[:count]]


def pad_boxes(boxes: np.ndarray, count: int) -> Tensor:
    return torch.tensor(np.r_[boxes, np.tile([0, 0, 1, 1], (count - len(boxes), 1))]).float()


@dataclass(frozen=True)
class WstdnBatches(Stage):
    """Every random choice is seeded by the step and by the image's slot in the global batch."""

    images: ImageSet
    settings: Settings
    stride: int
    tokens: TokenSet | None  # without them, batches have pixels
    regions: Store | None  # the CAMs'
    objects: Store | None  # ContraCAM's

    @cached_property
    def sampler(self) -> BatchSampler:
        widths, heights = self.images.shards.sizes[self.images.shard_rows].T
        is_portrait = None if self.tokens else heights > widths
        return BatchSampler(len(widths), self.settings.train.batch, self.settings.seed, is_portrait)

    @cached_property
    def max_tag_count(self) -> int:
        return max(self.images.tags.sum(1).max(), 1)

    @cached_property
    def cam_seeds(self) -> Seeds:
        """Of all images, padded to one length so that a compiled graph has one shape."""
        tables = read_box_tables(self.regions, ScoredBoxes) if self.regions else []
        shape = len(self.images), max([1, *map(len, tables)])
        boxes = torch.tensor([0.0, 0, 1, 1]).repeat(*shape, 1)
        seeds = Seeds(boxes, torch.zeros(shape, dtype=torch.long), torch.zeros(shape))
        for index, table in enumerate(tables):
            for column, values in zip(seeds, vars(table).values(), strict=True):
                column[index, : len(table)] = torch.from_numpy(values)
        return seeds

    def load_batch(self, step: int, rank: int, world_size: int) -> tuple[View, Targets]:
        seed, backbone, train = self.settings.seed, self.settings.trunk, self.settings.train
        slots, loss_weights = split_batch(train.batch, rank, world_size)
        indices = self.sampler.get_indices(step)
        flips, samples, inputs = [], [], []
        for slot, loss_weight in zip(slots, torch.from_numpy(loss_weights), strict=True):
            rng = default_rng([seed, 1, step, slot])
            flips.append(is_flipped := train.flip and rng.random() < 0.5)
            samples.append(self._sample_targets(indices[slot], is_flipped, loss_weight, rng))
            inputs.append(self._load_input(indices[slot], rng))
        targets = default_collate(samples)
        sizes = np.array([self.images.get_size(index) for index in indices])
        if self.tokens:
            return build_token_view(np.stack(inputs), sizes[slots], flips), targets

        scale = (
            int(default_rng([seed, 2, step]).choice(backbone.scales)) if backbone.scales else None
        )
        input_sizes = [
            compute_input_size(size, scale, backbone.cells, self.stride) for size in sizes
        ]
        view = build_pixel_view(
            images=inputs,
            input_sizes=[input_sizes[slot] for slot in slots],
            flips=flips,
            # The global batch decides the canvas, since padding affects the features.
            canvas_size=compute_canvas_size(input_sizes, self.stride),
            stride=self.stride,
        )
        return view, targets

    def _sample_targets(
        self, index: int, is_flipped: bool, loss_weight: Tensor, rng: Generator
    ) -> Targets:
        """Return one image's targets, without the batch dimension."""
        count, usage = self.settings.train.proposals, self.settings.objects
        boxes = sample_proposals(self.images.read_proposals(index), count, rng)
        if self.objects and usage.proposals:
            boxes = np.r_[read_object_boxes(self.objects, index)[0], boxes][:count]
        proposals, priors = pad_boxes(boxes, count), torch.ones(count)
        if self.objects and usage.prior and not self.regions:  # else the regions have the prior
            objectness = compute_box_objectness(
                self.objects.read_row("maps", index), proposals.numpy()
            )
            priors += usage.prior * (torch.from_numpy(objectness) - 1)
        seeds = Seeds._make(column[index] for column in self.cam_seeds)
        if is_flipped:
            proposals, seeds = flip_boxes(proposals), seeds._replace(boxes=flip_boxes(seeds.boxes))
        tags = torch.from_numpy(self.images.tags[index]).float()
        return Targets(
            proposals=proposals,
            proposal_mask=torch.arange(count) < len(boxes),
            tags=tags,
            tag_ids=tags.argsort(descending=True, stable=True)[: self.max_tag_count],
            cam_seeds=seeds,
            loss_weights=loss_weight,
            proposal_priors=priors,
        )

    def _load_input(self, index: int, rng: Generator) -> np.ndarray:
        """Return an image's tokens or pixels, perhaps on another image's background."""
        tokens, objects = self.tokens, self.objects
        values = tokens.read_row("tokens", index) if tokens else self.images.load_image(index).rgb
        if not objects or rng.random() >= self.settings.objects.mixup:
            return values
        if (other := sample_background_row(objects, rng)) is None:
            return values
        mask = objects.read_row("masks", index)
        if not tokens:
            return mix_background(values, mask, objects.read_row("backgrounds", other))
        other_grid = reshape_to_grid(tokens.read_row("tokens", other), self.images.get_size(other))
        background = tile_background(other_grid, objects.read_row("masks", other))
        if background is not None:
            values = values.copy()
            grid = reshape_to_grid(values, self.images.get_size(index))
            grid[:] = mix_background(grid, mask, background)
        return values
