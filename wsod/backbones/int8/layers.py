"""int8 replacements for linear layers and for a ViT's attention."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from timm.layers import Attention
from torch import Tensor, nn

from wsod.backbones.int8 import kernels
from wsod.backbones.int8.tile import GROUP_SIZE, TILE_COLUMNS, TILE_ROWS, is_avx2_only

DITHER_STEP = (5**0.5 - 1) / 2  # multiples of the golden ratio are evenly spread modulo 1
NO_NORM_LIMIT = 10**9
_kernel_lock = threading.Lock()  # without OpenMP, Numba runs one parallel kernel at a time


def run_parallel_kernel(kernel: Callable[..., None], *arguments: object) -> None:
    """Run ``kernel`` on as many threads as PyTorch uses."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # starting Numba resets the shared OpenMP runtime
        torch.set_num_threads(thread_count)
    with _kernel_lock:
        kernel(*arguments)


def _flatten_rows(x: Tensor) -> np.ndarray:
    return x.detach().flatten(0, -2).contiguous().numpy()


def _get_bias(layer: nn.Linear) -> Tensor:
    return torch.zeros(layer.out_features) if layer.bias is None else layer.bias.detach()


def _quantize_tensor(x: Tensor, max_magnitude: int) -> list[Tensor]:
    """Return the rows of ``x`` as uint8, and their scales. oneDNN needs no limit on norms."""
    rows = _flatten_rows(x)
    arrays = kernels.quantize_rows(rows, (max_magnitude, NO_NORM_LIMIT))
    return [torch.from_numpy(array[: len(rows)]) for array in arrays]


class OneDnnLinear(nn.Module):
    """An int8 linear layer for any x86 processor and any shape."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weights, scales = _quantize_tensor(layer.weight, kernels.WEIGHT_LIMITS[0])
        weights = (weights - kernels.ZERO_POINT).view(torch.int8)
        self.weight_arguments = {
            "qw": torch.ops.onednn.qlinear_prepack(weights, None),
            "w_scale": scales,
            "w_zero_point": torch.zeros_like(scales, dtype=torch.long),
        }
        self.bias = _get_bias(layer)

    def forward(self, x: Tensor) -> Tensor:
        inputs, scales = _quantize_tensor(x, kernels.INPUT_LIMITS[0])
        y = torch.ops.onednn.qlinear_pointwise(
            inputs,
            x_scale=1.0,  # oneDNN takes one scale for all rows, so ``scales`` is applied below
            x_zero_point=kernels.ZERO_POINT,
            **self.weight_arguments,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        return torch.addcmul(self.bias, y, scales[:, None], out=y).unflatten(0, x.shape[:-1])


class TiledLinear(nn.Module):
    """An int8 linear layer on ``multiply_tile``, for shapes that are whole tiles."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = kernels.pack_weights(_flatten_rows(layer.weight))
        self.bias = _get_bias(layer).numpy()

    def forward(self, x: Tensor) -> Tensor:
        rows = _flatten_rows(x)
        y = torch.empty(len(rows) + TILE_ROWS, len(self.bias))
        run_parallel_kernel(kernels.apply_linear, rows, self.packed, self.bias, y.numpy())
        return y[:-TILE_ROWS].unflatten(0, x.shape[:-1])


class TiledAttention(nn.Module):
    """Most attention weights are far below one quantization step; dithering preserves their sum."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.proj = attention.proj
        self.num_heads = attention.num_heads
        self.scale = attention.scale

    def forward(self, x: Tensor, **unused: object) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.num_heads, GROUP_SIZE))
        batch_size, token_count, _ = x.shape
        padded_count = token_count + -token_count % GROUP_SIZE
        dither = (np.arange(padded_count) * DITHER_STEP % 1 * 0.999).astype(np.float32)
        y = torch.empty(batch_size, token_count + TILE_ROWS, self.num_heads, GROUP_SIZE)
        run_parallel_kernel(kernels.apply_attention, qkv.numpy(), self.scale, dither, y.numpy())
        return self.proj(y[:, :token_count].flatten(2))


def is_plain_attention(module: nn.Module) -> bool:
    """Return True if ``module`` is attention with GROUP_SIZE-wide heads and no extra layers."""
    return (
        type(module) is Attention
        and module.head_dim == GROUP_SIZE
        and all(
            name in ("qkv", "proj") or isinstance(child, nn.Identity | nn.Dropout)
            for name, child in module.named_children()
        )
    )


def _quantize_linear(layer: nn.Linear) -> nn.Module:
    has_partial_tiles = layer.out_features % TILE_COLUMNS or layer.in_features % GROUP_SIZE
    return TiledLinear(layer) if is_avx2_only() and not has_partial_tiles else OneDnnLinear(layer)


class _StraightThroughLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Linear, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _quantize_linear(layer)(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor, Tensor]:
        rows = gradient.flatten(0, -2)
        return None, None, rows.T @ ctx.saved_tensors[0].flatten(0, -2), rows.sum(0)


def quantize_trainable_linear(layer: Any) -> None:
    """Give a linear layer an int8 forward and a float32 backward. Its input gets no gradient."""
    layer.forward = lambda x: _StraightThroughLinear.apply(layer, x, layer.weight, layer.bias)


def quantize_model(module: nn.Module) -> None:
    """Replace the layers in ``module``. It then supports neither gradients nor attention masks."""
    for name, child in module.named_children():
        quantize_model(child)
        if isinstance(child, nn.Linear):
            setattr(module, name, _quantize_linear(child))
        elif is_plain_attention(child) and is_avx2_only():
            setattr(module, name, TiledAttention(child))
