"""Cell sums from a summed-area table, in Numba. On a CPU it is far faster than ``grid_sample``."""

from typing import Any

import numpy as np
import torch
from numba import njit
from numpy import float32
from torch import Tensor

ONE = float32(1)  # a Python number would promote the arithmetic to float64
kernel = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


@kernel
def _split_coordinate(coordinate: float, length: int) -> tuple[int, float32]:
    """Return the table index before ``coordinate``, and the interpolation weight of the next."""
    index = min(int(coordinate), length - 2)
    return index, float32(coordinate - index)


@kernel
def _sum_cells(table: np.ndarray, edges: np.ndarray, scales: np.ndarray, sums: np.ndarray) -> None:
    _, height, width, depth = table.shape
    edge_count = edges.shape[3]
    corners = np.empty((edge_count, edge_count, depth), float32)
    for b, n in np.ndindex(edges.shape[:2]):
        for i in range(edge_count):
            y, v = _split_coordinate(edges[b, n, 1, i], height)
            for j in range(edge_count):
                x, u = _split_coordinate(edges[b, n, 0, j], width)
                for d in range(depth):
                    top = (ONE - u) * table[b, y, x, d] + u * table[b, y, x + 1, d]
                    bottom = (ONE - u) * table[b, y + 1, x, d] + u * table[b, y + 1, x + 1, d]
                    corners[i, j, d] = (ONE - v) * top + v * bottom
        for i, j in np.ndindex(scales.shape[2:]):
            scale = scales[b, n, i, j]
            for d in range(depth):
                top = corners[i, j + 1, d] - corners[i, j, d]
                bottom = corners[i + 1, j + 1, d] - corners[i + 1, j, d]
                sums[b, n, i, j, d] = scale * (bottom - top)


@kernel
def _scatter_gradients(
    table: np.ndarray, edges: np.ndarray, scales: np.ndarray, gradients: np.ndarray
) -> None:
    """Add the cells' ``gradients`` to ``table``. Each inner loop has one store, to vectorize."""
    _, height, width, depth = table.shape
    edge_count = edges.shape[3]
    padded = np.zeros((edge_count + 1, edge_count + 1, depth), float32)
    corner = np.empty(depth, float32)
    for b, n in np.ndindex(edges.shape[:2]):
        for i, j in np.ndindex(scales.shape[2:]):
            scale = scales[b, n, i, j]
            for d in range(depth):
                padded[i + 1, j + 1, d] = scale * gradients[b, n, i, j, d]
        for i in range(edge_count):
            y, v = _split_coordinate(edges[b, n, 1, i], height)
            for j in range(edge_count):
                x, u = _split_coordinate(edges[b, n, 0, j], width)
                for d in range(depth):
                    bottom = padded[i + 1, j + 1, d] - padded[i + 1, j, d]
                    corner[d] = bottom - (padded[i, j + 1, d] - padded[i, j, d])
                for dy in range(2):
                    for dx in range(2):
                        weight = (v if dy else ONE - v) * (u if dx else ONE - u)
                        for d in range(depth):
                            table[b, y + dy, x + dx, d] += weight * corner[d]


class CellSums(torch.autograd.Function):
    """Scaled sums [B,N,K,K,D] from a table [B,H,W,D], edges [B,N,xy,K+1] and scales [B,N,K,K]."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, edges: Tensor, scales: Tensor) -> Tensor:
        ctx.shape = table.shape
        ctx.edges = edges.contiguous().numpy()
        ctx.scales = scales.contiguous().numpy()
        sums = table.new_empty(*scales.shape, table.shape[3])
        _sum_cells(table.detach().contiguous().numpy(), ctx.edges, ctx.scales, sums.numpy())
        return sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        table = gradient.new_zeros(ctx.shape)
        _scatter_gradients(table.numpy(), ctx.edges, ctx.scales, gradient.contiguous().numpy())
        return table, None, None
