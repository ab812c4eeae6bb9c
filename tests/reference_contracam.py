"""A reference implementation of iterative ContraCAM, in plain batched PyTorch with autograd."""

import torch
import torch.nn.functional as F


def compute_reference_maps(backbone, projector, pixels, bank, image_ids, relu=True):
    """Return maps [B,H,W] for uint8 ``pixels`` [B,H,W,3]. Only ``projector`` is differentiated."""
    maps = torch.zeros(pixels.shape[:3], device=pixels.device)
    is_same_image = (image_ids[:, None] == bank.image_ids)[:, None]
    keys = None
    for iteration in range(1, len(bank.embeddings) + 1):
        with torch.no_grad():
            mask = maps[..., None]
            features = backbone((1 - mask) * pixels.float() + mask * bank.mean_color).maps
        pooled = features.mean((1, 2)).requires_grad_()
        z = F.normalize(projector(pooled))
        keys = z.detach() if keys is None else keys
        similarities = torch.einsum("be,ine->bin", z, bank.embeddings[:iteration])
        similarities = similarities.masked_fill(is_same_image, -torch.inf)
        scores = (z * keys).sum(1) - similarities.flatten(1).logsumexp(1)
        [weights] = torch.autograd.grad(scores.sum(), pooled)
        cams = torch.einsum("bhwd,bd->bhw", features, weights.relu() if relu else weights).relu()
        cams = F.interpolate(cams[:, None], maps.shape[1:], mode="bicubic")[:, 0]
        cams = cams - cams.amin((1, 2), keepdim=True)
        maps = maps.maximum(cams / cams.amax((1, 2), keepdim=True).clamp(min=1e-30))
    return maps
