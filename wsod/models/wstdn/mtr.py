"""Memory Transfer Refinement (section 3.5): all earlier stages supervise the next one."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_memory_weights(stage_count: int, delta: float) -> list[float]:
    """Return equation 4's α / (k - 1) for ``stage_count`` = k - 1 earlier stages. They sum to 1."""
    alphas = [1 - age * delta for age in range(stage_count - 1, 0, -1)]
    return [alpha / stage_count for alpha in (*alphas, stage_count - sum(alphas))]


def transfer_memory(stage_scores: Sequence[Tensor], delta: float) -> Tensor:
    """Return equation 3: the weighted mean of the earlier stages' scores, given oldest first."""
    weights = compute_memory_weights(len(stage_scores), delta)
    return torch.stack(list(map(torch.mul, stage_scores, weights, strict=True))).sum(0)
