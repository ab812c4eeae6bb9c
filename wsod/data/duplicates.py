"""Perceptual fingerprints, and the search for near-duplicate images by their cosine similarity."""

import hashlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

GRID_SIDE = 8
FINGERPRINT_LENGTH = 2 * GRID_SIDE * (GRID_SIDE - 1)
# Re-encoded or resized copies exceed 0.95. Distinct images rarely reach this value.
DUPLICATE_SIMILARITY = 0.9
HASH_TABLE_COUNT = 48
HASH_BITS = 32
NEIGHBOR_OFFSETS = (-2, -1, 0, 1)


def compute_fingerprint(rgb: np.ndarray) -> bytes:
    """Return the int8 luminance gradients of an 8x8 thumbnail.

    Models store fingerprints, so a change here needs a new ``TrainingProvenance.format``.
    """
    thumbnail = np.asarray(Image.fromarray(rgb).convert("F").resize((GRID_SIDE, GRID_SIDE)))
    gradients = np.append(np.diff(thumbnail, axis=0), np.diff(thumbnail, axis=1))
    magnitudes = np.abs(gradients)
    if magnitudes.max() < 1:  # a uniform image has no direction: match only identical pixels
        return hashlib.shake_128(rgb.tobytes()).digest(FINGERPRINT_LENGTH)
    # The square root keeps one strong edge, such as a horizon, from dominating the similarity.
    scaled = np.sign(gradients) * np.sqrt(magnitudes / magnitudes.max())
    return (127 * scaled).astype(np.int8).tobytes()


def _to_unit_vectors(fingerprints: Sequence[bytes]) -> np.ndarray:
    vectors = np.frombuffer(b"".join(fingerprints), np.int8).reshape(-1, FINGERPRINT_LENGTH)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def find_similar_pairs(
    queries: Sequence[bytes],
    references: Sequence[bytes],
    min_similarity: float = DUPLICATE_SIMILARITY,
) -> np.ndarray:
    """Return [2,P]: the query index and reference index of each similar pair. Pairs may repeat.

    This is locality-sensitive hashing (Charikar, 2002), in O(n log n): each table sorts the
    references by a random-hyperplane hash, and compares a query with its neighbors in that order.
    A query that has many similar references is paired with only some of them.
    """
    query_vectors, reference_vectors = _to_unit_vectors(queries), _to_unit_vectors(references)
    # RandomState's stream is fixed across NumPy versions, and the hold-out depends on it.
    planes = np.random.RandomState(0).randn(HASH_TABLE_COUNT, FINGERPRINT_LENGTH, HASH_BITS)
    bit_values, pairs = 1 << np.arange(HASH_BITS), []
    for normals in planes.astype(np.float32):
        hashes = (reference_vectors @ normals > 0) @ bit_values
        order = hashes.argsort(kind="stable")
        positions = hashes[order].searchsorted((query_vectors @ normals > 0) @ bit_values)
        for offset in NEIGHBOR_OFFSETS:
            neighbors = order.take(positions + offset, mode="clip")
            is_similar = np.vecdot(query_vectors, reference_vectors[neighbors]) >= min_similarity
            pairs.append(np.array([np.flatnonzero(is_similar), neighbors[is_similar]], np.int32))
    return np.hstack(pairs)


def label_duplicate_groups(fingerprints: Sequence[bytes], min_similarity: float) -> np.ndarray:
    """Return each image's connected component [N] in the graph of similar pairs."""
    from scipy.sparse import coo_array, csgraph  # SciPy is slow to import

    edges = find_similar_pairs(fingerprints, fingerprints, min_similarity)
    graph = coo_array((np.ones(edges.shape[1], bool), edges))
    return csgraph.connected_components(graph, directed=False)[1]
