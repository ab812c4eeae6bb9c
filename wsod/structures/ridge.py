"""Ridge regression: the weights ``w`` that minimize ``|Xw - y|² + penalty * |w|²``."""

import torch
from torch import Tensor


def fit_ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return weights [D] or [D,K] for ``inputs`` [N,D] and ``targets`` [N] or [N,K]."""
    return solve_ridge(inputs.T @ inputs, inputs.T @ targets, penalty)


def solve_ridge(gram: Tensor, moments: Tensor, penalty: float) -> Tensor:
    """Like ``fit_ridge``, from ``gram`` = XᵀX and ``moments`` = Xᵀy, which sum over batches."""
    return torch.linalg.solve(gram.diagonal_scatter(gram.diagonal() + penalty), moments)
