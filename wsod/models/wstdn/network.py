"""The backbone and the WSTDN head as one module, whose forward pass returns the loss terms."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from wsod.backbones.backbone import Backbone
from wsod.backbones.precision import create_autocast, resolve_precision
from wsod.config.settings import Precision, Settings
from wsod.models.wstdn.head import WstdnHead
from wsod.models.wstdn.losses import compute_detection_losses
from wsod.models.wstdn.seeds import Targets
from wsod.models.wstdn.views import View


class WstdnNetwork(nn.Module):
    """``backbone`` is None when the inputs are cached tokens."""

    def __init__(self, backbone: Backbone | None, head: WstdnHead, settings: Settings) -> None:
        super().__init__()
        self.trunk = backbone  # the name is a key prefix in stored models
        self.head = head
        self.settings = settings

    def to_device(self, device: torch.device) -> Self:
        if device.type == "cuda" and self.trunk:
            torch.backends.cudnn.benchmark = True  # canvas sizes are bucketed, so there are few
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compile_losses(self, **options: Any) -> None:
        """Compile everything after pooling, whose shapes do not depend on the image sizes.

        That part also launches the many small kernels that a CUDA graph speeds up.
        """
        self.compute_losses = torch.compile(  # type: ignore[method-assign]
            self.compute_losses, fullgraph=True, dynamic=False, **options
        )

    def extract_features(self, view: View) -> Tensor:
        features = self.trunk(view.inputs).maps if self.trunk else view.inputs.float()
        return self.head.reduce(features) if self.head.reduce else features

    def compute_losses(
        self, pooled: Tensor, targets: Targets, precision: Precision
    ) -> dict[str, Tensor]:
        with create_autocast(precision, pooled.device):
            outputs = self.head(pooled, targets.proposals, targets.proposal_mask)
        return compute_detection_losses(outputs, targets, self.settings.refine)

    def forward(self, view: View, targets: Targets) -> dict[str, Tensor]:
        precision = resolve_precision(self.settings.precision, view.inputs.device)
        with create_autocast(precision, view.inputs.device):
            pooled = self.head.pool_proposals(self.extract_features(view), view, targets.proposals)
        return self.compute_losses(pooled, targets, precision)
