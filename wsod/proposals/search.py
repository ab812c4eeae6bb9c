"""Selective Search (Uijlings et al., 2013), made deterministic."""

import cv2
import numpy as np

from wsod.data.images import DecodedImage
from wsod.proposals.grouping import (
    CHANNEL_BINS,
    FIRST_TEXTURE_BIN,
    describe_segments,
    merge_regions,
)
from wsod.proposals.segments import segment_graph, sort_edges

MAX_AREA = 80_000  # pixels; a larger image is downsampled to this area
COLOR_SPACES = cv2.COLOR_RGB2HSV_FULL, cv2.COLOR_RGB2Lab
SEGMENTATIONS = (80.0, 25), (160.0, 60)  # the scale and min_size of segment_graph
BLUR_SIGMA = 0.6
MIN_SIDE = 0.035  # a fraction of the square root of the image's area
DUPLICATE_GRID = 3  # pixels; boxes that are equal on this grid are duplicates


def _build_texture_table() -> np.ndarray:
    """Return a table from (dx + 128, dy + 128) to a bin: 8 directions by 3 magnitudes."""
    dx, dy = np.mgrid[-128:128, -128:128]
    directions = np.round(np.arctan2(dy, dx) * 4 / np.pi) % 8
    return (3 * directions + np.digitize(np.hypot(dx, dy), (4, 16))).astype(np.uint8)


TEXTURE_TABLE = _build_texture_table()
COLOR_TABLE = (np.arange(256) * CHANNEL_BINS >> 8).astype(np.uint8)


def _compute_texture_bins(image: np.ndarray) -> np.ndarray:
    dx, dy = (cv2.Sobel(image, -1, x, 1 - x, scale=0.5, delta=128) for x in (1, 0))
    return TEXTURE_TABLE.take(256 * dx.astype(np.uint16) + dy.astype(np.uint8))


def generate_proposals(image: DecodedImage, limit: int = 2000) -> np.ndarray:
    """Return up to ``limit`` ranked boxes [N,4], in pixels. The first is the whole image."""
    full_size = np.array(image.size)
    size = (full_size * min(1, (MAX_AREA / full_size.prod()) ** 0.5)).clip(1).round().astype(int)
    area = size.prod()
    rgb = cv2.resize(image.rgb, size.tolist(), interpolation=cv2.INTER_AREA)

    hierarchies = []
    for color_space in COLOR_SPACES:
        converted = cv2.cvtColor(rgb, color_space)
        blurred = cv2.GaussianBlur(converted.astype(np.float32), (5, 5), BLUR_SIGMA)
        color_bins = cv2.LUT(converted, COLOR_TABLE)
        texture_bins = _compute_texture_bins(cv2.convertScaleAbs(blurred))
        edges, offsets = sort_edges(blurred)
        for scale, min_size in SEGMENTATIONS:
            labels, segment_count = segment_graph(edges, offsets, size[0], scale, min_size)
            regions = describe_segments(labels, segment_count, color_bins, texture_bins)
            hierarchies += [merge_regions(regions, first, area) for first in (0, FIRST_TEXTURE_BIN)]

    # The paper's rank: depth in the hierarchy times a random number, which is seeded here.
    depths = np.concatenate([np.arange(len(boxes)) for boxes in hierarchies])
    ranks = depths * np.random.default_rng(0).random(len(depths))
    boxes = np.concatenate(hierarchies)[ranks.argsort(stable=True)]
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) >= min(MIN_SIDE * area**0.5, *size)]
    keys = (boxes // DUPLICATE_GRID).astype(np.uint16).view(np.uint64)
    _, unique_indices = np.unique(keys, return_index=True)
    boxes = boxes[np.sort(unique_indices)[:limit]]
    return (boxes * np.tile(full_size, 2) / np.tile(size, 2)).astype(np.float32)
