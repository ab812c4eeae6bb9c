"""Token encoding: images to patch tokens, by a frozen backbone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from timm.models import VisionTransformer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wsod.backbones.backbone import Backbone, BackboneFeatures
from wsod.backbones.grids import compute_grid_size, resize_image
from wsod.backbones.precision import create_autocast, resolve_precision
from wsod.config.settings import Precision

# cuDNN's attention is left out: it takes most of a second to plan each new shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def choose_batch_size(values_per_image: int, device: torch.device) -> int:
    """Return the images per batch. On a CPU, it is as many as fit the threads' caches."""
    if device.type == "cuda":
        return 32
    return max(2**17 * torch.get_num_threads() // values_per_image, 1)


def group_by_shape(
    image_sizes: Sequence[Sequence[int]], patch_count: int, width: int, device: torch.device
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (grid size, image indices) for batches of images that have the same patch grid."""
    grid_sizes = np.array([compute_grid_size(size, patch_count) for size in image_sizes])
    batch_size = choose_batch_size(patch_count * width, device)
    for grid_size in np.unique(grid_sizes, axis=0):
        indices = np.flatnonzero((grid_sizes == grid_size).all(1))
        for batch in np.array_split(indices, math.ceil(len(indices) / batch_size)):
            yield grid_size, batch


class TokenEncoder:
    """Runs a frozen backbone, which it modifies in place for inference on ``device``."""

    def __init__(
        self, backbone: Backbone, patch_count: int, precision: Precision, device: torch.device
    ) -> None:
        self.backbone = backbone.to(device)
        self.patch_count = patch_count
        self.precision = resolve_precision(precision, device)
        self.device = device
        backbone.cache_position_embeddings()
        if self.precision == "int8" and isinstance(backbone.body, VisionTransformer):
            from wsod.backbones.int8.layers import quantize_model  # Numba is slow to import

            quantize_model(backbone.body.blocks)

    @torch.inference_mode()
    def __call__(
        self, images: Sequence[np.ndarray], image_sizes: Sequence[Sequence[int]]
    ) -> dict[str, Tensor]:
        """Return ``summary`` [B,2D], ``tokens`` [B,patch_count,D] and, from a ViT, ``earlier``.

        Tokens are float16, in row-major order, and padded with zeros.
        """
        width, device = self.backbone.width, self.device
        arrays: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(
                len(images), self.patch_count, width, dtype=torch.half, device=device
            ),
            summary=torch.zeros(len(images), 2 * width, device=device),
        )
        for grid_size, indices in group_by_shape(image_sizes, self.patch_count, width, device):
            pixels = [resize_image(images[i], grid_size * self.backbone.stride) for i in indices]
            features = self.extract_features(torch.from_numpy(np.stack(pixels)).to(device))
            arrays["summary"][indices] = features.summary.float()
            for name, maps in ("tokens", features.maps), ("earlier", features.earlier):
                if maps is not None:
                    arrays[name][indices, : grid_size.prod()] = maps.flatten(1, 2).half()
        return dict(arrays)

    def extract_features(self, pixels: Tensor) -> BackboneFeatures:
        with create_autocast(self.precision, self.device), sdpa_kernel(ATTENTION_BACKENDS):
            return self.backbone(pixels)
