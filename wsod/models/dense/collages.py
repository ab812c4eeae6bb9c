"""Collages: training images composed from images and their pseudo-labels.

Pseudo-labels are mostly right for large, isolated objects, and mostly wrong for small or crowded
ones. Shrinking images into tiles makes small objects from large ones, and pasting an instance
beside another of its class makes a crowd, both with boxes that are still right. Some instances
are pasted beside themselves, since the instances in a real crowd resemble each other.
"""

from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator, default_rng

from wsod.backbones.grids import compute_grid_size, reshape_to_grid
from wsod.models.dense.copy_paste import (
    LabeledImage,
    TargetBoxes,
    crop_instance,
    paste_instance,
    resize_array,
)
from wsod.stages.image_set import ImageSet
from wsod.storage.stage import Stage
from wsod.structures.box_tables import BoxTable
from wsod.structures.labels import BoxLabels

MAX_SAMPLED_IMAGES = 20_000  # that are searched for instances to paste
MAX_CROPS = 1500  # instances to paste, over all classes
SELF_PASTE_PROBABILITY = 0.4  # that a confident instance gets copies of itself, and not of others
MAX_TILES = 4
ASPECT_RATIO = 4, 3


class Collage(NamedTuple):
    """Without its pixels. It holds only the pasted boxes, so the tiles can be labeled again."""

    tile_frames: np.ndarray  # [MAX_TILES,4]: boxes; x1 above x2 marks a flipped tile
    tile_images: np.ndarray  # [MAX_TILES]: image indices, or -1
    patch_owner_ids: np.ndarray  # [T], without padding
    patch_confidences: np.ndarray  # [T]


def map_to_frame(targets: TargetBoxes, frame: np.ndarray) -> TargetBoxes:
    """Convert from a tile's coordinates to its collage's."""
    corners = frame[:2] + targets.boxes.reshape(-1, 2, 2) * (frame[2:] - frame[:2])
    return replace(targets, boxes=np.c_[corners.min(1), corners.max(1)].astype(np.float32))


def get_target_boxes(labels: BoxLabels, image_index: int) -> TargetBoxes:
    indices = labels.get_box_indices(image_index)
    return TargetBoxes(labels.boxes, labels.class_ids, labels.loss_weights)[indices]


def load_patch_targets(
    labels: BoxLabels, images: ImageSet, index: int, patch_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return an image's patch owner ids and confidences, both [T].

    Without patch targets, an object is taken to fill its box, and smaller ones to be in front.
    """
    if stored := labels.patch_targets:
        return stored.read_row("class_ids", index), stored.read_row("confidences", index)
    owner_ids, targets = np.full(patch_count, -1, np.int32), get_target_boxes(labels, index)
    grid = reshape_to_grid(owner_ids, images.get_size(index))
    targets = targets[np.argsort(-targets.areas)]
    for box, owner_id in zip(targets.boxes, targets.owner_ids, strict=True):
        x1, y1, x2, y2 = (box * (grid.shape[1::-1] * 2)).round().astype(int)
        grid[y1:y2, x1:x2] = owner_id
    return owner_ids, (owner_ids >= 0).astype(np.float16)


@dataclass(frozen=True)
class CollageComposer(Stage):
    """Each collage depends on these fields and its index alone."""

    images: ImageSet
    labels: BoxLabels
    patch_count: int
    stride: int
    max_pastes: int
    allow_flip: bool
    seed: int

    @cached_property
    def grid_size(self) -> np.ndarray:
        return np.array(compute_grid_size(ASPECT_RATIO, self.patch_count))

    def compose_collage(self, index: int) -> tuple[np.ndarray, TargetBoxes, Collage]:
        """Return the pixels, the pasted boxes, and the tile layout with its patch targets."""
        rng, class_count = default_rng([self.seed, 4, index]), len(self.images.classes)
        columns, rows = self.grid_size
        frames, image_indices = np.zeros((MAX_TILES, 4)), np.full(MAX_TILES, -1)
        tiles_per_side = rng.choice([1, 2, 2])
        pasted: list[TargetBoxes] = []
        same_class_images = self._class_pools[rng.integers(class_count)][0]
        is_single_class = rng.random() < 0.5 and len(same_class_images)

        def sample_cuts(length: int) -> list[int]:
            cuts = np.arange(1, tiles_per_side) + rng.uniform(-0.3, 0.3, tiles_per_side - 1)
            cuts = cuts * length / tiles_per_side
            return [0, *cuts.round().astype(int).clip(1, length - 1), length]

        strips = []
        for top, bottom in pairwise(sample_cuts(rows)):
            strip = []
            for left, right in pairwise(sample_cuts(columns)):
                size = np.array([right - left, bottom - top])
                # Of two images, take the one whose aspect ratio is nearer the tile's.
                choices = rng.choice(same_class_images if is_single_class else len(self.images), 2)
                scales = np.array([self.images.get_size(choice) for choice in choices]) / size
                image_index = choices[np.abs(np.log(scales[:, 0] / scales[:, 1])).argmin()]
                tile = self._compose_tile(image_index, size, rng)
                direction = rng.choice([-1, 1]) if self.allow_flip else 1
                layers = tile.rgb, tile.patch_owner_ids, tile.patch_confidences
                strip.append([layer if direction > 0 else cv2.flip(layer, 1) for layer in layers])
                frame = (np.c_[(left, right)[::direction], (top, bottom)] / self.grid_size).ravel()
                frames[len(pasted)], image_indices[len(pasted)] = frame, image_index
                is_pasted = tile.targets.owner_ids >= class_count
                pasted.append(map_to_frame(tile.targets[is_pasted], frame))
            strips.append(map(np.hstack, zip(*strip, strict=True)))
        rgb, owner_ids, confidences = map(np.vstack, zip(*strips, strict=True))
        collage = Collage(frames, image_indices, owner_ids.ravel(), confidences.ravel())
        return rgb, TargetBoxes.concatenate(pasted), collage

    @cached_property
    def _class_pools(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Per class: indices of images that contain it, and of its boxes that can be pasted."""
        labels, class_count, pools = self.labels, len(self.images.classes), []
        rng = default_rng([self.seed, 5])
        sample = rng.permutation(len(self.images))[:MAX_SAMPLED_IMAGES]
        is_sampled = np.isin(labels.image_indices, sample)
        areas = BoxTable(labels.boxes).areas
        is_suitable = (labels.loss_weights > 0.7) & (areas > 0.04) & (areas < 0.8)
        for class_id in range(class_count):
            box_indices = np.flatnonzero(is_sampled & (labels.class_ids == class_id))
            images, first_boxes, counts = np.unique(
                labels.image_indices[box_indices], return_index=True, return_counts=True
            )
            isolated = box_indices[first_boxes[counts == 1]]
            pasteable = rng.permutation(isolated[is_suitable[isolated]])
            pools.append((images, pasteable[: max(MAX_CROPS // class_count, 4)]))
        return pools

    def _load_labeled_image(self, index: int) -> LabeledImage:
        rgb, size = self.images.load_image(index, int(self.grid_size[1]) * self.stride)
        owner_ids, confidences = (
            reshape_to_grid(array, size)[..., 0]
            for array in load_patch_targets(self.labels, self.images, index, self.patch_count)
        )
        targets = get_target_boxes(self.labels, index)
        return LabeledImage(rgb, targets, owner_ids, confidences.astype(np.float32))

    @cached_property
    def _load_crop(self) -> Callable[[int], np.ndarray]:
        @lru_cache(MAX_CROPS)
        def load_crop(box_index: int) -> np.ndarray:
            labels = self.labels
            image = self._load_labeled_image(labels.image_indices[box_index])
            return crop_instance(image, labels.boxes[box_index], labels.class_ids[box_index])

        return load_crop

    def _compose_tile(self, image_index: int, size: np.ndarray, rng: Generator) -> LabeledImage:
        image, class_count = self._load_labeled_image(image_index), len(self.images.classes)
        targets = image.targets
        tile = LabeledImage(
            rgb=resize_array(image.rgb, size * self.stride),
            targets=targets,
            patch_owner_ids=cv2.resize(
                image.patch_owner_ids, size.tolist(), interpolation=cv2.INTER_NEAREST_EXACT
            ),
            patch_confidences=resize_array(image.patch_confidences, size),
        )
        if not len(targets) or not self.max_pastes:
            return tile
        choice = rng.choice(len(targets), p=targets.loss_weights / targets.loss_weights.sum())
        anchor, class_id = targets.boxes[choice], targets.owner_ids[choice]
        loss_weight, (_, pasteable) = targets.loss_weights[choice], self._class_pools[class_id]
        if pastes_itself := loss_weight > 0.5 and rng.random() < SELF_PASTE_PROBABILITY:
            crop = crop_instance(image, anchor, class_id)
        elif not len(pasteable):
            return tile
        for paste_index in range(rng.integers(1, self.max_pastes + 1)):
            if not pastes_itself:
                box_index = rng.choice(pasteable)
                crop, loss_weight = self._load_crop(box_index), self.labels.loss_weights[box_index]
            tile = paste_instance(
                tile,
                crop,
                anchor,
                owner_id=class_id + (paste_index + 1) * class_count,
                loss_weight=loss_weight,
                allow_flip=self.allow_flip,
                rng=rng,
            )
            if tile.targets.owner_ids[-1] % class_count == class_id and rng.random() < 0.5:
                anchor = tile.targets.boxes[-1]
        return tile
