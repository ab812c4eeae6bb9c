"""Self-attention among proposals (section 3.2): position embedding, encoders and ablations."""

import torch
from timm.layers import Attention, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from wsod.config.settings import HeadSettings
from wsod.structures.boxes import compute_centers, compute_sizes


class ResidualAttention(nn.Module):
    """The ablation of table 5: self-attention plus its input, with no normalization or MLP."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.attend = Attention(width, head_count, qkv_bias=True)

    def forward(self, x: Tensor, attn_mask: Tensor | None) -> Tensor:
        return x + self.attend(x, attn_mask=attn_mask)


class ProposalEncoder(nn.Module):
    """The position embedding is a function of box geometry, so proposal order has no effect."""

    def __init__(self, settings: HeadSettings) -> None:
        super().__init__()
        width = settings.encoder_width or settings.width
        head_count = 1 if settings.context == "single_head" else settings.attention_heads
        self.position = Mlp(6, width, width)
        self.norm = nn.LayerNorm(width)
        if settings.context == "wstdn":
            self.layers = nn.ModuleList(
                Block(width, head_count, settings.mlp_ratio, qkv_bias=True)
                for _ in range(settings.encoders)
            )
        else:
            self.layers = nn.ModuleList([ResidualAttention(width, head_count)])
        self.narrow: nn.Module = nn.Identity()
        self.widen = None
        if settings.encoder_width:
            self.narrow = nn.Linear(settings.width, width)
            self.widen = nn.Linear(width, settings.width)
            for parameter in self.widen.parameters():  # the initial model is WSDDN
                nn.init.zeros_(parameter)

    def forward(self, features: Tensor, proposals: Tensor, proposal_mask: Tensor | None) -> Tensor:
        sizes = compute_sizes(proposals)
        geometry = torch.cat([4 * compute_centers(proposals) - 2, sizes, sizes.log()], -1)
        x = self.narrow(features).float() + self.position(geometry)
        for layer in self.layers:
            x = layer(x, attn_mask=None if proposal_mask is None else proposal_mask[:, None, None])
        return features + self.widen(self.norm(x)) if self.widen else self.norm(x)
