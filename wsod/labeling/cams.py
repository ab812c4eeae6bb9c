"""Pseudo-labels from the CAM regions, weighted by how plausible each region's size is.

Patches reveal the scale of the object that they belong to. A region much larger than they suggest
is several objects, and a much smaller one is a part. Most regions are right, so they can fit the
regression from a region's embedding to its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from wsod.backbones.grids import compute_grid_size
from wsod.cam.stage import Regions, find_regions
from wsod.data.store import Store
from wsod.stages.base import read_box_tables
from wsod.stages.context import StageContext
from wsod.stages.image_set import ImageSet
from wsod.stages.labels import LabelStage
from wsod.structures.labels import BoxLabels
from wsod.structures.ridge import fit_ridge

RIDGE_PENALTY = 300
BIAS_INPUT = 10.0  # large, so that the penalty hardly affects the bias
PLAUSIBILITY_DECAY = 0.25  # per squared standardized error of a region's log size
MAX_FITTED_REGIONS = 20_000


def compute_size_plausibility(embeddings: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a factor up to 1 per region, from embeddings [R,D] and sizes in patches [R,2]."""
    log_sizes, stride = np.log(sizes.clip(0.5)), len(sizes) // MAX_FITTED_REGIONS + 1
    inputs = np.pad(embeddings, [(0, 0), (0, 1)], constant_values=BIAS_INPUT)
    weights = fit_ridge(
        torch.tensor(inputs[::stride]).double(), torch.tensor(log_sizes[::stride]), RIDGE_PENALTY
    )
    # Unlike matmul, einsum makes no float64 copy of all the inputs.
    errors = np.square(log_sizes - np.einsum("rd,dk->rk", inputs, weights.numpy()))
    variance = errors.sum(0) / max(len(errors), 1) + 1e-6
    return np.exp(-PLAUSIBILITY_DECAY * (errors / variance).sum(1)).clip(1e-3)


@dataclass(frozen=True)
class WeightRegions(LabelStage):
    name = "cam-labels"
    images: ImageSet
    regions: Store
    patch_count: int

    def compute_labels(self) -> BoxLabels:
        tables = read_box_tables(self.regions, Regions)
        sizes = [
            table.sizes * compute_grid_size(self.images.get_size(index), self.patch_count)
            for index, table in enumerate(tables)
        ]
        regions = Regions.concatenate(tables)
        plausibility = compute_size_plausibility(regions.mean_embeddings, np.concatenate(sizes))
        return BoxLabels.from_images(tables, regions.scores * plausibility, source="cams")


def create_labels(context: StageContext, earlier: Sequence[BoxLabels]) -> BoxLabels:
    regions = find_regions(context)
    stage = WeightRegions(context.images, regions, context.settings.trunk.cells)
    return stage.load_labels(context, patch_targets=regions)
