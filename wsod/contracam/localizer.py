"""ContraCAM for a backbone and its settings: fit a state on sample images, then compute maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from wsod.backbones.encoder import TokenEncoder
from wsod.backbones.precision import get_default_device
from wsod.backbones.weights import BackboneFile
from wsod.config.settings import ContraCamSettings, Precision
from wsod.contracam.distillation import compute_objectness, distill_maps
from wsod.contracam.encoder_directory import read_projector
from wsod.contracam.maps import ContraCamBatch, NegativeBank, build_bank, run_contracam

BANK_KEYS = "embeddings", "colour", "owners"  # the stored names of NegativeBank's fields
MAX_BLANK_CONTRAST = 2  # an image is blank if no channel's range of values exceeds it


@dataclass
class Localizer:
    """The first iteration reads cached tokens, so only later ones load the backbone."""

    backbone_file: BackboneFile
    settings: ContraCamSettings
    precision: Precision

    def __post_init__(self) -> None:
        self.device = get_default_device()
        self.projector = read_projector(self.backbone_file).to(self.device)

    @cached_property
    def _encoder(self) -> TokenEncoder:
        backbone = self.backbone_file.load_network()
        return TokenEncoder(backbone, self.settings.cells, self.precision, self.device)

    def extract_features(self, pixels: Tensor) -> Tensor:
        return self._encoder.extract_features(pixels).maps.float()

    @torch.no_grad()
    def fit_state(self, batches: Sequence[ContraCamBatch]) -> dict[str, Tensor]:
        """Return the bank and any distilled weights, which ``compute_maps`` needs."""
        settings = self.settings
        unmasked_features = [features for batch in batches for features in batch.features]
        bank = build_bank(batches, self.extract_features, settings.rounds, settings.relu)
        state = dict(zip(BANK_KEYS, bank, strict=True))
        if settings.distil:
            maps = [heatmap for batch in batches for heatmap in batch.maps]
            state["distilled"] = distill_maps(unmasked_features, maps, settings.distil)
        return state

    @torch.no_grad()
    def compute_maps(self, batch: ContraCamBatch, state: dict[str, Tensor]) -> Tensor:
        """Return maps [B,K,H,W]: one per iteration, or one if distilled. Blank images get zeros."""
        if "distilled" in state:
            maps = [compute_objectness(features, state["distilled"]) for features in batch.features]
            maps = [batch.upsample_maps(torch.stack(maps))]
        else:
            bank = NegativeBank._make(state[key] for key in BANK_KEYS)
            maps = run_contracam(batch, self.extract_features, bank, self.settings.relu)
        contrast = (batch.pixels.amax((1, 2)) - batch.pixels.amin((1, 2))).amax(1)
        return torch.stack(maps, 1) * (contrast > MAX_BLANK_CONTRAST).view(-1, 1, 1, 1)
