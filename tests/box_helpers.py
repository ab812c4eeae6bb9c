"""Box generators that several test files share."""

import torch


def create_random_boxes(*shape, seed=0):
    """Return normalized boxes [*shape,4] whose sides are at least 0.05."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 0.05 + 0.9 * torch.rand(*shape, 2, generator=generator)
    corners = torch.rand(*shape, 2, generator=generator) * (1 - sizes)
    return torch.cat([corners, corners + sizes], -1)
