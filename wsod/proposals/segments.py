"""Graph-based over-segmentation (Felzenszwalb and Huttenlocher, 2004).

Pixels are indexed in row-major order. Edge ``2p`` joins pixel ``p`` to its right neighbor, and
edge ``2p + 1`` to its lower neighbor.
"""

import numpy as np
from numba import njit
from numpy import float32, uint32

WEIGHT_SCALE = 4  # edge weights are integers, in quarters of a gray level, for a counting sort
WEIGHT_LIMIT = 444 * WEIGHT_SCALE  # above any distance between 8-bit colors; marks absent edges

kernel = njit(cache=True, nogil=True, fastmath=True)


@kernel
def sort_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a float image's [H,W,3] edges by ascending weight, and each weight's first offset."""
    width = image.shape[1]
    pixels = image.reshape(-1, 3)
    weights = np.full((len(pixels), 2), WEIGHT_LIMIT, np.uint16)
    for direction, step in enumerate((1, width)):
        for p in range(len(pixels) - step):
            a = pixels[p, 0] - pixels[p + step, 0]
            b = pixels[p, 1] - pixels[p + step, 1]
            c = pixels[p, 2] - pixels[p + step, 2]
            weights[p, direction] = np.sqrt(a * a + b * b + c * c) * float32(WEIGHT_SCALE)
    weights[width - 1 :: width, 0] = WEIGHT_LIMIT  # a row's last pixel has no right neighbor

    counts = np.zeros(WEIGHT_LIMIT + 2, uint32)
    for weight in weights.ravel():
        counts[weight + 1] += 1
    offsets = counts.cumsum().astype(uint32)
    cursors = offsets.copy()
    edges = np.empty(weights.size, uint32)
    for edge, weight in enumerate(weights.ravel()):
        edges[cursors[weight]] = edge
        cursors[weight] += 1
    return edges, offsets


@njit(cache=True, nogil=True, inline="always")
def _find_root(parents: np.ndarray, node: uint32) -> uint32:
    """Return the root of ``node`` in a union-find forest, with path splitting."""
    parent = parents[node]
    while parent != node:
        grandparent = parents[node] = parents[parent]
        node = parent
        parent = grandparent
    return node


@njit(cache=True, nogil=True, inline="always")
def _join_roots(parents: np.ndarray, sizes: np.ndarray, a: uint32, b: uint32) -> uint32:
    """Join two trees under the root of lower index, and return that root."""
    root = parents[max(a, b)] = min(a, b)
    sizes[root] = sizes[a] + sizes[b]
    return root


@kernel
def segment_graph(
    edges: np.ndarray, offsets: np.ndarray, width: int, scale: float, min_size: int
) -> tuple[np.ndarray, int]:
    """Return each pixel's segment label [H,W] and the segment count, from ``sort_edges``' result.

    A larger ``scale`` gives larger segments. One of under ``min_size`` pixels joins a neighbor.
    """
    pixel_count = len(edges) // 2
    parents = np.arange(pixel_count).astype(uint32)
    sizes = np.ones(pixel_count, float32)
    base_threshold = float32(scale * WEIGHT_SCALE)
    thresholds = np.full(pixel_count, base_threshold)
    deferred = np.empty((len(edges), 2), uint32)  # rejected edges of segments below min_size
    deferred_count = 0
    for weight in range(WEIGHT_LIMIT):
        for edge in edges[offsets[weight] : offsets[weight + 1]]:
            p = uint32(edge >> 1)
            a = _find_root(parents, p)
            b = _find_root(parents, uint32(p + 1 + (edge & 1) * (width - 1)))
            if a == b:
                continue
            if weight <= min(thresholds[a], thresholds[b]):
                root = _join_roots(parents, sizes, a, b)
                thresholds[root] = float32(weight) + base_threshold / sizes[root]
            elif min(sizes[a], sizes[b]) < min_size:
                deferred[deferred_count] = a, b
                deferred_count += 1
    for i in range(deferred_count):
        a = _find_root(parents, deferred[i, 0])
        b = _find_root(parents, deferred[i, 1])
        if a != b and min(sizes[a], sizes[b]) < min_size:
            _join_roots(parents, sizes, a, b)

    labels = np.empty_like(parents)
    segment_count = 0
    for pixel in range(pixel_count):  # a parent precedes its children, so it has a label
        if parents[pixel] == pixel:
            labels[pixel] = segment_count
            segment_count += 1
        else:
            labels[pixel] = labels[parents[pixel]]
    return labels.reshape(-1, width), segment_count
