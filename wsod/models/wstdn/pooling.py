"""Pooling of a fixed-length feature vector per proposal from feature maps of any size.

``maps`` are [B,H,W,D]. ``boxes`` [B,N,4] are normalized to an image that covers ``extents`` [B,2]
(columns, rows) of the maps.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_pool

from wsod.backbones.precision import has_triton
from wsod.structures.boxes import compute_sizes

CELL_EDGES = (-0.2, 0.0, 0.25, 0.5, 0.75, 1.0, 1.2)  # along a box: margin, four quarters, margin
CELL_COUNT = (len(CELL_EDGES) - 1) ** 2
ROI_SIZE = 7


def pool_cell_means(maps: Tensor, boxes: Tensor, extents: Tensor, cell_edges: Tensor) -> Tensor:
    """Return each cell's mean feature, [B,N,CELL_COUNT*D]. Outside the image, features are zero.

    Sums are read from a summed-area table, so the cost does not depend on a box's size.
    """
    table = F.pad(maps.float().cumsum(1).cumsum(2), (0, 0, 1, 0, 1, 0))
    sizes = compute_sizes(boxes)[..., None]
    extents = extents[:, None, :, None]
    edges = (boxes[..., :2, None] + sizes * cell_edges).clamp(0, 1) * extents  # [B,N,xy,edges]
    widths, heights = (sizes * extents * cell_edges.diff()).unbind(2)
    scales = 1 / (heights[..., None] * widths[..., None, :])
    if maps.is_cpu:
        from wsod.models.wstdn.cell_kernel import CellSums  # Numba is slow to import

        return CellSums.apply(table, edges, scales).flatten(2)
    return sample_cell_sums(table, edges, scales).flatten(2)


def sample_cell_sums(table: Tensor, edges: Tensor, scales: Tensor) -> Tensor:
    """Compute ``CellSums`` with ``grid_sample``, on any device."""
    x = edges[:, :, 0] * (2 / (table.shape[2] - 1)) - 1
    y = edges[:, :, 1] * (2 / (table.shape[1] - 1)) - 1
    points = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1)
    corners = F.grid_sample(
        table.permute(0, 3, 1, 2), points.flatten(2, 3), padding_mode="border", align_corners=True
    )
    corners = corners.permute(0, 2, 3, 1).unflatten(2, (edges.shape[3], -1))
    return corners.diff(dim=2).diff(dim=3) * scales[..., None]


def pool_roi_maxima(maps: Tensor, boxes: Tensor, extents: Tensor) -> Tensor:
    """Return Fast R-CNN's RoI max pooling, [B,N,ROI_SIZE²*D], clipped to the image's extent."""
    extents = extents.tile(2)[:, None]
    rois = (boxes * extents + 0.5).floor().minimum(extents.ceil() - 1)
    if has_triton(maps.device):
        from wsod.models.wstdn.roi_kernel import RoiPool

        return RoiPool.apply(maps.contiguous(), rois, ROI_SIZE).flatten(2)
    with torch.autocast(maps.device.type, enabled=False):
        pooled = roi_pool(maps.permute(0, 3, 1, 2).float().contiguous(), list(rois), ROI_SIZE)
    pooled = pooled.permute(0, 2, 3, 1).to(maps.dtype, memory_format=torch.contiguous_format)
    return pooled.reshape(*boxes.shape[:2], -1)
