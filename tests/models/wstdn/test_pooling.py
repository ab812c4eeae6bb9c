import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from box_helpers import create_random_boxes
from torchvision.ops import roi_pool

from wsod.models.wstdn.cell_kernel import CellSums
from wsod.models.wstdn.pooling import CELL_EDGES, pool_cell_means, pool_roi_maxima, sample_cell_sums

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_cell_means_are_area_weighted_means_that_ignore_padding():
    maps = torch.randn(2, 6, 9, 3, generator=torch.Generator().manual_seed(0))
    boxes, extents = create_random_boxes(2, 5), torch.tensor([[9.0, 4], [5, 6]])
    pooled = pool_cell_means(maps, boxes, extents, torch.tensor(CELL_EDGES)).view(2, 5, 6, 6, 3)

    def compute_overlaps(low, high, length):
        edges = (low + (high - low) * torch.tensor(CELL_EDGES))[:, None] * length
        starts = torch.arange(length)
        overlaps = edges[1:].minimum(starts + 1) - edges[:-1].maximum(starts)
        return overlaps.clamp(0) / edges.diff(dim=0)

    for image, box in np.ndindex(2, 5):
        (x1, y1, x2, y2), (width, height) = boxes[image, box], extents[image].int().tolist()
        operands = (
            compute_overlaps(y1, y2, height),
            compute_overlaps(x1, x2, width),
            maps[image, :height, :width],
        )
        expected = torch.einsum("iy,jx,yxd->ijd", *operands)
        torch.testing.assert_close(pooled[image, box], expected, atol=2e-3, rtol=1e-3)


def test_numba_and_grid_sample_cell_sums_agree():
    torch.manual_seed(0)
    table, scales = torch.randn(2, 5, 8, 3, requires_grad=True), torch.rand(2, 9, 6, 6)
    edges = (1.4 * torch.rand(2, 9, 2, 7) - 0.2).clamp(0, 1) * torch.tensor([[7], [4]])
    sums = [sum_cells(table, edges, scales) for sum_cells in (CellSums.apply, sample_cell_sums)]
    torch.testing.assert_close(*sums)
    output_gradient = torch.randn_like(sums[0])
    torch.testing.assert_close(*(torch.autograd.grad(x, table, output_gradient)[0] for x in sums))


def test_roi_pooling_ignores_padding():
    maps = torch.arange(14.0 * 7).view(1, 14, 7, 1).clone()
    maps[:, 7:] = 1000
    pooled = pool_roi_maxima(maps, torch.tensor([[[0.0, 0, 1, 1]]]), torch.tensor([[7.0, 7]]))
    assert pooled.flatten().tolist() == list(range(49))


@pytest.mark.parametrize(("depth", "dtype"), [(5, torch.float32), (260, torch.float16)])
def test_triton_roi_pooling_matches_torchvision(depth, dtype):
    pytest.importorskip("triton")
    from wsod.models.wstdn.roi_kernel import RoiPool

    torch.manual_seed(0)
    # Rounding creates ties. The RoIs: full, 1x1, partly outside; ordinary, thin, fully outside.
    maps = torch.randn(2, 11, 16, depth).mul(2).round().to(DEVICE, dtype).requires_grad_()
    first, second = [[0, 0, 15, 10], [3, 4, 3, 4], [12, 8, 20, 13]], [[2, 1, 9, 9], [5, 0, 6, 10]]
    rois = torch.tensor([first, [*second, [30, 30, 33, 33]]], dtype=torch.float32, device=DEVICE)
    actual = RoiPool.apply(maps, rois, 7)
    expected = roi_pool(maps.float().permute(0, 3, 1, 2), list(rois), 7).to(dtype)
    expected = expected.permute(0, 2, 3, 1).reshape(actual.shape)
    assert torch.equal(actual, expected)
    output_gradient = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, maps, output_gradient)[0] for x in (actual, expected))
    )


def test_bin_edges_match_torchvision():
    pytest.importorskip("triton")
    from wsod.models.wstdn.roi_kernel import compute_bin_edges

    rois = torch.tensor([[[0.0, 0, last, 0] for last in range(320)]], device=DEVICE)
    ramp = torch.arange(330.0, device=DEVICE).view(1, 1, 1, -1)
    left, _, right, _ = compute_bin_edges(rois, 7, 1, 330)[0].unbind(1)
    assert torch.equal(right.float() - 1, roi_pool(ramp, list(rois), 7)[:, 0, 0])
    assert torch.equal(left.float(), -roi_pool(-ramp, list(rois), 7)[:, 0, 0])


COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from wsod.models.wstdn.roi_kernel import BLOCK_CHANNELS, pool_bins, scatter_gradients

for capability, pointer_type in ((90, "*bf16"), (75, "*fp32")):
    types = dict.fromkeys(["maps", "pooled", "gradient"], pointer_type)
    types |= {"edges": "*i32", "argmaxes": "*i32", "total": "*fp32"}
    for kernel in (pool_bins, scatter_gradients):
        constants = {"BINS": 7, "BLOCK": BLOCK_CHANNELS, "SAVE_ARGMAX": True}
        constants = {name: constants[name] for name in kernel.arg_names if name in constants}
        signature = {name: types.get(name, "i32") for name in kernel.arg_names}
        signature |= dict.fromkeys(constants, "constexpr")
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
        assert triton.compile(source, target, {"num_warps": 1}).asm["cubin"]
"""


def test_triton_kernels_compile_for_compute_capabilities_90_and_75(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", COMPILE_SCRIPT], env=environment).returncode == 0
