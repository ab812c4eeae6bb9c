"""Smoothing of per-patch scores by token similarity."""

import torch.nn.functional as F
from torch import Tensor


def smooth_by_affinity(tokens: Tensor, scores: Tensor, temperature: float = 0.1) -> Tensor:
    """Average one image's ``scores`` [T,C] by a softmax over its tokens' cosine similarities."""
    unit_tokens = F.normalize(tokens, dim=-1)
    return (unit_tokens / temperature @ unit_tokens.T).softmax(-1) @ scores
