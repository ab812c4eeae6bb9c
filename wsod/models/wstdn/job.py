"""The job that trains the WSTDN head on tags."""

import math
from copy import replace
from dataclasses import dataclass

import torch
from upath import UPath

from wsod.backbones.precision import has_triton, resolve_precision
from wsod.backbones.weights import read_tensors
from wsod.cam.stage import find_regions, fit_cams
from wsod.cam.training import FitImageClassifier
from wsod.contracam.stage import find_objects
from wsod.models.job import DetectorJob
from wsod.models.wstdn.batches import WstdnBatches
from wsod.models.wstdn.head import WstdnHead
from wsod.models.wstdn.network import WstdnNetwork
from wsod.models.wstdn.seeds import Targets
from wsod.models.wstdn.views import View
from wsod.stages.context import StageContext
from wsod.storage.stage import exclude_from_key

DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 2, 600
MIN_STEPS_TO_COMPILE = 10_000


@dataclass(frozen=True)
class WstdnJob(DetectorJob):
    name = "wstdn"
    batches: WstdnBatches
    fitted_weights: list[UPath]  # of the head's parts that are fitted beforehand
    compile_losses: bool | None = exclude_from_key()

    @property
    def relative_cost(self) -> int:
        return self.optimizer_config.step_count * self.batches.settings.head.width

    def load_batch(self, step: int, rank: int = 0, world_size: int = 1) -> tuple[View, Targets]:
        return self.batches.load_batch(step, rank, world_size)

    def build_network(self, device: torch.device) -> WstdnNetwork:
        settings = self.batches.settings
        torch.manual_seed(settings.seed)
        head = WstdnHead(self.backbone.width, len(self.images.classes), settings)
        for path in self.fitted_weights:
            head.load_matching_weights(read_tensors(path))
        backbone = None if settings.trunk.is_cached else self.backbone.load_network()
        if backbone and not settings.trunk.frozen:
            backbone.unfreeze_layers()
        if not backbone and head.reduce and resolve_precision(settings.precision, device) == "int8":
            from wsod.backbones.int8 import layers  # Numba is slow to import

            layers.quantize_trainable_linear(head.reduce.fc1)
        network = WstdnNetwork(backbone, head, settings).to_device(device)
        is_long = self.optimizer_config.step_count >= MIN_STEPS_TO_COMPILE
        if (is_long and has_triton(device)) if self.compile_losses is None else self.compile_losses:
            network.compile_losses(mode="reduce-overhead" if has_triton(device) else None)
        return network


def create_wstdn_job(context: StageContext) -> WstdnJob:
    settings, backbone, fitted_weights = context.settings, context.fetch_backbone(), []
    tokens = context.encode_images() if settings.trunk.is_cached else None
    if tokens and settings.head.tagger:
        stage = FitImageClassifier(context.images, tokens, settings.seed)
        fitted_weights.append(context.run_file_stage(stage, "localize"))
    if settings.refine.uses_cams:
        fitted_weights.append(fit_cams(context))
    if settings.head.pooling == "roi" and backbone.classifier_path.exists():
        fitted_weights.append(backbone.classifier_path)
    train, image_count = settings.train, len(context.images)
    default_steps = max(math.ceil(DEFAULT_EPOCHS * image_count / train.batch), MIN_DEFAULT_STEPS)
    step_count = train.get_step_count(image_count, train.batch, default_steps)
    train = replace(train, epochs=None, steps=step_count, compile=None, checkpoint_seconds=0)
    read_fields = "seed", "precision", "trunk", "head", "refine", "objects"
    batches = WstdnBatches(
        images=context.images,
        settings=replace(settings.select_fields(*read_fields), train=train),
        stride=backbone.stride,
        tokens=tokens,
        regions=find_regions(context) if settings.refine.uses_cams else None,
        objects=find_objects(context) if settings.objects.is_enabled else None,
    )
    return WstdnJob(
        context.images, backbone, train, batches, fitted_weights, settings.train.compile
    )
