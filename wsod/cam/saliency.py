"""Saliency: the attention of a ViT's class token, which favors objects over their context.

Tags cannot separate an aeroplane from the sky that always accompanies it, but this can. Attention
is not cached with the tokens, so a linear layer learns to predict it from a few images.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor

from wsod.backbones.affinity import smooth_by_affinity
from wsod.backbones.encoder import TokenEncoder
from wsod.data.images import DecodedImage
from wsod.structures.ridge import fit_ridge

RIDGE_PENALTY = 0.01  # per patch
HALF_SALIENCY = 0.4  # the attention, relative to the mean, at which saliency is 0.5


def fit_saliency(encoder: TokenEncoder, images: Sequence[DecodedImage]) -> Tensor:
    """Return weights [D] from a token to its log attention; zeros if there is no class token."""
    body: Any = encoder.backbone.body
    if not (isinstance(body, VisionTransformer) and body.has_class_token):
        return torch.zeros(encoder.backbone.width, device=encoder.device)
    attention: Any = body.blocks[-1].attn
    qkv_outputs, inputs, targets = [], [], []
    with attention.qkv.register_forward_hook(lambda _, __, output: qkv_outputs.append(output)):
        for image in images:
            [tokens] = encoder([image.rgb], [image.size])["tokens"]
            qkv = qkv_outputs.pop()[0].float().unflatten(1, (3, attention.num_heads, -1))
            query, key, _ = qkv.unbind(1)
            logits = (query[0] * key[body.num_prefix_tokens :]).sum(-1) * attention.scale
            targets.append((logits.softmax(0).mean(1) * len(logits) + 1e-6).log())
            patches = tokens[: len(logits)].float()
            inputs.append(patches - patches.mean(0))
    return fit_ridge(torch.cat(inputs), torch.cat(targets), RIDGE_PENALTY * sum(map(len, inputs)))


def compute_saliency(tokens: Tensor, weights: Tensor) -> Tensor:
    """Return a factor from 0 to 1 for each of one image's patches, [T,1]."""
    log_attention = smooth_by_affinity(tokens, tokens @ weights[:, None]).log_softmax(0)
    return (log_attention + math.log(len(tokens) / HALF_SALIENCY)).sigmoid()
