"""Distillation of ContraCAM maps into one linear layer. The paper does not have this step.

One image's map also activates on unusual background. Those errors differ between images and the
objects do not, so a layer fitted to all the maps retains the objects. The layer is then refitted
to its own thresholded output several times. No label is used.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsod.backbones.affinity import smooth_by_affinity
from wsod.contracam.maps import normalize_maps
from wsod.structures.ridge import solve_ridge

RIDGE_PENALTY = 4e-4  # per patch
BIAS_INPUT = 0.3  # the constant feature whose weight is the bias
# Both thresholds apply to an image's min-max normalized scores.
REFIT_THRESHOLD = 0.5  # for the next fit's targets; higher, the masks shrink to animals' heads
OBJECT_THRESHOLD = 0.65  # for the final map


def _build_inputs(features: Tensor) -> Tensor:
    return F.pad(F.normalize(features.flatten(0, 1), dim=-1), (0, 1), value=BIAS_INPUT)


def compute_objectness(features: Tensor, weights: Tensor) -> Tensor:
    """Return the map [h,w] of one image's ``features`` [h,w,D]. Objects are above 0.5."""
    scores = smooth_by_affinity(features.flatten(0, 1), _build_inputs(features) @ weights[:, None])
    scores = normalize_maps(scores.view(features.shape[:2]))
    return (0.5 + 2 * (scores - OBJECT_THRESHOLD)).clamp(0, 1)


def _threshold_scores(scores: Tensor) -> Tensor:
    """Return the object mask, inverted if it covers more of the border than of the interior.

    Without the inversion, a fit on a few classes learns to separate those classes instead.
    """
    mask = (normalize_maps(scores) > REFIT_THRESHOLD).float()
    return torch.where(mask.mean() > mask[1:-1, 1:-1].mean(), 1 - mask, mask)


def distill_maps(
    image_features: Sequence[Tensor], maps: Sequence[Tensor], fit_count: int
) -> Tensor:
    """Return weights for ``compute_objectness``, by ridge regression from features to ``maps``."""
    gram: Any = 0
    moments: Any = 0
    smoothed_inputs = []  # smoothing is linear, so it is applied once, to the inputs
    for features, heatmap in zip(image_features, maps, strict=True):
        inputs = _build_inputs(features)
        gram += inputs.T @ inputs
        rows, columns, _ = features.shape
        moments += F.adaptive_avg_pool2d(heatmap[None], (rows, columns)).flatten() @ inputs
        smoothed_inputs.append(smooth_by_affinity(features.flatten(0, 1), inputs))
    penalty = RIDGE_PENALTY * sum(map(len, smoothed_inputs))

    weights = solve_ridge(gram, moments, penalty)
    for _ in range(fit_count - 1):
        image_moments = [
            _threshold_scores((smoothed @ weights).view(features.shape[:2])).flatten()
            @ _build_inputs(features)
            for smoothed, features in zip(smoothed_inputs, image_features, strict=True)
        ]
        weights = solve_ridge(gram, torch.stack(image_moments).sum(0), penalty)
    return weights
