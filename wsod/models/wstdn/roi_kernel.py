"""RoI max pooling in Triton. Tensors are channels-last, so every load and store is contiguous."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_CHANNELS = 256  # per program instance


@triton.jit(do_not_specialize=["height", "width"])
def pool_bins(
    maps: tl.tensor,
    edges: tl.tensor,
    pooled: tl.tensor,
    argmaxes: tl.tensor,
    roi_count: int,
    height: int,
    width: int,
    depth: int,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    SAVE_ARGMAX: tl.constexpr,
) -> None:
    """Pool one bin of one RoI per program instance, for BLOCK channels."""
    bin_index = tl.program_id(0)
    roi = bin_index // (BINS * BINS)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < depth
    x_edges = edges + roi * 4 * BINS + bin_index % BINS
    y_edges = edges + (roi * 4 + 1) * BINS + bin_index // BINS % BINS
    left = tl.load(x_edges)
    right = tl.load(x_edges + 2 * BINS)

    maximum = tl.full([BLOCK], float("-inf"), tl.float32)
    argmax = tl.full([BLOCK], -1, tl.int32)
    for y in range(tl.load(y_edges), tl.load(y_edges + 2 * BINS)):
        for x in range(left, right):
            position = (roi // roi_count * height + y) * width + x
            value = tl.load(maps + position.to(tl.int64) * depth + channels, mask).to(tl.float32)
            argmax = tl.where(value > maximum, position, argmax)
            maximum = tl.where(value > maximum, value, maximum)

    offsets = bin_index.to(tl.int64) * depth + channels
    tl.store(pooled + offsets, tl.where(argmax < 0, 0.0, maximum), mask)
    if SAVE_ARGMAX:
        tl.store(argmaxes + offsets, argmax, mask)


@triton.jit
def scatter_gradients(
    gradient: tl.tensor, argmaxes: tl.tensor, total: tl.tensor, depth: int, BLOCK: tl.constexpr
) -> None:
    """Add each bin's ``gradient`` to ``total``, at the position of the bin's maximum."""
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channels < depth
    offsets = tl.program_id(0).to(tl.int64) * depth + channels
    argmax = tl.load(argmaxes + offsets, mask, -1)
    value = tl.load(gradient + offsets, mask, 0.0).to(tl.float32)
    tl.atomic_add(total + argmax.to(tl.int64) * depth + channels, value, argmax >= 0, sem="relaxed")


def compute_bin_edges(rois: Tensor, bins: int, height: int, width: int) -> Tensor:
    """Return each bin's left, top, right and bottom, [B,N,4,bins], rounded as in torchvision."""
    starts = rois[..., :2, None]
    sizes = (rois[..., 2:, None] - starts + 1).clamp(min=1)
    # On a GPU, division by a Python number multiplies by its inverse, which rounds differently.
    offsets = sizes / torch.full_like(sizes, bins) * torch.arange(bins + 1, device=rois.device)
    edges = torch.cat([offsets[..., :-1].floor() + starts, offsets[..., 1:].ceil() + starts], 2)
    edges[:, :, 0::2].clamp_(0, width)
    edges[:, :, 1::2].clamp_(0, height)
    return edges.int()


class RoiPool(torch.autograd.Function):
    """Maxima [B,N,bins*bins,D] from maps [B,H,W,D] and RoIs [B,N,4] of inclusive indices."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, rois: Tensor, bins: int) -> Tensor:
        _, height, width, depth = ctx.shape = maps.shape
        batch_size, roi_count, _ = rois.shape
        needs_gradient = ctx.needs_input_grad[0]
        pooled = maps.new_empty(batch_size, roi_count, bins * bins, depth)
        argmaxes = maps.new_empty(pooled.shape if needs_gradient else 1, dtype=torch.int32)
        ctx.grid = pooled.numel() // depth, triton.cdiv(depth, BLOCK_CHANNELS)
        pool_bins[ctx.grid](
            maps,
            compute_bin_edges(rois, bins, height, width),
            pooled,
            argmaxes,
            roi_count,
            height,
            width,
            depth,
            BINS=bins,
            BLOCK=BLOCK_CHANNELS,
            SAVE_ARGMAX=needs_gradient,
            num_warps=1,
        )
        ctx.save_for_backward(argmaxes)
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        [argmaxes] = ctx.saved_tensors
        scatter_gradients[ctx.grid](
            gradient.contiguous(), argmaxes, total, ctx.shape[3], BLOCK_CHANNELS, num_warps=4
        )
        return total.to(gradient.dtype), None, None
