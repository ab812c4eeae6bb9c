"""The stages that fit the CAM classifier and the image classifier to cached tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsod.backbones.grids import compute_grid_size
from wsod.backbones.precision import get_default_device
from wsod.backbones.weights import serialize_tensors
from wsod.cam.networks import IGNORE_INDEX, compute_evidence_loss, compute_patch_loss, label_patches
from wsod.cam.saliency import compute_saliency, fit_saliency
from wsod.config.settings import TrainSettings
from wsod.progress import show_progress
from wsod.stages.base import FileStage
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import TokenSet
from wsod.training.loop import run_training_loop
from wsod.training.sampler import BatchSampler
from wsod.training.trainer import OptimizerConfig

MAX_TOKEN_BYTES = 1_500_000_000  # in memory; a larger data set is sampled
MAX_CAM_IMAGES = 4096
SALIENCY_IMAGES = 32
MAX_CLASSIFIER_IMAGES = 20_000


class LayerWithLoss(nn.Module):
    def __init__(self, layer: nn.Linear, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.layer, self.compute_loss = layer, compute_loss

    def forward(self, inputs: Tensor, *targets: Tensor) -> dict[str, Tensor]:
        return {"classification": self.compute_loss(self.layer(inputs.float()), *targets)}


@dataclass(frozen=True)
class FitToTokens(FileStage):
    """Its output holds weights, under the names that they have in the WSTDN head."""

    images: ImageSet
    tokens: TokenSet
    seed: int

    def sample_balanced(self, count: int) -> np.ndarray:
        """Return up to ``count`` image indices, from each class in turn to keep the rare ones."""
        indices = np.random.default_rng([self.seed, 3]).permutation(len(self.images))[: 20 * count]
        tags = self.images.tags[indices]
        tags = np.c_[tags, ~tags.any(1)]
        rank_in_class = np.where(tags, tags.cumsum(0, np.int32), len(indices)).min(1)
        return np.sort(indices[rank_in_class.argsort(kind="stable")[:count]])

    def fit_model(
        self,
        title: str,
        model: nn.Module,
        inputs: list[Tensor],
        settings: TrainSettings,
        steps: int,
    ) -> None:
        sampler = BatchSampler(len(inputs[0]), settings.batch, self.seed)

        def load_batches(step_range: range) -> Iterator[list[Tensor]]:
            with show_progress(title, steps) as advance:
                for step in step_range:
                    indices = torch.tensor(sampler.get_indices(step), device=inputs[0].device)
                    yield [tensor.index_select(0, indices) for tensor in inputs]
                    advance(1)

        config = OptimizerConfig.from_settings(settings, steps)
        run_training_loop(model, load_batches, config, lambda history: None, stop_step=steps)
        model.requires_grad_(False)


class FitCams(FitToTokens):
    name = "cams"

    def compute_content(self) -> bytes:
        images, config, device = self.images, self.tokens.config, get_default_device()
        channels, class_count = config.backbone.width, len(images.classes)
        image_limit = MAX_TOKEN_BYTES // (2 * config.patch_count * channels)
        indices = self.sample_balanced(min(image_limit, MAX_CAM_IMAGES))
        tokens = torch.from_numpy(self.tokens.read_rows("tokens", indices)).to(device)
        tags = torch.from_numpy(images.tags[indices]).to(device).float()
        patch_counts = [
            math.prod(compute_grid_size(images.get_size(i), config.patch_count)) for i in indices
        ]
        saliency_images = images.load_images(indices[:: math.ceil(len(indices) / SALIENCY_IMAGES)])
        saliency_weights = fit_saliency(config.build_encoder(), saliency_images)

        torch.manual_seed(self.seed)
        evidence = nn.Linear(channels, class_count).to(device)
        nn.init.zeros_(evidence.weight)
        self.fit_model(
            "cam evidence",
            LayerWithLoss(evidence, compute_evidence_loss),
            inputs=[tokens, torch.tensor(patch_counts, device=device), tags],
            settings=TrainSettings(lr=1e-2, batch=16, weight_decay=2),
            steps=max(300, len(indices) // 4),
        )

        labels = torch.full(tokens.shape[:2], IGNORE_INDEX, device=device)
        for index, count in enumerate(patch_counts):
            patches = tokens[index, :count].float()
            saliency = compute_saliency(patches, saliency_weights)
            labels[index, :count] = label_patches(patches, evidence(patches), tags[index], saliency)

        classifier = nn.Linear(channels, class_count + 1).to(device)
        self.fit_model(
            "cams",
            LayerWithLoss(classifier, compute_patch_loss),
            inputs=[tokens, labels],
            settings=TrainSettings(lr=3e-3, batch=16),
            steps=max(150, len(indices) // 8),
        )
        return serialize_tensors(classifier.state_dict(prefix="class_maps.layer."))


class FitImageClassifier(FitToTokens):
    """Fits a linear layer from the backbone's summary of an image to its tags."""

    name = "classifiers"

    def compute_content(self) -> bytes:
        indices = self.sample_balanced(MAX_CLASSIFIER_IMAGES)
        summaries = torch.from_numpy(self.tokens.read_rows("summary", indices))
        torch.manual_seed(self.seed)
        classifier = nn.Linear(summaries.shape[1], len(self.images.classes))
        nn.init.constant_(classifier.bias, -3)
        self.fit_model(
            "classifier",
            LayerWithLoss(classifier, F.binary_cross_entropy_with_logits),
            inputs=[summaries, torch.from_numpy(self.images.tags[indices]).float()],
            settings=TrainSettings(lr=2e-3, batch=128),
            steps=800,
        )
        return serialize_tensors(classifier.state_dict(prefix="tagger."))
