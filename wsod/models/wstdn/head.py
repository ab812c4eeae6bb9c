"""The WSTDN head (figure 2): pooled proposals to MIL scores, refinement logits and box offsets.

The attribute names of its layers are the keys of stored models.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from timm.layers import Mlp
from torch import Tensor, nn

from wsod.cam.networks import CamClassifier
from wsod.config.settings import Settings
from wsod.models.wstdn import pooling
from wsod.models.wstdn.context import ProposalEncoder
from wsod.models.wstdn.mil import compute_mil_scores
from wsod.models.wstdn.views import View
from wsod.structures.boxes import gather_rows

REDUCED_CHANNELS = 32  # of the maps that cell pooling reads


class HeadOutputs(NamedTuple):
    """For B images, N proposals, C classes and K refinement stages. Always float32."""

    mil_scores: Tensor  # [B,N,C]; the sum over proposals is the image's class probability
    stage_logits: Tensor  # [B,N,K,C+1]; index C is the background
    box_offsets: Tensor  # [B,N,R,4]; R is C, 1 for a class-agnostic regressor, or 0 for none


class WstdnHead(nn.Module):
    def __init__(self, channels: int, class_count: int, settings: Settings) -> None:
        super().__init__()
        head, refine = settings.head, settings.refine
        width = head.width
        self.cell_edges = nn.Buffer(torch.tensor(pooling.CELL_EDGES), persistent=False)
        self.reduce = None
        if head.pooling == "cells":
            self.reduce = Mlp(channels, 256, REDUCED_CHANNELS)
            self.embed = nn.Sequential(
                nn.Linear(pooling.CELL_COUNT * REDUCED_CHANNELS, width),
                nn.LayerNorm(width),
                nn.GELU(),
                nn.Linear(width, width),
            )
        else:
            self.embed = nn.Sequential(
                nn.Linear(pooling.ROI_SIZE**2 * channels, width),
                nn.ReLU(),
                nn.Linear(width, width),
                nn.ReLU(),
            )
        self.context = None if head.context == "wsddn" else ProposalEncoder(head)

        # One linear layer computes the two MIL branches, every stage's logits and the offsets.
        regressor_count = {"smooth_l1": class_count, "giou": 1, "none": 0}[refine.regression]
        logit_sizes = [class_count, class_count, refine.stage_count * (class_count + 1)]
        self.output_sizes = [*logit_sizes, 4 * regressor_count]
        self.output = nn.Linear(width, sum(self.output_sizes))
        nn.init.zeros_(self.output.bias)
        nn.init.normal_(self.output.weight[: sum(logit_sizes)], std=0.01)
        nn.init.normal_(self.output.weight[sum(logit_sizes) :], std=0.001)

        self.tagger = self.class_maps = None  # fitted before training, and used only to predict
        if settings.trunk.is_cached and refine.uses_cams:
            self.class_maps = CamClassifier(channels, class_count).requires_grad_(False)
        if settings.trunk.is_cached and head.tagger:
            self.tagger = nn.Linear(2 * channels, class_count).requires_grad_(False)

    def load_matching_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load ``weights`` if every key and shape matches this head's. Otherwise load none."""
        state = self.state_dict()
        if all(key in state and state[key].shape == weights[key].shape for key in weights):
            self.load_state_dict(weights, strict=False)

    def pool_proposals(self, features: Tensor, view: View, proposals: Tensor) -> Tensor:
        """Pool [B,N,F] from feature maps or from a view's tokens, after ``reduce`` if any."""
        if (indices := view.token_indices) is not None:
            features = gather_rows(features, indices.flatten(1)).unflatten(1, indices.shape[1:])
        if self.reduce:
            return pooling.pool_cell_means(features, proposals, view.extents, self.cell_edges)
        return pooling.pool_roi_maxima(features, proposals, view.extents)

    def forward(
        self, pooled: Tensor, proposals: Tensor, proposal_mask: Tensor | None = None
    ) -> HeadOutputs:
        """``proposal_mask`` [B,N] is False for padding."""
        features = self.embed(pooled)
        if self.context:
            features = self.context(features, proposals, proposal_mask)
        with torch.autocast(pooled.device.type, enabled=False):
            outputs = self.output(features.float())
        class_logits, attention_logits, stage_logits, offsets = outputs.split(self.output_sizes, -1)
        return HeadOutputs(
            compute_mil_scores(class_logits, attention_logits, proposal_mask),
            stage_logits.unflatten(-1, (-1, class_logits.shape[-1] + 1)),
            offsets.unflatten(-1, (-1, 4)),
        )
