"""Numba kernels for int8 linear layers and attention.

Each token and each output channel has its own quantization scale, so there is no calibration and
an image's tokens do not depend on its batch. Weights use 7 bits, because AVX2 sums pairs of
products in 16. The scales also bound each group's L2 norm, so that by the Cauchy-Schwarz
inequality the group's dot product fits in 16 bits too.
"""

import numpy as np
from numba import njit, prange
from numpy import float32, int32

from wsod.backbones.int8.tile import GROUP_SIZE, TILE_COLUMNS, TILE_ROWS, multiply_tile

ZERO_POINT = 128
# (maximum magnitude, maximum group norm) of quantized values; 170 * 192 < 2**15
WEIGHT_LIMITS = 63, 170
INPUT_LIMITS = 127, 192
MAX_ROUNDING_NORM = GROUP_SIZE**0.5  # the most that rounding adds to a group's norm
BLOCK_ROWS = 4 * TILE_ROWS  # input rows that stay in the cache while all weights are read

type PackedWeights = tuple[np.ndarray, np.ndarray, np.ndarray]
serial_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
parallel_kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy", parallel=True)


@serial_kernel
def _find_max(values: np.ndarray, bit_mask: int) -> float32:
    """Return the largest of 0 and the masked ``values``, compared as integers to vectorize."""
    bits = values.view(int32)
    max_bits = int32(0)
    for j in range(len(bits)):
        max_bits = max(max_bits, int32(bits[j] & bit_mask))
    return np.int32(max_bits).view(np.float32)


@serial_kernel
def quantize_rows(
    rows: np.ndarray, limits: tuple[int, int], dither: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 values around ZERO_POINT and each row's scale, padded to whole tiles."""
    padded_count = len(rows) + -len(rows) % TILE_ROWS
    quantized = np.empty((padded_count, rows.shape[1]), np.uint8)
    scales = np.zeros(padded_count, float32)
    for i in range(len(rows)):
        row = rows[i]
        max_squared_norm = float32(0)
        for start in range(0, len(row), GROUP_SIZE):
            group = row[start : start + GROUP_SIZE]
            squared_norm = float32(0)
            for j in range(len(group)):
                squared_norm += group[j] * group[j]
            max_squared_norm = max(max_squared_norm, squared_norm)
        norm_scale = np.sqrt(max_squared_norm) / (limits[1] - MAX_ROUNDING_NORM)
        scales[i] = max(_find_max(row, 0x7FFFFFFF) / limits[0], norm_scale) + 1e-12
        inverse_scale = float32(1) / scales[i]
        for j in range(len(row)):
            rounding = float32(0.5) if dither is None else dither[j]
            quantized[i, j] = int32(row[j] * inverse_scale + float32(ZERO_POINT) + rounding)
    return quantized, scales


@serial_kernel
def pack_weights(weights: np.ndarray) -> PackedWeights:
    """Return int8 weights in tile order, initial sums that cancel ZERO_POINT, and the scales."""
    quantized, scales = quantize_rows(weights, WEIGHT_LIMITS)
    panels = len(weights) // TILE_COLUMNS
    groups = weights.shape[1] // GROUP_SIZE
    words = np.empty((panels, groups, GROUP_SIZE // 4, TILE_COLUMNS), np.uint32)
    initial_sums = np.zeros((panels, groups, TILE_COLUMNS, 2), np.int16)
    for panel, group, column in np.ndindex(panels, groups, TILE_COLUMNS):
        row = quantized[panel * TILE_COLUMNS + column].view(np.uint32)
        pair_sums = 0  # two 16-bit lanes, one for each pair of a word's four bytes
        for j in range(GROUP_SIZE // 4):
            word = row[group * GROUP_SIZE // 4 + j]
            words[panel, group, j, column] = word ^ 0x80808080
            pair_sums += (word & 0xFF00FF) + (word >> 8 & 0xFF00FF)
        for pair in range(2):
            total = (pair_sums >> 16 * pair & 0xFFFF) - ZERO_POINT * GROUP_SIZE // 2
            initial_sums[panel, group, column, pair] = -ZERO_POINT * total
    return words, initial_sums, scales


@serial_kernel
def _multiply_block(
    inputs: np.ndarray, scales: np.ndarray, packed: PackedWeights, bias: np.ndarray, out: np.ndarray
) -> None:
    weights, initial_sums, weight_scales = packed
    words = inputs.reshape(len(inputs), -1, GROUP_SIZE // 4, 4)
    for panel in range(len(weights)):
        left = panel * TILE_COLUMNS
        columns = weights[panel], initial_sums[panel], weight_scales[left:], bias[left:]
        for top in range(0, len(inputs), TILE_ROWS):
            multiply_tile(words[top:], scales[top:], *columns, out[top:, left:])


@parallel_kernel
def apply_linear(x: np.ndarray, packed: PackedWeights, bias: np.ndarray, out: np.ndarray) -> None:
    """Write ``x @ weights.T + bias`` to ``out``, which needs TILE_ROWS rows of padding."""
    for block in prange(-(-len(x) // BLOCK_ROWS)):
        top = block * BLOCK_ROWS
        inputs, scales = quantize_rows(x[top : top + BLOCK_ROWS], INPUT_LIMITS)
        _multiply_block(inputs, scales, packed, bias, out[top:])


@serial_kernel
def _exponentiate_logits(logits: np.ndarray, scale: float) -> None:
    """Compute ``exp(scale * (logits - max))`` in place, as a quadratic to the 32nd power."""
    max_logit = _find_max(logits, -1)
    factor = float32(scale / 32)
    for j in range(len(logits)):
        y = max((logits[j] - max_logit) * factor, float32(-1))
        y = float32(1) + y * (float32(1) + y * float32(0.5))
        for _ in range(5):
            y *= y
        logits[j] = y


@serial_kernel
def _attend_head(
    qkv: np.ndarray, head: int, scale: float, dither: np.ndarray, out: np.ndarray
) -> None:
    """Compute one head of one image. Keys and values are centered, to quantize more finely."""
    token_count, _, _, width = qkv.shape
    padded_count = len(dither)
    head_qkv = np.zeros((3, padded_count, width), float32)
    means = np.zeros((3, width), float32)
    for i, part in np.ndindex(token_count, 3):
        for j in range(width):
            head_qkv[part, i, j] = qkv[i, part, head, j]
            means[part, j] += head_qkv[part, i, j] * float32(1 / token_count)
    for part, i in np.ndindex(2, token_count):
        for j in range(width):
            head_qkv[1 + part, i, j] -= means[1 + part, j]
    queries = head_qkv[0, :token_count]
    keys = pack_weights(head_qkv[1, : token_count + -token_count % TILE_COLUMNS])
    values = pack_weights(head_qkv[2].T.copy())
    zero_bias = np.zeros_like(dither)
    attention = np.zeros((BLOCK_ROWS, padded_count), float32)
    for top in range(0, token_count, BLOCK_ROWS):
        inputs, scales = quantize_rows(queries[top : top + BLOCK_ROWS], INPUT_LIMITS)
        _multiply_block(inputs, scales, keys, zero_bias, attention)
        for i in range(len(inputs)):
            _exponentiate_logits(attention[i][:token_count], scale)
        inputs, scales = quantize_rows(attention[: len(inputs)], INPUT_LIMITS, dither)
        for i in range(len(inputs)):  # normalize by the sum of the quantized weights
            total = int32(0)
            for j in range(padded_count):
                total = int32(total + inputs[i, j])
            scales[i] = 1 / (total - ZERO_POINT * padded_count)
        _multiply_block(inputs, scales, values, means[2], out[top:])


@parallel_kernel
def apply_attention(qkv: np.ndarray, scale: float, dither: np.ndarray, out: np.ndarray) -> None:
    """Map ``qkv`` [B,N,3,heads,GROUP_SIZE] to ``out`` [B,N+TILE_ROWS,heads,GROUP_SIZE]."""
    for index in prange(len(qkv) * qkv.shape[3]):
        image, head = divmod(np.int64(index), qkv.shape[3])
        _attend_head(qkv[image], head, scale, dither, out[image, :, head])
