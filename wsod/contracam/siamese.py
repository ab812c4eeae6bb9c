"""MoCo v2 and BYOL.

Each takes two views, uint8 [B,S,S,3], and the images' loss weights [B], and returns its loss by
name. The attribute names of layers and buffers are the keys of checkpoints.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from wsod.backbones.backbone import PixelNetwork
from wsod.backbones.precision import create_autocast
from wsod.config.settings import Precision, PretrainSettings
from wsod.contracam.maps import create_projector

TEMPERATURE = 0.2


class Embedder(PixelNetwork):
    """A timm network, global average pooling and a projector."""

    def __init__(self, network: Any, hidden_width: int, output_width: int) -> None:
        super().__init__(network)
        self.projector = create_projector(network.num_features, hidden_width, output_width)
        for name, parameter in network.named_parameters():
            # forward_features skips these layers, and DDP rejects unused trainable parameters.
            parameter.requires_grad_(not name.startswith(("fc_norm", "attn_pool")))

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.body.forward_features(self.normalize_pixels(pixels))
        return self.projector(
            x.mean((2, 3)) if x.ndim == 4 else x[:, self.body.num_prefix_tokens :].mean(1)
        )


class SiameseNetwork(nn.Module):
    """An online network, and a target network that is its exponential moving average."""

    def __init__(self, online: Embedder, momentum: float, precision: Precision) -> None:
        super().__init__()
        self.online = online
        self.target = copy.deepcopy(online).requires_grad_(False)
        self.momentum = momentum
        self.precision = precision

    def update_target(self) -> None:
        update_averages = get_ema_multi_avg_fn(self.momentum)
        update_averages(list(self.target.parameters()), list(self.online.parameters()), None)

    def compute_embeddings(self, pixels: Tensor, *layers: nn.Module) -> Tensor:
        with create_autocast(self.precision, pixels.device):
            return F.normalize(nn.Sequential(*layers)(pixels).float())


class MoCo(SiameseNetwork):
    def __init__(
        self, network: Any, momentum: float, queue_size: int, precision: Precision
    ) -> None:
        super().__init__(Embedder(network, network.num_features, 128), momentum, precision)
        self.queue: Tensor = nn.Buffer(F.normalize(torch.randn(queue_size, 128)))

    def forward(self, view1: Tensor, view2: Tensor, loss_weights: Tensor) -> dict[str, Tensor]:
        self.update_target()
        queries = self.compute_embeddings(view1, self.online)
        keys = self.compute_embeddings(view2, self.target)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        if dist.is_initialized():
            worker_keys = [torch.empty_like(keys) for _ in range(dist.get_world_size())]
            dist.all_gather(worker_keys, keys)
            keys = torch.stack(worker_keys, 1).flatten(0, 1)
        self.queue = torch.cat([keys, self.queue])[: len(self.queue)]
        return {"moco": -(logits / TEMPERATURE).log_softmax(1)[:, 0] @ loss_weights}


class Byol(SiameseNetwork):
    def __init__(self, network: Any, momentum: float, precision: Precision) -> None:
        super().__init__(Embedder(network, 4096, 256), momentum, precision)
        self.predictor = create_projector(256, 4096, 256)

    def forward(self, view1: Tensor, view2: Tensor, loss_weights: Tensor) -> dict[str, Tensor]:
        self.update_target()
        loss: Any = 4
        for online_view, target_view in (view1, view2), (view2, view1):
            predictions = self.compute_embeddings(online_view, self.online, self.predictor)
            loss -= 2 * (predictions * self.compute_embeddings(target_view, self.target)).sum(1)
        return {"byol": loss @ loss_weights}


def create_siamese_network(
    network: Any, settings: PretrainSettings, image_count: int, precision: Precision
) -> SiameseNetwork:
    """MoCo's queue holds at most half of the images, so an image is seldom its own negative."""
    if settings.method == "byol":
        return Byol(network, settings.momentum or 0.996, precision)
    queue_size = min(settings.queue, max(image_count // 2, 1))
    return MoCo(network, settings.momentum or 0.999, queue_size, precision)
