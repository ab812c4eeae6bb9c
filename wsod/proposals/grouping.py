"""Hierarchical grouping of segments by color, texture, size and fill similarity."""

import heapq

import numpy as np
from numpy import float32, int32, uint32

from wsod.proposals.segments import kernel

CHANNEL_BINS = 24  # histogram bins per channel, for color and for texture
FIRST_TEXTURE_BIN = 3 * CHANNEL_BINS
BIN_COUNT = 2 * FIRST_TEXTURE_BIN


@kernel
def describe_segments(
    labels: np.ndarray, segment_count: int, color_bins: np.ndarray, texture_bins: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the sizes, boxes, histograms and adjacent pairs [P,2] of the segments in ``labels``.

    The first three have as many rows again, for the regions that merging creates.
    """
    height, width = labels.shape
    counts = np.zeros((segment_count, BIN_COUNT), uint32)
    sizes = np.zeros(2 * segment_count, float32)
    boxes = np.zeros((2 * segment_count, 4), int32)
    boxes[:, :2] = height + width
    is_adjacent = np.zeros((segment_count, segment_count), np.bool_)
    for y in range(height):
        next_row = labels[min(y + 1, height - 1)]
        run_start = 0
        for x in range(width):
            segment = labels[y, x]
            is_adjacent[segment, next_row[x]] = True
            for c in range(3):
                counts[segment, uint32(c * CHANNEL_BINS + color_bins[y, x, c])] += 1
                counts[segment, uint32((3 + c) * CHANNEL_BINS + texture_bins[y, x, c])] += 1
            if x + 1 == width or labels[y, x + 1] != segment:  # the end of a run
                is_adjacent[segment, labels[y, min(x + 1, width - 1)]] = True
                sizes[segment] += x + 1 - run_start
                boxes[segment, 0] = min(boxes[segment, 0], run_start)
                boxes[segment, 1] = min(boxes[segment, 1], y)
                boxes[segment, 2] = max(boxes[segment, 2], x + 1)
                boxes[segment, 3] = y + 1
                run_start = x + 1
    histograms = np.zeros((2 * segment_count, BIN_COUNT), float32)
    pairs: list[int] = []
    for a in range(segment_count):
        for i in range(BIN_COUNT):
            histograms[a, i] = counts[a, i] / (3 * sizes[a])
        for b in range(a):
            if is_adjacent[a, b] or is_adjacent[b, a]:
                pairs.extend((a, b))
    return sizes, boxes, histograms, np.array(pairs, int32).reshape(-1, 2)


@kernel
def _encode_merge(
    boxes: np.ndarray, histograms: np.ndarray, a: int, b: int, first_bin: int, image_area: int
) -> int:
    """Return a heap key for merging regions ``a`` and ``b``: 22 bits of cost, then 20 for each."""
    histogram_a = histograms[a, first_bin:]
    histogram_b = histograms[b, first_bin:]
    distance = float32(0)
    for i in range(len(histogram_a)):
        distance += abs(histogram_a[i] - histogram_b[i])
    # The size and fill similarities sum to a constant minus the merged box's relative area.
    width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
    height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
    return int((distance / 2 + width * height / image_area) * 2**20) << 40 | a << 20 | b


@kernel
def merge_regions(regions: tuple[np.ndarray, ...], first_bin: int, image_area: int) -> np.ndarray:
    """Merge the most similar neighbors until one region remains. Return all boxes, latest first.

    ``regions`` is the result of ``describe_segments``.
    Similarity uses the histogram bins from ``first_bin`` on.
    """
    sizes, boxes, histograms, pairs = regions
    capacity = len(sizes)
    # Each region has a linked list of half-edges. Half-edge e points to the region neighbors[e],
    # and e ^ 1 points back.
    neighbors = pairs.flatten()
    next_edges = np.empty_like(neighbors)
    first_edges = np.full(capacity, -1, int32)
    for edge in range(len(neighbors)):
        region = neighbors[edge ^ 1]
        next_edges[edge] = first_edges[region]
        first_edges[region] = edge
    heap = [_encode_merge(boxes, histograms, a, b, first_bin, image_area) for a, b in pairs]
    heapq.heapify(heap)

    is_active = np.ones(capacity, np.bool_)
    last_linked = np.zeros(capacity, int32)  # the latest merged region that borders each region
    for merged in range(capacity // 2, capacity - 1):
        while True:
            key = heapq.heappop(heap)
            a = key >> 20 & 0xFFFFF
            b = key & 0xFFFFF
            if is_active[a] and is_active[b]:
                break
        is_active[a] = is_active[b] = False
        sizes[merged] = sizes[a] + sizes[b]
        weight = sizes[a] / sizes[merged]
        for i in range(BIN_COUNT):
            histograms[merged, i] = histograms[b, i] + weight * (
                histograms[a, i] - histograms[b, i]
            )
        for i in (0, 1):
            boxes[merged, i] = min(boxes[a, i], boxes[b, i])
        for i in (2, 3):
            boxes[merged, i] = max(boxes[a, i], boxes[b, i])
        for region in (a, b):
            edge = first_edges[region]
            while edge >= 0:
                neighbor = neighbors[edge]
                next_edge = next_edges[edge]
                if is_active[neighbor] and last_linked[neighbor] != merged:
                    last_linked[neighbor] = neighbors[edge ^ 1] = merged
                    next_edges[edge] = first_edges[merged]
                    first_edges[merged] = edge
                    heapq.heappush(
                        heap,
                        _encode_merge(boxes, histograms, neighbor, merged, first_bin, image_area),
                    )
                edge = next_edge
    return boxes[-2::-1].copy()
